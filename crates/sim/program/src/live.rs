//! A world that runs beside Linux guests, on the real clock.

use std::{net::Ipv4Addr, time::Duration};

use anyhow::Result;
use ribs_sim_qemu::{Live, Surroundings};

use crate::{StackId, World, ip::Ping};

/// An emulated guest on a busy host is slow to answer.
const PING_LIMIT: Duration = Duration::from_secs(60);

impl Surroundings for World {
    fn deadline(&self) -> Option<Duration> {
        World::deadline(self)
    }

    fn advance(&mut self) -> Result<()> {
        World::advance(self)
    }
}

/// Like [`World::ping`], with the guests running. Says whether an intact reply came.
pub fn ping_live(live: &mut Live<World>, from: StackId, to: Ipv4Addr, size: usize) -> Result<bool> {
    let ping = Ping::send(live.surroundings.stack(from), to, size)?;
    let answered = live.run_until(PING_LIMIT, |live| ping.answered(live.surroundings.stack(from)));
    ping.close(live.surroundings.stack(from));
    answered
}
