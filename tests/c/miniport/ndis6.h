/* As much of NDIS 6.30 as the miniport uses, since mingw-w64's ndis.h stops short of it. Members that
   it leaves alone are padding. */
#pragma once
#include <ddk/wdm.h>

typedef void *NDIS_HANDLE;
typedef LONG NDIS_STATUS;

#define NDIS_STATUS_PAUSED ((NDIS_STATUS)0xC023002A)
#define NDIS_STATUS_SEND_ABORTED ((NDIS_STATUS)0xC023000C)
#define NDIS_STATUS_BUFFER_TOO_SHORT ((NDIS_STATUS)0xC0010016)
#define NDIS_STATUS_LINK_STATE 0x40010017
#define NDIS_STATUS_L2_MTU_SIZE_CHANGE 0x400200B1
#define OID_GEN_CURRENT_PACKET_FILTER 0x0001010E
#define OID_PNP_SET_POWER 0xFD010101
#define OID_PNP_QUERY_POWER 0xFD010102
#define NDIS_RECEIVE_FLAGS_DISPATCH_LEVEL 1
#define NDIS_MINIPORT_ATTRIBUTES_NDIS_WDM 2
#define NdisDeviceStateD3 4
#define NdisParameterString 2

enum {
    TYPE_DEFAULT = 0x80,
    TYPE_DRIVER_CHARACTERISTICS = 0x8A,
    TYPE_STATUS_INDICATION = 0x98,
    TYPE_REGISTRATION_ATTRIBUTES = 0x9E,
    TYPE_GENERAL_ATTRIBUTES = 0x9F,
    TYPE_CONFIGURATION_OBJECT = 0xA9,
};

typedef struct { UCHAR Type, Revision; USHORT Size; } HEADER;
#define HEADER_OF(Object, Type, Revision) .Header = {Type, Revision, sizeof Object}

typedef struct {
    HEADER Header;
    UCHAR MajorNdisVersion, MinorNdisVersion;
    ULONG Flags;
    void *SetOptions, *Initialize, *Halt, *Unload, *Pause, *Restart, *OidRequest, *Send, *Return,
        *CancelSend, *CheckForHang, *Reset, *PnPEvent, *Shutdown, *CancelOidRequest, *Direct[2];
} DRIVER_CHARACTERISTICS;

typedef struct { HEADER Header; NDIS_HANDLE Context; ULONG AttributeFlags, Unused[2]; } REGISTRATION_ATTRIBUTES;

typedef struct {
    HEADER Header;
    ULONG Unused1[3], MtuSize, Unused2[18];
    USHORT MacAddressLength;
    UCHAR PermanentMacAddress[32], CurrentMacAddress[32], Unused3[42];
    const ULONG *SupportedOidList;
    ULONG SupportedOidListLength;
    const HEADER *PowerManagementCapabilitiesEx;
} GENERAL_ATTRIBUTES;

typedef struct { HEADER Header; ULONG Unused[14]; } PM_CAPABILITIES;
typedef struct { HEADER Header; ULONG MediaConnectState, Unused[8]; } LINK_STATE;
typedef struct { HEADER Header; NDIS_HANDLE NdisHandle; ULONG Flags; } CONFIGURATION_OBJECT;
typedef struct { ULONG Type; UNICODE_STRING StringData; } CONFIGURATION_PARAMETER;
typedef struct { HEADER Header; UCHAR ProtocolId, AllocateNetBuffer; ULONG Unused[2]; } POOL_PARAMETERS;

typedef struct {
    HEADER Header;
    NDIS_HANDLE SourceHandle;
    ULONG PortNumber;
    NDIS_STATUS StatusCode;
    void *Unused1[3], *StatusBuffer;
    ULONG StatusBufferSize, Unused2[13];
} STATUS_INDICATION;

typedef struct {
    ULONG Unused[8], Oid;
    void *InformationBuffer;
    ULONG InformationBufferLength, BytesDone, BytesNeeded;
} OID_REQUEST;

typedef struct NET_BUFFER {
    struct NET_BUFFER *Next;
    PMDL CurrentMdl;
    ULONG CurrentMdlOffset, Unused, DataLength;
} NET_BUFFER;

typedef struct NET_BUFFER_LIST {
    struct NET_BUFFER_LIST *Next;
    NET_BUFFER *FirstNetBuffer;
    void *Unused1[13];
    NDIS_HANDLE SourceHandle;
    ULONG Unused2[3];
    NDIS_STATUS Status;
} NET_BUFFER_LIST;

#define NDIS __declspec(dllimport)
NDIS NDIS_STATUS NdisMRegisterMiniportDriver(PDRIVER_OBJECT, PUNICODE_STRING, NDIS_HANDLE, DRIVER_CHARACTERISTICS *, NDIS_HANDLE *);
NDIS void NdisMDeregisterMiniportDriver(NDIS_HANDLE);
NDIS NDIS_STATUS NdisMSetMiniportAttributes(NDIS_HANDLE, void *);
NDIS NDIS_STATUS NdisOpenConfigurationEx(CONFIGURATION_OBJECT *, NDIS_HANDLE *);
NDIS void NdisReadConfiguration(NDIS_STATUS *, CONFIGURATION_PARAMETER **, NDIS_HANDLE, PUNICODE_STRING, ULONG);
NDIS void NdisCloseConfiguration(NDIS_HANDLE);
NDIS void NdisMIndicateStatusEx(NDIS_HANDLE, STATUS_INDICATION *);
NDIS void NdisMPauseComplete(NDIS_HANDLE);
NDIS void NdisMRestartComplete(NDIS_HANDLE, NDIS_STATUS);
NDIS void NdisMOidRequestComplete(NDIS_HANDLE, OID_REQUEST *, NDIS_STATUS);
NDIS void NdisMSendNetBufferListsComplete(NDIS_HANDLE, NET_BUFFER_LIST *, ULONG);
NDIS void NdisMIndicateReceiveNetBufferLists(NDIS_HANDLE, NET_BUFFER_LIST *, ULONG, ULONG, ULONG);
NDIS NDIS_HANDLE NdisAllocateNetBufferListPool(NDIS_HANDLE, POOL_PARAMETERS *);
NDIS void NdisFreeNetBufferListPool(NDIS_HANDLE);
NDIS NET_BUFFER_LIST *NdisAllocateNetBufferAndNetBufferList(NDIS_HANDLE, USHORT, USHORT, PMDL, ULONG, SIZE_T);
NDIS void NdisFreeNetBufferList(NET_BUFFER_LIST *);
NDIS PMDL NdisAllocateMdl(NDIS_HANDLE, void *, ULONG);
NDIS void NdisFreeMdl(PMDL);
