//! `ribs.exe`.

use anyhow::Result;

use super::File;
use crate::{
    host::{self, Run, step},
    kit::{self, Kit, TARGET, paths},
};

pub const IMAGE: &str = "ribs.exe";

/// The unsigned image and its PDB, which are the same in debug and release packages.
pub fn build() -> Result<(Vec<u8>, File)> {
    let mut cargo = Kit::prepare()?.cargo("rustc");
    step("Building", IMAGE);
    cargo.args(["--profile=tool", "--package=ribs-tool", "--bin=ribs"]);
    // Imports come only from System32: it runs elevated, from a folder that others may write to.
    cargo.args(["--", "-Clink-arg=/DEPENDENTLOADFLAG:0x800"]);
    if !cfg!(windows) {
        cargo.arg("-L").arg(kit::program::prepare()?);
    }
    cargo.run()?;

    let image = host::target().join(TARGET).join("tool").join(IMAGE);
    let mut pdb = host::read_bytes(&image.with_extension("pdb"))?;
    paths::blank(&mut pdb)?;
    Ok((host::read_bytes(&image)?, ("ribs.pdb".into(), pdb)))
}
