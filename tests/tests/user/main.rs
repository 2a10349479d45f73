//! Programs on the signed drivers: through the library, and by IOCTLs of their own.

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod abi;
mod bypass;
mod connections;
mod header;
mod loss;
mod malformed;
mod raw;
mod rig;
mod verbs;
