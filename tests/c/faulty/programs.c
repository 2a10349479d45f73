/* A device that programs open, and their memory: first soundly, then the faults. */
#include "faulty.h"

/* From ntddk.h and ntifs.h. */
typedef struct { ULONG_PTR Opaque[6]; } APC_STATE;
typedef struct { PHYSICAL_ADDRESS Start; SIZE_T Length; } PHYSICAL_RANGE;
void KeStackAttachProcess(PEPROCESS, APC_STATE *);
void KeUnstackDetachProcess(APC_STATE *);
NTSTATUS MmAllocateMdlForIoSpace(PHYSICAL_RANGE *, SIZE_T, PMDL *);
NTSTATUS ObOpenObjectByPointer(PVOID, ULONG, PVOID, ACCESS_MASK, PVOID, KPROCESSOR_MODE, PHANDLE);
HANDLE PsGetProcessId(PEPROCESS);
NTSTATUS PsSetCreateProcessNotifyRoutine(void (*)(HANDLE, HANDLE, BOOLEAN), BOOLEAN);
NTSTATUS ZwAllocateVirtualMemory(HANDLE, PVOID *, ULONG_PTR, PSIZE_T, ULONG, ULONG);
NTSTATUS ZwSetSecurityObject(HANDLE, SECURITY_INFORMATION, const void *);

#define NO_EXECUTE (NormalPagePriority | 0x40000000)

/* A request's function. Its input and its output are each an address. */
enum { LOCK, VIEW_MEMORY, VIEW_REGISTERS, WAIT, REPLACE, MARK, RAISE };

/* D:(A;;GA;;;SY)(A;;GA;;;BA) */
static const ULONG AdministratorsOnly[] = {
    0x80040001, 0, 0, 0, 20, 0x00340002, 2,
    0x00140000, GENERIC_ALL, 0x101, 0x05000000, 18,
    0x00180000, GENERIC_ALL, 0x201, 0x05000000, 32, 544,
};
static UNICODE_STRING Link = RTL_CONSTANT_STRING(L"\\DosDevices\\Global\\Faulty");

typedef struct {
    PMDL Mdl;
    void *Address;
} VIEW;

/* One file at a time. */
static struct {
    DEVICE *Device;
    PDEVICE_OBJECT Object;
    PEPROCESS System, Owner;
    KMUTEX Mutex;
    PMDL Locked;
    VIEW Views[2];
    char *Page;
    PIRP Waiting;
} Served;

static ULONG Function(PIRP Irp) { return Current(Irp)->Parameters.DeviceIoControl.IoControlCode >> 2 & 0xfff; }
static void **Argument(PIRP Irp) { return Irp->AssociatedIrp.SystemBuffer; }
static PMDL Unlocked(void *Address) { return IoAllocateMdl(Address, PAGE_SIZE, FALSE, FALSE, NULL); }
static void *Zeroed(SIZE_T Size) { return memset(Allocate(Size), 0, Size); }

static NTSTATUS Probe(PMDL Mdl, LOCK_OPERATION Operation) {
    __try {
        MmProbeAndLockPages(Mdl, UserMode, Operation);
    } __except (EXCEPTION_EXECUTE_HANDLER) {
        return _exception_code();
    }
    return STATUS_SUCCESS;
}

static void *Show(PMDL Mdl, MEMORY_CACHING_TYPE Cache, ULONG Priority) {
    __try {
        return MmMapLockedPagesSpecifyCache(Mdl, UserMode, Cache, NULL, FALSE, Priority);
    } __except (EXCEPTION_EXECUTE_HANDLER) {
        return NULL;
    }
}

static PMDL DescribeRegisters(void) {
    PMDL mdl;
    CHECK(MmAllocateMdlForIoSpace(&(PHYSICAL_RANGE){Served.Device->Bar, PAGE_SIZE}, 1, &mdl) == 0);
    return mdl;
}

static void Revoke(BOOLEAN Replaces) {
    APC_STATE state;
    for (VIEW *view = Served.Views; view != Served.Views + 2; view++) {
        if (!view->Mdl)
            continue;
        KeStackAttachProcess(Served.Owner, &state);
        MmUnmapLockedPages(view->Address, view->Mdl);
        if (Replaces)
            CHECK(ZwAllocateVirtualMemory(NtCurrentProcess(), &view->Address, 0, &(SIZE_T){PAGE_SIZE},
                                          MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE) == 0);
        KeUnstackDetachProcess(&state);
        IoFreeMdl(view->Mdl);
        view->Mdl = NULL;
    }
}

