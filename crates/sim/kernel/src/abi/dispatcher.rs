//! Objects that threads wait for, locks and DPCs.

use ribs_wdk_abi::{assert_layout, constants};

use super::LIST_ENTRY;

constants! {
    pub u32: NotificationEvent, SynchronizationEvent, NotificationTimer, SynchronizationTimer;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct DISPATCHER_HEADER {
    pub Type: u8,
    pub Signalling: u8,
    pub Size: u8,
    pub Reserved1: u8,
    pub SignalState: i32,
    pub WaitListHead: LIST_ENTRY,
}
assert_layout!(DISPATCHER_HEADER { Type, Signalling, Size, Reserved1, SignalState, WaitListHead });

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct KEVENT {
    pub Header: DISPATCHER_HEADER,
}
assert_layout!(KEVENT { Header });

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct KSEMAPHORE {
    pub Header: DISPATCHER_HEADER,
    pub Limit: i32,
}
assert_layout!(KSEMAPHORE { Header, Limit });

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct KMUTEX {
    pub Header: DISPATCHER_HEADER,
    pub MutantListEntry: LIST_ENTRY,
    pub OwnerThread: usize,
    pub MutantFlags: u8,
    pub ApcDisable: u8,
}
assert_layout!(KMUTEX { Header, MutantListEntry, OwnerThread, MutantFlags, ApcDisable });

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct FAST_MUTEX {
    pub Count: i32,
    pub Owner: usize,
    pub Contention: u32,
    pub Event: KEVENT,
    pub OldIrql: u32,
}
assert_layout!(FAST_MUTEX { Count, Owner, Contention, Event, OldIrql });

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct KLOCK_QUEUE_HANDLE {
    pub LockQueue: KSPIN_LOCK_QUEUE,
    pub OldIrql: u8,
}
assert_layout!(KLOCK_QUEUE_HANDLE { LockQueue, OldIrql });

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct KSPIN_LOCK_QUEUE {
    pub Next: usize,
    pub Lock: *mut usize,
}
assert_layout!(KSPIN_LOCK_QUEUE { Next, Lock });

pub type KDEFERRED_ROUTINE = unsafe extern "win64" fn(*mut KDPC, usize, usize, usize);

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct KDPC {
    pub Type: u8,
    pub Importance: u8,
    pub Number: u16,
    pub DpcListEntry: usize,
    pub ProcessorHistory: u64,
    pub DeferredRoutine: Option<KDEFERRED_ROUTINE>,
    pub DeferredContext: usize,
    pub SystemArgument1: usize,
    pub SystemArgument2: usize,
    pub DpcData: usize,
}
assert_layout!(KDPC {
    Type,
    Importance,
    Number,
    DeferredRoutine,
    DeferredContext,
    SystemArgument1,
    SystemArgument2,
    DpcData,
});

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct KTIMER {
    pub Header: DISPATCHER_HEADER,
    pub DueTime: u64,
    pub TimerListEntry: LIST_ENTRY,
    pub Dpc: *mut KDPC,
    pub Processor: u16,
    pub TimerType: u16,
    pub Period: u32,
}
assert_layout!(KTIMER { Header, DueTime, TimerListEntry, Dpc, Processor, TimerType, Period });
