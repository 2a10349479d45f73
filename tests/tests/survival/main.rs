//! The signed drivers through every fault that we can name, with traffic running and a client
//! attached. Each test ends with the drivers unloaded, which fails if anything has leaked.

mod builds;
mod card;
mod client;
mod power;
mod rig;
mod sweeps;
mod transitions;
