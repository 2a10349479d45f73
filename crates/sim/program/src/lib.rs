//! Runs the ribs driver packages on simulated machines and a simulated fabric.
//!
//! This library serves the `ribs-sim` program and the project's tests. It is not a stable API.

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

pub mod cli;
mod demo;
mod disk;
mod ip;
mod linux;
mod live;
mod load;
mod program;
mod qemu;
pub mod stress;
mod tap;
mod tool;
mod traffic;
mod world;

pub use disk::{DiskLoad, block_command};
pub use ip::{Lease, Stack};
pub use live::{ping_live, tcp_echo_live};
pub use world::{Card, MachineId, Options, StackId, World};

/// Every simulated packet is an allocation, of a size that the C library's allocator is slow with.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
