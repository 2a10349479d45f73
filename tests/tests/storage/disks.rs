//! Logins and commands, with a target that behaves.

use anyhow::Result;
use ribs_sim::{DiskLoad, block_command};
use ribs_sim_hca::Model;
use ribs_sim_kernel::{Address, Machine, Operation, Payload};
use ribs_tests::{debug_packages, traced};
use ribs_wire::srp::{
    self, AerReq, BufferFormat, Cmd, Descriptor, Header, Indirect, IuType, LoginRejection,
    ResponseFlags, Rsp,
};
use zerocopy::FromBytes;

use crate::rig::*;

#[test]
fn data_moves_by_direct_and_indirect_descriptors() -> Result<()> {
    for (seed, model) in (0..).zip([Model::Lx, Model::Lx, Model::Ex, Model::Ex]) {
        let mut rig = match seed {
            3 => Rig::with(&debug_packages(), model, seed, &[])?,
            _ => Rig::new(model, seed, &[])?,
        };
        rig.await_disks(2)?;
        let mut load = DiskLoad::new(seed, Address { lun: 1, ..DISK }, DISK_SIZE);
        rig.work(&mut load, 4 << 20)?;
        assert!(load.failures.is_empty() && load.moved >= 4 << 20, "{:?}", load.failures);
        assert!(
            rig.unit().disks[1] == load.disk() && rig.unit().disks[0].iter().all(|&it| it == 0)
        );

        let data = load.disk()[..1 << 20].to_vec();
        assert!(rig.execute(DISK, block_command(1, Payload::Out(data[..].into())))?.is_success());
        assert!(rig.execute(DISK, block_command(1, Payload::In(1 << 20)))?.data == data);
        let commands =
            rig.received(IuType::CMD).into_iter().map(|iu| Cmd::read_from_prefix(iu).unwrap().0);
        let formats: Vec<_> =
            commands.map(|it| it.data_out_format().max(it.data_in_format())).collect();
        assert!(
            formats.contains(&BufferFormat::DIRECT) && formats.contains(&BufferFormat::INDIRECT)
        );
        assert_eq!(rig.logged(), [""; 0]);

        rig.act_on_hca(Machine::disable)?;
        rig.world.run_for(SECOND)?;
        assert_eq!((rig.received(IuType::I_LOGOUT).len(), rig.unit().channel_count()), (1, 0));
        rig.unload()?;
    }
    Ok(())
}

#[test]
fn sense_data_and_residuals_reach_the_class_driver() -> Result<()> {
    let mut rig = Rig::online(0)?;
    let reply = rig.execute(DISK, block_command(DISK_SIZE / 512, Payload::In(512)))?;
    assert_eq!((reply.srb_status, reply.scsi_status, reply.transferred), (SRB_STATUS_ERROR, 2, 0));
    // ILLEGAL REQUEST, LOGICAL BLOCK ADDRESS OUT OF RANGE, cut to the room that there is.
    assert_eq!((reply.sense.len(), reply.sense[2], reply.sense[12]), (18, 5, 0x21));

    for (room, transferred, status) in [
        (36, 36, SRB_STATUS_SUCCESS),
        (200, 36, SRB_STATUS_DATA_OVERRUN),
        (12, 12, SRB_STATUS_DATA_OVERRUN),
    ] {
        let inquiry = Operation::Command {
            cdb: vec![0x12, 0, 0, 0, 200, 0],
            payload: Payload::In(room),
            timeout: LIMIT,
        };
        let reply = rig.execute(DISK, inquiry)?;
        assert_eq!(
            (reply.srb_status, reply.transferred, &reply.data[8..12]),
            (status, transferred, &b"ribs"[..])
        );
    }
    let absent = rig.execute(Address { target: 1, lun: 0 }, block_command(0, Payload::None))?;
    assert_eq!(absent.srb_status, SRB_STATUS_SELECTION_TIMEOUT);
    rig.unload()
}

#[test]
fn a_write_is_not_done_until_the_target_says_so() -> Result<()> {
    let mut rig = Rig::online(0)?;
    rig.unit().faults.responses = Some(Box::new(|_| false));
    let write = rig.adapter().submit(DISK, block_command(0, bytes_out(4096)));
    rig.world.run_for(30 * SECOND)?;
    assert!(rig.unit().disks[0][..4096] == [0x5a; 4096] && !write.is_finished());
    rig.set_plugged(1, false);
    assert_eq!(rig.reply(&write)?.srb_status, SRB_STATUS_BUS_RESET);
    rig.unload()
}

