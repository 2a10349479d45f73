//! `ribs-sim qemu`, with the Linux guest's kernel as the user's own machine.

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

use std::process::{Command, Output, Stdio};

use ribs_sim_qemu::Image;
use ribs_tests::release;

/// The first process. It ends QEMU with status 2 × 21 + 1 if ribs answers, and otherwise with 0.
const INIT: &str = "/busybox mkdir /bin; /busybox --install -s /bin; export PATH=/bin; \
    mknod /port c 1 4; \
    modprobe -a ib_mthca ib_ipoib; ip address add 192.0.2.2/24 dev ib0; ip link set ib0 up; \
    for try in $(seq 60); do ping -c 1 -W 1 192.0.2.1 && \
    echo -en '\\x15' | dd of=/port bs=1 seek=244; done";

fn qemu(args: &str) -> Command {
    let mut sim = Command::new(env!("CARGO_BIN_EXE_sim"));
    sim.stdin(Stdio::null()).args(["qemu", "--packages"]).arg(release()).args(args.split(' '));
    sim
}

#[track_caller]
fn expect(sim: &mut Command, expected: i32, words: &str) {
    let Output { status, stdout, stderr } = sim.output().unwrap();
    let printed = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
    assert!(status.code() == Some(expected) && printed.contains(words), "{status}: {printed}");
}

#[test]
fn the_users_machine_pings_ribs() {
    let image = Image::cached(|| eprintln!("building the Linux guest")).unwrap();
    let mut sim = qemu(
        "-- -M q35 -cpu max -m 0.5G -nodefaults -no-reboot -display none -serial stdio \
         -device isa-debug-exit,iobase=244",
    );
    sim.arg("-kernel").arg(image.kernel()).arg("-initrd").arg(image.initramfs());
    sim.arg("-append").arg(format!(
        "console=ttyS0 quiet panic=-1 cryptomgr.notests no_timer_check rdinit=/busybox \
         -- sh -c \"{INIT}\""
    ));
    expect(&mut sim, 43, "64 bytes from 192.0.2.1");
}

#[test]
fn mistakes_are_named() {
    expect(&mut qemu("-- -M q35 -no-such-option"), 1, "-no-such-option: invalid option");
    expect(&mut qemu("-- -M q35 -m lots"), 2, "\"lots\" is not a size");
    expect(&mut qemu("--qemu ./absent -- -M q35"), 2, "cannot use ./absent");
    expect(&mut qemu("--qemu true -- -M q35"), 2, "does not give a version of QEMU");
}
