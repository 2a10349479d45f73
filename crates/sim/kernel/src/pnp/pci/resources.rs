//! What a card asks for, and what it is granted.

use std::fmt;

use super::{Card, PCIBus, config};
use crate::{
    Bar, Kernel, Vector,
    io::{Device, abi::PowerDeviceD0},
    pnp::{Node, record::with_array},
};

ribs_wdk_abi::constants! {
    u64: CmResourceTypeMemory, CmResourceTypeInterrupt, CmResourceTypeDevicePrivate,
        CmResourceShareDeviceExclusive, CmResourceShareShared, CM_RESOURCE_MEMORY_BAR,
        CM_RESOURCE_MEMORY_PREFETCHABLE, CM_RESOURCE_INTERRUPT_LATCHED, CM_RESOURCE_INTERRUPT_MESSAGE,
        CM_RESOURCE_INTERRUPT_MESSAGE_TOKEN, IO_RESOURCE_PREFERRED, IO_RESOURCE_ALTERNATIVE;
}

const MSI_KEY: &str = r"Interrupt Management\MessageSignaledInterruptProperties";
const MESSAGE_FLAGS: u64 = CM_RESOURCE_INTERRUPT_LATCHED | CM_RESOURCE_INTERRUPT_MESSAGE;
const REQUIREMENT_SIZE: usize = ribs_wdk_abi::layout("IO_RESOURCE_DESCRIPTOR").size;

fn memory_flags(bar: &Bar) -> u64 {
    CM_RESOURCE_MEMORY_BAR | if bar.prefetchable { CM_RESOURCE_MEMORY_PREFETCHABLE } else { 0 }
}

impl Card {
    /// How many messages the hardware key lets the card ask for.
    fn messages_allowed(&self, k: &Kernel) -> u16 {
        let key = Node::of(k, self.pdo).identity.hardware_key().join(MSI_KEY);
        let number = |name| k.hive().get(&key, name)?.as_dword().filter(|&number| number != 0);
        let limit =
            number("MSISupported").map_or(0, |_| number("MessageNumberLimit").unwrap_or(u32::MAX));
        u32::from(self.slot.message_capacity()).min(limit) as u16
    }

    /// An `IO_RESOURCE_REQUIREMENTS_LIST`: the BARs, each message, and the line as an alternative.
    pub(super) fn requirements(&self, k: &Kernel) -> Vec<u8> {
        let mut descriptors = Vec::new();
        for bar in &self.bars {
            descriptors.push(record!("IO_RESOURCE_DESCRIPTOR" {
                "Type": CmResourceTypeMemory,
                "ShareDisposition": CmResourceShareDeviceExclusive,
                "Flags": memory_flags(bar),
                "u.Memory.Length": bar.length,
                "u.Memory.Alignment": bar.length,
                "u.Memory.MaximumAddress": u64::MAX,
            }));
            descriptors
                .push(record!("IO_RESOURCE_DESCRIPTOR" { "Type": CmResourceTypeDevicePrivate }));
        }
        let messages = self.messages_allowed(k);
        descriptors.extend((1..=messages).map(|number| {
            record!("IO_RESOURCE_DESCRIPTOR" {
                "Option": if number == messages { IO_RESOURCE_PREFERRED } else { 0 },
                "Type": CmResourceTypeInterrupt,
                "ShareDisposition": CmResourceShareDeviceExclusive,
                "Flags": MESSAGE_FLAGS,
                "u.Interrupt.MinimumVector": CM_RESOURCE_INTERRUPT_MESSAGE_TOKEN,
                "u.Interrupt.MaximumVector": CM_RESOURCE_INTERRUPT_MESSAGE_TOKEN,
            })
        }));
        if config::has_interrupt_pin(&self.slot) {
            descriptors.push(record!("IO_RESOURCE_DESCRIPTOR" {
                "Option": if messages == 0 { 0 } else { IO_RESOURCE_ALTERNATIVE },
                "Type": CmResourceTypeInterrupt,
                "ShareDisposition": CmResourceShareShared,
                "u.Interrupt.MaximumVector": u32::MAX,
            }));
        }

        let list =
            record!("IO_RESOURCE_LIST" { "Version": 1, "Revision": 1, "Count": descriptors.len() });
        let list =
            with_array(list, figure!("IO_RESOURCE_LIST", "Descriptors"), &descriptors.concat());
        let lists = figure!("IO_RESOURCE_REQUIREMENTS_LIST", "List");
        let head = record!("IO_RESOURCE_REQUIREMENTS_LIST" {
            "ListSize": lists.offset + list.len(),
            "InterfaceType": PCIBus,
            "BusNumber": self.bus_number,
            "AlternativeLists": 1,
        });
        with_array(head, lists, &list)
    }
}

/// The flags of each interrupt in the first alternative; `None` if the list overruns its size.
fn interrupts_wanted(requirements: &[u8]) -> Option<Vec<u64>> {
    let size = member!(requirements, "IO_RESOURCE_REQUIREMENTS_LIST", "ListSize")? as usize;
    let list = requirements.get(figure!("IO_RESOURCE_REQUIREMENTS_LIST", "List").offset..size)?;
    let count = member!(list, "IO_RESOURCE_LIST", "Count")? as usize;
    let descriptors = list
        .get(figure!("IO_RESOURCE_LIST", "Descriptors").offset..)?
        .get(..count * REQUIREMENT_SIZE)?;
    descriptors
        .chunks(REQUIREMENT_SIZE)
        .filter(|&descriptor| {
            member!(descriptor, "IO_RESOURCE_DESCRIPTOR", "Type") == Some(CmResourceTypeInterrupt)
        })
        .map(|descriptor| member!(descriptor, "IO_RESOURCE_DESCRIPTOR", "Flags"))
        .collect()
}

