//! What a kernel would do for the programs: route MADs to them, retry and time out.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{self, ErrorKind},
    os::unix::net::UnixDatagram,
    time::Duration,
};

use ribs_sim_fabric::{Datagram, ManagementPort};
use ribs_wire::mad::{Class, Method};
use zerocopy::IntoBytes;

use crate::protocol::{self, Control, Transfer};

/// OpenSM's defaults, as the library does not pass on what a program asks for.
const TIMEOUT: Duration = Duration::from_millis(200);
const RETRIES: u8 = 3;
/// A request's transaction ID carries its client's number from this bit up.
const CLIENT_SHIFT: u32 = 48;
/// The most MADs that wait for a program to read them.
const BACKLOG: usize = 4096;

struct Client {
    socket: UnixDatagram,
    outbox: VecDeque<Transfer>,
}

struct Request {
    client: u16,
    /// As the client sent it.
    datagram: Datagram,
    due: Duration,
    retries: u8,
}

pub struct MadLayer {
    pub port: ManagementPort,
    base: String,
    control: UnixDatagram,
    clients: BTreeMap<u16, Client>,
    /// The client that gets unsolicited MADs.
    manager: Option<u16>,
    /// By transaction ID on the wire.
    requests: BTreeMap<u64, Request>,
}

impl MadLayer {
    /// `base` starts the name of each socket.
    pub fn new(port: ManagementPort, base: &str) -> io::Result<Self> {
        Ok(Self {
            port,
            base: base.into(),
            control: protocol::bind(base, "ctl")?,
            clients: BTreeMap::new(),
            manager: None,
            requests: BTreeMap::new(),
        })
    }

    /// Serves all that is waiting. `client_of` numbers the processes that may connect.
    pub fn advance(&mut self, now: Duration, client_of: impl Fn(u32) -> Option<u16>) {
        while let Some((mut message, sender)) = protocol::receive(&self.control) {
            if self.answer(&mut message, &client_of).is_none() {
                message.kind = Control::ERROR;
            }
            // It fails only if the program has gone, which its exit status tells.
            let _ = self.control.send_to_addr(message.as_bytes(), &sender);
        }

        let sent = self.clients.iter().flat_map(|(&number, client)| {
            std::iter::from_fn(move || Some((number, protocol::receive(&client.socket)?.0)))
        });
        for (client, transfer) in sent.collect::<Vec<_>>() {
            self.send(now, client, &transfer);
        }
        for datagram in self.port.receive() {
            self.route(datagram);
        }
        self.retry(now);

        for Client { socket, outbox } in self.clients.values_mut() {
            let is_done = |transfer: &mut Transfer| {
                !socket
                    .send(transfer.as_bytes())
                    .is_err_and(|it| it.kind() == ErrorKind::WouldBlock)
            };
            while outbox.pop_front_if(is_done).is_some() {}
        }
    }

    pub fn disconnect(&mut self, client: u16) {
        self.clients.remove(&client);
        self.set_is_sm(client, false);
    }

    fn answer(
        &mut self,
        message: &mut Control,
        client_of: impl Fn(u32) -> Option<u16>,
    ) -> Option<()> {
        let (node, port) = (self.port.node_info(), self.port.port());
        let client = u16::try_from(message.client).ok().filter(|it| self.clients.contains_key(it));
        match message.kind {
            Control::CONNECT => {
                let (pid, number) = (message.first_word(), client_of(message.first_word())?);
                let socket = protocol::bind(&self.base, &format!("out{number}")).ok()?;
                socket
                    .connect_addr(&protocol::address(&self.base, &format!("in{pid}")).ok()?)
                    .ok()?;
                self.clients.insert(number, Client { socket, outbox: VecDeque::new() });
                message.fill(u32::from(number).as_bytes());
            }
            Control::DISCONNECT => self.disconnect(client?),
            Control::VENDOR => {
                message.data.fill(0);
                message
                    .fill([node.vendor_id(), node.device_id().into(), node.revision()].as_bytes());
            }
            Control::NODE_INFO => message.fill(&node.0),
            Control::PORT_INFO => message.fill(&port.info().with_local_port(node.local_port()).0),
            Control::PKEYS => {
                message.fill(&port.pkeys().flat_map(u16::to_be_bytes).collect::<Vec<_>>())
            }
            Control::SET_IS_SM => self.set_is_sm(client?, message.first_word() != 0),
            _ => return None,
        }
        Some(())
    }

    fn set_is_sm(&mut self, client: u16, is_sm: bool) {
        self.manager = if is_sm { Some(client) } else { self.manager.filter(|&it| it != client) };
        self.port.set_is_sm(self.manager.is_some());
    }

    fn send(&mut self, now: Duration, client: u16, transfer: &Transfer) {
        let datagram =
            Datagram { lid: transfer.dlid.get(), qp: transfer.dest_qp.get(), mad: transfer.mad };
        let method = datagram.mad.header.method();
        if method.is_response() || method == Method::SEND {
            return self.port.send(datagram);
        }
        let request = Request { client, datagram, due: now + TIMEOUT, retries: RETRIES };
        let tagged = request.tagged();
        self.requests.insert(tagged.mad.header.transaction_id(), request);
        self.port.send(tagged);
    }

    fn route(&mut self, mut datagram: Datagram) {
        let header = &mut datagram.mad.header;
        let client = if header.method().is_response() {
            self.requests.remove(&header.transaction_id()).map(|request| {
                header.set_transaction_id(request.datagram.mad.header.transaction_id());
                request.client
            })
        } else {
            // The library crashes on a class that its program has not registered.
            let class = header.class();
            self.manager.filter(|_| class.is_subnet_management() || class == Class::SUBN_ADM)
        };
        if let Some(client) = client {
            self.deliver(client, &datagram, 0);
        }
    }

    fn retry(&mut self, now: Duration) {
        let late: Vec<_> = self.requests.extract_if(.., |_, request| request.due <= now).collect();
        for (id, request) in late {
            if let Some(retries) = request.retries.checked_sub(1) {
                self.port.send(request.tagged());
                self.requests.insert(id, Request { due: now + TIMEOUT, retries, ..request });
            } else {
                self.deliver(request.client, &request.datagram, Transfer::TIMED_OUT);
            }
        }
    }

    fn deliver(&mut self, client: u16, datagram: &Datagram, status: u32) {
        let mut transfer = Transfer::new(datagram.mad);
        transfer.slid.set(datagram.lid);
        transfer.source_qp.set(datagram.qp);
        transfer.status.set(status);
        if let Some(client) = self.clients.get_mut(&client).filter(|it| it.outbox.len() < BACKLOG) {
            client.outbox.push_back(transfer);
        }
    }
}

impl Request {
    /// As it goes on the wire.
    fn tagged(&self) -> Datagram {
        let mut datagram = self.datagram;
        let own = datagram.mad.header.transaction_id() & ((1 << CLIENT_SHIFT) - 1);
        datagram.mad.header.set_transaction_id(u64::from(self.client) << CLIENT_SHIFT | own);
        datagram
    }
}
