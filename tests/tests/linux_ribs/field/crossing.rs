//! Linux and ribs ask each other for a connection at once.

use std::{
    cell::Cell,
    io::{self, Write},
    process::Command,
    rc::Rc,
};

use ribs_sim_fabric::Verdict;
use ribs_tests::checkout;
use ribs_wire::{
    cm::{Rep, Req, Rtu},
    mad::{Attribute, AttributeId},
};

use crate::{linux::Shell, site::*, wire::Seen};

/// Messages as they arrive, each with its sender: 0 for the first, and 1 for the other.
type Order = [(usize, AttributeId); 6];

/// The second to ask has accepted the first's connection, and still opens its own.
const IN_TURN: Order =
    [(0, Req::ID), (1, Rep::ID), (0, Rtu::ID), (1, Req::ID), (0, Rep::ID), (1, Rtu::ID)];
const ABREAST: Order =
    [(0, Req::ID), (1, Req::ID), (1, Rep::ID), (0, Rep::ID), (0, Rtu::ID), (1, Rtu::ID)];
/// Too much for a datagram, so it waits for the connection.
const SIZE: usize = 9000;
const DISCARD_PORT: u16 = 9;

/// The messages in frames 27 to 37 of a capture from real cards, which is not ours to distribute.
fn captured_order() -> Option<Vec<(usize, AttributeId)>> {
    const CAPTURE: &str = "../shared/data/infiniband.pcap";
    if !checkout(CAPTURE).exists() {
        #[expect(clippy::explicit_write, reason = "the test harness would hide `eprintln!`")]
        writeln!(io::stderr(), "not compared: {CAPTURE} is absent").unwrap();
        return None;
    }
    let filter = "frame.number in {27..37} && infiniband.mad.mgmtclass == 7";
    let mut tshark = Command::new("tshark");
    tshark.arg("-r").arg(checkout(CAPTURE)).args(["-Y", filter, "-T", "fields"]);
    tshark.args(["-e", "infiniband.lrh.slid", "-e", "infiniband.mad.attributeid"]);
    let printed = String::from_utf8(tshark.output().unwrap().stdout).unwrap();
    let frames: Vec<_> = printed.lines().map(|line| line.split_once("\t0x").unwrap()).collect();
    let message = |&(lid, id): &(&str, &str)| {
        (usize::from(lid != frames[0].0), AttributeId(u16::from_str_radix(id, 16).unwrap()))
    };
    Some(frames.iter().map(message).collect())
}

/// None of the hosts has talked to Linux yet.
pub fn i4_requests_that_cross_are_both_accepted(site: &mut Site, hosts: [Host; 3]) {
    if let Some(order) = captured_order() {
        assert_eq!(order, IN_TURN);
    }
    cross(site, hosts[0], IN_TURN, [site.linux, hosts[0].node]);
    cross(site, hosts[1], IN_TURN, [hosts[1].node, site.linux]);
    cross(site, hosts[2], ABREAST, [site.linux, hosts[2].node]);
}

/// Holds the connection managers' messages until both requests are out, then lets them arrive in
/// `order`.
fn cross(site: &mut Site, host: Host, order: Order, sides: [Node; 2]) {
    let (lid, is_open) = (site.lid(host.node), Rc::new(Cell::new(false)));
    let message =
        move |it: &Seen| it.cm().filter(|_| [it.lrh.slid(), it.lrh.dlid()].contains(&lid));
    let gate = is_open.clone();
    let wire = site.meddle(move |seen| match message(seen) {
        Some(_) if !gate.get() => Verdict::Drop,
        _ => Verdict::Pass,
    });
    let held = |site: &mut Site, from: Node, id| {
        site.wait_for(&format!("message {id:?} of ca{}", from.index), |_| {
            wire.find(|seen| (seen.sender, message(seen)) == (from.guid, Some(id)))
        })
    };

    // Linux goes first, as it repeats its request for longer.
    let ping = site.start(&format!("ping -c 1 -w 120 -s {SIZE} {}", host.addresses[0]));
    held(site, site.linux, Req::ID);
    let linux = (DEFAULT.addresses(LINUX)[0], DISCARD_PORT);
    site.world().stack(host.stack).send_udp(DISCARD_PORT, linux, &[0; SIZE]).unwrap();
    held(site, host.node, Req::ID);
    for (side, id) in order {
        let seen = held(site, sides[side], id);
        is_open.set(true);
        site.world().fabric.cable(seen.sender, 1).send(&seen.packet());
        is_open.set(false);
    }
    site.live.finish(ping);
    site.ribs_pings(host, linux.0, SIZE);

    // Two connections were asked for, and neither side rejected or ended one.
    let mut messages: Vec<_> = (wire.borrow().iter())
        .filter_map(|it| {
            Some((it.sender, message(it)?.0, it.packet().mad()?.header.transaction_id()))
        })
        .collect();
    messages.sort_unstable();
    messages.dedup();
    assert_eq!(messages.len(), order.len(), "{messages:x?}");
    for [from, to] in [sides, [sides[1], sides[0]]] {
        assert!(wire.connected_bytes(from, site.lid(to)) > 2 * SIZE);
    }
}
