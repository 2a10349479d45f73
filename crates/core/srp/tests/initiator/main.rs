//! The initiator against a scripted target.

mod properties;
mod rig;

use std::time::Duration;

use ibbus::{Status, verbs::Direction};
use ribs_srp::{CAPACITY, Fault, MANAGEMENT_TIMEOUT, MAX_REPLIES, Outcome, Scope};
use ribs_wire::srp::{
    AerReq, Header, IuType, ResponseCode, ResponseFlags as Flags, TaskFunction, TskMgmt,
};
use rig::{GOOD, HOLD, LENGTH, Rig, management_response, response};
use zerocopy::FromBytes;

const INQUIRY: u8 = 0x12;
const LUNS_CHANGED: [u8; 14] = [0x70, 0, 6, 0, 0, 0, 0, 6, 0, 0, 0, 0, 0x3f, 0x0e];

fn credit_request(tag: u64, delta: i32) -> [u8; 16] {
    let header = Header::ZERO.with_kind(IuType::CRED_REQ).with_tag(tag);
    header.with_request_limit_delta(delta.cast_unsigned()).0
}

#[test]
fn a_write_completes_when_it_is_answered_and_its_key_is_dead() {
    let mut rig = Rig::online(8);
    rig.wire.revoking_pends = true;
    rig.write(0);
    rig.wait(HOLD * 100);
    rig.receive(&response(1).0);
    assert_eq!(rig.done, []);
    // Nothing that happens meanwhile takes the answer away.
    rig.initiator.lose(rig.now, Fault::Disconnected);
    rig.wire.revoking_pends = false;
    rig.advance();
    assert_eq!(rig.done, [(0, GOOD)]);
}

#[test]
fn commands_leave_the_last_credit_to_task_management() {
    let mut rig = Rig::online(3);
    (0..4).for_each(|_| rig.write(0));
    assert_eq!(rig.sent(), [(IuType::CMD, 1), (IuType::CMD, 2)]);
    rig.manage(Scope::Unit(1));
    assert_eq!(rig.sent()[2..], [(IuType::TSK_MGMT, 3)]);

    let mut rig = Rig::online(1);
    (0..2).for_each(|_| rig.write(0));
    (1..=2).for_each(|tag| rig.receive(&response(tag).0));
    assert_eq!(rig.done, [(0, GOOD), (1, GOOD)]);
}

#[test]
fn every_request_of_the_targets_is_answered_without_a_credit() {
    let mut rig = Rig::online(0);
    rig.write(0);
    rig.receive(&credit_request(70, -1));
    let event = AerReq::ZERO.with_kind(IuType::AER_REQ).with_tag(71).with_sense_length(14);
    rig.receive(&[&event.with_request_limit_delta(1).0[..], &LUNS_CHANGED].concat());
    assert!(rig.initiator.take_lun_change());
    rig.receive(&credit_request(72, 1));
    let expected =
        [(IuType::CRED_RSP, 70), (IuType::AER_RSP, 71), (IuType::CRED_RSP, 72), (IuType::CMD, 1)];
    assert_eq!(rig.sent(), expected);

    rig.receive(&Header::ZERO.with_kind(IuType::T_LOGOUT).with_reason(4).0);
    assert_eq!(rig.initiator.take_fault(), Some(Fault::LoggedOut(4)));
    assert_eq!(rig.done, [(0, Outcome::Interrupted)]);
}

#[test]
fn sense_data_follows_the_response_data() {
    let mut rig = Rig::online(8);
    rig.write(0);
    let header = response(1).with_status(2).with_flags(Flags::RESPONSE_VALID | Flags::SENSE_VALID);
    let header = header.with_response_length(4).with_sense_length(14);
    rig.receive(&[&header.0[..], &[0; 4], &LUNS_CHANGED, &[0xff; 2]].concat());
    assert_eq!(
        rig.done,
        [(0, Outcome::Answered { status: 2, transferred: LENGTH, overrun: false })]
    );
    assert_eq!((&rig.sense[..], rig.initiator.take_lun_change()), (&LUNS_CHANGED[..], true));
}

