//! QEMU's `x-pci-proxy-dev`. Without KVM it cannot carry interrupts, so they go through qtest.

use std::{
    io::Write,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixStream,
    },
};

use anyhow::{Result, bail};
use ribs_sim_base::pci::{DmaFault, Function, Host};
use rustix::net::RecvFlags;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{
    config::{self, Bar},
    launch::CommandLine,
    memory::{Memory, Region},
    transport::{Failure, Transport, parse, receive},
};

const SLOT: u8 = 8;
/// The input of the I/O APIC that INTA of that slot reaches on a Q35.
const IRQ: u8 = 20;
const MAX_REGIONS: usize = 8;

const MEMORY_MAP: u32 = 0;
const REPLY: u32 = 1;
const CONFIG_WRITE: u32 = 2;
const CONFIG_READ: u32 = 3;
const BAR_WRITE: u32 = 4;
const BAR_READ: u32 = 5;
const INTERRUPT_FILES: u32 = 6;
const RESET: u32 = 7;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    command: u32,
    padding: u32,
    size: u64,
}

#[derive(FromBytes)]
#[repr(C)]
struct MemoryMap {
    addresses: [u64; MAX_REGIONS],
    sizes: [u64; MAX_REGIONS],
    offsets: [u64; MAX_REGIONS],
}

#[derive(FromBytes)]
#[repr(C)]
struct ConfigAccess {
    offset: u32,
    value: u32,
    length: u32,
}

#[derive(FromBytes)]
#[repr(C)]
struct BarAccess {
    address: u64,
    value: u64,
    length: u32,
}

pub(crate) struct Proxy {
    socket: UnixStream,
    qtest: UnixStream,
    memory: Memory,
    reply: Option<u64>,
    failure: Failure,
}

impl Proxy {
    /// Adds the device to a QEMU that is about to start.
    pub fn attach(qemu: &mut CommandLine) -> Result<Self> {
        let ((socket, device), (qtest, test)) = (qemu.socket()?, qemu.socket()?);
        qemu.option("-device", format!("x-pci-proxy-dev,id=function,addr={SLOT},fd={device}"));
        qemu.option("-chardev", format!("socket,id=qtest,fd={test}"));
        qemu.option("-object", "qtest,id=interrupts,chardev=qtest,log=none");
        Ok(Self {
            socket,
            qtest,
            memory: Memory::default(),
            reply: None,
            failure: Failure::default(),
        })
    }

    fn tell_qtest(&mut self, line: &str) {
        // Its answers say nothing, but must not pile up.
        let mut answers = [0; 256];
        let _ = rustix::net::recv(&self.qtest, &mut answers, RecvFlags::DONTWAIT);
        let result = self.qtest.write_all(line.as_bytes());
        let _ = self.failure.check(result);
    }
}

/// The BAR that an address is in, and the offset. QEMU has checked that it is in one.
fn decode(function: &mut dyn Function, address: u64) -> Option<(u8, u64)> {
    let bars = Bar::all(function);
    let offset = |bar: Bar| {
        let base = Some(bar.base(function)).filter(|&base| base != 0)?;
        Some((bar.index, address.checked_sub(base)?))
    };
    bars.into_iter().filter_map(offset).min_by_key(|&(_, offset)| offset)
}

impl Transport for Proxy {
    fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    fn serve(&mut self, function: &mut dyn Function) -> Result<()> {
        let (Header { command, .. }, body, files) = receive(&self.socket, |it: &Header| it.size)?;
        let mut result = [0; 8];
        match command {
            MEMORY_MAP => {
                let MemoryMap { addresses, sizes, offsets } = parse(&body)?;
                let regions = files.into_iter().zip(0..MAX_REGIONS).map(|(file, index)| Region {
                    address: addresses[index],
                    size: sizes[index],
                    file,
                    offset: offsets[index],
                });
                self.memory = Memory(regions.collect());
                return Ok(());
            }
            INTERRUPT_FILES => return Ok(()),
            RESET => config::reset(function, self),
            CONFIG_READ | CONFIG_WRITE => {
                let ConfigAccess { offset, value, length } = parse(&body)?;
                let length = length.min(4) as usize;
                if command == CONFIG_READ {
                    function.config_read(offset as u16, &mut result[..length]);
                } else {
                    function.config_write(self, offset as u16, &value.to_le_bytes()[..length]);
                }
            }
            BAR_READ | BAR_WRITE => {
                let BarAccess { address, value, length } = parse(&body)?;
                let length = length.min(8) as usize;
                match decode(function, address) {
                    Some((bar, offset)) if command == BAR_READ => {
                        function.bar_read(bar, offset, &mut result[..length])?
                    }
                    Some((bar, offset)) => {
                        function.bar_write(self, bar, offset, &value.to_le_bytes()[..length])?
                    }
                    // A reset has cleared the BARs behind QEMU's back.
                    None => result = [!0; 8],
                }
            }
            _ => bail!("QEMU sent the unknown command {command}"),
        }
        self.reply = Some(u64::from_le_bytes(result));
        Ok(())
    }

    fn resume(&mut self) -> Result<()> {
        self.failure.report()?;
        if let Some(value) = self.reply.take() {
            let header = Header { command: REPLY, padding: 0, size: size_of_val(&value) as u64 };
            self.socket.write_all(&[header.as_bytes(), value.as_bytes()].concat())?;
        }
        Ok(())
    }
}

impl Host for Proxy {
    fn dma_read(&mut self, address: u64, data: &mut [u8]) -> Result<(), DmaFault> {
        self.failure.check(self.memory.read(address, data))
    }

    fn dma_write(&mut self, address: u64, data: &[u8]) -> Result<(), DmaFault> {
        self.failure.check(self.memory.write(address, data))
    }

    fn send_message(&mut self, address: u64, data: u32) {
        self.tell_qtest(&format!("writel {address:#x} {data:#x}\n"));
    }

    fn set_intx(&mut self, asserted: bool) {
        let level = u8::from(asserted);
        self.tell_qtest(&format!("set_irq_in /machine/q35/ioapic unnamed-gpio-in {IRQ} {level}\n"));
    }
}
