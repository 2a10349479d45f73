//! A card's power, and what may not go on without it.

use std::ptr;

use super::{Card, config};
use crate::{
    Kernel, Slot,
    io::{Device, Irp, abi::*},
    pnp::bus,
};

impl Card {
    /// A card that comes back to D0 gets its BARs and interrupts again.
    pub(super) fn set_power(&self, k: &Kernel, state: u32) {
        config::set_power(k, &self.slot, state);
        if self.power.replace(state) != PowerDeviceD0 && state == PowerDeviceD0 {
            self.slot.restore_resources(k);
        }
    }

    /// Stops the machine unless the drivers have silenced the card.
    pub(super) fn require_quiet(&self, k: &Kernel, when: &str) {
        k.require_no_view(&self.slot, when);
        if self.slot.is_active() {
            k.violation(format_args!("a device {when} with its DMA or its interrupts still on"));
        }
    }
}

/// Takes the power from every card, as the machine goes to rest.
pub(in crate::pnp) fn cut_power(k: &Kernel) {
    for card in k.pnp.pci.cards.borrow().clone() {
        card.require_quiet(k, "lost power");
        card.set_power(k, PowerDeviceD3);
    }
}

/// Comes before each access to a card's registers.
pub(crate) fn require_power(k: &Kernel, slot: &Slot) {
    let is_off = |card: &Card| ptr::eq(&*card.slot, slot) && card.power.get() != PowerDeviceD0;
    if k.pnp.pci.cards.borrow().iter().any(|card| is_off(card)) {
        k.violation("an access to the registers of a device that is powered down");
    }
}

pub(super) fn PciDispatchPower(k: &Kernel, pdo: Device, irp: Irp) -> NTSTATUS {
    let (minor, Power { Type, State, .. }) = (irp.current(k).MinorFunction, irp.parameters(k));
    if (minor, Type) == (IRP_MN_SET_POWER, DevicePowerState) {
        let card = Card::of(k, pdo);
        if State != PowerDeviceD0 {
            card.require_quiet(k, "was powered down");
        } else if card.is_missed(k) {
            return bus::finish(k, irp, Some(STATUS_NO_SUCH_DEVICE));
        }
        card.set_power(k, State);
    }
    bus::finish(k, irp, bus::serve_power(k, irp))
}
