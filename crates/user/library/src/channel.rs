//! Reading and awaiting events.

use std::{sync::Arc, time::Duration};

use ibbus::user::{Ioctl, UserEvent, UserEventKind, UserObject};
use zerocopy::{IntoBytes, TryFromBytes};

use crate::{
    Error, Result, Status,
    open::{Object, Open, parse},
};

pub struct Channel(pub Object);

pub struct Letter {
    pub event: UserEvent,
    pub data: Vec<u8>,
}

/// When a wait ends, by the system's clock.
#[derive(Clone, Copy)]
pub struct Deadline(Option<Duration>);

impl Deadline {
    pub const NEVER: Self = Self(None);
}

impl Channel {
    pub fn new(open: &Arc<Open>) -> Result<Self> {
        Object::create(open, Ioctl::CREATE_CHANNEL, &(), &[]).map(Self)
    }

    pub fn handle(&self) -> u64 {
        self.0.handle
    }

    pub fn deadline(&self, timeout: Option<Duration>) -> Deadline {
        Deadline(timeout.and_then(|timeout| self.0.open.system.now().checked_add(timeout)))
    }

    /// The next event, unless the deadline comes first.
    pub fn next(&self, Deadline(deadline): Deadline) -> Result<Option<Letter>> {
        let (open, channel) = (&self.0.open, UserObject { handle: self.handle() });
        loop {
            if let Some(letter) = self.read()? {
                return Ok(Some(letter));
            }
            let left = deadline.map(|deadline| deadline.saturating_sub(open.system.now()));
            if left == Some(Duration::ZERO) {
                return Ok(None);
            }
            match open.file.control(Ioctl::WAIT.0, channel.as_bytes(), &mut [], left) {
                Ok(_) | Err(Error::Status(Status::TIMEOUT)) => {}
                Err(error) => return Err(error),
            }
        }
    }

    fn read(&self) -> Result<Option<Letter>> {
        let (open, channel) = (&self.0.open, UserObject { handle: self.handle() });
        let mut output = vec![0; 512];
        loop {
            let written =
                open.file.control(Ioctl::READ.0, channel.as_bytes(), &mut output, None)?;
            if written == 0 {
                return Ok(None);
            }
            let (event, data): (UserEvent, _) = parse(&output[..written])?;
            if data.len() == event.length as usize {
                return Ok(Some(Letter { event, data: data.into() }));
            }
            output.resize(size_of::<UserEvent>() + event.length as usize, 0);
        }
    }

    /// The next event of a source that always has one more, so that an overflow is its loss.
    pub fn expect(&self, deadline: Deadline) -> Result<Option<Letter>> {
        match self.next(deadline)? {
            Some(it) if it.event.kind == UserEventKind::OVERFLOW => Err(Status::NO_MEMORY.into()),
            letter => Ok(letter),
        }
    }

    /// The answer to the channel's one question.
    pub fn answer<T: TryFromBytes>(&self) -> Result<T> {
        let letter = self.expect(Deadline::NEVER)?.ok_or(Status::TIMEOUT)?;
        letter.event.status.ok()?;
        parse(&letter.data).map(|(answer, _)| answer)
    }
}