#[test]
fn a_busy_target_is_an_error_with_its_status_and_the_whole_length() -> Result<()> {
    let mut rig = Rig::online(0)?;
    // BUSY and TASK SET FULL.
    for status in [0x08, 0x28] {
        rig.unit().faults.responses = Some(Box::new(move |iu| {
            let (header, _) = Rsp::mut_from_prefix(iu).unwrap();
            let nothing =
                header.with_flags(ResponseFlags::DATA_IN_UNDER).with_data_in_residual(512);
            *header = nothing.with_status(status);
            true
        }));
        let it = rig.execute(DISK, block_command(0, Payload::In(512)))?;
        assert_eq!(
            (it.srb_status, it.scsi_status, it.transferred),
            (SRB_STATUS_ERROR, status, 512)
        );
    }
    rig.unload()
}

/// A probe that is refused ends the channel, so each has a command of its own.
#[test]
fn a_key_covers_one_buffer_in_one_direction_until_its_request_completes() -> Result<()> {
    type Change = fn(Descriptor) -> Descriptor;
    const PIECE: usize = 512 << 10;
    const LIST: usize = Cmd::SIZE + Indirect::SIZE;
    let same: Change = |it| it;
    let longer: Change = |it| it.with_length(it.length() + 1);
    let earlier: Change = |it| it.with_address(it.address().wrapping_sub(1));
    // The buffer's size, and a descriptor's place and length: a direct one, a table, and its pieces.
    let descriptors = [
        (1024, Cmd::SIZE, 1024),
        (PIECE + 1024, Cmd::SIZE, 2 * Descriptor::SIZE),
        (PIECE + 1024, LIST, PIECE),
        (PIECE + 1024, LIST + Descriptor::SIZE, 1024),
    ];
    for (seed, (size, place, length)) in (0..).zip(descriptors) {
        let mut rig = Rig::online(seed)?;
        for is_read in [true, false] {
            let may_write = is_read && length != 2 * Descriptor::SIZE;
            // What the target tries, whether in the key's direction, and whether after the end.
            for (change, along, after, allowed) in [
                (same, true, false, true),
                (same, false, false, false),
                (longer, true, false, false),
                (earlier, true, false, false),
                (same, true, true, false),
            ] {
                let (request, iu) =
                    rig.stall(1, if is_read { Payload::In(size) } else { bytes_out(size) })?;
                let (memory, _) = Descriptor::read_from_prefix(&iu[place..]).unwrap();
                assert_eq!(memory.length() as usize, length);
                if after {
                    rig.unit().faults.stalled.clear();
                    assert!(rig.reply(&request)?.is_success());
                }
                rig.unit().probe(change(memory), may_write == along);
                rig.world.run_for(SECOND)?;
                assert_eq!(
                    rig.unit().journal.probes.pop(),
                    Some(allowed),
                    "{length} {is_read} {along} {after}"
                );
                rig.unit().faults.stalled.clear();
                rig.world.run_for(10 * SECOND)?;
                assert_eq!(rig.try_disk()?, SRB_STATUS_SUCCESS);
            }
        }
        rig.unload()?;
    }
    Ok(())
}

#[test]
fn few_credits_are_enough() -> Result<()> {
    for credits in [1, 2, 5] {
        let mut rig = Rig::new(Model::Lx, credits as u64, &[])?;
        rig.unit().faults.credits = Some(credits);
        rig.await_disks(2)?;
        rig.check(&mut light_load(0))?;
        rig.unload()?;
    }
    Ok(())
}

