//! Host code as a client of the shipped ibbus.sys, on mthca.sys and a simulated card.

#![expect(unsafe_code, reason = "the tests stand in for a driver that calls the C tables")]

use std::{
    cell::{Cell, RefCell},
    mem::{ManuallyDrop, MaybeUninit},
    ptr,
    rc::Rc,
    sync::mpsc::{self, Receiver, Sender},
    time::Duration,
};

use anyhow::{Context, Result};
use ibbus::{
    Edge, Event, EventKind, Passive, Status,
    lower::ClInterface,
    upper::{
        AlInterface, Client, Group, GroupRequest, Handler, Interface, JoinState, MadRequest, Path,
        PathRequest, Patience, PortAttributes, PortState,
    },
    verbs::AddressVector,
};
use ribs_sim::{Card, MachineId, Options, World};
use ribs_sim_fabric::{ManagerConfig, Verdict};
use ribs_sim_hca::Model;
use ribs_sim_kernel::{DeviceError, Kernel};
use ribs_tests::{packages, traced, world};
use ribs_wire::{
    Gid, lid,
    mad::{AttributeId, Class, Mad, MadHeader, MadStatus, Method},
    smp::{NodeDescription, NodeInfo, NodeType, Smp},
};
use zerocopy::{transmute, transmute_ref};

ribs_wdk_abi::constants! { i32: STATUS_REVISION_MISMATCH, STATUS_INVALID_PARAMETER; }

const BROADCAST: Gid = Gid::ipoib_broadcast(0xffff);
const TIMEOUT: Duration = Duration::from_millis(200);
const PATIENCE: Patience = Patience { timeout_ms: TIMEOUT.as_millis() as u32, retries: 2 };
const LIMIT: Duration = Duration::from_secs(60);

// SAFETY: it is used only on threads from `Machine::spawn`, which run at PASSIVE_LEVEL.
const PASSIVE: &Passive = &unsafe { Passive::assume() };

#[derive(Debug, PartialEq)]
enum Answer {
    Mad(ibbus::Result<Box<Mad>>),
    Path(ibbus::Result<Path>),
    Group(ibbus::Result<Group>),
}

struct Listener {
    events: Sender<Event>,
    answers: Sender<(u64, Answer)>,
}

impl Handler for Listener {
    fn event(&self, event: Event) {
        self.events.send(event).unwrap();
    }

    fn mad(&self, token: u64, response: ibbus::Result<&ibbus::Mad>) {
        let response = response.map(|mad| Box::new(transmute!(*mad)));
        self.answers.send((token, Answer::Mad(response))).unwrap();
    }

    fn path(&self, token: u64, path: ibbus::Result<&Path>) {
        self.answers.send((token, Answer::Path(path.copied()))).unwrap();
    }

    fn group(&self, token: u64, group: ibbus::Result<&Group>) {
        self.answers.send((token, Answer::Group(group.copied()))).unwrap();
    }
}

/// A client of one child.
struct User {
    /// Closed by [`Rig::close`], as only a thread of the machine may call the driver.
    client: ManuallyDrop<Rc<Client>>,
    port: u16,
    events: Receiver<Event>,
    answers: Receiver<(u64, Answer)>,
}

/// One machine with the HCA's package alone, so that its children have no driver.
struct Rig {
    world: World,
    machine: MachineId,
    cards: Vec<Card>,
    devices: Vec<String>,
}

fn query<E: Edge>(k: &Kernel, device: &str, version: u16) -> Result<E, DeviceError> {
    let mut table = MaybeUninit::uninit();
    k.query_interface(device, E::GUID.to_u128(), version, &mut table)?;
    // SAFETY: the query succeeded.
    Ok(unsafe { table.assume_init() })
}

