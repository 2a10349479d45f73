//! The upper edge, between ibbus and its clients.
//!
//! A client is the function driver of a child that ibbus reports. It queries
//! [`GUID_IB_AL_INTERFACE`] from its own stack when it starts, and lets go of everything before it
//! finishes stopping or being removed.

mod client;
mod table;
mod types;

pub use client::{Client, Handler, Interface};
pub use table::{AlInterface, ClientCallbacks, GUID_IB_AL_INTERFACE};
pub use types::*;
