/* Sound use of the routines that ordinary drivers import, with their documented results. */
#include "faulty.h"

typedef struct { ULONG Size, Major, Rest[67]; } VERSION;
NTSTATUS RtlGetVersion(VERSION *);
int _vsnwprintf(WCHAR *, size_t, const WCHAR *, va_list);

NTSTATUS Keep(PDEVICE_OBJECT Object, PIRP Irp, PVOID Context) { return STATUS_MORE_PROCESSING_REQUIRED; }

static NTSTATUS Continue(PDEVICE_OBJECT Object, PIRP Irp, PVOID Context) { return STATUS_SUCCESS; }

void Cancel(PDEVICE_OBJECT Object, PIRP Irp) {
    IoReleaseCancelSpinLock(Irp->CancelIrql);
    Complete(Irp, STATUS_CANCELLED);
}

/* A cancel-safe queue with room for one. */
static IO_CSQ Queue;
static KSPIN_LOCK QueueLock;
static PIRP Queued;
static void Insert(PIO_CSQ Csq, PIRP Irp) { Queued = Irp; }
static void Extract(PIO_CSQ Csq, PIRP Irp) { Queued = NULL; }
static PIRP Peek(PIO_CSQ Csq, PIRP After, PVOID Context) { return After ? NULL : Queued; }
static void Lock(PIO_CSQ Csq, PKIRQL Irql) { KeAcquireSpinLock(&QueueLock, Irql); }
static void Unlock(PIO_CSQ Csq, KIRQL Irql) { KeReleaseSpinLock(&QueueLock, Irql); }
static void Cancelled(PIO_CSQ Csq, PIRP Irp) { Complete(Irp, STATUS_CANCELLED); }

enum { COMPLETE = 0x222003, HOLD = 0x222007, ENQUEUE = 0x22200b };
static IO_CSQ_IRP_CONTEXT Ticket;

NTSTATUS Control(PDEVICE_OBJECT Object, PIRP Irp) {
    switch (Current(Irp)->Parameters.DeviceIoControl.IoControlCode) {
    case HOLD:
        IoMarkIrpPending(Irp);
        (void)IoSetCancelRoutine(Irp, Routine(CANCEL, Cancel));
        return STATUS_PENDING;
    case ENQUEUE:
        IoCsqInsertIrp(&Queue, Irp, &Ticket);
        return STATUS_PENDING;
    default:
        return Complete(Irp, STATUS_SUCCESS);
    }
}

static PIRP Send(DEVICE *Device, PIRP Irp, ULONG Code, BOOLEAN CancelFirst) {
    IoReuseIrp(Irp, STATUS_NOT_SUPPORTED);
    IoGetNextIrpStackLocation(Irp)->MajorFunction = IRP_MJ_INTERNAL_DEVICE_CONTROL;
    IoGetNextIrpStackLocation(Irp)->Parameters.DeviceIoControl.IoControlCode = Code;
    CHECK(IoSetCompletionRoutineEx(Device->Self, Irp, Keep, NULL, TRUE, TRUE, TRUE) == 0);
    CHECK(!CancelFirst || !IoCancelIrp(Irp));
    CHECK(IoCallDriver(Device->Self, Irp) == STATUS_PENDING);
    return Irp;
}

static void UseIrps(DEVICE *Device) {
    IO_STATUS_BLOCK result;
    PIRP irp = IoBuildDeviceIoControlRequest(COMPLETE, Device->Self, NULL, 0, NULL, 0, TRUE, NULL, &result);
    IoSetCompletionRoutine(irp, Continue, NULL, TRUE, TRUE, TRUE);
    CHECK(IoCallDriver(Device->Self, irp) == 0 && result.Status == 0);

    irp = IoAllocateIrp(Device->Self->StackSize, FALSE);
    CHECK(IoCancelIrp(Send(Device, irp, HOLD, FALSE)) && irp->IoStatus.Status == STATUS_CANCELLED);
    IoCsqInitialize(&Queue, Insert, Extract, Peek, Lock, Unlock, Cancelled);
    CHECK(IoCancelIrp(Send(Device, irp, ENQUEUE, FALSE)) && irp->IoStatus.Status == STATUS_CANCELLED);
    CHECK(!Queued && !IoCsqRemoveIrp(&Queue, &Ticket) && !IoCsqRemoveNextIrp(&Queue, NULL));
    CHECK(Send(Device, irp, ENQUEUE, TRUE)->IoStatus.Status == STATUS_CANCELLED && !Queued);
    CHECK(Send(Device, irp, ENQUEUE, FALSE) == IoCsqRemoveNextIrp(&Queue, NULL) && !IoCancelIrp(irp));
    Complete(irp, STATUS_SUCCESS);
    CHECK(Send(Device, irp, ENQUEUE, FALSE) == IoCsqRemoveIrp(&Queue, &Ticket) && !Queued);
    Complete(irp, STATUS_SUCCESS);
    IoFreeIrp(irp);
}