impl Rig {
    fn new(models: &[Model]) -> Result<Self> {
        let mut world = world(models, Options::default());
        let machine = world.add_machine("alpha", &packages()[..1]);
        let cards = (0..models.len()).map(|ca| world.plug(machine, ca, |_| ()));
        let cards = cards.collect::<Result<Vec<_>>>()?;
        let devices =
            cards.iter().map(|card| world.finish(&card.started)).collect::<Result<_>>()?;
        Ok(Self { world, machine, cards, devices })
    }

    /// One card, and a client of its port once that is Active.
    fn single() -> Result<(Self, User)> {
        let mut rig = Self::new(&[Model::Lx])?;
        let user = rig.open_active(0)?;
        Ok((rig, user))
    }

    fn children(&self) -> Vec<String> {
        let devices = self.world[self.machine].devices();
        devices.with_id(r"RIBS\IPoIB").map(|child| child.instance_path.clone()).collect()
    }

    fn on_thread<T: 'static>(&mut self, body: impl FnOnce(&Kernel) -> T + 'static) -> Result<T> {
        let task = self.world[self.machine].spawn("client", body);
        self.world.finish(&task)
    }

    fn open(&mut self, child: usize) -> Result<User> {
        let child = self.children().remove(child);
        self.on_thread(move |k| {
            // SAFETY: the table is that of a successful query.
            let interface = unsafe { Interface::new(query(k, &child, AlInterface::VERSION)?) }?;
            let (events, answers) = (mpsc::channel(), mpsc::channel());
            let client =
                interface.open(PASSIVE, Listener { events: events.0, answers: answers.0 })?;
            let client = ManuallyDrop::new(Rc::new(client));
            Ok(User { client, port: interface.port(), events: events.1, answers: answers.1 })
        })?
    }

    fn open_active(&mut self, child: usize) -> Result<User> {
        let user = self.open(child)?;
        if self.port(&user)?.state != PortState::ACTIVE {
            self.events_until(&user, EventKind::PORT_ACTIVE)?;
        }
        Ok(user)
    }

    /// Calls at `DISPATCH_LEVEL`, as the edge allows.
    fn call<T: 'static>(
        &mut self,
        user: &User,
        call: impl FnOnce(&Client) -> T + 'static,
    ) -> Result<T> {
        let client = Rc::clone(&user.client);
        self.on_thread(move |k| k.at_irql(2, || call(&client)))
    }

    fn port(&mut self, user: &User) -> Result<PortAttributes> {
        let port = user.port;
        Ok(self.call(user, move |client| client.query_port(port))??)
    }

    fn send_mad(&mut self, user: &User, token: u64, dlid: u16, mad: impl Into<Mad>) -> Result<()> {
        let (mad, port) = (mad.into(), user.port);
        let address = AddressVector { port, dlid, pkey: 0xffff, ..Default::default() };
        Ok(self.call(user, move |client| {
            let request = MadRequest { mad: transmute_ref!(&mad), address, patience: PATIENCE };
            client.send_mad(token, &request)
        })??)
    }

    fn answer(&mut self, user: &User) -> Result<(u64, Answer)> {
        self.world.run_until(LIMIT, |_| user.answers.try_recv().ok())?.context("no callback")
    }

    fn exchange(&mut self, user: &User, dlid: u16, mad: impl Into<Mad>) -> Result<Mad> {
        self.send_mad(user, 0, dlid, mad)?;
        let (0, Answer::Mad(response)) = self.answer(user)? else { panic!("another's callback") };
        Ok(*response?)
    }

    fn path(&mut self, user: &User, dgid: ibbus::Gid) -> Result<ibbus::Result<Path>> {
        let request = PathRequest { port: user.port, pkey: 0xffff, dgid, patience: PATIENCE };
        self.call(user, move |client| client.query_path(0, &request))??;
        let (0, Answer::Path(path)) = self.answer(user)? else { panic!("another's callback") };
        Ok(path)
    }

    fn join(
        &mut self,
        user: &User,
        mgid: Gid,
        like: Option<Group>,
    ) -> Result<ibbus::Result<Group>> {
        let request = group_request(user, mgid);
        self.call(user, move |client| {
            client.join(0, &GroupRequest { create_like: like.as_ref(), ..request })
        })??;
        self.group(user)
    }

    fn query_group(&mut self, user: &User, mgid: Gid) -> Result<ibbus::Result<Group>> {
        let request = group_request(user, mgid);
        self.call(user, move |client| client.query_group(0, &request))??;
        self.group(user)
    }

    fn group(&mut self, user: &User) -> Result<ibbus::Result<Group>> {
        let (0, Answer::Group(group)) = self.answer(user)? else { panic!("another's callback") };
        Ok(group)
    }

    /// The events up to and including the next of kind `last`.
    fn events_until(&mut self, user: &User, last: EventKind) -> Result<Vec<EventKind>> {
        let mut kinds = Vec::new();
        self.world.wait_for(&format!("{last:?}"), LIMIT, |_| {
            user.events.try_iter().inspect(|event| kinds.push(event.kind)).any(|it| it.kind == last)
        })?;
        Ok(kinds)
    }

    /// Drops the first `count` MADs of `class` that the first card sends, and notes when each went.
    fn lose(&mut self, class: Class, count: usize) -> Rc<RefCell<Vec<Duration>>> {
        let times = Rc::new(RefCell::new(Vec::new()));
        let (noted, card, clock) = (times.clone(), self.cards[0].guid, self.world.clock.clone());
        self.world.fabric.set_hook(move |sender, packet| {
            if sender != card || packet.mad().is_none_or(|mad| mad.header.class() != class) {
                return Verdict::Pass;
            }
            noted.borrow_mut().push(clock.now());
            if noted.borrow().len() <= count { Verdict::Drop } else { Verdict::Pass }
        });
        times
    }

    /// Returns the callbacks that nobody had looked at.
    fn close(&mut self, user: User) -> Result<Vec<(u64, Answer)>> {
        let client = ManuallyDrop::into_inner(user.client);
        self.on_thread(|_| drop(client))?;
        Ok(user.answers.try_iter().collect())
    }

    /// No request ended twice, and nothing leaked.
    fn finish(mut self, users: impl IntoIterator<Item = User>) -> Result<()> {
        self.world.run_for(5 * TIMEOUT)?;
        for user in users {
            assert_eq!(self.close(user)?, []);
        }
        self.world.unload()
    }
}

