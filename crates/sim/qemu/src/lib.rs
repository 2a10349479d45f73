//! Debian's stock kernel in QEMU, without KVM or a network, with a simulated PCI function.
//!
//! An [`Image`] is built once and cached. Each [`Guest`] boots from it and sees the host's `/usr`,
//! read-only, so it has the host's tools. [`Live`] runs guests and their surroundings on the real
//! clock, on the calling thread. It also hosts a [`Custom`] machine, which is the user's own.

#![cfg(target_os = "linux")]

mod config;
mod custom;
mod debian;
mod guest;
mod image;
mod launch;
mod live;
mod memory;
mod proxy;
mod transport;
mod vfio;
mod vm;

pub use custom::Custom;
pub use guest::{Guest, Job, Output};
pub use image::Image;
pub use launch::Qemu;
pub use live::{Live, Surroundings};

/// A script that loads `ib_mthca` and what goes above it, gives `ib0` the addresses 192.0.2.`host`
/// and 2001:db8::`host`, and waits for its link.
pub fn ipoib_script(module_options: &str, host: u8) -> String {
    format!(
        "set -e
         modprobe ib_mthca {module_options}
         modprobe -a ib_uverbs ib_umad rdma_ucm ib_ipoib
         ip address add 192.0.2.{host}/24 dev ib0
         ip address add 2001:db8::{host}/64 dev ib0 nodad
         ip link set ib0 up
         timeout 120 sh -c 'until grep -qx 1 /sys/class/net/ib0/carrier; do sleep 0.2; done' ||
             {{ echo 'ib0 has no link: is port 1 cabled, and does a subnet manager run?' >&2; exit 1; }}"
    )
}
