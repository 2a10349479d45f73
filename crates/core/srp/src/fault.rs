use ibbus::{Status, upper::RejectReason};
use ribs_wire::srp::{LoginRejection, ResponseCode};

/// Why a login failed, or a channel ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("there is no path to it: {0}")]
    NoPath(Status),
    #[error("it rejects the login: {0}")]
    LoginRejected(LoginRejection),
    #[error("it rejects the connection: {0:?}")]
    ConnectionRejected(RejectReason),
    #[error("it lacks {0}")]
    Lacks(&'static str),
    #[error("it has sent {0}")]
    Malformed(&'static str),
    #[error("it has logged out, with reason {0:#x}")]
    LoggedOut(u32),
    #[error("it has disconnected")]
    Disconnected,
    #[error("it has not answered a request for task management")]
    ManagementTimedOut,
    #[error("it refuses task management: {0:?}")]
    ManagementRefused(ResponseCode),
    #[error("Windows has asked for a reset")]
    Reset,
    #[error("the connection has failed: {0:?}")]
    Completion(ibbus::verbs::CompletionStatus),
    #[error("{0}")]
    Local(#[from] Status),
}
