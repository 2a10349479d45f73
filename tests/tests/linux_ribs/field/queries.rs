//! OpenSM's replies are lost or late, while a link flaps and its card is halted.

use std::{
    cell::Cell,
    rc::Rc,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result};
use ibbus::{Status, upper::*};
use ribs_sim_fabric::Verdict;
use ribs_sim_kernel::Kernel;
use ribs_tests::client::{Port, passive};
use ribs_wire::Gid;

use crate::site::*;

const PATIENCE: Patience = Patience { timeout_ms: 200, retries: 2 };
const QUERY_INTERVAL: Duration = Duration::from_millis(50);
/// What becomes of replies, in turn. The longer delay outlasts every timeout.
const FATES: [Verdict; 5] = [
    Verdict::Drop,
    Verdict::Pass,
    Verdict::Delay(Duration::from_millis(1500)),
    Verdict::Delay(Duration::from_millis(100)),
    Verdict::Pass,
];

/// The token of each query that has ended, and how.
#[derive(Clone, Default)]
struct Ends(Arc<Mutex<Vec<(u64, ibbus::Result)>>>);

impl Ends {
    fn include(&self, outcome: ibbus::Result) -> bool {
        self.0.lock().unwrap().iter().any(|&(_, it)| it == outcome)
    }
}

impl Handler for Ends {
    fn path(&self, token: u64, path: ibbus::Result<&Path>) {
        self.0.lock().unwrap().push((token, path.map(drop)));
    }

    fn group(&self, token: u64, group: ibbus::Result<&Group>) {
        self.0.lock().unwrap().push((token, group.map(drop)));
    }
}

/// Asks about the path to `peer` and the broadcast group until `halts`, and closes with queries
/// under way. Gives the tokens of those that began.
fn ask(k: &Kernel, peer: Node, ends: Ends, halts: &Cell<bool>) -> Result<Vec<u64>> {
    let devices = k.devices();
    let child = devices.with_id(r"RIBS\Client").next().context("there is no static child")?;
    let edge = Port::open(k, &child.instance_path)?.interface;
    let (client, port, pkey) = (edge.open(&passive(), ends)?, edge.port(), edge.pkey());
    let dgid = Gid::new(Gid::DEFAULT_PREFIX, peer.port_guid).0;
    let path = PathRequest { port, pkey, dgid, patience: PATIENCE, ..PathRequest::default() };
    let (mgid, join_state) = (Gid::ipoib_broadcast(pkey).0, JoinState::FULL);
    let group =
        GroupRequest { port, pkey, mgid, patience: PATIENCE, join_state, create_like: None };
    let mut begun = Vec::new();
    for token in 0.. {
        let outcome = match token % 2 {
            0 => client.query_path(token, &path),
            _ => client.query_group(token, &group),
        };
        begun.extend(outcome.map(|()| token));
        if halts.get() {
            break;
        }
        k.sleep(QUERY_INTERVAL);
    }
    Ok(begun)
}

/// The adapter's joins are at stake, and the queries of a client beside it.
pub fn n5_every_query_ends_once_and_a_halt_never_waits_for_the_manager(
    site: &mut Site,
    host: Host,
) {
    let (lid, is_silent) = (site.lid(host.node), Rc::new(Cell::new(false)));
    let (silent, mut fates) = (is_silent.clone(), FATES.into_iter().cycle());
    let wire = site.meddle(move |seen| match seen.sa().filter(|_| seen.lrh.dlid() == lid) {
        Some(_) if silent.get() => Verdict::Drop,
        Some(_) => fates.next().unwrap(),
        None => Verdict::Pass,
    });
    let (ends, halts) = (Ends::default(), Rc::new(Cell::new(false)));
    let (linux, handler, flag) = (site.linux, ends.clone(), halts.clone());
    let client = site.world()[host.machine].spawn("client", move |k| ask(k, linux, handler, &flag));

    // Each flap ends with the adapter's join under way.
    site.world().fabric.set_training_time(Duration::from_millis(200));
    let flap = |site: &mut Site| {
        site.world().fabric.set_plugged(host.node.guid, 1, true);
        site.wait_for("the link to drop", |world| {
            (!world[host.machine].adapter(host.adapter)?.link().connected).then_some(())
        });
        wire.take();
        site.wait_for("a join", |_| wire.find(|seen| seen.is_join(host.node, DEFAULT.pkey)));
    };
    (0..3).for_each(|_| flap(site));
    site.wait_for_link(host);
    site.greet(host);
    site.wait_for("an answer", |_| ends.include(Ok(())).then_some(()));

    is_silent.set(true);
    flap(site);
    site.wait_for("a timeout", |_| ends.include(Err(Status::TIMEOUT)).then_some(()));
    assert!(!site.adapter(host).link().connected);
    let card = site.cards[host.node.index].started.take().unwrap();
    // In virtual time, which a busy host does not stretch.
    let world = site.world();
    let start = world.clock.now();
    halts.set(true);
    let begun = world.finish(&client).unwrap().unwrap();
    let disabled = world[host.machine].disable(&card);
    world.finish(&disabled).unwrap().unwrap();
    assert!(world.clock.now() - start < Duration::from_millis(900), "a join's attempt takes 1 s");

    assert!(ends.include(Err(Status::CANCELLED)));
    let mut ended: Vec<_> = ends.0.lock().unwrap().iter().map(|&(token, _)| token).collect();
    ended.sort_unstable();
    assert_eq!(ended, begun);

    site.watch();
    site.world()[host.machine].enable(&card);
    site.wait_for_link(host);
    site.greet(host);
}
