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

#[derive(Clone, Copy)]
enum Cast {
    Unicast,
    Multicast,
    Broadcast,
}

/// What the counters need to know of some frames of one kind.
#[derive(Clone, Copy)]
pub struct Tally {
    cast: Cast,
    frames: u32,
    bytes: u32,
}

impl Tally {
    /// One frame. Sizes include the Ethernet header.
    #[inline]
    pub fn new(destination: [u8; 6], size: usize) -> Self {
        let cast = match destination {
            [first, ..] if first & 1 == 0 => Cast::Unicast,
            [0xff, 0xff, 0xff, 0xff, 0xff, 0xff] => Cast::Broadcast,
            _ => Cast::Multicast,
        };
        Self { cast, frames: 1, bytes: size as u32 }
    }

    #[inline]
    pub fn unicast(frames: usize, bytes: usize) -> Self {
        Self { cast: Cast::Unicast, frames: frames as u32, bytes: bytes as u32 }
    }

    pub fn frames(self) -> u64 {
        self.frames.into()
    }
}

/// The traffic of one direction.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    /// By [`Cast`].
    counts: [Count; 3],
    /// Frames that were malformed, or that the hardware failed.
    pub errors: u64,
    /// Sound frames that were dropped.
    pub discards: u64,
}

impl Traffic {
    /// Counts frames that went through.
    #[inline]
    pub fn count(&mut self, Tally { cast, frames, bytes }: Tally) {
        if let Some(count) = self.counts.get_mut(cast as usize) {
            count.frames += u64::from(frames);
            count.bytes = count.bytes.wrapping_add(bytes.into());
        }
    }

    pub(crate) fn frames(&self) -> u64 {
        self.counts.iter().map(|count| count.frames).sum()
    }

    fn bytes(&self) -> u64 {
        self.counts.iter().fold(0, |sum, count| sum.wrapping_add(count.bytes))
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
        let [unicast_in, multicast_in, broadcast_in] = received.counts;
        let [unicast_out, multicast_out, broadcast_out] = sent.counts;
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
            ifHCInUcastPkts: unicast_in.frames,
            ifHCInMulticastPkts: multicast_in.frames,
            ifHCInBroadcastPkts: broadcast_in.frames,
            ifHCOutOctets: sent.bytes(),
            ifHCOutUcastPkts: unicast_out.frames,
            ifHCOutMulticastPkts: multicast_out.frames,
            ifHCOutBroadcastPkts: broadcast_out.frames,
            ifOutErrors: sent.errors,
            ifOutDiscards: sent.discards,
            ifHCInUcastOctets: unicast_in.bytes,
            ifHCInMulticastOctets: multicast_in.bytes,
            ifHCInBroadcastOctets: broadcast_in.bytes,
            ifHCOutUcastOctets: unicast_out.bytes,
            ifHCOutMulticastOctets: multicast_out.bytes,
            ifHCOutBroadcastOctets: broadcast_out.bytes,
        }
    }
}
