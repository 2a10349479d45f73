/* The card's registers, interrupt and DMA: first soundly, then the faults. */
#include "faulty.h"

PHYSICAL_ADDRESS MmGetPhysicalAddress(PVOID);

#define OPERATIONS (Device->Adapter->DmaOperations)

static BOOLEAN Isr(PKINTERRUPT Interrupt, DEVICE *Device) {
    if (!Device->Awake || Device->Registers[ASSERTED] != 1)
        return FALSE;
    Device->Registers[COMMAND] = CLEAR_INTERRUPT;
    KeInsertQueueDpc(&Device->Dpc, NULL, NULL);
    return TRUE;
}

static void Deferred(PKDPC Dpc, DEVICE *Device, PVOID A, PVOID B) {
    KeSetEvent(&Device->Done, 0, FALSE);
}

void Connect(DEVICE *Device) {
    IO_CONNECT_INTERRUPT_PARAMETERS connect = {
        .Version = CONNECT_LINE_BASED,
        .LineBased = {Device->Pdo, &Device->Interrupt, Routine(ISR, Isr), Device},
    };
    CHECK(IoConnectInterruptEx(&connect) == 0);
}

void Disconnect(DEVICE *Device) {
    IO_DISCONNECT_INTERRUPT_PARAMETERS disconnect = {CONNECT_LINE_BASED, {Device->Interrupt}};
    if (Device->Interrupt)
        IoDisconnectInterruptEx(&disconnect);
    Device->Interrupt = NULL;
}

void SetAwake(DEVICE *Device, BOOLEAN Awake) {
    KIRQL irql = KeAcquireInterruptSpinLock(Device->Interrupt);
    Device->Awake = Awake;
    KeReleaseInterruptSpinLock(Device->Interrupt, irql);
}

void StartCard(DEVICE *Device, PCM_RESOURCE_LIST Resources) {
    DEVICE_DESCRIPTION description = {.Master = TRUE, .ScatterGather = TRUE, .MaximumLength = PAGE_SIZE};
    PCM_PARTIAL_RESOURCE_DESCRIPTOR bar = Resources->List->PartialResourceList.PartialDescriptors;
    ULONG registers;
    CHECK(bar->Type == CmResourceTypeMemory);
    Device->Bar = bar->u.Memory.Start;
    Device->Registers = MmMapIoSpace(Device->Bar, PAGE_SIZE, MmNonCached);
    Device->Adapter = IoGetDmaAdapter(Device->Pdo, &description, &registers);
    Device->Awake = TRUE;
    KeInitializeDpc(&Device->Dpc, Routine(DPC, Deferred), Device);
    Connect(Device);
}

void StopCard(DEVICE *Device) {
    if (!Device->Registers)
        return;
    RevokeViews();
    Disconnect(Device);
    KeFlushQueuedDpcs();
    OPERATIONS->PutDmaAdapter(Device->Adapter);
    MmUnmapIoSpace((void *)Device->Registers, PAGE_SIZE);
    Device->Registers = NULL;
}

PMDL Describe(void *Buffer, ULONG Length) {
    PMDL mdl = IoAllocateMdl(Buffer, Length, FALSE, FALSE, NULL);
    MmBuildMdlForNonPagedPool(mdl);
    return mdl;
}

typedef struct {
    KEVENT Built;
    PSCATTER_GATHER_LIST List;
} REQUEST;

static void ListBuilt(PDEVICE_OBJECT Object, PIRP Irp, PSCATTER_GATHER_LIST List, PVOID Context) {
    REQUEST *request = Context;
    request->List = List;
    KeSetEvent(&request->Built, 0, FALSE);
}

PSCATTER_GATHER_LIST Map(DEVICE *Device, PMDL Mdl, BOOLEAN ToDevice) {
    REQUEST request;
    KeInitializeEvent(&request.Built, NotificationEvent, FALSE);
    KIRQL irql = KeRaiseIrqlToDpcLevel();
    CHECK(OPERATIONS->GetScatterGatherList(Device->Adapter, Device->Self, Mdl, MmGetMdlVirtualAddress(Mdl),
                                           MmGetMdlByteCount(Mdl), ListBuilt, &request, ToDevice) == 0);
    KeLowerIrql(irql);
    Wait(&request.Built, NULL);
    return request.List;
}

