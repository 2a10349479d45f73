//! The access layer on a card, with a client that asks for everything and checks what it is told.

use std::{
    cell::RefCell,
    collections::BTreeSet,
    mem,
    net::Ipv4Addr,
    sync::{Arc, Mutex},
    time::Duration,
};

use ibbus::{
    Passive, Status,
    upper::{
        AgentRequest, CmEventKind, CmId, ConnectRequest, Group, GroupRequest, IpHeader, IpProtocol,
        JoinState, ListenRequest, LookupRequest, MAX_MAD_SIZE, MadRequest, Offer, Path,
        PathRequest, Patience, PortAttributes, RejectReason, Service, TableRequest,
    },
    verbs::{AddressVector, Completion, GRH_SIZE, QpKind},
};
use ribs_access::{Access, Call, Callee, ClientId, Host, Incoming, Outgoing, Worker};
use ribs_wire::{
    Gid, Guid, Mtu, lid,
    mad::{AttributeId, Class, MAD_SIZE, Mad, MadHeader, MadStatus, Method},
    rmpp::{RmppHeader, RmppKind},
};
use zerocopy::{FromBytes, IntoBytes};

use super::card::{Hca, qp_of};
use crate::script::Step;

#[expect(unsafe_code, reason = "a host thread may always block")]
// SAFETY: as above.
const PASSIVE: &Passive = &unsafe { Passive::assume() };

const PATIENCE: Patience = Patience { timeout_ms: 100, retries: 2 };
const VENDOR: Class = Class(0x30);
const OUI: u32 = 0x00_1405;
/// The token of the listeners and agents. Those of requests follow it.
const SERVER: u64 = 1;

/// What a client can do.
#[derive(Clone, Copy)]
pub enum Request {
    Path,
    Join,
    Leave,
    Table,
    /// A vendor's MAD to the peer, by RMPP.
    Transfer,
    Connect,
    LookUp,
    Disconnect,
}

impl Request {
    pub const ALL: [Self; 8] = {
        use Request::*;
        [Path, Join, Leave, Table, Transfer, Connect, LookUp, Disconnect]
    };
}

/// What a client has to act on.
enum News {
    Ended(u64, bool),
    Cm(u64, CmEventKind, CmId),
    Asked(MadHeader, AddressVector),
}

#[derive(Clone, Default)]
struct Client(Arc<Mutex<Vec<News>>>);

impl Callee for Client {
    fn call(&self, call: Call<'_>) {
        let is_whole = |mad: &[u8]| (MadHeader::SIZE..=MAX_MAD_SIZE).contains(&mad.len());
        let leads_to = |path: &Path, is_of_its_kind: fn(u16) -> bool| {
            is_of_its_kind(path.address.dlid) && Mtu::from_bytes(path.mtu).is_some()
        };
        let ended = |token, sound: Result<bool, Status>| {
            assert_ne!(sound, Ok(false), "{call:?}");
            News::Ended(token, sound.is_ok())
        };
        let news = match call {
            Call::Event(_) | Call::Mad(SERVER, _) => return,
            Call::Mad(token, it) => ended(token, it.map(|mad| mad.is_empty() || is_whole(mad))),
            Call::Path(token, it) => ended(token, it.map(|it| leads_to(it, lid::is_unicast))),
            Call::Group(token, it) => {
                ended(token, it.map(|it| leads_to(&it.path, lid::is_multicast)))
            }
            Call::Table(token, it) => {
                ended(token, it.map(|it| it.records().len() * it.stride == it.bytes.get().len()))
            }
            Call::Service(token, it) => ended(token, it.map(|it| it.qpn >> 24 == 0)),
            Call::MadRequest(_, it) => {
                let header = MadHeader::read_from_prefix(it.mad.get()).unwrap().0;
                assert!(is_whole(it.mad.get()) && !header.method().is_response());
                News::Asked(header, it.address)
            }
            Call::Cm(token, event) if event.kind == CmEventKind::ENDED => {
                News::Ended(token, event.status == Status::SUCCESS)
            }
            Call::Cm(token, event) => News::Cm(token, event.kind, event.id),
        };
        self.0.lock().unwrap().push(news);
    }
}

struct System {
    access: RefCell<Access<Client>>,
    hca: Hca,
}

