//! Everything that may block: the special QPs, the HCA's agents, and the calls to clients.

use alloc::vec::Vec;
use core::{mem, time::Duration};

use ibbus::{
    Event, EventKind, Passive, Result, Status,
    upper::PortState,
    verbs::{AddressVector, Completion, GRH_SIZE, QpKind},
};
use ribs_wire::{
    lid,
    mad::{AttributeId, MAD_SIZE, Mad, Method},
    smp::{NodeDescription, PortInfo, Smp},
};

use crate::{
    Access, Host,
    agent::{self, Agents, Route},
    device::{Device, Incoming, Outgoing, Queue, carrier},
    outbox::Peer,
    port::Port,
    reports::Reports,
    sa,
};

/// The most arrivals on a queue, or callbacks, before the other work gets a turn.
const BATCH: usize = 32;
/// Requests wait while this many sends are outstanding, which keeps room for responses.
const SEND_WINDOW: usize = 32;
/// The wait before trying again to make a QP or to read a port.
const RETRY: Duration = Duration::from_secs(1);
/// A QP that fails this soon after another of its port has the same trouble.
const RELAPSE: Duration = Duration::from_secs(10);
/// How often a port that is not Active is read: an HCA raises no event when only its link changes.
const WATCH: Duration = Duration::from_secs(2);
const KINDS: [QpKind; 2] = [QpKind::SMI, QpKind::GSI];

/// Serves one HCA. Drop it at `PASSIVE_LEVEL`.
pub struct Worker<D: Device> {
    agents: Agents<D>,
    ports: Vec<ServedPort<D::Queue>>,
}

struct ServedPort<Q> {
    /// As clients know it.
    port: Port,
    smi: Option<Q>,
    gsi: Option<Q>,
    stale_attributes: bool,
    stale_pkeys: bool,
    reregister: bool,
    /// Set after a failure, which the port is left to get over.
    retry_at: Option<Duration>,
    /// When one of its QPs last failed.
    failed_at: Option<Duration>,
    /// When a port that is not Active is next read.
    watch_at: Option<Duration>,
}

impl<Q> ServedPort<Q> {
    fn queue(&mut self, kind: QpKind) -> &mut Option<Q> {
        if kind == QpKind::SMI { &mut self.smi } else { &mut self.gsi }
    }

    /// The QP is made anew at once. Failures that follow closely are paced, and not logged again.
    fn give_up_queue(&mut self, kind: QpKind, status: Status, now: Duration) {
        *self.queue(kind) = None;
        match self.failed_at.replace(now) {
            Some(last) if now < last.saturating_add(RELAPSE) => {
                self.retry_at = Some(now.saturating_add(RETRY));
            }
            _ if status == Status::LOST => {}
            _ => log::warn!("replacing the {kind:?} QP of port {}: {status}", self.port.number),
        }
    }

    /// Makes a new view of the port the current one, and tells the clients what that changes.
    fn publish(&mut self, passive: &Passive, host: &impl Host, new: Port) {
        let reregister = mem::take(&mut self.reregister);
        host.access(|access| access.set_port(&new, reregister));
        let changes = new.changes(&self.port, reregister);
        self.port = new;
        let Port { number, attributes, .. } = &self.port;
        for kind in changes {
            match kind {
                EventKind::PORT_ACTIVE => log::info!(
                    "port {number} is Active: LID {}, {}x, {} Mb/s, MTU {}, subnet manager at LID {}",
                    attributes.lid,
                    attributes.lanes,
                    attributes.rate,
                    attributes.active_mtu,
                    attributes.sm_lid,
                ),
                EventKind::PORT_DOWN => log::info!("port {number} is down"),
                _ => log::debug!("port {number}: {kind:?}"),
            }
            host.broadcast(passive, Event { kind, subject: (*number).into() });
        }
    }

    fn publish_down(&mut self, passive: &Passive, host: &impl Host) {
        let mut down = self.port.clone();
        down.attributes.state = PortState::DOWN;
        self.publish(passive, host, down);
    }
}

