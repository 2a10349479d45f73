/* A function driver for a PCI card, with one child, that commits the fault that its Fault setting
   names. A fault is a function of that name, which takes the place of one of the sound routines. */
#pragma once
#include <ddk/wdm.h>
#include <ddk/csq.h>

#define TAG 'tluF'
#define NX_POOL ((POOL_TYPE)512)
#define SECONDS(count) (&(LARGE_INTEGER){.QuadPart = -10000000LL * (count)})
#define CHECK(holds) ((holds) ? (void)0 : KeBugCheckEx(0xE2, __LINE__, 0, 0, 0))

/* The card's registers, by index, and its commands. */
enum { ADDRESS_LOW, ADDRESS_HIGH, LENGTH, COMMAND, ASSERTED };
enum { READ_MEMORY = 1, WRITE_MEMORY, CLEAR_INTERRUPT, RESET };

typedef struct {
    PDEVICE_OBJECT Self, Lower, Pdo, Child;
    IO_REMOVE_LOCK Lock;
    UNICODE_STRING Interface;
    PHYSICAL_ADDRESS Bar;
    volatile ULONG *Registers;
    PDMA_ADAPTER Adapter;
    PKINTERRUPT Interrupt;
    BOOLEAN Awake;
    KDPC Dpc;
    KEVENT Done;
} DEVICE;

typedef enum {
    AT_START, AT_ADD, PNP, POWER, CONTROL, COMPLETION, CANCEL, DPC, ISR, WORK, UNLOAD, SERVER, SERVER_UNLOAD
} ROLE;

typedef struct __attribute__((aligned(32))) {
    const WCHAR *Name;
    ROLE Role;
    void *Routine;
} FAULT;

/* The linker gathers these into one table. */
#define DEFINE(Role, Name, Result, ...)                                                            \
    static Result Name(__VA_ARGS__);                                                               \
    __attribute__((section(".faults$m"), used)) const FAULT Name##Entry = {L"" #Name, Role, Name}; \
    static Result Name(__VA_ARGS__)

#define START_FAULT(Name) DEFINE(AT_START, Name, void, DEVICE *Device)
#define ADD_FAULT(Name) DEFINE(AT_ADD, Name, void, DEVICE *Device)
#define PNP_FAULT(Name) DEFINE(PNP, Name, NTSTATUS, PDEVICE_OBJECT Object, PIRP Irp)
#define POWER_FAULT(Name) DEFINE(POWER, Name, NTSTATUS, PDEVICE_OBJECT Object, PIRP Irp)
#define CONTROL_FAULT(Name) DEFINE(CONTROL, Name, NTSTATUS, PDEVICE_OBJECT Object, PIRP Irp)
#define COMPLETION_FAULT(Name) DEFINE(COMPLETION, Name, NTSTATUS, PDEVICE_OBJECT Object, PIRP Irp, PVOID Context)
#define CANCEL_FAULT(Name) DEFINE(CANCEL, Name, void, PDEVICE_OBJECT Object, PIRP Irp)
#define DPC_FAULT(Name) DEFINE(DPC, Name, void, PKDPC Dpc, DEVICE *Device, PVOID A, PVOID B)
#define ISR_FAULT(Name) DEFINE(ISR, Name, BOOLEAN, PKINTERRUPT Interrupt, DEVICE *Device)
#define WORK_FAULT(Name) DEFINE(WORK, Name, void, PDEVICE_OBJECT Object, PVOID Context)
#define UNLOAD_FAULT(Name) DEFINE(UNLOAD, Name, void, PDRIVER_OBJECT Driver)
/* Only with one of these does the driver serve programs. */
#define SOUND_SERVER(Name) DEFINE(SERVER, Name, NTSTATUS, PDEVICE_OBJECT Object, PIRP Irp)
#define SERVER_FAULT(Name) SOUND_SERVER(Name)
#define SERVER_UNLOAD_FAULT(Name) DEFINE(SERVER_UNLOAD, Name, void, PDRIVER_OBJECT Driver)

/* The chosen fault if it has this role, and otherwise the sound routine. */
void *Routine(ROLE Role, void *Sound);

/* Null for the child. */
static inline DEVICE *DeviceOf(PDEVICE_OBJECT Object) { return Object->DeviceExtension; }
static inline PIO_STACK_LOCATION Current(PIRP Irp) { return IoGetCurrentIrpStackLocation(Irp); }
static inline void *Allocate(SIZE_T Size) { return ExAllocatePoolWithTag(NX_POOL, Size, TAG); }
static inline NTSTATUS Wait(void *Object, PLARGE_INTEGER Timeout) {
    return KeWaitForSingleObject(Object, Executive, KernelMode, FALSE, Timeout);
}

/* driver.c */
DRIVER_DISPATCH Pnp, Power;
NTSTATUS Complete(PIRP Irp, NTSTATUS Status);
NTSTATUS PassDown(PDEVICE_OBJECT Object, PIRP Irp);
NTSTATUS Answer(PIRP Irp, const void *Bytes, SIZE_T Size);
PDEVICE_OBJECT CreateChild(PDRIVER_OBJECT Driver);
NTSTATUS Report(PDEVICE_OBJECT Object, PIRP Irp, ULONG Count, PDEVICE_OBJECT *Children);

/* card.c */
void StartCard(DEVICE *Device, PCM_RESOURCE_LIST Resources);
void StopCard(DEVICE *Device);
void SetAwake(DEVICE *Device, BOOLEAN Awake);
void Connect(DEVICE *Device);
void Disconnect(DEVICE *Device);
PMDL Describe(void *Buffer, ULONG Length);
PSCATTER_GATHER_LIST Map(DEVICE *Device, PMDL Mdl, BOOLEAN ToDevice);
void Unmap(DEVICE *Device, PSCATTER_GATHER_LIST List, BOOLEAN ToDevice);
void Transfer(DEVICE *Device, ULONG Command, PHYSICAL_ADDRESS Address, ULONG Length);

/* programs.c */
void StartServing(DEVICE *Device);
void StopServing(void);
void RevokeViews(void);

/* sound.c */
DRIVER_DISPATCH Control;
DRIVER_CANCEL Cancel;
IO_COMPLETION_ROUTINE Keep;
void UseTheKernel(DEVICE *Device);
