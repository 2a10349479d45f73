/* A driver that uses the headers' inline functions, and commits the fault that its file is named for. */
#include <ddk/wdm.h>

static const char *const words[] = {"relocated"};
static const char *const *volatile word = words;
static volatile LONG calls;
static FAST_MUTEX mutex;
static KTIMER timer;
static KDPC dpc;
static KEVENT done;
static PVOID pool, thread;

/* What the compiler's stack checks expect of the kit. */
ULONG_PTR __security_cookie = 0x2B992DDFA232;
const struct {
    ULONG size, unused[21];
    ULONG_PTR *cookie;
} _load_config_used = {sizeof _load_config_used, {0}, &__security_cookie};

static void OnTimer(PKDPC self, PVOID context, PVOID first, PVOID second) {
    DbgPrint("DPC at IRQL %d\n", KeGetCurrentIrql());
    KeSetEvent(&done, 0, FALSE);
}

static void Worker(PVOID context) {
    KeWaitForSingleObject(&done, Executive, KernelMode, FALSE, NULL);
    DbgPrint("in a critical region: %d\n", KeAreApcsDisabled());
    ExAcquireFastMutex(&mutex);
    DbgPrint("own thread: %d, IRQL %d\n", KeGetCurrentThread() == thread, KeGetCurrentIrql());
    ExReleaseFastMutex(&mutex);
    PsTerminateSystemThread(STATUS_SUCCESS);
}

static BOOLEAN IsNamed(PDRIVER_OBJECT driver, const WCHAR *name) {
    UNICODE_STRING text;
    RtlInitUnicodeString(&text, name);
    return RtlEqualUnicodeString(&driver->DriverExtension->ServiceKeyName, &text, FALSE);
}

__attribute__((noinline)) static void Misbehave(void) {
    *(volatile LONG *)(ULONG_PTR)calls = 1;
}

/* Holds more blocks than get an inaccessible page, and uses every byte. */
static void Hoard(void) {
    static PVOID blocks[5000];
    for (int index = 0; index < 5000; index++)
        blocks[index] = memset(ExAllocatePoolWithTag(PagedPool, index + 1, 'lpmS'), 1, index + 1);
    for (int index = 0; index < 5000; index++)
        ExFreePool(blocks[index]);
}

static void Unload(PDRIVER_OBJECT driver) {
    KeWaitForSingleObject(thread, Executive, KernelMode, FALSE, NULL);
    ObDereferenceObject(thread);
    KeFlushQueuedDpcs();
    DbgPrint("unloading at %I64u\n", KeQueryInterruptTime());
    if (!IsNamed(driver, L"leak"))
        ExFreePoolWithTag(pool, 'lpmS');
}

NTSTATUS DriverEntry(PDRIVER_OBJECT driver, PUNICODE_STRING path) {
    LARGE_INTEGER due = {.QuadPart = -200000};
    HANDLE handle;
    DbgPrint("%s, call %d, new cookie: %d, %wZ\n", *word, ++calls,
             __security_cookie != 0x2B992DDFA232, &driver->DriverName);
    if (IsNamed(driver, L"refuse"))
        return STATUS_NOT_SUPPORTED;
    ExInitializeFastMutex(&mutex);
    KeInitializeEvent(&done, NotificationEvent, FALSE);
    if (IsNamed(driver, L"null"))
        Misbehave();
    /* The second round gets the memory of the first. */
    for (int round = 0; round < 2 && IsNamed(driver, L"hoard"); round++)
        Hoard();

    pool = ExAllocatePoolWithTag((POOL_TYPE)512 /* NonPagedPoolNx */, 40, 'lpmS');
    PsCreateSystemThread(&handle, THREAD_ALL_ACCESS, NULL, NULL, NULL, Worker, NULL);
    /* mingw-w64 imports PsThreadType itself, where the WDK has a pointer to it. */
    ObReferenceObjectByHandle(handle, SYNCHRONIZE, (PVOID)PsThreadType, KernelMode, &thread, NULL);
    ZwClose(handle);
    KeInitializeTimer(&timer);
    KeInitializeDpc(&dpc, OnTimer, NULL);
    KeSetTimer(&timer, due, &dpc);
    driver->DriverUnload = Unload;
    return STATUS_SUCCESS;
}
