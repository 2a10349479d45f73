//! Traffic that a world's IP stacks send on request.

use std::{net::Ipv4Addr, time::Duration};

use anyhow::{Context, Result};

use crate::{
    StackId, World,
    ip::{EchoClient, Ping},
};

/// What Windows' ping waits.
const PING_LIMIT: Duration = Duration::from_secs(4);
const ECHO_LIMIT: Duration = Duration::from_secs(120);

impl World {
    /// Sends an echo request with `size` bytes of data. Gives the virtual time until an intact reply
    /// came, or `None` if none did.
    pub fn ping(&mut self, from: StackId, to: Ipv4Addr, size: usize) -> Result<Option<Duration>> {
        let start = self.clock.now();
        let ping = Ping::send(self.stack(from), to, size)?;
        let time = self.run_until(PING_LIMIT, |world| {
            ping.answered(world.stack(from)).then(|| world.clock.now() - start)
        });
        ping.close(self.stack(from));
        time
    }

    /// Sends `data` to the TCP echo service at `to`, and gives what came back.
    pub fn tcp_echo(&mut self, from: StackId, to: Ipv4Addr, data: &[u8]) -> Result<Vec<u8>> {
        let mut client = EchoClient::connect(self.stack(from), to, data)?;
        let ended = self.wait_for("the connection to end", ECHO_LIMIT, |world| {
            client.advance(world.stack(from))
        });
        let echoed = client.close(self.stack(from));
        ended.with_context(|| format!("{to} echoed {} of {} bytes", echoed.len(), data.len()))?;
        Ok(echoed)
    }
}
