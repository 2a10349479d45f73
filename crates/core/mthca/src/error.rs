use alloc::collections::TryReserveError;

use ibbus::Status;
use log::Level;
use ribs_infinihost::{
    cmd::{self, Opcode},
    query::FirmwareVersion,
};

use crate::eq::Delivery;

/// Why the card could not be started, or a verb failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Status(#[from] Status),
    #[error("the card does not answer: its registers read as all ones")]
    Gone,
    #[error("cannot map BAR {0}: {1}")]
    Unmapped(u8, Status),
    #[error("cannot connect the card's interrupt: {0}")]
    Unconnected(Status),
    #[error("PCI device {vendor:04x}:{device:04x} is not a mem-free InfiniHost III")]
    UnknownCard { vendor: u16, device: u16 },
    #[error("firmware {found} is too old: this card needs {needed} or later")]
    OldFirmware { found: FirmwareVersion, needed: FirmwareVersion },
    #[error("the card reports {0} that this driver cannot work with")]
    Unusable(&'static str),
    #[error("the firmware refused {opcode:?} with {status:?}")]
    Refused { opcode: Opcode, status: cmd::Status },
    #[error("the firmware did not finish {0:?} in time")]
    Timeout(Opcode),
    #[error("the card reported a catastrophic {0} error")]
    Catastrophic(&'static str),
    #[error("the card reported nonsense: {0}")]
    Nonsense(&'static str),
    #[error("interrupts have stopped: the card queued an event, but {0}")]
    NoInterrupt(Delivery),
    #[error("an event queue overflowed")]
    EventsLost,
    #[error("the interrupt test failed: the card queued an event, but {0}")]
    InterruptTest(Delivery),
    #[error("the doorbell test failed: writes to BAR 2 do not reach the card")]
    NoDoorbell,
    #[error("the completion test failed: the card did not flush a receive")]
    NoCompletion,
}

impl From<TryReserveError> for Error {
    fn from(_: TryReserveError) -> Self {
        Status::NO_MEMORY.into()
    }
}

impl Error {
    /// A status says less than an error does, so what the firmware refused is logged here.
    pub(crate) fn logged_at(self, level: Level) -> Status {
        match self {
            Self::Status(status) => status,
            // A failure has moved the QP since the driver last did.
            Self::Refused { status: cmd::Status::BAD_QP_STATE, .. } => Status::INVALID_STATE,
            Self::Refused { .. } => {
                log::log!(level, "{self}");
                Status::DEVICE_ERROR
            }
            _ => Status::DEVICE_ERROR,
        }
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        error.logged_at(Level::Warn)
    }
}