void Unmap(DEVICE *Device, PSCATTER_GATHER_LIST List, BOOLEAN ToDevice) {
    KIRQL irql = KeRaiseIrqlToDpcLevel();
    OPERATIONS->PutScatterGatherList(Device->Adapter, List, ToDevice);
    KeLowerIrql(irql);
}

/* The card interrupts when it has finished. */
void Transfer(DEVICE *Device, ULONG Command, PHYSICAL_ADDRESS Address, ULONG Length) {
    Device->Registers[ADDRESS_LOW] = Address.LowPart;
    Device->Registers[ADDRESS_HIGH] = Address.HighPart;
    Device->Registers[LENGTH] = Length;
    Device->Registers[COMMAND] = Command;
    Wait(&Device->Done, SECONDS(1));
}

static PSCATTER_GATHER_LIST MapSome(DEVICE *Device, BOOLEAN ToDevice) {
    return Map(Device, Describe(Allocate(64), 64), ToDevice);
}

START_FAULT(DmaAfterUnmapping) {
    PSCATTER_GATHER_LIST list = MapSome(Device, FALSE);
    PHYSICAL_ADDRESS address = list->Elements[0].Address;
    Unmap(Device, list, FALSE);
    Transfer(Device, WRITE_MEMORY, address, 64);
}

START_FAULT(DmaPastTheEnd) { Transfer(Device, READ_MEMORY, MapSome(Device, TRUE)->Elements[0].Address, 65); }

START_FAULT(DmaAgainstDirection) { Transfer(Device, WRITE_MEMORY, MapSome(Device, TRUE)->Elements[0].Address, 64); }

START_FAULT(DmaToPhysicalAddress) { Transfer(Device, WRITE_MEMORY, MmGetPhysicalAddress(Allocate(64)), 64); }

START_FAULT(UnmapInOtherDirection) { Unmap(Device, MapSome(Device, TRUE), FALSE); }

START_FAULT(FreeMappedBuffer) {
    void *buffer = Allocate(64);
    Map(Device, Describe(buffer, 64), TRUE);
    ExFreePool(buffer);
}

START_FAULT(LeakMapping) { MapSome(Device, TRUE); }

START_FAULT(LeakCommonBuffer) {
    PHYSICAL_ADDRESS address;
    OPERATIONS->AllocateCommonBuffer(Device->Adapter, PAGE_SIZE, &address, TRUE);
}

START_FAULT(TouchUnmappedRegisters) {
    volatile ULONG *registers = MmMapIoSpace(Device->Bar, PAGE_SIZE, MmNonCached);
    MmUnmapIoSpace((void *)registers, PAGE_SIZE);
    registers[LENGTH] = 0;
}

POWER_FAULT(TouchSleepingCard) {
    DeviceOf(Object)->Registers[LENGTH] = 0;
    return Power(Object, Irp);
}

POWER_FAULT(SleepWithInterruptOn) {
    DEVICE *device = DeviceOf(Object);
    if (Current(Irp)->MinorFunction != IRP_MN_SET_POWER || Current(Irp)->Parameters.Power.Type != DevicePowerState)
        return Power(Object, Irp);
    Disconnect(device);
    Transfer(device, READ_MEMORY, (PHYSICAL_ADDRESS){0}, 0);
    return PassDown(Object, Irp);
}

START_FAULT(TouchUnalignedRegister) { *(volatile ULONG *)((char *)Device->Registers + 2) = 0; }

START_FAULT(MapRegistersCached) { MmMapIoSpace(Device->Bar, PAGE_SIZE, MmCached); }

START_FAULT(LeaveRegistersMapped) { MmMapIoSpace(Device->Bar, PAGE_SIZE, MmNonCached); }

START_FAULT(LeaveInterruptConnected) {
    Disconnect(Device);
    Connect(Device);
    Device->Interrupt = NULL;
}

START_FAULT(DisconnectAsMessages) {
    IO_DISCONNECT_INTERRUPT_PARAMETERS disconnect = {CONNECT_MESSAGE_BASED, {Device->Interrupt}};
    IoDisconnectInterruptEx(&disconnect);
}

ISR_FAULT(NeverClearInterrupt) { return TRUE; }

ISR_FAULT(SignalFromIsr) { return KeSetEvent(&Device->Done, 0, FALSE); }

DPC_FAULT(PollCardInDpc) {
    while (Device->Registers[ASSERTED] == 0) {}
}
