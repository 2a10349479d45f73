//! The upper edge, between ibbus and its clients.
//!
//! A client is the function driver of a child that ibbus reports. It queries
//! [`GUID_IB_AL_INTERFACE`] from its own stack when it starts, and lets go of everything before it
//! finishes stopping or being removed.
//!
//! # Connecting
//!
//! | Active side | | Passive side |
//! |---|---|---|
//! | | | [`Client::listen`] |
//! | QP to Init, post receives, [`Client::connect`] | REQ → | [`Handler::incoming`] |
//! | [`ConnectionEvent::Replied`] | ← REP | QP to Init, post receives, [`Incoming::accept`] |
//! | [`Connection::establish`], [`ConnectionEvent::Established`] | RTU → | [`ConnectionEvent::Established`] |
//! | [`Connection::disconnect`], or drop it | DREQ → | [`ConnectionEvent::Ended`] |
//! | [`ConnectionEvent::Ended`] | ← DREP | |

mod client;
mod cm;
mod connection;
mod io;
mod ip;
mod management;
mod table;
mod types;

pub use client::{Client, Handler, Interface};
pub use cm::*;
pub use connection::{Connection, ConnectionEvent, Ending, Incoming, Listener, Lookup};
pub use io::{GUID_IB_IO_INTERFACE, IoController, IoInterface, IoService, IoUnit};
pub use ip::{IP_SERVICE_BASE, IpHeader, IpProtocol};
pub use management::*;
pub use table::{AlInterface, ClientCallbacks, GUID_IB_AL_INTERFACE};
pub use types::*;
