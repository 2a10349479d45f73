use alloc::collections::TryReserveError;
use core::fmt;

/// The outcome of a call in Rust. The error is never [`Status::SUCCESS`].
pub type Result<T = ()> = core::result::Result<T, Status>;

macro_rules! statuses {
    ($($name:ident = $value:literal, $text:literal;)+) => {
        open_enum! {
            /// The outcome of a call across either edge, or of an IOCTL.
            #[must_use]
            Status(u32) { $(#[doc = $text] $name = $value,)+ }
        }

        impl fmt::Display for Status {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match *self {
                    $(Self::$name => f.write_str($text),)+
                    Self(value) => write!(f, "status {value}"),
                }
            }
        }
    };
}

statuses! {
    SUCCESS = 0, "success";
    PENDING = 1, "a callback will follow";
    INVALID_PARAMETER = 2, "a parameter is not valid";
    INVALID_STATE = 3, "the object's state does not allow this";
    UNSUPPORTED = 4, "the HCA does not support this";
    UNKNOWN_VERSION = 5, "the table's version is unknown";
    NO_MEMORY = 6, "out of memory";
    LIMIT_REACHED = 7, "a limit of the HCA or the bus driver is reached";
    BUSY = 8, "the resource is in use";
    QUEUE_FULL = 9, "the work queue is full";
    NOT_FOUND = 10, "there is no such record";
    REJECTED = 11, "the peer or the subnet administrator rejected the request";
    TIMEOUT = 12, "no answer came in time";
    CANCELLED = 13, "the request was cancelled";
    PORT_NOT_ACTIVE = 14, "the port is not active";
    DEVICE_ERROR = 15, "the HCA reported an error";
    LOST = 16, "the HCA was reset, powered down or removed";
    WOULD_BOUNCE = 17, "the system would give the HCA a copy of the memory, not the memory itself";
    STALE = 18, "the connection's peer has restarted, or its port's address has changed";
    ABORTED = 19, "the transfer was broken off";
    ACCESS_DENIED = 20, "only an administrator may do this";
    QUOTA_EXCEEDED = 21, "the program's quota of objects or memory is used up";
    INVALID_HANDLE = 22, "the handle names no object of that kind in this open";
    BAD_ADDRESS = 23, "the memory is not the program's, or is read-only";
    SHORT_BUFFER = 24, "the input or the room for the output is too short";
}

impl Status {
    /// `Ok` for [`Self::SUCCESS`], and otherwise this status as the error.
    #[inline]
    pub fn ok(self) -> Result {
        if self == Self::SUCCESS { Ok(()) } else { Err(self) }
    }
}

impl core::error::Error for Status {}

impl From<Result> for Status {
    #[inline]
    fn from(result: Result) -> Self {
        result.err().unwrap_or(Self::SUCCESS)
    }
}

impl From<TryReserveError> for Status {
    fn from(_: TryReserveError) -> Self {
        Self::NO_MEMORY
    }
}

/// Moves `value` to the heap.
#[inline]
pub fn boxed<T>(value: T) -> Result<alloc::boxed::Box<T>> {
    trybox::or_drop(value).map_err(|_| Status::NO_MEMORY)
}

/// Moves `value` to the heap, with a reference count.
#[inline]
pub fn shared<T>(value: T) -> Result<triomphe::Arc<T>> {
    triomphe::Arc::try_new(value).map_err(|_| Status::NO_MEMORY)
}

/// Runs a call that fills in a value when it succeeds.
pub(crate) fn output<T: Default>(call: impl FnOnce(&mut T) -> Status) -> Result<T> {
    let mut value = T::default();
    call(&mut value).ok().map(|()| value)
}
