use ribs_wire::{
    mad::{AttributeId, Class, MadHeader, Method},
    sa::{PathMask, PathRecord},
};

use super::*;
use crate::{access::MAX_CLIENTS, requests::MAX_REQUESTS};

fn counters() -> Mad {
    let header = MadHeader::request(Class::PERF, Method::GET, AttributeId::PORT_COUNTERS);
    Mad::new(header.with_transaction_id(0x1234))
}

#[test]
fn a_request_is_repeated_at_each_timeout_and_then_given_up() {
    let mut bench = Bench::active();
    bench.send_mad(1, 7, counters()).unwrap();
    let first = bench.run_for_one();
    for _ in 0..PATIENCE.retries {
        assert!(bench.after(TIMEOUT / 2).is_empty());
        assert_eq!(bench.after(TIMEOUT / 2)[0].mad, first.mad);
    }
    assert_eq!(bench.listener.take(), []);
    assert!(bench.after(TIMEOUT).is_empty());
    bench.answer(&first, MadStatus::OK);
    assert_eq!(bench.next_request(), None);
    assert_eq!(bench.listener.take(), [Heard::Mad(1, Err(Status::TIMEOUT))]);
}

#[test]
fn a_response_comes_back_once_under_the_clients_transaction_id() {
    let mut bench = Bench::active();
    bench.send_mad(1, 7, counters()).unwrap();
    bench.send_mad(2, 7, counters()).unwrap();
    let second = &bench.run()[1];
    bench.answer(second, MadStatus::BUSY);
    bench.answer(second, MadStatus::OK);
    bench.run();
    let response = Mad { header: counters().header.response(MadStatus::BUSY), ..counters() };
    assert_eq!(bench.listener.take(), [Heard::Mad(2, Ok(response.as_bytes().into()))]);
}

#[test]
fn only_the_addressee_can_answer_and_only_in_kind() {
    let mut bench = Bench::active();
    bench.send_mad(1, 7, counters()).unwrap();
    let header = bench.run_for_one().mad.header.response(MadStatus::OK);
    bench.arrive(8, Mad::new(header));
    bench.arrive(7, Mad::new(header.with_class(Class::BASEBOARD)));
    bench.arrive(7, Mad::new(header.with_method(Method::DELETE_RESP)));
    bench.card().deliver(2, QpKind::GSI, incoming(7, Mad::new(header)));
    bench.run();
    assert_eq!(bench.listener.take(), []);
}

#[test]
fn cancelling_touches_only_that_clients_token() {
    let mut bench = Bench::active();
    let (client, (other, listener)) = (bench.client, bench.open());
    for (client, token) in [(client, 1), (client, 2), (other, 1)] {
        bench.query_path(client, token).unwrap();
    }
    bench.host.access(|access| access.cancel(client, 1));
    assert_eq!(bench.run().len(), 2);
    assert_eq!(bench.listener.take(), [Heard::Path(1, Err(Status::CANCELLED))]);
    assert_eq!(listener.take(), []);
}

#[test]
fn closing_ends_requests_without_the_worker() {
    let bench = Bench::active();
    bench.query_path(bench.client, 1).unwrap();
    bench.host.close(PASSIVE, bench.client);
    assert_eq!(bench.listener.take(), [Heard::Path(1, Err(Status::CANCELLED))]);
}

#[test]
fn requests_that_cannot_be_answered_are_refused_at_once() {
    assert_eq!(Bench::new().send_mad(1, 7, counters()), Err(Status::PORT_NOT_ACTIVE));
    let bench = Bench::active();
    let smp_response = Mad::new(Smp::get::<PortInfo>(0).header.response(MadStatus::OK));
    for (dlid, mad) in [(0, counters()), (0xc000, counters()), (7, smp_response)] {
        assert_eq!(bench.send_mad(1, dlid, mad), Err(Status::INVALID_PARAMETER));
    }
    assert_eq!(bench.send_bytes(1, 7, &[1, 4, 1, 1]), Err(Status::INVALID_PARAMETER));
    let impatient = GroupRequest { patience: Patience::default(), ..full_member(MGID) };
    assert_eq!(bench.join(bench.client, 1, impatient), Err(Status::INVALID_PARAMETER));
    assert_eq!(bench.leave(bench.client, MGID), Err(Status::NOT_FOUND));
}

