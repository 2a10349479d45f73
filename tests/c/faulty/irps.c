/* Faults of IRPs, remove locks, Plug and Play and power. */
#include "faulty.h"

CONTROL_FAULT(CompleteTwice) {
    Complete(Irp, STATUS_SUCCESS);
    IoCompleteRequest(Irp, IO_NO_INCREMENT);
    return STATUS_SUCCESS;
}

CONTROL_FAULT(ReadCompletedIrp) {
    Complete(Irp, STATUS_SUCCESS);
    return Irp->IoStatus.Status;
}

CONTROL_FAULT(PendUnmarked) {
    Complete(Irp, STATUS_SUCCESS);
    return STATUS_PENDING;
}

CONTROL_FAULT(MarkWithoutPending) {
    IoMarkIrpPending(Irp);
    return Complete(Irp, STATUS_SUCCESS);
}

CONTROL_FAULT(ForgetToComplete) { return STATUS_SUCCESS; }

CONTROL_FAULT(ReturnOtherStatus) {
    Complete(Irp, STATUS_UNSUCCESSFUL);
    return STATUS_SUCCESS;
}

CONTROL_FAULT(CompleteAsPending) { return Complete(Irp, STATUS_PENDING); }

CONTROL_FAULT(CompleteAfterSkipping) {
    IoSkipCurrentIrpStackLocation(Irp);
    return Complete(Irp, STATUS_SUCCESS);
}

CONTROL_FAULT(CopyWholeLocation) {
    *IoGetNextIrpStackLocation(Irp) = *Current(Irp);
    return IoCallDriver(DeviceOf(Object)->Lower, Irp);
}

START_FAULT(RunOutOfLocations) {
    PIRP irp = IoAllocateIrp(1, FALSE);
    IoSetNextIrpStackLocation(irp);
    IoCallDriver(Device->Lower, irp);
}

CONTROL_FAULT(FreeSystemIrp) {
    IoFreeIrp(Irp);
    return STATUS_SUCCESS;
}

START_FAULT(LeakIrp) { IoAllocateIrp(1, FALSE); }

/* The bus driver pends about half of its requests. */
PNP_FAULT(CompleteIrpHeldBelow) {
    KIRQL irql;
    NTSTATUS status = Pnp(Object, Irp);
    if (status == STATUS_PENDING) {
        KeRaiseIrql(DISPATCH_LEVEL, &irql);
        IoCompleteRequest(Irp, IO_NO_INCREMENT);
    }
    return status;
}

CONTROL_FAULT(CompleteCancellable) {
    (void)IoSetCancelRoutine(Irp, Cancel);
    return Complete(Irp, STATUS_SUCCESS);
}

CONTROL_FAULT(PassCancellable) {
    (void)IoSetCancelRoutine(Irp, Cancel);
    return PassDown(Object, Irp);
}

CANCEL_FAULT(KeepCancelLock) {}

CANCEL_FAULT(CompleteUnderCancelLock) { Complete(Irp, STATUS_CANCELLED); }

CANCEL_FAULT(ReleaseCancelLockRaised) { IoReleaseCancelSpinLock(DISPATCH_LEVEL); }

START_FAULT(CancelCompletedIrp) {
    PIRP irp = IoAllocateIrp(Device->Self->StackSize, FALSE);
    IoSetCompletionRoutine(irp, Keep, NULL, TRUE, TRUE, TRUE);
    IoCallDriver(Device->Self, irp);
    (void)IoSetCancelRoutine(irp, Cancel);
    IoCancelIrp(irp);
}

START_FAULT(LeakRemoveLock) { IoAcquireRemoveLock(&Device->Lock, Device); }

START_FAULT(ReleaseUnderOtherTag) { IoReleaseRemoveLock(&Device->Lock, Device); }

START_FAULT(InitializeRemoveLockAgain) { IoInitializeRemoveLock(&Device->Lock, TAG, 0, 0); }

START_FAULT(FreeHeldRemoveLock) {
    PIO_REMOVE_LOCK lock = Allocate(sizeof *lock);
    IoInitializeRemoveLock(lock, TAG, 0, 0);
    IoAcquireRemoveLock(lock, NULL);
    ExFreePool(lock);
}

ADD_FAULT(AddDeviceStillInitializing) { Device->Self->Flags |= DO_POWER_PAGABLE; }

ADD_FAULT(AddDeviceNotPageable) { Device->Self->Flags &= ~DO_DEVICE_INITIALIZING; }

/* Whether this is that request, to the card's device. */
static BOOLEAN Is(PDEVICE_OBJECT Object, PIRP Irp, UCHAR Minor) {
    return DeviceOf(Object) && Current(Irp)->MinorFunction == Minor;
}

static NTSTATUS Hold(PIRP Irp) {
    IoMarkIrpPending(Irp);
    return STATUS_PENDING;
}

PNP_FAULT(HoldPnpIrp) { return Hold(Irp); }

