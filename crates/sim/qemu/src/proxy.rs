//! QEMU's `x-pci-proxy-dev`. Without KVM it cannot carry interrupts, so they go through qtest.

use std::{
    io::{self, IoSliceMut, Read, Write},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
};

use anyhow::{Result, anyhow, bail, ensure};
use ribs_sim_base::pci::{DmaFault, Function, Host};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::{
    guest::Qemu,
    memory::{Memory, Region},
    transport::Transport,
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
    failure: Option<io::Error>,
}

impl Proxy {
    /// Adds the device to a QEMU that is about to start.
    pub fn attach(qemu: &mut Qemu) -> Result<Self> {
        let ((socket, device), (qtest, test)) = (qemu.socket()?, qemu.socket()?);
        qemu.option("-device", format!("x-pci-proxy-dev,id=function,addr={SLOT},fd={device}"));
        qemu.option("-chardev", format!("socket,id=qtest,fd={test}"));
        qemu.option("-object", "qtest,id=interrupts,chardev=qtest,log=none");
        Ok(Self { socket, qtest, memory: Memory::default(), reply: None, failure: None })
    }

    fn receive(&mut self) -> Result<(u32, Vec<u8>, Vec<OwnedFd>)> {
        let mut header = Header::new_zeroed();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_REGIONS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let buffers = &mut [IoSliceMut::new(header.as_mut_bytes())];
        let received =
            rustix::net::recvmsg(&self.socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        self.socket.read_exact(&mut header.as_mut_bytes()[received.bytes..])?;
        let mut files = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                files.extend(rights);
            }
        }
        ensure!(
            header.size <= size_of::<MemoryMap>() as u64,
            "QEMU sent a message of {} bytes",
            header.size
        );
        let mut body = vec![0; header.size as usize];
        self.socket.read_exact(&mut body)?;
        Ok((header.command, body, files))
    }

    fn tell_qtest(&mut self, line: &str) {
        // Its answers say nothing, but must not pile up.
        let mut answers = [0; 256];
        let _ = rustix::net::recv(&self.qtest, &mut answers, RecvFlags::DONTWAIT);
        let result = self.qtest.write_all(line.as_bytes());
        let _ = self.check(result);
    }

    fn check(&mut self, result: io::Result<()>) -> Result<(), DmaFault> {
        result.map_err(|error| {
            self.failure.get_or_insert(error);
            DmaFault
        })
    }
}

fn parse<T: FromBytes>(body: &[u8]) -> Result<T> {
    T::read_from_prefix(body)
        .map(|(value, _)| value)
        .map_err(|_| anyhow!("QEMU sent a short message"))
}

/// The BAR that an address is in, and the offset. QEMU has checked that it is in one.
fn decode(function: &mut dyn Function, address: u64) -> Option<(u8, u64)> {
    const FIRST_BAR: u16 = 0x10;
    const IS_64_BIT: u64 = 4;
    let mut word = |bar: u8| {
        let mut word = 0u32;
        function.config_read(FIRST_BAR + 4 * u16::from(bar), word.as_mut_bytes());
        u64::from(word)
    };
    let (mut bar, mut candidates) = (0, Vec::new());
    while bar < 6 {
        let low = word(bar);
        let is_wide = low & IS_64_BIT != 0;
        let base = low & !0xf | if is_wide { word(bar + 1) << 32 } else { 0 };
        candidates
            .extend(address.checked_sub(base).filter(|_| base != 0).map(|offset| (bar, offset)));
        bar += 1 + u8::from(is_wide);
    }
    candidates.into_iter().min_by_key(|&(_, offset)| offset)
}

impl Transport for Proxy {
    fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    fn serve(&mut self, function: &mut dyn Function) -> Result<()> {
        let (command, body, files) = self.receive()?;
        let mut result = [0; 8];
        match command {
            MEMORY_MAP => {
                let MemoryMap { addresses, sizes, offsets } = parse(&body)?;
                let regions = files.into_iter().zip(0..MAX_REGIONS).map(|(file, index)| Region {
                    address: addresses[index],
                    size: sizes[index],
                    file: file.into(),
                    offset: offsets[index],
                });
                self.memory = Memory(regions.collect());
                return Ok(());
            }
            INTERRUPT_FILES => return Ok(()),
            // It comes only before the guest starts, as a reboot ends QEMU.
            RESET => {}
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
        if let Some(failure) = self.failure.take() {
            return Err(failure.into());
        }
        if let Some(value) = self.reply.take() {
            let header = Header { command: REPLY, padding: 0, size: size_of_val(&value) as u64 };
            self.socket.write_all(&[header.as_bytes(), value.as_bytes()].concat())?;
        }
        Ok(())
    }
}

impl Host for Proxy {
    fn dma_read(&mut self, address: u64, data: &mut [u8]) -> Result<(), DmaFault> {
        self.check(self.memory.read(address, data))
    }

    fn dma_write(&mut self, address: u64, data: &[u8]) -> Result<(), DmaFault> {
        self.check(self.memory.write(address, data))
    }

    fn send_message(&mut self, address: u64, data: u32) {
        self.tell_qtest(&format!("writel {address:#x} {data:#x}\n"));
    }

    fn set_intx(&mut self, asserted: bool) {
        let level = u8::from(asserted);
        self.tell_qtest(&format!("set_irq_in /machine/q35/ioapic unnamed-gpio-in {IRQ} {level}\n"));
    }
}
