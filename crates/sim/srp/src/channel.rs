//! One initiator's channel: its RC queue pair, and the commands that come by it.

use std::{cell::RefCell, mem, rc::Rc, time::Duration};

use ribs_transport::{
    Access, Action, Atomic, Connection, Error, Remote, Request, Requester, RequesterConfig,
    Responder, ResponderConfig, Target, is_response,
};
use ribs_wire::{
    cm::Req,
    header::Service,
    packet::{MAX_PAYLOAD, Packet},
    srp::{
        BufferFormat, Cmd, Descriptor, Header, Indirect, IuType, LoginReq, ResponseFlags, Rsp,
        TaskFunction, TskMgmt,
    },
};
use zerocopy::{FromBytes, IntoBytes};

use crate::{
    Faults, Journal,
    scsi::{self, Plan},
};

pub(crate) const MAX_IU: usize = 996;
pub(crate) const READ_DEPTH: u8 = 4;

type Buffer = Rc<RefCell<Vec<u8>>>;

/// A work request on a part of a buffer.
struct Work {
    buffer: Buffer,
    offset: usize,
    then: Then,
}

enum Then {
    Nothing,
    /// The buffer is an indirect table, which must be the one that the command held.
    Compare(Vec<u8>),
    /// The buffer holds all of a write.
    Store {
        lun: usize,
        offset: usize,
        response: Vec<u8>,
    },
    Probed,
}

pub(crate) struct Channel {
    pub id: u32,
    pub port: u8,
    /// The initiator's.
    pub lid: u16,
    pub request: Req,
    pub login: LoginReq,
    pub is_established: bool,
    has_failed: bool,
    requester: Requester<Work>,
    responder: Responder<()>,
    inbox: Inbox,
    /// The request limit, with what is still on its way to the initiator.
    limit: i64,
    stalled: Vec<Command>,
    /// The LUN and the response of each reset that is yet to be answered.
    resets: Vec<(u8, Vec<u8>)>,
}

impl Channel {
    pub fn new(
        id: u32,
        (port, lid): (u8, u16),
        request: &Req,
        login: LoginReq,
        credits: i32,
    ) -> Self {
        let connection =
            Connection::new(Service::RC, request.mtu()).expect("the MTU is a known one");
        let config = RequesterConfig {
            ack_timeout: request.ack_timeout(),
            retry_count: request.retry_count(),
            rnr_retry: request.rnr_retry_count(),
            depth: READ_DEPTH.min(request.responder_resources()),
        };
        let memory = "the host has memory";
        Self {
            id,
            port,
            lid,
            request: *request,
            login,
            is_established: false,
            has_failed: false,
            requester: Requester::new(connection, config, request.starting_psn(), 2048)
                .expect(memory),
            responder: Responder::new(
                connection,
                ResponderConfig { min_rnr_timer: 1, depth: 0 },
                0,
            )
            .expect(memory),
            inbox: Inbox::default(),
            limit: credits.into(),
            stalled: Vec::new(),
            resets: Vec::new(),
        }
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed || self.responder.failure().is_some()
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.requester.deadline()
    }

    pub fn receive(&mut self, now: Duration, packet: &Packet<'_>) {
        self.is_established = true;
        if is_response(packet.bth.opcode()) {
            self.requester.receive(now, packet, |work, offset, data| {
                let start = work.offset + offset as usize;
                work.buffer.borrow_mut()[start..][..data.len()].copy_from_slice(data);
                Ok(())
            });
        } else {
            self.responder.receive(packet, &mut self.inbox);
        }
    }

