use std::{fmt, io};

use ibbus::{Status, upper::RejectReason, user::USER_ERROR_BASE};

/// The outcome of a call.
pub type Result<T = ()> = std::result::Result<T, Error>;

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// No started HCA has that number.
    NoAdapter,
    /// The drivers or the fabric refused.
    Status(Status),
    /// The peer refused a connection, for this reason and with this private data.
    Rejected(RejectReason, Vec<u8>),
    /// Windows refused, with this error code.
    System(u32),
}

impl Error {
    /// From the error code of an IOCTL.
    #[doc(hidden)]
    pub fn from_code(code: u32) -> Self {
        match code.checked_sub(USER_ERROR_BASE) {
            Some(status @ 1..=0xffff) => Self::Status(Status(status)),
            _ => Self::System(code),
        }
    }

    /// For the data path, which has only statuses.
    pub(crate) fn status(&self) -> Status {
        if let Self::Status(status) = *self { status } else { Status::DEVICE_ERROR }
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        Self::Status(status)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoAdapter => f.write_str("there is no such InfiniBand adapter"),
            Self::Status(status) => status.fmt(f),
            Self::Rejected(reason, _) => write!(f, "the peer refused the connection: {reason:?}"),
            Self::System(code) if cfg!(windows) => {
                io::Error::from_raw_os_error(code.cast_signed()).fmt(f)
            }
            Self::System(code) => write!(f, "Windows error {code:#x}"),
        }
    }
}

impl std::error::Error for Error {}