impl<D: Device> Worker<D> {
    /// Reads the ports and makes their special QPs, which brings their links up.
    pub fn start(passive: &Passive, host: &impl Host, device: D, name: &str) -> Result<Self> {
        let count = host.access(|access| access.port_count());
        let mut ports = Vec::new();
        ports.try_reserve_exact(count.into())?;
        ports.extend((1..=count).map(|number| ServedPort {
            port: Port::new(number),
            smi: None,
            gsi: None,
            stale_attributes: true,
            stale_pkeys: true,
            reregister: false,
            retry_at: None,
            failed_at: None,
            watch_at: None,
        }));
        let (hca, now) = (device.attributes(), host.now());
        host.access(|access| access.cm.start(hca, now));
        let agents = Agents { device, description: NodeDescription::new(name) };
        let mut worker = Self { agents, ports };
        worker.ports.iter_mut().try_for_each(|port| worker.agents.tend(passive, host, port))?;
        host.access(|access| access.lost = false);
        Ok(worker)
    }

    /// Does what is due, and returns when to call again unless the worker is woken first.
    pub fn run(&mut self, passive: &Passive, host: &impl Host) -> Option<Duration> {
        let reports = host.access(|access| access.reports.take());
        self.heed(passive, host, &reports);
        let busy = self.receive(passive, host);
        self.send(passive, host);
        if !reports.is_lost {
            self.tend(passive, host);
        }
        call_back(passive, host, BATCH);
        let deadline = host.access(|access| access.next_deadline());
        let retries = self.ports.iter().map(|port| port.retry_at.or(port.watch_at));
        retries.chain([busy.then_some(Duration::ZERO), deadline]).flatten().min()
    }

    /// Whether the HCA has yet to finish a send, such as the leave of a client that has just closed.
    pub fn is_sending(&self) -> bool {
        let mut queues = self.ports.iter().flat_map(|port| [&port.smi, &port.gsi]).flatten();
        queues.any(|queue| queue.sending() != 0)
    }

    /// Ends every request, refuses new ones, and destroys the special QPs.
    pub fn stop(&mut self, passive: &Passive, host: &impl Host) {
        host.access(Access::lose);
        for port in &mut self.ports {
            port.publish_down(passive, host);
            (port.gsi, port.smi, port.retry_at, port.watch_at) = (None, None, None, None);
            (port.stale_attributes, port.stale_pkeys) = (true, true);
        }
        call_back(passive, host, usize::MAX);
    }

    // Out of line, like the other steps, so that their MADs are not on the stack while `tend` makes QPs.
    #[inline(never)]
    fn heed(&mut self, passive: &Passive, host: &impl Host, reports: &Reports) {
        for &event in &reports.of_queues {
            for port in &mut self.ports {
                for kind in KINDS.into_iter().filter(|_| event.kind == EventKind::CQ_ERROR) {
                    port.queue(kind).take_if(|queue| queue.cq_number() == event.subject);
                }
            }
            if event.kind == EventKind::COMMUNICATION_ESTABLISHED {
                host.access(|access| access.cm.communication_established(event.subject));
            }
            host.broadcast(passive, event);
        }
        if reports.was_lost {
            log::info!("the HCA was reset, powered down or removed");
            // Clients hear the cause first, so that they do not blame the cable.
            host.announce_loss(passive);
            self.stop(passive, host);
        }
        if !reports.is_lost && host.access(|access| mem::take(&mut access.loss_announced)) {
            host.access(|access| access.lost = false);
            log::info!("the HCA is back");
            host.broadcast(passive, Event { kind: EventKind::RESTORED, subject: 0 });
        }
        for port in &mut self.ports {
            port.stale_attributes |= reports.ports_changed;
            // It may be Active again by now, but its memberships are gone all the same.
            if reports.went_down(port.port.number) {
                port.publish_down(passive, host);
            }
        }
    }

