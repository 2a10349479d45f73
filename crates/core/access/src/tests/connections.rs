use std::net::{IpAddr, SocketAddr};

use ibbus::{
    upper::{ConnectRequest, IpProtocol, ListenRequest, LookupRequest, Offer, Service},
    verbs::Access as Rights,
};
use ribs_wire::{
    cm::{
        Apr, AprStatus, Drep, Dreq, Failover, Lap, Message, Mra, Rej, Rep, Req, Rtu, Subject,
        Transport,
    },
    mad::{Attribute, AttributeId, Class, MadHeader, Method},
    smp::{PKeyTable, PortCapabilities},
};

use super::{
    link::{LIDS, LISTENER, Link, SERVICE, attributes, node, service},
    *,
};
use crate::cm::MAX_CONNECTIONS;

type Kind = CmEventKind;

impl Link {
    /// Why node 1 refuses a request that has been tampered with.
    fn refusal(&mut self, tamper: impl FnOnce(Mad) -> Mad) -> RejectReason {
        self.connect(0, 10, &self.request(1)).unwrap();
        let request = tamper(self.lose()[0]);
        self.deliver((1, request));
        self.carry();
        assert_eq!(self.told(1), []);
        let (status, reason) = self.ends(0);
        assert_eq!(status, Status::REJECTED);
        reason
    }
}

const NONE: RejectReason = RejectReason(0);

fn padded(data: &[u8], length: usize) -> Vec<u8> {
    let mut data = data.to_vec();
    data.resize(length, 0);
    data
}

#[test]
fn each_side_gets_the_terms_that_mirror_the_others() {
    let mut link = Link::listening();
    let offer = Offer {
        private_data: b"hello"[..].into(),
        access: Rights::REMOTE_READ,
        min_rnr_timer: 12,
        responder_depth: 255,
        requester_depth: 9,
        rnr_retry: 5,
        srq: false,
    };
    let active = link.connect(0, 10, &ConnectRequest { offer, ..link.request(1) }).unwrap();
    assert_eq!(link.info(0, active), Err(Status::INVALID_STATE));
    assert_eq!(attributes(&link.carry()), [Req::ID]);
    let request = link.hears(1, Kind::REQUEST);
    assert_eq!((request.token, request.ip, request.data), (LISTENER, None, padded(b"hello", 92)));
    let possible = link.info(1, request.id).unwrap().qp;
    assert_eq!((possible.responder_depth, possible.requester_depth), (4, 4));

    let offer = Offer { responder_depth: 3, requester_depth: 2, rnr_retry: 7, ..offer };
    link.accept(1, request.id, 11, &offer).unwrap();
    assert_eq!(attributes(&link.carry()), [Rep::ID]);
    assert_eq!(link.hears(0, Kind::REPLY).data, padded(b"hello", 196));
    link.establish(0, active).unwrap();
    assert_eq!(attributes(&link.carry()), [Rtu::ID]);
    assert_eq!(link.hears(0, Kind::ESTABLISHED).token, 10);
    let established = link.hears(1, Kind::ESTABLISHED);
    assert_eq!((established.token, established.data), (11, padded(b"ready", 224)));

    let [a, b] = [(0, active), (1, request.id)].map(|(node, id)| link.info(node, id).unwrap().qp);
    assert_eq!(b, offer.applied_to(possible));
    assert_eq!((a.remote_qpn, b.remote_qpn), (11, 10));
    assert_eq!((a.send_psn, a.receive_psn), (b.receive_psn, b.send_psn));
    assert_ne!(a.send_psn, a.receive_psn);
    assert_eq!((a.requester_depth, a.responder_depth), (3, 2));
    assert_eq!((a.rnr_retry, b.rnr_retry, a.retry_count, b.retry_count), (7, 5, 6, 6));
    assert_eq!((a.ack_timeout, b.ack_timeout, a.mtu, b.mtu), (15, 15, 1024, 1024));
    assert_eq!((a.access, a.min_rnr_timer), (Rights::REMOTE_READ, 12));
    assert_eq!((b.path.dlid, b.path.dgid, b.path.sl), (LIDS[0], a.path.sgid, 2));

    link.disconnect(1, request.id);
    assert_eq!(attributes(&link.carry()), [Dreq::ID, Drep::ID]);
    assert_eq!([0, 1].map(|node| link.ends(node).0), [Status::SUCCESS; 2]);
    assert_eq!(link.info(0, active), Err(Status::NOT_FOUND));
}