static void UseCard(DEVICE *Device) {
    char *text = memcpy(Allocate(16), "there and back", 15);
    PMDL mdl = Describe(text, 15);
    for (int command = READ_MEMORY; command <= WRITE_MEMORY; command++) {
        PSCATTER_GATHER_LIST list = Map(Device, mdl, command == READ_MEMORY);
        Transfer(Device, command, list->Elements[0].Address, 15);
        Unmap(Device, list, command == READ_MEMORY);
        if (command == READ_MEMORY)
            text[0] = 0;
    }
    DbgPrint("DMA: %.14s\n", text);
    IoFreeMdl(mdl);
    ExFreePool(text);
}

static struct {
    ERESOURCE Resource;
    KGUARDED_MUTEX Mutex;
    EX_RUNDOWN_REF Rundown;
    volatile int Exclusive, Guarded;
} Shared;

/* Each count would lose updates without its lock, as the kernel call in between may switch. */
static void Count(void) {
    for (int round = 0; round < 8; round++) {
        KeEnterCriticalRegion();
        ExAcquireResourceExclusiveLite(&Shared.Resource, TRUE);
        CHECK(ExAcquireResourceSharedLite(&Shared.Resource, FALSE));
        int count = Shared.Exclusive;
        ExReleaseResourceLite(&Shared.Resource);
        CHECK(ExIsResourceAcquiredExclusiveLite(&Shared.Resource));
        Shared.Exclusive = count + 1;
        ExReleaseResourceLite(&Shared.Resource);
        CHECK(KeAreApcsDisabled());
        KeLeaveCriticalRegion();

        if (!KeTryToAcquireGuardedMutex(&Shared.Mutex))
            KeAcquireGuardedMutex(&Shared.Mutex);
        count = Shared.Guarded;
        CHECK(KeGetCurrentIrql() == APC_LEVEL && !KeAreApcsDisabled());
        Shared.Guarded = count + 1;
        KeReleaseGuardedMutex(&Shared.Mutex);
    }
}

static void Work(PDEVICE_OBJECT Object, PVOID Context) {
    Count();
    ExReleaseRundownProtection(&Shared.Rundown);
}

static void EmbeddedWork(PVOID Object, PVOID Context, PIO_WORKITEM Item) {
    IoUninitializeWorkItem(Item);
    ExFreePool(Item);
    Work(Object, Context);
}

static void UseLocks(DEVICE *Device) {
    PIO_WORKITEM item = IoAllocateWorkItem(Device->Self), embedded = Allocate(IoSizeofWorkItem());
    KMUTEX mutex;
    KeInitializeMutex(&mutex, 0);
    CHECK(Wait(&mutex, NULL) == 0 && KeAreApcsDisabled());
    KeReleaseMutex(&mutex, FALSE);
    Shared.Exclusive = Shared.Guarded = 0;
    ExInitializeResourceLite(&Shared.Resource);
    KeInitializeGuardedMutex(&Shared.Mutex);
    ExInitializeRundownProtection(&Shared.Rundown);
    CHECK(ExAcquireRundownProtection(&Shared.Rundown) && ExAcquireRundownProtection(&Shared.Rundown));
    IoQueueWorkItem(item, Routine(WORK, Work), DelayedWorkQueue, NULL);
    IoInitializeWorkItem(Device->Self, embedded);
    IoQueueWorkItemEx(embedded, EmbeddedWork, DelayedWorkQueue, NULL);
    Count();
    ExWaitForRundownProtectionRelease(&Shared.Rundown);
    CHECK(!ExAcquireRundownProtection(&Shared.Rundown) && Shared.Exclusive == 24 && Shared.Guarded == 24);
    ExDeleteResourceLite(&Shared.Resource);
    IoFreeWorkItem(item);
}

