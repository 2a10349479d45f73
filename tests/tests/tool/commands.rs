//! `stat`, `partition` and `rescan`, and what all commands share.

use std::io::{self, Write};

use ribs_sim::{Options, World};
use ribs_sim_hca::Model;
use ribs_sim_kernel::ProcessOptions;
use serde_json::{Value, json};

use crate::rig::*;

#[test]
fn stat_shows_the_card_and_follows_its_links() {
    let mut rig = Rig::single(Model::Ex);
    rig.set_plugged(0, 2, false);
    let stat = rig.run_as_user("stat --json").json(0);
    let (card, guid) = (&stat["adapters"][0], rig.cards[0].guid.to_string());
    let pick =
        |value: &Value, keys: &str| Value::from_iter(keys.split(' ').map(|key| value[key].clone()));
    assert_eq!(
        pick(card, "firmware psid device_id node_guid"),
        json!(["5.3.0", "MT_0370130002", "0x6282", guid])
    );
    let (keys, [up, down]) =
        ("state width speed rate_mbps active_mtu pkeys", [0, 1].map(|it| &card["ports"][it]));
    assert_eq!(pick(up, keys), json!(["Active", "4x", "DDR", 20000, 2048, ["0xffff"]]));
    assert_eq!(pick(down, keys), json!(["Down", null, null, null, null, ["0xffff"]]));
    assert_eq!(
        (&up["port_guid"], &down["counters"]["link_downed"]),
        (&json!(rig.port_guid(0)), &json!(1))
    );
    assert!(up["counters"]["rcv_packets"].as_u64() > Some(0));
    assert!(ribs_tests::traced(
        &rig.world,
        "a card",
        &[&format!("port 1 is Active: LID {},", up["lid"])]
    ));

    let text = rig.run_as_user("stat").output(0);
    let has = |words: [&str; 2]| text.lines().any(|line| line.split_whitespace().eq(words));
    assert!(has(["psid", "MT_0370130002"]) && has(["physical_state", "Polling"]));
    rig.unload();
}

#[test]
fn stat_marks_a_counter_that_has_stopped() {
    let mut rig = Rig::new(one_switch(&[Model::Lx]), unmanaged(), 1);
    rig.world.fabric.set_training_time(SECOND / 1000);
    for _ in 0..260 {
        rig.set_plugged(0, 1, true);
        rig.world.run_for(SECOND / 100).unwrap();
    }
    let stat = rig.run("stat --json").json(0);
    assert_eq!(stat["adapters"][0]["ports"][0]["counters"]["saturated"], json!(["link_downed"]));
    assert!(rig.run("stat").output(0).contains(" 255 or more (saturated)\n"));
}

#[test]
fn a_card_with_a_link_comes_before_the_software_hca() {
    let mut rig = Rig::new(one_switch(&[Model::Lx]), unmanaged(), 1);
    rig.world.add_soft_hca(rig.machines[0]).unwrap();
    rig.wait(1);
    rig.run("perf --time 1").fails(5, "adapter 0 port 1 is not Active");
    rig.set_plugged(0, 1, false);
    rig.wait(1);
    rig.run("perf --time 1").fails(1, "no client came");
}

#[test]
fn an_adapter_is_chosen_by_number_or_by_either_guid() {
    let mut rig = Rig::single(Model::Ex);
    rig.world.add_soft_hca(rig.machines[0]).unwrap();
    for (options, expected) in [
        ("", "0:1 0:2 1:1 1:2"),
        (" -a 1", "1:1 1:2"),
        (" --port 2", "0:2 1:2"),
        (" --adapter 0002:c902:0000:0100", "0:1 0:2"),
        (" -a 0x2c90200000102", "0:2"),
    ] {
        let stat = rig.run_as_user(&format!("stat --json{options}")).json(0);
        let ports = stat["adapters"].as_array().unwrap().iter().flat_map(|adapter| {
            let ports = adapter["ports"].as_array().unwrap().iter();
            ports.map(|port| format!("{}:{}", adapter["adapter"], port["port"]))
        });
        assert_eq!(ports.collect::<Vec<_>>().join(" "), expected);
    }
    rig.run("stat -a 7").fails(3, "there is no adapter 7");
    rig.run("stat -p 3").fails(3, "with a port 3");
    rig.run("stat -a 2c9:x").fails(2, "a GUID is written like");
    rig.run("partition add 1").fails(2, "choose one with --adapter");
    for line in ["partition add 1 -a 0 -p 2", "partition remove 1 -a 0x2c90200000102"] {
        rig.run(line).fails(2, "for all of an adapter's ports");
    }
    rig.run("sm -a 1").fails(1, "has a subnet manager of its own");
    rig.unload();
}

