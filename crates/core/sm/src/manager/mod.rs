//! A small subnet manager (14.4) with subnet administration (15).
//!
//! It learns and configures the subnet by directed SMPs alone. It is either always the master, or
//! only while there is no other. There is no M_Key or LMC, and routes are shortest paths with no
//! regard to credit loops.

mod configure;
mod discover;
mod election;
mod requests;
mod routing;
mod sa;
mod subnet;

use alloc::{collections::VecDeque, vec::Vec};
use core::{mem, time::Duration};

use election::Election;
use requests::{Purpose, Requests};
use ribs_wire::{
    Gid, Guid, Mtu, Rate,
    mad::{AttributeId, Class, Mad, MadStatus, Method},
    pkey,
    sa::JoinState,
    smp::{PKeyTable, SmInfo, SmState, Smp, SwitchInfo},
};
use sa::{Groups, Transfers};
use subnet::Subnet;

use crate::memory::{self, OutOfMemory};

/// The most switches and CA ports, together, that are managed.
pub const MAX_END_PORTS: usize = 4096;

/// The wait after a trap, so that one sweep serves a burst of them.
const HOLD_OFF: Duration = Duration::from_millis(1);
/// The wait after a sweep that met a fault. It doubles, up to the sweep period.
const FIRST_BACK_OFF: Duration = Duration::from_millis(100);
/// The wait for a manager that has asked for our state to settle its own.
const SETTLING: Duration = Duration::from_secs(1);
/// The most replies, and events, that wait for the owner to take them.
const BACKLOG: usize = 1024;
/// As a power of two times 4.096 µs: about a second.
const PACKET_LIFE: u8 = 18;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    /// Partitions besides the default one, up to 31. Every port is a full member of each.
    pub partitions: Vec<u16>,
    /// The IPoIB broadcast group that each partition has, if any.
    pub broadcast: Option<Broadcast>,
    /// LIDs are handed out from here. A port keeps the LID that it has, unless that is lower.
    pub first_lid: u16,
    /// How often to ask the switches for changes whose traps were lost.
    pub sweep_period: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Broadcast {
    pub mtu: Mtu,
    pub rate: Rate,
}

impl Default for Broadcast {
    fn default() -> Self {
        Self { mtu: Mtu::B2048, rate: Rate::G10 }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            partitions: Vec::new(),
            broadcast: Some(Broadcast::default()),
            first_lid: 1,
            sweep_period: Duration::from_secs(10),
        }
    }
}

impl Config {
    /// Every port's keys, the default one first.
    fn pkeys(&self) -> impl Iterator<Item = u16> {
        let others = self.partitions.iter().map(|key| key | pkey::FULL_MEMBER);
        let valid = others.filter(|&key| key != pkey::DEFAULT && pkey::partition(key) != 0);
        [pkey::DEFAULT].into_iter().chain(valid).take(PKeyTable::ENTRIES)
    }

    fn pkey_table(&self) -> PKeyTable {
        let mut table = PKeyTable([0.into(); PKeyTable::ENTRIES]);
        table.0.iter_mut().zip(self.pkeys()).for_each(|(entry, key)| entry.set(key));
        table
    }

    /// Our key for the partition of `wanted`.
    fn pkey(&self, wanted: u16) -> Option<u16> {
        self.pkeys().find(|&key| pkey::matches(key, wanted))
    }
}

/// A MAD, and the LID and QP at its other end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Datagram {
    pub lid: u16,
    pub qp: u32,
    pub mad: Mad,
}

/// What the manager has done, for a log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// A sweep has configured everything that it met.
    SubnetUp {
        switches: usize,
        ca_ports: usize,
    },
    Joined {
        port: Guid,
        mgid: Gid,
        mlid: u16,
        state: JoinState,
    },
    Left {
        port: Guid,
        mgid: Gid,
    },
    JoinRefused {
        port: Guid,
        mgid: Gid,
        status: MadStatus,
    },
    /// This and the rest come only from [`Manager::deferring`].
    Master,
    StandingBack {
        /// The port of the manager that is, or is about to be, the master.
        manager: Guid,
    },
    NoLink,
    Hindered(Hindrance),
}

/// Why a manager that defers stands back, though no other has answered for its `SMInfo`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hindrance {
    /// Another manager has given the own port an M_Key.
    Key,
    /// The administrator at the own port's MasterSMLID answers.
    Administrator { lid: u16 },
    /// There are more than [`MAX_END_PORTS`], and the rest may have a manager.
    Size,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Idle,
    /// Asking the switches whether anything has changed.
    Check,
    Discover,
    /// Writing the forwarding tables, before any port has reason to send.
    Route,
    /// Writing addresses and keys, and arming ports.
    Address,
    Activate,
}

