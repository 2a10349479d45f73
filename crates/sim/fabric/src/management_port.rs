use std::time::Duration;

use ribs_sim_base::Clock;
use ribs_sm::agent::Port;
use ribs_wire::smp::NodeInfo;

use crate::{Cable, Datagram, Fabric, Node, station::Station};

/// A CA whose host only sends and receives MADs, by the first port that has a cable.
///
/// The CA's agent answers what is for it, and directed SMPs are stepped in both directions.
pub struct ManagementPort {
    station: Station,
    number: u8,
}

impl ManagementPort {
    /// Occupies `ca`.
    pub fn new(clock: &Clock, fabric: &mut Fabric, ca: &Node) -> Self {
        let cables = ca.port_numbers().map(|port| fabric.cable(ca.guid, port)).collect();
        let mut station = Station::new(clock, ca, cables);
        station.inbox = Some(Vec::new());
        Self { station, number: ca.cabled_ports().next().expect("a topology's CAs have cables") }
    }

    pub fn node_info(&self) -> NodeInfo {
        self.station.agent.node_info(self.number)
    }

    pub fn port(&self) -> &Port {
        self.station.agent.port(self.number).expect("it has a cable")
    }

    /// Announces that a subnet manager runs on the port, or no longer does.
    pub fn set_is_sm(&mut self, is_sm: bool) {
        self.station.set_is_sm(self.number, is_sm);
    }

    pub fn send(&mut self, datagram: Datagram) {
        self.station.send(self.number, datagram);
    }

    /// When [`Self::receive`] next has work.
    pub fn deadline(&self) -> Option<Duration> {
        self.station.cables.iter().filter_map(Cable::deadline).chain(self.station.deadline()).min()
    }

    /// Does the work that is due, and gives the MADs that have come for the host.
    pub fn receive(&mut self) -> Vec<Datagram> {
        (1..=self.node_info().num_ports()).for_each(|port| self.station.serve(port));
        self.station.inbox.replace(Vec::new()).unwrap_or_default()
    }
}
