//! ibbus's sweeps, ibiou and ibsrp, against simulated I/O units. `linux_ribs` has Linux's target.

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod discovery;
mod disks;
mod failures;
mod management;
mod rig;
