//! OpenSM and the InfiniBand diagnostics, attached to the simulated fabric.
//!
//! The host's own programs run unmodified. `libumad2sim`, preloaded, turns their use of
//! `/dev/infiniband/umad0` into messages on local sockets, which a [`Workstation`] carries to and
//! from a CA. That library passes on only the first 224 bytes of a MAD and has no RMPP, so sweeps,
//! paths, joins and the diagnostics work, and SA tables do not.
//!
//! The programs live in real time, so virtual time must not outrun it: see [`Pace`].

#![cfg(target_os = "linux")]

mod mad_layer;
mod pace;
mod process;
mod protocol;
mod settings;
mod workstation;

pub use pace::Pace;
pub use process::Output;
pub use settings::Settings;
pub use workstation::{Job, Workstation};
