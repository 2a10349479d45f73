//! Turns a function's interrupts into signals on QEMU's eventfds.
//!
//! QEMU shows the guest an MSI-X table of its own, and tells us only which vectors have an eventfd.
//! So we fill the function's table, as a host's kernel would: an entry names its own vector, and is
//! masked while that has no eventfd.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Write},
};

use ribs_sim_base::pci::Function;
use rustix::io::Errno;

use super::message::{IrqInfo, SetIrqs};
use crate::config;

const COMMAND: u16 = 0x04;
const MEMORY_ENABLE: u32 = 1 << 1;
const INTERRUPT_PIN: u16 = 0x3c;
const MSI: u8 = 0x05;
const MSI_X: u8 = 0x11;
const MSI_X_ENABLE: u32 = 1 << 31;
const ENTRY_SIZE: u64 = 16;
/// Tells our MSI-X entries from MSI, whose address is the guest's own.
const MSI_X_ADDRESS: u32 = 0;

#[derive(Default)]
pub struct Interrupts {
    /// By kind and vector.
    eventfds: BTreeMap<(u32, u32), File>,
    intx_asserted: bool,
    /// A signal masks INTx until QEMU has seen the guest deal with it.
    intx_masked: bool,
}

/// How many interrupts of a kind the function has.
pub fn count(function: &mut dyn Function, kind: u32) -> u32 {
    let mut control =
        |id| config::capability(function, id).map(|offset| config::word(function, offset) >> 16);
    match kind {
        IrqInfo::MSI => control(MSI).map_or(0, |control| 1 << (control >> 1 & 7)),
        IrqInfo::MSI_X => control(MSI_X).map_or(0, |control| (control & 0x7ff) + 1),
        IrqInfo::INTX => u32::from(config::word(function, INTERRUPT_PIN) & 0xff00 != 0),
        // It is never signalled, but QEMU warns of a function without it.
        IrqInfo::ERROR => 1,
        _ => 0,
    }
}

impl Interrupts {
    /// Refuses an eventfd that unmasks INTx, among others. QEMU then unmasks by message.
    pub fn set(&mut self, request: &SetIrqs, files: Vec<File>) -> Result<(), Errno> {
        let &SetIrqs { flags, index: kind, start, count, .. } = request;
        match flags {
            SetIrqs::MASK | SetIrqs::UNMASK if kind == IrqInfo::INTX => {
                self.intx_masked = flags == SetIrqs::MASK;
            }
            SetIrqs::DISABLE if count == 0 => self.eventfds.retain(|&(it, _), _| it != kind),
            SetIrqs::CONNECT => {
                let vectors = start..start.checked_add(count).ok_or(Errno::INVAL)?;
                self.eventfds.retain(|(it, vector), _| *it != kind || !vectors.contains(vector));
                self.eventfds.extend(vectors.map(|vector| (kind, vector)).zip(files));
                self.intx_masked &= kind != IrqInfo::INTX;
            }
            _ => return Err(Errno::NOTSUP),
        }
        Ok(())
    }

    /// The writes that bring the function's MSI-X table up to date, as BAR, offset and value.
    /// There are none while it is out of use or out of reach.
    pub fn table_writes(&self, function: &mut dyn Function) -> Vec<(u8, u64, u32)> {
        let Some(capability) = config::capability(function, MSI_X) else { return Vec::new() };
        if config::word(function, capability) & MSI_X_ENABLE == 0
            || config::word(function, COMMAND) & MEMORY_ENABLE == 0
        {
            return Vec::new();
        }
        let table = config::word(function, capability + 4);
        let entry = |vector| {
            let is_masked = !self.eventfds.contains_key(&(IrqInfo::MSI_X, vector));
            let offsets = (u64::from(table & !7) + u64::from(vector) * ENTRY_SIZE..).step_by(4);
            let words = [MSI_X_ADDRESS, 0, vector, is_masked.into()];
            offsets.zip(words).map(move |(offset, word)| (table as u8 & 7, offset, word))
        };
        (0..count(function, IrqInfo::MSI_X)).flat_map(entry).collect()
    }

    pub fn send_message(&self, address: u64, data: u32) -> io::Result<()> {
        if address == MSI_X_ADDRESS.into() {
            return self.signal(IrqInfo::MSI_X, data);
        }
        // MSI has the vector in the low bits of the data.
        let vectors = self.eventfds.keys().filter(|(kind, _)| *kind == IrqInfo::MSI).count();
        self.signal(IrqInfo::MSI, data % vectors.next_power_of_two() as u32)
    }

    pub fn set_intx(&mut self, asserted: bool) -> io::Result<()> {
        self.intx_asserted = asserted;
        self.deliver_intx()
    }

    pub fn deliver_intx(&mut self) -> io::Result<()> {
        if !self.intx_asserted || self.intx_masked {
            return Ok(());
        }
        self.intx_masked = true;
        self.signal(IrqInfo::INTX, 0)
    }

    fn signal(&self, kind: u32, vector: u32) -> io::Result<()> {
        let eventfd = self.eventfds.get(&(kind, vector));
        eventfd.map_or(Ok(()), |mut eventfd| eventfd.write_all(&1u64.to_ne_bytes()))
    }
}