PNP_FAULT(SwallowStart) {
    return Is(Object, Irp, IRP_MN_START_DEVICE) ? Complete(Irp, STATUS_SUCCESS) : Pnp(Object, Irp);
}

PNP_FAULT(FailStop) {
    return Is(Object, Irp, IRP_MN_STOP_DEVICE) ? Complete(Irp, STATUS_UNSUCCESSFUL) : Pnp(Object, Irp);
}

PNP_FAULT(FailAndPassDown) {
    Irp->IoStatus.Status = STATUS_UNSUCCESSFUL;
    return PassDown(Object, Irp);
}

PNP_FAULT(StayAttached) {
    return Is(Object, Irp, IRP_MN_REMOVE_DEVICE) ? PassDown(Object, Irp) : Pnp(Object, Irp);
}

PNP_FAULT(DetachAtSurpriseRemoval) {
    BOOLEAN detach = Is(Object, Irp, IRP_MN_SURPRISE_REMOVAL);
    NTSTATUS status = Pnp(Object, Irp);
    if (detach)
        IoDetachDevice(DeviceOf(Object)->Lower);
    return status;
}

START_FAULT(DeleteWhileAttached) { IoDeleteDevice(Device->Self); }

START_FAULT(SendReservedRequest) {
    PIRP irp = IoAllocateIrp(Device->Lower->StackSize, FALSE);
    IoGetNextIrpStackLocation(irp)->MajorFunction = IRP_MJ_PNP;
    IoGetNextIrpStackLocation(irp)->MinorFunction = IRP_MN_STOP_DEVICE;
    IoCallDriver(Device->Lower, irp);
}

START_FAULT(InvalidateFunctionDevice) { IoInvalidateDeviceState(Device->Self); }

static NTSTATUS Identify(PDEVICE_OBJECT Object, PIRP Irp, const WCHAR *Id, SIZE_T Size) {
    BOOLEAN asked = !DeviceOf(Object) && Current(Irp)->MinorFunction == IRP_MN_QUERY_ID;
    return asked ? Answer(Irp, Id, Size) : Pnp(Object, Irp);
}

PNP_FAULT(ReportIdWithComma) { return Identify(Object, Irp, L"A\\B,C", 12); }

PNP_FAULT(ReportIdWithSpace) { return Identify(Object, Irp, L"A\\B C", 12); }

PNP_FAULT(ReportUnterminatedId) { return Identify(Object, Irp, L"A\\B", 6); }

static BOOLEAN AsksForChildren(PDEVICE_OBJECT Object, PIRP Irp) {
    return Is(Object, Irp, IRP_MN_QUERY_DEVICE_RELATIONS) &&
           Current(Irp)->Parameters.QueryDeviceRelations.Type == BusRelations;
}

PNP_FAULT(ReportTwins) {
    if (!AsksForChildren(Object, Irp))
        return Pnp(Object, Irp);
    return Report(Object, Irp, 2, (PDEVICE_OBJECT[]){DeviceOf(Object)->Child, CreateChild(Object->DriverObject)});
}

PNP_FAULT(ReportDeletedChild) {
    if (AsksForChildren(Object, Irp)) {
        ObReferenceObject(DeviceOf(Object)->Child);
        IoDeleteDevice(DeviceOf(Object)->Child);
    }
    return Pnp(Object, Irp);
}

POWER_FAULT(HoldPowerIrp) { return Hold(Irp); }

POWER_FAULT(SwallowPowerIrp) { return Complete(Irp, STATUS_SUCCESS); }

static NTSTATUS FailToSet(PDEVICE_OBJECT Object, PIRP Irp, POWER_STATE_TYPE Type) {
    BOOLEAN fail = Is(Object, Irp, IRP_MN_SET_POWER) && Current(Irp)->Parameters.Power.Type == Type;
    return fail ? Complete(Irp, STATUS_UNSUCCESSFUL) : Power(Object, Irp);
}

POWER_FAULT(FailSystemPower) { return FailToSet(Object, Irp, SystemPowerState); }

POWER_FAULT(FailDevicePower) { return FailToSet(Object, Irp, DevicePowerState); }

START_FAULT(AskForPowerIrp) {
    POWER_STATE on = {.DeviceState = PowerDeviceD0};
    PIRP irp;
    PoRequestPowerIrp(Device->Pdo, IRP_MN_SET_POWER, on, NULL, NULL, &irp);
}

PNP_FAULT(RemoveWithPowerRequest) {
    POWER_STATE off = {.DeviceState = PowerDeviceD3};
    if (Is(Object, Irp, IRP_MN_REMOVE_DEVICE)) {
        Object->DriverObject->MajorFunction[IRP_MJ_POWER] = HoldPowerIrp;
        while (PoRequestPowerIrp(Object, IRP_MN_SET_POWER, off, NULL, NULL, NULL) != STATUS_PENDING) {}
    }
    return Pnp(Object, Irp);
}
