//! Aborts and resets. Storport stops the machine if one succeeds and leaves a request behind.

use anyhow::Result;
use ribs_sim::block_command;
use ribs_sim_hca::{CommandFault, Model};
use ribs_sim_kernel::{Address, Machine, Operation, Payload};
use ribs_wire::srp::{Descriptor, IuType, ResponseCode, Rsp, TaskFunction, TskMgmt};
use zerocopy::FromBytes;

use crate::rig::*;

fn functions(rig: &Rig) -> Vec<TaskFunction> {
    let all = rig.received(IuType::TSK_MGMT).into_iter();
    all.map(|iu| TskMgmt::read_from_bytes(iu).unwrap().function()).collect()
}

#[test]
fn an_abort_and_a_unit_reset_end_only_their_own_commands() -> Result<()> {
    for seed in 0..2 {
        let mut rig = Rig::online(seed)?;
        let (first, _) = rig.stall(1, bytes_out(512))?;
        let (second, _) = rig.stall(1, Payload::In(1 << 20))?;
        let (other, _) = rig.stall(0, Payload::In(512))?;
        let unit = Address { lun: 1, ..DISK };
        assert!(rig.execute(unit, Operation::Abort(first.clone()))?.is_success());
        assert_eq!(
            (rig.reply(&first)?.srb_status, second.is_finished()),
            (SRB_STATUS_ABORTED, false)
        );
        assert!(rig.execute(unit, Operation::ResetUnit)?.is_success());
        assert_eq!(
            (rig.reply(&second)?.srb_status, other.is_finished()),
            (SRB_STATUS_BUS_RESET, false)
        );

        rig.unit().faults.stalled.clear();
        assert!(rig.reply(&other)?.is_success());
        assert_eq!(functions(&rig), [TaskFunction::ABORT_TASK, TaskFunction::LOGICAL_UNIT_RESET]);
        assert!(rig.unit().journal.logins.len() == 1 && rig.unit().disks[1][0] == 0);
        rig.unload()?;
    }
    Ok(())
}

#[test]
fn a_reset_of_the_target_or_the_bus_logs_in_again() -> Result<()> {
    for seed in 0..26 {
        let (mut rig, mut load) = (Rig::online(seed)?, light_load(seed));
        // The target may have answered all of the load by the time that the reset begins.
        let (stalled, _) = rig.stall(1, Payload::In(512))?;
        rig.begin_writes(&mut load)?;
        if seed < 6 {
            let reset = if seed < 2 { Operation::ResetTarget } else { Operation::ResetBus };
            assert!(rig.execute(DISK, reset)?.is_success());
        } else {
            let reset = rig.adapter().reset_bus();
            assert!(rig.world.finish(&reset)?);
        }
        rig.work(&mut load, 0)?;
        assert_eq!(stalled.take().unwrap().srb_status, SRB_STATUS_BUS_RESET);
        assert!(load.failures.keys().all(|&it| it == SRB_STATUS_BUS_RESET), "{:?}", load.failures);
        rig.check(&mut load)?;
        assert_eq!(rig.unit().journal.logins.len(), 2);
        rig.unload()?;
    }
    Ok(())
}

/// Seven such buffers take the bounce pages, which all targets share.
#[test]
fn a_command_waits_for_its_own_targets_map_registers_and_a_bus_reset_ends_it() -> Result<()> {
    let mut rig = Rig::new(Model::Lx, 1, &[])?;
    rig.unit().controllers[0].targets.push(7);
    rig.await_disks(4)?;
    rig.world.run_for(SECOND)?;
    let read = || block_command(0, Payload::In(1 << 20));
    for status in [SRB_STATUS_SUCCESS, SRB_STATUS_BUS_RESET] {
        rig.unit().faults.stalled.insert(0);
        let seen = rig.received(IuType::CMD).len();
        let reads = [(); 8].map(|()| rig.adapter().submit(DISK, read()));
        rig.world.run_for(SECOND)?;
        // Storport has given up repeating it by then.
        let other = rig.execute(Address { target: 1, lun: 1 }, read())?;
        assert_eq!(
            (other.srb_status, rig.received(IuType::CMD).len()),
            (SRB_STATUS_BUSY, seen + 7)
        );
        if status == SRB_STATUS_BUS_RESET {
            let reset = rig.adapter().reset_bus();
            assert!(rig.world.finish(&reset)?);
        }
        rig.unit().faults.stalled.clear();
        for read in reads {
            assert_eq!(rig.reply(&read)?.srb_status, status);
        }
    }
    rig.unload()
}

