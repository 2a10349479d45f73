//! NDIS 6.30's types, declared apart from the drivers' bindings so that the two share no mistake.

#![expect(non_camel_case_types, reason = "the headers' spelling")]

use ribs_wdk_abi::{assert_layout, constants};

use crate::abi::{MDL, UNICODE_STRING};

pub type NDIS_HANDLE = usize;
pub type NDIS_STATUS = i32;

constants! {
    pub i32: NDIS_STATUS_SUCCESS, NDIS_STATUS_PENDING, NDIS_STATUS_FAILURE, NDIS_STATUS_RESOURCES;
}

/// Declares structures and asserts every member.
macro_rules! structures {
    ($($name:ident { $($field:ident: $type:ty,)+ })+) => {$(
        #[derive(Clone, Copy, Default)]
        #[repr(C)]
        pub struct $name {
            $(pub $field: $type,)+
        }
        assert_layout!($name { $($field,)+ });
    )+};
}

structures! {
    NDIS_OBJECT_HEADER {
        Type: u8,
        Revision: u8,
        Size: u16,
    }

    NDIS_MINIPORT_DRIVER_CHARACTERISTICS {
        Header: NDIS_OBJECT_HEADER,
        MajorNdisVersion: u8,
        MinorNdisVersion: u8,
        MajorDriverVersion: u8,
        MinorDriverVersion: u8,
        Flags: u32,
        SetOptionsHandler: usize,
        InitializeHandlerEx: usize,
        HaltHandlerEx: usize,
        UnloadHandler: usize,
        PauseHandler: usize,
        RestartHandler: usize,
        OidRequestHandler: usize,
        SendNetBufferListsHandler: usize,
        ReturnNetBufferListsHandler: usize,
        CancelSendHandler: usize,
        CheckForHangHandlerEx: usize,
        ResetHandlerEx: usize,
        DevicePnPEventNotifyHandler: usize,
        ShutdownHandlerEx: usize,
        CancelOidRequestHandler: usize,
        DirectOidRequestHandler: usize,
        CancelDirectOidRequestHandler: usize,
    }

    NDIS_MINIPORT_INIT_PARAMETERS {
        Header: NDIS_OBJECT_HEADER,
        Flags: u32,
        AllocatedResources: usize,
        IMDeviceInstanceContext: usize,
        MiniportAddDeviceContext: usize,
        IfIndex: u32,
        NetLuid: u64,
        DefaultPortAuthStates: *mut NDIS_PORT_AUTHENTICATION_PARAMETERS,
        PciDeviceCustomProperties: usize,
    }

    NDIS_PORT_AUTHENTICATION_PARAMETERS {
        Header: NDIS_OBJECT_HEADER,
        SendControlState: u32,
        RcvControlState: u32,
        SendAuthorizationState: u32,
        RcvAuthorizationState: u32,
    }

    NDIS_MINIPORT_ADAPTER_REGISTRATION_ATTRIBUTES {
        Header: NDIS_OBJECT_HEADER,
        MiniportAdapterContext: NDIS_HANDLE,
        AttributeFlags: u32,
        CheckForHangTimeInSeconds: u32,
        InterfaceType: u32,
    }

    NDIS_MINIPORT_ADAPTER_GENERAL_ATTRIBUTES {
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
        PowerManagementCapabilities: usize,
        MacOptions: u32,
        SupportedPacketFilters: u32,
        MaxMulticastListSize: u32,
        MacAddressLength: u16,
        PermanentMacAddress: [u8; 32],
        CurrentMacAddress: [u8; 32],
        RecvScaleCapabilities: usize,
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
        PowerManagementCapabilitiesEx: *const NDIS_OBJECT_HEADER,
    }

    NDIS_MINIPORT_PAUSE_PARAMETERS {
        Header: NDIS_OBJECT_HEADER,
        Flags: u32,
        PauseReason: u32,
    }

    NDIS_MINIPORT_RESTART_PARAMETERS {
        Header: NDIS_OBJECT_HEADER,
        RestartAttributes: *mut RestartAttributes,
        Flags: u32,
    }

    NDIS_RESTART_GENERAL_ATTRIBUTES {
        Header: NDIS_OBJECT_HEADER,
        MtuSize: u32,
        MaxXmitLinkSpeed: u64,
        MaxRcvLinkSpeed: u64,
        LookaheadSize: u32,
        MacOptions: u32,
        SupportedPacketFilters: u32,
        MaxMulticastListSize: u32,
        RecvScaleCapabilities: usize,
        AccessType: u32,
        Flags: u32,
        ConnectionType: u32,
        SupportedStatistics: u32,
        DataBackFillSize: u32,
        ContextBackFillSize: u32,
        SupportedOidList: *const u32,
        SupportedOidListLength: u32,
        MaxLookaheadSizeAccessed: u32,
    }

    NET_DEVICE_PNP_EVENT {
        Header: NDIS_OBJECT_HEADER,
        PortNumber: u32,
        DevicePnPEvent: u32,
        InformationBuffer: *const u32,
        InformationBufferLength: u32,
        NdisReserved: [u8; 16],
    }

    NDIS_STATUS_INDICATION {
        Header: NDIS_OBJECT_HEADER,
        SourceHandle: NDIS_HANDLE,
        PortNumber: u32,
        StatusCode: NDIS_STATUS,
        Flags: u32,
        DestinationHandle: NDIS_HANDLE,
        RequestId: usize,
        StatusBuffer: usize,
        StatusBufferSize: u32,
        Guid: [u32; 4],
        NdisReserved: [usize; 4],
    }

    NDIS_LINK_STATE {
        Header: NDIS_OBJECT_HEADER,
        MediaConnectState: u32,
        MediaDuplexState: u32,
        XmitLinkSpeed: u64,
        RcvLinkSpeed: u64,
        PauseFunctions: u32,
        AutoNegotiationFlags: u32,
    }

    NDIS_CONFIGURATION_OBJECT {
        Header: NDIS_OBJECT_HEADER,
        NdisHandle: NDIS_HANDLE,
        Flags: u32,
    }

    NET_BUFFER_LIST_POOL_PARAMETERS {
        Header: NDIS_OBJECT_HEADER,
        ProtocolId: u8,
        fAllocateNetBuffer: u8,
        ContextSize: u16,
        PoolTag: u32,
        DataSize: u32,
    }
}

