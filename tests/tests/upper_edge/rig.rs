//! A machine whose children have no driver, and clients of them. It also exports what most tests use.

pub use std::{cell::RefCell, rc::Rc, time::Duration};
use std::{
    mem::{ManuallyDrop, MaybeUninit},
    sync::mpsc::{self, Receiver, Sender},
};

pub use anyhow::{Context, Result};
use ibbus::{Edge, Event, Passive, upper::*};
pub use ibbus::{EventKind, Status, verbs::AddressVector};
pub use ribs_sim::Options;
use ribs_sim::{Card, MachineId, World};
pub use ribs_sim_fabric::{ManagerConfig, Verdict};
pub use ribs_sim_hca::Model;
use ribs_sim_kernel::DeviceError;
pub use ribs_sim_kernel::Kernel;
pub use ribs_tests::{packages, world};
pub use ribs_wire::{
    Gid,
    mad::{AttributeId, Class, Mad, MadHeader, MadStatus, Method},
    smp::NodeInfo,
};
pub use zerocopy::{FromBytes, IntoBytes};

const CHILD: &str = r"RIBS\IPoIB";
pub const BROADCAST: Gid = Gid::ipoib_broadcast(0xffff);
pub const TIMEOUT: Duration = Duration::from_millis(200);
pub const PATIENCE: Patience = Patience { timeout_ms: TIMEOUT.as_millis() as u32, retries: 2 };
pub const LIMIT: Duration = Duration::from_secs(60);

// SAFETY: it is used only on threads from `Machine::spawn`, which run at PASSIVE_LEVEL.
pub const PASSIVE: &Passive = &unsafe { Passive::assume() };

/// A callback. Private data is without its padding.
#[derive(Debug, PartialEq)]
pub enum Answer {
    Mad(ibbus::Result<Vec<u8>>),
    Path(ibbus::Result<Path>),
    Group(ibbus::Result<Group>),
    Table(ibbus::Result<Vec<Vec<u8>>>),
    /// The QPN and the Q_Key.
    Service(ibbus::Result<(u32, u32)>),
    Request(Vec<u8>, AddressVector, u32),
    Replied(Vec<u8>),
    Established(Vec<u8>),
    Ended(ibbus::Result, RejectReason, Vec<u8>),
    Stopped,
}

struct Reporter {
    events: Sender<Event>,
    answers: Sender<(u64, Answer)>,
    incoming: Sender<Incoming>,
    lookups: Sender<Lookup>,
}

pub struct News {
    pub events: Receiver<Event>,
    pub answers: Receiver<(u64, Answer)>,
    pub incoming: Receiver<Incoming>,
    pub lookups: Receiver<Lookup>,
}

impl Reporter {
    fn tell(&self, token: u64, answer: Answer) {
        self.answers.send((token, answer)).unwrap();
    }
}

impl Handler for Reporter {
    fn event(&self, event: Event) {
        self.events.send(event).unwrap();
    }

    fn mad(&self, token: u64, response: ibbus::Result<&[u8]>) {
        self.tell(token, Answer::Mad(response.map(Vec::from)));
    }

    fn path(&self, token: u64, path: ibbus::Result<&Path>) {
        self.tell(token, Answer::Path(path.copied()));
    }

    fn group(&self, token: u64, group: ibbus::Result<&Group>) {
        self.tell(token, Answer::Group(group.copied()));
    }

    fn table(&self, token: u64, table: ibbus::Result<&Table<'_>>) {
        self.tell(token, Answer::Table(table.map(|it| it.records().map(Vec::from).collect())));
    }

    fn service(&self, token: u64, service: ibbus::Result<&Service<'_>>) {
        self.tell(token, Answer::Service(service.map(|it| (it.qpn, it.qkey))));
    }

    fn mad_request(&self, token: u64, request: &MadArrival<'_>) {
        self.tell(token, Answer::Request(request.mad.get().into(), request.address, request.qpn));
    }

    fn incoming(&self, _: u64, request: Incoming) {
        self.incoming.send(request).unwrap();
    }

    fn lookup(&self, _: u64, lookup: Lookup) {
        self.lookups.send(lookup).unwrap();
    }

    fn stopped(&self, token: u64) {
        self.tell(token, Answer::Stopped);
    }

    fn connection(&self, token: u64, event: ConnectionEvent<'_>) {
        let text = |data: &[u8]| data.iter().copied().take_while(|&byte| byte != 0).collect();
        let answer = match event {
            ConnectionEvent::Replied(data) => Answer::Replied(text(data)),
            ConnectionEvent::Established(data) => Answer::Established(text(data)),
            ConnectionEvent::Ended(it) => {
                Answer::Ended(it.result, it.reason, text(it.private_data))
            }
            _ => unreachable!("{event:?}"),
        };
        self.tell(token, answer);
    }
}

