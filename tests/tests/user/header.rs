//! The C header, as 32-bit and 64-bit programs compile it.

use std::{fs, mem::offset_of, process::Command};

use anyhow::{Result, ensure};
use ibbus::{Event, EventKind, Status, lower::*, upper::*, user::*, verbs::*};
use ribs_tests::checkout;

/// A type's name and size, and each member's name, offset and size.
type Layout = (&'static str, usize, Vec<(&'static str, usize, usize)>);

macro_rules! layouts {
    ($($name:literal: $type:ty { $($member:ident)* })+) => {[$(
        ($name, size_of::<$type>(), vec![$(
            (stringify!($member), offset_of!($type, $member), size_of_member(|it: &$type| &it.$member))
        ),*]),
    )+]};
}

fn size_of_member<T, M>(_: fn(&T) -> &M) -> usize {
    size_of::<M>()
}

/// The IOCTLs' own structures, those that they give as they are, and all that these contain.
fn ioctl_types(header: &str, all: &[Layout]) -> Vec<Layout> {
    let codes = header
        .lines()
        .zip(header.lines().skip(1))
        .filter(|(_, next)| next.starts_with("#define IB_IOCTL_"));
    let words = |text: &str| {
        text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
            .map(String::from)
            .collect::<Vec<_>>()
    };
    let mut names: Vec<_> = codes.flat_map(|(comment, _)| words(comment)).collect();
    names.extend(
        all.iter()
            .map(|it| it.0.to_owned())
            .filter(|it| it.starts_with("IB_USER_") || it == "IB_EVENT"),
    );
    let mut found: Vec<Layout> = Vec::new();
    while let Some(name) = names.pop() {
        let Some(layout) = all.iter().find(|it| it.0 == name && !found.contains(it)) else {
            continue;
        };
        found.push(layout.clone());
        if let Some((before, _)) = header.split_once(&format!("}} {name};")) {
            let members = before.rsplit("typedef struct {").next().unwrap_or_default().lines();
            names.extend(members.filter(|line| !line.trim().starts_with("//")).flat_map(words));
        }
    }
    found
}

#[test]
fn every_offset_is_the_same_for_i686_and_x86_64_and_no_byte_is_padding() -> Result<()> {
    let include = checkout("crates/ibbus/include");
    let types = ioctl_types(
        &fs::read_to_string(include.join("ibbus.h"))?,
        &include!("../clients/members.in"),
    );
    for name in ["IB_USER_CONNECT", "IB_COMPLETION", "IB_QP_CAPACITY", "IB_PATIENCE"] {
        assert!(types.iter().any(|it| it.0 == name), "{name}");
    }
    let mut source =
        String::from("#include <windows.h>\n#include <winioctl.h>\n#include <ibbus.h>\n");
    source += "C_ASSERT(IB_IOCTL_OPEN == CTL_CODE(0x81b0u, 0x800, METHOD_BUFFERED, FILE_READ_ACCESS | FILE_WRITE_ACCESS));\n";
    for (name, size, members) in &types {
        assert!(
            members.is_empty() || members.iter().map(|it| it.2).sum::<usize>() == *size,
            "{name} is padded"
        );
        source += &format!("C_ASSERT(sizeof({name}) == {size});\n");
        for (member, offset, size) in members {
            source += &format!("C_ASSERT(__builtin_offsetof({name}, {member}) == {offset});\n");
            source += &format!("C_ASSERT(sizeof((({name} *)0)->{member}) == {size});\n");
        }
    }
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("layouts.c"), source)?;
    let mingw =
        ["/usr/x86_64-w64-mingw32/include", "/usr/x86_64-w64-mingw32/sys-root/mingw/include"];
    for target in ["i686-pc-windows-gnu", "x86_64-pc-windows-gnu"] {
        let mut clang = Command::new("clang");
        clang.args([
            "-target",
            target,
            "-fsyntax-only",
            "-Wall",
            "-Werror",
            "-DWIN32_LEAN_AND_MEAN",
            "layouts.c",
        ]);
        clang.args(mingw.iter().flat_map(|folder| ["-isystem", folder])).arg("-I").arg(&include);
        let output = clang.current_dir(&folder).output()?;
        ensure!(output.status.success(), "{target}: {}", String::from_utf8_lossy(&output.stderr));
    }
    Ok(())
}
