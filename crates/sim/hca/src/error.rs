//! The ways in which the card turns work down.

use ribs_infinihost::{cmd::Status, cq::Syndrome};
use ribs_sim_base::pci::DmaFault;

/// Each text says why, for the trace.
#[derive(Debug)]
pub(crate) enum Error {
    /// The command fails.
    Command(Status, String),
    /// The work request fails.
    Work(Syndrome, String),
    /// A real card would hang or corrupt memory.
    Violation(String),
    /// A ring, a record or a doorbell makes no sense. That is a violation in the driver's UAR, but
    /// the card must survive whatever a program writes.
    Garbage(String),
    /// The machine refused an access, which is catastrophic.
    Dma,
}

pub(crate) type Result<T = ()> = std::result::Result<T, Error>;

impl From<DmaFault> for Error {
    fn from(_: DmaFault) -> Self {
        Self::Dma
    }
}

/// An [`Error`]: `error!(Command(BAD_INDEX), "…")`, `error!(Work(LOCAL_LENGTH), "…")`,
/// `error!(Violation, "…")` or `error!(Garbage, "…")`.
macro_rules! error {
    (Command($status:ident), $($why:tt)+) => {
        $crate::error::Error::Command(ribs_infinihost::cmd::Status::$status, format!($($why)+))
    };
    (Work($syndrome:ident), $($why:tt)+) => {
        $crate::error::Error::Work(ribs_infinihost::cq::Syndrome::$syndrome, format!($($why)+))
    };
    ($kind:ident, $($why:tt)+) => {
        $crate::error::Error::$kind(format!($($why)+))
    };
}

/// Returns an [`error!`] unless a condition holds.
macro_rules! require {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            return Err($crate::error::error!($($error)+));
        }
    };
}

pub(crate) use {error, require};
