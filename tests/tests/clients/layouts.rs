//! The C header against the Rust types that it is generated from.

use std::{fs, mem::offset_of, process::Command};

use anyhow::Result;
use ibbus::{Event, EventKind, Status, lower::*, upper::*, user::*, verbs::*};
use ribs_tests::checkout;

use crate::sdk::{compile, outcome};

/// C assertions that each type's size and alignment, and each member's place and size, are Rust's.
macro_rules! layouts {
    ($($name:literal: $type:ty { $($member:ident)* })+) => {[$(
        format!("C_ASSERT(sizeof({}) == {});", $name, size_of::<$type>()),
        format!("C_ASSERT(__alignof({}) == {});", $name, align_of::<$type>()),
        $(member($name, stringify!($member), offset_of!($type, $member), |it: &$type| &it.$member),)*
    )+]};
}

fn member<T, M>(owner: &str, name: &str, offset: usize, _: fn(&T) -> &M) -> String {
    let (name, size) = (if name == "register" { "register_" } else { name }, size_of::<M>());
    format!(
        "C_ASSERT(__builtin_offsetof({owner}, {name}) == {offset});
         C_ASSERT(sizeof((({owner} *)0)->{name}) == {size});"
    )
}

#[test]
fn c_and_rust_agree_on_every_layout() -> Result<()> {
    let assertions = include!("members.in").join("\n");
    let folder = tempfile::tempdir()?;
    let source = folder.path().join("layouts.c");
    let guids = [(GUID_IB_AL_INTERFACE, "AL"), (GUID_IB_CL_INTERFACE, "CL"), (GUID_IB_IO_INTERFACE, "IO")].map(|(guid, edge)| {
        let guid = guid.to_u128();
        let bytes = (guid as u64).to_be_bytes().map(|byte| byte.to_string()).join(", ");
        let (a, b, c) = ((guid >> 96) as u32, (guid >> 80) as u16, (guid >> 64) as u16);
        format!("{{ static const GUID rust = {{{a}, {b}, {c}, {{{bytes}}}}};
                    if (memcmp(&rust, &GUID_IB_{edge}_INTERFACE, 16) != 0) return STATUS_NOT_FOUND; }}")
    });
    let guids = guids.join("\n");
    // The header must hold its own against a packing that its includer has left in force.
    let text = format!(
        "#include <wdm.h>\n#include <initguid.h>\n#pragma pack(1)\n#include <ibbus.h>\n{assertions}
         static void Unload(PDRIVER_OBJECT driver) {{ (void)driver; }}
         NTSTATUS DriverEntry(PDRIVER_OBJECT driver, PUNICODE_STRING path) {{
             (void)path; {guids} driver->DriverUnload = Unload; return STATUS_SUCCESS;
         }}"
    );
    fs::write(&source, format!("#pragma clang diagnostic ignored \"-Wpragma-pack\"\n{text}"))?;
    compile(&source, &checkout("crates/ibbus/include"))?;
    let mut sim = Command::new(env!("CARGO_BIN_EXE_sim"));
    let (status, printed) = outcome(sim.arg("load").arg(source.with_extension("sys")))?;
    assert_eq!(status, Some(0), "{printed}");
    Ok(())
}
