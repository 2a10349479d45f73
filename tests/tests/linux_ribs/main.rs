//! The signed drivers against Linux: its IPoIB, its servers and diagnostics, and OpenSM.
//!
//! A guest is slow to boot, so each test takes one through many checks.

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod failover;
mod field;
#[path = "../linux/mod.rs"]
mod linux;
mod manual;
mod modes;
mod partitions;
mod services;
mod site;
mod storage;
mod tap;
mod wire;

use std::process::Command;

use ribs_tests::release;

#[test]
fn the_command_passes_on_output_and_status() {
    let script = r#"ping -c 1 -w 60 192.0.2.1 >&2 && ping -c 1 -w 60 2001:db8::1 >&2 &&
        ping -c 1 -w 60 192.0.2.3 >&2; printf '%s\n' "$0"; exit 7"#;
    let word = "it's $HOME; `x` \\";
    let mut sim = Command::new(env!("CARGO_BIN_EXE_sim"));
    sim.args(["linux", "--sm", "opensm", "--packages"]).arg(release()).args([
        "--peer",
        "echo from the peer",
        "--",
        "sh",
        "-c",
        script,
        word,
    ]);
    let output = sim.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(
        (output.status.code(), output.stdout),
        (Some(7), format!("{word}\n").into_bytes()),
        "{stderr}"
    );
    for line in
        ["bytes from 192.0.2.1", "bytes from 2001:db8::1", "bytes from 192.0.2.3", "the peer"]
    {
        assert!(stderr.contains(line), "{stderr}");
    }
}
