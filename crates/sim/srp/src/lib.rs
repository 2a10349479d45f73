//! A simulated I/O unit, whose controllers are SRP targets with disks in memory.
//!
//! It occupies a CA of a [`Fabric`](ribs_sim_fabric::Fabric), and speaks device management, the
//! passive side of the connection manager, RC and SRP. A test makes it misbehave through its
//! [`Faults`], and reads its [`Journal`].

mod channel;
mod connections;
mod management;
mod scsi;
mod unit;

use std::collections::BTreeSet;

use ribs_wire::{
    Guid,
    mad::Mad,
    srp::{self, LoginRejection, LoginReq},
};
pub use scsi::BLOCK_SIZE;
pub use unit::IoUnit;

#[derive(Clone, Debug)]
pub struct Controller {
    pub guid: Guid,
    pub io_class: u16,
    pub name: Vec<u8>,
    /// The identifier extension of each of its targets, which is also that target's service ID.
    pub targets: Vec<u64>,
}

impl Controller {
    /// With one target.
    pub fn new(guid: Guid) -> Self {
        Self {
            guid,
            io_class: srp::IO_CLASS,
            name: b"Simulated SRP target".into(),
            targets: vec![guid.0],
        }
    }
}

/// Changes what is about to be sent, and says whether it is to be sent at all.
pub type Meddler<T> = Box<dyn FnMut(&mut T) -> bool>;

#[derive(Default)]
pub struct Faults {
    pub rejection: Option<LoginRejection>,
    /// The request limit that a login grants, in place of 128.
    pub credits: Option<i32>,
    /// Information units that follow a login at once.
    pub greeting: Vec<Vec<u8>>,
    /// Commands to these logical units wait.
    pub stalled: BTreeSet<u8>,
    /// Writes to these logical units get their data, and then stick without an answer.
    pub sticking: BTreeSet<u8>,
    /// The LUN, offset and data of each. They outlast their channel, but not a reset of their unit.
    pub stuck: Vec<(usize, usize, Vec<u8>)>,
    /// A reset of one of these logical units is not answered until the unit is taken out.
    pub slow_to_reset: BTreeSet<u8>,
    /// Sees each response of device management or of the connection manager.
    pub mads: Option<Meddler<Mad>>,
    /// Sees each SRP response.
    pub responses: Option<Meddler<Vec<u8>>>,
}

#[derive(Debug, Default)]
pub struct Journal {
    /// Those that were accepted, each with the port that it came to.
    pub logins: Vec<(u8, LoginReq)>,
    /// Every information unit that has come on any channel.
    pub received: Vec<Vec<u8>>,
    /// Whether the initiator's HCA has allowed each [`IoUnit::probe`].
    pub probes: Vec<bool>,
    /// What initiators have sent against the rules of SRP.
    pub breaches: Vec<&'static str>,
}
