//! `ribs sm`: the subnet manager of `ribs-sm`, on raw MADs.

use std::{collections::VecDeque, time::Duration};

use ribs_sm::{
    Manager,
    manager::{Broadcast, Config, Datagram, Event, Hindrance, MAX_END_PORTS},
};
use ribs_user::{
    Adapter, Error, MadEvent, Mads, Status,
    ibbus::{
        upper::{AgentRequest, MadRequest, Patience, PortState},
        verbs::AddressVector,
    },
};
use ribs_wire::{
    Guid, Mtu, Rate, lid,
    mad::{AttributeId, Class, MAD_SIZE, Mad},
    pkey, qp,
    sa::SaMad,
    smp::{self, PKeyTable},
};
use serde_json::{Value, json};
use zerocopy::{FromBytes, IntoBytes};

use crate::{
    adapters::{self, Adapters, Choice, Name, Port, node_guid},
    console::Console,
    failure::{Context, Exit, Result, ensure},
    spelling, text,
};

/// How often the port is looked at, or an adapter that is lost is looked for.
const TICK: Duration = Duration::from_millis(250);
/// The manager repeats its own requests, and takes an answer to any attempt.
const ONCE: Patience = Patience { timeout_ms: 500, retries: 0 };
/// For what another manager answers, which takes longer.
const ONCE_SLOWLY: Patience = Patience { timeout_ms: 4000, retries: 0 };
/// The most tables that await acknowledgement. ibbus lets a client have 512 requests, and the
/// manager's own must always find room.
const TABLES: usize = 128;
/// How many requests' return addresses are kept. A reply waits at most for a few SMPs.
const SENDERS: usize = 1024;

#[derive(clap::Args)]
pub struct Arguments {
    /// End after this long [default: run until Ctrl+C]
    #[arg(long, value_name = "SECONDS")]
    pub time: Option<u32>,
    /// Make every port a member of this partition too, besides those of `ribs partition`
    #[arg(long = "pkey", value_name = "PKEY", value_parser = spelling::pkey)]
    pkeys: Vec<u16>,
    /// The MTU of the IPoIB broadcast groups
    #[arg(long, value_name = "BYTES", default_value = "2048", value_parser = mtu)]
    mtu: Mtu,
    /// Their rate; a slower port cannot join
    #[arg(long, value_name = "GBPS", default_value = "10", value_parser = rate)]
    rate: Rate,
}

fn mtu(text: &str) -> Result<Mtu, &'static str> {
    text.parse().ok().and_then(Mtu::from_bytes).ok_or("an MTU is 256, 512, 1024, 2048 or 4096")
}

fn rate(text: &str) -> Result<Rate, &'static str> {
    let mut rates = (Rate::G2_5.0..=Rate::G120.0).map(Rate);
    let found = rates.find(|rate| rate.to_string() == format!("{text} Gb/s"));
    found.ok_or("a rate is 2.5, 5, 10, 20, 30, 40, 60, 80 or 120")
}

struct Run<'a, 'b> {
    arguments: &'a Arguments,
    adapters: Adapters,
    console: &'a mut Console<'b>,
    start: Duration,
}

pub fn run(arguments: &Arguments, adapters: &Adapters, console: &mut Console) -> Result<Exit> {
    let chosen = adapters.all(console)?;
    let mut cards = Vec::new();
    for port in chosen.iter().flat_map(|chosen| &chosen.ports) {
        cards.extend((!port.is_software()?).then(|| port.clone()));
    }
    ensure(!cards.is_empty(), "the software HCA has a subnet manager of its own")?;
    let port = neediest(cards)?;
    drop(chosen);

    // An adapter may come back with another number.
    let guid = match adapters.choice.adapter {
        Some(Name::Guid(named)) => named,
        _ => node_guid(&port.adapter),
    };
    let choice = Choice { adapter: Some(Name::Guid(guid)), ..adapters.choice };
    let adapters = Adapters { system: adapters.system.clone(), choice };
    let mut run = Run { arguments, start: adapters.system.now(), adapters, console };
    let mut next = Some(port);
    while let Some(port) = next {
        match run.manage(port) {
            Err(failure) if failure.status == Some(Status::LOST) => {
                run.log("lost", json!({}), "the adapter is lost; waiting for it to come back");
            }
            outcome => outcome?,
        }
        next = run.await_port();
    }
    Ok(Exit::Success)
}

/// The first port that waits for a manager, or else is nearest to Active.
fn neediest(ports: impl IntoIterator<Item = Port>) -> Result<Port> {
    adapters::best(ports, |_, state| Ok((state == smp::PortState::INIT, state)))
}

impl Run<'_, '_> {
    fn now(&self) -> Duration {
        self.adapters.system.now().saturating_sub(self.start)
    }