    /// The next packet to send, without its source.
    pub fn poll<'a>(
        &mut self,
        now: Duration,
        buffer: &'a mut [u8; MAX_PAYLOAD],
    ) -> Option<Packet<'a>> {
        // A responder that serves no reads has no payload to send.
        let acknowledgement = self.responder.poll(&mut [0; _], &mut self.inbox).map(|it| Packet {
            bth: it.bth,
            aeth: it.aeth,
            ..Packet::default()
        });
        let gather = |work: &Work, offset, data: &mut [u8]| {
            data.copy_from_slice(
                &work.buffer.borrow()[work.offset + offset as usize..][..data.len()],
            );
            Ok(())
        };
        let mut packet = match acknowledgement {
            Some(packet) => packet,
            None if self.is_established => self.requester.poll(now, buffer, gather)?,
            None => return None,
        };
        packet.lrh = packet.lrh.with_dlid(self.lid).with_sl(self.request.sl());
        packet.bth = packet.bth.with_dest_qp(self.request.qpn()).with_pkey(self.request.pkey());
        Some(packet)
    }

    fn post(&mut self, action: Action, length: usize, work: Work) {
        // No response overtakes the reads before it, so that one to task management comes last.
        let fence = matches!(action, Action::Send { .. });
        let request = Request { action, length: length as u32, solicited: false, fence };
        assert!(self.requester.post(work, Ok(request)).is_ok(), "the send queue is full");
    }

    pub fn send(&mut self, iu: Vec<u8>) {
        if let Ok((header, _)) = Header::read_from_prefix(&iu) {
            self.limit += i64::from(header.request_limit_delta().cast_signed().max(0));
        }
        let (length, buffer) = (iu.len(), Rc::new(iu.into()));
        self.post(
            Action::Send { immediate: None },
            length,
            Work { buffer, offset: 0, then: Then::Nothing },
        );
    }

    fn respond(&mut self, mut iu: Vec<u8>, faults: &mut Faults) {
        if faults.responses.as_mut().is_none_or(|meddle| meddle(&mut iu)) {
            self.send(iu);
        }
    }

    pub fn probe(&mut self, memory: Descriptor, write: bool) {
        self.move_data(&[memory], vec![0; memory.length() as usize], write, Then::Probed);
    }

    /// Writes `data` to the initiator's pieces, or reads it from them. `then` follows the last.
    fn move_data(&mut self, pieces: &[Descriptor], data: Vec<u8>, write: bool, mut then: Then) {
        let (total, buffer, mut offset) = (data.len(), Rc::new(RefCell::new(data)), 0);
        for piece in pieces {
            let length = (piece.length() as usize).min(total - offset);
            if length == 0 {
                break;
            }
            let at = Remote { address: piece.address(), rkey: piece.key() };
            let action = if write {
                Action::Write { to: at, immediate: None }
            } else {
                Action::Read { from: at }
            };
            let then = if offset + length == total {
                mem::replace(&mut then, Then::Nothing)
            } else {
                Then::Nothing
            };
            self.post(action, length, Work { buffer: buffer.clone(), offset, then });
            offset += length;
        }
    }

    /// Acts on what has completed and on what has arrived.
    pub fn serve(&mut self, disks: &mut [Vec<u8>], faults: &mut Faults, journal: &mut Journal) {
        while let Some((Work { buffer, then, .. }, result)) = self.requester.poll_completion() {
            self.has_failed |= result.is_err();
            match then {
                Then::Probed => journal.probes.push(result.is_ok()),
                _ if result.is_err() => {}
                Then::Nothing => {}
                Then::Compare(table) if *buffer.borrow() == table => {}
                Then::Compare(_) => journal.breaches.push("a table that is not its command's"),
                Then::Store { lun, offset, .. } if faults.sticking.contains(&(lun as u8)) => {
                    faults.stuck.push((lun, offset, buffer.take()));
                }
                Then::Store { lun, offset, response } => {
                    let data = buffer.borrow();
                    disks[lun][offset..][..data.len()].copy_from_slice(&data);
                    self.respond(response, faults);
                }
            }
        }
        for iu in mem::take(&mut self.inbox.whole) {
            journal.received.push(iu.clone());
            if let Err(breach) = self.take(iu, faults) {
                journal.breaches.push(breach);
                self.has_failed = true;
            }
        }
        let answered = self.resets.extract_if(.., |(lun, _)| !faults.slow_to_reset.contains(lun));
        for (_, response) in answered.collect::<Vec<_>>() {
            self.respond(response, faults);
        }
        let is_due = |it: &mut Command| !faults.stalled.contains(&((it.header.lun() >> 48) as u8));
        for command in self.stalled.extract_if(.., is_due).collect::<Vec<_>>() {
            self.execute(command, disks, faults);
        }
    }

    fn take(&mut self, iu: Vec<u8>, faults: &mut Faults) -> Result<(), &'static str> {
        const MALFORMED: &str = "a malformed information unit";

        let kind = Header::read_from_prefix(&iu).or(Err(MALFORMED))?.0.kind();
        match kind {
            IuType::CRED_RSP | IuType::AER_RSP => return Ok(()),
            _ if self.limit <= 0 => return Err("a request without a credit"),
            _ => self.limit -= 1,
        }
        match kind {
            IuType::CMD => self.stalled.push(Command::parse(&iu).ok_or(MALFORMED)?),
            IuType::TSK_MGMT => {
                self.manage(&TskMgmt::read_from_bytes(&iu).or(Err(MALFORMED))?, faults)
            }
            IuType::I_LOGOUT => {}
            _ => return Err(MALFORMED),
        }
        Ok(())
    }

    /// Only stalled and stuck commands are ended. The others are answered, perhaps after this.
    fn manage(&mut self, request: &TskMgmt, faults: &mut Faults) {
        let is_ended = |Command { header: it, .. }: &mut Command| {
            it.lun() == request.lun()
                && (request.function() == TaskFunction::LOGICAL_UNIT_RESET
                    || it.tag() == request.task_tag())
        };
        let credits = 1 + self.stalled.extract_if(.., is_ended).count() as u32;
        let header = response(request.tag()).with_request_limit_delta(credits);
        let header = header.with_flags(ResponseFlags::RESPONSE_VALID).with_response_length(4);
        let (response, lun) = ([&header.0[..], &[0; 4]].concat(), (request.lun() >> 48) as u8);
        if request.function() == TaskFunction::LOGICAL_UNIT_RESET {
            faults.stuck.retain(|stuck| stuck.0 != usize::from(lun));
            self.resets.push((lun, response));
        } else {
            self.respond(response, faults);
        }
    }

    fn execute(&mut self, command: Command, disks: &[Vec<u8>], faults: &mut Faults) {
        let Command { header: it, table, pieces } = command;
        let writes = it.data_out_format() != BufferFormat::NONE;
        // The command holds all of the table, but the standard lets a target fetch it.
        if let Some(table) = table {
            let expected = pieces.as_bytes().to_vec();
            self.move_data(&[table], vec![0; expected.len()], false, Then::Compare(expected));
        }
        let room: usize = pieces.iter().map(|piece| piece.length() as usize).sum();
        let good = |wanted: usize| {
            let (under, over) = match writes {
                true => (ResponseFlags::DATA_OUT_UNDER, ResponseFlags::DATA_OUT_OVER),
                false => (ResponseFlags::DATA_IN_UNDER, ResponseFlags::DATA_IN_OVER),
            };
            let (mut flags, residual) = (ResponseFlags::empty(), wanted.abs_diff(room) as u32);
            flags.set(under, wanted < room);
            flags.set(over, wanted > room);
            let header = response(it.tag()).with_flags(flags);
            if writes {
                header.with_data_out_residual(residual)
            } else {
                header.with_data_in_residual(residual)
            }
        };
        let lun = (it.lun() >> 48) as usize;
        match scsi::plan(disks, lun, &it.cdb()) {
            Plan::Give(mut data) => {
                let header = good(data.len());
                data.truncate(if writes { 0 } else { room });
                self.move_data(&pieces, data, true, Then::Nothing);
                self.respond(header.0.into(), faults);
            }
            Plan::Take(range) => {
                let then =
                    Then::Store { lun, offset: range.start, response: good(range.len()).0.into() };
                self.move_data(&pieces, vec![0; range.len().min(room)], false, then);
            }
            Plan::Fail(sense) => {
                let header = good(0)
                    .with_status(scsi::CHECK_CONDITION)
                    .with_sense_length(sense.len() as u32);
                let header = header.with_flags(header.flags() | ResponseFlags::SENSE_VALID);
                self.respond([&header.0[..], &sense].concat(), faults);
            }
        }
    }
}