#[test]
fn each_command_says_that_it_lacks_rights_a_link_or_an_adapter() {
    let mut rig = Rig::single(Model::Lx);
    for line in [
        "fabric",
        "sm",
        "partition add 1",
        "partition remove 1",
        "rescan",
        "selftest",
        "perf",
        "perf 1",
    ] {
        rig.run_as_user(line).fails(4, "only an administrator");
    }
    rig.set_plugged(0, 1, false);
    rig.wait(1);
    for line in ["fabric", "rescan", "perf", "perf 2c90200000201"] {
        rig.run(line).fails(5, "has no link");
    }
    rig.world.unload().unwrap();
    for command in ["stat", "doctor", "fabric", "sm", "partition", "rescan", "selftest", "perf"] {
        let error = rig.run(&format!("{command} --json")).json(3);
        assert!(error["error"].as_str().unwrap().starts_with("there is no InfiniBand adapter"));
        assert!(rig.run(&format!("{command} --help")).output(0).contains("--json"));
    }
}

#[test]
fn a_closed_pipe_is_no_failure_but_a_full_disk_is() {
    struct Failing(io::ErrorKind);
    impl Write for Failing {
        fn write(&mut self, _: &[u8]) -> io::Result<usize> {
            Err(self.0.into())
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let mut rig = Rig::soft();
    for (kind, expected) in [(io::ErrorKind::BrokenPipe, 0), (io::ErrorKind::StorageFull, 1)] {
        let code =
            rig.world.run_program(rig.machines[0], ProcessOptions::default(), move |system| {
                ribs_tool::run(system, ["stat"], &mut Failing(kind), &mut Failing(kind))
            });
        assert_eq!(code.unwrap(), expected);
    }
}

#[test]
fn a_partitions_adapters_come_and_go() {
    let mut options = Options::default();
    options.manager.as_mut().unwrap().partitions = vec![1];
    let mut rig = Rig::new(one_switch(&[Model::Lx]), options, 1);
    let adapters = |rig: &mut Rig| {
        rig.wait(2);
        rig.world[rig.machines[0]].devices().with_id(r"RIBS\IPoIB").count()
    };
    assert!(rig.run("partition add 0x0001").output(0).contains("0x8001  membership: full"));
    assert!(adapters(&mut rig) == 2 && rig.is_connected(0, "ib1"));
    assert!(rig.run("partition add 8ABC").output(0).contains("the subnet manager has to add"));
    assert_eq!(adapters(&mut rig), 3);
    rig.run("partition remove 8001").output(0);
    assert!(adapters(&mut rig) == 2 && rig.is_connected(0, "ib0"));

    let list = rig.run_as_user("partition --json").json(0);
    let list = list["partitions"].as_array().unwrap().iter();
    let list: Value = list.map(|it| json!([it["pkey"], it["membership"]])).collect();
    assert_eq!(list, json!([["0xffff", "full"], ["0x8abc", "none"]]));
    rig.run("partition remove 1").fails(1, "has no partition 0x8001");
    rig.run("partition remove 7fff").fails(2, "the default partition");
    rig.run("partition add 10000").fails(2, "up to FFFF");
    rig.unload();
}

#[test]
fn the_software_hca_joins_a_partition_as_the_note_says() {
    let mut rig = Rig::soft();
    assert!(rig.run("partition add 5").output(0).contains("once it is disabled and enabled"));
    rig.restart_alphas_hca();
    assert_eq!(rig.run("partition list").output(0).matches("0x8005  membership: full").count(), 2);
    rig.unload();
}

#[test]
fn rescan_finds_a_unit_that_started_late_unless_sweeps_are_off() {
    for interval in [0, 1] {
        let mut world = World::new(one_switch(&[Model::Lx; 2]), Options::default());
        world.add_io_unit(1).unwrap().set_running(false);
        let mut rig = Rig::with(world, 1, &[&format!("IocPollInterval={interval}")], |_| ());
        rig.wait(15);
        rig.world.io_units[0].set_running(true);
        rig.wait(15);
        assert!(!rig.has_io_unit());
        match interval {
            0 => rig.run("rescan").fails(1, "its IocPollInterval is 0"),
            _ => assert_eq!(rig.run("rescan --json").json(0), json!({ "started": [0] })),
        }
        rig.wait(2);
        assert_eq!(rig.has_io_unit(), interval == 1);
        rig.unload();
    }
}
