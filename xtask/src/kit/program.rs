//! The libraries that a program links to, in place of those of Visual C++ and the Windows SDK.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use super::{TARGET, mingw_headers, part, stand_in::linker};
use crate::host::{self, Run, step};

const START_C: &str = include_str!("start.c");

/// The standard library names these, and mingw-w64 has them.
const IMPORTED: [&str; 5] = ["kernel32", "ntdll", "userenv", "ws2_32", "dbghelp"];

/// The rest of the C run-time library, from DLLs that every Windows has.
const RUNTIME: [(&str, &str); 2] = [
    ("msvcrt", "memcmp memcpy memmove memset strlen __CxxFrameHandler3 _CxxThrowException"),
    ("ntdll", "__chkstk"),
];

/// Returns the libraries' folder.
pub fn prepare() -> Result<PathBuf> {
    let mingw = mingw_headers().context("mingw-w64 is not installed")?.with_file_name("lib");
    part("program", (START_C, IMPORTED, RUNTIME, &mingw), |folder| {
        step("Making", "the libraries that programs link to");
        for name in IMPORTED {
            let archive = mingw.join(format!("lib{name}.a"));
            host::write(&folder.join(format!("{name}.lib")), host::read_bytes(&archive)?)?;
        }
        runtime(folder)
    })
}

fn runtime(folder: &Path) -> Result<()> {
    let link = |args: &[&str]| linker()?.current_dir(folder).args(args).run();
    for (dll, names) in RUNTIME {
        let exports = format!("LIBRARY {dll}.dll\nEXPORTS\n{}\n", names.replace(' ', "\n"));
        fs::write(folder.join("exports.def"), exports)?;
        link(&["/machine:x64", "/def:exports.def", &format!("/out:{dll}-part.lib")])?;
    }
    fs::write(folder.join("start.c"), START_C)?;
    let compile = ["-target", TARGET, "-O2", "-c", "start.c", "-o", "start.obj"];
    Command::new("clang").current_dir(folder).args(compile).run()?;
    link(&["/lib", "start.obj", "msvcrt-part.lib", "ntdll-part.lib", "/out:libcmt.lib"])
}