#[derive(Debug)]
pub struct Manager {
    config: Config,
    /// `None` if it is always the master.
    election: Option<Election>,
    phase: Phase,
    /// When the next sweep starts, if none is running then.
    next_sweep: Duration,
    /// Whether that sweep must discover the subnet anew.
    changed: bool,
    /// Whether the running sweep has failed at something.
    faulty: bool,
    was_short: bool,
    back_off: Duration,
    /// What administration answers from.
    subnet: Subnet,
    /// What the running sweep has found so far.
    found: Subnet,
    groups: Groups,
    requests: Requests,
    replies: VecDeque<Datagram>,
    transfers: Transfers,
    events: VecDeque<Event>,
}

impl Manager {
    /// A manager that starts its first sweep when it is first polled.
    pub fn new(config: Config) -> Result<Self, OutOfMemory> {
        let mut groups = Groups::default();
        groups.set_broadcast(&config)?;
        Ok(Self {
            config,
            election: None,
            phase: Phase::Idle,
            next_sweep: Duration::ZERO,
            changed: true,
            faulty: false,
            was_short: false,
            back_off: FIRST_BACK_OFF,
            subnet: Subnet::default(),
            found: Subnet::default(),
            groups,
            requests: Requests::new()?,
            replies: VecDeque::new(),
            transfers: Transfers::default(),
            events: VecDeque::new(),
        })
    }

    /// As [`Self::new`], for a CA's port on a subnet that may have other managers. It changes
    /// nothing while there is one.
    pub fn deferring(config: Config, port: Guid) -> Result<Self, OutOfMemory> {
        Ok(Self { election: Some(Election::new(port)), ..Self::new(config)? })
    }

    /// Replaces the broadcast groups. No port is told, and members of the old ones are dropped.
    pub fn set_broadcast(&mut self, broadcast: Option<Broadcast>) -> Result<(), OutOfMemory> {
        self.config.broadcast = broadcast;
        self.groups.set_broadcast(&self.config)
    }

    /// Asks for a sweep. An owner on a CA calls this when its own link changes.
    pub fn link_changed(&mut self, now: Duration) {
        self.changed = true;
        self.next_sweep = self.next_sweep.min(now.saturating_add(HOLD_OFF));
    }

    /// Takes a MAD that has arrived for the manager, or that the local agent has answered.
    pub fn receive(&mut self, now: Duration, datagram: &Datagram) {
        let header = datagram.mad.header;
        let answer = match (header.class().is_subnet_management(), header.method()) {
            (true, Method::GET_RESP) => return self.complete(datagram.mad.as_ref()),
            (true, Method::TRAP) => {
                self.link_changed(now);
                Mad { header: header.response(MadStatus::OK), ..datagram.mad }
            }
            (true, Method::GET | Method::SET) if header.attribute_id() == AttributeId::SM_INFO => {
                if self.election.is_some() && self.is_master() {
                    self.next_sweep = self.next_sweep.min(now.saturating_add(SETTLING));
                }
                self.sm_info(now, datagram.mad.into()).into()
            }
            (false, Method::GET_RESP) if self.election.is_some() => {
                return self.complete(datagram.mad.as_ref());
            }
            (false, _) if !self.is_master() => return,
            (false, method) if header.class() == Class::SUBN_ADM && !method.is_response() => {
                let Some(answer) = self.administer(now, datagram) else { return };
                answer.into()
            }
            _ => return,
        };
        let reply = Datagram { mad: answer, ..*datagram };
        self.was_short |= memory::offer(&mut self.replies, BACKLOG, reply).is_err();
    }

    /// The next MAD to send. Call it until it gives `None`, after every other call and at
    /// [`Self::deadline`]. Directed SMPs have yet to pass [`ribs_wire::directed::send`].
    pub fn poll(&mut self, now: Duration) -> Option<Datagram> {
        self.faulty |= self.requests.expire(now);
        while !self.requests.is_sweeping() && (self.phase != Phase::Idle || self.next_sweep <= now)
        {
            let outcome = self.next_phase(now);
            self.note(outcome);
        }
        // One block at a time, so that a retry cannot overwrite a later value.
        while !self.requests.is_routing_multicast()
            && let Some(block) = self.groups.take_stale_block()
        {
            let outcome = self.write_multicast_block(block);
            self.note(outcome);
        }
        if self.faulty && self.phase == Phase::Idle {
            self.rest(now);
        }

        if let Some(request) = self.requests.poll(now) {
            return Some(request);
        }
        if let Some(segment) = self.transfers.poll(now) {
            return Some(segment);
        }
        // A new member may send as soon as it has its answer, so the tree comes first.
        if self.requests.is_routing_multicast() { None } else { self.replies.pop_front() }
    }

    /// For an owner that has RMPP of its own, before [`Self::poll`]: the headers of a response, and
    /// all of its records.
    pub fn take_table(&mut self) -> Option<(Datagram, Vec<u8>)> {
        self.transfers.take_whole()
    }

