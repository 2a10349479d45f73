//! One open of a control device: the proxy's state, under the kernel's locks.
//!
//! Locks are taken in this order: the gate's opens, the session, the HCA driver's own, the views.

#![expect(unsafe_code, reason = "it maps what the proxy vouches for")]

use alloc::vec::Vec;
use core::{ffi::c_void, ptr};

use ibbus::{
    Result, Status,
    lower::RegisteredHca,
    upper::Interface,
    user::{Ioctl, USER_ERROR_BASE, UserPartitions},
};
use ribs_proxy::{Account, Call, Charge, Host, Mailbox, Mappable, Resource, Session, partitions};
use ribs_wdm::{
    Mutex, NtStatus, Passive, SpinLock,
    registry::{self, Key},
    shared,
    user::{self, Caller, Flag, Handled, Locked, Request, View, Waiting},
};
use ribs_wire::pkey;
use triomphe::Arc;

use super::Gate;
use crate::upper::PortChild;

const PARTITIONS: &str = "Partitions";

pub struct Open {
    gate: Arc<Gate>,
    caller: Caller,
    account: Arc<Account>,
    session: Mutex<Option<Session<Self>>>,
    views: Mutex<Views>,
    news: SpinLock<News>,
    waiting: Waiting,
}

#[derive(Default)]
struct Views {
    /// With their owners.
    list: Vec<(u64, View)>,
    is_revoked: bool,
}

struct News {
    mailbox: Mailbox,
    flag: Option<Flag>,
    /// Until the open ends.
    charge: Option<Charge>,
}

impl News {
    fn update_flag(&self) {
        if let Some(flag) = self.flag.as_ref().filter(|_| self.mailbox.is_closed()) {
            flag.set(1);
        }
    }
}

/// Windows passes a code with the customer bit on to programs as it is.
fn for_program(status: Status) -> NtStatus {
    NtStatus((USER_ERROR_BASE | status.0).cast_signed())
}

/// Any other failure than a lack of resources is the address's fault.
fn of_locking(status: NtStatus) -> Status {
    if status.is_lack_of_resources() { Status::NO_MEMORY } else { Status::BAD_ADDRESS }
}

fn of_registry(status: NtStatus) -> Status {
    match status {
        registry::TOO_LONG => Status::LIMIT_REACHED,
        _ if status.is_lack_of_resources() => Status::NO_MEMORY,
        _ => Status::INVALID_STATE,
    }
}

impl Open {
    pub(super) fn new(
        gate: Arc<Gate>,
        caller: Caller,
        account: Arc<Account>,
    ) -> ribs_wdm::Result<Arc<Self>> {
        let charge = Some(Charge::new(&account, Resource::Open, 1).map_err(for_program)?);
        shared(Self {
            gate,
            caller,
            account,
            session: Mutex::new(None)?,
            views: Mutex::new(Views::default())?,
            news: SpinLock::new(News { mailbox: Mailbox::default(), flag: None, charge }),
            waiting: Waiting::new()?,
        })
    }

    /// The account that `caller` shares with this open, if it does.
    pub fn account_of(&self, caller: &Caller) -> Option<Arc<Account>> {
        let is_same = self.caller.process == caller.process
            && self.caller.is_administrator == caller.is_administrator;
        is_same.then(|| self.account.clone())
    }

    /// Frees what a lost open still holds. It waits only for the request that is being served.
    pub fn reap(&self, passive: &Passive) {
        if self.mailbox(|mailbox| mailbox.is_closed()) {
            Session::end(&mut self.session.lock(passive), passive);
        }
    }

    /// The request is queued before the channel is looked at, so that no event falls between.
    fn wait(&self, channel: u64, request: Request) -> Handled {
        let handled = self.waiting.add(channel, request);
        if let Some(result) = self.mailbox(|mailbox| mailbox.readiness(channel)) {
            self.wake(channel, result);
        }
        handled
    }
}

impl user::Open for Open {
    fn control(this: &Arc<Self>, passive: &Passive, mut request: Request) -> Handled {
        let mut call = Call {
            code: Ioctl(request.code()),
            is_32_bit: request.is_32_bit(),
            input_length: request.input_length(),
            output_length: request.output_length(),
            buffer: request.buffer(),
        };
        let written = match call.code {
            Ioctl::WAIT => match call.awaited() {
                Ok(channel) => return this.wait(channel, request),
                Err(status) => Err(status),
            },
            _ => ribs_proxy::serve(this, passive, &mut call),
        };
        request.complete(written.map_err(for_program))
    }

