//! Edited copies of the crates that compile only on a Windows host. Cargo's `paths` setting selects
//! them, which leaves `Cargo.lock` as it is.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use super::part;
use crate::host;

/// In a file, replace every occurrence of a text with another.
type Edit = (&'static str, &'static str, &'static str);

const PATCHES: &[(&str, &[Edit])] = &[
    // wdk-build depends on this one, but uses nothing of it.
    ("windows-future", &[("src/lib.rs", "#![expect(", "#![cfg(windows)]\n#![expect(")]),
    (
        "wdk-build",
        &[
            ("src/lib.rs", "\nuse std::{", "\n#![allow(warnings)]\nuse std::{"),
            // The stand-in serves one driver model, so no edit of a manifest calls for new bindings.
            (
                "src/lib.rs",
                "cargo:rerun-if-changed={manifest_path}",
                "cargo:rerun-if-env-changed=WDKContentRoot",
            ),
            ("src/utils.rs", "compile_error!", "unimplemented!"),
            ("src/utils.rs", "\nuse windows::", "\n#[cfg(windows)] use windows::"),
            ("src/utils.rs", "\nfn read_registry", "\n#[cfg(windows)] fn read_registry"),
            (
                "src/utils.rs",
                "if let Some(path) = read_registry",
                "#[cfg(windows)] if let Some(path) = read_registry",
            ),
            ("src/cargo_make.rs", "os::windows::fs::symlink_file", "os::unix::fs::symlink"),
        ],
    ),
];

/// Returns the folders of the copies.
pub fn prepare() -> Result<Vec<PathBuf>> {
    let lock_file = host::read(&host::root().join("Cargo.lock"))?;
    let copy = |&(name, edits): &(&str, &[Edit])| {
        let entry = format!("name = \"{name}\"");
        let version = lock_file.lines().skip_while(|line| *line != entry).nth(1);
        part(name, (version, edits), |folder| patch(&source(name)?, edits, folder))
    };
    PATCHES.iter().map(copy).collect()
}

/// Where Cargo has unpacked a crate.
fn source(name: &str) -> Result<PathBuf> {
    let package = host::packages(true)?.into_iter().find(|(own, _)| own == name);
    Ok(package.with_context(|| format!("the workspace does not use {name}"))?.1)
}

fn patch(source: &Path, edits: &[Edit], copy: &Path) -> Result<()> {
    for file in host::files(source)? {
        host::write(&copy.join(&file), fs::read(source.join(&file))?)?;
    }
    for (file, old, new) in edits {
        let text = host::read(&copy.join(file))?;
        ensure!(text.contains(old), "{} lacks the text {old:?}", source.join(file).display());
        host::write(&copy.join(file), text.replace(old, new))?;
    }
    Ok(())
}
