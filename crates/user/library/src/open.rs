//! An open of a control device, and the handles in it.

use std::{
    ptr,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use ibbus::user::{Ioctl, USER_VERSION, UserObject, UserOpen, UserOpened};
use ribs_queues::layout::FORMAT;
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

use crate::{
    Result, Status,
    bypass::Bypass,
    system::{File, Permit, System},
};

pub struct Open {
    pub system: Arc<dyn System>,
    /// If the HCA gives programs their own queues. Its views go before the file does.
    pub bypass: Option<Bypass>,
    /// It is closed before `lost` is freed.
    pub file: Box<dyn File>,
    pub number: u32,
    pub opened: UserOpened,
    lost: Arc<AtomicU32>,
}

/// The value with which an output starts, and the rest of it.
pub fn parse<T: TryFromBytes>(bytes: &[u8]) -> Result<(T, &[u8])> {
    Ok(T::try_read_from_prefix(bytes).map_err(|_| Status::DEVICE_ERROR)?)
}

impl Open {
    pub fn path(number: u32) -> String {
        format!(r"\\.\Ribs{number}")
    }

    pub fn new(system: Arc<dyn System>, number: u32) -> Result<Self> {
        let file = system.open(&Self::path(number), Permit(()))?;
        let (opened, lost) = Default::default();
        let mut open = Self { system, bypass: None, file, number, opened, lost };
        let lost = ptr::from_ref(&*open.lost).expose_provenance() as u64;
        let request = UserOpen { version: USER_VERSION, queue_format: FORMAT, lost };
        open.opened = open.call(Ioctl::OPEN, &request)?;
        if open.opened.queue_format == FORMAT {
            open.bypass = Some(Bypass::new(&open.opened, open.lost.clone()));
        }
        Ok(open)
    }

    /// Check this before touching mapped memory.
    #[inline]
    pub fn alive(&self) -> ibbus::Result {
        if self.lost.load(Ordering::Acquire) == 0 { Ok(()) } else { Err(Status::LOST) }
    }

    pub fn call<R: TryFromBytes>(
        &self,
        code: Ioctl,
        input: &(impl Immutable + IntoBytes + ?Sized),
    ) -> Result<R> {
        let mut output = vec![0; size_of::<R>()];
        let written = self.file.control(code.0, input.as_bytes(), &mut output, None)?;
        parse(&output[..written]).map(|(reply, _)| reply)
    }

    /// With bytes after the structure.
    pub fn call_with<R: TryFromBytes>(
        &self,
        code: Ioctl,
        input: &(impl Immutable + IntoBytes),
        bytes: &[u8],
    ) -> Result<R> {
        self.call(code, &[input.as_bytes(), bytes].concat()[..])
    }
}

/// A handle that is destroyed on drop. Declare it before the members that must outlive it.
pub struct Object {
    pub open: Arc<Open>,
    pub handle: u64,
}

impl Object {
    pub fn new(open: &Arc<Open>, handle: u64) -> Self {
        Self { open: open.clone(), handle }
    }

    /// By a request whose reply is the handle alone.
    pub fn create(
        open: &Arc<Open>,
        code: Ioctl,
        input: &(impl Immutable + IntoBytes),
        bytes: &[u8],
    ) -> Result<Self> {
        open.call_with(code, input, bytes).map(|UserObject { handle }| Self::new(open, handle))
    }

    /// A request whose input is the handle alone.
    pub fn call<R: TryFromBytes>(&self, code: Ioctl) -> Result<R> {
        self.open.call(code, &UserObject { handle: self.handle })
    }

    /// Destroys the object now. Returns whether it is known to be gone.
    pub fn destroy(&mut self) -> bool {
        let outcome = if self.handle == 0 { Ok(()) } else { self.call(Ioctl::DESTROY) };
        self.handle = 0;
        outcome.is_ok() || outcome == Err(Status::LOST.into())
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // What this leaves goes when the open is closed.
        self.destroy();
    }
}
