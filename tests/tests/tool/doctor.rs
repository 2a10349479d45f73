//! `ribs doctor`, with each cause staged.

use ribs_infinihost::query::FirmwareVersion;
use ribs_sim::{Options, World};
use ribs_sim_fabric::{Broadcast, Link, ManagerConfig};
use ribs_sim_hca::Model;
use ribs_wire::{
    LinkSpeed, LinkWidth, Mtu, Rate,
    smp::{PhysicalState, PortInfo, Smp},
};

use crate::rig::*;

/// Requires these problems and notes, and no others. Returns the text.
#[track_caller]
fn assert_finds(rig: &mut Rig, options: &str, problems: &[&str], notes: &[&str]) -> String {
    rig.wait(3);
    let code = u8::from(!problems.is_empty());
    let report = rig.run_as_user(&format!("doctor --json{options}")).json(code);
    let causes = |severity| {
        let findings = report["findings"].as_array().unwrap().iter();
        let findings = findings.filter(|it| it["severity"] == severity);
        findings.map(|it| it["cause"].as_str().unwrap()).collect::<Vec<_>>()
    };
    assert_eq!([causes("problem"), causes("note")], [problems, notes]);
    rig.run_as_user(&format!("doctor{options}")).output(code)
}

#[test]
fn a_healthy_link_has_no_finding() {
    for mut rig in [Rig::single(Model::Ex), Rig::single(Model::Lx)] {
        assert!(assert_finds(&mut rig, "", &[], &[]).ends_with("No problem found.\n"));
        rig.unload();
    }
}

#[test]
fn a_missing_cable_is_a_problem_unless_the_other_port_has_one() {
    let rig = &mut Rig::single(Model::Ex);
    rig.set_plugged(0, 2, false);
    assert_finds(rig, "", &[], &["no-cable"]);
    assert_finds(rig, " --port 2", &["no-cable"], &[]);
    rig.set_plugged(0, 1, false);
    assert_finds(rig, "", &["no-cable"; 2], &[]);
}

#[test]
fn a_manager_that_never_came_or_has_gone_is_missed() {
    let rig = &mut Rig::new(one_switch(&[Model::Lx]), unmanaged(), 1);
    let remedy = format!("Run `ribs sm -a {}`", rig.port_guid(0));
    assert!(assert_finds(rig, "", &["no-subnet-manager"], &[]).contains(&remedy));
    rig.world.fabric.set_manager(Some(ManagerConfig::default()));
    assert_finds(rig, "", &[], &[]);
    rig.world.fabric.set_manager(None);
    assert!(assert_finds(rig, "", &["no-subnet-manager"], &[]).contains("no longer answers"));
}

#[test]
fn a_narrow_link_is_named_with_the_group_that_it_cannot_join() {
    let rig = &mut Rig::single(Model::Lx);
    let limit = Link { width: LinkWidth::X1, speed: LinkSpeed::SDR };
    rig.world.fabric.set_link_limit(rig.cards[0].guid, 1, limit);
    let text = assert_finds(rig, "", &["narrow-link", "group-rate"], &["slow-link"]);
    assert!(text.contains("a rate of 10 Gb/s, but the port only 2.5 Gb/s"));
    assert!(text.contains("`rate=2`") && text.contains("`ribs sm --rate 2.5`"));
}

#[test]
fn each_fault_of_a_partition_is_named() {
    let rig = &mut Rig::single(Model::Lx);
    assert!(assert_finds(rig, " --pkey 12", &["missing-pkey"], &[]).contains("0x8012"));
    for (group, cause, words) in [
        (Some((Mtu::B4096, Rate::G10)), "group-mtu", "4096 bytes, but the port only 2048"),
        (Some((Mtu::B2048, Rate::G40)), "group-rate", "40 Gb/s, but the port only 20 Gb/s"),
        (None, "no-broadcast-group", "`ipoib`"),
    ] {
        rig.world.fabric.set_broadcast(group.map(|(mtu, rate)| Broadcast { mtu, rate }));
        assert!(assert_finds(rig, "", &[cause], &[]).contains(words));
    }
    rig.run("partition add 7").output(0);
    assert_finds(rig, "", &["no-broadcast-group", "missing-pkey"], &[]);
}

#[test]
fn old_firmware_is_named_and_a_refused_card_is_hinted_at() {
    let world = || World::new(one_switch(&[Model::Ex]), Options::default());
    let rig = &mut Rig::with(world(), 1, &[], |card| card.firmware = FirmwareVersion(5, 1, 400));
    let text = assert_finds(rig, "", &["old-firmware"], &[]);
    assert!(
        text.contains("5.1.400 is old: the card's last is 5.3.0") && text.contains("MT_0370130002")
    );
    let rig = &mut Rig::with(world(), 1, &[], |card| card.firmware = FirmwareVersion(5, 0, 1));
    rig.run_as_user("doctor").fails(3, "firmware that is too old");
    rig.world.add_soft_hca(rig.machines[0]).unwrap();
    assert!(assert_finds(rig, "", &[], &["no-card"]).contains("firmware that is too old"));
}

#[test]
fn a_disabled_port_is_named() {
    let rig = &mut Rig::single(Model::Lx);
    rig.configure_port(Smp::set(1, &PortInfo::ZERO.with_physical_state(PhysicalState::DISABLED)));
    assert_finds(rig, "", &["port-disabled"], &[]);
}