fn group_request(user: &User, mgid: Gid) -> GroupRequest<'static> {
    let (port, join_state) = (user.port, JoinState::FULL);
    GroupRequest {
        port,
        pkey: 0xffff,
        mgid: mgid.0,
        patience: PATIENCE,
        join_state,
        create_like: None,
    }
}

fn counters() -> Mad {
    let header = MadHeader::request(Class::PERF, Method::GET, AttributeId::PORT_COUNTERS);
    let mut mad = Mad::new(header.with_transaction_id(0x1234));
    // PortSelect follows 40 reserved bytes and one more.
    mad.body[41] = 1;
    mad
}

#[test]
fn both_edges_refuse_what_they_do_not_know() -> Result<()> {
    /// The members that every version of a caller's table begins with.
    #[repr(C, align(8))]
    struct Table([u16; 2], [usize; 8]);
    const FUTURE: Table = Table([size_of::<Table>() as u16, 2], [0; 8]);

    let mut rig = Rig::new(&[Model::Lx])?;
    let (hca, child) = (rig.devices[0].clone(), rig.children().remove(0));
    rig.on_thread(move |k| -> Result<()> {
        let refusal =
            |device: &str, status| Some(DeviceError::Vetoed { device: device.into(), status });
        for version in [0, 2] {
            let mismatch = |device| refusal(device, STATUS_REVISION_MISMATCH);
            assert_eq!(query::<ClInterface>(k, &hca, version).err(), mismatch(&hca));
            assert_eq!(query::<AlInterface>(k, &child, version).err(), mismatch(&child));
        }
        let short = &mut MaybeUninit::<[usize; 4]>::uninit();
        let too_short = k.query_interface(&child, AlInterface::GUID.to_u128(), 1, short);
        assert_eq!(too_short.err(), refusal(&child, STATUS_INVALID_PARAMETER));
        assert!(query::<ClInterface>(k, &child, 1).is_err());
        assert!(query::<AlInterface>(k, &hca, 1).is_err());

        let lower: ClInterface = query(k, &hca, 1)?;
        let upper: AlInterface = query(k, &child, 1)?;
        let (future, mut client) = (ptr::from_ref(&FUTURE), ptr::null_mut());
        let second = Table(
            [size_of::<Table>() as u16, 1],
            [upper.hca.addr(), upper.verbs.addr(), 1, 0, 0, 0, 0, 0],
        );
        // SAFETY: each table is as long as it says, and the queries' references are given back.
        unsafe {
            assert_eq!(
                (lower.register)(lower.header.context, future.cast()),
                Status::UNKNOWN_VERSION
            );
            assert_eq!(
                (lower.register)(lower.header.context, (&raw const second).cast()),
                Status::BUSY
            );
            let opened = (upper.open)(upper.header.context, future.cast(), &mut client);
            assert_eq!(opened, Status::UNKNOWN_VERSION);
            for header in [lower.header, upper.header] {
                (header.reference)(header.context);
                (header.dereference)(header.context);
                (header.dereference)(header.context);
            }
        }
        Ok(())
    })??;
    assert!(traced(&rig.world, "alpha", &["refused a query for version 2", "version is unknown"]));
    rig.finish([])
}

