//! The counters behind `OID_GEN_STATISTICS`.

use crate::sys::{NDIS_STATISTICS_INFO, header};

/// The OR of the constants `<prefix><counter><suffix>` over every counter.
macro_rules! every_counter {
    ($prefix:literal, $suffix:literal) => {
        every_counter!($prefix, $suffix:
            DIRECTED_FRAMES_RCV MULTICAST_FRAMES_RCV BROADCAST_FRAMES_RCV
            DIRECTED_BYTES_RCV MULTICAST_BYTES_RCV BROADCAST_BYTES_RCV
            BYTES_RCV RCV_DISCARDS RCV_ERROR
            DIRECTED_FRAMES_XMIT MULTICAST_FRAMES_XMIT BROADCAST_FRAMES_XMIT
            DIRECTED_BYTES_XMIT MULTICAST_BYTES_XMIT BROADCAST_BYTES_XMIT
            BYTES_XMIT XMIT_DISCARDS XMIT_ERROR)
    };
    ($prefix:literal, $suffix:literal: $($counter:ident)+) => {
        ($(ribs_wdk_abi::constant(concat!($prefix, stringify!($counter), $suffix)))|+) as u32
    };
}

/// For the general attributes, whose flags differ from those of `NDIS_STATISTICS_INFO`.
pub(crate) const SUPPORTED: u32 = every_counter!("NDIS_STATISTICS_", "_SUPPORTED");
const VALID: u32 = every_counter!("NDIS_STATISTICS_FLAGS_VALID_", "");

#[derive(Clone, Copy, Default)]
struct Count {
    frames: u64,
    bytes: u64,
}

/// The traffic of one direction.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    unicast: Count,
    multicast: Count,
    broadcast: Count,
    /// Frames that were malformed, or that the hardware failed.
    pub errors: u64,
    /// Sound frames that were dropped.
    pub discards: u64,
}

impl Traffic {
    /// Counts a frame that went through; `size` includes its Ethernet header.
    #[inline]
    pub fn count(&mut self, destination: [u8; 6], size: usize) {
        let count = match destination {
            [first, ..] if first & 1 == 0 => &mut self.unicast,
            [0xff, 0xff, 0xff, 0xff, 0xff, 0xff] => &mut self.broadcast,
            _ => &mut self.multicast,
        };
        count.frames += 1;
        count.bytes = count.bytes.wrapping_add(size as u64);
    }

    pub(crate) fn frames(&self) -> u64 {
        self.unicast.frames + self.multicast.frames + self.broadcast.frames
    }

    fn bytes(&self) -> u64 {
        self.unicast.bytes.wrapping_add(self.multicast.bytes).wrapping_add(self.broadcast.bytes)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Statistics {
    pub received: Traffic,
    pub sent: Traffic,
}

impl Statistics {
    pub(crate) fn info(&self) -> NDIS_STATISTICS_INFO {
        let Self { received, sent } = self;
        NDIS_STATISTICS_INFO {
            Header: header!(DEFAULT, STATISTICS_INFO, 1),
            SupportedStatistics: VALID,
            ifInDiscards: received.discards,
            ifInErrors: received.errors,
            ifHCInOctets: received.bytes(),
            ifHCInUcastPkts: received.unicast.frames,
            ifHCInMulticastPkts: received.multicast.frames,
            ifHCInBroadcastPkts: received.broadcast.frames,
            ifHCOutOctets: sent.bytes(),
            ifHCOutUcastPkts: sent.unicast.frames,
            ifHCOutMulticastPkts: sent.multicast.frames,
            ifHCOutBroadcastPkts: sent.broadcast.frames,
            ifOutErrors: sent.errors,
            ifOutDiscards: sent.discards,
            ifHCInUcastOctets: received.unicast.bytes,
            ifHCInMulticastOctets: received.multicast.bytes,
            ifHCInBroadcastOctets: received.broadcast.bytes,
            ifHCOutUcastOctets: sent.unicast.bytes,
            ifHCOutMulticastOctets: sent.multicast.bytes,
            ifHCOutBroadcastOctets: sent.broadcast.bytes,
        }
    }
}
