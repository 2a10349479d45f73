//! Each step is a request of Windows', or something that the target sends.

use std::{collections::BTreeMap, task::Poll, time::Duration};

use ibbus::{upper::RejectReason, verbs::Direction};
use ribs_srp::{
    Command, Fault, Initiator, Loan, MAX_TRANSFER, Outcome, Request, Scope, Transfer, Transport,
    login,
};
use ribs_wire::srp::{
    AerReq, BufferFormats, Cmd, Header, IuType, LoginRej, LoginRsp, ResponseFlags, Rsp,
    TaskAttribute,
};
use zerocopy::FromBytes;

use crate::script::Step;

const DEPTH: usize = 4;
const HOLD: Duration = Duration::from_secs(30);

const RECEIVE: u8 = 0;
const SUBMIT: u8 = 1;
const MANAGE: u8 = 2;
const ACCEPT: u8 = 3;
const REJECT: u8 = 4;
const WAIT: u8 = 5;

pub fn seed() -> Vec<Vec<u8>> {
    let accepted = LoginRsp::ZERO.with_kind(IuType::LOGIN_RSP).with_request_limit_delta(4);
    let accepted = accepted.with_max_initiator_iu(260).with_formats(BufferFormats::all());
    let response = |tag| Rsp::ZERO.with_kind(IuType::RSP).with_tag(tag).with_request_limit_delta(1);
    let sense = [0x70, 0, 6, 0, 0, 0, 0, 6, 0, 0, 0, 0, 0x3f, 0x0e];
    let failed = response(2).with_status(2).with_sense_length(14).with_data_in_residual(9);
    let failed = failed.with_flags(ResponseFlags::SENSE_VALID | ResponseFlags::DATA_IN_UNDER);
    let managed = response(4).with_flags(ResponseFlags::RESPONSE_VALID).with_response_length(4);
    let event = AerReq::ZERO.with_kind(IuType::AER_REQ).with_sense_length(14);
    vec![
        [&[REJECT][..], &LoginRej::ZERO.with_kind(IuType::LOGIN_REJ).0].concat(),
        [&[ACCEPT][..], &accepted.0].concat(),
        vec![SUBMIT, 0, 0, 1],
        vec![SUBMIT, 0, 1, 200],
        vec![SUBMIT, 1, 0, 0],
        [&[RECEIVE][..], &response(1).0].concat(),
        [&[RECEIVE][..], &failed.0, &sense].concat(),
        vec![MANAGE, 1],
        [&[RECEIVE][..], &managed.0, &[0; 4]].concat(),
        [&[RECEIVE][..], &Header::ZERO.with_kind(IuType::CRED_REQ).0].concat(),
        [&[RECEIVE][..], &event.0, &sense].concat(),
        vec![WAIT, 20],
    ]
}

struct Io {
    id: usize,
    length: u32,
    sense: Vec<u8>,
}

impl Request for Io {
    fn store_sense(&mut self, sense: &[u8]) {
        self.sense = sense.into();
    }
}

#[derive(Default)]
struct Wire {
    lent: [Option<usize>; DEPTH],
    /// The tag of each command that has been sent, by its ID.
    tags: BTreeMap<usize, u64>,
}

impl Transport<Io> for Wire {
    fn lend(&mut self, slot: usize, io: &Io, _: Transfer) -> Poll<ibbus::Result<Loan>> {
        assert_eq!(self.lent[slot].replace(io.id), None);
        Poll::Ready(Ok(Loan::default()))
    }

    fn revoke(&mut self, slot: usize) -> Poll<()> {
        self.lent[slot] = None;
        Poll::Ready(())
    }

    fn has_room(&self) -> bool {
        true
    }

    fn send(&mut self, iu: &[u8]) -> ibbus::Result {
        if let Ok((it, _)) = Cmd::read_from_prefix(iu)
            && it.kind() == IuType::CMD
        {
            let id = u128::from_le_bytes(it.cdb()) as usize;
            assert_eq!(self.tags.insert(id, it.tag()), None, "a command was sent twice");
        }
        Ok(())
    }
}

