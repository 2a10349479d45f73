//! Registers that are mapped into processes. As in the kernel's mappings, each access traps.

use std::ptr;

use super::{Slot, registers::Target};
use crate::{Kernel, loader::Origin, mm::set_trapped};

pub(super) struct View {
    target: Target,
    length: usize,
    origin: Origin,
}

impl Kernel {
    /// Has accesses to the inaccessible pages at `address` reach the registers at `physical`.
    pub(crate) fn view_registers(
        &self,
        address: usize,
        physical: u64,
        length: usize,
        writable: bool,
    ) {
        let (slot, bar) = self.require_bar(physical, length);
        let target = Target { slot, bar, offset: physical - bar.address, writable };
        self.hal.views.borrow_mut().insert(address, View { target, length, origin: self.origin() });
    }

    pub(crate) fn unview_registers(&self, address: usize) {
        self.hal.views.borrow_mut().remove(&address);
    }

    pub(super) fn trap_views(&self, index: u8, trapped: bool) {
        for (&start, view) in &*self.hal.views.borrow() {
            if view.target.bar.index == index {
                set_trapped(start..start + view.length, trapped);
            }
        }
    }

    /// Stops the machine if a process can still reach the registers of `slot`.
    pub(crate) fn require_no_view(&self, slot: &Slot, when: &str) {
        let views = self.hal.views.borrow();
        if let Some(view) = views.values().find(|view| ptr::eq(&*view.target.slot, slot)) {
            self.cite("mapped at", &view.origin);
            self.violation(format_args!(
                "a device {when} with its registers mapped into a process"
            ));
        }
    }

    fn viewed(&self, address: usize) -> Option<Target> {
        let views = self.hal.views.borrow();
        let (start, View { target, length, .. }) = views.range(..=address).next_back()?;
        let offset = target.offset + (address - start) as u64;
        (address - start < *length).then(|| Target { offset, ..target.clone() })
    }

    pub(crate) fn is_viewed_register(&self, address: usize) -> bool {
        self.viewed(address).is_some()
    }

    pub(crate) fn read_viewed_register(&self, address: usize, data: &mut [u8]) {
        self.statistics.borrow_mut().register_reads += 1;
        match self.viewed(address).and_then(|target| self.decode(target, data.len())) {
            Some(Target { slot, bar, offset, .. }) => slot.bar_read(self, bar.index, offset, data),
            None => data.fill(0xff),
        }
    }

    /// False if the view is read-only.
    pub(crate) fn write_viewed_register(&self, address: usize, data: &[u8]) -> bool {
        let Some(target) = self.viewed(address).filter(|target| target.writable) else {
            return false;
        };
        self.statistics.borrow_mut().register_writes += 1;
        if let Some(Target { slot, bar, offset, .. }) = self.decode(target, data.len()) {
            slot.last_write.take();
            slot.bar_write(self, bar.index, offset, data);
        }
        true
    }
}
