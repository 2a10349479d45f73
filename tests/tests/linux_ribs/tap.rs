//! `ribs-sim tap`, with the host's own IP stack on both sides, in namespaces that end with the test.

use std::process::{Command, Output};

use ribs_tests::release;

/// `far` runs a command beside the second device. The second side speaks IGMPv2 and MLDv1.
const PROGRAMS: &str = r#"
    set -e
    folder=$(mktemp -d); cd "$folder"
    unshare --net sleep 300 >/dev/null 2>&1 & holder=$!
    trap 'kill $holder; rm -r "$folder"' EXIT
    while [ /proc/$holder/ns/net -ef /proc/$$/ns/net ]; do sleep 0.1; done
    far() { nsenter --target $holder --net "$@"; }
    ip link set ribs1 netns $holder
    far sh -c 'cd /proc/sys/net
        echo 2 >ipv4/conf/ribs1/force_igmp_version; echo 1 >ipv6/conf/ribs1/force_mld_version'
    configure='echo 0 >/proc/sys/net/ipv4/icmp_echo_ignore_broadcasts
        ip link set $0 up
        ip address add 192.0.2.$1/24 dev $0
        ip address add 2001:db8::$1/64 dev $0 nodad
        ip address add 239.129.2.$1 dev $0 autojoin
        ip address add ff05::db8:0:1:$1 dev $0 autojoin'
    sh -ec "$configure" ribs0 1
    far sh -ec "$configure" ribs1 2
    ip link show ribs0
    for prefix in 192.0.2. 2001:db8:: 239.129.2. ff05::db8:0:1:; do
        ping -c 1 -w 60 -I ribs0 ${prefix}2
        far ping -c 1 -w 60 -I ribs1 ${prefix}1
    done
    head -c 5000000 /dev/urandom >sent
    far timeout 120 socat -u TCP6-LISTEN:5000 CREATE:received & server=$!
    timeout 120 socat -u OPEN:sent 'TCP6:[2001:db8::2]:5000,retry=100,interval=0.1'
    wait $server
    cmp sent received
    exit 7
"#;

const RELAYS: [&[&str]; 2] = [&["--bare", "65520"], &["--bare", "65520", "--threads"]];

/// Runs in a new network namespace. With `--map-root-user` that is the simulator's to change.
fn tap(privileges: &str, arguments: &[&str]) -> (Option<i32>, String) {
    let mut command = Command::new("unshare");
    command.args([privileges, "--net", env!("CARGO_BIN_EXE_sim"), "tap", "--packages"]);
    let Output { status, stdout, stderr } =
        command.arg(release()).args(arguments).output().unwrap();
    (status.code(), String::from_utf8([stdout, stderr].concat()).unwrap())
}

#[test]
fn ordinary_programs_run_across_the_stack() {
    for (options, mtu) in [(&[][..], "mtu 2044 "), (&["--set", "CmEnabled=1"], "mtu 65520 ")] {
        let arguments = [options, &["ribs0", "ribs1", "--", "sh", "-c", PROGRAMS]].concat();
        let (status, printed) = tap("--map-root-user", &arguments);
        assert_eq!(status, Some(7), "{printed}");
        assert!(printed.contains(mtu) && printed.contains("76:5a:41:00:01:01"), "{printed}");
    }
}

#[test]
fn they_run_across_a_bare_relay_too() {
    for options in RELAYS {
        let arguments = [options, &["ribs0", "ribs1", "--", "sh", "-c", PROGRAMS]].concat();
        let (status, printed) = tap("--map-root-user", &arguments);
        assert!(status == Some(7) && printed.contains("mtu 65520 "), "{printed}");
    }
}

#[test]
fn a_device_that_cannot_be_made_is_refused_with_the_cause() {
    for (privileges, second, status, cause) in [
        ("--user", "ribs1", 2, "ribs0: that needs CAP_NET_ADMIN"),
        ("--map-root-user", "ribs0", 2, "ribs0: it is in use"),
        ("--map-root-user", "lo", 2, "lo: another kind of device"),
        ("--map-root-user", "ribs%d", 2, "1 to 15 letters"),
        ("--map-root-user", "sixteen-letters-", 2, "1 to 15 letters"),
        ("--map-root-user", "ribs1", 1, "cannot run \"no-such-program\""),
    ] {
        let (found, printed) = tap(privileges, &["ribs0", second, "--", "no-such-program"]);
        assert!(found == Some(status) && printed.contains(cause), "{found:?}: {printed}");
    }
}

#[test]
fn the_command_may_delete_a_device() {
    let command = ["ribs0", "ribs1", "--", "sh", "-c", "ip link delete ribs1 && sleep 0.5"];
    for options in [&[][..]].into_iter().chain(RELAYS) {
        let outcome = tap("--map-root-user", &[options, &command].concat());
        assert_eq!(outcome, (Some(0), String::new()));
    }
}
