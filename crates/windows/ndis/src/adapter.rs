//! What a miniport tells NDIS about one adapter.

#![expect(unsafe_code, reason = "calls into NDIS")]

use core::ptr::null_mut;

use ribs_wdm::{DeviceObject, Dispatch, NtStatus, Passive, Result};

use crate::sys::{self, NDIS_HANDLE, header};
use crate::{Chain, Completed, Miniport, PacketFilter, ReceiveList, oid, statistics};

ribs_wdk_abi::constants! {
    u32: NDIS_DEFAULT_PORT_NUMBER, NDIS_RECEIVE_FLAGS_DISPATCH_LEVEL, NDIS_RECEIVE_FLAGS_RESOURCES,
        NDIS_MINIPORT_ATTRIBUTES_NDIS_WDM, NDIS_MINIPORT_ATTRIBUTES_SURPRISE_REMOVE_OK,
        NDIS_MAC_OPTION_COPY_LOOKAHEAD_DATA, NDIS_MAC_OPTION_TRANSFERS_NOT_PEND,
        NDIS_MAC_OPTION_NO_LOOPBACK, NdisInterfacePNPBus, NdisMedium802_3,
        NdisPhysicalMediumInfiniband, NdisPauseFunctionsUnsupported, MediaConnectStateConnected,
        MediaConnectStateDisconnected, MediaConnectStateUnknown, MediaDuplexStateFull,
        NET_IF_ACCESS_BROADCAST,
        NET_IF_DIRECTION_SENDRECEIVE, NET_IF_CONNECTION_DEDICATED;
    u16: IF_TYPE_ETHERNET_CSMACD;
    u64: NDIS_LINK_SPEED_UNKNOWN;
    i32: NDIS_STATUS_L2_MTU_SIZE_CHANGE, NDIS_STATUS_LINK_STATE;
}

/// An adapter's address and sizes.
#[derive(Clone, Copy)]
pub struct Description {
    pub mac: [u8; 6],
    /// The largest frame, without its Ethernet header.
    pub mtu: u32,
    /// In frames.
    pub send_depth: u32,
    /// In frames.
    pub receive_depth: u32,
}

/// NDIS's handle of an adapter, good until the [`Miniport`] that was given it has been dropped.
///
/// Its calls run protocol drivers, which may call the miniport again: hold no lock.
pub struct Adapter(pub(crate) NDIS_HANDLE);

// SAFETY: NDIS does not serialise an NDIS 6 miniport's calls, and needs no such thing.
unsafe impl Send for Adapter {}
// SAFETY: as for `Send`.
unsafe impl Sync for Adapter {}

impl Adapter {
    /// The bus driver's object for the adapter.
    pub fn pdo(&self, _: &Passive) -> DeviceObject {
        let mut pdo = null_mut();
        // SAFETY: every result is optional, and the PDO outlives the adapter.
        unsafe {
            let none = null_mut();
            sys::NdisMGetDeviceProperty(self.0, &mut pdo, none, none, null_mut(), null_mut());
            DeviceObject::from_raw(pdo)
        }
    }

    /// Reports the link's speed in bits a second, or with `None` that it is down.
    pub fn indicate_link(&self, speed: Option<u64>) {
        let (up, down) = (MediaConnectStateConnected, MediaConnectStateDisconnected);
        self.indicate_link_state(if speed.is_some() { up } else { down }, speed);
    }

    /// As an adapter that wakes nobody has to when it loses power.
    pub fn indicate_unknown_link(&self) {
        self.indicate_link_state(MediaConnectStateUnknown, None);
    }

