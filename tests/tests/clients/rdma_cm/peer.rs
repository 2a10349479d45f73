//! The ribs side of connections with Linux's programs.

use std::{
    collections::VecDeque,
    net::{IpAddr, SocketAddr},
    ops::Range,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use ibbus::{upper::*, verbs::*};
use ribs_sim_kernel::Kernel;
use ribs_tests::{ADDRESSES, client::passive};

/// Generous, as an emulated guest on a busy host is slow.
pub const LIMIT: Duration = Duration::from_secs(120);
const PATIENCE: Patience = Patience { timeout_ms: 4000, retries: 15 };

/// How many receives a link keeps posted.
pub const MESSAGES: usize = 10;
/// Many packets, and not a whole number of them.
pub const PING_SIZE: usize = 20_001;

// The layout of a link's buffer.
const OUTGOING: usize = 0;
const INCOMING: usize = 4096;
pub const SOURCE: Range<usize> = 8192..8192 + PING_SIZE;
pub const SINK: Range<usize> = 32768..32768 + PING_SIZE;

#[derive(Default)]
struct News {
    requests: VecDeque<Incoming>,
    path: Option<ibbus::Result<Path>>,
    /// Each event, with its connection's token.
    events: Vec<(u64, Step)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Replied,
    Established,
    Ended(ibbus::Result),
}

#[derive(Clone, Default)]
struct Inbox(Arc<Mutex<News>>);

impl Handler for Inbox {
    fn path(&self, _: u64, path: ibbus::Result<&Path>) {
        self.0.lock().unwrap().path = Some(path.copied());
    }

    fn incoming(&self, _: u64, request: Incoming) {
        self.0.lock().unwrap().requests.push_back(request);
    }

    fn connection(&self, token: u64, event: ConnectionEvent<'_>) {
        let step = match event {
            ConnectionEvent::Replied(_) => Step::Replied,
            ConnectionEvent::Established(_) => Step::Established,
            ConnectionEvent::Ended(ending) => Step::Ended(ending.result),
            _ => return,
        };
        self.0.lock().unwrap().events.push((token, step));
    }
}

fn wait<T>(k: &Kernel, what: &str, mut probe: impl FnMut() -> Option<T>) -> Result<T> {
    let end = k.now() + LIMIT;
    while k.now() < end {
        if let Some(found) = probe() {
            return Ok(found);
        }
        k.sleep(Duration::from_millis(10));
    }
    bail!("waited in vain for {what}")
}

/// The ribs side.
pub struct Peer<'k> {
    k: &'k Kernel,
    edge: Interface,
    client: Client,
    inbox: Inbox,
    /// Of the guest's port.
    linux_guid: u64,
    last_token: u64,
    /// Whether new links get receives. If not, Linux is to try a send only three times.
    pub is_ready: bool,
}

/// A connection's queues and memory.
pub struct Link<'k> {
    k: &'k Kernel,
    pub token: u64,
    pub sends: SendQueue,
    receives: ReceiveQueue,
    send_cq: Cq,
    receive_cq: Cq,
    pub buffer: DmaBuffer,
    pub region: MemoryRegion,
}

impl<'k> Peer<'k> {
    pub fn new(k: &'k Kernel, linux_guid: u64) -> Result<Self> {
        let devices = k.devices();
        let child = devices.with_id(r"RIBS\Peer").next().context("there is no static child")?;
        let (edge, inbox) = (crate::upper_edge(k, &child.instance_path)?, Inbox::default());
        let client = edge.open(&passive(), inbox.clone())?;
        Ok(Self { k, edge, client, inbox, linux_guid, last_token: 0, is_ready: true })
    }

