//! The access layer on a stand-in HCA, whose fabric is the test itself.

mod agents;
mod card;
mod connection_properties;
mod connections;
mod groups;
mod link;
mod paths;
mod ports;
mod properties;
mod requests;
mod transfers;

use std::{
    cell::{Cell, RefCell},
    mem,
    sync::{Arc, Mutex},
    time::Duration,
};

use card::{Card, FakeHca};
use ibbus::{
    Event, EventKind, Passive, Result, Status,
    upper::{
        CmEvent, CmEventKind, CmId, Group, GroupRequest, IpHeader, JoinState, MadRequest, Path,
        PathRequest, Patience, RejectReason,
    },
    verbs::{AddressVector, Completion, GRH_SIZE, QpKind},
};
use ribs_wire::{
    Gid, Mtu, Rate,
    mad::{MAD_SIZE, Mad, MadStatus},
    sa::{McMemberRecord, SaMad},
    smp::{PortInfo, PortState, Smp},
};
use zerocopy::{FromBytes, IntoBytes, transmute};

use crate::{
    Access, Call, Callee, ClientId, Host, Worker,
    device::{Incoming, Outgoing, carrier},
};

const LID: u16 = 4;
const SM_LID: u16 = 9;
const MGID: Gid = Gid::ipoib_broadcast(0xffff);
const PATIENCE: Patience = Patience { timeout_ms: 100, retries: 2 };
const TIMEOUT: Duration = Duration::from_millis(100);

#[expect(unsafe_code, reason = "a host thread may always block")]
// SAFETY: as above.
const PASSIVE: &Passive = &unsafe { Passive::assume() };

#[derive(Clone, Debug, PartialEq)]
enum Heard {
    Event(EventKind, u32),
    Mad(u64, Result<Vec<u8>>),
    Path(u64, Result<Path>),
    Group(u64, Result<Group>),
    Table(u64, Result<Vec<Vec<u8>>>),
    /// The QPN, the Q_Key and the private data.
    Service(u64, Result<(u32, u32, Vec<u8>)>),
    MadRequest(u64, Vec<u8>, AddressVector),
    Cm(Told),
}

/// A [`CmEvent`] and its token.
#[derive(Clone, Debug, PartialEq)]
struct Told {
    token: u64,
    kind: CmEventKind,
    status: Status,
    id: CmId,
    ip: Option<IpHeader>,
    data: Vec<u8>,
    reason: RejectReason,
    port: u16,
    pkey: u16,
}

#[derive(Clone, Default)]
struct Listener(Arc<Mutex<Vec<Heard>>>);

impl Listener {
    fn hear(&self, heard: Heard) {
        self.0.lock().unwrap().push(heard);
    }

    fn take(&self) -> Vec<Heard> {
        mem::take(&mut self.0.lock().unwrap())
    }
}

impl Callee for Listener {
    fn call(&self, call: Call<'_>) {
        self.hear(match call {
            Call::Event(event) => Heard::Event(event.kind, event.subject),
            Call::Mad(token, response) => Heard::Mad(token, response.map(Vec::from)),
            Call::Path(token, path) => Heard::Path(token, path.copied()),
            Call::Group(token, group) => Heard::Group(token, group.copied()),
            Call::Table(token, table) => {
                Heard::Table(token, table.map(|table| table.records().map(Vec::from).collect()))
            }
            Call::Service(token, it) => {
                Heard::Service(token, it.map(|it| (it.qpn, it.qkey, it.private_data.get().into())))
            }
            Call::MadRequest(token, it) => {
                Heard::MadRequest(token, it.mad.get().into(), it.address)
            }
            Call::Cm(
                token,
                &CmEvent { kind, status, id, ip, private_data, reason, port, pkey, .. },
            ) => {
                let (ip, data) = (ip.copied(), private_data.get().into());
                Heard::Cm(Told { token, kind, status, id, ip, data, reason, port, pkey })
            }
        });
    }
}

/// Its locks panic where the kernel's would deadlock.
struct TestHost {
    access: RefCell<Access<Listener>>,
    turn: RefCell<()>,
    now: Cell<Duration>,
}

impl Host for TestHost {
    type Handler = Listener;

    fn access<R>(&self, f: impl FnOnce(&mut Access<Listener>) -> R + Send) -> R {
        f(&mut self.access.borrow_mut())
    }

    fn in_turn(&self, _: &Passive, f: impl FnOnce()) {
        let _turn = self.turn.borrow_mut();
        f();
    }

    fn now(&self) -> Duration {
        self.now.get()
    }
}

/// An HCA with two ports, and one client.
struct Bench {
    hca: FakeHca,
    host: TestHost,
    worker: Worker<FakeHca>,
    client: ClientId,
    listener: Listener,
}

impl Bench {
    fn new() -> Self {
        Self::with_guid(card::GUID)
    }

    fn with_guid(guid: u64) -> Self {
        let hca = FakeHca::default();
        hca.0.borrow_mut().guid = guid;
        let access = RefCell::new(Access::new(2, Duration::ZERO).unwrap());
        let host = TestHost { access, turn: RefCell::default(), now: Cell::default() };
        let worker = Worker::start(PASSIVE, &host, hca.clone(), "ALPHA").unwrap();
        let listener = Listener::default();
        let client = host.access(|access| access.open(listener.clone())).unwrap();
        Self { hca, host, worker, client, listener }
    }

