//! Exit codes, and the errors that lead to them.

use std::fmt::Display;

use ribs_user::{Error, Status};

pub type Result<T = (), E = Failure> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Success = 0,
    Failed = 1,
    Usage = 2,
    NoAdapter = 3,
    NotAdministrator = 4,
    NoLink = 5,
}

impl Exit {
    pub const HELP: &str = "\
Exit codes:
  0  Success
  1  The command failed, a test failed, or `doctor` found a problem
  2  Bad usage
  3  There is no adapter, or not the one or the port that was named
  4  The command needs an administrator
  5  The port has no link, or is not Active";

    pub fn failed_if(has_failed: bool) -> Self {
        if has_failed { Self::Failed } else { Self::Success }
    }

    pub fn because(self, message: impl Display) -> Failure {
        Failure { exit: self, message: message.to_string(), status: None }
    }
}

#[derive(Debug)]
pub struct Failure {
    pub exit: Exit,
    pub message: String,
    /// What the drivers said, if that is the cause.
    pub status: Option<Status>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = if let Error::Status(status) = error { Some(status) } else { None };
        let failure = match status {
            Some(Status::ACCESS_DENIED) => Exit::NotAdministrator
                .because(format_args!("{error}; open the terminal with \"Run as administrator\"")),
            Some(Status::PORT_NOT_ACTIVE) => {
                Exit::NoLink.because(format_args!("{error}; `ribs doctor` says why"))
            }
            _ if error == Error::NoAdapter => Exit::NoAdapter.because(error),
            _ => Exit::Failed.because(error),
        };
        Self { status, ..failure }
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Error::from(status).into()
    }
}

pub trait Context<T> {
    /// Starts the error's message with what could not be done.
    fn context(self, what: impl Display) -> Result<T>;
}

impl<T, E: Into<Failure>> Context<T> for Result<T, E> {
    fn context(self, what: impl Display) -> Result<T> {
        self.map_err(Into::into)
            .map_err(|it| Failure { message: format!("{what}: {}", it.message), ..it })
    }
}

pub fn ensure(holds: bool, otherwise: impl Display) -> Result {
    if holds { Ok(()) } else { Err(Exit::Failed.because(otherwise)) }
}
