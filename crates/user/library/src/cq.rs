//! Completion queues.

use std::{ops::Deref, sync::Arc, time::Duration};

use ibbus::{
    user::{Ioctl, UserCq, UserCreateCq},
    verbs::{Arm, Completion, CqInfo},
};
use ribs_queues::{Host, Poller};

use crate::{
    Adapter, Result, Status,
    bypass::{Process, Sources},
    channel::{Channel, Deadline},
    open::Object,
    posting,
    system::View,
};

impl Adapter {
    /// Makes a CQ, not armed, with room for at least `depth` completions.
    pub fn create_cq(&self, depth: u32) -> Result<Cq> {
        let channel = Channel::new(&self.0)?;
        let request = UserCreateCq { channel: channel.handle(), depth, reserved: 0 };
        let made: UserCq = self.0.call(Ioctl::CREATE_CQ, &request)?;
        let object = Object::new(&self.0, made.handle);
        let mut shared = SharedCq { mapped: None, object, channel, info: made.info };
        let mut poller = None;
        if let Some(bypass) = &self.0.bypass {
            let (view, sources, own) = bypass.cq(&made)?;
            (shared.mapped, poller) = (Some((view, sources)), Some(own));
        }
        Ok(Cq { poller, shared: CqHandle(Arc::new(shared)) })
    }
}

/// A completion queue.
pub struct Cq {
    /// Unless the kernel polls, or it has found nonsense.
    poller: Option<Poller<Process>>,
    shared: CqHandle,
}

/// A CQ without the right to poll it. With a clone of it, QPs can be made while the CQ is polled.
#[derive(Clone)]
pub struct CqHandle(pub(crate) Arc<SharedCq>);

pub(crate) struct SharedCq {
    pub mapped: Option<(View, Sources)>,
    pub object: Object,
    channel: Channel,
    info: CqInfo,
}

impl Deref for Cq {
    type Target = CqHandle;

    fn deref(&self) -> &CqHandle {
        &self.shared
    }
}

impl CqHandle {
    /// Its number and depth.
    pub fn info(&self) -> CqInfo {
        self.0.info
    }

    /// Waits for the event that [`Cq::arm`] asked for. Returns false if `timeout` passes first.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<bool> {
        self.wait_until(self.0.channel.deadline(timeout))
    }

    fn wait_until(&self, deadline: Deadline) -> Result<bool> {
        // An overflow stands for the completion event that it took the place of.
        self.0.channel.next(deadline).map(|letter| letter.is_some())
    }
}

impl Cq {
    /// Takes the completions that are there, as far as `room` holds them. [`Status::DEVICE_ERROR`]
    /// means that the CQ's memory was overwritten, and that it will give no more.
    #[inline(always)]
    #[expect(unsafe_code, reason = "a check would keep a register, even in an empty poll")]
    pub fn poll<'a>(&mut self, room: &'a mut [Completion]) -> ibbus::Result<&'a [Completion]> {
        let count = match &mut self.poller {
            Some(poller) if poller.host.is_alive() => {
                // A revoked ring does not look empty, so only what is taken needs confirming.
                let Some(count) = poller.poll_if_any(room) else { return Ok(&[]) };
                if poller.host.confirm().is_err() || poller.is_broken {
                    return Err(self.give_up());
                }
                count
            }
            _ => self.poll_in_kernel(room)? as usize,
        };
        // SAFETY: both count what they have put into `room`.
        Ok(unsafe { room.get_unchecked(..count) })
    }

    /// Drops a poller that cannot go on, and tells why.
    #[cold]
    #[inline(never)]
    fn give_up(&mut self) -> Status {
        self.poller = None;
        self.shared.0.object.open.alive().err().unwrap_or(Status::DEVICE_ERROR)
    }

    /// The CQ to ask ibbus about, unless it is one that had a poller.
    fn in_kernel(&mut self) -> ibbus::Result<&Object> {
        if self.shared.0.mapped.is_some() { Err(self.give_up()) } else { Ok(&self.shared.0.object) }
    }

    #[cold]
    #[inline(never)]
    fn poll_in_kernel(&mut self, room: &mut [Completion]) -> ibbus::Result<u32> {
        posting::poll(self.in_kernel()?, room).map(|count| count.min(room.len()) as u32)
    }

    #[cold]
    #[inline(never)]
    fn arm_in_kernel(&mut self, arm: Arm) -> ibbus::Result {
        posting::arm(self.in_kernel()?, arm)
    }

    /// Asks for one event. Poll again before waiting for it, as a completion that is already there
    /// may not cause it.
    #[inline]
    pub fn arm(&mut self, arm: Arm) -> ibbus::Result {
        let Some(poller) = &mut self.poller else { return self.arm_in_kernel(arm) };
        if !matches!(arm, Arm::NEXT | Arm::SOLICITED) {
            return Err(Status::INVALID_PARAMETER);
        }
        poller.arm(arm);
        poller.host.confirm()
    }

    /// The next completion, for which this sleeps unless `timeout` passes first.
    pub fn next(&mut self, timeout: Option<Duration>) -> Result<Option<Completion>> {
        let deadline = self.0.channel.deadline(timeout);
        let mut is_armed = false;
        loop {
            if let &[completion] = self.poll(&mut [Completion::default()])? {
                return Ok(Some(completion));
            }
            if !is_armed {
                self.arm(Arm::NEXT)?;
            } else if !self.wait_until(deadline)? {
                return Ok(None);
            }
            is_armed = !is_armed;
        }
    }
}
