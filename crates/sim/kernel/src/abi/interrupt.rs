//! Connecting interrupts.

use ribs_wdk_abi::{assert_layout, constants};

use super::BOOLEAN;

constants! {
    pub u32: CONNECT_FULLY_SPECIFIED, CONNECT_FULLY_SPECIFIED_GROUP, CONNECT_LINE_BASED,
        CONNECT_MESSAGE_BASED, LevelSensitive, Latched;
}

/// A line's service routine takes only the first two arguments, and ignores the third.
pub type KMESSAGE_SERVICE_ROUTINE = unsafe extern "win64" fn(*mut u8, usize, u32) -> BOOLEAN;

/// `IO_CONNECT_INTERRUPT_PARAMETERS`, with the member of its union that `Version` selects.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ConnectParameters<T> {
    pub Version: u32,
    pub parameters: T,
}
assert_layout!(ConnectParameters<FullySpecified> as "IO_CONNECT_INTERRUPT_PARAMETERS" {
    Version, parameters as "FullySpecified"
});
assert_layout!(ConnectParameters<LineBased> as "IO_CONNECT_INTERRUPT_PARAMETERS" {
    parameters as "LineBased", ..
});
assert_layout!(ConnectParameters<MessageBased> as "IO_CONNECT_INTERRUPT_PARAMETERS" {
    parameters as "MessageBased", ..
});

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct FullySpecified {
    pub PhysicalDeviceObject: usize,
    pub InterruptObject: *mut *mut u8,
    pub ServiceRoutine: Option<KMESSAGE_SERVICE_ROUTINE>,
    pub ServiceContext: usize,
    pub SpinLock: *mut usize,
    pub SynchronizeIrql: u8,
    pub FloatingSave: BOOLEAN,
    pub ShareVector: BOOLEAN,
    pub Vector: u32,
    pub Irql: u8,
    pub InterruptMode: u32,
    pub ProcessorEnableMask: u64,
    pub Group: u16,
}
assert_layout!(FullySpecified as "IO_CONNECT_INTERRUPT_FULLY_SPECIFIED_PARAMETERS" {
    PhysicalDeviceObject, InterruptObject, ServiceRoutine, ServiceContext, SpinLock,
    SynchronizeIrql, Vector, Irql, InterruptMode, ProcessorEnableMask
});

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct LineBased {
    pub PhysicalDeviceObject: usize,
    pub InterruptObject: *mut *mut u8,
    pub ServiceRoutine: Option<KMESSAGE_SERVICE_ROUTINE>,
    pub ServiceContext: usize,
    pub SpinLock: *mut usize,
    pub SynchronizeIrql: u8,
    pub FloatingSave: BOOLEAN,
}
assert_layout!(LineBased as "IO_CONNECT_INTERRUPT_LINE_BASED_PARAMETERS" {
    PhysicalDeviceObject, InterruptObject, ServiceRoutine, ServiceContext, SpinLock, SynchronizeIrql
});

/// Begins as [`LineBased`] does.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct MessageBased {
    pub common: LineBased,
    pub FallBackServiceRoutine: Option<KMESSAGE_SERVICE_ROUTINE>,
}
assert_layout!(MessageBased as "IO_CONNECT_INTERRUPT_MESSAGE_BASED_PARAMETERS" {
    common.PhysicalDeviceObject as "PhysicalDeviceObject",
    common.InterruptObject as "ConnectionContext",
    common.ServiceRoutine as "MessageServiceRoutine",
    common.ServiceContext as "ServiceContext",
    common.SpinLock as "SpinLock",
    common.SynchronizeIrql as "SynchronizeIrql",
    FallBackServiceRoutine,
});

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct IO_DISCONNECT_INTERRUPT_PARAMETERS {
    pub Version: u32,
    pub ConnectionContext: *mut u8,
}
assert_layout!(IO_DISCONNECT_INTERRUPT_PARAMETERS { Version, ConnectionContext });

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct IO_INTERRUPT_MESSAGE_INFO {
    pub UnifiedIrql: u8,
    pub MessageCount: u32,
    pub MessageInfo: [IO_INTERRUPT_MESSAGE_INFO_ENTRY; 1],
}
assert_layout!(IO_INTERRUPT_MESSAGE_INFO { UnifiedIrql, MessageCount, MessageInfo });

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct IO_INTERRUPT_MESSAGE_INFO_ENTRY {
    pub MessageAddress: u64,
    pub TargetProcessorSet: u64,
    pub InterruptObject: *mut u8,
    pub MessageData: u32,
    pub Vector: u32,
    pub Irql: u8,
    pub Mode: u32,
    pub Polarity: u32,
}
assert_layout!(IO_INTERRUPT_MESSAGE_INFO_ENTRY {
    MessageAddress,
    TargetProcessorSet,
    InterruptObject,
    MessageData,
    Vector,
    Irql,
    Mode,
    Polarity,
});
