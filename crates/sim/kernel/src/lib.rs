//! A simulated x64 Windows kernel that runs signed driver packages inside this process.
//!
//! A [`Machine`] maps real `.sys` images and binds their imports to the routines in these modules.
//! It is strict where Windows is forgiving: a broken rule ends the run with a [`Stop`] that carries
//! the bug check code that Windows, or Driver Verifier, would give.
//!
//! # Writing a kernel routine
//!
//! An export is a plain function with the Windows name, whose first parameter is the [`Kernel`].
//! Listing it in `exports!` makes it importable, checks the caller's IRQL, and lets the scheduler
//! switch before and after it. Host code calls it directly, with none of that.
//!
//! Threads are coroutines on one host thread, so state sits in `RefCell`s. Hold no borrow across a
//! call into a driver or a wait: any other thread may run there.

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]
#![expect(unsafe_code, reason = "drivers run in this address space and share their memory")]
#![expect(non_snake_case, reason = "routines and members keep their Windows names")]
#![expect(clippy::too_many_arguments, reason = "routines keep their Windows signatures")]

#[macro_use]
mod export;

mod abi;
mod diagnostics;
mod ex;
mod fault;
mod hal;
mod io;
mod ke;
mod limits;
mod loader;
mod machine;
mod mm;
mod ndis;
mod ob;
mod pnp;
mod ps;
mod registry;
mod rtl;
mod sched;
mod se;
mod setup;
mod stop;
mod storport;
#[cfg(test)]
mod testing;
mod trap;

pub use diagnostics::{DumpBlock, EventLogEntry, TraceEvent};
use export::Export;
pub use fault::{CallSite, Trigger};
use hal::{Bar, Slot, Vector};
pub use hal::{BlankCard, DmaMode};
pub use io::FileHandle;
pub use loader::{Image, ImageId, LoadError};
pub use machine::{Config, Kernel, Machine, Statistics};
pub use ndis::{Adapter, Link, OidError, Packet, Sent};
pub use pnp::{DeviceChange, DeviceError, DeviceInfo, DeviceState, DeviceTree, Problem};
pub use ps::{Process, ProcessOptions};
pub use registry::Value as RegistryValue;
pub use sched::Task;
use sched::TimerId;
pub use setup::{Setting, SettingError};
pub use stop::Stop;
pub use storport::{Address, LogicalUnit, Operation, Payload, Reply, StorageAdapter, Submitted};

/// Everything that a driver can import.
const EXPORTS: &[&[&[Export]]] = &[
    diagnostics::EXPORTS,
    ex::EXPORTS,
    hal::EXPORTS,
    io::EXPORTS,
    ke::EXPORTS,
    loader::EXPORTS,
    mm::EXPORTS,
    ndis::EXPORTS,
    ob::EXPORTS,
    pnp::EXPORTS,
    ps::EXPORTS,
    registry::EXPORTS,
    rtl::EXPORTS,
    se::EXPORTS,
    storport::EXPORTS,
];

/// Each names what an image that is being unloaded still holds in one module.
const LEAK_CHECKS: &[fn(&Kernel, ImageId) -> Vec<String>] =
    &[diagnostics::leaks, io::leaks, mm::leaks, ndis::leaks, ob::leaks];