#[test]
fn requests_that_cross_make_two_connections() {
    let mut link = Link::listening();
    let ours = [0, 1].map(|node| link.connect(node, 10, &link.request(1 - node)).unwrap());
    link.carry();
    for node in 0..2 {
        link.accept(node, link.hears(node, Kind::REQUEST).id, 20, &Offer::default()).unwrap();
    }
    link.carry();
    for node in 0..2 {
        link.establish(node, link.hears(node, Kind::REPLY).id).unwrap();
    }
    link.carry();
    for (node, id) in ours.into_iter().enumerate() {
        let told: Vec<_> = link.told(node).iter().map(|it| (it.kind, it.token)).collect();
        assert_eq!(told, [(Kind::ESTABLISHED, 10), (Kind::ESTABLISHED, 20)]);
        assert_eq!(link.info(node, id).unwrap().qp.remote_qpn, 20);
    }
}

#[test]
fn disconnections_that_cross_end_each_side_once() {
    let mut link = Link::listening();
    let ids = link.connected(10);
    (0..2).for_each(|node| link.disconnect(node, ids[node]));
    link.wait_out();
    assert_eq!([0, 1].map(|node| link.ends(node).0), [Status::SUCCESS; 2]);
}

#[test]
fn an_unanswered_message_is_repeated_and_then_given_up() {
    let mut link = Link::listening();
    link.connect(0, 10, &link.request(1)).unwrap();
    let sent = [(); 3].map(|()| link.wait(TIMEOUT).lose()).concat();
    assert_eq!(attributes(&sent), [Req::ID, Req::ID, Req::ID, Rej::ID]);
    assert_eq!(link.ends(0), (Status::TIMEOUT, NONE));

    let [_, passive] = link.ask(20);
    link.accept(1, passive, 21, &Offer::default()).unwrap();
    let sent =
        [(); 3].map(|()| link.wait(2 * TIMEOUT).carry_if(|mad| Rej::ID == attributes(&[*mad])[0]));
    assert_eq!(attributes(&sent.concat()).iter().filter(|&&id| id == Rep::ID).count(), 3);
    assert_eq!(link.ends(1), (Status::TIMEOUT, NONE));
    link.told(0);

    let [active, _] = link.connected(30);
    link.disconnect(0, active);
    let sent = [(); 3].map(|()| link.wait(TIMEOUT).lose()).concat();
    assert_eq!(attributes(&sent), [Dreq::ID; 3]);
    assert_eq!(link.ends(0), (Status::TIMEOUT, NONE));
}

#[test]
fn a_slow_client_is_given_time_but_not_for_ever() {
    let mut link = Link::listening();
    let [active, passive] = link.ask(10);
    assert_eq!(attributes(&link.wait(TIMEOUT).carry()), [Req::ID, Mra::ID]);
    (0..290).for_each(|_| _ = link.wait(TIMEOUT).carry());
    link.accept(1, passive, 11, &Offer::default()).unwrap();
    link.carry();
    link.hears(0, Kind::REPLY);
    assert_eq!(attributes(&link.wait(2 * TIMEOUT).carry()), [Rep::ID, Mra::ID]);
    (0..290).for_each(|_| _ = link.wait(TIMEOUT).carry());
    link.wait(Duration::from_secs(1)).carry();
    assert_eq!(link.ends(0), (Status::TIMEOUT, NONE));
    assert_eq!(link.ends(1), (Status::REJECTED, RejectReason::TIMEOUT));
    assert_eq!(link.establish(0, active), Err(Status::NOT_FOUND));

    link.ask(20);
    link.wait_out();
    assert_eq!(link.ends(0), (Status::REJECTED, RejectReason::NO_RESOURCES));
    assert_eq!(link.told(1), []);
}

