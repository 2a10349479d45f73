//! The part of `ndis.h` that our miniports use, as NDIS 6.30 declares it. Later versions
//! only append to the structures that NDIS allocates.
//!
//! A structure that only NDIS allocates is declared as far as its last member in use.

#![expect(non_camel_case_types, non_snake_case, reason = "the headers' spelling")]
#![expect(unsafe_code, reason = "declares the imports from ndis.sys")]

use core::ffi::c_void;

use ribs_wdk_abi::assert_layout;
use wdk_sys::{DEVICE_OBJECT, DRIVER_OBJECT, GUID, MDL, UNICODE_STRING};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub type NDIS_HANDLE = *mut c_void;
pub type NDIS_STATUS = i32;

#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
pub struct NDIS_OBJECT_HEADER {
    pub Type: u8,
    pub Revision: u8,
    pub Size: u16,
}
assert_layout!(NDIS_OBJECT_HEADER { Type, Revision, Size });

/// An `NDIS_OBJECT_HEADER`, from the names of its type, revision and size.
macro_rules! header {
    ($kind:ident, $revision:ident, $size:ident) => {
        const {
            $crate::sys::NDIS_OBJECT_HEADER {
                Type: ribs_wdk_abi::constant(stringify!($kind)) as u8,
                Revision: ribs_wdk_abi::constant(stringify!($revision)) as u8,
                Size: ribs_wdk_abi::constant(stringify!($size)) as u16,
            }
        }
    };
}
pub(crate) use header;