#[test]
fn a_residual_counts_only_with_its_flag_and_in_the_commands_direction() {
    let (reading, writing) = (Direction::FROM_DEVICE, Direction::TO_DEVICE);
    for (direction, flags, transferred, overrun) in [
        (reading, Flags::DATA_IN_UNDER, LENGTH - 96, false),
        (writing, Flags::DATA_OUT_UNDER, LENGTH - 512, false),
        (reading, Flags::DATA_IN_OVER, LENGTH, true),
        (writing, Flags::DATA_OUT_OVER, LENGTH, true),
        (writing, Flags::DATA_IN_UNDER, LENGTH, false),
        (reading, Flags::empty(), LENGTH, false),
    ] {
        let mut rig = Rig::online(8);
        rig.submit(0, direction);
        rig.receive(
            &response(1).with_flags(flags).with_data_in_residual(96).with_data_out_residual(512).0,
        );
        assert_eq!(rig.done, [(0, Outcome::Answered { status: 0, transferred, overrun })]);
    }
}

#[test]
fn nothing_malformed_completes_a_command_well() {
    let good = response(1);
    for iu in [
        &good.0[..0],
        &good.0[..35],
        &good.with_tag(2).0,
        &good.with_tag(0).0,
        &good.with_kind(IuType::LOGIN_RSP).0,
        &good.with_flags(Flags::SENSE_VALID).with_sense_length(u32::MAX).0,
        &good.with_flags(Flags::RESPONSE_VALID).0,
        &good.with_flags(Flags::DATA_OUT_UNDER).with_data_out_residual(LENGTH + 1).0,
        &good.with_flags(Flags::DATA_OUT_UNDER | Flags::DATA_OUT_OVER).0,
        &AerReq::ZERO.with_kind(IuType::AER_REQ).with_sense_length(1).0,
    ] {
        let mut rig = Rig::online(8);
        rig.write(0);
        rig.receive(iu);
        assert_eq!(rig.done, [(0, Outcome::Interrupted)], "{iu:x?}");
        assert!(matches!(rig.initiator.take_fault(), Some(Fault::Malformed(_))));
    }

    let mut rig = Rig::online(8);
    rig.write(0);
    rig.receive(&management_response(1, 2));
    assert_eq!(rig.done, [(0, Outcome::Refused)]);
    rig.wire.is_full = true;
    (0..=MAX_REPLIES).for_each(|_| rig.receive(&credit_request(1, 0)));
    assert!(!rig.initiator.is_online());
}

#[test]
fn a_unit_reset_ends_that_units_commands_first_and_no_others() {
    let mut rig = Rig::online(8);
    [1, 2, 1, 2, 1, 2].into_iter().for_each(|lun| rig.write(lun));
    rig.manage(Scope::Unit(1));
    let iu = TskMgmt::read_from_bytes(&rig.wire.sent[4]).unwrap();
    assert_eq!((iu.function(), iu.lun()), (TaskFunction::LOGICAL_UNIT_RESET, 1 << 48));
    rig.receive(&response(1).0);
    rig.receive(&management_response(5, 0));
    let interrupted = Outcome::Interrupted;
    assert_eq!(rig.done, [(4, interrupted), (0, GOOD), (2, interrupted), (6, Outcome::Managed)]);
    // A late response is only worth its credit.
    rig.receive(&response(3).0);
    assert!(rig.initiator.is_online() && rig.done.len() == 4);
    assert_eq!(rig.sent()[5..], [(IuType::CMD, 6)]);
}

#[test]
fn an_old_tag_is_good_for_one_response_and_only_after_task_management() {
    // Answered already, overtaken and then answered, task management's own, and an earlier channel's.
    for (tags, reconnects) in [(&[1][..], false), (&[2, 2], false), (&[3], false), (&[2], true)] {
        let mut rig = Rig::online(8);
        (0..2).for_each(|_| rig.write(0));
        rig.receive(&response(1).0);
        rig.manage(Scope::Unit(0));
        rig.receive(&management_response(3, 0));
        if reconnects {
            rig.reconnect();
        }
        for &tag in tags {
            assert!(rig.initiator.is_online());
            rig.receive(&response(tag).0);
        }
        assert_eq!(rig.initiator.take_fault(), Some(Fault::Malformed("a response to no request")));
    }
}