#[test]
fn a_lost_confirmation_is_made_up_for_by_a_repeat_by_data_or_by_a_disconnection() {
    let remedies: [fn(&mut Link, [CmId; 2]); 4] = [
        |link, _| _ = link.wait(2 * TIMEOUT),
        |link, _| link[1].report(EventKind::COMMUNICATION_ESTABLISHED, 11),
        |link, [_, passive]| link.establish(1, passive).unwrap(),
        |link, [active, _]| link.disconnect(0, active),
    ];
    for remedy in remedies {
        let mut link = Link::listening();
        let ids = link.reply(10);
        link.establish(0, ids[0]).unwrap();
        assert_eq!(attributes(&link.lose()), [Rtu::ID]);
        remedy(&mut link, ids);
        link.carry();
        assert_eq!(link.told(1)[0].kind, Kind::ESTABLISHED);
    }
}

#[test]
fn a_rejection_carries_its_data_and_is_repeated_for_a_repeated_request() {
    let mut link = Link::listening();
    let [_, passive] = link.ask(10);
    let reject = |link: &Link, node: usize, id, data: &[u8]| {
        link[node].call(|access, _| access.reject(id, RejectReason::CONSUMER, data))
    };
    assert_eq!(reject(&link, 1, passive, &[0; 149]), Err(Status::INVALID_PARAMETER));
    reject(&link, 1, passive, b"no").unwrap();
    link.lose();
    link.wait(TIMEOUT).carry();
    let ended = link.hears(0, Kind::ENDED);
    assert_eq!((ended.reason, ended.data), (RejectReason::CONSUMER, padded(b"no", 148)));
    assert_eq!(link.told(1), []);

    let [active, _] = link.reply(20);
    reject(&link, 0, active, b"").unwrap();
    link.carry();
    assert_eq!(link.ends(0), (Status::CANCELLED, NONE));
    assert_eq!(link.ends(1), (Status::REJECTED, RejectReason::CONSUMER));
}

#[test]
fn a_requester_that_missed_a_withdrawn_reply_has_its_request_rejected() {
    let mut link = Link::listening();
    let [_, passive] = link.ask(10);
    link.accept(1, passive, 11, &Offer::default()).unwrap();
    link.disconnect(1, passive);
    assert_eq!(attributes(&link.lose()), [Rep::ID, Rej::ID]);
    let sent = link.wait(TIMEOUT).carry();
    assert_eq!(attributes(&sent), [Req::ID, Rej::ID]);
    assert_eq!(Rej::of(&sent[1]).subject(), Subject::REQ);
    assert_eq!(link.ends(0), (Status::REJECTED, RejectReason::STALE_CONNECTION));
}

#[test]
fn a_request_that_is_withdrawn_cannot_be_accepted() {
    let mut link = Link::listening();
    let [active, passive] = link.ask(10);
    link.disconnect(0, active);
    link.carry();
    assert_eq!(link.ends(0), (Status::CANCELLED, NONE));
    assert_eq!(link.accept(1, passive, 11, &Offer::default()), Err(Status::NOT_FOUND));
}

#[test]
fn a_wrong_request_is_refused_with_its_cause() {
    let mut link = Link::listening();
    type Tamper = fn(Req) -> Req;
    let cases: [(Tamper, _); 8] = [
        (|req| req.with_service_id(5), RejectReason::INVALID_SERVICE_ID),
        (|req| req.with_pkey(0x8012), RejectReason::INVALID_SERVICE_ID),
        (|req| req.with_transport(Transport::UC), RejectReason::INVALID_TRANSPORT),
        (|req| req.with_transport(Transport::RD), RejectReason::INVALID_TRANSPORT),
        (|req| req.with_remote_gid(Gid::ZERO), RejectReason::INVALID_GID),
        (|req| req.with_remote_lid(8), RejectReason::INVALID_LID),
        (|req| req.with_local_lid(0xc000), RejectReason::INVALID_LID),
        (|req| req.with_mtu(Mtu::B2048), RejectReason::INVALID_MTU),
    ];
    for (tamper, reason) in cases {
        assert_eq!(link.refusal(|mad| tamper(*Req::of(&mad)).to_mad(1)), reason);
    }
    let older = |mad: Mad| Mad { header: mad.header.with_class_version(1), ..mad };
    assert_eq!(link.refusal(older), RejectReason::INVALID_CLASS_VERSION);
}

