//! `ribs`, on the shipped drivers.

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod commands;
mod doctor;
mod fabric;
#[expect(dead_code, reason = "one guest is booted here, and never unloaded")]
#[path = "../linux/mod.rs"]
mod linux;
mod programs;
mod rig;
mod sm;
mod traffic;
