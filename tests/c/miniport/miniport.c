/* A miniport for one adapter that loops frames back, and commits the fault that its Fault setting
   names. */
#include "ndis6.h"

#define TAG 'niMF'
#define FAULT(Name) Is(L"" #Name)

static const ULONG Oids[] = {
    0x01010103, 0x00010108, 0x00010109, 0x0001010A, 0x0001010B, 0x0001010C, 0x0001010D, 0x0001010E,
    0x0001010F, 0x00010111, 0x00010116, 0x00010208, 0x00010209, 0x00020106, 0x00020102, 0x00020101,
};

static WCHAR Fault[32];
static NDIS_HANDLE Driver, Adapter, Pool;
static KSPIN_LOCK Lock;
static KTIMER Timer;
static KDPC Dpc;
static BOOLEAN Running;
/* One while the adapter runs, and one for each send and receive that a pause has to wait for. */
static volatile LONG Busy;
static ULONG Sends;

static BOOLEAN Is(const WCHAR *Name) {
    const WCHAR *fault = Fault;
    while (*Name && *Name == *fault)
        Name++, fault++;
    return *Name == *fault;
}

static BOOLEAN Enter(void) {
    KIRQL irql;
    KeAcquireSpinLock(&Lock, &irql);
    BOOLEAN running = Running;
    if (running)
        InterlockedIncrement(&Busy);
    KeReleaseSpinLock(&Lock, irql);
    return running;
}

static void Leave(void) {
    if (InterlockedDecrement(&Busy) == 0)
        NdisMPauseComplete(Adapter);
}

static void LockIf(BOOLEAN Wanted) {
    KIRQL irql;
    if (Wanted)
        KeAcquireSpinLock(&Lock, &irql);
}

static void IndicateStatus(NDIS_STATUS Code, void *Buffer, ULONG Size) {
    STATUS_INDICATION indication = {
        HEADER_OF(indication, FAULT(WrongHeader) ? TYPE_DEFAULT : TYPE_STATUS_INDICATION, 1),
        .SourceHandle = FAULT(WrongStatusSource) ? NULL : Adapter,
        .StatusCode = Code, .StatusBuffer = Buffer, .StatusBufferSize = Size,
    };
    NdisMIndicateStatusEx(Adapter, &indication);
}

static void IndicateLink(void) {
    LINK_STATE state = {HEADER_OF(state, TYPE_DEFAULT, 1), .MediaConnectState = 1};
    IndicateStatus(NDIS_STATUS_LINK_STATE, &state, FAULT(ShortLinkState) ? 8 : sizeof state);
}

static void OnTimer(PKDPC Self, PVOID Context, PVOID First, PVOID Second) { IndicateLink(); }

static NDIS_STATUS ReadFault(void) {
    CONFIGURATION_OBJECT object = {HEADER_OF(object, TYPE_CONFIGURATION_OBJECT, 1), Adapter};
    UNICODE_STRING name = RTL_CONSTANT_STRING(L"Fault");
    CONFIGURATION_PARAMETER *value;
    NDIS_HANDLE key;
    NDIS_STATUS status = NdisOpenConfigurationEx(&object, &key);
    if (status != STATUS_SUCCESS)
        return status;
    NdisReadConfiguration(&status, &value, key, &name, NdisParameterString);
    if (status == STATUS_SUCCESS)
        memcpy(Fault, value->StringData.Buffer, min(value->StringData.Length, sizeof Fault - 2));
    if (FAULT(FailWithOpenKey))
        return STATUS_UNSUCCESSFUL;
    NdisCloseConfiguration(key);
    if (FAULT(ReadClosedKey))
        NdisReadConfiguration(&status, &value, key, &name, NdisParameterString);
    return status;
}

static void Register(void) {
    REGISTRATION_ATTRIBUTES attributes = {HEADER_OF(attributes, TYPE_REGISTRATION_ATTRIBUTES, 2), &Adapter};
    if (FAULT(WdmAdapterAlone))
        attributes.AttributeFlags = NDIS_MINIPORT_ATTRIBUTES_NDIS_WDM;
    NdisMSetMiniportAttributes(Adapter, &attributes);
}

static NDIS_STATUS Describe(void) {
    PM_CAPABILITIES power = {HEADER_OF(power, TYPE_DEFAULT, FAULT(OldPowerCapabilities) ? 1 : 2)};
    GENERAL_ATTRIBUTES attributes = {
        HEADER_OF(attributes, TYPE_GENERAL_ATTRIBUTES, 2),
        .MtuSize = 1500,
        .MacAddressLength = 6,
        .CurrentMacAddress = {FAULT(MulticastMac) ? 3 : 2},
        .SupportedOidList = Oids,
        .SupportedOidListLength = sizeof Oids - (FAULT(UnlistedOid) ? 4 : 0),
        .PowerManagementCapabilitiesEx = &power.Header,
    };
    return FAULT(NoAttributes) ? STATUS_SUCCESS : NdisMSetMiniportAttributes(Adapter, &attributes);
}