    fn is_over(&self) -> bool {
        self.arguments.time.is_some_and(|seconds| self.now().as_secs() >= seconds.into())
    }

    fn log(&mut self, event: &str, mut details: Value, text: &str) {
        let seconds = self.now().as_millis() as f64 / 1000.0;
        (details["event"], details["seconds"]) = (event.into(), seconds.into());
        self.console.report(&details, format_args!("{seconds:9.3}  {text}"));
    }

    /// The port to manage, unless the time is up first.
    fn await_port(&self) -> Option<Port> {
        while !self.is_over() {
            self.adapters.system.sleep(TICK);
            let numbers = Adapter::list_on(&*self.adapters.system).into_iter();
            let chosen = numbers.filter_map(|number| self.adapters.open(number).ok()?);
            if let Ok(port) = neediest(chosen.flat_map(|chosen| chosen.ports)) {
                return Some(port);
            }
        }
        None
    }

    fn config(&self, port: &Port) -> Result<Config> {
        let &Arguments { mtu, rate, ref pkeys, .. } = self.arguments;
        let mut partitions = [&port.adapter.partitions()?[..], pkeys].concat();
        partitions.retain(|&key| key != pkey::DEFAULT);
        // The order of a table is a part of its QPs' state, so it is the same at every start.
        partitions.sort_unstable();
        partitions.dedup();
        if partitions.len() >= PKeyTable::ENTRIES {
            let limit = PKeyTable::ENTRIES - 1;
            return Err(Exit::Usage.because(format_args!("the limit is {limit} partitions")));
        }
        Ok(Config { partitions, broadcast: Some(Broadcast { mtu, rate }), ..Config::default() })
    }

    /// Returns when the time is up, or only another of the chosen ports has a link.
    fn manage(&mut self, port: Port) -> Result {
        let config = self.config(&port)?;
        let pkeys: Vec<_> =
            [pkey::DEFAULT].iter().chain(&config.partitions).map(|&key| text::pkey(key)).collect();
        let mut post = Post::open(&port)?;
        let manager = Manager::deferring(config, port.guid);
        let mut manager = manager.map_err(|_| Status::NO_MEMORY)?;
        let chosen = self.adapters.open(port.adapter.number())?;
        let candidates = chosen.map(|chosen| chosen.ports).unwrap_or_default();
        self.log(
            "started",
            json!({ "port_guid": port.guid.to_string(), "pkeys": pkeys }),
            &format!("started on {port}, {}, with P_Keys {}", port.guid, pkeys.join(" ")),
        );

        let (mut seen, mut next_tick, mut census) = (None, Duration::ZERO, None);
        while !self.is_over() {
            if self.now() >= next_tick {
                next_tick = self.now() + TICK;
                let has_link = |it: &Port| {
                    it.adapter.query_port(it.number).is_ok_and(|it| it.state != PortState::DOWN)
                };
                let attributes = port.adapter.query_port(port.number)?;
                if attributes.state == PortState::DOWN && candidates.iter().any(has_link) {
                    break;
                }
                let current = (attributes.state, attributes.sm_lid);
                if seen.replace(current).is_some_and(|before| before != current) {
                    manager.link_changed(self.now());
                }
            }
            post.send_all(&mut manager, self.now())?;
            while let Some(event) = manager.poll_event() {
                self.tell(event, &mut census);
            }
            let wake = manager.deadline().map_or(next_tick, |deadline| deadline.min(next_tick));
            if let Some(datagram) = post.receive(wake.saturating_sub(self.now()))? {
                manager.receive(self.now(), &datagram);
            }
        }
        Ok(())
    }

    /// `census` is what the last sweep of this term found, which is not told again.
    fn tell(&mut self, event: Event, census: &mut Option<Event>) {
        let member =
            |port: Guid, mgid| json!({ "port_guid": port.to_string(), "mgid": format!("{mgid}") });
        let (name, details, text) = match event {
            Event::SubnetUp { .. } if census.replace(event) == Some(event) => return,
            Event::SubnetUp { switches, ca_ports } => (
                "subnet-up",
                json!({ "switches": switches, "ca_ports": ca_ports }),
                format!("the subnet is up (switches: {switches}, CA ports: {ca_ports})"),
            ),
            Event::Master => {
                *census = None;
                ("master", json!({}), "there is no other subnet manager; taking over".into())
            }
            Event::StandingBack { manager } => (
                "standing-back",
                json!({ "manager": manager.to_string() }),
                format!("standing back for the subnet manager on port {manager}"),
            ),
            Event::Hindered(hindrance) => {
                let (cause, text) = match hindrance {
                    Hindrance::Key => ("m-key", "another manager has set the port's M_Key".into()),
                    Hindrance::Administrator { lid } => {
                        ("administrator", format!("the administrator at LID {lid} answers"))
                    }
                    Hindrance::Size => {
                        ("size", format!("there are over {MAX_END_PORTS} switches and CA ports"))
                    }
                };
                ("standing-back", json!({ "cause": cause }), format!("standing back, as {text}"))
            }
            Event::NoLink => ("no-link", json!({}), "the port has no link; waiting for one".into()),
            Event::Joined { port, mgid, .. } => {
                ("joined", member(port, mgid), format!("port {port} joined {mgid}"))
            }
            Event::Left { port, mgid } => {
                ("left", member(port, mgid), format!("port {port} left {mgid}"))
            }
            Event::JoinRefused { port, mgid, status } => (
                "join-refused",
                member(port, mgid),
                format!("port {port} may not join {mgid}: {status:?}"),
            ),
        };
        self.log(name, details, &text);
    }
}