#[test]
fn a_unit_with_an_unanswered_write_gets_no_command_until_it_is_reset() {
    let mut rig = Rig::online(8);
    rig.write(1);
    rig.submit(2, Direction::FROM_DEVICE);
    rig.reconnect();
    assert_eq!(rig.resets(), [(1, 3)]);
    // The reset is owed until it is answered.
    rig.reconnect();
    [1, 2].into_iter().for_each(|lun| rig.write(lun));
    assert_eq!(rig.sent(), [(IuType::TSK_MGMT, 4), (IuType::CMD, 5)]);
    rig.receive(&response(5).0);
    rig.receive(&management_response(4, 0));
    rig.receive(&response(6).0);
    assert_eq!(rig.done[2..], [(3, GOOD), (2, GOOD)]);
    rig.reconnect();
    assert_eq!(rig.sent(), []);
}

#[test]
fn a_command_without_data_leaves_a_reset_owed_unless_it_changes_nothing() {
    let harmless = [0x00, 0x2f, 0x34, 0x35, 0x8f, 0x90, 0x91, 0xaf];
    for code in 0..=u8::MAX {
        let mut rig = Rig::online(8);
        rig.command_with(0, None, code);
        rig.reconnect();
        assert_eq!(rig.resets().is_empty(), harmless.contains(&code), "{code:#x}");
    }
}

#[test]
fn a_later_reset_serves_for_the_owed_one_whose_response_may_still_come() {
    let mut rig = Rig::online(8);
    rig.write(0);
    rig.reconnect();
    rig.manage(Scope::Unit(0));
    rig.receive(&management_response(3, 0));
    rig.write(0);
    rig.receive(&management_response(2, 0));
    rig.receive(&response(4).0);
    assert_eq!(rig.done[1..], [(1, Outcome::Managed), (2, GOOD)]);
}

#[test]
fn a_scan_waits_for_an_owed_reset_but_not_for_ever() {
    let mut rig = Rig::online(8);
    rig.write(0);
    rig.reconnect();
    rig.write(0);
    rig.command(0, Direction::FROM_DEVICE, INQUIRY);
    for (seconds, sent) in [(2, 1), (30, 2)] {
        let deadline = Duration::from_secs(seconds);
        assert_eq!((rig.initiator.deadline(), rig.sent().len()), (Some(deadline), sent));
        assert!(!rig.initiator.take_lun_change());
        rig.wait(deadline - rig.now);
    }
    assert!(rig.initiator.take_lun_change() && rig.initiator.deadline().is_none());
    rig.receive(&response(3).0);
    assert_eq!((&rig.done[1..], rig.sent().len()), (&[(2, GOOD)][..], 2));
    rig.receive(&management_response(2, 0));
    assert!(rig.initiator.take_lun_change());
}

#[test]
fn no_refusal_hides_another() {
    let mut rig = Rig::online(8);
    (0..2).for_each(|lun| rig.write(lun));
    rig.reconnect();
    (3..=4).for_each(|tag| rig.receive(&management_response(tag, 5)));
    let refusals: Vec<_> = std::iter::from_fn(|| rig.initiator.take_refusal()).collect();
    assert_eq!(refusals, [(0, ResponseCode::FAILED), (1, ResponseCode::FAILED)]);
}

#[test]
fn a_reset_that_is_not_confirmed_is_made_after_the_next_login() {
    type Event = fn(&mut Rig);
    let cases: [(Event, &[u64]); 5] = [
        (|rig| rig.receive(&management_response(3, 0)), &[]),
        (|rig| rig.receive(&management_response(3, 5)), &[1]),
        (|rig| rig.wait(MANAGEMENT_TIMEOUT), &[1]),
        (|rig| rig.manage(Scope::Target), &[1, 200]),
        (
            |rig| {
                rig.wait(MANAGEMENT_TIMEOUT);
                rig.manage(Scope::Unit(7));
            },
            &[1, 7],
        ),
    ];
    for (event, owed) in cases {
        let mut rig = Rig::online(8);
        [1, 200].into_iter().for_each(|lun| rig.submit(lun, Direction::FROM_DEVICE));
        rig.manage(Scope::Unit(1));
        event(&mut rig);
        rig.reconnect();
        assert_eq!(rig.resets().into_iter().map(|(lun, _)| lun).collect::<Vec<_>>(), owed);
    }
}

