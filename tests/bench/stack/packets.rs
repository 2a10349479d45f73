//! What an IPoIB datagram costs, from NDIS to the card and back.

use anyhow::{Context, Result};
use ribs_sim::{Options, World};
use ribs_tests::{
    ADDRESSES, Pair,
    neighbourhood::{Layout, Neighbourhood},
    packages,
};

use crate::{Meter, report};

/// Two laps of the rings, and more than one of the neighbours.
const PACKETS: usize = 1024;

type Transfer = fn(&mut Neighbourhood, usize) -> Result<()>;

const TRANSFERS: [(&str, Transfer); 4] = [
    ("ipoib_send", |it, batch| it.send(batch, Layout::Whole)),
    ("ipoib_send_split", |it, batch| it.send(batch, Layout::Split)),
    ("ipoib_send_stream", |it, batch| it.send(batch, Layout::Stream)),
    ("ipoib_receive", Neighbourhood::receive_batch),
];

/// These are measured only in batches, to one neighbour.
const OTHERS: [(&str, Transfer); 2] = [
    ("ipoib_send_scattered", |it, batch| it.send(batch, Layout::Scattered)),
    ("ipoib_send_acknowledgement", |it, batch| it.send(batch, Layout::Acknowledgement)),
];

pub fn run() -> Result<()> {
    // Both are made before callgrind slows everything down.
    let [mut one, mut many] = [Neighbourhood::new(1)?, Neighbourhood::new(1000)?];
    for (measure, transfer) in TRANSFERS {
        row(&mut one, (measure, "batch=1,neighbours=1"), transfer, 1)?;
        row(&mut one, (measure, "batch=32,neighbours=1"), transfer, 32)?;
        row(&mut many, (measure, "batch=32,neighbours=1000"), transfer, 32)?;
    }
    for (measure, transfer) in OTHERS {
        row(&mut one, (measure, "batch=32,neighbours=1"), transfer, 32)?;
    }
    // More than is retired at once.
    row(&mut one, ("ipoib_send", "batch=64,neighbours=1"), TRANSFERS[0].1, 64)?;
    connected()
}

/// One ping at a time, so that a machine sends one packet of the largest size and receives one.
fn connected() -> Result<()> {
    const PINGS: usize = 64;
    let mut pair = Pair::started(Options::default(), packages(), |world, machines| {
        let setting = "CmEnabled=1".parse().expect("it has a name and a value");
        machines.iter().for_each(|&it| world[it].set(&setting).expect("the INF declares it"));
    })?;
    pair.wait_for_links()?;
    let ([stack, _], machine) = (pair.bind(), pair.machines[0]);
    let ping = |world: &mut World| {
        world.ping(stack, ADDRESSES[1], 65520 - 28)?.map(drop).context("no intact reply to a ping")
    };
    ping(&mut pair.world)?;
    let meter = Meter::start(&pair.world[machine])?;
    (0..PINGS).try_for_each(|_| ping(&mut pair.world))?;
    meter.stop(&pair.world[machine], "ipoib_connected_echo", "batch=1,bytes=65520", PINGS);
    Ok(())
}

fn row(
    site: &mut Neighbourhood,
    (measure, case): (&str, &str),
    transfer: Transfer,
    batch: usize,
) -> Result<()> {
    transfer(site, batch)?;
    let doorbells = site.send_doorbells();
    let meter = Meter::start(&site.world[site.machine])?;
    (0..PACKETS / batch).try_for_each(|_| transfer(site, batch))?;
    let used = meter.stop(&site.world[site.machine], measure, case, PACKETS);
    let doorbells = site.send_doorbells() - doorbells;
    let each = |total: u64, unit: &str| report(measure, case, total as f64 / PACKETS as f64, unit);
    each(used.allocations, "allocations");
    each(used.register_reads, "register reads");
    each(used.register_writes, "register writes");
    each(doorbells, "send doorbells");
    if case == "batch=32,neighbours=1" {
        used.calls.iter().for_each(|(routine, &calls)| each(calls, &format!("calls of {routine}")));
    }
    Ok(())
}