/// A command whose parts agree with each other.
struct Command {
    header: Cmd,
    /// Where an indirect descriptor says that the pieces are listed too.
    table: Option<Descriptor>,
    pieces: Vec<Descriptor>,
}

impl Command {
    fn parse(iu: &[u8]) -> Option<Self> {
        let (header, rest) = Cmd::read_from_prefix(iu).ok()?;
        let format = header.data_out_format().max(header.data_in_format());
        let indirect =
            Indirect::read_from_prefix(rest).ok().filter(|_| format == BufferFormat::INDIRECT);
        let list = indirect.map_or(rest, |(_, list)| list);
        let pieces = <[Descriptor]>::ref_from_bytes(list).ok()?;
        let agree = match indirect {
            None => format <= BufferFormat::DIRECT && pieces.len() == usize::from(format.0),
            Some((it, _)) => {
                let total: u64 = pieces.iter().map(|piece| u64::from(piece.length())).sum();
                pieces.len() == usize::from(header.data_out_count().max(header.data_in_count()))
                    && (total, list.len()) == (it.length().into(), it.table().length() as usize)
            }
        };
        agree.then(|| Self {
            header,
            table: indirect.map(|(it, _)| it.table()),
            pieces: pieces.into(),
        })
    }
}

fn response(tag: u64) -> Rsp {
    Rsp::ZERO.with_kind(IuType::RSP).with_tag(tag).with_request_limit_delta(1)
}

/// A receive queue that is never empty, of a QP that lends no memory.
#[derive(Default)]
struct Inbox {
    partial: Vec<u8>,
    whole: Vec<Vec<u8>>,
}

impl Target for Inbox {
    type Receive = ();

    fn take_receive(&mut self) -> Option<()> {
        Some(())
    }

    fn scatter(&mut self, (): &(), _: u32, data: &[u8]) -> Result<(), Error> {
        self.partial.extend(data);
        if self.partial.len() <= MAX_IU { Ok(()) } else { Err(Error::LocalLength) }
    }

    fn complete(&mut self, (): (), result: Result<u32, Error>) {
        let iu = mem::take(&mut self.partial);
        self.whole.extend(result.ok().map(|_| iu));
    }

    fn permits(&mut self, _: Remote, _: u32, _: Access) -> bool {
        false
    }

    fn read(&mut self, _: Remote, _: &mut [u8]) -> bool {
        false
    }

    fn write(&mut self, _: Remote, _: &[u8]) -> bool {
        false
    }

    fn atomic(&mut self, _: Remote, _: Atomic) -> Option<u64> {
        None
    }
}
