//! Debian's stock kernel in QEMU, without KVM or a network, with a simulated PCI function.
//!
//! An [`Image`] is built once and cached. Each [`Guest`] boots from it and sees the host's `/usr`,
//! read-only, so it has the host's tools. [`Live`] runs guests and their surroundings on the real
//! clock, on the calling thread.

#![cfg(target_os = "linux")]

mod guest;
mod image;
mod live;
mod memory;
mod proxy;
mod transport;

pub use guest::{Guest, Job, Output};
pub use image::Image;
pub use live::{Live, Surroundings};
