/* Faults of pool, references and the processor. */
#include "faulty.h"

static void Nothing() {}

START_FAULT(Overrun) {
    char *block = Allocate(10);
    block[10] = 0;
    ExFreePool(block);
}

START_FAULT(OverrunPages) {
    char *block = Allocate(PAGE_SIZE + 10);
    block[PAGE_SIZE + 100] = 0;
    ExFreePool(block);
}

START_FAULT(Underrun) {
    char *block = Allocate(10);
    block[-1] = 0;
    ExFreePool(block);
}

START_FAULT(ReadPastEnd) { (void)((volatile char *)Allocate(32))[32]; }

/* What a compiler makes of memset. */
START_FAULT(FillPastEnd) {
    void *block = Allocate(PAGE_SIZE);
    SIZE_T count = PAGE_SIZE + 1;
    __asm__ volatile("rep stosb" : "+D"(block), "+c"(count) : "a"(0) : "memory");
}

START_FAULT(OverrunInKernel) { RtlCompareMemory(Allocate(10), Device, 11); }

START_FAULT(ReadAfterFree) {
    volatile char *block = Allocate(10);
    ExFreePool((void *)block);
    for (int later = 0; later < 1000; later++)
        ExFreePool(Allocate(10));
    (void)block[3];
}

START_FAULT(PassFreedToKernel) {
    void *block = Allocate(10);
    ExFreePool(block);
    RtlCompareMemory(block, Device, 10);
}

START_FAULT(WriteFreedMdl) {
    PMDL mdl = Describe(Device, 1);
    IoFreeMdl(mdl);
    mdl->Next = NULL;
}

START_FAULT(FreeTwice) {
    void *block = Allocate(10);
    ExFreePool(block);
    ExFreePool(block);
}

START_FAULT(FreeWithOtherTag) { ExFreePoolWithTag(Allocate(10), 'rhtO'); }

START_FAULT(FollowUninitializedPointer) { **(volatile char **)Allocate(8) = 0; }

START_FAULT(AllocateNothing) { Allocate(0); }

START_FAULT(AllocateExecutable) { ExAllocatePoolWithTag(NonPagedPool, 10, TAG); }

START_FAULT(UsePagedPoolRaised) {
    void *block = ExAllocatePoolWithTag(PagedPool, 10, TAG);
    KeRaiseIrqlToDpcLevel();
    RtlCompareMemory(block, Device, 10);
}

START_FAULT(LeakPool) { Allocate(10); }

START_FAULT(FreeSetTimer) {
    PKTIMER timer = Allocate(sizeof *timer);
    KeInitializeTimer(timer);
    KeSetTimer(timer, *SECONDS(1), NULL);
    ExFreePool(timer);
}

START_FAULT(FreeQueuedDpc) {
    PKDPC dpc = Allocate(sizeof *dpc);
    KeInitializeDpc(dpc, Nothing, NULL);
    KeRaiseIrqlToDpcLevel();
    KeInsertQueueDpc(dpc, NULL, NULL);
    ExFreePool(dpc);
}

/* A worker may be quick enough to hide this, so it is tried again. */
START_FAULT(FreeQueuedWorkItem) {
    for (int attempt = 0; attempt < 100; attempt++) {
        PIO_WORKITEM item = Allocate(IoSizeofWorkItem());
        IoInitializeWorkItem(Device->Self, item);
        IoQueueWorkItem(item, Nothing, DelayedWorkQueue, NULL);
        ExFreePool(item);
    }
}

START_FAULT(FreeHeldLock) {
    PKSPIN_LOCK lock = Allocate(sizeof *lock);
    KIRQL irql;
    KeInitializeSpinLock(lock);
    KeAcquireSpinLock(lock, &irql);
    ExFreePool(lock);
}

START_FAULT(FreeLookasideList) {
    PNPAGED_LOOKASIDE_LIST list = Allocate(PAGE_SIZE);
    ExInitializeNPagedLookasideList(list, NULL, NULL, NX_POOL, 32, TAG, 0);
    ExFreePool(list);
}

START_FAULT(FreeResource) {
    PERESOURCE resource = Allocate(sizeof *resource);
    ExInitializeResourceLite(resource);
    ExFreePool(resource);
}

START_FAULT(FreeLockedMdl) {
    PMDL mdl = IoAllocateMdl(Allocate(10), 10, FALSE, FALSE, NULL);
    MmProbeAndLockPages(mdl, KernelMode, IoReadAccess);
    IoFreeMdl(mdl);
}

UNLOAD_FAULT(UnloadWithTimerSet) {
    static KTIMER timer;
    KeInitializeTimer(&timer);
    KeSetTimer(&timer, *SECONDS(1), NULL);
}

START_FAULT(LeakReference) { ObReferenceObject(Device->Pdo); }

START_FAULT(LeakOwnDevice) { IoGetAttachedDeviceReference(Device->Pdo); }

START_FAULT(DereferenceDeleted) {
    PDEVICE_OBJECT object = CreateChild(Device->Self->DriverObject);
    IoDeleteDevice(object);
    ObDereferenceObject(object);
}

static HANDLE Open(DEVICE *Device) {
    HANDLE key;
    IoOpenDeviceRegistryKey(Device->Pdo, PLUGPLAY_REGKEY_DEVICE, KEY_READ, &key);
    return key;
}

START_FAULT(LeakHandle) { Open(Device); }

START_FAULT(CloseTwice) {
    HANDLE key = Open(Device);
    ZwClose(key);
    ZwClose(key);
}

START_FAULT(LeakSymbolicLink) {
    UNICODE_STRING link = RTL_CONSTANT_STRING(L"\\DosDevices\\Left");
    IoCreateSymbolicLink(&link, &Device->Interface);
}

START_FAULT(LeaveInterfaceEnabled) {
    static const GUID other = {1};
    UNICODE_STRING name;
    IoRegisterDeviceInterface(Device->Pdo, &other, NULL, &name);
    IoSetDeviceInterfaceState(&name, TRUE);
    RtlFreeUnicodeString(&name);
}

START_FAULT(FollowNullPointer) { DeviceOf(Device->Child)->Awake = TRUE; }

START_FAULT(WriteConstant) { *(volatile char *)"constant" = 0; }

START_FAULT(CallPool) { ((void (*)(void))Allocate(10))(); }

START_FAULT(DivideByZero) { Device->Awake /= Device->Bar.LowPart % PAGE_SIZE; }

START_FAULT(FailAssertion) { RtlAssert("1 == 2", "memory.c", 7, NULL); }

/* What a damaged stack cookie leads to. */
START_FAULT(FailFast) { __asm__("int $0x29" : : "c"(2)); }
