//! The seam between a guest and the protocol by which QEMU reaches its PCI function.

use std::os::fd::BorrowedFd;

use anyhow::Result;
use ribs_sim_base::pci::{Function, Host};

pub(crate) trait Transport: Host {
    /// Readable when [`Self::serve`] has a request.
    fn socket(&self) -> BorrowedFd<'_>;

    /// Carries out one request.
    fn serve(&mut self, function: &mut dyn Function) -> Result<()>;

    /// Lets the guest go on after its request, and reports what has failed since the last call.
    fn resume(&mut self) -> Result<()>;
}
