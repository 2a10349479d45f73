//! Targets, cables, cards and memory that fail, mostly in the middle of writes.

use std::{cell::RefCell, collections::BTreeSet, ops::Range, rc::Rc};

use anyhow::{Context, Result, ensure};
use ribs_infinihost::regs::CatastrophicKind;
use ribs_sim::{DiskLoad, block_command};
use ribs_sim_hca::Model;
use ribs_sim_kernel::{Address, CallSite, DeviceState, Machine, Payload};
use ribs_sim_srp::Controller;
use ribs_tests::traced;
use ribs_wire::{
    cm::Rep,
    mad::Attribute,
    srp::{IuType, ResponseFlags, Rsp},
};
use zerocopy::{FromBytes, IntoBytes};

use crate::rig::*;

/// Has `fault` strike in the middle of writes, and mend what it broke. Every request must end, in
/// success or with one of `statuses`, and the disk must work again.
fn survives(
    seeds: Range<u64>,
    statuses: &[u8],
    fault: impl Fn(&mut Rig, &mut DiskLoad) -> Result<()>,
) -> Result<()> {
    for seed in seeds {
        let run = || {
            let (mut rig, mut load) = (Rig::online(seed)?, light_load(seed));
            rig.begin_writes(&mut load)?;
            fault(&mut rig, &mut load)?;
            rig.work(&mut load, 0)?;
            ensure!(load.failures.keys().all(|it| statuses.contains(it)), "{:?}", load.failures);
            rig.await_disks(2)?;
            rig.check(&mut load)?;
            rig.unload()
        };
        run().with_context(|| format!("seed {seed}"))?;
    }
    Ok(())
}

#[test]
fn s1_a_target_may_start_after_the_host() -> Result<()> {
    for interval in ["IocPollInterval=1", "IocPollInterval=5000"] {
        let mut rig = Rig::new(Model::Lx, 0, &[interval])?;
        rig.unit().set_running(false);
        rig.world.run_for(30 * SECOND)?;
        rig.unit().set_running(true);
        rig.world.run_for(30 * SECOND)?;
        if interval.ends_with("=1") {
            assert_eq!(rig.devices(), []);
            rig.act_on_hca(Machine::rescan)?;
        }
        rig.await_disks(2)?;
        rig.check(&mut light_load(0))?;
        assert_eq!(rig.logged(), [""; 0]);
        rig.unload()?;
    }
    Ok(())
}

#[test]
fn s1_a_target_may_be_unloaded_and_return() -> Result<()> {
    survives(0..3, &[SRB_STATUS_BUS_RESET], |rig, load| {
        rig.unit().set_running(false);
        rig.world.run_for(10 * SECOND)?;
        load.step(None)?;
        ensure!(!load.failures.is_empty());
        // A failed write excuses no block's holding what was never sent.
        ensure!((0..DISK_SIZE / 512).all(|block| load.compare(block, &[0xee; 512]).is_err()));
        rig.unit().set_running(true);
        Ok(())
    })
}

/// Has the unit vanish, or only its controller, and a sweep miss it.
fn take_away(rig: &mut Rig, is_whole: bool) -> Result<()> {
    rig.unit().set_running(false);
    if !is_whole {
        rig.unit().controllers.clear();
        rig.unit().set_running(true);
    }
    rig.world.run_for(SECOND)?;
    rig.act_on_hca(Machine::rescan)
}

fn bring_back(rig: &mut Rig) {
    rig.unit().controllers = vec![Controller::new(rig.unit().guid)];
    rig.unit().set_running(true);
}

