//! Random verbs on a pair of QPs, and the containers under them against plain models.

use std::collections::{BTreeMap, VecDeque};

use ibbus::{
    Status,
    verbs::{Datagram, Receive, SendFlags},
};
use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
    test_runner::RngSeed,
};

use super::*;
use crate::{
    list::{Cursor, List},
    runs::Runs,
    table::Table,
};

/// More than is flushed at once.
const DEPTH: usize = BATCH + 8;

#[derive(Clone, Copy, Debug)]
enum Verb {
    /// So many requests, of a length and with a key that is right or wrong.
    Send(usize, u32, bool),
    Receive(usize, u32),
    Enter(QpState),
    /// Resets both QPs, and brings them to Ready to Send.
    Restart,
    Turn,
    Settle,
    Poll,
}

fn verb() -> impl Strategy<Value = Verb> {
    let (count, length) = (|| select(&[1, 2, DEPTH][..]), || select(&[0, 100, 5000][..]));
    let states = &[QpState::INIT, QpState::READY_TO_SEND, QpState::READY_TO_SEND, QpState::ERROR];
    prop_oneof![
        5 => (count(), length(), prop::bool::weighted(0.9)).prop_map(|(n, l, k)| Verb::Send(n, l, k)),
        5 => (count(), length()).prop_map(|(count, length)| Verb::Receive(count, length + 40)),
        2 => select(&states[..]).prop_map(Verb::Enter),
        2 => Just(Verb::Restart),
        8 => select(&[Verb::Turn, Verb::Settle, Verb::Poll][..]),
    ]
}

struct Play {
    rig: Rig,
    kind: QpKind,
    qps: [u32; 2],
    buffer: Segment,
    last_id: u64,
    /// By QP and whether they are receives, the requests whose completions have yet to be polled.
    outstanding: BTreeMap<(u32, bool), VecDeque<u64>>,
}

impl Play {
    fn new(kind: QpKind) -> Self {
        let mut rig = Rig::new();
        rig.use_new_cq(4 * DEPTH as u32);
        let qps = [1, 2].map(|port| rig.create_with(kind, port, DEPTH as u32));
        let buffer = rig.register();
        let mut play = Self { rig, kind, qps, buffer, last_id: 0, outstanding: BTreeMap::new() };
        play.restart();
        play
    }

    fn restart(&mut self) {
        self.outstanding.clear();
        for qp in self.qps {
            while !self.rig.card.reset_qp(qp).unwrap() {}
            self.rig.enter(qp, QpState::INIT);
            if self.kind == QpKind::UD {
                self.rig.enter(qp, QpState::READY_TO_RECEIVE);
                self.rig.enter(qp, QpState::READY_TO_SEND);
            }
        }
        if self.kind != QpKind::UD {
            self.rig.connect_pair(self.qps);
        }
    }

    fn apply(&mut self, side: usize, verb: Verb) {
        let (qp, buffer) = (self.qps[side], self.buffer);
        match verb {
            Verb::Send(count, length, is_right) => {
                let segment = Segment { length, key: buffer.key ^ u32::from(!is_right), ..buffer };
                (0..count).for_each(|_| self.post(side, false, segment));
            }
            Verb::Receive(count, length) => {
                (0..count).for_each(|_| self.post(side, true, Segment { length, ..buffer }));
            }
            Verb::Enter(state) => {
                let before = self.rig.card.query_qp(qp).unwrap();
                let is_allowed = state == QpState::ERROR
                    || state == QpState::READY_TO_SEND && before != QpState::ERROR;
                let result = self.rig.card.modify_qp(qp, &QpChange { state, ..Default::default() });
                let after = if is_allowed { state } else { before };
                assert_eq!((result.is_ok(), self.rig.card.query_qp(qp)), (is_allowed, Ok(after)));
            }
            Verb::Restart => self.restart(),
            Verb::Turn => _ = self.rig.turn(),
            Verb::Settle => _ = self.rig.settle(),
            Verb::Poll => {
                for Completion { qpn, operation, id, .. } in self.rig.drain() {
                    let queue = self.outstanding.get_mut(&(qpn, operation.is_receive()));
                    assert_eq!(queue.and_then(VecDeque::pop_front), Some(id));
                }
            }
        }
    }