/// No interrupt is needed for that, and no other processor.
#[test]
fn a_bus_reset_completes_its_requests_and_leaves_no_key_behind() -> Result<()> {
    for seed in 0..2 {
        let mut rig = Rig::online(seed)?;
        let (read, iu) = rig.stall(1, Payload::In(512))?;
        let slow = CommandFault::Stall(2 * SECOND);
        rig.card.probe.inject(|it| it.nth_command = Some((0, slow)));
        let reset = rig.adapter().reset_bus();
        assert!(rig.world.finish(&reset)?);
        assert_eq!(read.take().unwrap().srb_status, SRB_STATUS_BUS_RESET);
        assert_eq!(rig.try_disk()?, SRB_STATUS_SUCCESS);
        rig.unit().probe(Descriptor::read_from_suffix(&iu).unwrap().1, true);
        rig.world.run_for(SECOND)?;
        assert_eq!(rig.unit().journal.probes, [false]);
        rig.unload()?;
    }
    Ok(())
}

#[test]
fn a_write_that_sticks_in_the_target_cannot_land_after_a_later_one() -> Result<()> {
    type Ending = fn(&mut Rig) -> Result<()>;
    let endings: [Ending; 3] = [
        |rig| rig.execute(DISK, Operation::ResetTarget).map(drop),
        |rig| {
            rig.set_plugged(1, true);
            Ok(())
        },
        |rig| {
            rig.set_plugged(1, false);
            rig.act_on_hca(Machine::restart)?;
            rig.set_plugged(1, true);
            Ok(())
        },
    ];
    for end in endings {
        let mut rig = Rig::online(0)?;
        rig.unit().faults.sticking.insert(0);
        let stuck = rig.adapter().submit(DISK, block_command(0, bytes_out(512)));
        rig.world.run_for(SECOND)?;
        rig.unit().faults.sticking.clear();
        assert_eq!(rig.unit().faults.stuck.len(), 1);
        end(&mut rig)?;
        assert_eq!(rig.reply(&stuck)?.srb_status, SRB_STATUS_BUS_RESET);
        assert!(rig.execute(DISK, block_command(0, bytes_out(512)))?.is_success());
        assert_eq!(rig.unit().faults.stuck, []);
        rig.unload()?;
    }
    Ok(())
}

/// Has the link drop with a write to each of these units unanswered, and runs until the next login.
fn owe_resets(rig: &mut Rig, luns: &[u8]) -> Result<()> {
    luns.iter().try_for_each(|&lun| rig.stall(lun, bytes_out(512)).map(drop))?;
    rig.set_plugged(1, true);
    rig.await_logins(2)?;
    rig.unit().faults.stalled.clear();
    Ok(())
}

fn refuse_resets(rig: &mut Rig) {
    rig.unit().faults.responses = Some(Box::new(|iu| {
        iu.get_mut(Rsp::SIZE + 3).into_iter().for_each(|code| *code = ResponseCode::FAILED.0);
        true
    }));
}

#[test]
fn storports_reset_serves_for_an_owed_one_that_is_never_answered() -> Result<()> {
    let mut rig = Rig::online(0)?;
    owe_resets(&mut rig, &[0])?;
    let mut is_dropped = false;
    rig.unit().faults.responses = Some(Box::new(move |iu| {
        iu.len() != Rsp::SIZE + 4 || std::mem::replace(&mut is_dropped, true)
    }));
    assert_eq!([rig.try_disk()?, rig.try_disk()?], [SRB_STATUS_BUS_RESET, SRB_STATUS_SUCCESS]);
    assert_eq!(functions(&rig), [TaskFunction::LOGICAL_UNIT_RESET; 2]);
    assert_eq!(rig.unit().journal.logins.len(), 2);
    rig.unload()
}