    fn indicate_link_state(&self, connection: u32, speed: Option<u64>) {
        let state = sys::NDIS_LINK_STATE {
            Header: header!(
                NDIS_OBJECT_TYPE_DEFAULT,
                NDIS_LINK_STATE_REVISION_1,
                NDIS_SIZEOF_LINK_STATE_REVISION_1
            ),
            MediaConnectState: connection,
            MediaDuplexState: MediaDuplexStateFull,
            XmitLinkSpeed: speed.unwrap_or(NDIS_LINK_SPEED_UNKNOWN),
            RcvLinkSpeed: speed.unwrap_or(NDIS_LINK_SPEED_UNKNOWN),
            PauseFunctions: NdisPauseFunctionsUnsupported,
            AutoNegotiationFlags: oid::AUTO_NEGOTIATED,
        };
        self.indicate_status(NDIS_STATUS_LINK_STATE, state);
    }

    /// Reports a new MTU, which the description has to give from now on. NDIS then pauses and
    /// restarts the adapter. This is how NetAdapterCx does it; `ndis.h` has it since NDIS 6.50.
    pub fn indicate_mtu(&self, _: &Passive, mtu: u32) {
        self.indicate_status(NDIS_STATUS_L2_MTU_SIZE_CHANGE, mtu);
    }

    fn indicate_status<T>(&self, code: sys::NDIS_STATUS, mut buffer: T) {
        let mut indication = sys::NDIS_STATUS_INDICATION {
            Header: header!(
                NDIS_OBJECT_TYPE_STATUS_INDICATION,
                NDIS_STATUS_INDICATION_REVISION_1,
                NDIS_SIZEOF_STATUS_INDICATION_REVISION_1
            ),
            SourceHandle: self.0,
            StatusCode: code,
            StatusBuffer: (&raw mut buffer).cast(),
            StatusBufferSize: size_of::<T>() as u32,
            ..Default::default()
        };
        // SAFETY: both structures outlive the call.
        unsafe { sys::NdisMIndicateStatusEx(self.0, &mut indication) };
    }

    /// Hands sends back to their senders.
    #[inline]
    pub fn complete(&self, Completed(sends): Completed) {
        if !sends.is_empty() {
            // SAFETY: the lists were ours, and each has its status.
            unsafe { sys::NdisMSendNetBufferListsComplete(self.0, sends.head(), 0) };
        }
    }

    /// Passes frames up. They come back through [`Miniport::returned`].
    #[inline]
    pub fn indicate(&self, _: &Dispatch, frames: Chain<ReceiveList>) {
        self.indicate_with(&frames, NDIS_RECEIVE_FLAGS_DISPATCH_LEVEL);
    }

    /// Passes frames up for the length of the call, so that protocols copy what they keep.
    pub fn lend(&self, _: &Dispatch, frames: &mut Chain<ReceiveList>) {
        self.indicate_with(
            frames,
            NDIS_RECEIVE_FLAGS_DISPATCH_LEVEL | NDIS_RECEIVE_FLAGS_RESOURCES,
        );
    }

    #[inline]
    fn indicate_with(&self, frames: &Chain<ReceiveList>, flags: u32) {
        if !frames.is_empty() {
            let (port, count) = (NDIS_DEFAULT_PORT_NUMBER, frames.len() as u32);
            // SAFETY: the caller gives the lists up, or lends them and gets the chain back intact.
            unsafe {
                sys::NdisMIndicateReceiveNetBufferLists(self.0, frames.head(), port, count, flags);
            }
        }
    }

    /// Ends a [`Miniport::pause`] that was pending. The adapter may be halted from then on.
    pub fn pause_complete(&self) {
        // SAFETY: the handle is live.
        unsafe { sys::NdisMPauseComplete(self.0) };
    }

