//! Doing things one at a time, in the order in which they were asked for.

use std::cell::Cell;

use crate::Kernel;

#[derive(Default)]
pub(crate) struct Turns {
    taken: Cell<u64>,
    ended: Cell<u64>,
}

impl Turns {
    /// Joins the queue.
    pub fn take(&self) -> u64 {
        self.taken.replace(self.taken.get() + 1)
    }

    pub fn wait(&self, k: &Kernel, what: &'static str, turn: u64) {
        k.wait_until(what, None, || self.ended.get() == turn);
    }

    /// Ends the current turn.
    pub fn end(&self) {
        self.ended.update(|count| count + 1);
    }

    pub fn is_idle(&self) -> bool {
        self.taken == self.ended
    }
}