#[test]
fn wrong_arguments_are_refused_at_once() {
    let link = Link::listening();
    let good = link.request(1);
    let long = Offer { private_data: [0; 93][..].into(), ..good.offer };
    for request in [
        ConnectRequest { offer: long, ..good },
        ConnectRequest { offer: Offer { rnr_retry: 8, ..good.offer }, ..good },
        ConnectRequest { kind: QpKind::UD, ..good },
        ConnectRequest { retry_count: 8, ..good },
        ConnectRequest { patience: Patience { retries: 16, ..PATIENCE }, ..good },
        ConnectRequest { path: Path { mtu: 1500, ..good.path }, ..good },
        ConnectRequest { service_id: IpProtocol::TCP.service_id(7), ..good },
    ] {
        assert_eq!(link.connect(0, 10, &request), Err(Status::INVALID_PARAMETER), "{request:?}");
    }
    let rc = service(QpKind::RC);
    assert_eq!(link.listen(0, &ListenRequest { port: 2, ..rc }), Err(Status::BUSY));
    assert_eq!(link.listen(0, &ListenRequest { port: 3, ..rc }), Err(Status::INVALID_PARAMETER));
    assert!(link.listen(0, &service(QpKind::UD)).is_ok());
}

#[test]
fn a_peer_that_has_restarted_ends_its_stale_connection_and_then_gets_a_new_one() {
    let mut link = Link::listening();
    link.connected(10);
    link.nodes[0] = node(0);
    link.wait(Duration::from_secs(5));
    link.connect(0, 10, &link.request(1)).unwrap();
    link.carry();
    assert_eq!(link.ends(0), (Status::REJECTED, RejectReason::STALE_CONNECTION));
    assert_eq!(link.ends(1), (Status::STALE, NONE));
    link.connected(10);

    // Now the passive side restarts, and replies with the same QP.
    link.nodes[1] = node(1);
    link.listen(1, &service(QpKind::RC)).unwrap();
    let [_, passive] = link.ask(20);
    link.accept(1, passive, 11, &Offer::default()).unwrap();
    link.carry();
    let told: Vec<_> = link.told(0).iter().map(|it| (it.token, it.status)).collect();
    assert_eq!(told, [(10, Status::STALE), (20, Status::STALE)]);
    assert_eq!(link.ends(1), (Status::REJECTED, RejectReason::STALE_CONNECTION));
}

#[test]
fn time_wait_keeps_a_late_copy_of_a_request_from_making_a_connection() {
    let mut link = Link::listening();
    let active = link.connect(0, 10, &link.request(1)).unwrap();
    let request = link.carry()[0];
    link.accept(1, link.hears(1, Kind::REQUEST).id, 11, &Offer::default()).unwrap();
    link.carry();
    link.establish(0, active).unwrap();
    link.disconnect(0, active);
    link.carry();
    link.told(1);
    link.deliver((1, request));
    assert_eq!(Rej::of(&link.lose()[0]).reason(), RejectReason::STALE_CONNECTION.0);
    assert_eq!(link.told(1), []);
    link.wait_out();
    link.deliver((1, request));
    link.hears(1, Kind::REQUEST);
}

