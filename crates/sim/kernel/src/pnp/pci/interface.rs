//! `BUS_INTERFACE_STANDARD`, whose context is the card's PDO.

use super::Card;
use crate::{
    Kernel,
    hal::IoGetDmaAdapter,
    io::{Device, abi::*},
};

ribs_wdk_abi::constants! {
    u32: PCI_WHICHSPACE_CONFIG, PCI_EXTENDED_CONFIG_LENGTH;
}

const BUS_INTERFACE: GUID = GUID::new(ribs_wdk_abi::guid("GUID_BUS_INTERFACE_STANDARD"));
const VERSION: u16 = 1;

impl Card {
    /// `None` for a query that is not the bus driver's to answer.
    pub(super) fn query_interface(&self, k: &Kernel, query: QueryInterface) -> Option<NTSTATUS> {
        let size = const { ribs_wdk_abi::layout("BUS_INTERFACE_STANDARD").size };
        if k.read(query.InterfaceType) != BUS_INTERFACE
            || query.Version != VERSION
            || usize::from(query.Size) < size
        {
            return None;
        }
        let table = record!("BUS_INTERFACE_STANDARD" {
            "Size": size,
            "Version": VERSION,
            "Context": self.pdo.0,
            "InterfaceReference": entry_point!(InterfaceReference: 0..=2),
            "InterfaceDereference": entry_point!(InterfaceDereference: 0..=2),
            "TranslateBusAddress": entry_point!(TranslateBusAddress: 0..=0),
            "GetDmaAdapter": entry_point!(GetDmaAdapter: 0..=2),
            "SetBusData": entry_point!(SetBusData: 0..=2),
            "GetBusData": entry_point!(GetBusData: 0..=2),
        });
        k.write_bytes(query.Interface, &table);
        InterfaceReference(k, self.pdo);
        Some(STATUS_SUCCESS)
    }

    /// The card behind a call through the interface.
    fn referenced(k: &Kernel, pdo: Device) -> std::rc::Rc<Self> {
        let card = Self::of(k, pdo);
        if card.interface_references.get() == 0 {
            k.violation("BUS_INTERFACE_STANDARD is used after its last reference was given back");
        }
        card
    }
}

/// Checks a device whose drivers have been removed.
pub(in crate::pnp) fn check_interface_released(k: &Kernel, pdo: Device) {
    if Card::find(k, pdo).is_some_and(|card| card.interface_references.get() != 0) {
        k.violation("BUS_INTERFACE_STANDARD is still referenced after the device's removal");
    }
}

fn InterfaceReference(k: &Kernel, pdo: Device) {
    Card::of(k, pdo).interface_references.update(|count| count + 1);
}

fn InterfaceDereference(k: &Kernel, pdo: Device) {
    Card::referenced(k, pdo).interface_references.update(|count| count - 1);
}

/// The CPU and the bus agree on the addresses of registers.
fn TranslateBusAddress(
    k: &Kernel,
    _: Device,
    address: u64,
    _length: u32,
    _space: *mut u32,
    translated: *mut u64,
) -> u8 {
    k.write(translated, address);
    1
}

fn GetDmaAdapter(
    k: &Kernel,
    pdo: Device,
    description: *mut DEVICE_DESCRIPTION,
    map_registers: *mut u32,
) -> *mut DMA_ADAPTER {
    IoGetDmaAdapter(k, Card::referenced(k, pdo).pdo.0, description, map_registers)
}

/// Splits a transfer into the aligned accesses that the bus makes, as offsets and lengths. Nothing
/// outside configuration space is transferred.
fn accesses(space: u32, offset: u32, length: u32) -> impl Iterator<Item = (u32, usize)> {
    let limit = if space == PCI_WHICHSPACE_CONFIG { PCI_EXTENDED_CONFIG_LENGTH } else { 0 };
    let (mut at, end) = (offset, offset.saturating_add(length).min(limit));
    std::iter::from_fn(move || {
        let width = [4, 2, 1]
            .into_iter()
            .find(|&width| at % width == 0 && width <= end.saturating_sub(at))?;
        at += width;
        Some((at - width, width as usize))
    })
}

fn GetBusData(
    k: &Kernel,
    pdo: Device,
    space: u32,
    buffer: *mut u8,
    offset: u32,
    length: u32,
) -> u32 {
    let card = Card::referenced(k, pdo);
    let read = |(at, width): (u32, usize)| {
        let data = &mut [0; 4][..width];
        card.slot.config_read(at as u16, data);
        k.write_bytes(buffer.wrapping_add((at - offset) as usize), data);
        width as u32
    };
    accesses(space, offset, length).map(read).sum()
}

fn SetBusData(
    k: &Kernel,
    pdo: Device,
    space: u32,
    buffer: *mut u8,
    offset: u32,
    length: u32,
) -> u32 {
    let card = Card::referenced(k, pdo);
    let write = |(at, width): (u32, usize)| {
        let data = k.read_bytes(buffer.wrapping_add((at - offset) as usize), width);
        card.slot.config_write(k, at as u16, &data);
        width as u32
    };
    accesses(space, offset, length).map(write).sum()
}
