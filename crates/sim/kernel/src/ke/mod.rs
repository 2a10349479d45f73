//! The routines for IRQL, locks, waits, DPCs, timers, threads and time.

mod dpc;
mod lock;
mod processor;
#[cfg(test)]
mod tests;
mod thread;
mod time;
mod wait;

use std::{cell::RefCell, collections::BTreeMap};

#[cfg(test)]
pub(crate) use {dpc::*, processor::*};
pub(crate) use {lock::*, thread::*, time::*, wait::*};

use crate::{Export, TimerId};

pub(crate) const EXPORTS: &[&[Export]] = &[
    dpc::EXPORTS,
    lock::EXPORTS,
    processor::EXPORTS,
    thread::EXPORTS,
    time::EXPORTS,
    wait::EXPORTS,
];

#[derive(Default)]
pub(crate) struct State {
    locks: RefCell<lock::Locks>,
    /// The `KTIMER`s that are set, by address.
    timers: RefCell<BTreeMap<usize, TimerId>>,
}