#[test]
fn alternate_paths_are_declined() {
    let mut link = Link::listening();
    link.connect(0, 10, &link.request(1)).unwrap();
    let request = Req::of(&link.lose()[0]).with_alternate_local_lid(5);
    link.deliver((1, request.to_mad(1)));
    link.accept(1, link.hears(1, Kind::REQUEST).id, 11, &Offer::default()).unwrap();
    let reply = *Rep::of(&link.carry()[0]);
    assert_eq!(reply.failover(), Failover::UNSUPPORTED);
    for (id, status) in [(reply.local_id(), AprStatus::UNSUPPORTED), (1, AprStatus::INVALID_ID)] {
        link.deliver((1, Lap::ZERO.with_local_id(request.local_id()).with_remote_id(id).to_mad(9)));
        let apr = Apr::ZERO.with_local_id(id).with_remote_id(request.local_id());
        assert_eq!(link.lose(), [apr.with_status(status).to_mad(9)]);
    }
}

#[test]
fn ip_addresses_travel_ahead_of_the_private_data() {
    let mut link = Link::new();
    let service_id = IpProtocol::TCP.service_id(7174);
    assert_eq!(service_id, 0x0000_0000_0106_1c06);
    link.listen(1, &ListenRequest { service_id, ..service(QpKind::RC) }).unwrap();
    for (qpn, from, to) in
        [(10, "192.0.2.1:515", "192.0.2.2"), (20, "[2001:db8::1]:515", "2001:db8::2")]
    {
        let (from, to): (SocketAddr, IpAddr) = (from.parse().unwrap(), to.parse().unwrap());
        let ip = IpHeader::new(from, to);
        let offer = Offer { private_data: [9; 56][..].into(), ..Offer::default() };
        let request = ConnectRequest { service_id, ip: ip.as_ref(), offer, ..link.request(1) };
        link.connect(0, qpn, &request).unwrap();
        let sent = link.carry()[0];
        let data = Req::of(&sent).private_data();
        assert_eq!(data[..4], [0, if to.is_ipv4() { 0x40 } else { 0x60 }, 2, 3]);
        assert!(to.is_ipv6() || data[20..36] == [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 192, 0, 2, 2]);
        let told = link.hears(1, Kind::REQUEST);
        assert_eq!(told.ip.map(|ip| (ip.source(), ip.destination())), Some((from, to)));
        assert_eq!(told.data, [9; 56]);
    }
    let headless = |mad| Req::of(&mad).with_service_id(service_id).with_qpn(30).to_mad(1);
    assert_eq!(link.refusal(headless), RejectReason::CONSUMER);
}

#[test]
fn a_lookup_is_answered_once_however_often_it_is_repeated() {
    let mut link = Link::new();
    let request = LookupRequest {
        service_id: SERVICE,
        path: link.path(1),
        patience: PATIENCE,
        ..Default::default()
    };
    let look_up = |link: &mut Link| {
        link[0].call(|access, client| access.look_up(client, 1, &request)).unwrap();
        link.carry();
    };
    let ends = |link: &Link, it| assert_eq!(link[0].listener.take(), [Heard::Service(1, it)]);
    look_up(&mut link);
    ends(&link, Err(Status::NOT_FOUND));

    link.listen(1, &service(QpKind::UD)).unwrap();
    look_up(&mut link);
    link.wait(TIMEOUT).carry();
    let Told { id, port, pkey, .. } = link.hears(1, Kind::LOOKUP);
    assert_eq!((port, pkey), (1, 0xffff));
    let service = Service { qpn: 0x404, qkey: 0x1234567, private_data: b"here"[..].into() };
    link[1].call(|access, _| access.answer(id, &service)).unwrap();
    link.lose();
    link.wait(TIMEOUT).carry();
    ends(&link, Ok((0x404, 0x1234567, padded(b"here", 136))));

    look_up(&mut link);
    link.disconnect(1, link.hears(1, Kind::LOOKUP).id);
    link.carry();
    ends(&link, Err(Status::REJECTED));
    look_up(&mut link);
    link[0].call(|access, client| access.cancel(client, 1));
    link.run();
    ends(&link, Err(Status::CANCELLED));
}

#[test]
fn requests_past_the_backlog_get_in_when_they_are_repeated() {
    let mut link = Link::listening();
    (10..16).for_each(|qpn| _ = link.connect(0, qpn, &link.request(1)).unwrap());
    link.carry();
    let first = link.told(1);
    assert_eq!(first.len(), 4);
    for (qpn, request) in (20..).zip(first) {
        link.accept(1, request.id, qpn, &Offer::default()).unwrap();
    }
    link.wait(TIMEOUT).carry();
    assert_eq!(link.told(1).len(), 2);
}

