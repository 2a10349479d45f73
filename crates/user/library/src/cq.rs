//! Completion queues.

use std::{ops::Deref, sync::Arc, time::Duration};

use ibbus::{
    user::{Ioctl, UserCq, UserCreateCq},
    verbs::{Arm, Completion, CqInfo},
};

use crate::{
    Adapter, Result,
    channel::{Channel, Deadline},
    open::Object,
    posting,
};

impl Adapter {
    /// Makes a CQ, not armed, with room for at least `depth` completions.
    pub fn create_cq(&self, depth: u32) -> Result<Cq> {
        let channel = Channel::new(&self.0)?;
        let request = UserCreateCq { channel: channel.handle(), depth, reserved: 0 };
        let UserCq { handle, info, .. } = self.0.call(Ioctl::CREATE_CQ, &request)?;
        let object = Object::new(&self.0, handle);
        Ok(Cq { shared: CqHandle(Arc::new(SharedCq { object, channel, info })) })
    }
}

/// A completion queue.
pub struct Cq {
    shared: CqHandle,
}

/// A CQ without the right to poll it. With a clone of it, QPs can be made while the CQ is polled.
#[derive(Clone)]
pub struct CqHandle(pub(crate) Arc<SharedCq>);

pub(crate) struct SharedCq {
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
    /// Takes the completions that are there, as far as `room` holds them.
    #[inline]
    pub fn poll<'a>(&mut self, room: &'a mut [Completion]) -> ibbus::Result<&'a [Completion]> {
        let count = posting::poll(&self.shared.0.object, room)?;
        Ok(&room[..count])
    }

    /// Asks for one event. Poll again before waiting for it, as a completion that is already there
    /// may not cause it.
    #[inline]
    pub fn arm(&mut self, arm: Arm) -> ibbus::Result {
        posting::arm(&self.shared.0.object, arm)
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
