//! The OIDs that every Ethernet miniport answers. NDIS answers the others from the attributes.

use ribs_wdm::Passive;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::miniport::Miniport;
use crate::sys::{NDIS_INTERRUPT_MODERATION_PARAMETERS, NDIS_LINK_PARAMETERS, header};

ribs_wdk_abi::constants! {
    u32: NdisDeviceStateD0, NdisHardwareStatusReady, NdisInterruptModerationNotSupported,
        NDIS_PACKET_TYPE_DIRECTED, NDIS_PACKET_TYPE_MULTICAST, NDIS_PACKET_TYPE_ALL_MULTICAST,
        NDIS_PACKET_TYPE_BROADCAST, NDIS_PACKET_TYPE_PROMISCUOUS,
        NDIS_LINK_STATE_XMIT_LINK_SPEED_AUTO_NEGOTIATED,
        NDIS_LINK_STATE_RCV_LINK_SPEED_AUTO_NEGOTIATED, NDIS_LINK_STATE_DUPLEX_AUTO_NEGOTIATED;
    i32: NDIS_STATUS_BUFFER_TOO_SHORT, NDIS_STATUS_INVALID_DATA, NDIS_STATUS_INVALID_LENGTH,
        NDIS_STATUS_MULTICAST_FULL;
    pub(crate) i32: NDIS_STATUS_NOT_SUPPORTED;
}

macro_rules! supported {
    ($($oid:ident),+ $(,)?) => {
        ribs_wdk_abi::constants! { u32: $($oid),+; }
        pub(crate) static SUPPORTED: &[u32] = &[$($oid),+];
    };
}

supported! {
    OID_GEN_HARDWARE_STATUS, OID_GEN_TRANSMIT_BUFFER_SPACE, OID_GEN_RECEIVE_BUFFER_SPACE,
    OID_GEN_TRANSMIT_BLOCK_SIZE, OID_GEN_RECEIVE_BLOCK_SIZE, OID_GEN_VENDOR_ID,
    OID_GEN_VENDOR_DESCRIPTION, OID_GEN_CURRENT_PACKET_FILTER, OID_GEN_CURRENT_LOOKAHEAD,
    OID_GEN_MAXIMUM_TOTAL_SIZE, OID_GEN_VENDOR_DRIVER_VERSION, OID_GEN_LINK_PARAMETERS,
    OID_GEN_INTERRUPT_MODERATION, OID_GEN_XMIT_OK, OID_GEN_RCV_OK, OID_GEN_STATISTICS,
    OID_802_3_PERMANENT_ADDRESS, OID_802_3_CURRENT_ADDRESS, OID_802_3_MULTICAST_LIST,
    OID_802_3_MAXIMUM_LIST_SIZE, OID_PNP_SET_POWER, OID_PNP_QUERY_POWER,
}

pub(crate) const AUTO_NEGOTIATED: u32 = NDIS_LINK_STATE_XMIT_LINK_SPEED_AUTO_NEGOTIATED
    | NDIS_LINK_STATE_RCV_LINK_SPEED_AUTO_NEGOTIATED
    | NDIS_LINK_STATE_DUPLEX_AUTO_NEGOTIATED;

const ETHERNET_HEADER: u32 = 14;
/// `OID_GEN_VENDOR_ID` of a vendor that has no IEEE code.
const NO_VENDOR_ID: u32 = 0x00ff_ffff;

bitflags::bitflags! {
    /// The frames that NDIS wants indicated.
    #[derive(Clone, Copy)]
    pub struct PacketFilter: u32 {
        const DIRECTED = NDIS_PACKET_TYPE_DIRECTED;
        const MULTICAST = NDIS_PACKET_TYPE_MULTICAST;
        const ALL_MULTICAST = NDIS_PACKET_TYPE_ALL_MULTICAST;
        const BROADCAST = NDIS_PACKET_TYPE_BROADCAST;
        const PROMISCUOUS = NDIS_PACKET_TYPE_PROMISCUOUS;
    }
}

pub(crate) struct Refusal {
    pub status: i32,
    pub bytes_needed: usize,
}

/// The bytes written or read.
pub(crate) type Outcome = Result<usize, Refusal>;

const fn refuse(status: i32) -> Outcome {
    Err(Refusal { status, bytes_needed: 0 })
}

const NOT_SUPPORTED: Outcome = refuse(NDIS_STATUS_NOT_SUPPORTED);