    /// One port's trouble does not hold up the others, and is logged once.
    fn tend(&mut self, passive: &Passive, host: &impl Host) {
        let now = host.now();
        for port in self.ports.iter_mut().filter(|port| port.retry_at.is_none_or(|at| at <= now)) {
            let retrying = port.retry_at.take().is_some();
            if let Err(status) = self.agents.tend(passive, host, port) {
                if !retrying && status != Status::LOST {
                    log::error!("cannot serve port {}: {status}", port.port.number);
                }
                port.retry_at = Some(now.saturating_add(RETRY));
            }
        }
    }

    /// Says whether more may be waiting.
    #[inline(never)]
    fn receive(&mut self, passive: &Passive, host: &impl Host) -> bool {
        let mut busy = false;
        for index in 0..self.ports.len() {
            for kind in KINDS {
                let mut taken = 0;
                while taken < BATCH
                    && let Some(incoming) = self.next_arrival(passive, host, index, kind)
                {
                    self.serve(passive, host, index, kind, incoming);
                    taken += 1;
                }
                busy |= taken == BATCH;
            }
        }
        busy
    }

    fn next_arrival(
        &mut self,
        passive: &Passive,
        host: &impl Host,
        index: usize,
        kind: QpKind,
    ) -> Option<Incoming> {
        let port = self.ports.get_mut(index)?;
        port.queue(kind).as_mut()?.receive(passive).unwrap_or_else(|status| {
            port.give_up_queue(kind, status, host.now());
            None
        })
    }

    fn serve(
        &mut self,
        passive: &Passive,
        host: &impl Host,
        index: usize,
        kind: QpKind,
        mut incoming: Incoming,
    ) -> Option<()> {
        let port = &self.ports.get(index)?.port;
        let (from, now) = (agent::sender(port, &incoming), host.now());
        let Incoming { mad, completion, .. } = &mut incoming;
        let (number, method) = (port.number, mad.header.method());
        let whole = completion.length as usize == GRH_SIZE + MAD_SIZE;
        if !whole || carrier(mad.header.class()) != kind {
            return None;
        }
        // The HCA's own agents raise traps this way, as they cannot send.
        let outgoing = if method == Method::TRAP && completion.slid == 0 {
            lid::is_unicast(port.attributes.sm_lid).then(|| Outgoing::new(*mad, port.manager()))?
        } else {
            if !agent::arrive(mad, number) {
                return None;
            }
            let taken = host.access(|access| match kind {
                QpKind::GSI => access.receive_general(now, &from, mad),
                _ => access.receive_smp(now, &from, mad),
            });
            // A late copy of a leave has undone the join that followed it.
            if let Some(mgid) = sa::left_group(mad).filter(|_| !taken)
                && host.access(|access| access.groups.is_wanted(number, mgid))
            {
                let port = self.ports.get_mut(index)?;
                (port.stale_attributes, port.reregister) = (true, true);
            }
            if taken || method.is_response() && method != Method::TRAP_REPRESS {
                return None;
            }
            let mad = self.respond(passive, host, number, Some(completion), mad)?;
            let Peer { address, qpn } = from;
            let mut reply = Outgoing { mad, address, qpn };
            (agent::depart(&mut reply) == Route::Link).then_some(reply)?
        };
        // If this is lost, its cause is repeated.
        self.ports.get_mut(index)?.queue(kind).as_mut()?.send(&outgoing).ok()
    }

