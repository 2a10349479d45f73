//! What the proxy needs from an operating system.

#![expect(unsafe_code, reason = "the host maps memory that the proxy vouches for")]

use core::ffi::c_void;

use ibbus::{Passive, Result, lower::RegisteredHca, upper::Interface, user::UserPartitions};
use triomphe::Arc;

use crate::{Account, Mailbox, Session};

/// Whole pages that a program may have.
#[derive(Clone, Copy)]
pub enum Mappable {
    Memory { start: *mut u8, length: usize },
    Registers { physical: u64, length: usize },
}

/// One open of a control device. What takes a [`Passive`] may block; the rest may be called at
/// DISPATCH_LEVEL.
pub trait Host: Send + Sync + Sized + 'static {
    /// A program's memory, locked while this lives.
    type Locked: Send;
    /// The word of [`ibbus::user::UserOpen::lost`].
    type Flag;

    fn is_administrator(&self) -> bool;
    /// Whether the kernel's memory may be mapped into the process. Its program could have another
    /// driver lock those pages, and so have them freed while locked.
    fn may_map(&self) -> bool;
    /// Of the open's process.
    fn account(&self) -> &Arc<Account>;

    fn session<R>(&self, _: &Passive, f: impl FnOnce(&mut Option<Session<Self>>) -> R) -> R;
    fn mailbox<R>(&self, f: impl FnOnce(&mut Mailbox) -> R + Send) -> R;
    /// Ends the waits for a channel.
    fn wake(&self, channel: u64, result: Result);

    /// Closes the mailbox, ends all waits and sets the flag.
    fn lose(&self);
    /// Puts zeroed pages in place of all that is mapped, and maps no more.
    fn revoke(&self, _: &Passive);

    fn lock(&self, _: &Passive, address: u64, length: u32, write: bool) -> Result<Self::Locked>;
    fn mdl(locked: &Self::Locked) -> *mut c_void;
    fn lock_flag(&self, _: &Passive, address: u64) -> Result<Self::Flag>;

    // The rest is called only within `session`, when the mailbox was found open. So the HCA is
    // still started.

    fn keep_flag(&self, _: &Passive, flag: Self::Flag);
    fn edges(&self) -> Result<(RegisteredHca, Interface)>;

    /// Maps pages into the calling process, and returns their address there.
    ///
    /// # Safety
    ///
    /// They hold nothing that is not the program's, and stay until `unmap` of `owner` or `revoke`.
    unsafe fn map(&self, _: &Passive, owner: u64, pages: Mappable) -> Result<u64>;
    fn unmap(&self, _: &Passive, owner: u64);

    fn partitions(&self, _: &Passive) -> Result<UserPartitions>;
    fn set_partition(&self, _: &Passive, pkey: u16, present: bool) -> Result;
    fn rescan(&self, _: &Passive) -> Result;
}
