//! The adapter's settings, as the registry has them, and the sizes that follow from them.

use core::time::Duration;

use ibbus::{
    upper::Patience,
    verbs::{Capabilities, HcaAttributes, QpCapacity},
};
use ribs_ipoib::settings::{
    CM_CONNECTIONS, CM_ENABLED, CM_PAYLOAD_MTU, CM_RQ_DEPTH, MC_LEAVE_RESCAN, RQ_DEPTH, SA_RETRIES,
    SA_TIMEOUT, SQ_DEPTH, Setting, parse_number,
};
use ribs_ndis::{Adapter, Configuration, Value};
use ribs_wdm::{Passive, Result, warn};
use ribs_wire::ipoib::Mac;

use crate::slot::{HEADER, MAX_SEGMENTS};

/// The least that Windows takes for IPv4. The driver fragments for a smaller group.
const LEAST_MTU: u32 = 576;
/// Segments in a datagram: the header, and a payload in several MDLs that each cross a page.
const DATAGRAM_SEGMENTS: u32 = 8;
/// Without an SRQ, the buffers of a peer's connection, and of one of ours. No known peer sends on
/// the latter, but any may.
const ACCEPTED_RECEIVES: u32 = 8;
const OPENED_RECEIVES: u32 = 2;

#[derive(Clone, Copy)]
pub struct Settings {
    pub receives: u32,
    pub sends: u32,
    pub patience: Patience,
    pub group_lifetime: Duration,
    /// In connected mode.
    pub connected_mtu: Option<u32>,
    connected_receives: u32,
    connections: u32,
}

/// The adapter's queues and buffers on one HCA.
#[derive(Clone, Copy)]
pub struct Sizes {
    /// The largest packet, with its IPoIB header.
    pub largest: u32,
    /// The capacities of the datagram QP, of our connections' QPs and of peers'.
    pub datagram: QpCapacity,
    pub opened: QpCapacity,
    pub accepted: QpCapacity,
    /// In each direction. None in datagram mode.
    pub connections: u16,
    pub connected_receives: u32,
    pub srq: bool,
}

impl Settings {
    /// `mac` names the adapter in the log.
    pub fn read(passive: &Passive, adapter: &Adapter, mac: Mac) -> Result<Self> {
        let key = adapter.configuration(passive)?;
        let read = |setting| read(&key, mac, setting);
        Ok(Self {
            receives: read(&RQ_DEPTH)?,
            sends: read(&SQ_DEPTH)?,
            patience: Patience { timeout_ms: read(&SA_TIMEOUT)?, retries: read(&SA_RETRIES)? },
            group_lifetime: Duration::from_secs(read(&MC_LEAVE_RESCAN)?.into()),
            connected_mtu: (read(&CM_ENABLED)? == 1).then_some(read(&CM_PAYLOAD_MTU)?),
            connected_receives: read(&CM_RQ_DEPTH)?,
            connections: read(&CM_CONNECTIONS)?,
        })
    }

    /// What NDIS is told while the broadcast group's MTU is `group`.
    pub fn mtu(&self, group: u16) -> u32 {
        let datagram = u32::from(group).saturating_sub(HEADER as u32).max(LEAST_MTU);
        self.connected_mtu.unwrap_or(datagram)
    }

    /// For a port that carries datagrams of up to `port_mtu`.
    pub fn sizes(&self, hca: &HcaAttributes, port_mtu: u16) -> Sizes {
        let Self { sends, receives, connected_mtu, .. } = *self;
        let capacity = |sends, receives, send_segments| QpCapacity {
            sends,
            receives,
            send_segments,
            receive_segments: 1,
            ..QpCapacity::default()
        };
        let connected_receives = connected_mtu.map_or(0, |_| self.connected_receives);
        let srq = hca.capabilities.contains(Capabilities::SRQ);
        // One more connection is accepted before the one that it displaces has ended.
        let supplied = connected_receives.saturating_sub(ACCEPTED_RECEIVES)
            / (ACCEPTED_RECEIVES + OPENED_RECEIVES);
        let connections = match connected_mtu {
            Some(_) if srq => self.connections,
            _ => self.connections.min(supplied),
        };
        let segments = hca.max_send_segments.clamp(1, MAX_SEGMENTS as u32);
        Sizes {
            largest: connected_mtu.map_or(0, |mtu| mtu + HEADER as u32).max(port_mtu.into()),
            datagram: capacity(
                sends,
                receives,
                hca.max_datagram_segments.clamp(1, DATAGRAM_SEGMENTS),
            ),
            opened: capacity(sends / 4, OPENED_RECEIVES, segments),
            accepted: capacity(1, ACCEPTED_RECEIVES, 1),
            connections: connections as u16,
            connected_receives,
            srq,
        }
    }
}

fn read(
    key: &Configuration<'_>,
    mac: Mac,
    Setting { name, range, default }: &Setting,
) -> Result<u32> {
    let number = match key.read(name)? {
        None => return Ok(*default),
        Some(Value::Number(number)) => Some(number),
        Some(Value::Text(text)) => parse_number(text),
        Some(Value::Other) => None,
    };
    let (least, most) = (range.start(), range.end());
    match number {
        Some(number) if range.contains(&number) => return Ok(number),
        Some(number) => {
            warn!("{mac}: {name} is {number}, not from {least} to {most}; using {default}")
        }
        None => warn!("{mac}: {name} is not a number from {least} to {most}; using {default}"),
    }
    Ok(*default)
}