    /// With port 1 configured by a subnet manager.
    fn active() -> Self {
        let mut bench = Self::new();
        bench.configure(|info| info.with_port_state(PortState::ACTIVE));
        bench.listener.take();
        bench
    }

    fn card(&self) -> std::cell::RefMut<'_, Card> {
        self.hca.0.borrow_mut()
    }

    fn open(&self) -> (ClientId, Listener) {
        let listener = Listener::default();
        (self.host.access(|access| access.open(listener.clone())).unwrap(), listener)
    }

    /// Runs the worker until it would sleep, and returns what it sent.
    fn run(&mut self) -> Vec<Outgoing> {
        self.settle();
        mem::take(&mut self.card().sent)
    }

    /// Runs the worker, and returns when the next request is due. The worker itself always has a
    /// deadline, as it watches port 2.
    fn next_request(&mut self) -> Option<Duration> {
        self.settle();
        self.host.access(|access| access.next_deadline())
    }

    /// Returns when the worker wants to run again.
    fn settle(&mut self) -> Option<Duration> {
        let mut deadlines = (0..1000).map(|_| self.worker.run(PASSIVE, &self.host));
        let sleeps = |deadline: &Option<Duration>| deadline.is_none_or(|at| at > self.host.now());
        deadlines.find(sleeps).expect("the worker spins")
    }

    fn run_for_one(&mut self) -> Outgoing {
        let [sent] = self.run().try_into().unwrap();
        sent
    }

    fn after(&mut self, time: Duration) -> Vec<Outgoing> {
        self.host.now.set(self.host.now() + time);
        self.run()
    }

    fn report(&self, kind: EventKind, subject: u32) {
        self.host.access(|access| access.report(Event { kind, subject }));
    }

    /// A MAD comes in by port 1.
    fn arrive(&self, slid: u16, mad: impl Into<Mad>) {
        let incoming = incoming(slid, mad.into());
        self.card().deliver(1, carrier(incoming.mad.header.class()), incoming);
    }

    /// The subnet manager sets port 1's PortInfo. Returns what is sent after the response.
    fn configure(&mut self, change: impl FnOnce(PortInfo) -> PortInfo) -> Vec<Outgoing> {
        let info = self.card().port_info[0].with_lid(LID).with_master_sm_lid(SM_LID);
        self.arrive(SM_LID, Smp::set(1, &change(info)));
        let mut sent = self.run();
        assert_eq!(sent.remove(0).mad.header.status(), MadStatus::OK);
        sent
    }

    /// The request comes back as its own response.
    fn answer(&self, request: &Outgoing, status: MadStatus) {
        let response = Mad { header: request.mad.header.response(status), ..request.mad };
        self.arrive(request.address.dlid, response);
    }

    /// The administrator accepts a join or a query.
    fn admit(&self, request: &Outgoing) {
        let mut response = SaMad::from(request.mad);
        let record = response.attribute::<McMemberRecord>().with_mlid(0xc001).with_qkey(0xb1b);
        response.set_attribute(&record.with_mtu(Mtu::B2048).with_rate(Rate::G10).with_sl(3));
        self.answer(&Outgoing { mad: response.into(), ..request.clone() }, MadStatus::OK);
    }

    fn send_mad(&self, token: u64, dlid: u16, mad: impl Into<Mad>) -> Result {
        self.send_bytes(token, dlid, mad.into().as_bytes())
    }

    fn send_bytes(&self, token: u64, dlid: u16, mad: &[u8]) -> Result {
        let address = AddressVector { port: 1, dlid, pkey: 0xffff, ..Default::default() };
        let request = MadRequest { mad: mad.into(), address, qpn: 0, patience: PATIENCE };
        self.call(|access, client| access.send_mad(client, token, &request))
    }

    /// Each token asks for a path of its own.
    fn query_path(&self, client: ClientId, token: u64) -> Result {
        let request = path_request(token as u8 + 6);
        self.host.access(|access| access.query_path(client, token, &request))
    }

    /// Calls as the first client.
    fn call<R>(&self, f: impl FnOnce(&mut Access<Listener>, ClientId) -> R) -> R {
        f(&mut self.host.access.borrow_mut(), self.client)
    }

    fn join(&self, client: ClientId, token: u64, request: GroupRequest) -> Result {
        self.host.access(|access| access.join(client, token, &request))
    }

    fn leave(&self, client: ClientId, mgid: Gid) -> Result {
        self.host.access(|access| access.leave(client, 1, &mgid.0))
    }
}

fn incoming(slid: u16, mad: Mad) -> Incoming {
    let source_qpn = if carrier(mad.header.class()) == QpKind::SMI { 0 } else { 1 };
    let length = (GRH_SIZE + MAD_SIZE) as u32;
    Incoming {
        mad,
        completion: Completion { slid, length, source_qpn, ..Default::default() },
        grh: None,
    }
}

fn path_request(peer: u8) -> PathRequest {
    PathRequest {
        port: 1,
        pkey: 0xffff,
        dgid: [peer; 16],
        patience: PATIENCE,
        ..Default::default()
    }
}

fn full_member(mgid: Gid) -> GroupRequest<'static> {
    let join_state = JoinState::FULL;
    GroupRequest {
        port: 1,
        pkey: 0xffff,
        mgid: mgid.0,
        patience: PATIENCE,
        join_state,
        create_like: None,
    }
}
