//! What someone else's driver needs: a child device, the SDK, and Linux's programs as its peers.

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod children;
mod layouts;
#[path = "../linux/mod.rs"]
mod linux;
mod rdma_cm;
mod sdk;

use std::mem::MaybeUninit;

use anyhow::Result;
use ibbus::{
    Edge, GUID_IB_AL_INTERFACE,
    upper::{AlInterface, Interface},
};
use ribs_sim_kernel::Kernel;

#[expect(unsafe_code, reason = "a query's result is taken on trust")]
fn upper_edge(k: &Kernel, child: &str) -> Result<Interface> {
    let mut table = MaybeUninit::uninit();
    k.query_interface(child, GUID_IB_AL_INTERFACE.to_u128(), AlInterface::VERSION, &mut table)?;
    // SAFETY: the query has succeeded.
    Ok(unsafe { Interface::new(table.assume_init(), ribs_tests::client::is_passive) }?)
}