#[test]
fn a_sweep_removes_nothing_while_commands_wait() -> Result<()> {
    for is_whole in [true, false] {
        survives(0..1, &[SRB_STATUS_BUS_RESET], |rig, load| {
            let devices = rig.devices();
            take_away(rig, is_whole)?;
            load.step(Some(rig.adapter()))?;
            rig.world.run_for(20 * SECOND)?;
            bring_back(rig);
            rig.work(load, 0)?;
            rig.world.run_for(LIMIT)?;
            ensure!(!traced(&rig.world, "alpha", &["is no longer reported"]));
            assert_eq!(rig.devices(), devices);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn s1_a_target_that_stays_away_loses_its_devices_and_gets_them_back_unasked() -> Result<()> {
    let statuses = [SRB_STATUS_BUS_RESET, SRB_STATUS_SELECTION_TIMEOUT, SRB_STATUS_NO_DEVICE];
    for (seeds, is_whole) in [(0..2, true), (2..3, false)] {
        survives(seeds, &statuses, |rig, load| {
            take_away(rig, is_whole)?;
            load.step(Some(rig.adapter()))?;
            rig.work(load, 0)?;
            rig.world.run_for(5 * LIMIT)?;
            let left = usize::from(!is_whole);
            ensure!(rig.devices().len() == left && rig.alpha().images().len() == 2 + left);
            bring_back(rig);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn either_cable_may_be_pulled() -> Result<()> {
    for is_ours in [true, false] {
        survives(0..3, &[SRB_STATUS_BUS_RESET], |rig, _| {
            let node = if is_ours { rig.card.guid } else { rig.unit().guid };
            rig.world.fabric.set_plugged(node, 1, false);
            rig.world.run_for(10 * SECOND)?;
            rig.world.fabric.set_plugged(node, 1, true);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn commands_wait_for_reconnect_timeout_and_then_fail_until_the_target_is_back() -> Result<()> {
    let mut rig = Rig::new(Model::Lx, 0, &["ReconnectTimeout=5"])?;
    rig.await_disks(2)?;
    rig.set_plugged(1, false);
    rig.world.run_for(SECOND)?;
    let began = rig.world.clock.now();
    assert_eq!([rig.try_disk()?, rig.try_disk()?], [SRB_STATUS_SELECTION_TIMEOUT; 2]);
    assert_eq!((rig.world.clock.now() - began).as_secs_f32().round(), 4.0);
    rig.world.run_for(LIMIT)?;
    assert_eq!((rig.devices().len(), rig.logged().len()), (2, 1), "{:?}", rig.logged());
    rig.set_plugged(1, true);
    rig.world.run_for(5 * SECOND)?;
    assert_eq!(rig.try_disk()?, SRB_STATUS_SUCCESS);
    rig.unload()
}

#[test]
fn no_command_times_out_while_it_waits_for_the_target() -> Result<()> {
    let mut rig = Rig::new(Model::Lx, 0, &["ReconnectTimeout=600"])?;
    rig.await_disks(2)?;
    for is_removed in [false, true] {
        rig.set_plugged(1, false);
        rig.world.run_for(SECOND)?;
        let write = rig.adapter().submit(DISK, block_command(0, bytes_out(512)));
        rig.world.run_for(2 * LIMIT)?;
        assert!(!write.is_finished() && !traced(&rig.world, "alpha", &["timed out"]));
        match is_removed {
            false => rig.set_plugged(1, true),
            true => rig.act_on_hca(Machine::disable)?,
        }
        let status = if is_removed { SRB_STATUS_NO_DEVICE } else { SRB_STATUS_SUCCESS };
        assert_eq!(rig.reply(&write)?.srb_status, status);
    }
    rig.unload()
}

#[test]
fn the_other_port_takes_over() -> Result<()> {
    let (mut rig, mut load) = (Rig::new(Model::Ex, 0, &[])?, light_load(0));
    rig.await_disks(2)?;
    for port in [1, 2] {
        rig.world.run_for(20 * SECOND)?;
        rig.begin_writes(&mut load)?;
        rig.set_plugged(port, false);
        rig.work(&mut load, 0)?;
        rig.check(&mut load)?;
        rig.set_plugged(port, true);
    }
    assert!(load.failures.keys().eq([&SRB_STATUS_BUS_RESET]), "{:?}", load.failures);
    rig.unload()
}

#[test]
fn the_card_may_fail() -> Result<()> {
    survives(0..3, &[SRB_STATUS_BUS_RESET], |rig, _| {
        rig.card.probe.inject(|it| it.catastrophe = Some(CatastrophicKind::INTERNAL));
        rig.await_logins(2)
    })
}

#[test]
fn the_machine_may_sleep() -> Result<()> {
    survives(0..3, &[], |rig, _| {
        rig.act_on_hca(|machine, _| machine.sleep())?;
        rig.world.run_for(LIMIT)?;
        let awake = rig.alpha().wake();
        rig.world.finish(&awake)
    })
}

#[test]
fn each_device_may_be_restarted_disabled_or_fail() -> Result<()> {
    for depth in 0..3 {
        let path = |rig: &Rig| match depth {
            0 => rig.hca.clone(),
            _ => rig.devices().swap_remove(depth - 1).instance_path,
        };
        survives(depth as u64..depth as u64 + 2, &[], |rig, _| {
            rig.act(Machine::restart, &path(rig))
        })?;
        let removals: [Action; 2] = [Machine::disable, Machine::surprise_remove];
        for (remove, is_surprise) in removals.into_iter().zip([false, true]) {
            survives(
                depth as u64..depth as u64 + 2,
                &[SRB_STATUS_BUS_RESET, SRB_STATUS_SELECTION_TIMEOUT, SRB_STATUS_NO_DEVICE],
                |rig, load| {
                    let device = path(rig);
                    rig.act(remove, &device)?;
                    rig.work(load, 0)?;
                    match (depth, is_surprise) {
                        (0, true) => rig.world.plug(rig.alpha, 0, |_| ()).map(drop),
                        _ => rig.act(Machine::enable, &device),
                    }
                },
            )?;
        }
    }
    Ok(())
}

/// Or writes for one target's disk would reach another's.
#[test]
fn a_restart_gives_no_scsi_id_to_another_target() -> Result<()> {
    let mut rig = Rig::new(Model::Lx, 0, &[])?;
    rig.unit().controllers[0].targets = vec![7, 8];
    rig.await_disks(4)?;
    rig.unit().controllers[0].targets.remove(0);
    rig.act_on_hca(Machine::rescan)?;
    rig.world.run_for(SECOND)?;
    rig.act_on_hca(Machine::restart)?;
    let second = rig.execute(Address { target: 1, lun: 0 }, block_command(0, Payload::In(512)))?;
    assert!(
        second.is_success() && !rig.execute(DISK, block_command(0, bytes_out(512)))?.is_success()
    );
    assert_eq!(rig.unit().disks[0][0], 0);
    rig.unload()
}

#[test]
fn a_malformed_response_ends_the_channel_and_no_command_well() -> Result<()> {
    fn header(iu: &mut [u8]) -> &mut Rsp {
        Rsp::mut_from_prefix(iu).unwrap().0
    }
    type Damage = fn(&mut Vec<u8>);
    let cases: [(Damage, _); 8] = [
        (|iu| iu.truncate(15), "without a whole header"),
        (|iu| iu.truncate(35), "shorter than it says"),
        (|iu| iu[0] = IuType::LOGIN_RSP.0, "of an unknown type"),
        (|iu| header(iu).set_tag(u64::MAX), "a response to no request"),
        (
            |iu| {
                *header(iu) =
                    header(iu).with_flags(ResponseFlags::SENSE_VALID).with_sense_length(u32::MAX)
            },
            "shorter than it says",
        ),
        (
            |iu| {
                *header(iu) =
                    header(iu).with_flags(ResponseFlags::DATA_IN_UNDER).with_data_in_residual(513)
            },
            "an impossible residual count",
        ),
        (|iu| header(iu).set_tag(1), "a response to no request"),
        (|iu| iu.resize(2000, 0), "the connection has failed"),
    ];
    let mut rig = Rig::online(0)?;
    for (damage, cause) in cases {
        rig.world.run_for(60 * SECOND)?;
        rig.unit().faults.responses = Some(Box::new(move |iu| {
            damage(iu);
            true
        }));
        let seen = rig.logged().len();
        assert_eq!(rig.try_disk()?, SRB_STATUS_BUS_RESET, "{cause}");
        rig.unit().faults.responses = None;
        assert_eq!(rig.try_disk()?, SRB_STATUS_SUCCESS);
        assert!(
            matches!(&rig.logged()[seen..], [line] if line.contains(cause)),
            "{:?}",
            rig.logged()
        );
    }
    rig.unload()
}

#[test]
fn a_malformed_reply_to_the_login_is_refused() -> Result<()> {
    let mut rig = Rig::new(Model::Lx, 0, &[])?;
    // Its type, its request limit and its descriptor formats.
    for (offset, byte, cause) in [
        (0, 0, "does not answer the login"),
        (4, 0xff, "a negative request limit"),
        (25, 0, "it lacks direct or indirect descriptors"),
    ] {
        rig.unit().faults.mads = Some(Box::new(move |mad| {
            const PRIVATE_DATA: usize = 60;
            if mad.header.attribute_id() == Rep::ID {
                mad.as_mut_bytes()[PRIVATE_DATA + offset] = byte;
            }
            true
        }));
        rig.world.run_for(30 * SECOND)?;
        assert!(rig.logged().last().is_some_and(|it| it.ends_with(cause)), "{:?}", rig.logged());
        assert_eq!(
            (rig.try_disk()?, rig.received(IuType::CMD).len()),
            (SRB_STATUS_SELECTION_TIMEOUT, 0)
        );
    }
    rig.unit().faults.mads = None;
    rig.await_disks(2)?;
    assert_eq!(rig.logged().len(), 3);
    rig.unload()
}

/// From the unit's start to its first I/O. A device may fail to start; otherwise the disk works.
#[test]
fn each_allocation_fails() -> Result<()> {
    let mut rig = Rig::new(Model::Lx, 0, &["QueueDepth=2"])?;
    let (tried, mut load) = (Rc::new(RefCell::new(BTreeSet::<CallSite>::new())), light_load(0));
    load.depth = 2;
    rig.await_disks(2)?;
    let unit = rig.devices().swap_remove(0).instance_path;
    loop {
        rig.act(Machine::disable, &unit)?;
        let sites = tried.clone();
        let fault = rig
            .alpha()
            .fail_allocation(0)
            .only_where(move |it| sites.borrow_mut().insert(it.clone()));
        let started = rig.act(Machine::enable, &unit).is_ok();
        rig.world.run_for(2 * SECOND)?;
        if started && matches!(&rig.devices()[..], [_, it] if it.state == DeviceState::Started) {
            rig.await_disks(2)
                .and_then(|()| rig.work(&mut load, 4096))
                .with_context(|| format!("{:?}", fault.site()))?;
        }
        rig.alpha().fail_allocation(u64::MAX);
        if fault.site().is_none() {
            break;
        }
    }
    assert!(tried.borrow().len() > 50 && load.failures.is_empty(), "{:?}", load.failures);
    rig.check(&mut load)?;
    rig.unload()
}
