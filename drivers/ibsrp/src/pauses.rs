//! Commands for a lost target wait in Storport's queues, where their timeouts do not run.

use core::{mem, time::Duration};

use ribs_srp::Luns;
use ribs_storport::Adapter;
use ribs_wdm::time;

/// Its owner's lock keeps a pause from overtaking the resumption that is to end it.
pub struct Pauses {
    adapter: Adapter,
    target: u8,
    until: Option<Duration>,
    paused: Luns,
}

impl Pauses {
    pub fn new(adapter: Adapter, target: u8) -> Self {
        Self { adapter, target, until: None, paused: Luns::default() }
    }

    /// Says until when commands are to wait, if at all. Any change resumes the units.
    pub fn follow(&mut self, until: Option<Duration>) {
        if mem::replace(&mut self.until, until) != until {
            mem::take(&mut self.paused)
                .iter()
                .for_each(|lun| self.adapter.resume(self.target, lun));
        }
    }

    /// A command for this unit is about to be handed back as busy.
    pub fn pause(&mut self, lun: u8) {
        let Some(until) = self.until.filter(|_| !self.paused.contains(lun)) else { return };
        // Rounded up and a second more, so that it is `follow` that ends the pause.
        let seconds = until.saturating_sub(time::now()).as_secs() as u32 + 2;
        if self.adapter.pause(self.target, lun, seconds) {
            self.paused.insert(lun);
        }
    }
}