    pub fn deadline(&self) -> Option<Duration> {
        let sweep = (self.phase == Phase::Idle).then_some(self.next_sweep);
        sweep.into_iter().chain(self.requests.deadline()).chain(self.transfers.deadline()).min()
    }

    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Whether it has lacked memory or multicast LIDs since the last call.
    pub fn take_shortage(&mut self) -> bool {
        mem::take(&mut self.was_short)
    }

    fn report(&mut self, event: Event) {
        self.was_short |= memory::offer(&mut self.events, BACKLOG, event).is_err();
    }

    /// Takes the outcome of a step of a sweep.
    fn note(&mut self, outcome: Result<(), OutOfMemory>) {
        self.faulty |= outcome.is_err();
        self.was_short |= outcome.is_err();
    }

    fn next_phase(&mut self, now: Duration) -> Result<(), OutOfMemory> {
        match self.phase {
            Phase::Idle => {
                self.next_sweep = Duration::MAX;
                // No switch tells of a manager that has come or gone.
                self.changed |= self.requests.take_repetition() || self.election.is_some();
                if mem::take(&mut self.changed) || self.subnet.switches().next().is_none() {
                    self.phase = Phase::Discover;
                    return self.probe(None);
                }
                self.phase = Phase::Check;
                for (index, _) in self.subnet.switches() {
                    let get = Smp::get::<SwitchInfo>(0);
                    self.requests.push(self.subnet.to_node(index, get), Purpose::Check)?;
                }
            }
            Phase::Discover => {
                // If memory runs out, the sweep ends here and the old subnet stays.
                self.phase = Phase::Idle;
                if !self.elect(now)? || self.discard_doubtful() {
                    self.rest(now);
                    return Ok(());
                }
                self.adopt_found()?;
                self.phase = Phase::Route;
                self.write_routes()?;
            }
            Phase::Route => {
                self.phase = Phase::Address;
                self.write_addresses()?;
            }
            Phase::Address => {
                self.phase = Phase::Activate;
                self.activate()?;
            }
            Phase::Check | Phase::Activate => {
                if self.phase == Phase::Activate && !self.faulty {
                    let switches = self.subnet.switches().count();
                    let ca_ports = self.subnet.nodes.len() - switches;
                    self.report(Event::SubnetUp { switches, ca_ports });
                    self.back_off = FIRST_BACK_OFF;
                }
                self.rest(now);
            }
        }
        Ok(())
    }

    /// Ends a sweep and plans the next.
    fn rest(&mut self, now: Duration) {
        let mut wait = self.config.sweep_period.max(FIRST_BACK_OFF);
        if mem::take(&mut self.faulty) {
            wait = wait.min(self.back_off);
            self.back_off = wait.saturating_mul(2);
            self.changed = true;
        }
        self.phase = Phase::Idle;
        self.next_sweep = self.next_sweep.min(now.saturating_add(wait));
    }

    fn complete(&mut self, answer: &Smp) {
        let Some(purpose) = self.requests.complete(answer) else { return };
        let status = answer.header.status();
        let succeeded = status == MadStatus::OK;
        self.faulty |= !succeeded && !purpose.is_for_manager();
        let mut outcome = Ok(());
        match purpose {
            // A port that has no administrator may refuse in its place.
            Purpose::Administrator(lid) if succeeded || status == MadStatus::BUSY => {
                self.hinder(Hindrance::Administrator { lid });
            }
            _ if !succeeded => {}
            Purpose::Check if answer.attribute::<SwitchInfo>().port_state_change() => {
                self.link_changed(Duration::ZERO);
            }
            Purpose::Probe(from) => outcome = self.found_node(from, answer),
            Purpose::Read(node) => outcome = self.found_attribute(node, answer),
            Purpose::WritePort(end) => self.subnet.port_written(end, answer.attribute()),
            Purpose::Manager(Some(node)) => {
                if let Some(node) = self.found.nodes.get_mut(node) {
                    node.sm_info = Some(answer.attribute());
                }
            }
            Purpose::Check | Purpose::Write | Purpose::Multicast => {}
            Purpose::Manager(None) | Purpose::Administrator(_) => {}
        }
        self.note(outcome);
    }

    fn sm_info(&self, now: Duration, mut smp: Smp) -> Smp {
        let own = self.subnet.nodes.first().map(|node| node.guid).unwrap_or_default();
        let election = self.election.as_ref();
        let (guid, state) = election.map_or((own, SmState::MASTER), |it| (it.guid, it.state));
        let info = SmInfo::ZERO
            .with_guid(guid)
            // A standby takes a count that has stopped for a master that has died.
            .with_activity_count(now.as_millis() as u32)
            .with_state(state);
        smp.set_attribute(&info);
        smp.header = smp.header.response(match smp.header.method() {
            Method::GET => MadStatus::OK,
            _ => MadStatus::UNSUPPORTED_ATTRIBUTE,
        });
        smp
    }
}