    fn offer(&self) -> Offer<'static> {
        Offer {
            access: Access::REMOTE_READ | Access::REMOTE_WRITE,
            responder_depth: 1,
            requester_depth: 1,
            rnr_retry: if self.is_ready { 7 } else { 2 },
            ..Offer::default()
        }
    }

    /// A QP in Init, with room for all that the peer may send before it is answered.
    fn link(&mut self, pkey_index: u16) -> Result<(Qp, Link<'k>)> {
        let (hca, passive, depth) = (self.edge.hca(), &passive(), 2 * MESSAGES as u32);
        let (pd, buffer) = (hca.alloc_pd(passive)?, hca.alloc_dma(passive, SINK.end)?);
        let access = Access::LOCAL_WRITE | self.offer().access;
        let region = pd.register(passive, &buffer, 0..SINK.end, access)?;
        let cq = || hca.create_cq(passive, depth, || ());
        let (send_cq, receive_cq) = (cq()?, cq()?);
        let capacity = QpCapacity {
            sends: depth,
            receives: depth,
            send_segments: 1,
            receive_segments: 1,
            inline_bytes: 0,
        };
        let request = QpRequest { kind: QpKind::RC, port: self.edge.port(), capacity };
        let (qp, sends, receives) = pd.create_qp(passive, &send_cq, &receive_cq, &request)?;
        qp.modify(passive, &QpChange { state: QpState::INIT, pkey_index, qkey: 0 })?;
        self.last_token += 1;
        let (k, token) = (self.k, self.last_token);
        let mut link = Link { k, token, sends, receives, send_cq, receive_cq, buffer, region };
        if self.is_ready {
            (0..MESSAGES).try_for_each(|_| link.post_receive())?;
        }
        Ok((qp, link))
    }

    fn next_step(&self, link: &Link) -> Result<Step> {
        wait(self.k, "news of a connection", || {
            let events = &mut self.inbox.0.lock().unwrap().events;
            let at = events.iter().position(|&(token, _)| token == link.token)?;
            Some(events.remove(at).1)
        })
    }

    pub fn expect(&self, link: &Link, expected: Step) -> Result<()> {
        let step = self.next_step(link)?;
        ensure!(step == expected, "expected {expected:?}, and got {step:?}");
        Ok(())
    }

    pub fn listen(&self, port: u16) -> Result<Listener> {
        let (service_id, kind) = (IpProtocol::TCP.service_id(port), QpKind::RC);
        let request = ListenRequest { service_id, kind, backlog: 8, ..ListenRequest::default() };
        Ok(self.client.listen(0, &request)?)
    }

    pub fn accept(&mut self) -> Result<(Connection, Link<'k>)> {
        let request = wait(self.k, "a REQ", || self.inbox.0.lock().unwrap().requests.pop_front())?;
        let ip = request.ip().context("the request has no addresses")?;
        ensure!([ip.destination(), ip.source().ip()] == ADDRESSES.map(IpAddr::from), "{ip:?}");
        let (qp, link) = self.link(request.info().pkey_index)?;
        let connection = request.accept(&passive(), link.token, qp, &self.offer())?;
        self.expect(&link, Step::Established)?;
        Ok((connection, link))
    }

    /// Tries until the guest's program listens.
    pub fn connect(&mut self, ip_port: u16) -> Result<(Connection, Link<'k>)> {
        let (port, pkey) = (self.edge.port(), self.edge.pkey());
        let mut dgid = self.client.query_port(port)?.gid;
        dgid[8..].copy_from_slice(&self.linux_guid.to_be_bytes());
        let question = PathRequest { port, pkey, dgid, patience: PATIENCE, ..Default::default() };
        self.client.query_path(0, &question)?;
        let path = wait(self.k, "a path", || self.inbox.0.lock().unwrap().path.take())??;
        let ip = IpHeader::new(SocketAddr::from((ADDRESSES[0], 50_000)), ADDRESSES[1].into());
        let request = ConnectRequest {
            service_id: IpProtocol::TCP.service_id(ip_port),
            ip: ip.as_ref(),
            offer: self.offer(),
            path,
            patience: PATIENCE,
            kind: QpKind::RC,
            retry_count: 7,
        };
        let end = self.k.now() + LIMIT;
        loop {
            let (qp, link) = self.link(self.client.find_pkey(port, pkey)?.index)?;
            let connection = self.client.connect(&passive(), link.token, qp, &request)?;
            match self.next_step(&link)? {
                Step::Replied => {
                    connection.establish(&passive(), &[])?;
                    self.expect(&link, Step::Established)?;
                    return Ok((connection, link));
                }
                Step::Ended(Err(ibbus::Status::REJECTED)) if self.k.now() < end => {
                    self.k.sleep(Duration::from_millis(500));
                }
                step => bail!("cannot connect: {step:?}"),
            }
        }
    }
}

impl Link<'_> {
    fn post_receive(&mut self) -> Result<()> {
        Ok(self.receives.receive(0, &[self.region.span(INCOMING..SOURCE.start)?])?)
    }

    fn next(k: &Kernel, cq: &mut Cq) -> Result<Completion> {
        wait(k, "a completion", || cq.poll(&mut [Completion::default()]).first().copied())
    }

    /// Waits for this many sends and then receives to end, in whatever way.
    pub fn statuses(&mut self, sends: usize, receives: usize) -> Result<Vec<CompletionStatus>> {
        let status = |index| {
            let cq = if index < sends { &mut self.send_cq } else { &mut self.receive_cq };
            Ok(Self::next(self.k, cq)?.status)
        };
        (0..sends + receives).map(status).collect()
    }

    fn complete(k: &Kernel, cq: &mut Cq) -> Result<Completion> {
        let done = Self::next(k, cq)?;
        ensure!(done.status == CompletionStatus::SUCCESS, "{done:?}");
        Ok(done)
    }

    /// Does one request on a part of the buffer, to its end.
    pub fn work(
        &mut self,
        part: Range<usize>,
        make: impl for<'a> FnOnce(&'a [Span<'a>]) -> Work<'a>,
    ) -> Result<()> {
        self.sends.submit(&[make(&[self.region.span(part)?])]).status.ok()?;
        Self::complete(self.k, &mut self.send_cq).map(drop)
    }

    pub fn send(&mut self, message: &[u8]) -> Result<()> {
        self.buffer.write(OUTGOING, message)?;
        self.work(OUTGOING..OUTGOING + message.len(), |spans| Work::send(0, spans))
    }

    pub fn receive(&mut self, length: usize) -> Result<Vec<u8>> {
        let done = Self::complete(self.k, &mut self.receive_cq)?;
        ensure!(done.length as usize == length, "expected {length} bytes: {done:?}");
        self.post_receive()?;
        self.read(INCOMING..INCOMING + length)
    }

    pub fn read(&self, part: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; part.len()];
        self.buffer.read(part.start, &mut bytes)?;
        Ok(bytes)
    }
}
