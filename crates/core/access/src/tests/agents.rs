use ibbus::upper::AgentRequest;
use ribs_wire::{
    directed::{self, Hop},
    header::Grh,
    lid,
    mad::{AttributeId, Class, MadHeader, Method},
    smp::{NodeDescription, NodeInfo, NodeType, PortCapabilities, SmInfo},
};

use super::*;

/// As it arrives from the CA at the other end of the cable.
fn from_neighbour(smp: Smp, route: &[u8]) -> Smp {
    let mut smp = smp.directed(route).unwrap();
    assert_eq!(directed::send(&mut smp, NodeType::CA, 2), Hop::Port(2));
    smp
}

#[test]
fn a_directed_request_is_answered_along_its_route_with_the_machines_name() {
    let mut bench = Bench::new();
    bench.arrive(lid::PERMISSIVE, from_neighbour(Smp::get::<NodeDescription>(0), &[2]));
    let reply = bench.run_for_one();
    assert_eq!((reply.address.dlid, reply.qpn), (lid::PERMISSIVE, 0));
    let mut smp = Smp::from(reply.mad);
    assert!(smp.header.returning());
    assert_eq!((smp.header.hop_pointer(), smp.return_path[1]), (1, 1));
    assert_eq!(directed::receive(&mut smp, NodeType::CA, 2), Hop::Local);
    assert_eq!(smp.attribute::<NodeDescription>(), NodeDescription::new("ALPHA"));
}

#[test]
fn a_route_that_goes_on_past_us_is_dropped() {
    let mut bench = Bench::new();
    bench.arrive(lid::PERMISSIVE, from_neighbour(Smp::get::<NodeInfo>(0), &[2, 2]));
    assert!(bench.run().is_empty());
    assert!(bench.card().processed.is_empty());
}

#[test]
fn gets_and_sets_that_no_agent_takes_are_refused() {
    let mut bench = Bench::active();
    let request = |class, method| Mad::new(MadHeader::request(class, method, AttributeId::SM_INFO));
    let mut future = request(Class::PERF, Method::GET);
    future.header.set_base_version(2);
    for (request, status) in [
        (request(Class::SUBN_LID_ROUTED, Method::GET), MadStatus::UNSUPPORTED_ATTRIBUTE),
        (request(Class::DEV_MGT, Method::SET), MadStatus::UNSUPPORTED_ATTRIBUTE),
        (from_neighbour(Smp::get::<SmInfo>(0), &[2]).into(), MadStatus::UNSUPPORTED_ATTRIBUTE),
        (future, MadStatus::BAD_VERSION),
    ] {
        bench.arrive(7, request);
        let header = bench.run_for_one().mad.header;
        assert_eq!((header.method(), header.status()), (Method::GET_RESP, status));
    }
    bench.arrive(7, request(Class::COM_MGT, Method::SEND));
    bench.arrive(7, request(Class::PERF, Method::GET_RESP));
    assert!(bench.run().is_empty());
}

#[test]
fn an_agents_silence_is_kept() {
    let mut bench = Bench::active();
    let mut wrong_key = Smp::get::<NodeInfo>(0);
    wrong_key.m_key = 1.into();
    bench.arrive(7, wrong_key);
    assert!(bench.run().is_empty());
}

#[test]
fn a_short_mad_or_an_smp_on_qp1_reaches_no_agent() {
    let mut bench = Bench::new();
    let smp = incoming(7, Smp::get::<NodeInfo>(0).into());
    let mut short = smp.clone();
    short.completion.length -= 4;
    bench.card().deliver(1, QpKind::GSI, smp);
    bench.card().deliver(1, QpKind::SMI, short);
    assert!(bench.run().is_empty());
    assert!(bench.card().processed.is_empty());
}

#[test]
fn a_general_services_reply_goes_back_the_way_the_request_came() {
    let mut bench = Bench::active();
    let header = MadHeader::request(Class::PERF, Method::GET, AttributeId::PORT_COUNTERS);
    let mut request = incoming(7, Mad::new(header));
    request.completion = Completion { sl: 5, source_qpn: 0x48, path_bits: 1, ..request.completion };
    request.grh = Some(Grh::ZERO.with_sgid(Gid([3; 16])).with_flow_label(77));
    bench.card().deliver(1, QpKind::GSI, request);
    let Outgoing { address, qpn, .. } = bench.run_for_one();
    assert_eq!((address.dlid, address.sl, address.path_bits, qpn), (7, 5, 1, 0x48));
    assert_eq!((address.global, address.dgid, address.flow_label), (true, [3; 16], 77));
    assert_eq!(address.pkey, 0xffff);
}

#[test]
fn the_firmwares_trap_goes_to_the_manager_and_its_repress_comes_back() {
    let header = MadHeader::request(Class::SUBN_LID_ROUTED, Method::TRAP, AttributeId::NOTICE);
    let trap = Mad::new(header.with_transaction_id(0x77));
    let mut unmanaged = Bench::new();
    unmanaged.arrive(0, trap);
    assert!(unmanaged.run().is_empty());

    let mut bench = Bench::active();
    bench.arrive(0, trap);
    let relayed = bench.run_for_one();
    assert_eq!((relayed.mad, relayed.address.dlid, relayed.qpn), (trap, SM_LID, 0));
    bench.answer(&relayed, MadStatus::OK);
    assert!(bench.run().is_empty());
    assert_eq!(bench.card().processed.last().unwrap().header.method(), Method::TRAP_REPRESS);
}

