//! What every area uses.

use ribs_wdk_abi::{assert_layout, constants};

pub type BOOLEAN = u8;
pub type HANDLE = usize;
pub type NTSTATUS = i32;

constants! {
    pub u8: PASSIVE_LEVEL, APC_LEVEL, DISPATCH_LEVEL, HIGH_LEVEL, KernelMode, UserMode;
    pub usize: PAGE_SIZE;
    pub NTSTATUS: STATUS_SUCCESS, STATUS_TIMEOUT, STATUS_ACCESS_DENIED, STATUS_BUFFER_TOO_SMALL,
        STATUS_INSUFFICIENT_RESOURCES, STATUS_INVALID_PARAMETER, STATUS_NOT_FOUND,
        STATUS_NOT_SUPPORTED, STATUS_OBJECT_TYPE_MISMATCH;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct LIST_ENTRY {
    pub Flink: *mut LIST_ENTRY,
    pub Blink: *mut LIST_ENTRY,
}
assert_layout!(LIST_ENTRY { Flink, Blink });

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct UNICODE_STRING {
    pub Length: u16,
    pub MaximumLength: u16,
    pub Buffer: *mut u16,
}
assert_layout!(UNICODE_STRING { Length, MaximumLength, Buffer });

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ANSI_STRING {
    pub Length: u16,
    pub MaximumLength: u16,
    pub Buffer: *mut u8,
}
assert_layout!(ANSI_STRING { Length, MaximumLength, Buffer });

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PROCESSOR_NUMBER {
    pub Group: u16,
    pub Number: u8,
    pub Reserved: u8,
}
assert_layout!(PROCESSOR_NUMBER { Group, Number, Reserved });
