use std::{cell::Cell, rc::Rc, time::Duration};

/// Virtual time since the simulation began. Clones share one reading.
#[derive(Clone, Debug, Default)]
pub struct Clock(Rc<Cell<Duration>>);

impl Clock {
    pub fn now(&self) -> Duration {
        self.0.get()
    }

    /// Moves the clock forward to `time`; it never goes back.
    pub fn advance_to(&self, time: Duration) {
        self.0.set(self.now().max(time));
    }
}