/// A client that a thread of the machine drives.
pub struct Side<'k> {
    pub k: &'k Kernel,
    pub client: Client,
    pub edge: Interface,
    pub news: News,
}

pub fn wait<T>(k: &Kernel, mut probe: impl FnMut() -> Option<T>) -> Result<T> {
    let end = k.now() + LIMIT;
    loop {
        match probe() {
            None if k.now() < end => k.sleep(Duration::from_millis(10)),
            found => return found.context("waited in vain"),
        }
    }
}

impl<'k> Side<'k> {
    pub fn open(k: &'k Kernel, edge: Interface) -> Result<Self> {
        let (events, answers) = (mpsc::channel(), mpsc::channel());
        let (incoming, lookups) = (mpsc::channel(), mpsc::channel());
        let reporter = Reporter {
            events: events.0,
            answers: answers.0,
            incoming: incoming.0,
            lookups: lookups.0,
        };
        let news =
            News { events: events.1, answers: answers.1, incoming: incoming.1, lookups: lookups.1 };
        Ok(Self { k, client: edge.open(PASSIVE, reporter)?, edge, news })
    }

    fn of_any_port(k: &'k Kernel, child: usize) -> Result<Self> {
        let children: Vec<_> =
            k.devices().with_id(CHILD).map(|it| it.instance_path.clone()).collect();
        // SAFETY: the table is that of a successful query.
        Self::open(k, unsafe {
            Interface::new(
                query(k, &children[child], AlInterface::VERSION)?,
                ribs_tests::client::is_passive,
            )
        }?)
    }

    /// Once the child's port is Active.
    pub fn of_child(k: &'k Kernel, child: usize) -> Result<Self> {
        let side = Self::of_any_port(k, child)?;
        let port = || side.client.query_port(side.edge.port()).ok();
        wait(k, || port().filter(|port| port.state == PortState::ACTIVE))?;
        Ok(side)
    }

    pub fn next(&self) -> Result<(u64, Answer)> {
        wait(self.k, || self.news.answers.try_recv().ok())
    }

    pub fn gid(&self) -> Result<ibbus::Gid> {
        Ok(self.client.query_port(self.edge.port())?.gid)
    }

    pub fn path_to(&self, dgid: ibbus::Gid) -> Result<Path> {
        self.client.query_path(0, &path_request(self.edge.port(), dgid))?;
        let (0, Answer::Path(path)) = self.next()? else { panic!("another's callback") };
        Ok(path?)
    }
}

/// A client that the test drives from outside the machine.
pub struct User {
    /// Closed by [`Rig::close`], as only a thread of the machine may call the driver.
    client: ManuallyDrop<Rc<Client>>,
    port: u16,
    pub events: Receiver<Event>,
    answers: Receiver<(u64, Answer)>,
}

/// One machine with the HCA's package alone, so that its children have no driver.
pub struct Rig {
    pub world: World,
    pub machine: MachineId,
    pub cards: Vec<Card>,
    pub devices: Vec<String>,
}

pub fn query<E: Edge>(k: &Kernel, device: &str, version: u16) -> Result<E, DeviceError> {
    let mut table = MaybeUninit::uninit();
    k.query_interface(device, E::GUID.to_u128(), version, &mut table)?;
    // SAFETY: the query succeeded.
    Ok(unsafe { table.assume_init() })
}

impl Rig {
    pub fn new(models: &[Model]) -> Result<Self> {
        let mut world = world(models, Options::default());
        let machine = world.add_machine("alpha", &packages()[..1]);
        let cards = (0..models.len()).map(|ca| world.plug(machine, ca, |_| ()));
        let cards = cards.collect::<Result<Vec<_>>>()?;
        let devices =
            cards.iter().map(|card| world.finish(&card.started)).collect::<Result<_>>()?;
        Ok(Self { world, machine, cards, devices })
    }

    /// One card, and a client of its port once that is Active.
    pub fn single() -> Result<(Self, User)> {
        let mut rig = Self::new(&[Model::Lx])?;
        let user = rig.open_active(0)?;
        Ok((rig, user))
    }

    /// Two cards, whose ports are Active.
    pub fn pair() -> Result<Self> {
        let mut rig = Self::new(&[Model::Lx, Model::Lx])?;
        rig.on_thread(|k| (0..2).try_for_each(|child| Side::of_child(k, child).map(drop)))??;
        Ok(rig)
    }

    /// Runs `body` with a client of each card, and then unloads.
    pub fn play<T: 'static>(
        &mut self,
        body: impl for<'k> FnOnce(&'k Kernel, [Side<'k>; 2]) -> Result<T> + 'static,
    ) -> Result<T> {
        let outcome =
            self.on_thread(|k| body(k, [Side::of_child(k, 0)?, Side::of_child(k, 1)?]))??;
        self.world.unload()?;
        Ok(outcome)
    }

    pub fn children(&self) -> Vec<String> {
        let devices = self.world[self.machine].devices();
        devices.with_id(CHILD).map(|child| child.instance_path.clone()).collect()
    }

