//! A folder that wdk-build takes for the WDK: mingw-w64's headers, and libraries that offer only
//! what Windows really exports.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use super::{TARGET, mingw_headers, part, rustc};
use crate::host::{self, Run, step};

pub const VERSION: &str = "10.0.22621.0";
const NTIFS_H: &str = include_str!("ntifs.h");
const RUNTIME_C: &str = include_str!("runtime.c");

/// Each import library, and the image whose exports it offers.
const LIBRARIES: &[(&str, &str)] = &[
    ("ntoskrnl", "ntoskrnl.exe"),
    ("hal", "hal.dll"),
    ("ndis", "ndis.sys"),
    ("storport", "storport.sys"),
];

/// Returns the value for `WDKContentRoot`.
pub fn prepare() -> Result<PathBuf> {
    let mingw = mingw_headers().context("mingw-w64's headers are not installed")?;
    let definitions: Vec<_> =
        LIBRARIES.iter().map(|&(library, image)| (library, definition(image))).collect();
    part("wdk", (VERSION, NTIFS_H, RUNTIME_C, &mingw, &definitions), |root| {
        step("Making", "a stand-in for the WDK");
        headers(&mingw, &root.join("Include").join(VERSION))?;
        libraries(&definitions, &root.join("Lib").join(VERSION).join("km/x64"))
    })
}

/// A module-definition file for `image`.
fn definition(image: &str) -> String {
    let exports = ribs_wdk_abi::routines()
        .filter(|(_, routine)| routine.exported && routine.module == image)
        .map(|(name, routine)| format!("{name}{}\n", if routine.is_data { " DATA" } else { "" }));
    format!("LIBRARY {image}\nEXPORTS\n{}", exports.collect::<String>())
}

fn headers(mingw: &Path, include: &Path) -> Result<()> {
    // wdk-build searches km/crt first, then km, then shared.
    host::write(&include.join("km/crt/ntifs.h"), NTIFS_H)?;
    let ddk = mingw.join("ddk");
    let headers = host::files(&ddk)?.into_iter().map(|header| ddk.join(header));
    Command::new("ln").arg("-s").args(headers).arg(include.join("km")).run()?;
    Command::new("ln").arg("-s").arg(mingw).arg(include.join("shared")).run()
}

/// rust-lld, with the command line of Microsoft's linker.
pub fn linker() -> Result<Command> {
    let lld = Path::new(&rustc(&["--print", "target-libdir"])?).with_file_name("bin/rust-lld");
    let mut linker = Command::new(lld);
    linker.args(["-flavor", "link"]);
    Ok(linker)
}

fn libraries(definitions: &[(&str, String)], folder: &Path) -> Result<()> {
    let linker = |args: &[&str]| linker()?.current_dir(folder).args(args).run();
    for (library, definition) in definitions {
        host::write(&folder.join("exports.def"), definition)?;
        linker(&["/machine:x64", "/def:exports.def", &format!("/out:{library}.lib")])?;
    }
    // wdk-sys names this library, but no driver of ours calls into it.
    host::write(&folder.join("wmilib.lib"), "!<arch>\n")?;

    host::write(&folder.join("runtime.c"), RUNTIME_C)?;
    let mut clang = Command::new("clang");
    clang
        .current_dir(folder)
        .args(["-target", TARGET, "-O2", "-c", "runtime.c", "-o", "runtime.obj"])
        .run()?;
    linker(&["/lib", "runtime.obj", "/out:BufferOverflowFastFailK.lib"])
}
