//! A vfio-user server, for QEMU's `vfio-user-pci`.
//!
//! The `vfio_user` crate does not fit: its server keeps the thread until the client leaves, and the
//! function must work between requests, on the thread of the rest of the simulation.

mod interrupts;
mod message;
#[cfg(test)]
mod tests;

use std::{
    fs::File,
    io::Write,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::{UnixListener, UnixStream},
    },
};

use anyhow::{Context, Result};
use ribs_sim_base::pci::{DmaFault, Function, Host};
use rustix::io::Errno;
use tempfile::TempDir;
use zerocopy::{FromZeros, IntoBytes};

use self::{interrupts::Interrupts, message::*};
use crate::{
    config::{self, Bar},
    launch::CommandLine,
    memory::{Memory, Region},
    transport::{Failure, MAX_FILES, Transport, parse, receive},
};

const CONFIG_SIZE: u64 = 4096;
/// The longest access to a region.
const MAX_TRANSFER: u32 = 4096;
/// QEMU's own five seconds are too few for a simulation on a busy host.
const REPLY_MILLISECONDS: u32 = 600_000;

enum Socket {
    /// QEMU takes only a path. The folder goes once it has connected.
    Listening {
        listener: UnixListener,
        _folder: TempDir,
    },
    Connected(UnixStream),
}

pub(crate) struct VfioUser {
    socket: Socket,
    memory: Memory,
    interrupts: Interrupts,
    reply: Vec<u8>,
    failure: Failure,
}

