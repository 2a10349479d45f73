//! A small PCI function, and what a driver does to reach it.

mod dma;
mod interrupt;
mod registers;

use std::{arch::asm, cell::RefCell, rc::Rc, time::Duration};

use ribs_sim_base::pci::{Function, Host, Violation};

use super::{Bar, Slot, registers::*};
use crate::Kernel;

const PDO: usize = 0x1234_0000;
const BAR_SIZE: usize = 0x2000;

// Registers in BAR 0. The rest is memory.
const INTX: usize = 0x100;
const SEND_MESSAGE: usize = 0x104;
const FORBIDDEN: usize = 0x108;
const MSIX_TABLE: usize = 0x1000;

type Job = Box<dyn FnOnce(&mut dyn Host)>;

struct Device {
    config: [u8; 256],
    memory: Vec<u8>,
    jobs: Rc<RefCell<Vec<Job>>>,
}

impl Function for Device {
    fn config_read(&mut self, offset: u16, data: &mut [u8]) {
        data.copy_from_slice(&self.config[offset.into()..][..data.len()]);
    }

    fn config_write(&mut self, _: &mut dyn Host, offset: u16, data: &[u8]) {
        self.config[offset.into()..][..data.len()].copy_from_slice(data);
        // One 64-bit BAR.
        (self.config[0x10], self.config[0x11]) = (0x04, self.config[0x11] & 0xe0);
        self.config[0x18..0x28].fill(0);
    }

    fn bar_read(&mut self, _: u8, offset: u64, data: &mut [u8]) -> Result<(), Violation> {
        data.copy_from_slice(&self.memory[offset as usize..][..data.len()]);
        Ok(())
    }

    fn bar_write(
        &mut self,
        host: &mut dyn Host,
        _: u8,
        offset: u64,
        data: &[u8],
    ) -> Result<(), Violation> {
        match offset as usize {
            INTX => host.set_intx(data[0] != 0),
            SEND_MESSAGE => {
                let entry = &self.memory[MSIX_TABLE + 16 * usize::from(data[0])..];
                let address = u64::from_le_bytes(*entry.first_chunk().unwrap());
                host.send_message(address, u32::from_le_bytes(*entry[8..].first_chunk().unwrap()));
            }
            FORBIDDEN => return Err(Violation("the card hangs".into())),
            offset => self.memory[offset..][..data.len()].copy_from_slice(data),
        }
        Ok(())
    }

    fn deadline(&self) -> Option<Duration> {
        self.jobs.borrow().first().map(|_| Duration::ZERO)
    }

    fn advance(&mut self, host: &mut dyn Host) -> Result<(), Violation> {
        self.jobs.take().into_iter().for_each(|job| job(host));
        Ok(())
    }
}

/// A started device, with BAR 0 mapped.
struct Card {
    slot: Rc<Slot>,
    bar: Bar,
    registers: *mut u8,
    jobs: Rc<RefCell<Vec<Job>>>,
}

impl Card {
    fn new(k: &Kernel) -> Self {
        let mut config = [0; 256];
        // One capability: MSI-X with three messages.
        config[0x34] = 0x40;
        config[0x40..0x48].copy_from_slice(&[0x11, 0, 2, 0, 0, 0x10, 0, 0]);
        let jobs = Rc::<RefCell<Vec<Job>>>::default();
        let device = Device { config, memory: vec![0; BAR_SIZE], jobs: jobs.clone() };
        let slot = k.add_slot(Box::new(device));
        slot.set_device_object(PDO);
        let [bar] = slot.assign_bars(k)[..] else { panic!("the device has one BAR") };
        let registers = nt!(MmMapIoSpaceEx(bar.address, BAR_SIZE, PAGE_READWRITE | PAGE_NOCACHE));
        Self { slot, bar, registers, jobs }
    }

    fn at(&self, offset: usize) -> *mut u8 {
        self.registers.wrapping_add(offset)
    }

    /// Has the device act on the bus.
    fn act<T: 'static>(&self, job: impl FnOnce(&mut dyn Host) -> T + 'static) -> T {
        let result = Rc::new(RefCell::new(None));
        let shared = result.clone();
        self.jobs.borrow_mut().push(Box::new(move |host| *shared.borrow_mut() = Some(job(host))));
        Kernel::with(Kernel::yield_now);
        result.take().expect("devices advance at every switch")
    }
}

fn load(register: *mut u8) -> u32 {
    let value;
    // SAFETY: the access traps.
    unsafe { asm!("mov {:e}, [{}]", out(reg) value, in(reg) register) };
    value
}

fn store(register: *mut u8, value: u32) {
    // SAFETY: the access traps.
    unsafe { asm!("mov [{}], {:e}", in(reg) register, in(reg) value) };
}