    /// A queue takes a request exactly when it has a free place.
    fn post(&mut self, side: usize, is_receive: bool, segment: Segment) {
        self.last_id += 1;
        let (card, qp, id, list) = (&mut self.rig.card, self.qps[side], self.last_id, [segment]);
        let (segments, port) = (list[..].into(), side as u16 + 1);
        let posted = if is_receive {
            card.post_receives(qp, &[Receive { id, segments }])
        } else if self.kind == QpKind::UD {
            let to = AddressVector { port, dlid: 3 - port, ..Default::default() };
            let address = &card.make_address(self.rig.pd, &to).unwrap();
            let (qpn, flags) = (self.qps[1 - side], SendFlags::SIGNALED);
            let datagram = Datagram { id, segments, address, qpn, qkey: 0, flags, immediate: 0 };
            card.post_datagrams(qp, &[datagram])
        } else {
            card.post_sends(qp, &[SendRequest::new(id, Operation::SEND, &list)])
        };
        let queue = self.outstanding.entry((qp, is_receive)).or_default();
        let expected = match card.query_qp(qp) {
            Ok(QpState::ERROR) if is_receive => Err(Status::INVALID_STATE),
            _ if queue.len() == DEPTH => Err(Status::QUEUE_FULL),
            _ => Ok(()),
        };
        assert_eq!(posted.and_then(|posted| posted.status.ok()), expected);
        queue.extend(expected.map(|()| id));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn every_request_completes_once_and_in_order_unless_its_qp_is_reset(
        kind in select(&[QpKind::RC, QpKind::UC, QpKind::UD][..]),
        verbs in vec((0..2usize, verb()), 0..40),
    ) {
        let mut play = Play::new(kind);
        verbs.into_iter().for_each(|(side, verb)| play.apply(side, verb));
        [Verb::Settle, Verb::Poll].into_iter().for_each(|verb| play.apply(0, verb));
        let mut queues = play.outstanding.iter();
        prop_assert!(queues.all(|(&(_, is_receive), queue)| is_receive || queue.is_empty()));

        (0..2).for_each(|side| play.apply(side, Verb::Enter(QpState::ERROR)));
        [Verb::Settle, Verb::Poll].into_iter().for_each(|verb| play.apply(0, verb));
        prop_assert!(play.outstanding.values().all(VecDeque::is_empty));
    }

    #[test]
    fn a_list_keeps_its_order_while_two_cursors_sift_it(steps in vec(0..8usize, 0..200)) {
        let (mut list, mut model) = (List::new(8).unwrap(), VecDeque::new());
        let mut cursors = [Cursor::default(); 2];
        for (item, step) in steps.into_iter().enumerate() {
            match step {
                0 | 1 => {
                    let has_more = list.sift(&mut cursors[step], 2, |seen| {
                        model.retain(|item| item != seen || seen % 3 != step);
                        seen % 3 != step
                    });
                    prop_assert!(has_more.is_some() || model.iter().all(|item| item % 3 != step));
                }
                2 | 3 => prop_assert_eq!(list.pop(), model.pop_front()),
                _ => {
                    prop_assert_eq!(list.push(item).is_some(), model.len() < 8);
                    model.extend((model.len() < 8).then_some(item));
                }
            }
        }
        prop_assert!(std::iter::from_fn(|| list.pop()).eq(model));
    }

    #[test]
    fn a_table_finds_what_it_holds_and_nothing_that_it_held(
        steps in vec(prop::option::weighted(0.25, any::<Index>()), 0..400),
    ) {
        let (mut table, mut held, mut gone) = (Table::new(128, 24), Vec::new(), Vec::new());
        for (value, step) in steps.into_iter().enumerate() {
            match step {
                Some(which) if !held.is_empty() => {
                    let (number, value) = held.swap_remove(which.index(held.len()));
                    prop_assert_eq!(table.remove(number), Ok(value));
                    gone.push(number);
                }
                _ if held.len() == 128 => prop_assert!(table.insert(value).is_err()),
                _ => held.push((table.insert(value).unwrap(), value)),
            }
        }
        prop_assert!(held.iter().all(|(number, value)| table.get(*number) == Ok(value)));
        prop_assert!(gone.iter().all(|&number| table.get(number).is_err()));
    }

    #[test]
    fn runs_are_entered_where_a_walk_would_get_to(lengths in vec(1..4u32, 1..20), offset in 0..64usize) {
        let mut runs = Runs::new(lengths.len()).unwrap();
        lengths.iter().zip(0..).for_each(|(&length, index)| runs.push(10 * index, length).unwrap());
        prop_assert_eq!(runs.push(0, 1), Err(Status::LIMIT_REACHED));
        let from = |offset: usize| {
            let (rest, into) = runs.onward(offset as u64);
            rest.flat_map(|(start, length)| start..start + length).skip(into as usize)
        };
        let all = (0..).step_by(10).zip(&lengths).flat_map(|(start, length)| start..start + length);
        prop_assert!(from(offset).eq(all.skip(offset)));
    }

    #[test]
    fn a_guid_is_its_sixteen_digits_or_is_refused(
        value in 1..u64::MAX - 2,
        (at, extra) in (1..16usize, any::<char>()),
    ) {
        let mut text = format!("{value:016x}");
        prop_assert_eq!(text.parse().map(|guid: NodeGuid| guid.get().0), Ok(value));
        text.insert(at, extra);
        let is_neutral = ":-".contains(extra) || text.starts_with("0x") || text.starts_with("0X");
        let parsed = text.parse().map(|guid: NodeGuid| guid.get().0);
        prop_assert!(parsed.is_err() || is_neutral && parsed == Ok(value));
    }
}