/// One target holds the unit's commands meanwhile. The other is so slow that it is scanned first.
#[test]
fn a_slow_reset_takes_no_other_unit_down() -> Result<()> {
    for (holds_commands, seconds) in [(true, 25), (false, 60)] {
        let mut rig = Rig::online(0)?;
        rig.unit().faults.slow_to_reset.insert(0);
        owe_resets(&mut rig, &[0])?;
        rig.unit().faults.stalled.extend(holds_commands.then_some(0));
        rig.unit().disks.push(vec![0; 512]);
        for _ in 0..seconds {
            rig.world.run_for(SECOND)?;
            assert!(rig.adapter().units().len() >= 2);
        }
        assert_eq!(rig.adapter().units().len(), if holds_commands { 2 } else { 3 });
        let write = block_command(0, bytes_out(512));
        assert!(rig.execute(Address { lun: 1, ..DISK }, write)?.is_success());
        rig.unit().faults = Default::default();
        assert_eq!(rig.try_disk()?, SRB_STATUS_SUCCESS);
        rig.await_disks(3)?;
        assert_eq!((functions(&rig).len(), rig.unit().journal.logins.len()), (1, 2));
        rig.unload()?;
    }
    Ok(())
}

#[test]
fn refusals_that_come_together_are_all_logged() -> Result<()> {
    let mut rig = Rig::online(0)?;
    rig.unit().faults.slow_to_reset.extend([0, 1]);
    refuse_resets(&mut rig);
    owe_resets(&mut rig, &[0, 1])?;
    rig.world.run_for(SECOND)?;
    rig.unit().faults.slow_to_reset.clear();
    rig.world.run_for(SECOND)?;
    let line = |lun| format!("LUN {lun} of SCSI target 0 fails until it can be reset: FAILED");
    assert_eq!(rig.logged()[1..], [0, 1].map(line));
    rig.unload()
}

#[test]
fn a_unit_that_refuses_the_reset_that_it_is_owed_fails_alone() -> Result<()> {
    let mut rig = Rig::online(0)?;
    refuse_resets(&mut rig);
    owe_resets(&mut rig, &[0])?;
    assert_eq!([rig.try_disk()?, rig.try_disk()?], [SRB_STATUS_BUS_RESET; 2]);
    assert!(
        rig.execute(Address { lun: 1, ..DISK }, block_command(0, bytes_out(512)))?.is_success()
    );
    rig.await_disks(2)?;
    assert_eq!(rig.logged()[1..], ["LUN 0 of SCSI target 0 fails until it can be reset: FAILED"]);
    rig.unit().faults.responses = None;
    assert_eq!(rig.try_disk()?, SRB_STATUS_SUCCESS);
    rig.unload()
}

#[test]
fn a_command_that_times_out_is_ended_even_if_the_target_is_deaf() -> Result<()> {
    for is_deaf in [false, true] {
        let mut rig = Rig::online(0)?;
        rig.unit().faults.responses = Some(Box::new(move |_| !is_deaf));
        let (stuck, _) = rig.stall(1, bytes_out(512))?;
        assert_eq!(rig.reply(&stuck)?.srb_status, SRB_STATUS_BUS_RESET);
        rig.unit().faults.responses = None;
        assert_eq!(rig.try_disk()?, SRB_STATUS_SUCCESS);
        let resets = vec![TaskFunction::LOGICAL_UNIT_RESET; 1 + usize::from(is_deaf)];
        assert_eq!(functions(&rig), resets);
        assert_eq!(rig.unit().journal.logins.len(), 1 + usize::from(is_deaf));
        assert_eq!(
            rig.logged().iter().any(|it| it.ends_with("a request for task management")),
            is_deaf
        );
        rig.unload()?;
    }
    Ok(())
}
