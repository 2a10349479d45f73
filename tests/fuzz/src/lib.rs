//! What must hold of each parser, whatever its input.
//!
//! `cargo xtask fuzz` has libFuzzer look for an input that breaks a [`Target`]. The property tests
//! here run the same checks on seeded mutations of the same valid inputs.

pub mod inf;
pub mod ipoib;
pub mod mads;
pub mod packets;
mod script;
pub mod storage;
#[cfg(test)]
mod tests;
mod text;
pub mod topology;

use std::{env, fs, path::PathBuf};

pub struct Target {
    /// Panics if the input breaks a property. Says whether the parser accepted all of it.
    pub check: fn(&[u8]) -> bool,
    /// Valid inputs, from which mutations start.
    seeds: fn() -> Vec<Vec<u8>>,
}

impl Target {
    /// Into the folder that `RIBS_FUZZ_CORPUS` names, if it is set.
    pub fn write_seeds(&self) {
        let Some(corpus) = env::var_os("RIBS_FUZZ_CORPUS").map(PathBuf::from) else { return };
        for (number, seed) in (self.seeds)().iter().enumerate() {
            let file = corpus.join(format!("seed-{number}"));
            fs::write(&file, seed).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
        }
    }
}