void RevokeViews(void) {
    if (!Served.Object)
        return;
    Wait(&Served.Mutex, NULL);
    Revoke(FALSE);
    KeReleaseMutex(&Served.Mutex, FALSE);
}

static void StopWaiting(PDEVICE_OBJECT Object, PIRP Irp) {
    Served.Waiting = NULL;
    IoReleaseCancelSpinLock(Irp->CancelIrql);
    Complete(Irp, STATUS_CANCELLED);
}

static NTSTATUS Pend(PIRP Irp) {
    IoMarkIrpPending(Irp);
    IoSetCancelRoutine(Irp, StopWaiting);
    return STATUS_PENDING;
}

static void End(void) {
    Wait(&Served.Mutex, NULL);
    Revoke(FALSE);
    if (Served.Locked) {
        MmUnlockPages(Served.Locked);
        IoFreeMdl(Served.Locked);
        Served.Locked = NULL;
    }
    KeReleaseMutex(&Served.Mutex, FALSE);
    if (Served.Waiting)
        IoCancelIrp(Served.Waiting);
}

static void Notify(HANDLE Parent, HANDLE Process, BOOLEAN IsCreated) {
    if (!IsCreated && Served.Owner && PsGetProcessId(Served.Owner) == Process)
        End();
}

static NTSTATUS OpenOrClose(PDEVICE_OBJECT Object, PIRP Irp) {
    switch (Current(Irp)->MajorFunction) {
    case IRP_MJ_CREATE:
        ObReferenceObject(Served.Owner = IoGetCurrentProcess());
        Served.Page = Zeroed(PAGE_SIZE);
        break;
    case IRP_MJ_CLEANUP:
        End();
        break;
    case IRP_MJ_CLOSE:
        ExFreePool(Served.Page);
        ObDereferenceObject(Served.Owner);
        Served.Owner = NULL;
    }
    return Complete(Irp, STATUS_SUCCESS);
}

static int Note(ULONG_PTR *Steps, int Step, int Verdict) {
    *Steps = *Steps << 4 | Step;
    return Verdict;
}

/* Gives the order of two filters, a termination handler and a handler, in hexadecimal digits. */
static ULONG_PTR Raise(void) {
    ULONG_PTR steps = 0;
    __try {
        __try {
            __try {
                ExRaiseStatus(STATUS_NOT_FOUND);
            } __except (Note(&steps, 1, EXCEPTION_CONTINUE_SEARCH)) {
                Note(&steps, 9, 0);
            }
        } __finally {
            Note(&steps, 3, 0);
        }
    } __except (Note(&steps, 2, _exception_code() == STATUS_NOT_FOUND)) {
        Note(&steps, 4, 0);
    }
    return steps;
}

static NTSTATUS AddView(VIEW *View, PMDL Mdl, MEMORY_CACHING_TYPE Cache, void **Address) {
    if (!(*Address = Show(Mdl, Cache, NO_EXECUTE))) {
        IoFreeMdl(Mdl);
        return STATUS_INSUFFICIENT_RESOURCES;
    }
    *View = (VIEW){Mdl, *Address};
    return STATUS_SUCCESS;
}

static NTSTATUS LockPage(void *Address) {
    PMDL mdl = Unlocked(Address);
    NTSTATUS status = Probe(mdl, IoWriteAccess);
    if (NT_SUCCESS(status))
        Served.Locked = mdl;
    else
        IoFreeMdl(mdl);
    return status;
}