/// Declares C structures and asserts every member. Attributes before `struct` carry over, and a
/// trailing `..` marks a prefix.
macro_rules! structures {
    ($(
        $(#[$attribute:meta])*
        struct $name:ident { $($member:ident $(as $path:literal)?: $ty:ty,)* } $([$prefix:tt])?
    )*) => {$(
        #[repr(C)]
        $(#[$attribute])*
        pub struct $name { $(pub $member: $ty,)* }
        assert_layout!($name { $($member $(as $path)?,)* $($prefix)? });
    )*};
}

type Unused = Option<unsafe extern "system" fn()>;

structures! {
    struct NDIS_MINIPORT_DRIVER_CHARACTERISTICS {
        Header: NDIS_OBJECT_HEADER,
        MajorNdisVersion: u8,
        MinorNdisVersion: u8,
        MajorDriverVersion: u8,
        MinorDriverVersion: u8,
        Flags: u32,
        SetOptionsHandler: Unused,
        InitializeHandlerEx:
            unsafe extern "system" fn(NDIS_HANDLE, NDIS_HANDLE, *mut c_void) -> NDIS_STATUS,
        HaltHandlerEx: unsafe extern "system" fn(NDIS_HANDLE, u32),
        UnloadHandler: unsafe extern "system" fn(*mut DRIVER_OBJECT),
        PauseHandler: unsafe extern "system" fn(NDIS_HANDLE, *mut c_void) -> NDIS_STATUS,
        RestartHandler: unsafe extern "system" fn(
            NDIS_HANDLE,
            *mut NDIS_MINIPORT_RESTART_PARAMETERS,
        ) -> NDIS_STATUS,
        OidRequestHandler:
            unsafe extern "system" fn(NDIS_HANDLE, *mut NDIS_OID_REQUEST) -> NDIS_STATUS,
        SendNetBufferListsHandler:
            unsafe extern "system" fn(NDIS_HANDLE, *mut NET_BUFFER_LIST, u32, u32),
        ReturnNetBufferListsHandler:
            unsafe extern "system" fn(NDIS_HANDLE, *mut NET_BUFFER_LIST, u32),
        CancelSendHandler: unsafe extern "system" fn(NDIS_HANDLE, *mut c_void),
        CheckForHangHandlerEx: Unused,
        ResetHandlerEx: Unused,
        DevicePnPEventNotifyHandler:
            unsafe extern "system" fn(NDIS_HANDLE, *mut NET_DEVICE_PNP_EVENT),
        ShutdownHandlerEx: unsafe extern "system" fn(NDIS_HANDLE, u32),
        CancelOidRequestHandler: unsafe extern "system" fn(NDIS_HANDLE, *mut c_void),
        DirectOidRequestHandler: Unused,
        CancelDirectOidRequestHandler: Unused,
    }

    struct NDIS_MINIPORT_ADAPTER_REGISTRATION_ATTRIBUTES {
        Header: NDIS_OBJECT_HEADER,
        MiniportAdapterContext: NDIS_HANDLE,
        AttributeFlags: u32,
        CheckForHangTimeInSeconds: u32,
        InterfaceType: u32,
    }

    #[derive(Default)]
    struct NDIS_MINIPORT_ADAPTER_GENERAL_ATTRIBUTES {
        Header: NDIS_OBJECT_HEADER,
        Flags: u32,
        MediaType: u32,
        PhysicalMediumType: u32,
        MtuSize: u32,
        MaxXmitLinkSpeed: u64,
        XmitLinkSpeed: u64,
        MaxRcvLinkSpeed: u64,
        RcvLinkSpeed: u64,
        MediaConnectState: u32,
        MediaDuplexState: u32,
        LookaheadSize: u32,
        PowerManagementCapabilities: *const c_void,
        MacOptions: u32,
        SupportedPacketFilters: u32,
        MaxMulticastListSize: u32,
        MacAddressLength: u16,
        PermanentMacAddress: [u8; 32],
        CurrentMacAddress: [u8; 32],
        RecvScaleCapabilities: *const c_void,
        AccessType: u32,
        DirectionType: u32,
        ConnectionType: u32,
        IfType: u16,
        IfConnectorPresent: u8,
        SupportedStatistics: u32,
        SupportedPauseFunctions: u32,
        DataBackFillSize: u32,
        ContextBackFillSize: u32,
        SupportedOidList: *const u32,
        SupportedOidListLength: u32,
        AutoNegotiationFlags: u32,
        PowerManagementCapabilitiesEx: *const NDIS_PM_CAPABILITIES,
    }

    #[derive(Default)]
    struct NDIS_PM_CAPABILITIES {
        Header: NDIS_OBJECT_HEADER,
        Flags: u32,
        SupportedWoLPacketPatterns: u32,
        NumTotalWoLPatterns: u32,
        MaxWoLPatternSize: u32,
        MaxWoLPatternOffset: u32,
        MaxWoLPacketSaveBuffer: u32,
        SupportedProtocolOffloads: u32,
        NumArpOffloadIPv4Addresses: u32,
        NumNSOffloadIPv6Addresses: u32,
        MinMagicPacketWakeUp: u32,
        MinPatternWakeUp: u32,
        MinLinkChangeWakeUp: u32,
        SupportedWakeUpEvents: u32,
        MediaSpecificWakeUpEvents: u32,
    }

    struct NDIS_MINIPORT_RESTART_PARAMETERS {
        Header: NDIS_OBJECT_HEADER,
        RestartAttributes: *mut NDIS_RESTART_ATTRIBUTES,
    } [..]

    struct NDIS_RESTART_ATTRIBUTES {
        Next: *mut NDIS_RESTART_ATTRIBUTES,
        Oid: u32,
        DataLength: u32,
        Data: [u8; 1],
    } [..]

    struct NDIS_RESTART_GENERAL_ATTRIBUTES {
        Header: NDIS_OBJECT_HEADER,
        MtuSize: u32,
        MaxXmitLinkSpeed: u64,
        MaxRcvLinkSpeed: u64,
        LookaheadSize: u32,
    } [..]

    struct NET_DEVICE_PNP_EVENT {
        Header: NDIS_OBJECT_HEADER,
        PortNumber: u32,
        DevicePnPEvent: u32,
    } [..]

    #[derive(Default)]
    struct NDIS_STATUS_INDICATION {
        Header: NDIS_OBJECT_HEADER,
        SourceHandle: NDIS_HANDLE,
        PortNumber: u32,
        StatusCode: NDIS_STATUS,
        Flags: u32,
        DestinationHandle: NDIS_HANDLE,
        RequestId: *mut c_void,
        StatusBuffer: *mut c_void,
        StatusBufferSize: u32,
        Guid: GUID,
        NdisReserved: [usize; 4],
    }

    struct NDIS_LINK_STATE {
        Header: NDIS_OBJECT_HEADER,
        MediaConnectState: u32,
        MediaDuplexState: u32,
        XmitLinkSpeed: u64,
        RcvLinkSpeed: u64,
        PauseFunctions: u32,
        AutoNegotiationFlags: u32,
    }

    #[derive(FromBytes)]
    struct NDIS_LINK_PARAMETERS {
        Header: NDIS_OBJECT_HEADER,
        MediaDuplexState: u32,
        XmitLinkSpeed: u64,
        RcvLinkSpeed: u64,
        PauseFunctions: u32,
        AutoNegotiationFlags: u32,
    }

    #[derive(Immutable, IntoBytes)]
    struct NDIS_INTERRUPT_MODERATION_PARAMETERS {
        Header: NDIS_OBJECT_HEADER,
        Flags: u32,
        InterruptModeration: u32,
    }

    #[derive(Immutable, IntoBytes)]
    struct NDIS_STATISTICS_INFO {
        Header: NDIS_OBJECT_HEADER,
        SupportedStatistics: u32,
        ifInDiscards: u64,
        ifInErrors: u64,
        ifHCInOctets: u64,
        ifHCInUcastPkts: u64,
        ifHCInMulticastPkts: u64,
        ifHCInBroadcastPkts: u64,
        ifHCOutOctets: u64,
        ifHCOutUcastPkts: u64,
        ifHCOutMulticastPkts: u64,
        ifHCOutBroadcastPkts: u64,
        ifOutErrors: u64,
        ifOutDiscards: u64,
        ifHCInUcastOctets: u64,
        ifHCInMulticastOctets: u64,
        ifHCInBroadcastOctets: u64,
        ifHCOutUcastOctets: u64,
        ifHCOutMulticastOctets: u64,
        ifHCOutBroadcastOctets: u64,
    }

    /// `DATA` as its query and set arms, which have one layout.
    struct NDIS_OID_REQUEST {
        Header: NDIS_OBJECT_HEADER,
        RequestType: u32,
        PortNumber: u32,
        Timeout: u32,
        RequestId: *mut c_void,
        RequestHandle: NDIS_HANDLE,
        Oid as "DATA.Oid": u32,
        InformationBuffer as "DATA.QUERY_INFORMATION.InformationBuffer": *mut u8,
        InformationBufferLength as "DATA.QUERY_INFORMATION.InformationBufferLength": u32,
        BytesUsed as "DATA.QUERY_INFORMATION.BytesWritten": u32,
        BytesNeeded as "DATA.QUERY_INFORMATION.BytesNeeded": u32,
    } [..]

    struct NDIS_CONFIGURATION_OBJECT {
        Header: NDIS_OBJECT_HEADER,
        NdisHandle: NDIS_HANDLE,
        Flags: u32,
    }

    struct NDIS_CONFIGURATION_PARAMETER {
        ParameterType: u32,
        ParameterData: PARAMETER_DATA,
    }

    struct NET_BUFFER_LIST_POOL_PARAMETERS {
        Header: NDIS_OBJECT_HEADER,
        ProtocolId: u8,
        fAllocateNetBuffer: u8,
        ContextSize: u16,
        PoolTag: u32,
        DataSize: u32,
    }

    struct NET_BUFFER {
        Next: *mut NET_BUFFER,
        CurrentMdl: *mut MDL,
        CurrentMdlOffset: u32,
        // The member is a union, aligned for a `SIZE_T`; the low half is `DataLength`.
        stDataLength: usize,
    } [..]

    struct NET_BUFFER_LIST {
        Next: *mut NET_BUFFER_LIST,
        FirstNetBuffer: *mut NET_BUFFER,
        Context: *mut c_void,
        ParentNetBufferList: *mut NET_BUFFER_LIST,
        NdisPoolHandle: NDIS_HANDLE,
        NdisReserved: Aligned16,
        ProtocolReserved: [usize; 4],
        MiniportReserved: [usize; 2],
        Scratch: *mut c_void,
        SourceHandle: NDIS_HANDLE,
        NblFlags: u32,
        ChildRefCount: i32,
        Flags: u32,
        Status: NDIS_STATUS,
        NetBufferListInfo: [usize; 24],
    }
}

assert_layout!(NDIS_OID_REQUEST {
    InformationBuffer as "DATA.SET_INFORMATION.InformationBuffer",
    InformationBufferLength as "DATA.SET_INFORMATION.InformationBufferLength",
    BytesUsed as "DATA.SET_INFORMATION.BytesRead",
    BytesNeeded as "DATA.SET_INFORMATION.BytesNeeded",
    ..
});
assert_layout!(NDIS_CONFIGURATION_PARAMETER {
    ParameterData.IntegerData,
    ParameterData.StringData,
});

#[repr(C)]
pub union PARAMETER_DATA {
    pub IntegerData: u32,
    pub StringData: UNICODE_STRING,
}

#[repr(C, align(16))]
pub struct Aligned16([usize; 2]);

#[link(name = "ndis")]
unsafe extern "system" {
    pub fn NdisMRegisterMiniportDriver(
        DriverObject: *mut DRIVER_OBJECT,
        RegistryPath: *const UNICODE_STRING,
        MiniportDriverContext: NDIS_HANDLE,
        MiniportDriverCharacteristics: *mut NDIS_MINIPORT_DRIVER_CHARACTERISTICS,
        NdisMiniportDriverHandle: *mut NDIS_HANDLE,
    ) -> NDIS_STATUS;
    pub fn NdisMDeregisterMiniportDriver(NdisMiniportDriverHandle: NDIS_HANDLE);
    pub fn NdisMSetMiniportAttributes(
        NdisMiniportHandle: NDIS_HANDLE,
        MiniportAttributes: *mut c_void,
    ) -> NDIS_STATUS;
    pub fn NdisMGetDeviceProperty(
        MiniportAdapterHandle: NDIS_HANDLE,
        PhysicalDeviceObject: *mut *mut DEVICE_OBJECT,
        FunctionalDeviceObject: *mut *mut DEVICE_OBJECT,
        NextDeviceObject: *mut *mut DEVICE_OBJECT,
        AllocatedResources: *mut *mut c_void,
        AllocatedResourcesTranslated: *mut *mut c_void,
    );
    pub fn NdisMIndicateStatusEx(
        MiniportAdapterHandle: NDIS_HANDLE,
        StatusIndication: *mut NDIS_STATUS_INDICATION,
    );
    pub fn NdisMPauseComplete(MiniportAdapterHandle: NDIS_HANDLE);

    pub fn NdisOpenConfigurationEx(
        ConfigObject: *mut NDIS_CONFIGURATION_OBJECT,
        ConfigurationHandle: *mut NDIS_HANDLE,
    ) -> NDIS_STATUS;
    pub fn NdisReadConfiguration(
        Status: *mut NDIS_STATUS,
        ParameterValue: *mut *mut NDIS_CONFIGURATION_PARAMETER,
        ConfigurationHandle: NDIS_HANDLE,
        Keyword: *mut UNICODE_STRING,
        ParameterType: u32,
    );
    pub fn NdisCloseConfiguration(ConfigurationHandle: NDIS_HANDLE);

    pub fn NdisAllocateNetBufferListPool(
        NdisHandle: NDIS_HANDLE,
        Parameters: *const NET_BUFFER_LIST_POOL_PARAMETERS,
    ) -> NDIS_HANDLE;
    pub fn NdisFreeNetBufferListPool(PoolHandle: NDIS_HANDLE);
    pub fn NdisAllocateNetBufferAndNetBufferList(
        PoolHandle: NDIS_HANDLE,
        ContextSize: u16,
        ContextBackFill: u16,
        MdlChain: *mut MDL,
        DataOffset: u32,
        DataLength: usize,
    ) -> *mut NET_BUFFER_LIST;
    pub fn NdisFreeNetBufferList(NetBufferList: *mut NET_BUFFER_LIST);
    pub fn NdisAllocateMdl(
        NdisHandle: NDIS_HANDLE,
        VirtualAddress: *mut c_void,
        Length: u32,
    ) -> *mut MDL;
    pub fn NdisFreeMdl(Mdl: *mut MDL);

    pub fn NdisMIndicateReceiveNetBufferLists(
        MiniportAdapterHandle: NDIS_HANDLE,
        NetBufferList: *mut NET_BUFFER_LIST,
        PortNumber: u32,
        NumberOfNetBufferLists: u32,
        ReceiveFlags: u32,
    );
    pub fn NdisMSendNetBufferListsComplete(
        MiniportAdapterHandle: NDIS_HANDLE,
        NetBufferList: *mut NET_BUFFER_LIST,
        SendCompleteFlags: u32,
    );
}