#[test]
fn the_table_is_bounded_and_ended_connections_give_way() {
    let mut link = Link::new();
    let request = link.request(1);
    let ids: Vec<_> =
        (0..MAX_CONNECTIONS).map(|_| link.connect(0, 10, &request).unwrap()).collect();
    assert_eq!(link.connect(0, 10, &request), Err(Status::LIMIT_REACHED));
    link.disconnect(0, ids[7]);
    link.lose();
    assert!(link.connect(0, 10, &request).is_ok());
}

#[test]
fn closing_ends_everything_at_once_and_the_peer_still_hears() {
    let mut link = Link::listening();
    let [_, passive] = link.connected(10);
    link.ask(20);
    link[1].host.close(PASSIVE, link[1].client);
    assert_eq!(link.info(1, passive), Err(Status::NOT_FOUND));
    let told: Vec<_> = link.told(1).iter().map(|it| (it.token, it.kind, it.status)).collect();
    assert_eq!(
        told,
        [(11, Kind::ENDED, Status::CANCELLED), (LISTENER, Kind::STOPPED, Status::SUCCESS)]
    );
    link.lose();
    link.wait_out();
    let mut told: Vec<_> = link.told(0).iter().map(|it| (it.token, it.status)).collect();
    told.sort_by_key(|it| it.0);
    assert_eq!(told, [(10, Status::SUCCESS), (20, Status::REJECTED)]);
    assert_eq!(link.told(1), []);
}

#[test]
fn a_lost_hca_ends_connections_but_keeps_listeners() {
    let mut link = Link::listening();
    link.connected(10);
    link[1].report(EventKind::LOST, 0);
    link.run();
    assert_eq!(link.ends(1), (Status::LOST, NONE));
    assert_eq!(link.connect(1, 20, &link.request(0)), Err(Status::LOST));
    link[1].report(EventKind::RESTORED, 0);
    link.wait(TIMEOUT).carry();
    assert_eq!(link.ends(0), (Status::SUCCESS, NONE));
    link.connected(10);
}

#[test]
fn a_connection_outlasts_a_flap_and_a_new_manager_but_not_its_lid_or_partition() {
    let mut link = Link::listening();
    link.connected(10);
    link.connect(0, 20, &link.request(1)).unwrap();
    link[0].report(EventKind::PORT_DOWN, 1);
    link.lose();
    assert_eq!(link.ends(0), (Status::PORT_NOT_ACTIVE, NONE));
    link.nodes[0].configure(|info| info.with_master_sm_lid(2).with_client_reregister(true));
    assert_eq!(link.told(0), []);

    let sent = link.nodes[0].configure(|info| info.with_lid(40));
    assert_eq!(link.ends(0), (Status::STALE, NONE));
    link.deliver((1, sent[0].mad));
    assert_eq!(link.ends(1), (Status::SUCCESS, NONE));

    link.connected(30);
    link[1].arrive(SM_LID, Smp::set(0, &PKeyTable([0x8012.into(); _])));
    link.run();
    assert_eq!(link.ends(1), (Status::STALE, NONE));
}

#[test]
fn the_port_says_that_it_manages_communication() {
    let mut bench = Bench::active();
    bench.arrive(SM_LID, Smp::get::<PortInfo>(0));
    let info: PortInfo = Smp::from(bench.run_for_one().mad).attribute();
    assert_eq!(info.capability_mask(), PortCapabilities::COMMUNICATION_MANAGEMENT);
    let get = MadHeader::request(Class::COM_MGT, Method::GET, AttributeId::CLASS_PORT_INFO);
    bench.arrive(7, Mad::new(get));
    let response = bench.run_for_one().mad;
    assert_eq!(
        (response.header, &response.body[..4]),
        (get.response(MadStatus::OK), &[1, 2, 0x32, 0][..])
    );
}
