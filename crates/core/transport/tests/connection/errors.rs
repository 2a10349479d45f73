//! Each class of error (9.9), and what the two ends make of it.

use std::time::Duration;

use ribs_transport::{
    Action, Atomic,
    Error::{self, *},
    Failure, Remote, Request, RequesterConfig,
};
use ribs_wire::header::{Opcode, Operation, Service};

use crate::rig::{CONFIG, MEMORY, MTU, Rig, at, pattern, request, send};

fn read(address: u64, length: u32) -> Request {
    request(Action::Read { from: at(address) }, length)
}

fn write(to: Remote, immediate: Option<u32>, length: u32) -> Request {
    request(Action::Write { to, immediate }, length)
}

fn add(address: u64, length: u32) -> Request {
    request(Action::Atomic { at: at(address), operation: Atomic::FetchAdd(1) }, length)
}

/// Runs `request` between two sends, of which the first must succeed and the last be flushed.
fn fail(rig: &mut Rig, request: Request, receive: usize) -> Error {
    rig.host.posted.extend([8, receive, 8]);
    [send(8), request, send(8)].into_iter().for_each(|request| rig.post(request));
    let &[Ok(()), Err(error), Err(Flushed)] = rig.finish() else { panic!("{:?}", rig.results) };
    error
}

#[test]
fn a_responder_refuses_what_it_must() {
    let (end, wrong_key) = (MEMORY as u64, Remote { rkey: 1, ..at(0) });
    for (request, receive, error, failure, completion) in [
        (send(600), 599, RemoteInvalidRequest, Failure::Receive, Some(LocalLength)),
        (send(1), 0, RemoteOperation, Failure::Receive, Some(LocalProtection)),
        (write(wrong_key, None, 1), 8, RemoteAccess, Failure::Access, None),
        (write(wrong_key, Some(1), 1), 8, RemoteAccess, Failure::Receive, Some(LocalAccess)),
        (write(at(end - 599), None, 600), 8, RemoteAccess, Failure::Access, None),
        (read(end - 599, 600), 8, RemoteAccess, Failure::Access, None),
        (add(end, 8), 8, RemoteAccess, Failure::Access, None),
        (add(4, 8), 8, RemoteInvalidRequest, Failure::InvalidRequest, None),
    ] {
        let mut rig = Rig::reliable();
        assert_eq!(fail(&mut rig, request, receive), error, "{request:?}");
        assert_eq!(rig.responder.failure(), Some(failure), "{request:?}");
        assert_eq!(rig.host.received.get(1).cloned(), completion.map(Err), "{request:?}");
        assert!(rig.host.memory == pattern(99, MEMORY));
    }
}

#[test]
fn a_local_error_waits_for_its_turn() {
    assert_eq!(fail(&mut Rig::reliable(), add(0, 4), 8), LocalLength);
    assert_eq!(fail(&mut Rig::new(Service::UC, CONFIG, 0), read(0, 1), 8), LocalOperation);
    let no_reads = RequesterConfig { depth: 0, ..CONFIG };
    assert_eq!(fail(&mut Rig::new(Service::RC, no_reads, 0), read(0, 1), 8), LocalOperation);

    for request in [write(at(0), None, 600), read(0, 600)] {
        let mut rig = Rig::reliable();
        [read(0, 2000), request].into_iter().for_each(|request| rig.post(request));
        rig.buffers[1].truncate(300);
        assert_eq!(rig.finish(), [Ok(()), Err(LocalProtection)]);
    }
}

#[test]
fn an_empty_access_needs_no_key() {
    let mut rig = Rig::reliable();
    rig.host.is_registered = false;
    [write(at(0), None, 0), read(0, 0)].into_iter().for_each(|request| rig.post(request));
    assert_eq!(rig.finish(), [Ok(()); 2]);
}

