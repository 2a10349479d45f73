//! What the card has yet to tell its clients.

use alloc::collections::VecDeque;
use core::mem;

use ibbus::{
    Event, EventKind,
    verbs::{Callback, HcaAttributes},
};

use crate::{ATTRIBUTES, Card, Result};

/// Something for the card's owner to pass on, with no lock held.
#[derive(Clone, Copy, Debug)]
pub enum Notice {
    Event(Event),
    /// An armed CQ has had a completion.
    Completion(Option<Callback>),
}

enum Pending {
    Event(Event),
    Cq(u32),
}

/// Room is set aside at the start, so that a shortage of memory loses nothing.
pub struct Notices {
    waiting: VecDeque<Pending>,
    /// Whether one has found no room since none was waiting.
    has_overflowed: bool,
}

impl Notices {
    /// With room for all that the objects and the ports can have to say between two turns.
    pub fn new() -> Result<Self> {
        let HcaAttributes { max_qps, max_cqs, max_srqs, .. } = ATTRIBUTES;
        let mut waiting = VecDeque::new();
        waiting.try_reserve_exact((3 * max_qps + 2 * max_cqs + max_srqs + 16) as usize)?;
        Ok(Self { waiting, has_overflowed: false })
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn report(&mut self, kind: EventKind, subject: u32) {
        self.push(Pending::Event(Event { kind, subject }));
    }

    /// Returns whether there was room.
    pub fn notify(&mut self, cq: u32) -> bool {
        self.push(Pending::Cq(cq))
    }

    fn push(&mut self, pending: Pending) -> bool {
        let has_room = self.waiting.len() < self.waiting.capacity();
        self.has_overflowed &= !self.is_empty();
        if has_room {
            self.waiting.push_back(pending);
        } else if !mem::replace(&mut self.has_overflowed, true) {
            log::error!("events are lost: {} are waiting for the HCA's thread", self.waiting.len());
        }
        has_room
    }
}

impl Card {
    /// The oldest notice. Those of a CQ go when it is destroyed.
    pub fn take_notice(&mut self) -> Option<Notice> {
        loop {
            match self.completions.notices.waiting.pop_front()? {
                Pending::Event(event) => return Some(Notice::Event(event)),
                Pending::Cq(number) => {
                    if let Ok(cq) = self.completions.cqs.get_mut(number) {
                        return Some(Notice::Completion(cq.take_handler()));
                    }
                }
            }
        }
    }
}
