//! The seam between a machine and the protocol by which QEMU reaches its PCI function.

use std::{
    fs::File,
    io::{self, IoSliceMut, Read},
    mem::MaybeUninit,
    os::{fd::BorrowedFd, unix::net::UnixStream},
};

use anyhow::{Result, anyhow, ensure};
use ribs_sim_base::pci::{DmaFault, Function, Host};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use zerocopy::{FromBytes, IntoBytes};

/// The most descriptors that come with one message.
pub(crate) const MAX_FILES: usize = 8;
/// The most bytes that follow a header.
const MAX_BODY: u64 = 8192;

pub(crate) trait Transport: Host {
    /// Readable when [`Self::serve`] has a request.
    fn socket(&self) -> BorrowedFd<'_>;

    /// Carries out one request.
    fn serve(&mut self, function: &mut dyn Function) -> Result<()>;

    /// Lets the guest go on after its request, and reports what has failed since the last call.
    fn resume(&mut self) -> Result<()>;
}

/// Keeps the first error of a [`Host`]'s, whose methods cannot return it.
#[derive(Default)]
pub(crate) struct Failure(Option<io::Error>);

impl Failure {
    pub fn check(&mut self, result: io::Result<()>) -> Result<(), DmaFault> {
        result.map_err(|error| {
            self.0.get_or_insert(error);
            DmaFault
        })
    }

    pub fn report(&mut self) -> io::Result<()> {
        self.0.take().map_or(Ok(()), Err)
    }
}

/// Reads a message: its header, its body, whose size the header gives, and its descriptors.
pub(crate) fn receive<H: FromBytes + IntoBytes>(
    mut socket: &UnixStream,
    body_size: fn(&H) -> u64,
) -> Result<(H, Vec<u8>, Vec<File>)> {
    let mut header = H::new_zeroed();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let buffers = &mut [IoSliceMut::new(header.as_mut_bytes())];
    let received = rustix::net::recvmsg(socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC);
    socket.read_exact(&mut header.as_mut_bytes()[received.map_err(io::Error::from)?.bytes..])?;
    let mut files = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            files.extend(rights.map(File::from));
        }
    }
    let size = body_size(&header);
    ensure!(size <= MAX_BODY, "QEMU sent a message of {size} bytes");
    let mut body = vec![0; size as usize];
    socket.read_exact(&mut body)?;
    Ok((header, body, files))
}

pub(crate) fn parse<T: FromBytes>(body: &[u8]) -> Result<T> {
    T::read_from_prefix(body)
        .map(|(value, _)| value)
        .map_err(|_| anyhow!("QEMU sent a short message"))
}