struct Rig {
    initiator: Initiator<Io>,
    wire: Wire,
    now: Duration,
    /// For each request, whether it has ended.
    ended: Vec<bool>,
}

impl Rig {
    fn io(&mut self, length: u32) -> Io {
        self.ended.push(false);
        Io { id: self.ended.len() - 1, length, sense: Vec::new() }
    }

    /// `iu` is what the target has just sent.
    fn end(&mut self, (io, outcome): (Io, Outcome), iu: &[u8]) {
        assert!(!std::mem::replace(&mut self.ended[io.id], true), "a request ended twice");
        assert!(!self.wire.lent.contains(&Some(io.id)), "a request ended with its buffer lent");
        if let Outcome::Answered { status, transferred, .. } = outcome {
            let (it, rest) = Rsp::read_from_prefix(iu).expect("no response has answered it");
            assert_eq!(
                (it.kind(), it.tag(), it.status()),
                (IuType::RSP, self.wire.tags[&io.id], status)
            );
            assert!(transferred <= io.length && memchr::memmem::find(rest, &io.sense).is_some());
        }
    }

    fn advance(&mut self, iu: &[u8]) {
        self.initiator.advance(self.now, &mut self.wire);
        while let Some(ended) = self.initiator.poll_completion() {
            self.end(ended, iu);
        }
    }

    fn submit(&mut self, mut step: Step<'_>) {
        let (lun, direction) =
            (step.byte() % 2, step.pick(&[Direction::TO_DEVICE, Direction::FROM_DEVICE]));
        let io = self.io(u32::from(step.byte()) * (MAX_TRANSFER / 256));
        let transfer = (io.length != 0).then_some(Transfer { direction, length: io.length });
        let (id, attribute) = (io.id, TaskAttribute::SIMPLE);
        let command = Command { id, lun, attribute, cdb: (id as u128).to_le_bytes(), transfer };
        self.initiator.submit(io, command).unwrap_or_else(|ended| self.end(ended, &[]));
    }

    /// Gives what is wrong with it.
    fn take(&mut self, mut step: Step<'_>) -> Option<Fault> {
        let mut iu = &[][..];
        match step.byte() % 6 {
            RECEIVE => {
                iu = step.0;
                self.initiator.receive(self.now, iu);
            }
            SUBMIT => self.submit(step),
            MANAGE => {
                let scopes = [
                    Scope::Unit(0),
                    Scope::Unit(1),
                    Scope::Task(self.ended.len().saturating_sub(2)),
                    Scope::Target,
                ];
                let io = self.io(0);
                let started = self.initiator.manage(self.now, io, step.pick(&scopes));
                started.unwrap_or_else(|ended| self.end(ended, &[]));
            }
            ACCEPT => match login::credits(step.0) {
                Ok(credits) if !self.initiator.is_online() => {
                    assert!(credits >= 0 && step.0[0] == IuType::LOGIN_RSP.0);
                    self.initiator.connected(credits);
                }
                outcome => return outcome.err(),
            },
            REJECT => {
                let fault = login::rejection(RejectReason::CONSUMER, step.0);
                assert!(fault.to_string().starts_with("it rejects"));
            }
            _ => self.now += Duration::from_secs(step.byte().into()),
        }
        self.advance(iu);
        self.initiator.take_fault()
    }
}

/// Says whether the channel has lasted.
pub fn check<'a>(steps: impl Iterator<Item = Step<'a>>) -> bool {
    let (wire, now, ended) = Default::default();
    let mut rig = Rig { initiator: Initiator::new(DEPTH, HOLD).unwrap(), wire, now, ended };
    let faults = steps.filter_map(|step| rig.take(step)).count();
    rig.initiator.lose(rig.now, Fault::Disconnected);
    rig.now += HOLD;
    rig.advance(&[]);
    assert!(rig.ended.iter().all(|&ended| ended), "a request has not ended");
    faults == 0
}
