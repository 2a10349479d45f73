//! The kernel's C types and constants, held to the figures in `ribs-wdk-abi`.

#![expect(non_camel_case_types, clippy::upper_case_acronyms, reason = "the headers' spelling")]

mod base;
mod bug_check;
mod dispatcher;
mod dma;
mod interrupt;
mod memory;

pub use base::*;
pub use bug_check::*;
pub use dispatcher::*;
pub use dma::*;
pub use interrupt::*;
pub use memory::*;