#[test]
fn a_clients_empty_route_is_answered_here() {
    let mut bench = Bench::new();
    bench
        .send_mad(1, lid::PERMISSIVE, Smp::get::<NodeDescription>(0).directed(&[]).unwrap())
        .unwrap();
    assert!(bench.run().is_empty());
    let [Heard::Mad(1, Ok(response))] = &bench.listener.take()[..] else { panic!() };
    assert_eq!(
        Smp::read_from_bytes(response).unwrap().attribute::<NodeDescription>().text(),
        "ALPHA"
    );
}

#[test]
fn a_clients_route_must_leave_by_its_own_port() {
    let mut bench = Bench::new();
    let route = |exit| Smp::get::<NodeInfo>(0).directed(&[exit]).unwrap();
    bench.send_mad(1, 0, route(2)).unwrap();
    bench.send_mad(2, 0, route(1)).unwrap();
    let sent = bench.run_for_one();
    assert_eq!((sent.address.dlid, sent.mad.header.hop_pointer()), (lid::PERMISSIVE, 1));
    assert_eq!(bench.listener.take(), [Heard::Mad(1, Err(ibbus::Status::INVALID_PARAMETER))]);
    // Each attempt starts from the first hop.
    assert_eq!(bench.after(TIMEOUT)[0].mad, sent.mad);
}

fn serve_as_manager(bench: &Bench, class: Class) -> Result {
    let request = AgentRequest { port: 1, management_class: class.0, class_version: 1, oui: 0 };
    bench.call(|access, client| access.serve_class(client, 5, &request))
}

#[test]
fn a_port_is_marked_as_a_managers_for_as_long_as_it_has_one() {
    let mut bench = Bench::active();
    let marks = |bench: &mut Bench| {
        [0, 1, 2].map(|port| {
            bench.arrive(7, Smp::get::<PortInfo>(port));
            let info: PortInfo = Smp::from(bench.run_for_one().mad).attribute();
            info.capability_mask().contains(PortCapabilities::SM)
        })
    };
    assert_eq!(marks(&mut bench), [false; 3]);
    assert_eq!(serve_as_manager(&bench, Class::SUBN_DIRECTED), Err(Status::BUSY));
    assert_eq!(serve_as_manager(&bench, Class::SUBN_LID_ROUTED), Ok(()));
    assert_eq!(serve_as_manager(&bench, Class::SUBN_LID_ROUTED), Err(Status::BUSY));
    assert_eq!(marks(&mut bench), [true, true, false]);
    bench.call(|access, client| access.cancel(client, 5));
    assert_eq!(marks(&mut bench), [false; 3]);
}

#[test]
fn a_manager_gets_traps_and_sm_info_and_alone_may_respond() {
    let mut bench = Bench::active();
    serve_as_manager(&bench, Class::SUBN_LID_ROUTED).unwrap();
    let (other, _) = bench.open();
    let response_to_request = |bench: &mut Bench| {
        assert!(bench.run().is_empty());
        let [Heard::MadRequest(5, request, address)] = &bench.listener.take()[..] else { panic!() };
        let request = Mad::read_from_bytes(request).unwrap();
        (Mad { header: request.header.response(MadStatus::OK), ..request }, *address)
    };
    let trap = MadHeader::request(Class::SUBN_LID_ROUTED, Method::TRAP, AttributeId::NOTICE);
    let directed = from_neighbour(Smp::get::<SmInfo>(0), &[2]);
    for (slid, mad) in [(7, Mad::new(trap)), (lid::PERMISSIVE, directed.into())] {
        bench.arrive(slid, mad);
        let (response, address) = response_to_request(&mut bench);
        let mad = response.as_bytes().into();
        let request = MadRequest { mad, address, qpn: 0, patience: PATIENCE };
        let refused = bench.call(|access, _| access.send_mad(other, 1, &request));
        assert_eq!(refused, Err(Status::INVALID_PARAMETER));
        bench.call(|access, client| access.send_mad(client, 1, &request)).unwrap();
        let sent = bench.run_for_one();
        assert_eq!((sent.address.dlid, sent.mad.header.method()), (slid, response.header.method()));
        bench.listener.take();
    }

    // A question from the machine itself stays in it.
    bench.send_mad(2, 0, Smp::get::<SmInfo>(0).directed(&[]).unwrap()).unwrap();
    let (response, address) = response_to_request(&mut bench);
    bench.send_mad(3, address.dlid, response).unwrap();
    assert!(bench.run().is_empty());
    assert!(matches!(&bench.listener.take()[..], [Heard::Mad(2, Ok(_)), Heard::Mad(3, Ok(_))]));
}