#[test]
fn directed_routes_reach_this_node_and_the_switch() -> Result<()> {
    let (mut rig, user) = Rig::single()?;
    let here = Smp::get::<NodeDescription>(0).directed(&[]).unwrap();
    let name: NodeDescription = Smp::from(rig.exchange(&user, lid::PERMISSIVE, here)?).attribute();
    assert!(name.text().eq_ignore_ascii_case("alpha"), "{:?}", name.text());
    let next = Smp::get::<NodeInfo>(0).directed(&[1]).unwrap();
    let neighbour: NodeInfo = Smp::from(rig.exchange(&user, lid::PERMISSIVE, next)?).attribute();
    assert_eq!(neighbour.node_type(), NodeType::SWITCH);
    rig.finish([user])
}

#[test]
fn a_lost_request_is_repeated_until_it_is_answered_or_its_attempts_run_out() -> Result<()> {
    let (mut rig, user) = Rig::single()?;
    let switch = rig.port(&user)?.sm_lid;
    let sent = rig.lose(Class::PERF, 2);
    let header = rig.exchange(&user, switch, counters())?.header;
    assert_eq!((header.method(), header.transaction_id()), (Method::GET_RESP, 0x1234));
    assert_eq!(sent.borrow().len(), 3);

    let sent = rig.lose(Class::PERF, usize::MAX);
    rig.send_mad(&user, 7, switch, counters())?;
    assert_eq!(rig.answer(&user)?, (7, Answer::Mad(Err(Status::TIMEOUT))));
    let times = [sent.take(), vec![rig.world.clock.now()]].concat();
    assert_eq!(times.len(), 4);
    // A wait ends on a tick of the clock.
    let tick = Duration::from_millis(16);
    assert!(
        times.windows(2).all(|pair| (pair[1] - pair[0]).abs_diff(TIMEOUT) <= tick),
        "{times:?}"
    );
    rig.finish([user])
}

