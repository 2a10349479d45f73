//! A simulated InfiniBand fabric.
//!
//! A [`Fabric`] is built from a [`Topology`]. It runs the switches, the built-in subnet manager on
//! the first of them, and the agents of the CAs that no machine occupies. A card model holds a
//! [`Cable`] for each of its ports. Links carry whole packets, in [`Transit`], at the link's rate;
//! there is no flow control, and so no congestion.

mod cable;
mod capture;
mod fabric;
mod impairment;
mod management_port;
mod station;
mod topology;
mod transit;

pub use cable::{Cable, Verdict};
pub use fabric::Fabric;
pub use impairment::{Harm, Impaired, Impairment, Victims};
pub use management_port::ManagementPort;
pub use ribs_sm::{
    agent::Link,
    manager::{Broadcast, Config as ManagerConfig, Datagram},
};
pub use topology::{CaSpec, Node, Topology, TopologyError};
pub use transit::Transit;
