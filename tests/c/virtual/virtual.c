/* A virtual miniport that takes every write, and commits the fault that the name of its service
   gives. */
#include "virtual.h"

#define FAULT(Name) Is(L"" #Name)

static WCHAR Fault[40];
/* The command that it has not completed. */
static SRB *Kept;

static BOOLEAN Is(const WCHAR *Name) {
    const WCHAR *fault = Fault;
    while (*Name && *Name == *fault)
        Name++, fault++;
    return *Name == *fault;
}

static void Complete(void *Extension, SRB *Srb, UCHAR Status) {
    Srb->SrbStatus = Status;
    StorPortNotification(RequestComplete, Extension, Srb);
}

static BOOLEAN Succeed(void *Extension) { return TRUE; }

static ULONG FindAdapter(void *Extension, void *Pdo, void *Fdo, void *Lower, void *Arguments,
                         PORT_CONFIGURATION *Configuration) {
    Configuration->VirtualDevice = !FAULT(ForgetVirtualDevice);
    if (FAULT(ChangePresetConfiguration))
        Configuration->Master = FALSE;
    if (FAULT(ContradictQueueLimits))
        Configuration->MaxNumberOfIO = 16;
    return 1;
}

static ULONG AdapterControl(void *Extension, ULONG Type, CONTROL_TYPE_LIST *List) {
    if (Type == ScsiQuerySupportedControlTypes) {
        List->Supported[ScsiStopAdapter] = TRUE;
        List->Supported[ScsiRestartAdapter] = !FAULT(OmitRestartControl);
    }
    if (Type == ScsiStopAdapter && FAULT(AllocateInStopControl))
        ExAllocatePoolWithTag((POOL_TYPE)512, 1, 'rotS');
    if (FAULT(InitializePassivelyLate))
        StorPortNotification(EnablePassiveInitialization, Extension, Succeed, &(LONG){0});
    return FAULT(FailAdapterControl);
}

static void Execute(void *Extension, SRB *Srb) {
    UCHAR status = SUCCESS;
    if (FAULT(CompleteWithoutStatus))
        status = PENDING;
    if (FAULT(FreezeQueue))
        status |= QUEUE_FROZEN;
    if (FAULT(SucceedWithCheckCondition))
        Srb->ScsiStatus = 2;
    if (FAULT(ReportTooMuchData))
        Srb->DataTransferLength++;
    if (FAULT(ReportTooMuchSense))
        Srb->SenseInfoBufferLength++;
    if (FAULT(ShortenBusyRequest))
        status = BUSY, Srb->DataTransferLength = 0;
    if (FAULT(WriteBesideData))
        Srb->DataBuffer[Srb->DataTransferLength] = 0;
    if (FAULT(ChangeWrittenData))
        Srb->DataBuffer[0] ^= 1;
    Complete(FAULT(NameOtherExtension) ? Srb : Extension, Srb, status);
    if (FAULT(CompleteSrbTwice))
        StorPortNotification(RequestComplete, Extension, Srb);
    if (FAULT(ReadCompletedSrb))
        Fault[0] = Srb->SrbStatus;
}

/* It keeps a command that has no data until a reset. */
static BOOLEAN StartIo(void *Extension, SRB *Srb) {
    if (Srb->Function == EXECUTE_SCSI && Srb->DataTransferLength) {
        Execute(Extension, Srb);
    } else if (Srb->Function == EXECUTE_SCSI) {
        Kept = Srb;
    } else if (Kept && (FAULT(FeignBusReset) || FAULT(KeepSrbForever))) {
        Complete(Extension, Srb, ERROR);
    } else {
        if (Srb->Function == RESET_LOGICAL_UNIT && !FAULT(FeignUnitReset))
            Complete(Extension, Kept, BUS_RESET), Kept = NULL;
        Complete(Extension, Srb, SUCCESS);
    }
    return !FAULT(RefuseSrb);
}

static BOOLEAN ResetBus(void *Extension, ULONG Path) { return FAULT(FeignBusReset); }

NTSTATUS DriverEntry(PDRIVER_OBJECT Driver, PUNICODE_STRING Path) {
    const WCHAR *end = Path->Buffer + Path->Length / sizeof(WCHAR), *name = end;
    while (name[-1] != L'\\')
        name--;
    for (ULONG index = 0; index + 1 < RTL_NUMBER_OF(Fault) && name + index < end; index++)
        Fault[index] = name[index];

    INITIALIZATION_DATA data = {
        sizeof data, .Initialize = Succeed, .StartIo = StartIo, .FindAdapter = FindAdapter,
        .ResetBus = ResetBus, .AdapterControl = AdapterControl, .FreeAdapterResources = Succeed,
        .NeedPhysicalAddresses = TRUE, .TaggedQueuing = TRUE, .AutoRequestSense = TRUE,
        .MultipleRequestPerLu = TRUE, .FeatureSupport = 1,
        .BuildIo = FAULT(OfferBuildIo) ? StartIo : NULL,
    };
    return StorPortInitialize(Driver, Path, &data, NULL);
}