#[test]
fn cancelling_and_closing_end_requests_without_waiting_for_the_fabric() -> Result<()> {
    let (mut rig, user) = Rig::single()?;
    let switch = rig.port(&user)?.sm_lid;
    rig.join(&user, BROADCAST, None)??;
    rig.world.fabric.set_hook(|_, _| Verdict::Drop);
    let start = rig.world.clock.now();
    rig.send_mad(&user, 1, switch, counters())?;
    rig.send_mad(&user, 2, switch, counters())?;
    rig.call(&user, |client| client.cancel(2))?;
    let cancelled = || Answer::Mad(Err(Status::CANCELLED));
    assert_eq!(rig.answer(&user)?, (2, cancelled()));
    assert_eq!(rig.close(user)?, [(1, cancelled())]);
    assert!(rig.world.clock.now() - start < TIMEOUT);
    rig.finish([])
}

#[test]
fn two_hcas_in_one_machine_find_and_answer_each_other() -> Result<()> {
    let mut rig = Rig::new(&[Model::Ex, Model::Lx])?;
    let children = rig.children();
    let places: Vec<_> =
        children.iter().map(|child| child[child.len() - 5..].to_lowercase()).collect();
    assert_eq!(places, ["port1", "port2", "port1"]);
    let users = [rig.open_active(0)?, rig.open_active(2)?];
    for (from, to) in [(0, 1), (1, 0)] {
        let (user, peer) = (&users[from], rig.port(&users[to])?);
        let Path { address, mtu, .. } = rig.path(user, peer.gid)??;
        assert_eq!((address.dlid, address.dgid, mtu), (peer.lid, peer.gid, 2048));

        let node: NodeInfo =
            Smp::from(rig.exchange(user, peer.lid, Smp::get::<NodeInfo>(0))?).attribute();
        assert_eq!(node.node_guid(), rig.cards[to].guid);
        assert_eq!(rig.exchange(user, peer.lid, counters())?.header.status(), MadStatus::OK);
        let unknown = Mad::new(counters().header.with_class(Class::DEV_MGT));
        let refusal = rig.exchange(user, peer.lid, unknown)?.header.status();
        assert_eq!(refusal, MadStatus::UNSUPPORTED_ATTRIBUTE);
        assert_eq!(rig.path(user, [0xfe; 16])?, Err(Status::NOT_FOUND));
    }

    let [first, second] = users;
    rig.close(first)?;
    let disabled = rig.world[rig.machine].disable(&rig.devices[0]);
    rig.world.finish(&disabled)??;
    rig.join(&second, BROADCAST, None)??;
    let enabled = rig.world[rig.machine].enable(&rig.devices[0]);
    rig.world.finish(&enabled)??;
    assert_eq!(rig.children(), children);
    rig.finish([second])
}

#[test]
fn a_burst_of_queries_is_answered_in_full() -> Result<()> {
    let (mut rig, user) = Rig::single()?;
    let request =
        PathRequest { port: 1, pkey: 0xffff, dgid: rig.port(&user)?.gid, patience: PATIENCE };
    let accepted = rig.call(&user, move |client| {
        (0..512).take_while(|&token| client.query_path(token, &request).is_ok()).count()
    })?;
    let mut tokens = Vec::new();
    for _ in 0..accepted {
        let (token, answer) = rig.answer(&user)?;
        assert!(matches!(answer, Answer::Path(Ok(_))), "{token}: {answer:?}");
        tokens.push(token);
    }
    tokens.sort_unstable();
    assert!(tokens.into_iter().eq(0..512));
    rig.finish([user])
}

#[test]
fn a_group_lasts_until_the_ports_last_client_has_left() -> Result<()> {
    let (mut rig, first) = Rig::single()?;
    let (second, watcher) = (rig.open(0)?, rig.open(0)?);
    let broadcast = rig.query_group(&first, BROADCAST)??;
    assert_eq!((broadcast.path.mtu, broadcast.path.address.rate), (2048, 10_000));
    assert_eq!(rig.join(&first, BROADCAST, None)?, Ok(broadcast));

    let mgid = Gid::new(BROADCAST.prefix(), ribs_wire::Guid(0xfb));
    assert_eq!(rig.join(&first, mgid, None)?, Err(Status::NOT_FOUND));
    let created = rig.join(&first, mgid, Some(broadcast))??;
    assert_eq!(created.qkey, broadcast.qkey);
    assert_ne!(created.path.address.dlid, broadcast.path.address.dlid);
    assert_eq!(rig.join(&second, mgid, None)?, Ok(created));

    rig.call(&first, move |client| client.leave(1, &mgid.0))??;
    assert_eq!(rig.query_group(&watcher, mgid)?, Ok(created));
    rig.close(second)?;
    assert_eq!(rig.query_group(&watcher, mgid)?, Err(Status::NOT_FOUND));
    rig.finish([first, watcher])
}