    pub fn on_thread<T: 'static>(
        &mut self,
        body: impl FnOnce(&Kernel) -> T + 'static,
    ) -> Result<T> {
        let task = self.world[self.machine].spawn("client", body);
        self.world.finish(&task)
    }

    pub fn open(&mut self, child: usize) -> Result<User> {
        self.on_thread(move |k| {
            let Side { client, edge, news, .. } = Side::of_any_port(k, child)?;
            let client = ManuallyDrop::new(Rc::new(client));
            Ok(User { client, port: edge.port(), events: news.events, answers: news.answers })
        })?
    }

    pub fn open_active(&mut self, child: usize) -> Result<User> {
        let user = self.open(child)?;
        if self.port(&user)?.state != PortState::ACTIVE {
            self.events_until(&user, EventKind::PORT_ACTIVE)?;
        }
        Ok(user)
    }

    /// Calls at `DISPATCH_LEVEL`, as the edge allows.
    pub fn call<T: 'static>(
        &mut self,
        user: &User,
        call: impl FnOnce(&Client) -> T + 'static,
    ) -> Result<T> {
        let client = Rc::clone(&user.client);
        self.on_thread(move |k| k.at_irql(2, || call(&client)))
    }

    pub fn port(&mut self, user: &User) -> Result<PortAttributes> {
        let port = user.port;
        Ok(self.call(user, move |client| client.query_port(port))??)
    }

    pub fn send_mad(
        &mut self,
        user: &User,
        token: u64,
        dlid: u16,
        mad: impl Into<Mad>,
    ) -> Result<()> {
        let (mad, port) = (mad.into(), user.port);
        let address = AddressVector { port, dlid, pkey: 0xffff, ..Default::default() };
        Ok(self.call(user, move |client| {
            let request =
                MadRequest { mad: mad.as_bytes().into(), address, qpn: 0, patience: PATIENCE };
            client.send_mad(token, &request)
        })??)
    }

    pub fn answer(&mut self, user: &User) -> Result<(u64, Answer)> {
        self.world.run_until(LIMIT, |_| user.answers.try_recv().ok())?.context("no callback")
    }

    pub fn exchange(&mut self, user: &User, dlid: u16, mad: impl Into<Mad>) -> Result<Mad> {
        self.send_mad(user, 0, dlid, mad)?;
        let (0, Answer::Mad(response)) = self.answer(user)? else { panic!("another's callback") };
        Ok(Mad::read_from_bytes(&response?).unwrap())
    }

    pub fn path(&mut self, user: &User, dgid: ibbus::Gid) -> Result<ibbus::Result<Path>> {
        let request = path_request(user.port, dgid);
        self.call(user, move |client| client.query_path(0, &request))??;
        let (0, Answer::Path(path)) = self.answer(user)? else { panic!("another's callback") };
        Ok(path)
    }

    pub fn join(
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

    pub fn query_group(&mut self, user: &User, mgid: Gid) -> Result<ibbus::Result<Group>> {
        let request = group_request(user, mgid);
        self.call(user, move |client| client.query_group(0, &request))??;
        self.group(user)
    }

    fn group(&mut self, user: &User) -> Result<ibbus::Result<Group>> {
        let (0, Answer::Group(group)) = self.answer(user)? else { panic!("another's callback") };
        Ok(group)
    }

    /// The events up to and including the next of kind `last`.
    pub fn events_until(&mut self, user: &User, last: EventKind) -> Result<Vec<EventKind>> {
        let mut kinds = Vec::new();
        self.world.wait_for(&format!("{last:?}"), LIMIT, |_| {
            user.events.try_iter().inspect(|event| kinds.push(event.kind)).any(|it| it.kind == last)
        })?;
        Ok(kinds)
    }

    /// Drops the first `count` MADs of `class` that the first card sends, and notes when each went.
    pub fn lose(&mut self, class: Class, count: usize) -> Rc<RefCell<Vec<Duration>>> {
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
    pub fn close(&mut self, user: User) -> Result<Vec<(u64, Answer)>> {
        let client = ManuallyDrop::into_inner(user.client);
        self.on_thread(|_| drop(client))?;
        Ok(user.answers.try_iter().collect())
    }

    /// No request ended twice, and nothing leaked.
    pub fn finish(mut self, users: impl IntoIterator<Item = User>) -> Result<()> {
        self.world.run_for(5 * TIMEOUT)?;
        for user in users {
            assert_eq!(self.close(user)?, []);
        }
        self.world.unload()
    }
}

pub fn path_request(port: u16, dgid: ibbus::Gid) -> PathRequest {
    PathRequest { port, pkey: 0xffff, dgid, patience: PATIENCE, ..PathRequest::default() }
}

pub fn group_request(user: &User, mgid: Gid) -> GroupRequest<'static> {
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
