/* mingw-w64's ntifs.h, and what wdk-sys gets from the real one but not from that. */
#pragma once

/* ntddk.h and wdm.h both define an enumeration with this tag. */
#define _BUS_QUERY_ID_TYPE

/* Inlines here, and exports that wdk-sys binds in the real WDK. */
#define KeGetCurrentIrql InlineKeGetCurrentIrql
#define KeInitializeSpinLock InlineKeInitializeSpinLock
#define KeLowerIrql InlineKeLowerIrql
#define KfRaiseIrql InlineKfRaiseIrql

#include_next <ntifs.h>

#undef KeGetCurrentIrql
#undef KeInitializeSpinLock
#undef KeLowerIrql
#undef KfRaiseIrql

typedef ULONG64 POOL_FLAGS;

PVOID ExAllocatePool2(POOL_FLAGS Flags, SIZE_T NumberOfBytes, ULONG Tag);
KIRQL KeGetCurrentIrql(VOID);
VOID KeInitializeSpinLock(PKSPIN_LOCK SpinLock);
VOID KeLowerIrql(KIRQL NewIrql);
KIRQL KfRaiseIrql(KIRQL NewIrql);
PVOID MmMapIoSpaceEx(PHYSICAL_ADDRESS PhysicalAddress, SIZE_T NumberOfBytes, ULONG Protect);
