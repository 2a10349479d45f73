//! The counters behind `OID_GEN_STATISTICS`.

use crate::sys::{NDIS_STATISTICS_INFO, header};

macro_rules! flags {
    ($($name:ident,)+) => { ($(ribs_wdk_abi::constant(stringify!($name)))|+) as u32 };
}

/// For the general attributes, whose flags differ from those of `NDIS_STATISTICS_INFO`.
pub(crate) const SUPPORTED: u32 = flags![
    NDIS_STATISTICS_DIRECTED_FRAMES_RCV_SUPPORTED,
    NDIS_STATISTICS_MULTICAST_FRAMES_RCV_SUPPORTED,
    NDIS_STATISTICS_BROADCAST_FRAMES_RCV_SUPPORTED,
    NDIS_STATISTICS_DIRECTED_BYTES_RCV_SUPPORTED,
    NDIS_STATISTICS_MULTICAST_BYTES_RCV_SUPPORTED,
    NDIS_STATISTICS_BROADCAST_BYTES_RCV_SUPPORTED,
    NDIS_STATISTICS_BYTES_RCV_SUPPORTED,
    NDIS_STATISTICS_RCV_DISCARDS_SUPPORTED,
    NDIS_STATISTICS_RCV_ERROR_SUPPORTED,
    NDIS_STATISTICS_DIRECTED_FRAMES_XMIT_SUPPORTED,
    NDIS_STATISTICS_MULTICAST_FRAMES_XMIT_SUPPORTED,
    NDIS_STATISTICS_BROADCAST_FRAMES_XMIT_SUPPORTED,
    NDIS_STATISTICS_DIRECTED_BYTES_XMIT_SUPPORTED,
    NDIS_STATISTICS_MULTICAST_BYTES_XMIT_SUPPORTED,
    NDIS_STATISTICS_BROADCAST_BYTES_XMIT_SUPPORTED,
    NDIS_STATISTICS_BYTES_XMIT_SUPPORTED,
    NDIS_STATISTICS_XMIT_DISCARDS_SUPPORTED,
    NDIS_STATISTICS_XMIT_ERROR_SUPPORTED,
];
const VALID: u32 = flags![
    NDIS_STATISTICS_FLAGS_VALID_DIRECTED_FRAMES_RCV,
    NDIS_STATISTICS_FLAGS_VALID_MULTICAST_FRAMES_RCV,
    NDIS_STATISTICS_FLAGS_VALID_BROADCAST_FRAMES_RCV,
    NDIS_STATISTICS_FLAGS_VALID_DIRECTED_BYTES_RCV,
    NDIS_STATISTICS_FLAGS_VALID_MULTICAST_BYTES_RCV,
    NDIS_STATISTICS_FLAGS_VALID_BROADCAST_BYTES_RCV,
    NDIS_STATISTICS_FLAGS_VALID_BYTES_RCV,
    NDIS_STATISTICS_FLAGS_VALID_RCV_DISCARDS,
    NDIS_STATISTICS_FLAGS_VALID_RCV_ERROR,
    NDIS_STATISTICS_FLAGS_VALID_DIRECTED_FRAMES_XMIT,
    NDIS_STATISTICS_FLAGS_VALID_MULTICAST_FRAMES_XMIT,
    NDIS_STATISTICS_FLAGS_VALID_BROADCAST_FRAMES_XMIT,
    NDIS_STATISTICS_FLAGS_VALID_DIRECTED_BYTES_XMIT,
    NDIS_STATISTICS_FLAGS_VALID_MULTICAST_BYTES_XMIT,
    NDIS_STATISTICS_FLAGS_VALID_BROADCAST_BYTES_XMIT,
    NDIS_STATISTICS_FLAGS_VALID_BYTES_XMIT,
    NDIS_STATISTICS_FLAGS_VALID_XMIT_DISCARDS,
    NDIS_STATISTICS_FLAGS_VALID_XMIT_ERROR,
];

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
            Header: header!(
                NDIS_OBJECT_TYPE_DEFAULT,
                NDIS_STATISTICS_INFO_REVISION_1,
                NDIS_SIZEOF_STATISTICS_INFO_REVISION_1
            ),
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