/// Carries the manager's datagrams.
struct Post {
    mads: Mads,
    port: u16,
    /// Where the latest requests came from, by transaction ID, the newest last. The manager knows
    /// only a LID, and a reply needs the request's P_Key, service level and GRH.
    senders: VecDeque<(u64, AddressVector)>,
    /// The tickets of the tables that are being sent.
    tables: Vec<u64>,
}

impl Post {
    fn open(port: &Port) -> Result<Self> {
        let mut mads = port.adapter.mads().context("cannot manage the subnet")?;
        for class in [Class::SUBN_LID_ROUTED, Class::SUBN_ADM] {
            let (management_class, class_version) = (class.0, class.version());
            let agent = AgentRequest { port: port.number, management_class, class_version, oui: 0 };
            let served = mads.serve(&agent);
            ensure(
                served != Err(Status::BUSY.into()),
                format_args!("a subnet manager already runs on {port}"),
            )?;
            served.context("cannot manage the subnet")?;
        }
        Ok(Self { mads, port: port.number, senders: VecDeque::new(), tables: Vec::new() })
    }

    fn send_all(&mut self, manager: &mut Manager, now: Duration) -> Result {
        while let Some((datagram, records)) = manager.take_table() {
            // Its requester will ask again.
            if self.tables.len() >= TABLES {
                continue;
            }
            let headers = MAD_SIZE - SaMad::from(datagram.mad).data.len();
            let mad = [&datagram.mad.as_bytes()[..headers], &records].concat();
            let ticket = self.send(&datagram, &mad, adapters::PATIENCE)?;
            self.tables.extend(ticket);
        }
        while let Some(datagram) = manager.poll(now) {
            let header = datagram.mad.header;
            let is_slow = datagram.qp == qp::GSI || header.attribute_id() == AttributeId::SM_INFO;
            let patience = if is_slow { ONCE_SLOWLY } else { ONCE };
            self.send(&datagram, datagram.mad.as_bytes(), patience)?;
        }
        Ok(())
    }

    /// Returns the ticket, if it is on its way.
    fn send(
        &self,
        &Datagram { lid, qp, mad: Mad { header, .. } }: &Datagram,
        mad: &[u8],
        patience: Patience,
    ) -> Result<Option<u64>> {
        let mut senders = self.senders.iter().rev().filter(|_| header.method().is_response());
        let sender = senders.find(|(id, from)| (*id, from.dlid) == (header.transaction_id(), lid));
        let plain =
            AddressVector { port: self.port, dlid: lid, pkey: pkey::DEFAULT, ..Default::default() };
        let address = sender.map_or(plain, |&(_, address)| address);
        match self.mads.send(&MadRequest { mad: mad.into(), address, qpn: qp, patience }) {
            Err(error @ (Error::Status(Status::LOST) | Error::System(_))) => Err(error.into()),
            // What cannot be sent is as good as lost on the way, which every protocol gets over.
            sent => Ok(sent.ok()),
        }
    }

    fn receive(&mut self, timeout: Duration) -> Result<Option<Datagram>> {
        let event = self.mads.next(Some(timeout))?;
        match event {
            Some(MadEvent::Done { ticket, .. }) => self.tables.retain(|&table| table != ticket),
            // The news of their ends may be lost.
            Some(MadEvent::Overflow(Status::NO_MEMORY)) => self.tables.clear(),
            _ => {}
        }
        let (bytes, address, qp) = match event {
            Some(MadEvent::Request { mad, address, qpn }) => (mad, Some(address), qpn),
            Some(MadEvent::Done { response: Ok(mad), .. }) => (mad, None, qp::SMI),
            _ => return Ok(None),
        };
        let Ok((mad, _)) = Mad::read_from_prefix(&bytes) else { return Ok(None) };
        if let Some(address) = address {
            if self.senders.len() == SENDERS {
                self.senders.pop_front();
            }
            self.senders.push_back((mad.header.transaction_id(), address));
        }
        Ok(Some(Datagram { lid: address.map_or(lid::PERMISSIVE, |it| it.dlid), qp, mad }))
    }
}
