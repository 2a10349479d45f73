//! The signed drivers against Linux's IPoIB, its diagnostics, and OpenSM running in it.

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod linux;

use std::{process::Command, time::Duration};

use linux::Shell;
use ribs_sim::{MachineId, Options, StackId, World, ping_live};
use ribs_sim_hca::Model;
use ribs_sim_qemu::{Guest, Live, ipoib_script};
use ribs_tests::{ADDRESSES, packages, release};

const GUEST: usize = 0;
/// What fills an IPoIB datagram of 2044 bytes.
const FULL_MTU: usize = 2016;

const ECHO_BYTES: usize = 100_000_000;

/// The ribs machine `alpha` and a Linux guest, on one switch.
struct Neighbours {
    live: Live<World>,
    machine: MachineId,
    stack: StackId,
}

impl Neighbours {
    fn boot(models: [Model; 2], options: Options) -> Self {
        let image = linux::image();
        let mut world = ribs_tests::world(&models, options);
        let machine = world.add_machine("alpha", packages());
        world.plug(machine, 0, |_| ()).unwrap();
        let stack = world.bind(machine, "ib0", ADDRESSES[0]);
        let guest =
            Guest::boot(&linux::qemu(), &image, "linux", world.make_card(1, |_| ()).unwrap().1)
                .unwrap();
        Self { live: Live::new(&world.clock.clone(), world, vec![guest]), machine, stack }
    }

    fn wait_for_link(&mut self) {
        let connected = self.live.run_until(Duration::from_secs(120), |live| {
            live.surroundings[self.machine].adapter("ib0").is_some_and(|it| it.link().connected)
        });
        assert!(connected.unwrap(), "alpha's ib0 has no link");
    }

    fn linux_pings(&mut self) {
        for options in [&format!("-M do -s {FULL_MTU}"), "-s 20000"] {
            let printed =
                self.live.run(GUEST, &format!("ping -c 2 -w 60 {options} {}", ADDRESSES[0]));
            assert!(!printed.contains("wrong data") && !printed.contains("DUP"));
        }
    }

    fn ribs_pings(&mut self) {
        for size in [32, FULL_MTU, 20000] {
            assert!(
                ping_live(&mut self.live, self.stack, ADDRESSES[1], size).unwrap(),
                "{size} bytes"
            );
        }
    }

    fn unload(&mut self) {
        assert_eq!(self.live.run(GUEST, linux::UNLOAD), "");
        self.live.guests.clear();
        self.live.surroundings.unload().unwrap();
    }
}

impl Drop for Neighbours {
    fn drop(&mut self) {
        self.live.surroundings.trace.since(0).iter().for_each(|entry| println!("{entry}"));
    }
}

/// The value of a `Name:....value` line of the diagnostics.
fn field<'a>(printed: &'a str, name: &str) -> &'a str {
    let value = printed.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.unwrap_or_else(|| panic!("no {name} in {printed}")).trim_start_matches('.')
}

#[test]
fn linux_and_ribs_exchange_ip() {
    let mut pair = Neighbours::boot([Model::Ex, Model::Lx], Options::default());
    pair.live.run(GUEST, &ipoib_script("", 2));
    pair.wait_for_link();
    pair.ribs_pings();
    pair.linux_pings();
    let echo = format!(
        "head -c {ECHO_BYTES} /dev/urandom >sent
         bash -c 'exec 3<>/dev/tcp/{}/7; cat sent >&3 & head -c {ECHO_BYTES} <&3 | cmp - sent'",
        ADDRESSES[0]
    );
    pair.live.run(GUEST, &echo);
    pair.unload();
}

#[test]
fn opensm_in_the_guest_manages_ribs() {
    let mut pair =
        Neighbours::boot([Model::Lx, Model::Ex], Options { manager: None, ..Options::default() });
    let up = pair.live.start(GUEST, &ipoib_script("", 2));
    let opensm = "until [ -e /dev/infiniband/issm0 ]; do sleep 0.2; done
        mkdir -p /var/cache/opensm
        opensm --daemon --timeout 2000";
    pair.live.run(GUEST, opensm);
    pair.live.finish(up);
    pair.wait_for_link();
    pair.linux_pings();
    pair.ribs_pings();

    // alpha hangs on the switch's first port.
    let mut diagnose =
        |command: &str| pair.live.run(GUEST, &command.replacen(' ', " -t 20000 ", 1));
    assert!(
        diagnose("ibnetdiscover --Hca_list")
            .contains("ports 1 devid 0x6274 vendid 0x2c9 \"alpha\"")
    );
    let port = diagnose("smpquery -D portinfo 0,1,1");
    assert_eq!(field(&port, "LinkState"), "Active");
    let lid = field(&port, "Lid");
    assert_eq!(field(&diagnose(&format!("smpquery nodedesc {lid}")), "Node Description"), "alpha");
    assert_eq!(field(&diagnose(&format!("ibportstate {lid} 1 query")), "LinkWidthActive"), "4X");
    let counters = diagnose(&format!("perfquery {lid} 1"));
    assert!(field(&counters, "PortRcvPkts").parse::<u32>().unwrap() > 30);
    assert_eq!(field(&counters, "PortRcvErrors"), "0");
    pair.live.surroundings.unload().unwrap();
}

#[test]
fn the_command_passes_on_output_and_status() {
    let script = r#"ping -c 1 -w 60 192.0.2.1 >&2 && ping -c 1 -w 60 192.0.2.3 >&2; printf '%s\n' "$0"; exit 7"#;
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
    for line in ["64 bytes from 192.0.2.1", "64 bytes from 192.0.2.3", "from the peer"] {
        assert!(stderr.contains(line), "{stderr}");
    }
}