/// An `NDIS_RESTART_ATTRIBUTES` whose data is the general attributes.
#[derive(Clone, Copy, Default)]
#[repr(C, align(16))]
pub struct RestartAttributes {
    pub Next: usize,
    pub Oid: u32,
    pub DataLength: u32,
    pub Data: NDIS_RESTART_GENERAL_ATTRIBUTES,
}
assert_layout!(RestartAttributes as "NDIS_RESTART_ATTRIBUTES" {
    Next, Oid, DataLength, Data.Header.Type as "Data", ..
});

/// With the data of a query or a set, which are laid out alike.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct NDIS_OID_REQUEST {
    pub Header: NDIS_OBJECT_HEADER,
    pub RequestType: u32,
    pub PortNumber: u32,
    pub Timeout: u32,
    pub RequestId: usize,
    pub RequestHandle: NDIS_HANDLE,
    pub Oid: u32,
    pub InformationBuffer: *mut u8,
    pub InformationBufferLength: u32,
    pub BytesDone: u32,
    pub BytesNeeded: u32,
    pub rest: [usize; 22],
}
assert_layout!(NDIS_OID_REQUEST {
    Header,
    RequestType,
    PortNumber,
    Timeout,
    RequestId,
    RequestHandle,
    Oid as "DATA.Oid",
    InformationBuffer as "DATA.QUERY_INFORMATION.InformationBuffer",
    InformationBuffer as "DATA.SET_INFORMATION.InformationBuffer",
    InformationBufferLength as "DATA.QUERY_INFORMATION.InformationBufferLength",
    InformationBufferLength as "DATA.SET_INFORMATION.InformationBufferLength",
    BytesDone as "DATA.QUERY_INFORMATION.BytesWritten",
    BytesDone as "DATA.SET_INFORMATION.BytesRead",
    BytesNeeded as "DATA.QUERY_INFORMATION.BytesNeeded",
    BytesNeeded as "DATA.SET_INFORMATION.BytesNeeded",
});

#[derive(Clone, Copy)]
#[repr(C)]
pub struct NDIS_CONFIGURATION_PARAMETER {
    pub ParameterType: u32,
    pub ParameterData: ParameterData,
}
assert_layout!(NDIS_CONFIGURATION_PARAMETER {
    ParameterType,
    ParameterData.IntegerData,
    ParameterData.StringData
});

#[derive(Clone, Copy)]
#[repr(C)]
pub union ParameterData {
    pub IntegerData: u32,
    pub StringData: UNICODE_STRING,
}

#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C, align(16))]
pub struct NET_BUFFER {
    pub Next: *mut NET_BUFFER,
    pub CurrentMdl: *mut MDL,
    pub CurrentMdlOffset: u32,
    pub padding: u32,
    pub DataLength: u32,
    pub high_length: u32,
    pub MdlChain: *mut MDL,
    pub DataOffset: u32,
    pub checksum_bias: usize,
    pub NdisPoolHandle: NDIS_HANDLE,
    pub reserved: [usize; 8],
    pub MiniportReserved: [usize; 4],
    pub rest: [usize; 2],
}
assert_layout!(NET_BUFFER {
    Next,
    CurrentMdl,
    CurrentMdlOffset,
    DataLength,
    MdlChain,
    DataOffset,
    NdisPoolHandle,
    MiniportReserved
});

#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C, align(16))]
pub struct NET_BUFFER_LIST {
    pub Next: *mut NET_BUFFER_LIST,
    pub FirstNetBuffer: *mut NET_BUFFER,
    pub context_and_parent: [usize; 2],
    pub NdisPoolHandle: NDIS_HANDLE,
    pub reserved: [usize; 7],
    pub MiniportReserved: [usize; 2],
    pub Scratch: usize,
    pub SourceHandle: NDIS_HANDLE,
    pub flags: [u32; 3],
    pub Status: NDIS_STATUS,
    pub NetBufferListInfo: [usize; 24],
}
assert_layout!(NET_BUFFER_LIST {
    Next,
    FirstNetBuffer,
    NdisPoolHandle,
    MiniportReserved,
    Scratch,
    SourceHandle,
    Status,
    NetBufferListInfo
});

/// The `NDIS_OBJECT_HEADER` of a revision: `header!(NDIS_OBJECT_TYPE_…, …_REVISION_n, NDIS_SIZEOF_…)`.
macro_rules! header {
    ($type:ident, $revision:ident, $size:ident) => {
        const {
            $crate::ndis::abi::NDIS_OBJECT_HEADER {
                Type: ribs_wdk_abi::constant(stringify!($type)) as u8,
                Revision: ribs_wdk_abi::constant(stringify!($revision)) as u8,
                Size: ribs_wdk_abi::constant(stringify!($size)) as u16,
            }
        }
    };
}
pub(super) use header;

impl NDIS_OBJECT_HEADER {
    /// Whether the object is of `wanted`'s type, and of at least its revision and size.
    pub fn satisfies(self, wanted: Self) -> bool {
        self.Type == wanted.Type && self.Revision >= wanted.Revision && self.Size >= wanted.Size
    }
}
