//! The card as a whole: whose turn it is, and where each packet goes.

use alloc::{boxed::Box, collections::VecDeque};
use core::{mem, ops::Range, time::Duration};

use ibbus::{boxed, verbs::QpKind};
use ribs_wire::{
    header::{MANAGEMENT_VL, Service},
    lid,
    packet::{MAX_PAYLOAD, Packet},
    qp,
};

use crate::{
    ATTRIBUTES, Memory, NodeGuid, Qp, Result, Srq,
    cq::Completions,
    groups::Groups,
    ports::{self, MANAGER_PORT, Ports},
    regions::{Keyed, Regions},
    table::Table,
};

/// The most QPs that are served in one turn, with up to a request and a response each.
const TURN: usize = 16;
/// No further QP is served after this many deliveries, of which a packet for a group makes many.
const DELIVERIES: usize = 2 * TURN;
/// The most that the clock advances between two turns while work is waiting.
const BUSY_TICK: Duration = Duration::from_micros(100);

/// Holds a payload on its way from one QP to another.
pub type Scratch = [u8; MAX_PAYLOAD];

/// One life of a software HCA.
pub struct Card {
    pub(crate) regions: Regions,
    pub(crate) completions: Completions,
    pub(crate) srqs: Table<Srq>,
    pub(crate) qps: Table<Box<Qp>>,
    pub(crate) groups: Groups,
    pub(crate) ports: Box<Ports>,
    pub(crate) schedule: Schedule,
    pub(crate) clock: Clock,
    /// In this turn.
    deliveries: usize,
}

/// All but the QPs, for one of them to work with.
pub struct Parts<'a> {
    pub keyed: Keyed<'a>,
    pub completions: &'a mut Completions,
    pub srqs: &'a mut Table<Srq>,
    pub ports: &'a mut Ports,
    pub now: Duration,
}

/// The time as the card's timers see it. It leaves out most of what the card spends waiting for a
/// processor with work in hand, or a requester would time out on a responder that never had a turn.
#[derive(Default)]
pub struct Clock {
    pub now: Duration,
    /// The owner's time at the last turn.
    last_turn: Duration,
    was_busy: bool,
    /// When the owner means to give the next turn.
    next_turn: Duration,
}

/// The QPs that may have something to do.
#[derive(Default)]
pub struct Schedule {
    /// It has room for every QP.
    ready: VecDeque<u32>,
    /// No QP's timer ends before this, apart from those on `unwatched` pages.
    timer: Option<Duration>,
    /// The pages of the QP table that have not been looked at since `timer` last ended.
    unwatched: Range<usize>,
}

impl Schedule {
    pub fn add(&mut self, qp: &mut Qp) {
        if !mem::replace(&mut qp.is_scheduled, true) {
            self.ready.push_back(qp.number);
        }
    }

    pub fn remove(&mut self, qp: u32) {
        self.ready.retain(|&ready| ready != qp);
    }

    fn watch(&mut self, qp: &mut Qp, now: Duration) {
        match qp.deadline() {
            Some(deadline) if deadline <= now => self.add(qp),
            deadline => self.timer = self.timer.into_iter().chain(deadline).min(),
        }
    }
}

impl Card {
    /// A card whose subnet has `partitions` besides the default one, each named once.
    pub fn new(guid: NodeGuid, partitions: &[u16]) -> Result<Box<Self>> {
        let mut card = Self {
            regions: Regions::default(),
            completions: Completions::new()?,
            srqs: Table::new(ATTRIBUTES.max_srqs, 24),
            qps: Table::new(ATTRIBUTES.max_qps, 24),
            groups: Groups::default(),
            ports: boxed(Ports::new(guid, partitions)?)?,
            schedule: Schedule::default(),
            clock: Clock::default(),
            deliveries: 0,
        };
        card.schedule.ready.try_reserve_exact(ATTRIBUTES.max_qps as usize)?;
        boxed(card)
    }

    /// Does a bounded amount of work, and returns how long the next turn can wait; `None` for ever.
    pub fn run(
        &mut self,
        memory: &Memory,
        now: Duration,
        scratch: &mut Scratch,
    ) -> Option<Duration> {
        let elapsed = now.saturating_sub(mem::replace(&mut self.clock.last_turn, now));
        self.clock.now += if self.clock.was_busy { elapsed.min(BUSY_TICK) } else { elapsed };
        let now = self.clock.now;
        let schedule = &mut self.schedule;
        if schedule.unwatched.is_empty() && schedule.timer.take_if(|end| *end <= now).is_some() {
            schedule.unwatched = 0..self.qps.page_count();
        }
        if let Some(page) = schedule.unwatched.next() {
            self.qps.page_mut(page).for_each(|qp| schedule.watch(qp, now));
        }
        self.deliveries = 0;
        for _ in 0..TURN {
            let Some(qp) = self.schedule.ready.pop_front() else { break };
            self.serve(memory, qp, scratch);
            if self.deliveries >= DELIVERIES {
                break;
            }
        }
        let answers = (0..TURN).map_while(|_| self.answer(memory)).count();

        let deadline = if answers == TURN { Some(Duration::ZERO) } else { self.deadline() };
        self.clock.was_busy = !self.schedule.ready.is_empty();
        self.clock.next_turn = deadline.unwrap_or(Duration::MAX);
        deadline.map(|deadline| deadline.saturating_sub(now))
    }

    /// Whether a verb has left work that cannot wait as long as the last turn said. It says so once.
    pub fn wants_turn(&mut self) -> bool {
        let is_sooner = self.deadline().is_some_and(|deadline| deadline < self.clock.next_turn);
        if is_sooner {
            self.clock.next_turn = Duration::ZERO;
        }
        is_sooner
    }