#[test]
fn a_leave_goes_out_even_if_the_hca_is_removed_straight_afterwards() -> Result<()> {
    let (mut rig, user) = Rig::single()?;
    rig.join(&user, BROADCAST, None)??;
    let left = Rc::new(Cell::new(false));
    let noted = left.clone();
    rig.world.fabric.set_hook(move |_, packet| {
        noted.update(|left| {
            left || packet.mad().is_some_and(|mad| mad.header.method() == Method::DELETE)
        });
        Verdict::Pass
    });
    rig.close(user)?;
    rig.world.unload()?;
    assert!(left.get());
    Ok(())
}

#[test]
fn clients_hear_of_the_cable_and_of_a_new_manager() -> Result<()> {
    let (mut rig, user) = Rig::single()?;
    let (card, gid) = (rig.cards[0].guid, rig.port(&user)?.gid);
    rig.world.fabric.set_plugged(card, 1, false);
    assert_eq!(rig.events_until(&user, EventKind::PORT_DOWN)?, [EventKind::PORT_DOWN]);
    assert_eq!(rig.port(&user)?.state, PortState::DOWN);
    let refusal = rig.path(&user, gid).unwrap_err();
    assert_eq!(refusal.downcast_ref(), Some(&Status::PORT_NOT_ACTIVE));
    rig.world.fabric.set_plugged(card, 1, true);
    rig.events_until(&user, EventKind::PORT_ACTIVE)?;

    let manager = ManagerConfig { first_lid: 100, partitions: vec![0x12], ..Default::default() };
    rig.world.fabric.set_manager(Some(manager));
    rig.world.run_for(Duration::from_secs(5))?;
    let events: Vec<_> = user.events.try_iter().collect();
    for kind in [
        EventKind::LID_CHANGE,
        EventKind::SM_CHANGE,
        EventKind::PKEY_CHANGE,
        EventKind::CLIENT_REREGISTER,
    ] {
        assert!(events.contains(&Event { kind, subject: 1 }), "no {kind:?} in {events:?}");
    }
    assert_eq!(rig.call(&user, |client| client.find_pkey(1, 0x12))??.pkey, 0x8012);
    let lid = rig.port(&user)?.lid;
    assert!(lid >= 100);
    assert_eq!(rig.path(&user, gid)??.address.dlid, lid);
    rig.finish([user])
}

#[test]
fn a_client_hears_that_its_card_was_pulled() -> Result<()> {
    // The second card keeps ibbus loaded, as a real client's place in a child's stack does.
    let mut rig = Rig::new(&[Model::Lx, Model::Lx])?;
    let user = rig.open_active(0)?;
    let switch = rig.port(&user)?.sm_lid;
    rig.lose(Class::PERF, usize::MAX);
    rig.send_mad(&user, 1, switch, counters())?;

    let removed = rig.world[rig.machine].surprise_remove(&rig.devices[0]);
    assert_eq!(rig.events_until(&user, EventKind::LOST)?, [EventKind::PORT_DOWN, EventKind::LOST]);
    rig.world.finish(&removed)??;
    assert_eq!(rig.answer(&user)?, (1, Answer::Mad(Err(Status::LOST))));
    let refusal = rig.send_mad(&user, 2, switch, counters()).unwrap_err();
    assert_eq!(refusal.downcast_ref(), Some(&Status::LOST));
    rig.finish([user])
}