static void UseLists(void) {
    static NPAGED_LOOKASIDE_LIST lookaside;
    SLIST_HEADER stack;
    LIST_ENTRY list;
    KSPIN_LOCK lock = 0;
    ExInitializeNPagedLookasideList(&lookaside, NULL, NULL, NX_POOL, 32, TAG, 0);
    void *a = ExAllocateFromNPagedLookasideList(&lookaside), *b = ExAllocateFromNPagedLookasideList(&lookaside);
    InitializeSListHead(&stack);
    CHECK(!InterlockedPushEntrySList(&stack, a) && InterlockedPushEntrySList(&stack, b) == a);
    CHECK(ExQueryDepthSList(&stack) == 2 && InterlockedPopEntrySList(&stack) == b);
    CHECK(InterlockedFlushSList(&stack) == a && !InterlockedPopEntrySList(&stack));
    InitializeListHead(&list);
    CHECK(!ExInterlockedInsertTailList(&list, a, &lock) && ExInterlockedInsertHeadList(&list, b, &lock) == a);
    CHECK(list.Blink == a && ExInterlockedRemoveHeadList(&list, &lock) == b);
    CHECK(ExInterlockedRemoveHeadList(&list, &lock) == a && !ExInterlockedRemoveHeadList(&list, &lock));
    ExFreeToNPagedLookasideList(&lookaside, a);
    ExFreeToNPagedLookasideList(&lookaside, b);
    ExDeleteNPagedLookasideList(&lookaside);
}

static int Format(WCHAR *Buffer, size_t Count, const WCHAR *Text, ...) {
    va_list arguments;
    va_start(arguments, Text);
    int length = _vsnwprintf(Buffer, Count, Text, arguments);
    va_end(arguments);
    return length;
}

static void UseNames(DEVICE *Device) {
    UNICODE_STRING link = RTL_CONSTANT_STRING(L"\\DosDevices\\Sound"), wide;
    UNICODE_STRING routine = RTL_CONSTANT_STRING(L"KeSetEvent");
    VERSION version = {sizeof version};
    WCHAR buffer[24];
    UNICODE_STRING text = {0, sizeof buffer, buffer};
    ANSI_STRING narrow;
    ULONG size;
    CHECK(IoCreateSymbolicLink(&link, &Device->Interface) == 0);
    CHECK(IoCreateSymbolicLink(&link, &Device->Interface) == STATUS_OBJECT_NAME_COLLISION);
    CHECK(IoDeleteSymbolicLink(&link) == 0 && IoDeleteSymbolicLink(&link) == STATUS_OBJECT_NAME_NOT_FOUND);
    CHECK(IoWMIRegistrationControl(Device->Self, WMIREG_ACTION_REGISTER) == 0);
    CHECK(IoWMIRegistrationControl(Device->Self, WMIREG_ACTION_DEREGISTER) == 0);
    CHECK(MmGetSystemRoutineAddress(&routine) && !MmGetSystemRoutineAddress(&link));
    CHECK(RtlGetVersion(&version) == 0 && version.Major == 10);

    CHECK(IoGetDeviceProperty(Device->Pdo, DevicePropertyHardwareID, 2, buffer, &size) == STATUS_BUFFER_TOO_SMALL);
    CHECK(IoGetDeviceProperty(Device->Pdo, DevicePropertyDeviceDescription, sizeof buffer, buffer, &size) == 0);
    CHECK(size == sizeof L"Faulty driver");
    DbgPrint("%ws: %wZ\n", buffer, &Device->Interface);

    CHECK(Format(buffer, 3, L"%d", 1234) == -1 && Format(buffer, 24, L"%s %hs %02x", L"a", "b", 10) == 6);
    DbgPrint("formatted: %ws\n", buffer);
    CHECK(RtlIntegerToUnicodeString(255, 16, &text) == 0 && RtlAppendUnicodeToString(&text, L"-") == 0);
    CHECK(RtlAppendUnicodeStringToString(&text, &link) == 0);
    CHECK(RtlAppendUnicodeStringToString(&text, &link) == STATUS_BUFFER_TOO_SMALL);
    CHECK(RtlUnicodeStringToAnsiString(&narrow, &text, TRUE) == 0 && !strcmp(narrow.Buffer, "FF-\\DosDevices\\Sound"));
    narrow.Buffer[0] = 'f';
    CHECK(RtlAnsiStringToUnicodeString(&wide, &narrow, TRUE) == 0);
    CHECK(RtlCompareUnicodeString(&wide, &text, FALSE) > 0 && RtlEqualUnicodeString(&wide, &text, TRUE));
    RtlCopyUnicodeString(&text, &Device->Interface);
    CHECK(text.Length == sizeof buffer);
    RtlFreeAnsiString(&narrow);
    RtlFreeUnicodeString(&wide);
}

void UseTheKernel(DEVICE *Device) {
    UseIrps(Device);
    UseCard(Device);
    UseLocks(Device);
    UseLists();
    UseNames(Device);
}