pub(crate) fn query<M: Miniport>(miniport: &M, oid: u32, buffer: &mut [u8]) -> Outcome {
    let adapter = miniport.description();
    let frame = adapter.mtu + ETHERNET_HEADER;
    match oid {
        OID_GEN_HARDWARE_STATUS => answer(buffer, &NdisHardwareStatusReady),
        OID_GEN_MAXIMUM_TOTAL_SIZE | OID_GEN_TRANSMIT_BLOCK_SIZE | OID_GEN_RECEIVE_BLOCK_SIZE => {
            answer(buffer, &frame)
        }
        OID_GEN_TRANSMIT_BUFFER_SPACE => answer(buffer, &frame.saturating_mul(adapter.send_depth)),
        OID_GEN_RECEIVE_BUFFER_SPACE => {
            answer(buffer, &frame.saturating_mul(adapter.receive_depth))
        }
        OID_GEN_VENDOR_ID => answer(buffer, &NO_VENDOR_ID),
        OID_GEN_VENDOR_DESCRIPTION => answer(buffer, M::NAME.to_bytes_with_nul()),
        OID_GEN_VENDOR_DRIVER_VERSION => {
            answer(buffer, &(u32::from(M::VERSION.0) << 16 | u32::from(M::VERSION.1)))
        }
        OID_GEN_INTERRUPT_MODERATION => {
            let parameters = NDIS_INTERRUPT_MODERATION_PARAMETERS {
                Header: header!(
                    NDIS_OBJECT_TYPE_DEFAULT,
                    NDIS_INTERRUPT_MODERATION_PARAMETERS_REVISION_1,
                    NDIS_SIZEOF_INTERRUPT_MODERATION_PARAMETERS_REVISION_1
                ),
                Flags: 0,
                InterruptModeration: NdisInterruptModerationNotSupported,
            };
            answer(buffer, &parameters)
        }
        OID_GEN_XMIT_OK => counter(buffer, miniport.statistics().sent.frames()),
        OID_GEN_RCV_OK => counter(buffer, miniport.statistics().received.frames()),
        OID_GEN_STATISTICS => answer(buffer, &miniport.statistics().info()),
        OID_802_3_PERMANENT_ADDRESS | OID_802_3_CURRENT_ADDRESS => answer(buffer, &adapter.mac),
        OID_802_3_MAXIMUM_LIST_SIZE => answer(buffer, &(M::MULTICAST_ADDRESSES as u32)),
        OID_PNP_QUERY_POWER => Ok(0),
        _ => NOT_SUPPORTED,
    }
}

pub(crate) fn set<M: Miniport>(
    passive: &Passive,
    miniport: &M,
    oid: u32,
    buffer: &[u8],
) -> Outcome {
    match oid {
        OID_GEN_CURRENT_PACKET_FILTER => {
            let Some(filter) = PacketFilter::from_bits(argument(buffer)?) else {
                return NOT_SUPPORTED;
            };
            miniport.set_packet_filter(filter);
            Ok(size_of::<u32>())
        }
        OID_802_3_MULTICAST_LIST => match buffer.as_chunks::<6>() {
            (_, [_, ..]) => {
                let bytes_needed = buffer.len().next_multiple_of(6);
                Err(Refusal { status: NDIS_STATUS_INVALID_LENGTH, bytes_needed })
            }
            (list, _) if list.len() > M::MULTICAST_ADDRESSES => refuse(NDIS_STATUS_MULTICAST_FULL),
            (list, _) => {
                miniport.set_multicast_list(list);
                Ok(buffer.len())
            }
        },
        // Whole frames are always indicated.
        OID_GEN_CURRENT_LOOKAHEAD => argument::<u32>(buffer).map(|_| size_of::<u32>()),
        OID_PNP_SET_POWER => {
            miniport.set_power(passive, argument::<u32>(buffer)? == NdisDeviceStateD0);
            Ok(size_of::<u32>())
        }
        OID_GEN_LINK_PARAMETERS => {
            let parameters: NDIS_LINK_PARAMETERS = argument(buffer)?;
            if parameters.AutoNegotiationFlags & AUTO_NEGOTIATED == AUTO_NEGOTIATED {
                Ok(size_of_val(&parameters))
            } else {
                refuse(NDIS_STATUS_INVALID_DATA)
            }
        }
        OID_GEN_INTERRUPT_MODERATION => refuse(NDIS_STATUS_INVALID_DATA),
        _ => NOT_SUPPORTED,
    }
}

fn answer<T: IntoBytes + Immutable + ?Sized>(buffer: &mut [u8], value: &T) -> Outcome {
    let size = size_of_val(value);
    match value.write_to_prefix(buffer) {
        Ok(()) => Ok(size),
        Err(_) => Err(Refusal { status: NDIS_STATUS_BUFFER_TOO_SHORT, bytes_needed: size }),
    }
}

/// A 64-bit counter, or its low half for a caller that has room for no more.
fn counter(buffer: &mut [u8], value: u64) -> Outcome {
    answer(buffer, &value).or_else(|short| answer(buffer, &(value as u32)).map_err(|_| short))
}

fn argument<T: FromBytes>(buffer: &[u8]) -> Result<T, Refusal> {
    let short = Refusal { status: NDIS_STATUS_INVALID_LENGTH, bytes_needed: size_of::<T>() };
    T::read_from_prefix(buffer).map(|(value, _)| value).map_err(|_| short)
}