#[test]
fn a_key_that_is_revoked_stops_a_message_under_way() {
    for request in [read(0, 20 * MTU), write(at(0), None, 20 * MTU)] {
        let mut rig = Rig::reliable();
        rig.post(request);
        (0..10).for_each(|_| rig.tick());
        rig.host.is_registered = false;
        assert_eq!(rig.finish(), [Err(RemoteAccess)]);
        assert_eq!(rig.responder.failure(), Some(Failure::Access));
    }
}

#[test]
fn retries_are_counted_and_timed() {
    let mut rig = Rig::new(Service::RC, RequesterConfig { retry_count: 3, ..CONFIG }, 0);
    rig.link = Box::new(|_| vec![]);
    rig.post(send(1));
    assert_eq!(rig.finish(), [Err(RetryExceeded)]);
    // Four timeouts of 4.096 µs times 64, each noticed at the next tick.
    assert_eq!((rig.packets_sent, rig.now), (4, Duration::from_micros(1 + 4 * 263)));

    let mut rig = Rig::new(Service::RC, RequesterConfig { rnr_retry: 2, ..CONFIG }, 0);
    rig.post(send(1));
    assert_eq!(rig.finish(), [Err(RnrRetryExceeded)]);
    // Three round trips, and two delays of 60 µs.
    assert_eq!((rig.packets_sent, rig.now), (6, Duration::from_micros(1 + 3 * 6 + 2 * 60)));
    assert_eq!(rig.responder.failure(), None);
}

#[test]
fn a_gap_is_mended_without_a_timeout() {
    for request in [write(at(0), None, 200 * MTU), read(0, 200 * MTU)] {
        let mut rig = Rig::new(Service::RC, RequesterConfig { ack_timeout: 0, ..CONFIG }, 0);
        let mut lost = false;
        rig.link = Box::new(move |packet| {
            let is_lost = packet.bth.psn() == 100 && !std::mem::replace(&mut lost, true);
            if is_lost { vec![] } else { vec![3] }
        });
        rig.post(request);
        assert_eq!(rig.finish(), [Ok(())]);
        assert!(rig.packets_sent < 230, "{}", rig.packets_sent);
    }
}

#[test]
fn a_fence_keeps_a_write_behind_a_read() {
    for fence in [false, true] {
        let mut rig = Rig::reliable();
        rig.post(read(0, 20 * MTU));
        rig.post(Request { fence, ..write(at(19 * u64::from(MTU)), None, 8) });
        rig.finish();
        assert_eq!(rig.buffers[0] == pattern(99, 20 * MTU as usize), fence);
    }
}

#[test]
fn more_reads_than_agreed_are_an_invalid_request() {
    let mut rig = Rig::new(Service::RC, RequesterConfig { depth: 3, ..CONFIG }, 0);
    (0..3).for_each(|_| rig.post(read(0, 10 * MTU)));
    assert_eq!(rig.finish(), [Ok(()), Ok(()), Err(RemoteInvalidRequest)]);
}

#[test]
fn a_wrong_opcode_is_an_error_at_either_end() {
    for (request, from, to, error) in [
        (send(600), Operation::SEND_MIDDLE, Operation::SEND_FIRST, RemoteInvalidRequest),
        (send(600), Operation::SEND_LAST, Operation::WRITE_LAST, RemoteInvalidRequest),
        (read(0, 8), Operation::READ_RESPONSE_ONLY, Operation::ATOMIC_ACKNOWLEDGE, BadResponse),
    ] {
        let mut rig = Rig::reliable();
        rig.link = Box::new(move |packet| {
            if packet.bth.opcode().operation() == from {
                packet.bth.set_opcode(Opcode::new(Service::RC, to));
            }
            vec![3]
        });
        assert_eq!(fail(&mut rig, request, 600), error);
    }
}

#[test]
fn flushing_ends_everything_and_gives_back_the_receive() {
    let mut rig = Rig::reliable();
    rig.host.posted.push_back(MEMORY);
    rig.post(send(20 * MTU));
    (0..10).for_each(|_| rig.tick());
    rig.requester.flush();
    rig.post(send(1));
    assert_eq!(rig.finish(), [Err(Flushed); 2]);
    assert_eq!(rig.responder.into_receive(), Some(MEMORY));
}