#[test]
fn s2_every_request_of_the_targets_is_answered() -> Result<()> {
    let mut rig = Rig::new(Model::Lx, 0, &[])?;
    let grant = Header::ZERO.with_kind(IuType::CRED_REQ).with_tag(70).with_request_limit_delta(8);
    (rig.unit().faults.credits, rig.unit().faults.greeting) = (Some(0), vec![grant.0.into()]);
    rig.await_disks(2)?;
    let mut load = light_load(0);
    rig.begin_writes(&mut load)?;
    rig.unit().send(&grant.with_tag(71).0);

    // UNIT ATTENTION, REPORTED LUNS DATA HAS CHANGED.
    let sense = [0x70, 0, 6, 0, 0, 0, 0, 6, 0, 0, 0, 0, 0x3f, 0x0e];
    let event = AerReq::ZERO.with_kind(IuType::AER_REQ).with_tag(72).with_sense_length(14);
    rig.unit().disks.push(vec![0; 512]);
    rig.unit().send(&[&event.0[..], &sense].concat());
    rig.check(&mut load)?;
    rig.await_disks(3)?;
    let tags = |kind| rig.received(kind).iter().map(|iu| iu[15]).collect::<Vec<_>>();
    assert_eq!((tags(IuType::CRED_RSP), tags(IuType::AER_RSP)), (vec![70, 71], vec![72]));
    assert_eq!(rig.unit().journal.logins.len(), 1);

    rig.unit().send(&Header::ZERO.with_kind(IuType::T_LOGOUT).with_reason(4).0);
    rig.await_logins(2)?;
    rig.check(&mut load)?;
    assert!(matches!(&rig.logged()[..], [line] if line.ends_with("logged out, with reason 0x4")));
    rig.unload()
}

#[test]
fn a_rejected_login_is_logged_once_with_what_an_acl_needs() -> Result<()> {
    let mut rig = Rig::new(Model::Ex, 0, &[])?;
    rig.unit().faults.rejection = Some(LoginRejection::CHANNEL_LIMIT);
    rig.world.run_for(LIMIT)?;
    let (initiator, unit) =
        (format!("0x0000000000000000{:016x}", rig.card.guid.0), rig.unit().guid.0);
    let line = format!(
        "initiator {initiator} cannot log in to target 0x{unit:016x}{unit:016x}: it rejects the login: \
         no ACL for this initiator, or too many channels (0x00010006)"
    );
    assert_eq!(rig.logged(), [line]);
    assert!(traced(
        &rig.world,
        "alpha",
        &[&format!(
            "the initiator port ID for controller {} is {initiator}",
            rig.world.io_units[0].guid
        )]
    ));

    // The ID is the same from the other port, and after a restart.
    rig.unit().faults.rejection = None;
    for (logins, port) in [(1, 1), (2, 2)] {
        rig.act_on_hca(Machine::disable)?;
        (1..=2).for_each(|other| rig.set_plugged(other, other == port));
        rig.act_on_hca(Machine::enable)?;
        rig.await_disks(2)?;
        assert_eq!(rig.unit().journal.logins.len(), logins);
        assert_eq!(rig.unit().journal.logins[logins - 1].1.initiator().to_string(), initiator);
    }
    rig.unload()
}

#[test]
fn a_target_of_revision_10_gets_its_port_ids_the_other_way_round() -> Result<()> {
    let mut rig = Rig::new(Model::Lx, 0, &[])?;
    rig.unit().controllers[0].io_class = srp::OLD_IO_CLASS;
    rig.unit().controllers[0].targets = vec![7];
    rig.await_disks(2)?;
    let (login, unit) = (rig.unit().journal.logins[0].1, rig.unit().guid.0);
    assert_eq!(
        login.initiator().to_string(),
        format!("0x{:016x}0000000000000000", rig.card.guid.0)
    );
    assert_eq!(login.target().to_string(), format!("0x{unit:016x}0000000000000007"));
    rig.unload()
}

#[test]
fn a_lun_that_two_hcas_see_is_two_disks() -> Result<()> {
    let mut rig = Rig::online(0)?;
    rig.world.plug(rig.alpha, 2, |_| ())?;
    rig.world.run_for(10 * SECOND)?;
    let [(_, first), (_, second)] = rig.unit().journal.logins[..] else { panic!("not two logins") };
    assert_ne!(first.initiator(), second.initiator());

    assert!(rig.execute(DISK, block_command(3, bytes_out(512)))?.is_success());
    let other = rig.alpha().storage_adapter("scsi1").unwrap();
    assert_eq!(other.units(), rig.adapter().units());
    let read = other.submit(DISK, block_command(3, Payload::In(512)));
    assert_eq!(rig.reply(&read)?.data, [0x5a; 512]);
    rig.unload()
}
