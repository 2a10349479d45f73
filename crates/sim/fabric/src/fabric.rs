use std::{cell::RefCell, io, path::Path, rc::Rc, time::Duration};

use ribs_sim_base::{Clock, Topic, Trace};
use ribs_sm::{Manager, manager::Event};
use ribs_wire::{Guid, packet::Packet, sa::JoinState};

use crate::{
    Broadcast, Cable, Impaired, Impairment, Link, ManagerConfig, Topology, Verdict, cable::Wiring,
    capture::Capture, station::Station, topology::End,
};

/// A subnet. Methods that take a node's GUID and a port panic if the topology has no such port.
pub struct Fabric {
    wiring: Rc<RefCell<Wiring>>,
    /// By node; `None` for a CA that a machine occupies.
    stations: Vec<Option<Station>>,
    /// The node that the built-in manager runs on: at first, the first switch.
    home: Option<usize>,
    /// What the manager last announced, so that a sweep which changed nothing is not traced.
    census: Option<Event>,
}

impl Fabric {
    /// With a `manager`, two CAs that are cabled back to back get a switch between them to run it.
    pub fn new(
        clock: &Clock,
        trace: &Trace,
        topology: &Topology,
        manager: Option<ManagerConfig>,
    ) -> Self {
        let mut topology = topology.clone();
        if manager.is_some() && topology.first_switch().is_none() {
            topology.splice_switch();
            trace.record("sm", Topic::Fabric, "a switch is added to the cable, to run the manager");
        }
        let wiring = Rc::new(RefCell::new(Wiring::new(clock, trace, topology.clone())));
        let stations = topology.nodes().iter().enumerate().map(|(index, node)| {
            let cable = |port| Cable { wiring: wiring.clone(), end: End { node: index, port } };
            Some(Station::new(clock, node, node.port_numbers().map(cable).collect()))
        });
        let stations = stations.collect();
        let mut fabric = Self { wiring, stations, home: topology.first_switch(), census: None };
        if manager.is_some() {
            fabric.set_manager(manager);
        }
        fabric
    }

    /// The cable of a CA's port. From the first such call on, the fabric no longer answers for that
    /// CA. A port that the topology leaves empty gets a cable that never has a link.
    pub fn cable(&mut self, ca: Guid, port: u8) -> Cable {
        let end = self.end(ca, port);
        let wiring = &mut *self.wiring.borrow_mut();
        if self.stations[end.node].take().is_some() {
            for port in wiring.topology.nodes()[end.node].port_numbers() {
                wiring.occupy(End { port, ..end });
            }
        }
        Cable { wiring: self.wiring.clone(), end }
    }

    /// When [`Self::advance`] next has work, which may be now or earlier.
    pub fn deadline(&self) -> Option<Duration> {
        let ports = self.wiring.borrow().wakeups.first().map(|&(time, _)| time);
        let home = self.home.and_then(|home| self.stations[home].as_ref()?.deadline());
        ports.into_iter().chain(home).min()
    }

    /// Does the work that is due.
    pub fn advance(&mut self) {
        if let Some(node) = self.home {
            self.serve(End { node, port: 0 });
        }
        while let Some(end) = self.take_wakeup() {
            self.serve(end);
        }
    }

    /// Pulls a port's cable or puts it back. Either way the link drops.
    pub fn set_plugged(&mut self, node: Guid, port: u8, plugged: bool) {
        let end = self.end(node, port);
        self.wiring.borrow_mut().set_plugged(end, plugged);
    }

    /// Sets how long links take to come up from now on.
    pub fn set_training_time(&mut self, time: Duration) {
        self.wiring.borrow_mut().training_time = time;
    }

    /// Swaps a port's cable for one that carries at most `limit`.
    pub fn set_link_limit(&mut self, node: Guid, port: u8, limit: Link) {
        let end = self.end(node, port);
        let wiring = &mut *self.wiring.borrow_mut();
        wiring.topology.set_limit(end, limit);
        wiring.retrain(end);
    }

    /// Stops the built-in manager, and starts one that remembers nothing if there is a `config`.
    ///
    /// # Panics
    /// If the fabric has no switch.
    pub fn set_manager(&mut self, config: Option<ManagerConfig>) {
        self.census = None;
        let manager = config.map(|config| Manager::new(config).expect("the host has memory"));
        self.home().set_manager(manager);
    }

    /// Stops the built-in manager, and has a standby on another switch, and so at another LID, take
    /// over. It remembers nothing.
    ///
    /// # Panics
    /// If the node is not a switch.
    pub fn fail_over(&mut self, switch: Guid, config: ManagerConfig) {
        self.set_manager(None);
        let node = self.end(switch, 1).node;
        // From now on the old home's timers are wakeups like any other node's.
        let now = self.wiring.borrow().clock.now();
        let old = self.home.replace(node).map(|node| (now, End { node, port: 0 }));
        self.wiring.borrow_mut().wakeups.extend(old);
        self.set_manager(Some(config));
    }