#[test]
fn a_unit_that_cannot_be_reset_is_only_identified() {
    let mut rig = Rig::online(8);
    rig.write(0);
    rig.reconnect();
    rig.write(0);
    rig.command(0, Direction::FROM_DEVICE, INQUIRY);
    rig.receive(&management_response(2, 5));
    assert_eq!(rig.initiator.take_refusal(), Some((0, ResponseCode::FAILED)));
    rig.receive(&response(3).0);
    rig.write(0);
    rig.receive(&management_response(4, 5));
    assert_eq!(rig.initiator.take_refusal(), None);
    rig.write(0);
    rig.receive(&management_response(5, 0));
    rig.receive(&response(6).0);
    let interrupted = Outcome::Interrupted;
    assert_eq!(rig.done[1..], [(1, interrupted), (2, GOOD), (3, interrupted), (4, GOOD)]);
}

#[test]
fn an_abort_that_comes_too_late_may_be_refused() {
    let mut rig = Rig::online(8);
    rig.write(0);
    rig.manage(Scope::Task(0));
    rig.receive(&response(1).0);
    rig.receive(&management_response(2, 5));
    assert!(rig.initiator.is_online());
    assert_eq!(rig.done, [(0, GOOD), (1, Outcome::Managed)]);
}

#[test]
fn an_abort_names_its_task() {
    let mut rig = Rig::online(8);
    (0..2).for_each(|_| rig.write(3));
    rig.manage(Scope::Task(1));
    let iu = TskMgmt::read_from_bytes(&rig.wire.sent[2]).unwrap();
    assert_eq!((iu.function(), iu.lun(), iu.task_tag()), (TaskFunction::ABORT_TASK, 3 << 48, 2));
    rig.receive(&management_response(3, 0));
    rig.manage(Scope::Task(1));
    assert_eq!(rig.done, [(1, Outcome::Aborted), (2, Outcome::Managed), (3, Outcome::NoSuchTask)]);
}

#[test]
fn management_that_fails_ends_the_channel() {
    for fault in [Fault::ManagementTimedOut, Fault::ManagementRefused(ResponseCode::FAILED)] {
        let mut rig = Rig::online(8);
        rig.write(0);
        rig.manage(Scope::Unit(0));
        assert_eq!(rig.initiator.deadline(), Some(MANAGEMENT_TIMEOUT));
        match fault {
            Fault::ManagementTimedOut => rig.wait(MANAGEMENT_TIMEOUT),
            _ => rig.receive(&management_response(2, 5)),
        }
        assert_eq!(rig.done, [(0, Outcome::Interrupted), (1, Outcome::Managed)]);
        assert_eq!(rig.initiator.take_fault(), Some(fault));
    }
}

#[test]
fn commands_are_deferred_for_a_lost_target_but_not_for_ever() {
    let mut rig = Rig::offline();
    rig.write(0);
    rig.connect(8);
    rig.initiator.lose(rig.now, Fault::Disconnected);
    rig.wait(HOLD - Duration::from_millis(1));
    rig.write(0);
    assert_eq!(rig.initiator.holding_until(), Some(HOLD));
    rig.wait(Duration::from_millis(1));
    rig.write(0);
    rig.initiator.hold_again(rig.now);
    rig.write(0);
    let outcomes = [Outcome::Unreachable, Outcome::Deferred].repeat(2);
    assert_eq!(rig.done, outcomes.into_iter().enumerate().collect::<Vec<_>>());

    // So are those that were waiting for a credit.
    rig.connect(0);
    (0..=CAPACITY).for_each(|_| rig.write(0));
    assert_eq!(rig.done[4..], [(4 + CAPACITY, Outcome::Unsent(Status::QUEUE_FULL))]);
    rig.reconnect();
    assert!(rig.done[5..].iter().map(|it| it.1).eq([Outcome::Deferred; CAPACITY]));
}

#[test]
fn closing_logs_out() {
    let mut rig = Rig::online(8);
    rig.write(0);
    rig.initiator.close(&mut rig.wire);
    rig.write(0);
    assert_eq!(rig.sent(), [(IuType::CMD, 1), (IuType::I_LOGOUT, 2)]);
    assert_eq!(rig.done, [(1, Outcome::Unreachable), (0, Outcome::Interrupted)]);
}