impl VfioUser {
    /// Adds the device to a QEMU that is about to start.
    pub fn attach(line: &mut CommandLine) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("ribs-").tempdir()?;
        let path = folder.path().join("vfio");
        let listener = UnixListener::bind(&path)
            .with_context(|| format!("cannot make the socket {}", path.display()))?;
        let path = path.display().to_string().replace('\\', r"\\").replace('"', "\\\"");
        let socket = format!(r#"{{"type":"unix","path":"{path}"}}"#);
        let options = format!(r#""socket":{socket},"x-msg-timeout":{REPLY_MILLISECONDS}"#);
        line.option("-device", format!(r#"{{"driver":"vfio-user-pci",{options}}}"#));
        Ok(Self::new(Socket::Listening { listener, _folder: folder }))
    }

    fn new(socket: Socket) -> Self {
        let (memory, interrupts, reply, failure) = Default::default();
        Self { socket, memory, interrupts, reply, failure }
    }

    /// Gives the body of the reply. An [`Errno`] is a refusal, and any other error ends the run.
    fn answer(
        &mut self,
        function: &mut dyn Function,
        command: u16,
        body: &[u8],
        mut files: Vec<File>,
    ) -> Result<Vec<u8>> {
        match command {
            VERSION => {
                let limits =
                    format!(r#""max_msg_fds":{MAX_FILES},"max_data_xfer_size":{MAX_TRANSFER}"#);
                let capabilities = format!("{{\"capabilities\":{{{limits}}}}}\0");
                return Ok([[0u16; 2].as_bytes(), capabilities.as_bytes()].concat());
            }
            DMA_MAP => {
                let DmaMap { flags, offset, address, size, .. } = parse(body)?;
                // The rest is ROM and other devices' memory.
                if let Some(file) = files.pop().filter(|_| flags & DmaMap::WRITE != 0) {
                    self.memory.0.push(Region { address, size, file, offset });
                }
            }
            DMA_UNMAP => {
                let unmap: DmaUnmap = parse(body)?;
                self.memory.0.retain(|region| {
                    unmap.flags & DmaUnmap::ALL == 0
                        && region.address.wrapping_sub(unmap.address) >= unmap.size
                });
                return Ok(unmap.as_bytes().into());
            }
            DEVICE_GET_INFO => return Ok(DeviceInfo::PCI.as_bytes().into()),
            DEVICE_GET_REGION_INFO => {
                let index = parse::<RegionInfo>(body)?.index;
                let bar = Bar::all(function).into_iter().find(|bar| index == bar.index.into());
                let size = match index {
                    RegionInfo::CONFIG => CONFIG_SIZE,
                    _ => bar.map_or(0, |bar| bar.size(function, self)),
                };
                let flags = if size == 0 { 0 } else { RegionInfo::READ_WRITE };
                let argsz = size_of::<RegionInfo>() as u32;
                let info = RegionInfo { argsz, flags, index, size, ..RegionInfo::new_zeroed() };
                return Ok(info.as_bytes().into());
            }
            DEVICE_GET_IRQ_INFO => {
                let mut info: IrqInfo = parse(body)?;
                info.count = interrupts::count(function, info.index);
                info.flags = match info.index {
                    IrqInfo::INTX => IrqInfo::EVENTFD | IrqInfo::MASKABLE | IrqInfo::AUTOMASKED,
                    _ => IrqInfo::EVENTFD,
                };
                return Ok(info.as_bytes().into());
            }
            DEVICE_SET_IRQS => {
                self.interrupts.set(&parse(body)?, files)?;
                self.interrupts.deliver_intx()?;
                self.fill_msi_x_table(function)?;
            }
            REGION_READ => return read(function, &parse(body)?),
            REGION_WRITE => {
                let access = parse(body)?;
                self.write(function, &access, &body[size_of_val(&access)..])?;
                return Ok(access.as_bytes().into());
            }
            DEVICE_RESET => config::reset(function, self),
            _ => return Err(Errno::NOTSUP.into()),
        }
        Ok(Vec::new())
    }

    fn write(
        &mut self,
        function: &mut dyn Function,
        access: &RegionAccess,
        data: &[u8],
    ) -> Result<()> {
        let data = data.get(..access.count as usize).ok_or(Errno::INVAL)?;
        match target(access)? {
            Target::Bar(bar) => Ok(function.bar_write(self, bar, access.offset, data)?),
            Target::Config(offset) => {
                function.config_write(self, offset, data);
                // The driver may be restoring a function that it has reset behind QEMU's back.
                self.fill_msi_x_table(function)
            }
        }
    }

    fn fill_msi_x_table(&mut self, function: &mut dyn Function) -> Result<()> {
        for (bar, offset, value) in self.interrupts.table_writes(function) {
            function.bar_write(self, bar, offset, &value.to_le_bytes())?;
        }
        Ok(())
    }
}

enum Target {
    Bar(u8),
    Config(u16),
}

fn target(&RegionAccess { offset, region, count }: &RegionAccess) -> Result<Target, Errno> {
    match region {
        _ if count > MAX_TRANSFER => Err(Errno::INVAL),
        RegionInfo::CONFIG if offset <= CONFIG_SIZE - u64::from(count) => {
            Ok(Target::Config(offset as u16))
        }
        _ if region < config::BARS.into() => Ok(Target::Bar(region as u8)),
        _ => Err(Errno::INVAL),
    }
}

fn read(function: &mut dyn Function, access: &RegionAccess) -> Result<Vec<u8>> {
    let target = target(access)?;
    let mut data = vec![0; access.count as usize];
    match target {
        Target::Bar(bar) => function.bar_read(bar, access.offset, &mut data)?,
        Target::Config(offset) => function.config_read(offset, &mut data),
    }
    Ok([access.as_bytes(), &data].concat())
}

impl Transport for VfioUser {
    fn socket(&self) -> BorrowedFd<'_> {
        match &self.socket {
            Socket::Listening { listener, .. } => listener.as_fd(),
            Socket::Connected(socket) => socket.as_fd(),
        }
    }

    fn serve(&mut self, function: &mut dyn Function) -> Result<()> {
        let (request, body, files) = match &self.socket {
            Socket::Connected(socket) => receive(socket, Header::body_size)?,
            Socket::Listening { listener, .. } => {
                self.socket = Socket::Connected(listener.accept()?.0);
                return Ok(());
            }
        };
        let (flags, error, body) = match self.answer(function, request.command, &body, files) {
            Ok(body) => (Header::REPLY, 0, body),
            Err(error) => {
                let errno = error.downcast::<Errno>()?.raw_os_error();
                (Header::REPLY | Header::ERROR, errno as u32, Vec::new())
            }
        };
        if request.flags & Header::NO_REPLY == 0 {
            let size = (size_of::<Header>() + body.len()) as u32;
            self.reply = [Header { size, flags, error, ..request }.as_bytes(), &body].concat();
        }
        Ok(())
    }

    fn resume(&mut self) -> Result<()> {
        self.failure.report()?;
        if let Socket::Connected(socket) = &mut self.socket {
            socket.write_all(&std::mem::take(&mut self.reply))?;
        }
        Ok(())
    }
}

impl Host for VfioUser {
    fn dma_read(&mut self, address: u64, data: &mut [u8]) -> Result<(), DmaFault> {
        self.failure.check(self.memory.read(address, data))
    }

    fn dma_write(&mut self, address: u64, data: &[u8]) -> Result<(), DmaFault> {
        self.failure.check(self.memory.write(address, data))
    }

    fn send_message(&mut self, address: u64, data: u32) {
        let _ = self.failure.check(self.interrupts.send_message(address, data));
    }

    fn set_intx(&mut self, asserted: bool) {
        let _ = self.failure.check(self.interrupts.set_intx(asserted));
    }
}