    fn end(&self, passive: &Passive) {
        // The program may have freed its flag, so that is let go of without being set.
        let _flag = self.news.with(|news| {
            news.mailbox.close();
            news.flag.take()
        });
        self.waiting.complete(None, Err(for_program(Status::CANCELLED)));
        let mut session = self.session.lock(passive);
        *self.views.lock(passive) = Views { list: Vec::new(), is_revoked: true };
        Session::end(&mut session, passive);
        // A request that was opening may have brought a flag since.
        let _held = self.news.with(|news| (news.flag.take(), news.charge.take()));
        drop(session);
        // Only now, as the HCA must not stop while this is still using it.
        if let Some(opens) = &mut *self.gate.opens.lock(passive) {
            opens.retain(|open| !ptr::eq(&**open, self));
        }
    }
}

impl Host for Open {
    type Locked = Locked;
    type Flag = Flag;

    fn is_administrator(&self) -> bool {
        self.caller.is_administrator
    }

    fn may_map(&self) -> bool {
        self.caller.is_administrator || self.gate.maps_for_all
    }

    fn account(&self) -> &Arc<Account> {
        &self.account
    }

    fn session<R>(&self, passive: &Passive, f: impl FnOnce(&mut Option<Session<Self>>) -> R) -> R {
        f(&mut self.session.lock(passive))
    }

    fn mailbox<R>(&self, f: impl FnOnce(&mut Mailbox) -> R + Send) -> R {
        self.news.with(|news| f(&mut news.mailbox))
    }

    fn wake(&self, channel: u64, result: Result) {
        self.waiting.complete(Some(channel), result.map_err(for_program));
    }

    fn lose(&self) {
        self.news.with(|news| {
            news.mailbox.close();
            news.update_flag();
        });
        self.waiting.complete(None, Err(for_program(Status::LOST)));
    }

    fn revoke(&self, passive: &Passive) {
        let mut views = self.views.lock(passive);
        views.is_revoked = true;
        views.list.iter_mut().for_each(|(_, view)| view.revoke(passive));
    }

    fn lock(&self, passive: &Passive, address: u64, length: u32, write: bool) -> Result<Locked> {
        Locked::new(passive, address, length, write).map_err(of_locking)
    }

    fn mdl(locked: &Locked) -> *mut c_void {
        locked.mdl()
    }

    fn lock_flag(&self, passive: &Passive, address: u64) -> Result<Flag> {
        Flag::new(passive, address).map_err(of_locking)
    }

    fn keep_flag(&self, _: &Passive, flag: Flag) {
        let _previous = self.news.with(|news| {
            let previous = news.flag.replace(flag);
            news.update_flag();
            previous
        });
    }

    fn edges(&self) -> Result<(RegisteredHca, Interface)> {
        let socket = self.gate.socket.clone();
        let hca = socket.hca().ok_or(Status::LOST)?;
        Ok((hca, PortChild { socket, port: 1, pkey: pkey::DEFAULT }.edge()?))
    }

    unsafe fn map(&self, passive: &Passive, owner: u64, pages: Mappable) -> Result<u64> {
        let (mut views, process) = (self.views.lock(passive), &self.caller.process);
        if views.is_revoked {
            return Err(Status::LOST);
        }
        views.list.try_reserve(1)?;
        // SAFETY: as the caller promises.
        let view = unsafe {
            match pages {
                Mappable::Memory { start, length } => {
                    View::of_memory(passive, process, start, length)
                }
                Mappable::Registers { physical, length } => {
                    View::of_registers(passive, process, physical, length)
                }
            }
        };
        let (_, view) = views.list.push_mut((owner, view.map_err(|_| Status::NO_MEMORY)?));
        Ok(view.address())
    }

    fn unmap(&self, passive: &Passive, owner: u64) {
        self.views.lock(passive).list.retain(|(own, _)| *own != owner);
    }

    fn partitions(&self, passive: &Passive) -> Result<UserPartitions> {
        let key = self.gate.pdo.lock(passive).settings(passive);
        let text = key.and_then(|key| key.string(PARTITIONS)).map_err(of_registry)?;
        Ok(partitions::listed(&text.unwrap_or_default()))
    }

    fn set_partition(&self, passive: &Passive, pkey: u16, present: bool) -> Result {
        let pdo = self.gate.pdo.lock(passive);
        let key = Key::edit_hardware(passive, *pdo).map_err(of_registry)?;
        let text = key.string(PARTITIONS).map_err(of_registry)?.unwrap_or_default();
        let text = partitions::edited(&text, pkey, present)?;
        key.set_string(PARTITIONS, &text).map_err(of_registry)?;
        pdo.invalidate_children();
        Ok(())
    }

    fn rescan(&self, passive: &Passive) -> Result {
        let key = self.gate.pdo.lock(passive).settings(passive);
        let has_begun = key.and_then(|key| self.gate.sweeps.now(passive, &key));
        has_begun.map_err(of_registry)?.then_some(()).ok_or(Status::INVALID_STATE)
    }
}
