//! A requester and a responder with a link between them.

mod errors;
mod lossy;
mod rig;
