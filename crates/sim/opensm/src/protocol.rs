//! The messages and sockets of `libumad2sim`.

use std::{
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
};

use ribs_wire::mad::Mad;
use zerocopy::{
    FromBytes, FromZeros, Immutable, IntoBytes,
    big_endian::{U16, U32, U64},
};

/// A request, or with `data` filled in its reply. In the host's byte order.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Control {
    magic: u32,
    pub client: u32,
    pub kind: u32,
    length: u32,
    pub data: [u8; 64],
}

impl Control {
    pub const ERROR: u32 = 0;
    /// The data starts with a process ID, and that of the reply with the client's number.
    pub const CONNECT: u32 = 1;
    pub const DISCONNECT: u32 = 2;
    /// The data starts with the vendor, the part and the revision, 32 bits each.
    pub const VENDOR: u32 = 4;
    pub const NODE_INFO: u32 = 7;
    pub const PORT_INFO: u32 = 8;
    pub const SET_IS_SM: u32 = 9;
    pub const PKEYS: u32 = 10;

    pub fn first_word(&self) -> u32 {
        u32::read_from_prefix(&self.data).map_or(0, |(word, _)| word)
    }

    /// Overwrites the start of the data with as much of `bytes` as fits.
    pub fn fill(&mut self, bytes: &[u8]) {
        self.data.iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
    }
}

/// A MAD in either direction.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Transfer {
    pub dlid: U16,
    after_dlid: [u8; 2],
    pub slid: U16,
    after_slid: [u8; 2],
    pub dest_qp: U32,
    pub source_qp: U32,
    /// An `errno`, with which a request comes back unanswered.
    pub status: U32,
    after_status: [u8; 4],
    length: U64,
    pub mad: Mad,
}

impl Transfer {
    pub const TIMED_OUT: u32 = 110;

    pub fn new(mad: Mad) -> Self {
        Self { length: (size_of::<Mad>() as u64).into(), mad, ..Self::new_zeroed() }
    }
}

/// Names are abstract, and include a final NUL.
pub fn address(base: &str, name: &str) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("{base}:{name}\0"))
}

pub fn bind(base: &str, name: &str) -> io::Result<UnixDatagram> {
    let socket = UnixDatagram::bind_addr(&address(base, name)?)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// The next message that is waiting, and its sender. One of the wrong size is passed over.
pub fn receive<T: FromBytes + IntoBytes>(socket: &UnixDatagram) -> Option<(T, SocketAddr)> {
    let mut message = T::new_zeroed();
    loop {
        let (length, sender) = socket.recv_from(message.as_mut_bytes()).ok()?;
        if length == size_of::<T>() {
            return Some((message, sender));
        }
    }
}