impl Host for System {
    type Handler = Client;

    fn access<R>(&self, f: impl FnOnce(&mut Access<Client>) -> R + Send) -> R {
        f(&mut self.access.borrow_mut())
    }

    fn in_turn(&self, _: &Passive, f: impl FnOnce()) {
        f();
    }

    fn now(&self) -> Duration {
        self.hca.0.borrow().now
    }
}

pub struct Machine {
    system: System,
    worker: Worker<Hca>,
    client: Client,
    id: ClientId,
    last_token: u64,
    /// The requests and connections that are owed an ending.
    pending: BTreeSet<u64>,
    connections: Vec<CmId>,
    /// Whether the client leaves its peer's requests undecided, or refuses them.
    pub mood: Mood,
    /// Whether something has been refused, or has ended in failure.
    pub failed: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mood {
    Willing,
    Silent,
    Refusing,
}

/// A message for RMPP, whose data can also be read as a table.
fn message(header: MadHeader, length: usize) -> Vec<u8> {
    let rmpp = RmppHeader::new(RmppKind::DATA);
    let class_header = [&OUI.to_be_bytes()[..], &[0, 0, 0, 0, 0, 8], &[0; 10]].concat();
    [header.as_bytes(), &rmpp.0, &class_header, &vec![7; length]].concat()
}

impl Machine {
    pub fn new(guid: Guid) -> Self {
        let (hca, client) = (Hca::new(guid), Client::default());
        let mut access = Access::new(1, Duration::ZERO).unwrap();
        let id = access.open(client.clone()).unwrap();
        for (protocol, kind) in [(IpProtocol::TCP, QpKind::RC), (IpProtocol::UDP, QpKind::UD)] {
            let service_id = protocol.service_id(7);
            let service = ListenRequest { service_id, kind, backlog: 2, ..Default::default() };
            access.listen(id, SERVER, &service).unwrap();
        }
        for (class, oui) in [(VENDOR, OUI), (Class::SUBN_ADM, 0)] {
            let (management_class, class_version) = (class.0, class.version());
            let agent = AgentRequest { port: 1, management_class, class_version, oui };
            access.serve_class(id, SERVER, &agent).unwrap();
        }
        let system = System { access: access.into(), hca: hca.clone() };
        Self {
            worker: Worker::start(PASSIVE, &system, hca, "machine").unwrap(),
            system,
            client,
            id,
            last_token: SERVER,
            pending: BTreeSet::new(),
            connections: Vec::new(),
            mood: Mood::Willing,
            failed: false,
        }
    }

    pub fn port(&self) -> PortAttributes {
        self.system.access.borrow().query_port(1).unwrap()
    }

    pub fn arrive(&self, slid: u16, mad: Mad) {
        let (source_qpn, length) = (qp_of(&mad), (GRH_SIZE + MAD_SIZE) as u32);
        let completion = Completion { slid, length, source_qpn, ..Default::default() };
        let arrivals = &mut self.system.hca.0.borrow_mut().arrivals[source_qpn as usize];
        arrivals.push_back(Incoming { mad, completion, grh: None });
    }

    /// Until the worker would sleep. Returns what it has sent.
    pub fn run(&mut self, now: Duration) -> Vec<Outgoing> {
        self.system.hca.0.borrow_mut().now = now;
        for _ in 0..1000 {
            let deadline = self.worker.run(PASSIVE, &self.system);
            if !self.hear() && deadline.is_none_or(|deadline| deadline > now) {
                return mem::take(&mut self.system.hca.0.borrow_mut().sent);
            }
        }
        panic!("the worker spins");
    }

    /// Says whether there was any news.
    fn hear(&mut self) -> bool {
        let news = mem::take(&mut *self.client.0.lock().unwrap());
        let any = !news.is_empty();
        for news in news {
            match news {
                News::Ended(token, succeeded) => {
                    assert!(self.pending.remove(&token), "{token} has ended twice");
                    self.failed |= !succeeded;
                }
                News::Cm(token, kind, id) => {
                    assert!(token == SERVER || self.pending.contains(&token), "after its end");
                    self.decide(kind, id);
                }
                News::Asked(header, address) if self.mood == Mood::Willing => {
                    self.transfer(header.response(MadStatus::OK), address, 640);
                }
                News::Asked(..) => {}
            }
        }
        any
    }