static NDIS_STATUS Initialize(NDIS_HANDLE Handle, NDIS_HANDLE Context, void *Parameters) {
    POOL_PARAMETERS pool = {HEADER_OF(pool, TYPE_DEFAULT, 1), .AllocateNetBuffer = TRUE};
    Adapter = Handle;
    NDIS_STATUS status = ReadFault();
    if (status != STATUS_SUCCESS)
        return status;
    if (FAULT(PendInitialize))
        return STATUS_PENDING;
    if (FAULT(EarlyStatus))
        IndicateLink();
    if (!FAULT(NoRegistration)) {
        Register();
        IndicateLink();
    }
    status = Describe();
    if (status != STATUS_SUCCESS)
        return status;
    if (FAULT(ForgetMdl))
        NdisAllocateMdl(Adapter, Fault, sizeof Fault);
    Pool = NdisAllocateNetBufferListPool(Adapter, &pool);
    return Pool ? STATUS_SUCCESS : STATUS_INSUFFICIENT_RESOURCES;
}

static void Halt(NDIS_HANDLE Context, ULONG Action) {
    DbgPrint("halt %d\n", Action);
    if (!FAULT(ForgetPool))
        NdisFreeNetBufferListPool(Pool);
    if (FAULT(UseFreedPool))
        NdisAllocateNetBufferAndNetBufferList(Pool, 0, 0, NULL, 0, 0);
    if (FAULT(DeregisterEarly))
        NdisMDeregisterMiniportDriver(Driver);
}

static NDIS_STATUS Restart(NDIS_HANDLE Context, void *Parameters) {
    ULONG mtu = 1400;
    if (FAULT(LateAttributes))
        Register();
    if (FAULT(MtuOfNewerNdis))
        IndicateStatus(NDIS_STATUS_L2_MTU_SIZE_CHANGE, &mtu, sizeof mtu);
    if (FAULT(FalseDispatchFlag))
        NdisMIndicateReceiveNetBufferLists(Adapter, NULL, 0, 0, NDIS_RECEIVE_FLAGS_DISPATCH_LEVEL);
    LockIf(FAULT(StatusUnderLock));
    IndicateLink();
    Busy = 1;
    Running = TRUE;
    if (!FAULT(EndlessRestart))
        NdisMRestartComplete(Adapter, STATUS_SUCCESS);
    if (FAULT(RestartTwice))
        NdisMRestartComplete(Adapter, STATUS_SUCCESS);
    return STATUS_PENDING;
}

static NDIS_STATUS Pause(NDIS_HANDLE Context, void *Parameters) {
    KIRQL irql;
    KeAcquireSpinLock(&Lock, &irql);
    Running = FALSE;
    KeReleaseSpinLock(&Lock, irql);
    if (FAULT(FailPause))
        return STATUS_UNSUCCESSFUL;
    if (FAULT(EarlyPause))
        NdisMPauseComplete(Adapter);
    if (!FAULT(EndlessPause))
        Leave();
    if (FAULT(PauseTwice) && Busy == 0)
        NdisMPauseComplete(Adapter);
    return FAULT(PauseUnpended) && Busy == 0 ? STATUS_SUCCESS : STATUS_PENDING;
}

static void Gather(const NET_BUFFER *Buffer, UCHAR *To) {
    ULONG offset = Buffer->CurrentMdlOffset, left = Buffer->DataLength;
    for (PMDL mdl = Buffer->CurrentMdl; left > 0; mdl = mdl->Next, offset = 0) {
        ULONG size = min(left, mdl->ByteCount - offset);
        memcpy(To, (UCHAR *)MmGetMdlVirtualAddress(mdl) + offset, size);
        To += size, left -= size;
    }
}

/* Indicates a copy of a frame. The tests fail no allocation here. */
static void LoopBack(const NET_BUFFER *Buffer) {
    UCHAR *frame = ExAllocatePoolWithTag((POOL_TYPE)512 /* NonPagedPoolNx */, Buffer->DataLength, TAG);
    PMDL mdl = NdisAllocateMdl(Adapter, frame, Buffer->DataLength);
    NET_BUFFER_LIST *list = NdisAllocateNetBufferAndNetBufferList(Pool, 0, 0, mdl, 0, Buffer->DataLength);
    Gather(Buffer, frame);
    list->SourceHandle = FAULT(WrongSource) ? NULL : Adapter;
    if (FAULT(EndlessChain))
        list->Next = list;
    if (FAULT(TwoBuffers))
        list->FirstNetBuffer->Next = list->FirstNetBuffer;
    if (FAULT(WrongOffset))
        list->FirstNetBuffer->CurrentMdlOffset++;
    if (FAULT(WrongLength))
        list->FirstNetBuffer->DataLength++;
    InterlockedIncrement(&Busy);
    LockIf(FAULT(IndicateUnderLock));
    NdisMIndicateReceiveNetBufferLists(Adapter, list, 0, FAULT(WrongCount) ? 2 : 1, 0);
    if (FAULT(IndicateTwice))
        NdisMIndicateReceiveNetBufferLists(Adapter, list, 0, 1, 0);
    if (FAULT(ReuseReceive))
        frame[0] ^= 1;
    if (FAULT(FreeReceive))
        NdisFreeNetBufferList(list);
    if (FAULT(FreePoolEarly))
        NdisFreeNetBufferListPool(Pool);
}