/* MARK copies the kernel's page to the locked one slowly, under the mutex, and again after it. */
SOUND_SERVER(Serve) {
    NTSTATUS status = STATUS_SUCCESS;
    char *marks = Served.Locked ? MmGetSystemAddressForMdlSafe(Served.Locked, NO_EXECUTE) : NULL;
    if (Function(Irp) == WAIT)
        return Pend(Served.Waiting = Irp);
    Wait(&Served.Mutex, NULL);
    switch (Function(Irp)) {
    case LOCK:
        status = LockPage(*Argument(Irp));
        break;
    case VIEW_MEMORY:
        status = AddView(&Served.Views[0], Describe(Served.Page, PAGE_SIZE), MmCached, Argument(Irp));
        break;
    case VIEW_REGISTERS:
        status = AddView(&Served.Views[1], DescribeRegisters(), MmNonCached, Argument(Irp));
        break;
    case REPLACE:
        Revoke(TRUE);
        break;
    case MARK:
        KeDelayExecutionThread(KernelMode, FALSE, SECONDS(1));
        marks[0] = Served.Page[0];
        break;
    case RAISE:
        *Argument(Irp) = (void *)Raise();
    }
    KeReleaseMutex(&Served.Mutex, FALSE);
    if (Function(Irp) == MARK)
        marks[1] = Served.Page[0];
    Irp->IoStatus.Information = sizeof(void *);
    return Complete(Irp, status);
}

static void StopWatching(PDRIVER_OBJECT Driver) { CHECK(PsSetCreateProcessNotifyRoutine(Notify, TRUE) == 0); }

void StartServing(DEVICE *Device) {
    UNICODE_STRING name = RTL_CONSTANT_STRING(L"\\Device\\Faulty");
    PDRIVER_OBJECT driver = Device->Self->DriverObject;
    HANDLE handle;
    if (!Served.System) {
        Served.System = IoGetCurrentProcess();
        KeInitializeMutex(&Served.Mutex, 0);
        CHECK(PsSetCreateProcessNotifyRoutine(Notify, FALSE) == 0);
    }
    driver->MajorFunction[IRP_MJ_CREATE] = OpenOrClose;
    driver->MajorFunction[IRP_MJ_CLEANUP] = OpenOrClose;
    driver->MajorFunction[IRP_MJ_CLOSE] = OpenOrClose;
    driver->MajorFunction[IRP_MJ_DEVICE_CONTROL] = Routine(SERVER, Serve);
    driver->DriverUnload = Routine(SERVER_UNLOAD, StopWatching);
    Served.Device = Device;
    CHECK(IoCreateDevice(driver, 0, &name, FILE_DEVICE_UNKNOWN, FILE_DEVICE_SECURE_OPEN, FALSE, &Served.Object) == 0);
    CHECK(ObOpenObjectByPointer(Served.Object, OBJ_KERNEL_HANDLE, NULL, WRITE_DAC, NULL, KernelMode, &handle) == 0);
    CHECK(ZwSetSecurityObject(handle, DACL_SECURITY_INFORMATION, AdministratorsOnly) == 0);
    ZwClose(handle);
    CHECK(IoCreateSymbolicLink(&Link, &name) == 0);
    Served.Object->Flags &= ~DO_DEVICE_INITIALIZING;
}

void StopServing(void) {
    if (!Served.Object)
        return;
    IoDeleteSymbolicLink(&Link);
    IoDeleteDevice(Served.Object);
    Served.Object = NULL;
}

static NTSTATUS Reply(PIRP Irp, ULONG_PTR Length) {
    Irp->IoStatus.Information = Length;
    return Complete(Irp, STATUS_SUCCESS);
}

SERVER_FAULT(ReturnUninitializedBytes) {
    return Reply(Irp, Current(Irp)->Parameters.DeviceIoControl.OutputBufferLength);
}

SERVER_FAULT(ReturnMoreThanFits) {
    return Reply(Irp, Current(Irp)->Parameters.DeviceIoControl.OutputBufferLength + 1);
}

SERVER_FAULT(IgnoreCancellation) {
    IoMarkIrpPending(Irp);
    return STATUS_PENDING;
}

SERVER_FAULT(PendPastCleanup) { return Pend(Irp); }

SERVER_FAULT(ProbeUnguarded) {
    MmProbeAndLockPages(Unlocked(Served.Page), UserMode, IoReadAccess);
    return Reply(Irp, 0);
}

static void ProbeNull(void) { MmProbeAndLockPages(Unlocked(NULL), UserMode, IoReadAccess); }

SERVER_FAULT(RaiseAcrossFrame) {
    __try {
        ProbeNull();
    } __except (EXCEPTION_EXECUTE_HANDLER) {
    }
    return Reply(Irp, 0);
}

