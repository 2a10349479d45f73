//! `NTSTATUS`.

use core::fmt;

use ibbus::Status;

use crate::nt;

ribs_wdk_abi::constants! {
    i32: STATUS_INVALID_PARAMETER, STATUS_INVALID_DEVICE_STATE, STATUS_REVISION_MISMATCH,
        STATUS_DEVICE_BUSY, STATUS_IO_TIMEOUT, STATUS_CANCELLED, STATUS_DEVICE_NOT_READY,
        STATUS_IO_DEVICE_ERROR, STATUS_UNSUCCESSFUL, STATUS_NO_MEMORY, STATUS_WORKING_SET_QUOTA;
}

/// A kernel status code.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct NtStatus(pub i32);

impl NtStatus {
    /// `NT_SUCCESS`, by which a warning is a failure.
    pub fn ok(self) -> crate::Result {
        if wdk::nt_success(self.0) { Ok(()) } else { Err(self) }
    }

    /// Whether memory, or a quota of it, has run out.
    pub fn is_lack_of_resources(self) -> bool {
        self == nt::NO_MEMORY || [STATUS_NO_MEMORY, STATUS_WORKING_SET_QUOTA].contains(&self.0)
    }
}

/// Never `STATUS_NOT_SUPPORTED`, with which no driver may fail a PnP request.
impl From<Status> for NtStatus {
    fn from(status: Status) -> Self {
        Self(match status {
            Status::INVALID_PARAMETER => STATUS_INVALID_PARAMETER,
            Status::INVALID_STATE => STATUS_INVALID_DEVICE_STATE,
            Status::UNSUPPORTED => nt::STATUS_INVALID_DEVICE_REQUEST,
            Status::UNKNOWN_VERSION => STATUS_REVISION_MISMATCH,
            Status::NO_MEMORY | Status::LIMIT_REACHED => nt::STATUS_INSUFFICIENT_RESOURCES,
            Status::BUSY | Status::QUEUE_FULL => STATUS_DEVICE_BUSY,
            Status::TIMEOUT => STATUS_IO_TIMEOUT,
            Status::CANCELLED => STATUS_CANCELLED,
            Status::PORT_NOT_ACTIVE | Status::LOST => STATUS_DEVICE_NOT_READY,
            Status::DEVICE_ERROR => STATUS_IO_DEVICE_ERROR,
            _ => STATUS_UNSUCCESSFUL,
        })
    }
}

impl fmt::Display for NtStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            nt::NO_MEMORY => f.write_str("insufficient resources"),
            Self(code) => write!(f, "NTSTATUS {code:#010x}"),
        }
    }
}

impl fmt::Debug for NtStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
