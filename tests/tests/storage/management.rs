//! Aborts and resets. Storport stops the machine if one succeeds and leaves a request behind.

use anyhow::Result;
use ribs_sim_kernel::{Address, Operation, Payload};
use ribs_wire::srp::{IuType, TaskFunction, TskMgmt};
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
    for seed in 0..4 {
        let (mut rig, mut load) = (Rig::online(seed)?, light_load(seed));
        rig.begin_writes(&mut load)?;
        if seed < 2 {
            assert!(rig.execute(DISK, Operation::ResetTarget)?.is_success());
        } else {
            let reset = rig.adapter().reset_bus();
            rig.world.finish(&reset)?;
        }
        rig.work(&mut load, 0)?;
        assert!(load.failures.keys().eq([&SRB_STATUS_BUS_RESET]), "{:?}", load.failures);
        rig.check(&mut load)?;
        assert_eq!(rig.unit().journal.logins.len(), 2);
        rig.unload()?;
    }
    Ok(())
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
        assert_eq!(functions(&rig), [TaskFunction::LOGICAL_UNIT_RESET]);
        assert_eq!(rig.unit().journal.logins.len(), 1 + usize::from(is_deaf));
        assert_eq!(
            rig.logged().iter().any(|it| it.ends_with("a request for task management")),
            is_deaf
        );
        rig.unload()?;
    }
    Ok(())
}
