//! Registers, commands, contexts and queue entries of the mem-free InfiniHost III.

#![cfg_attr(not(test), no_std)]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]