/// The resources that a card starts with.
pub(in crate::pnp) struct Grant {
    bus_number: u32,
    bars: Vec<Bar>,
    messages: Vec<Vector>,
    line: Option<Vector>,
}

/// Powers a card up and programs its BARs and interrupts. `None` if the device is no card, or needs
/// an interrupt and can have none.
pub(in crate::pnp) fn assign(k: &Kernel, pdo: Device, requirements: &[u8]) -> Option<Grant> {
    let card = Card::find(k, pdo)?;
    let wanted = interrupts_wanted(requirements).unwrap_or_else(|| {
        k.violation("the filtered resource requirements overrun their ListSize or their block")
    });
    let messages =
        wanted.iter().filter(|&flags| flags & CM_RESOURCE_INTERRUPT_MESSAGE != 0).count();
    let limit = k.pnp.pci.message_limit.get().unwrap_or(u16::MAX).min(card.slot.message_capacity());
    let granted = messages.min(limit.into()) as u16;
    let takes_line = granted == 0 && wanted.len() > messages;
    if granted == 0 && !takes_line && messages != 0 {
        return None;
    }
    card.set_power(k, PowerDeviceD0);
    Some(Grant {
        bus_number: card.bus_number,
        bars: card.slot.assign_bars(k),
        messages: if granted == 0 { Vec::new() } else { card.slot.grant_messages(k, granted) },
        line: takes_line.then(|| card.slot.grant_line(k)),
    })
}

/// Takes back the resources of a device that has been stopped or removed, if it is a card.
pub(in crate::pnp) fn release(k: &Kernel, pdo: Device) {
    if let Some(card) = Card::find(k, pdo) {
        card.require_quiet(k, "has stopped");
        card.slot.release_resources(k);
    }
}

impl Grant {
    /// The raw and the translated `CM_RESOURCE_LIST`.
    pub fn lists(&self) -> [Vec<u8>; 2] {
        [false, true].map(|is_translated| {
            let descriptors = self.descriptors(is_translated);
            let partial = record!("CM_PARTIAL_RESOURCE_LIST" { "Version": 1, "Revision": 1, "Count": descriptors.len() });
            let partial = with_array(partial, figure!("CM_PARTIAL_RESOURCE_LIST", "PartialDescriptors"), &descriptors.concat());
            let full = record!("CM_FULL_RESOURCE_DESCRIPTOR" { "InterfaceType": PCIBus, "BusNumber": self.bus_number });
            let full = with_array(full, figure!("CM_FULL_RESOURCE_DESCRIPTOR", "PartialResourceList"), &partial);
            with_array(record!("CM_RESOURCE_LIST" { "Count": 1 }), figure!("CM_RESOURCE_LIST", "List"), &full)
        })
    }

    fn descriptors(&self, is_translated: bool) -> Vec<Vec<u8>> {
        let memory = self.bars.iter().flat_map(|bar| {
            let range = record!("CM_PARTIAL_RESOURCE_DESCRIPTOR" {
                "Type": CmResourceTypeMemory,
                "ShareDisposition": CmResourceShareDeviceExclusive,
                "Flags": memory_flags(bar),
                "u.Memory.Start": bar.address,
                "u.Memory.Length": bar.length,
            });
            [
                range,
                record!("CM_PARTIAL_RESOURCE_DESCRIPTOR" { "Type": CmResourceTypeDevicePrivate }),
            ]
        });
        let messages = self.messages.iter().map(|message| {
            if is_translated {
                return interrupt(message, CmResourceShareDeviceExclusive, MESSAGE_FLAGS);
            }
            record!("CM_PARTIAL_RESOURCE_DESCRIPTOR" {
                "Type": CmResourceTypeInterrupt,
                "ShareDisposition": CmResourceShareDeviceExclusive,
                "Flags": MESSAGE_FLAGS,
                "u.MessageInterrupt.Raw.MessageCount": 1,
                "u.MessageInterrupt.Raw.Vector": CM_RESOURCE_INTERRUPT_MESSAGE_TOKEN,
                "u.MessageInterrupt.Raw.Affinity": message.affinity,
            })
        });
        let line = self.line.iter().map(|line| interrupt(line, CmResourceShareShared, 0));
        memory.chain(messages).chain(line).collect()
    }
}

fn interrupt(vector: &Vector, sharing: u64, flags: u64) -> Vec<u8> {
    record!("CM_PARTIAL_RESOURCE_DESCRIPTOR" {
        "Type": CmResourceTypeInterrupt,
        "ShareDisposition": sharing,
        "Flags": flags,
        "u.Interrupt.Level": vector.irql,
        "u.Interrupt.Vector": vector.vector,
        "u.Interrupt.Affinity": vector.affinity,
    })
}

impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = |count| if count == 1 { "" } else { "s" };
        write!(f, "{} BAR{} and ", self.bars.len(), plural(self.bars.len()))?;
        match (self.messages.len(), &self.line) {
            (0, None) => f.write_str("no interrupt"),
            (0, Some(_)) => f.write_str("INTx"),
            (count, _) => write!(f, "{count} MSI-X message{}", plural(count)),
        }
    }
}
