//! The physical layer: link training, and packets on their way.

use std::{
    cell::RefCell,
    collections::{BTreeSet, VecDeque},
    rc::Rc,
    time::Duration,
};

use ribs_sim_base::{Clock, Topic, Trace};
use ribs_sm::{Agent, agent::Link};
use ribs_wire::{
    Guid, LinkSpeed, LinkWidth, Rate,
    packet::Packet,
    smp::{PortInfo, PortState},
};

use crate::{
    capture::Capture,
    impairment::Impairments,
    topology::{End, Topology},
    transit::{Transit, emit},
};

const TRAINING_TIME: Duration = Duration::from_millis(2);
/// For the cable and the port beyond it.
const LATENCY: Duration = Duration::from_nanos(200);

/// What becomes of a packet that a hook has seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Pass,
    Drop,
    /// Later packets overtake it.
    Delay(Duration),
}

pub type Hook = Box<dyn FnMut(Guid, &Packet<'_>) -> Verdict>;
pub type Forger = Box<dyn FnMut(Guid, &Packet<'_>) -> Option<Vec<u8>>>;

/// A link, and when its training ends.
type Training = (Link, Duration);

/// The state of one end of a cable.
#[derive(Default)]
struct Plug {
    is_pulled: bool,
    /// Whether a machine serves this end, and not the fabric.
    is_occupied: bool,
    offer: Option<Link>,
    training: Option<Training>,
    /// The link that the agent has been told of.
    reported: Option<Training>,
    is_active: bool,
    /// When the last packet sent from here has left.
    idle_at: Duration,
    /// By time of arrival, then in the order sent.
    arrivals: VecDeque<(Duration, Transit)>,
}

/// Every cable of a fabric.
pub struct Wiring {
    pub clock: Clock,
    pub trace: Trace,
    pub topology: Topology,
    pub hook: Option<Hook>,
    pub forger: Option<Forger>,
    pub impairments: Impairments,
    pub capture: Option<Capture>,
    pub training_time: Duration,
    /// When each of the fabric's own ports has work. Port 0 stands for a node's timers.
    pub wakeups: BTreeSet<(Duration, End)>,
    /// By node, then by port from 1.
    plugs: Vec<Vec<Plug>>,
}

impl Wiring {
    pub fn new(clock: &Clock, trace: &Trace, topology: Topology) -> Self {
        let plugs =
            topology.nodes().iter().map(|node| node.port_numbers().map(|_| Plug::default()));
        Self {
            clock: clock.clone(),
            trace: trace.clone(),
            plugs: plugs.map(Iterator::collect).collect(),
            topology,
            hook: None,
            forger: None,
            impairments: Impairments::default(),
            capture: None,
            training_time: TRAINING_TIME,
            wakeups: BTreeSet::new(),
        }
    }

    /// Hands an end to a machine, whose port is closed until it says otherwise.
    pub fn occupy(&mut self, end: End) {
        *self.plug(end) =
            Plug { is_occupied: true, is_pulled: self.plug(end).is_pulled, ..Plug::default() };
        self.retrain(end);
    }

    pub fn set_plugged(&mut self, end: End, plugged: bool) {
        for end in [end].into_iter().chain(self.topology.port(end).peer) {
            self.plug(end).is_pulled = !plugged;
        }
        self.retrain(end);
    }

    /// Drops the link, and starts a new one if the ends and the cable can agree.
    pub fn retrain(&mut self, end: End) {
        let Some(peer) = self.topology.port(end).peer else { return };
        let (now, ready) = (self.clock.now(), self.clock.now() + self.training_time);
        let offers = self.plug(end).offer.zip(self.plug(peer).offer);
        let offers = offers.filter(|_| !self.plug(end).is_pulled);
        let link = offers.and_then(|(a, b)| negotiate(a, b, self.topology.port(end).limit));
        for end in [end, peer] {
            self.plug(end).training = link.map(|link| (link, ready));
            self.plug(end).arrivals.clear();
            self.wake(now, end);
            self.wake(ready, end);
        }
    }

    fn plug(&mut self, end: End) -> &mut Plug {
        &mut self.plugs[end.node][usize::from(end.port) - 1]
    }

    fn trained(&mut self, end: End) -> Option<Training> {
        let now = self.clock.now();
        self.plug(end).training.filter(|&(_, ready)| ready <= now)
    }

    fn wake(&mut self, time: Duration, end: End) {
        if !self.plug(end).is_occupied {
            self.wakeups.insert((time, end));
        }
    }

    fn record(&mut self, bytes: &[u8]) {
        if let Some(capture) = &mut self.capture {
            capture.record(self.clock.now(), bytes);
        }
    }

    /// The packet leaves when the link is free, from the time that it was `ready`.
    fn carry(&mut self, from: End, transit: Transit, ready: Duration, delay: Duration) {
        let Some(((link, _), to)) = self.trained(from).zip(self.topology.port(from).peer) else {
            return;
        };
        // Each byte is ten bits on the wire.
        let mbps = Rate::of_link(link.width, link.speed).and_then(Rate::mbps);
        let nanoseconds = mbps.map_or(0, |mbps| transit.length() as u64 * 10_000 / u64::from(mbps));
        let start = self.plug(from).idle_at.max(ready);
        self.plug(from).idle_at = start + Duration::from_nanos(nanoseconds);
        let arrival = self.plug(from).idle_at + LATENCY + delay;
        let arrivals = &mut self.plug(to).arrivals;
        let place = arrivals.iter().rposition(|&(time, _)| time <= arrival).map_or(0, |it| it + 1);
        arrivals.insert(place, (arrival, transit));
        if place == 0 {
            self.wake(arrival, to);
        }
    }

    /// A port is woken only for its first packet, so call this when it has taken some.
    pub fn await_next_packet(&mut self, end: End) {
        if let Some(&(time, _)) = self.plug(end).arrivals.front() {
            self.wake(time, end);
        }
    }

    fn trace_state(&mut self, end: End, info: &PortInfo) {
        let (plug, is_active) = (self.plug(end), info.port_state() == PortState::ACTIVE);
        if std::mem::replace(&mut plug.is_active, is_active) == is_active || !plug.is_occupied {
            return;
        }
        let state = match info.rate().filter(|_| is_active) {
            Some(rate) => format!("Active: LID {}, {rate}", info.lid()),
            None => "Down".into(),
        };
        let name = &self.topology.nodes()[end.node].name;
        self.trace.record(name, Topic::Fabric, format_args!("port {} is {state}", end.port));
    }
}

/// The widest and fastest link that both offers include and that is within `limit`.
fn negotiate(a: Link, b: Link, limit: Link) -> Option<Link> {
    let best = |common: u8, limit: u8| {
        (0..8).rev().map(|bit| 1 << bit).find(|&it| it & common != 0 && it <= limit)
    };
    Some(Link {
        width: LinkWidth(best(a.width.0 & b.width.0, limit.width.0)?),
        speed: LinkSpeed(best(a.speed.0 & b.speed.0, limit.speed.0)?),
    })
}

/// One port's end of its cable.
pub struct Cable {
    pub(crate) wiring: Rc<RefCell<Wiring>>,
    pub(crate) end: End,
}

impl Cable {
    /// Offers what the agent's port would train to, and tells the agent of the link. Call it at the
    /// [deadline](Self::deadline) and after anything that may have changed the port.
    pub fn sync(&self, agent: &mut Agent) {
        let (wiring, end) = (&mut *self.wiring.borrow_mut(), self.end);
        let Some(port) = agent.port(end.port) else { return };
        let plug = wiring.plug(end);
        let old_offer = std::mem::replace(&mut plug.offer, port.offer());
        // While a link is up, a new offer waits for the next training.
        if plug.reported.map_or(old_offer != port.offer(), |_| port.link().is_none()) {
            wiring.retrain(end);
        }

        let trained = wiring.trained(end);
        if std::mem::replace(&mut wiring.plug(end).reported, trained) != trained {
            agent.set_link(end.port, None);
            agent.set_link(end.port, trained.map(|(link, _)| link));
        }
        if let Some(port) = agent.port(end.port) {
            wiring.trace_state(end, port.info());
        }
    }

    pub fn link(&self) -> Option<Link> {
        self.wiring.borrow_mut().trained(self.end).map(|(link, _)| link)
    }

    /// When a packet next arrives, or [`Self::sync`] next has news. It may be in the past.
    pub fn deadline(&self) -> Option<Duration> {
        let wiring = &mut *self.wiring.borrow_mut();
        let (now, trained) = (wiring.clock.now(), wiring.trained(self.end));
        match wiring.plug(self.end) {
            plug if plug.reported != trained => Some(now),
            plug if trained.is_none() => plug.training.map(|(_, ready)| ready),
            plug => plug.arrivals.front().map(|&(time, _)| time),
        }
    }

    /// Sends a new packet, which is lost if there is no link.
    ///
    /// # Panics
    /// If its payload is larger than any MTU.
    pub fn send(&self, packet: &Packet<'_>) {
        self.send_late(packet, Duration::ZERO);
    }

    /// The same for a packet that should have been sent `lateness` ago, and arrives as if it had.
    pub fn send_late(&self, packet: &Packet<'_>, lateness: Duration) {
        let wiring = &mut *self.wiring.borrow_mut();
        let (now, node) = (wiring.clock.now(), self.end.node);
        let ready = now.saturating_sub(lateness);
        let source = wiring.topology.nodes()[node].guid;
        let forged = wiring.forger.as_mut().and_then(|forge| forge(source, packet));
        let packet = &Packet { payload: forged.as_deref().unwrap_or(packet.payload), ..*packet };
        let delay = match wiring.hook.as_mut().map_or(Verdict::Pass, |hook| hook(source, packet)) {
            Verdict::Pass => Duration::ZERO,
            Verdict::Delay(delay) => delay,
            Verdict::Drop => return wiring.record(&emit(packet)),
        };
        let transmissions = match wiring.impairments.apply(now, node, packet) {
            Some(transmissions) => transmissions,
            None if wiring.capture.is_some() => vec![(emit(packet), Duration::ZERO)],
            None => return wiring.carry(self.end, Transit::new(packet), ready, delay),
        };
        if transmissions.is_empty() {
            wiring.record(&emit(packet));
        }
        for (bytes, held) in transmissions {
            wiring.record(&bytes);
            wiring.carry(self.end, bytes.into(), ready, delay + held);
        }
    }

    /// Passes on a packet that the capture and the hook have seen already, and that came at `arrival`.
    pub(crate) fn forward(&self, transit: Transit, arrival: Duration) {
        self.wiring.borrow_mut().carry(self.end, transit, arrival, Duration::ZERO);
    }

    /// A packet that has arrived by now, and when it did.
    pub fn receive(&self) -> Option<(Duration, Transit)> {
        let wiring = &mut *self.wiring.borrow_mut();
        let now = wiring.clock.now();
        wiring.plug(self.end).arrivals.pop_front_if(|(time, _)| *time <= now)
    }
}