    /// Changes the running manager's IPoIB broadcast groups, with no word to any port.
    ///
    /// # Panics
    /// If the built-in manager is not running.
    pub fn set_broadcast(&mut self, broadcast: Option<Broadcast>) {
        let manager = self.home().manager.as_mut().expect("the built-in manager is running");
        manager.set_broadcast(broadcast).expect("the host has memory");
        // The switches' tables follow at the next advance.
        let wiring = &mut *self.wiring.borrow_mut();
        wiring.wakeups.extend(self.home.map(|node| (wiring.clock.now(), End { node, port: 0 })));
    }

    /// Shows `hook` each packet once, with the GUID of the node that sends it, before its lengths
    /// are filled in. The hook must not call the fabric.
    pub fn set_hook(&mut self, hook: impl FnMut(Guid, &Packet<'_>) -> Verdict + 'static) {
        self.wiring.borrow_mut().hook = Some(Box::new(hook));
    }

    /// Lets `forge` give each packet another payload, under right CRCs, before the hook sees it.
    pub fn set_forger(
        &mut self,
        forge: impl FnMut(Guid, &Packet<'_>) -> Option<Vec<u8>> + 'static,
    ) {
        self.wiring.borrow_mut().forger = Some(Box::new(forge));
    }

    /// Sends a packet from a port, unknown to its node.
    pub fn inject(&mut self, node: Guid, port: u8, packet: &Packet<'_>) {
        Cable { wiring: self.wiring.clone(), end: self.end(node, port) }.send(packet);
    }

    /// Harms packets that the hook has not dropped. Of several impairments, the oldest comes first.
    pub fn impair(&mut self, impairment: Impairment) -> Impaired {
        self.wiring.borrow_mut().impairments.add(impairment)
    }

    /// Records each packet once, as it leaves the node that made it.
    pub fn capture(&mut self, path: impl AsRef<Path>) -> io::Result<()> {
        self.wiring.borrow_mut().capture = Some(Capture::create(path.as_ref())?);
        Ok(())
    }

    /// Ends the capture, if there is one, and reports the first write that failed.
    pub fn finish_capture(&mut self) -> io::Result<()> {
        self.wiring.borrow_mut().capture.take().map_or(Ok(()), Capture::finish)
    }

    fn end(&self, guid: Guid, port: u8) -> End {
        let wiring = self.wiring.borrow();
        let mut nodes = wiring.topology.nodes().iter();
        let node = nodes.position(|it| it.guid == guid && it.port_numbers().contains(&port));
        End { node: node.unwrap_or_else(|| panic!("the topology has no {guid} port {port}")), port }
    }

    fn home(&mut self) -> &mut Station {
        let station = self.home.and_then(|home| self.stations[home].as_mut());
        station.expect("the built-in manager needs a switch")
    }

    fn take_wakeup(&self) -> Option<End> {
        let wiring = &mut *self.wiring.borrow_mut();
        wiring.wakeups.first().filter(|&&(time, _)| time <= wiring.clock.now())?;
        wiring.wakeups.pop_first().map(|(_, end)| end)
    }

    fn serve(&mut self, end: End) {
        let Some(station) = &mut self.stations[end.node] else { return };
        station.serve(end.port);
        let wiring = &mut *self.wiring.borrow_mut();
        if end.port != 0 {
            wiring.await_next_packet(end);
        }
        // The manager's timers move with each answer, so `deadline` asks its switch directly.
        if Some(end.node) != self.home {
            wiring.wakeups.extend(station.deadline().map(|time| (time, End { port: 0, ..end })));
        }
        while let Some(event) = station.manager.as_mut().and_then(Manager::poll_event) {
            let is_news = match event {
                Event::SubnetUp { ca_ports, .. } => {
                    self.census.replace(event) != Some(event) && ca_ports > 0
                }
                _ => true,
            };
            if is_news {
                wiring.trace.record("sm", Topic::Fabric, describe(&wiring.topology, event));
            }
        }
    }
}

fn describe(topology: &Topology, event: Event) -> String {
    let name = |guid| {
        let named = topology.cas().find_map(|ca| {
            let port = ca.port_numbers().find(|&port| ca.port_guid(port) == guid)?;
            Some(format!("{} port {port}", ca.name))
        });
        named.unwrap_or_else(|| format!("port {guid}"))
    };
    match event {
        Event::SubnetUp { switches, ca_ports } => {
            format!("subnet is up (switches: {switches}, CA ports: {ca_ports})")
        }
        Event::Joined { port, mgid, mlid, state } => {
            let listens = state.intersects(JoinState::FULL_MEMBER | JoinState::NON_MEMBER);
            let role = if listens { "" } else { " to send only" };
            format!("{} joined {mgid}{role}, MLID {mlid:#x}", name(port))
        }
        Event::Left { port, mgid } => format!("{} left {mgid}", name(port)),
        Event::JoinRefused { port, mgid, status } => {
            format!("{} may not join {mgid}: {status:?}", name(port))
        }
        Event::Master | Event::StandingBack { .. } | Event::NoLink | Event::Hindered(_) => {
            format!("{event:?}")
        }
    }
}