    /// Makes a call that is owed an ending if it succeeds.
    fn begin<T>(
        &mut self,
        call: impl FnOnce(&mut Access<Client>, u64) -> Result<T, Status>,
    ) -> Option<T> {
        self.last_token += 1;
        let outcome = call(self.system.access.get_mut(), self.last_token).ok();
        self.pending.extend(outcome.is_some().then_some(self.last_token));
        self.failed |= outcome.is_none();
        outcome
    }

    fn transfer(&mut self, header: MadHeader, address: AddressVector, length: usize) {
        let (id, mad) = (self.id, message(header, length));
        let request = MadRequest { mad: mad[..].into(), address, qpn: 0, patience: PATIENCE };
        self.begin(|access, token| access.send_mad(id, token, &request));
    }

    fn decide(&mut self, kind: CmEventKind, id: CmId) {
        let access = self.system.access.get_mut();
        match (self.mood, kind) {
            (_, CmEventKind::ESTABLISHED) => self.connections.push(id),
            (Mood::Refusing, _) => _ = access.reject(id, RejectReason::NO_QP, b"no"),
            (Mood::Willing, CmEventKind::REQUEST) => {
                self.begin(|access, token| {
                    access.accept(id, token, token as u32, &Offer::default())
                });
            }
            (Mood::Willing, CmEventKind::REPLY) => _ = access.establish(id, b"ready"),
            (Mood::Willing, CmEventKind::LOOKUP) => {
                _ = access.answer(id, &Service { qpn: 9, ..Service::default() });
            }
            _ => {}
        }
    }

    pub fn request(&mut self, mut step: Step<'_>, peer: PortAttributes) {
        let (request, number) = (step.pick(&Request::ALL), step.byte());
        let (id, port, pkey, patience) = (self.id, 1, 0xffff, PATIENCE);
        let (dlid, dgid) = (peer.lid, peer.gid);
        let address = AddressVector { port, dlid, dgid, pkey, rate: 10_000, ..Default::default() };
        let path = Path { address, mtu: 2048, packet_lifetime: 12, reserved: 0 };
        let ip = IpHeader::new((Ipv4Addr::LOCALHOST, 7).into(), Ipv4Addr::LOCALHOST.into());
        let (ip, mut mgid) = (ip.as_ref(), Gid::ipoib_broadcast(pkey).0);
        mgid[15] -= number % 4;
        match request {
            Request::Path => {
                let request = PathRequest { port, pkey, dgid, patience, ..Default::default() };
                self.begin(|access, token| access.query_path(id, token, &request));
            }
            Request::Join => {
                let (create_like, join_state) =
                    (Some(&Group { path, qkey: 0xb1b }), JoinState::FULL);
                let request = GroupRequest { port, pkey, mgid, patience, join_state, create_like };
                self.begin(|access, token| access.join(id, token, &request));
            }
            Request::Leave => _ = self.system.access.get_mut().leave(id, port, &mgid),
            Request::Table => {
                let attribute = AttributeId::PATH_RECORD.0;
                let request = TableRequest { port, attribute, patience, ..Default::default() };
                self.begin(|access, token| access.query_table(id, token, &request));
            }
            Request::Transfer => {
                let header = MadHeader::request(VENDOR, Method::SET, AttributeId(0x50));
                self.transfer(header, address, usize::from(number) * 32);
            }
            Request::Connect => {
                let (service_id, kind) = (IpProtocol::TCP.service_id(7), QpKind::RC);
                let request =
                    ConnectRequest { service_id, ip, path, patience, kind, ..Default::default() };
                self.begin(|access, token| access.connect(id, token, token as u32, &request));
            }
            Request::LookUp => {
                let service_id = IpProtocol::UDP.service_id(7);
                let request =
                    LookupRequest { service_id, ip, path, patience, ..Default::default() };
                self.begin(|access, token| access.look_up(id, token, &request));
            }
            Request::Disconnect => self.disconnect(),
        }
    }

    pub fn disconnect(&mut self) {
        let access = self.system.access.get_mut();
        self.connections.drain(..).for_each(|id| access.disconnect(id));
    }

    pub fn is_waiting(&self) -> bool {
        !self.pending.is_empty()
    }
}