    /// Has the agents answer, and notes what a successful Set may have changed.
    fn respond(
        &mut self,
        passive: &Passive,
        host: &impl Host,
        number: u16,
        received: Option<&Completion>,
        request: &Mad,
    ) -> Option<Mad> {
        let mut response = self.agents.respond(passive, number, received, request)?;
        // PortInfo's modifier may name another port than the one that the request came by.
        let named = (request.header.attribute_modifier() & 0xff) as u16;
        let described = if named == 0 { number } else { named };
        if agent::smp_succeeded(&response, AttributeId::PORT_INFO) {
            let has_manager = host.access(|access| access.classes.manager(described).is_some());
            agent::add_capabilities(response.as_mut(), has_manager);
        }
        let set =
            |id| request.header.method() == Method::SET && agent::smp_succeeded(&response, id);
        let (attributes, pkeys) = (set(AttributeId::PORT_INFO), set(AttributeId::PKEY_TABLE));
        let reregister =
            attributes && Smp::from(*request).attribute::<PortInfo>().client_reregister();
        let target = if attributes { described } else { number };
        for port in &mut self.ports {
            let is_target = port.port.number == target;
            port.stale_attributes |= attributes && (is_target || port.port.number == number);
            port.stale_pkeys |= pkeys && is_target;
            port.reregister |= reregister && is_target;
        }
        Some(response)
    }

    #[inline(never)]
    fn send(&mut self, passive: &Passive, host: &impl Host) {
        let now = host.now();
        host.access(|access| access.expire(now));
        for index in 0..self.ports.len() {
            for kind in KINDS {
                while self.send_one(passive, host, index, kind).is_some() {}
            }
        }
    }

    fn send_one(
        &mut self,
        passive: &Passive,
        host: &impl Host,
        index: usize,
        kind: QpKind,
    ) -> Option<()> {
        let port = self.ports.get_mut(index)?;
        let number = port.port.number;
        let queue = port.queue(kind).as_mut().filter(|queue| queue.sending() < SEND_WINDOW)?;
        let mut outgoing = host.access(|access| access.next_attempt(number, kind))?;
        // Departure steps a directed route's hop pointer.
        let header = outgoing.mad.header;
        let result = match agent::depart(&mut outgoing) {
            Route::Link => queue.send(&outgoing),
            Route::Nowhere => Err(Status::INVALID_PARAMETER),
            Route::Local => {
                let address = AddressVector { dlid: lid::PERMISSIVE, ..outgoing.address };
                let (from, now) = (Peer { address, qpn: outgoing.qpn }, host.now());
                let take = |mad: &Mad| host.access(|access| access.receive_smp(now, &from, mad));
                if !take(&outgoing.mad)
                    && let Some(response) = self.respond(passive, host, number, None, &outgoing.mad)
                {
                    let mut reply = Outgoing { mad: response, ..outgoing };
                    agent::depart(&mut reply);
                    take(&reply.mad);
                }
                Ok(())
            }
        };
        if let Err(status) = result {
            host.access(|access| access.requests.fail_attempt(status, number, &header));
        }
        Some(())
    }
}

impl<D: Device> Agents<D> {
    /// Makes a port's missing QPs, and reads again what may have changed.
    fn tend(
        &self,
        passive: &Passive,
        host: &impl Host,
        served: &mut ServedPort<D::Queue>,
    ) -> Result {
        let number = served.port.number;
        // QP0 comes last, since the link follows it.
        for kind in [QpKind::GSI, QpKind::SMI] {
            if served.queue(kind).is_none() {
                *served.queue(kind) = Some(self.device.open(passive, number, kind)?);
                served.stale_attributes = true;
            }
        }
        served.stale_attributes |= served.watch_at.is_some_and(|at| at <= host.now());
        if served.stale_attributes || served.stale_pkeys {
            let mut port = served.port.clone();
            self.read_attributes(passive, &mut port)?;
            if served.stale_pkeys {
                self.read_pkeys(passive, &mut port)?;
            }
            (served.stale_attributes, served.stale_pkeys) = (false, false);
            served.watch_at = (!port.is_active()).then(|| host.now().saturating_add(WATCH));
            served.publish(passive, host, port);
        }
        Ok(())
    }
}

/// Tells clients how up to `limit` of their requests ended.
#[inline(never)]
fn call_back(passive: &Passive, host: &impl Host, limit: usize) {
    host.in_turn(passive, || {
        let callbacks = core::iter::from_fn(|| host.access(|access| access.next_callback(None)));
        callbacks.take(limit).for_each(|callback| callback.call());
    });
}