    /// Registers `miniport` as the adapter's context, and describes it as disconnected.
    pub(crate) fn set_attributes<M: Miniport>(&self, _: &Passive, miniport: &M) -> Result {
        let mut registration = sys::NDIS_MINIPORT_ADAPTER_REGISTRATION_ATTRIBUTES {
            Header: header!(
                NDIS_OBJECT_TYPE_MINIPORT_ADAPTER_REGISTRATION_ATTRIBUTES,
                NDIS_MINIPORT_ADAPTER_REGISTRATION_ATTRIBUTES_REVISION_2,
                NDIS_SIZEOF_MINIPORT_ADAPTER_REGISTRATION_ATTRIBUTES_REVISION_2
            ),
            MiniportAdapterContext: (&raw const *miniport).cast_mut().cast(),
            AttributeFlags: NDIS_MINIPORT_ATTRIBUTES_NDIS_WDM
                | NDIS_MINIPORT_ATTRIBUTES_SURPRISE_REMOVE_OK,
            CheckForHangTimeInSeconds: 0,
            InterfaceType: NdisInterfacePNPBus,
        };
        // Nothing wakes the machine: each minimum power state is left as unspecified, which is zero.
        let power = sys::NDIS_PM_CAPABILITIES {
            Header: sys::header!(
                NDIS_OBJECT_TYPE_DEFAULT,
                NDIS_PM_CAPABILITIES_REVISION_2,
                NDIS_SIZEOF_NDIS_PM_CAPABILITIES_REVISION_2
            ),
            ..Default::default()
        };
        let Description { mac, mtu, .. } = miniport.description();
        let address = core::array::from_fn(|i| mac.get(i).copied().unwrap_or(0));
        let mut general = sys::NDIS_MINIPORT_ADAPTER_GENERAL_ATTRIBUTES {
            Header: header!(
                NDIS_OBJECT_TYPE_MINIPORT_ADAPTER_GENERAL_ATTRIBUTES,
                NDIS_MINIPORT_ADAPTER_GENERAL_ATTRIBUTES_REVISION_2,
                NDIS_SIZEOF_MINIPORT_ADAPTER_GENERAL_ATTRIBUTES_REVISION_2
            ),
            MediaType: NdisMedium802_3,
            PhysicalMediumType: NdisPhysicalMediumInfiniband,
            MtuSize: mtu,
            MaxXmitLinkSpeed: NDIS_LINK_SPEED_UNKNOWN,
            XmitLinkSpeed: NDIS_LINK_SPEED_UNKNOWN,
            MaxRcvLinkSpeed: NDIS_LINK_SPEED_UNKNOWN,
            RcvLinkSpeed: NDIS_LINK_SPEED_UNKNOWN,
            MediaConnectState: MediaConnectStateDisconnected,
            MediaDuplexState: MediaDuplexStateFull,
            LookaheadSize: mtu,
            MacOptions: NDIS_MAC_OPTION_COPY_LOOKAHEAD_DATA
                | NDIS_MAC_OPTION_TRANSFERS_NOT_PEND
                | NDIS_MAC_OPTION_NO_LOOPBACK,
            SupportedPacketFilters: PacketFilter::all().bits(),
            MaxMulticastListSize: M::MULTICAST_ADDRESSES as u32,
            MacAddressLength: mac.len() as u16,
            PermanentMacAddress: address,
            CurrentMacAddress: address,
            AccessType: NET_IF_ACCESS_BROADCAST,
            DirectionType: NET_IF_DIRECTION_SENDRECEIVE,
            ConnectionType: NET_IF_CONNECTION_DEDICATED,
            IfType: IF_TYPE_ETHERNET_CSMACD,
            IfConnectorPresent: 1,
            SupportedStatistics: statistics::SUPPORTED,
            SupportedPauseFunctions: NdisPauseFunctionsUnsupported,
            SupportedOidList: oid::SUPPORTED.as_ptr(),
            SupportedOidListLength: size_of_val(oid::SUPPORTED) as u32,
            AutoNegotiationFlags: oid::AUTO_NEGOTIATED,
            PowerManagementCapabilitiesEx: &power,
            ..Default::default()
        };
        // SAFETY: NDIS copies the attributes, and takes the registration first.
        unsafe {
            NtStatus(sys::NdisMSetMiniportAttributes(self.0, (&raw mut registration).cast()))
                .ok()?;
            NtStatus(sys::NdisMSetMiniportAttributes(self.0, (&raw mut general).cast())).ok()
        }
    }
}