SERVER_FAULT(KeepPagesLocked) {
    Probe(Unlocked(*Argument(Irp)), IoReadAccess);
    return Reply(Irp, 0);
}

SERVER_FAULT(DmaToPagesLockedForReading) {
    PMDL mdl = Unlocked(*Argument(Irp));
    Probe(mdl, IoReadAccess);
    Map(Served.Device, mdl, FALSE);
    return Reply(Irp, 0);
}

SERVER_FAULT(UnlockMappedPages) {
    PMDL mdl = Unlocked(*Argument(Irp));
    Probe(mdl, IoReadAccess);
    Map(Served.Device, mdl, TRUE);
    MmUnlockPages(mdl);
    return Reply(Irp, 0);
}

SERVER_FAULT(KeepView) {
    Show(Describe(Zeroed(PAGE_SIZE), PAGE_SIZE), MmCached, NO_EXECUTE);
    return Reply(Irp, 0);
}

SERVER_FAULT(ViewPartOfPage) {
    Show(Describe(Served.Page, 64), MmCached, NO_EXECUTE);
    return Reply(Irp, 0);
}

SERVER_FAULT(ViewUninitializedPool) {
    Show(Describe(Allocate(PAGE_SIZE), PAGE_SIZE), MmCached, NO_EXECUTE);
    return Reply(Irp, 0);
}

SERVER_FAULT(ViewExecutable) {
    Show(Describe(Served.Page, PAGE_SIZE), MmCached, NormalPagePriority);
    return Reply(Irp, 0);
}

SERVER_FAULT(ViewRegistersCached) {
    Show(DescribeRegisters(), MmCached, NO_EXECUTE);
    return Reply(Irp, 0);
}

SERVER_FAULT(UnmapInOtherProcess) {
    APC_STATE state;
    PMDL mdl = Describe(Served.Page, PAGE_SIZE);
    void *view = Show(mdl, MmCached, NO_EXECUTE);
    KeStackAttachProcess(Served.System, &state);
    MmUnmapLockedPages(view, mdl);
    return Reply(Irp, 0);
}

SERVER_FAULT(UnmapLockedView) {
    PMDL mdl = Describe(Served.Page, PAGE_SIZE);
    void *view = Show(mdl, MmCached, NO_EXECUTE);
    LockPage(view);
    MmUnmapLockedPages(view, mdl);
    return Reply(Irp, 0);
}

SERVER_FAULT(FreeViewedPool) {
    Show(Describe(Served.Page, PAGE_SIZE), MmCached, NO_EXECUTE);
    ExFreePool(Served.Page);
    return Reply(Irp, 0);
}

SERVER_FAULT(FreeViewedCommonBuffer) {
    PDMA_ADAPTER adapter = Served.Device->Adapter;
    PHYSICAL_ADDRESS address;
    void *buffer = adapter->DmaOperations->AllocateCommonBuffer(adapter, PAGE_SIZE, &address, TRUE);
    Show(Describe(memset(buffer, 0, PAGE_SIZE), PAGE_SIZE), MmCached, NO_EXECUTE);
    adapter->DmaOperations->FreeCommonBuffer(adapter, PAGE_SIZE, address, buffer, TRUE);
    return Reply(Irp, 0);
}

SERVER_FAULT(StopWithView) {
    Show(DescribeRegisters(), MmNonCached, NO_EXECUTE);
    return Reply(Irp, 0);
}

SERVER_FAULT(SleepWithView) {
    if (Function(Irp) == WAIT)
        Show(DescribeRegisters(), MmNonCached, NO_EXECUTE);
    return Reply(Irp, 0);
}

SERVER_FAULT(ResetWithView) {
    Show(DescribeRegisters(), MmNonCached, NO_EXECUTE);
    Served.Device->Registers[COMMAND] = RESET;
    return Reply(Irp, 0);
}

SERVER_FAULT(ReturnAttached) {
    static APC_STATE state;
    KeStackAttachProcess(Served.System, &state);
    return Reply(Irp, 0);
}

SERVER_FAULT(DetachUnattached) {
    KeUnstackDetachProcess(&(APC_STATE){0});
    return Reply(Irp, 0);
}

SERVER_UNLOAD_FAULT(LeaveNotifyRoutine) {}
