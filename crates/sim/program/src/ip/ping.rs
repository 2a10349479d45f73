//! One ICMP echo request, and the check of its reply.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use smoltcp::{
    iface::SocketHandle,
    phy::ChecksumCapabilities,
    socket::icmp::{Endpoint, PacketBuffer, PacketMetadata, Socket},
    wire::{Icmpv4Packet, Icmpv4Repr},
};

use super::Stack;

const IDENTIFIER: u16 = 1;
const ICMP_HEADER: usize = 8;

pub struct Ping {
    socket: SocketHandle,
    sequence: u16,
    data: Vec<u8>,
}

impl Ping {
    pub fn send(stack: &mut Stack, to: Ipv4Addr, size: usize) -> Result<Self> {
        let sequence = stack.next_serial();
        let data: Vec<u8> = (usize::from(sequence)..).take(size).map(|n| (n % 251) as u8).collect();
        // There is room for late replies to earlier requests.
        let buffer =
            || PacketBuffer::new(vec![PacketMetadata::EMPTY; 4], vec![0; 4 * (ICMP_HEADER + size)]);
        let mut socket = Socket::new(buffer(), buffer());
        socket.bind(Endpoint::Ident(IDENTIFIER))?;
        let request = Icmpv4Repr::EchoRequest { ident: IDENTIFIER, seq_no: sequence, data: &data };
        let room =
            socket.send(request.buffer_len(), to.into()).with_context(|| format!("ping {to}"))?;
        request.emit(&mut Icmpv4Packet::new_unchecked(room), &ChecksumCapabilities::default());
        Ok(Self { socket: stack.sockets().add(socket), sequence, data })
    }

    /// Whether a reply has come that holds exactly what was sent.
    pub fn answered(&self, stack: &mut Stack) -> bool {
        let socket = stack.sockets.get_mut::<Socket>(self.socket);
        let wanted =
            Icmpv4Repr::EchoReply { ident: IDENTIFIER, seq_no: self.sequence, data: &self.data };
        while let Ok((bytes, _)) = socket.recv() {
            let packet = Icmpv4Packet::new_unchecked(bytes);
            if Icmpv4Repr::parse(&packet, &ChecksumCapabilities::default()) == Ok(wanted) {
                return true;
            }
        }
        false
    }

    pub fn close(self, stack: &mut Stack) {
        stack.sockets().remove(self.socket);
    }
}
