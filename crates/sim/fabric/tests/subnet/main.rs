//! The switches and the built-in manager, as hosts meet them.

mod administration;
mod impairments;
mod properties;
mod rig;
mod sweeps;
mod timing;