#[test]
fn a_mad_that_the_hca_refuses_fails_alone() {
    let mut bench = Bench::active();
    let response = Mad::new(counters().header.response(MadStatus::OK));
    for mad in [counters(), response] {
        for (token, sl) in [(1, 0), (2, 16), (3, 0)] {
            let address = AddressVector { port: 1, dlid: 7, sl, ..Default::default() };
            let request =
                MadRequest { mad: mad.as_bytes().into(), address, qpn: 0, patience: PATIENCE };
            bench.call(|access, client| access.send_mad(client, token, &request)).unwrap();
        }
        assert_eq!(bench.run().len(), 2);
        let mut heard = bench.listener.take();
        heard.retain(|heard| !matches!(heard, Heard::Mad(1 | 3, Ok(_))));
        assert_eq!(heard, [Heard::Mad(2, Err(Status::INVALID_PARAMETER))]);
    }
}

#[test]
fn one_client_cannot_use_up_anothers_requests() {
    let bench = Bench::active();
    (0..MAX_REQUESTS).for_each(|_| bench.query_path(bench.client, 1).unwrap());
    assert_eq!(bench.query_path(bench.client, 1), Err(Status::LIMIT_REACHED));
    (1..MAX_CLIENTS).for_each(|_| bench.query_path(bench.open().0, 1).unwrap());
    let refused = bench.host.access(|access| access.open(Listener::default()));
    assert_eq!(refused, Err(Status::LIMIT_REACHED));
}

#[test]
fn a_burst_waits_for_room_in_the_send_queue() {
    let mut bench = Bench::active();
    bench.card().slow = true;
    (0..100).for_each(|token| bench.query_path(bench.client, token).unwrap());
    assert_eq!([(); 5].map(|()| bench.run().len()), [32, 32, 32, 4, 0]);
}

#[test]
fn a_path_record_becomes_an_address() {
    let mut bench = Bench::active();
    bench.configure(|info| info.with_lmc(2));
    bench.query_path(bench.client, 1).unwrap();
    let mut sent = bench.run_for_one();
    assert_eq!((sent.address.dlid, sent.address.pkey, sent.qpn), (SM_LID, 0xffff, 1));
    let query: &mut SaMad = sent.mad.as_mut();
    let mask = PathMask::from_bits_retain(query.component_mask.get());
    assert!(mask.contains(PathMask::SGID | PathMask::DGID | PathMask::PKEY));
    let record = query.attribute::<PathRecord>().with_dlid(7).with_slid(LID + 3).with_sl(2);
    query.set_attribute(&record.with_mtu(Mtu::B1024).with_rate(Rate::G2_5).with_packet_life(18));
    bench.answer(&sent, MadStatus::OK);
    bench.run();
    let address = AddressVector {
        port: 1,
        dlid: 7,
        rate: 2500,
        sl: 2,
        path_bits: 3,
        pkey: 0xffff,
        dgid: [7; 16],
        sgid: record.sgid().0,
        ..Default::default()
    };
    let path = Path { address, mtu: 1024, packet_lifetime: 18, reserved: 0 };
    assert_eq!(bench.listener.take().pop(), Some(Heard::Path(1, Ok(path))));
}

#[test]
fn the_administrators_refusals_keep_their_meaning() {
    let mut bench = Bench::active();
    for (status, expected) in [
        (MadStatus::SA_NO_RECORDS, Status::NOT_FOUND),
        (MadStatus::SA_INVALID_GID, Status::NOT_FOUND),
        (MadStatus::SA_REQUEST_INVALID, Status::REJECTED),
        // The query itself is a record without a LID or an MTU.
        (MadStatus::OK, Status::REJECTED),
    ] {
        bench.query_path(bench.client, 1).unwrap();
        let sent = bench.run_for_one();
        bench.answer(&sent, status);
        bench.run();
        assert_eq!(bench.listener.take(), [Heard::Path(1, Err(expected))]);
    }
}

#[test]
fn a_busy_administrator_is_asked_again_only_after_the_timeout() {
    let mut bench = Bench::active();
    bench.query_path(bench.client, 1).unwrap();
    let sent = bench.run_for_one();
    for repeats in [1, 1, 0] {
        bench.answer(&sent, MadStatus::BUSY);
        assert!(bench.run().is_empty());
        assert_eq!(bench.after(TIMEOUT).len(), repeats);
    }
    assert_eq!(bench.listener.take(), [Heard::Path(1, Err(Status::BUSY))]);
}

#[test]
fn a_question_is_put_to_a_new_manager_at_once() {
    let mut bench = Bench::active();
    bench.query_path(bench.client, 1).unwrap();
    assert_eq!(bench.run_for_one().address.dlid, SM_LID);
    assert_eq!(bench.configure(|info| info.with_master_sm_lid(2))[0].address.dlid, 2);
    assert_eq!(bench.after(TIMEOUT)[0].address.dlid, 2);
}
