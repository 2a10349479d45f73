/* Faults of IRQL, locks, time and stack. */
#include "faulty.h"

static KSPIN_LOCK First, Second;
static KIRQL Irql;
static FAST_MUTEX Mutex;
static ERESOURCE Resource;

START_FAULT(CallAboveLimit) {
    KeRaiseIrqlToDpcLevel();
    KeFlushQueuedDpcs();
}

START_FAULT(CallBelowLimit) { KeAcquireSpinLockAtDpcLevel(&First); }

START_FAULT(WaitRaised) {
    KeRaiseIrqlToDpcLevel();
    Wait(&Device->Done, NULL);
}

DPC_FAULT(WaitInDpc) { Wait(&Device->Done, NULL); }

DPC_FAULT(ReturnRaisedFromDpc) { KeRaiseIrql(HIGH_LEVEL, &Irql); }

WORK_FAULT(ReturnRaisedFromWork) { KeRaiseIrqlToDpcLevel(); }

CONTROL_FAULT(ReturnRaisedFromDispatch) {
    KeRaiseIrqlToDpcLevel();
    return Complete(Irp, STATUS_SUCCESS);
}

COMPLETION_FAULT(ReturnRaisedFromCompletion) {
    KeRaiseIrql(HIGH_LEVEL, &Irql);
    return STATUS_SUCCESS;
}

DPC_FAULT(ReturnHoldingLock) { KeAcquireSpinLockAtDpcLevel(&First); }

WORK_FAULT(ReturnInCriticalRegion) { KeEnterCriticalRegion(); }

START_FAULT(LowerUnderLock) {
    KeAcquireSpinLock(&First, &Irql);
    KeLowerIrql(Irql);
}

START_FAULT(AcquireTwice) {
    KeAcquireSpinLock(&First, &Irql);
    KeAcquireSpinLockAtDpcLevel(&First);
}

DPC_FAULT(ReleaseFreeLock) { KeReleaseSpinLockFromDpcLevel(&First); }

static void Nest(PKSPIN_LOCK Outer, PKSPIN_LOCK Inner) {
    KeAcquireSpinLock(Outer, &Irql);
    KeAcquireSpinLockAtDpcLevel(Inner);
    KeReleaseSpinLockFromDpcLevel(Inner);
    KeReleaseSpinLock(Outer, Irql);
}

START_FAULT(ReverseLockOrder) {
    Nest(&First, &Second);
    Nest(&Second, &First);
}

START_FAULT(AcquireMutexTwice) {
    ExInitializeFastMutex(&Mutex);
    ExAcquireFastMutex(&Mutex);
    ExAcquireFastMutex(&Mutex);
}

START_FAULT(ReleaseFreeMutex) {
    KMUTEX mutex;
    KeInitializeMutex(&mutex, 0);
    KeReleaseMutex(&mutex, FALSE);
}

START_FAULT(AcquireResourceWithApcs) {
    ExInitializeResourceLite(&Resource);
    ExAcquireResourceSharedLite(&Resource, TRUE);
}

START_FAULT(UpgradeResource) {
    ExInitializeResourceLite(&Resource);
    KeEnterCriticalRegion();
    ExAcquireResourceSharedLite(&Resource, TRUE);
    ExAcquireResourceExclusiveLite(&Resource, TRUE);
}

START_FAULT(ReleaseFreeResource) {
    ExInitializeResourceLite(&Resource);
    ExReleaseResourceLite(&Resource);
}

START_FAULT(ReleaseFreeRundown) {
    EX_RUNDOWN_REF rundown;
    ExInitializeRundownProtection(&rundown);
    ExReleaseRundownProtection(&rundown);
}

START_FAULT(OverfillSemaphore) {
    KSEMAPHORE semaphore;
    KeInitializeSemaphore(&semaphore, 1, 1);
    KeReleaseSemaphore(&semaphore, 0, 1, FALSE);
}

START_FAULT(MoveEvent) {
    KEVENT copy = Device->Done;
    KeSetEvent(&copy, 0, FALSE);
}

START_FAULT(WaitForever) { Wait(&Device->Done, NULL); }

UNLOAD_FAULT(SleepForever) {
    for (;;)
        KeDelayExecutionThread(KernelMode, FALSE, SECONDS(1));
}

/* The thread that starts the device waits for this one, so the stop must show both. */
WORK_FAULT(Deadlock) { Wait(&DeviceOf(Object)->Done, NULL); }

START_FAULT(StallForever) {
    for (;;)
        KeStallExecutionProcessor(50);
}

START_FAULT(SpinForever) {
    while (*(volatile BOOLEAN *)&Device->Awake) {}
}

/* Stays just within a DPC's limit, which spares the test most of the single steps. */
static void Stall(void) {
    for (int round = 0; round < 19; round++)
        KeStallExecutionProcessor(50);
    KeStallExecutionProcessor(40);
}

static void Idle(void) {
    for (;;) {}
}

/* Stops at a jump, which the walk of the stack must not take for a tail call. */
DPC_FAULT(SpinInDpc) {
    Stall();
    Idle();
}

START_FAULT(StallTooLong) { KeStallExecutionProcessor(1000); }

START_FAULT(StayRaised) {
    KeAcquireSpinLock(&First, &Irql);
    for (;;)
        KeStallExecutionProcessor(50);
}

DPC_FAULT(CopyInDpc) {
    char *buffer = Allocate(2 << 20);
    for (int round = 0; round < 16; round++)
        memcpy(buffer, buffer + (1 << 20), 1 << 20);
}

DPC_FAULT(ComputeInDpc) {
    Stall();
    for (volatile int round = 0; round < 100000; round++) {}
}

static void Descend(DEVICE *Device, int Depth) {
    volatile char frame[2048];
    frame[0] = 0;
    Depth ? Descend(Device, Depth - 1) : KeClearEvent(&Device->Done);
}

START_FAULT(RecurseDeeply) { Descend(Device, 6); }

static void Leaf(void) {
    volatile char frame[13 << 10];
    frame[0] = 0;
}

UNLOAD_FAULT(CallDeepLeaf) { Leaf(); }
