//! Any order of events. The rig holds each step to the request limit, and each completion to its
//! revocation.

use std::{collections::BTreeSet, time::Duration};

use ibbus::Status;
use proptest::{
    collection::vec,
    prelude::*,
    sample::Index,
    test_runner::{Config, RngSeed},
};
use ribs_srp::{Fault, Outcome, Scope};
use ribs_wire::srp::{Descriptor, IuType};
use zerocopy::FromBytes;

use crate::{
    credit_request,
    rig::{HOLD, Rig, header, management_response, response},
};

#[derive(Clone, Debug)]
enum Step {
    Write(u8),
    Abort(Index),
    ResetUnit(u8),
    ResetTarget,
    /// Answers any request that was ever sent, with some bytes after the tag changed.
    Answer(Index, Vec<(Index, u8)>),
    Credits(i32),
    Noise(Vec<u8>),
    Transport([bool; 3]),
    Fail,
    Lose,
    Connect(i32),
    Wait(u64),
}

fn step() -> impl Strategy<Value = Step> {
    let seldom = || proptest::bool::weighted(0.25);
    prop_oneof![
        16 => (0..3_u8).prop_map(Step::Write),
        2 => any::<Index>().prop_map(Step::Abort),
        1 => (0..3_u8).prop_map(Step::ResetUnit),
        1 => Just(Step::ResetTarget),
        24 => any::<Index>().prop_map(|which| Step::Answer(which, Vec::new())),
        2 => (any::<Index>(), vec(any::<(Index, u8)>(), 1..4)).prop_map(|(a, b)| Step::Answer(a, b)),
        3 => prop_oneof![4 => -2..4, 1 => any::<i32>()].prop_map(Step::Credits),
        1 => vec(any::<u8>(), 0..60).prop_map(Step::Noise),
        4 => [seldom(), seldom(), seldom()].prop_map(Step::Transport),
        1 => Just(Step::Fail),
        1 => Just(Step::Lose),
        8 => (0..8).prop_map(Step::Connect),
        2 => (0..20_000_u64).prop_map(Step::Wait),
    ]
}

#[derive(Default)]
struct Record {
    /// Each request's unit, or `None` for task management.
    luns: Vec<Option<u8>>,
    /// Each request for task management, and the requests that it concerns.
    managed: Vec<(usize, Vec<usize>)>,
    answered: BTreeSet<usize>,
}

impl Record {
    fn manage(&mut self, rig: &mut Rig, scope: Scope) {
        let covers = |&id: &usize| match scope {
            Scope::Task(task) => id == task && self.luns[id].is_some(),
            Scope::Unit(lun) => self.luns[id] == Some(lun),
            Scope::Target => self.luns[id].is_some(),
        };
        self.managed.push((rig.submitted, (0..rig.submitted).filter(covers).collect()));
        self.luns.push(None);
        rig.manage(scope);
    }

    fn answer(&mut self, rig: &mut Rig, which: Index, changes: &[(Index, u8)]) {
        let recent = &rig.wire.sent[rig.wire.sent.len().saturating_sub(5)..];
        let Some(request) = recent.get(which.index(recent.len().max(1))) else { return };
        let mut iu = match header(request).kind() {
            IuType::CMD => {
                self.answered
                    .insert(Descriptor::read_from_suffix(request).unwrap().1.key() as usize);
                response(header(request).tag()).0.to_vec()
            }
            IuType::TSK_MGMT => management_response(header(request).tag(), 0),
            _ => return,
        };
        changes.iter().for_each(|(at, byte)| *at.get_mut(&mut iu[16..]) = *byte);
        rig.receive(&iu);
    }

    fn take(&mut self, rig: &mut Rig, step: Step) {
        match step {
            Step::Write(lun) => {
                self.luns.push(Some(lun));
                rig.write(lun);
            }
            Step::Abort(which) => {
                let id = rig.submitted.saturating_sub(which.index(6) + 1);
                self.manage(rig, Scope::Task(id));
            }
            Step::ResetUnit(lun) => self.manage(rig, Scope::Unit(lun)),
            Step::ResetTarget => self.manage(rig, Scope::Target),
            Step::Answer(which, changes) => self.answer(rig, which, &changes),
            Step::Credits(delta) => rig.receive(&credit_request(0, delta)),
            Step::Noise(iu) => rig.receive(&iu),
            Step::Transport(it) => {
                [rig.wire.lending_pends, rig.wire.revoking_pends, rig.wire.is_full] = it;
            }
            Step::Fail => rig.wire.failure = Some(Status::LOST),
            Step::Lose => rig.initiator.lose(rig.now, Fault::Disconnected),
            Step::Connect(credits) if !rig.initiator.is_online() => rig.connect(credits),
            Step::Connect(_) => {}
            Step::Wait(time) => rig.wait(Duration::from_millis(time)),
        }
        rig.advance();
    }
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::with_cases(512)
    })]

    #[test]
    fn every_request_ends_once_and_truthfully(steps in vec(step(), 0..200)) {
        let (mut rig, mut record) = (Rig::online(5), Record::default());
        steps.into_iter().for_each(|step| record.take(&mut rig, step));
        rig.wire.revoking_pends = false;
        rig.initiator.lose(rig.now, Fault::Disconnected);
        rig.wait(HOLD);

        prop_assert!(rig.initiator.is_idle() && rig.initiator.deadline().is_none());
        let mut ended: Vec<_> = rig.done.iter().map(|&(id, _)| id).collect();
        let place = |id| ended.iter().position(|&other| other == id);
        for (id, concerned) in record.managed {
            if rig.done.contains(&(id, Outcome::Managed)) {
                prop_assert!(concerned.into_iter().all(|other| place(other) < place(id)));
            }
        }
        for (id, outcome) in &rig.done {
            let is_answer = matches!(outcome, Outcome::Answered { .. });
            prop_assert!(!is_answer || record.answered.contains(id));
        }
        ended.sort_unstable();
        prop_assert!(ended.into_iter().eq(0..rig.submitted));

        for lun in 0..3 {
            let commands = rig.wire.sent.iter().filter(|iu| header(iu).kind() == IuType::CMD);
            let ids = commands.map(|iu| Descriptor::read_from_suffix(iu).unwrap().1.key());
            let ids = ids.filter(|&id| record.luns[id as usize] == Some(lun));
            prop_assert!(ids.is_sorted_by(|a, b| a < b), "commands were repeated or reordered");
        }
    }
}
