//! The echo protocol (RFC 862): the servers, and a TCP client.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use smoltcp::{
    iface::{SocketHandle, SocketSet},
    socket::{tcp, udp},
};

use super::Stack;

const PORT: u16 = 7;
const FIRST_DYNAMIC_PORT: u16 = 0xc000;
const CONNECTIONS: usize = 4;
const BUFFER: usize = 128 << 10;

fn tcp_socket() -> tcp::Socket<'static> {
    let buffer = || tcp::SocketBuffer::new(vec![0; BUFFER]);
    let mut socket = tcp::Socket::new(buffer(), buffer());
    socket.set_nagle_enabled(false);
    socket
}

pub struct EchoServer {
    streams: [SocketHandle; CONNECTIONS],
    datagrams: SocketHandle,
}

impl EchoServer {
    pub fn new(sockets: &mut SocketSet<'static>) -> Self {
        let buffer =
            || udp::PacketBuffer::new(vec![udp::PacketMetadata::EMPTY; 64], vec![0; BUFFER]);
        let mut datagrams = udp::Socket::new(buffer(), buffer());
        datagrams.bind(PORT).expect("the socket is new");
        let streams = [(); CONNECTIONS].map(|()| sockets.add(tcp_socket()));
        let server = Self { streams, datagrams: sockets.add(datagrams) };
        server.serve(sockets);
        server
    }

    pub fn serve(&self, sockets: &mut SocketSet<'_>) {
        let socket = sockets.get_mut::<udp::Socket>(self.datagrams);
        while let Ok((data, sender)) =
            socket.recv().map(|(data, from)| (data.to_vec(), from.endpoint))
        {
            // A datagram that finds no room is lost, as UDP allows.
            let _ = socket.send_slice(&data, sender);
        }

        for stream in self.streams {
            let socket = sockets.get_mut::<tcp::Socket>(stream);
            if !socket.is_open() {
                socket.listen(PORT).expect("the socket is closed");
            }
            if socket.can_recv() && socket.can_send() {
                let mut data = vec![0; socket.recv_queue().min(BUFFER - socket.send_queue())];
                socket.recv_slice(&mut data).expect("it can receive");
                socket.send_slice(&data).expect("it can send");
            }
            if socket.state() == tcp::State::CloseWait && !socket.can_recv() {
                socket.close();
            }
        }
    }
}

pub struct EchoClient<'a> {
    socket: SocketHandle,
    unsent: &'a [u8],
    echoed: Vec<u8>,
}

impl<'a> EchoClient<'a> {
    pub fn connect(stack: &mut Stack, to: Ipv4Addr, data: &'a [u8]) -> Result<Self> {
        let from_port = FIRST_DYNAMIC_PORT | stack.next_serial();
        let (interface, _) = stack.interface.as_mut().context("the adapter has no link")?;
        let mut socket = tcp_socket();
        socket.connect(interface.context(), (to, PORT), from_port)?;
        Ok(Self { socket: stack.sockets().add(socket), unsent: data, echoed: Vec::new() })
    }

    /// Sends what fits and takes what has come back. Tells whether the connection has ended.
    pub fn advance(&mut self, stack: &mut Stack) -> bool {
        let socket = stack.sockets.get::<tcp::Socket>(self.socket);
        if !socket.can_recv() && !socket.can_send() {
            return !socket.is_open();
        }
        let socket = stack.sockets().get_mut::<tcp::Socket>(self.socket);
        if let Ok(sent) = socket.send_slice(self.unsent) {
            self.unsent = &self.unsent[sent..];
            if self.unsent.is_empty() {
                socket.close();
            }
        }
        let start = self.echoed.len();
        self.echoed.resize(start + socket.recv_queue(), 0);
        socket.recv_slice(&mut self.echoed[start..]).unwrap_or_default();
        false
    }

    pub fn close(self, stack: &mut Stack) -> Vec<u8> {
        stack.sockets().remove(self.socket);
        self.echoed
    }
}