static void Return(NDIS_HANDLE Context, NET_BUFFER_LIST *List, ULONG Flags) {
    for (NET_BUFFER_LIST *next; List; List = next) {
        PMDL mdl = List->FirstNetBuffer->CurrentMdl;
        void *frame = MmGetMdlVirtualAddress(mdl);
        next = List->Next;
        NdisFreeNetBufferList(List);
        NdisFreeMdl(mdl);
        ExFreePoolWithTag(frame, TAG);
        Leave();
    }
}

static void Send(NDIS_HANDLE Context, NET_BUFFER_LIST *Lists, ULONG Port, ULONG Flags) {
    BOOLEAN running = Enter();
    for (NET_BUFFER_LIST *list = Lists; list; list = list->Next) {
        if (running || FAULT(IndicateWhilePaused))
            LoopBack(list->FirstNetBuffer);
        if (!FAULT(NoStatus))
            list->Status = running || FAULT(SendWhilePaused) ? STATUS_SUCCESS : NDIS_STATUS_PAUSED;
        if (FAULT(AbortUnasked))
            list->Status = NDIS_STATUS_SEND_ABORTED;
        if (FAULT(ChangeFrame))
            list->FirstNetBuffer->DataLength--;
    }
    LockIf(FAULT(CompleteUnderLock));
    Sends++;
    if (!(FAULT(KeepSend) || (FAULT(KeepLaterSend) && Sends > 1) || (FAULT(KeepWhilePaused) && !running)))
        NdisMSendNetBufferListsComplete(Adapter, Lists, 0);
    if (FAULT(CompleteTwice))
        NdisMSendNetBufferListsComplete(Adapter, Lists, 0);
    if (running)
        Leave();
}

static NDIS_STATUS Answer(OID_REQUEST *Request) {
    if (Request->Oid == OID_PNP_SET_POWER) {
        ULONG state = *(ULONG *)Request->InformationBuffer;
        DbgPrint("D%d\n", state - 1);
        if (FAULT(StatusAsleep) && state == NdisDeviceStateD3)
            KeSetTimer(&Timer, (LARGE_INTEGER){.QuadPart = -10000000}, &Dpc);
        if (FAULT(FailSetPower))
            return STATUS_UNSUCCESSFUL;
    }
    if (FAULT(FailOid) || (FAULT(FailQueryPower) && Request->Oid == OID_PNP_QUERY_POWER))
        return STATUS_UNSUCCESSFUL;
    if (FAULT(FailPacketFilter) && Request->Oid == OID_GEN_CURRENT_PACKET_FILTER)
        return STATUS_UNSUCCESSFUL;
    if (FAULT(OidOverrun))
        Request->BytesDone = Request->InformationBufferLength + 1;
    if (FAULT(OidNeedsNothing))
        return NDIS_STATUS_BUFFER_TOO_SHORT;
    return FAULT(OidStillPending) ? STATUS_PENDING : STATUS_SUCCESS;
}

static NDIS_STATUS OidRequest(NDIS_HANDLE Context, OID_REQUEST *Request) {
    if (!FAULT(KeepOid))
        NdisMOidRequestComplete(Adapter, Request, Answer(Request));
    if (FAULT(OidTwice))
        NdisMOidRequestComplete(Adapter, Request, STATUS_SUCCESS);
    return FAULT(OidUnpended) ? STATUS_SUCCESS : STATUS_PENDING;
}

static void PnPEvent(NDIS_HANDLE Context, const ULONG *Event) { DbgPrint("event %d\n", Event[2]); }
static void Shutdown(NDIS_HANDLE Context, ULONG Action) { DbgPrint("shutdown %d\n", Action); }
/* Nothing is ever left waiting. */
static void Cancel(NDIS_HANDLE Context, void *Id) {}

static void Unload(PDRIVER_OBJECT Object) {
    if (FAULT(StatusAfterHalt))
        IndicateLink();
    NdisMDeregisterMiniportDriver(Driver);
}

NTSTATUS DriverEntry(PDRIVER_OBJECT Object, PUNICODE_STRING Path) {
    DRIVER_CHARACTERISTICS handlers = {
        HEADER_OF(handlers, TYPE_DRIVER_CHARACTERISTICS, 2), 6, 30,
        .Initialize = Initialize, .Halt = Halt, .Unload = Unload, .Pause = Pause, .Restart = Restart,
        .OidRequest = OidRequest, .Send = Send, .Return = Return, .CancelSend = Cancel,
        .PnPEvent = PnPEvent, .Shutdown = Shutdown, .CancelOidRequest = Cancel,
    };
    KeInitializeTimer(&Timer);
    KeInitializeDpc(&Dpc, OnTimer, NULL);
    return NdisMRegisterMiniportDriver(Object, Path, NULL, &handlers, &Driver);
}