    fn deadline(&self) -> Option<Duration> {
        let Schedule { ready, unwatched, .. } = &self.schedule;
        if ready.is_empty() && unwatched.is_empty() && self.completions.notices.is_empty() {
            self.schedule.timer.into_iter().chain(self.ports.deadline()).min()
        } else {
            Some(Duration::ZERO)
        }
    }

    fn with_qp<R>(
        &mut self,
        memory: &Memory,
        number: u32,
        work: impl FnOnce(&mut Qp, &mut Parts<'_>, &mut Schedule) -> Option<R>,
    ) -> Option<R> {
        let qp = self.qps.get_mut(number).ok()?;
        let mut parts = Parts {
            keyed: Keyed { memory, regions: &self.regions },
            completions: &mut self.completions,
            srqs: &mut self.srqs,
            ports: &mut self.ports,
            now: self.clock.now,
        };
        let result = work(qp, &mut parts, &mut self.schedule);
        qp.heed_overrun(&mut self.completions);
        if qp.is_flushing() {
            self.schedule.add(qp);
        }
        self.ports.follow(qp, &mut self.completions.notices);
        result
    }

    /// A QP that gets a packet is scheduled before its sender is again, so answers come first.
    fn serve(&mut self, memory: &Memory, number: u32, scratch: &mut Scratch) -> Option<()> {
        type Sender = for<'a> fn(&mut Qp, &mut Parts<'_>, &'a mut Scratch) -> Option<Packet<'a>>;

        let qp = self.qps.get_mut(number).ok()?;
        qp.is_scheduled = false;
        let senders: &[Sender] = match qp.kind.is_connected() {
            true => &[Qp::send_response, Qp::send_request],
            false => &[Qp::send_datagram],
        };
        let (port, mut has_sent) = (qp.port, false);
        for send in senders {
            let scratch = &mut *scratch;
            if let Some(packet) =
                self.with_qp(memory, number, |qp, parts, _| send(qp, parts, scratch))
            {
                self.transmit(memory, port, &packet);
                has_sent = true;
            }
        }
        self.with_qp(memory, number, |qp, parts, schedule| {
            if qp.reap(parts) || has_sent {
                schedule.add(qp)
            } else {
                schedule.watch(qp, parts.now)
            }
            Some(())
        })
    }

    /// Sends the administrator's next answer, if it has one.
    fn answer(&mut self, memory: &Memory) -> Option<()> {
        let answer = self.ports.manage(self.clock.now, &mut self.completions.notices)?;
        let slid = self.ports.get(MANAGER_PORT)?.info().lid();
        let mut packet = Packet::management(slid, answer.lid, &answer.mad);
        packet.bth.set_dest_qp(answer.qp);
        self.transmit(memory, MANAGER_PORT, &packet);
        Some(())
    }

    /// Sends a packet over the cable, to the port itself or, if it is for a group, both ways.
    fn transmit(&mut self, memory: &Memory, from: u8, packet: &Packet<'_>) -> Option<()> {
        let (port, dlid, to) = (self.ports.get(from)?, packet.lrh.dlid(), ports::peer(from));
        let is_own = port.info().has_lid(dlid);
        if !is_own && port.transmit(packet) && self.ports.get(to)?.admit(packet) {
            self.receive(memory, to, packet);
        }
        if is_own || lid::is_multicast(dlid) {
            self.receive(memory, from, packet);
        }
        Some(())
    }

    /// `None` if the packet is dropped.
    fn receive(&mut self, memory: &Memory, port: u8, packet: &Packet<'_>) -> Option<()> {
        let (lrh, destination) = (packet.lrh, packet.bth.dest_qp());
        let (dgid, is_multicast) =
            (packet.grh.map(|grh| grh.dgid()), lid::is_multicast(lrh.dlid()));
        if (lrh.vl() == MANAGEMENT_VL) != (destination == qp::SMI)
            || is_multicast != (destination == qp::MULTICAST)
            || dgid.is_some_and(|dgid| !is_multicast && !self.ports.has_gid(port, dgid))
        {
            return None;
        }
        let number = match destination {
            qp::MULTICAST => {
                let (group, mut index) = (self.groups.find(dgid?)?, 0);
                while let Some(member) = self.groups.member(group, index) {
                    self.deliver(memory, port, member, packet);
                    index += 1;
                }
                return Some(());
            }
            qp::GSI if self.ports.administer(self.clock.now, port, packet) => return Some(()),
            qp::GSI => (*self.ports.special_qp(port, QpKind::GSI)?)?,
            qp::SMI => (*self.ports.special_qp(port, QpKind::SMI)?)?,
            _ => self.qps.get(destination).ok().filter(|qp| qp.qpn() == destination)?.number,
        };
        self.deliver(memory, port, number, packet)
    }

    fn deliver(&mut self, memory: &Memory, port: u8, qp: u32, packet: &Packet<'_>) -> Option<()> {
        self.deliveries += 1;
        self.with_qp(memory, qp, |qp, parts, schedule| {
            let is_datagram = packet.bth.opcode().service() == Service::UD;
            match (qp.port == port && qp.is_receiving(), qp.kind.is_connected(), is_datagram) {
                (true, false, true) => qp.receive_datagram(parts, packet),
                (true, true, false) => {
                    qp.receive_connected(parts, packet).map(|()| schedule.add(qp))
                }
                _ => None,
            }
        })
    }
}
