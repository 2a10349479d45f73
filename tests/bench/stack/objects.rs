//! What each of many QPs or regions costs to make, to keep and to destroy.

use std::{collections::BTreeSet, rc::Rc};

use anyhow::{Result, ensure};
use ibbus::verbs::{Access, Cq, DmaBuffer, Pd, QpCapacity, QpKind, QpRequest};
use ribs_tests::client::{Lab, Port, SLOT, passive};

use crate::{Meter, report};

struct Parents {
    pd: Pd,
    cq: Cq,
    buffer: DmaBuffer,
    port: Port,
}

pub fn run() -> Result<()> {
    for count in [1000, 10_000] {
        row("qp", count, |Parents { pd, cq, port, .. }| {
            let (sends, receives, port) = (16, 16, port.interface.port());
            let capacity = QpCapacity {
                sends,
                receives,
                send_segments: 1,
                receive_segments: 1,
                inline_bytes: 0,
            };
            let request = QpRequest { kind: QpKind::RC, port, capacity };
            let queues = pd.create_qp(&passive(), cq, cq, &request)?;
            Ok((queues.0.info().number, queues))
        })?;
        row("region", count, |Parents { pd, buffer, .. }| {
            let region = pd.register(&passive(), buffer, 0..SLOT, Access::LOCAL_WRITE)?;
            Ok((region.keys().local, region))
        })?;
    }
    Ok(())
}

/// `make` gives an object and the number that the card knows it by.
fn row<T: 'static>(name: &str, count: usize, make: fn(&Parents) -> Result<(u32, T)>) -> Result<()> {
    let mut lab = Lab::usual()?;
    let parents = lab.run(|k| {
        let [port, _] = Port::open_both(k)?;
        let (hca, passive) = (port.interface.hca(), &passive());
        let (pd, cq) = (hca.alloc_pd(passive)?, hca.create_cq(passive, 16, || ())?);
        Ok(Rc::new(Parents { pd, cq, buffer: hca.alloc_dma(passive, SLOT)?, port }))
    })?;
    let held = |lab: &Lab| lab.world[lab.machine].memory().values().sum::<usize>() as f64;
    let (before, case) = (held(&lab), format!("count={count}"));
    let [create, destroy] = ["create", "destroy"].map(|verb| format!("{verb}_{name}"));

    let meter = Meter::start(&lab.world[lab.machine])?;
    let mut made = (BTreeSet::new(), Vec::new());
    let mut halves = [0.0; 2];
    for bytes in &mut halves {
        let (start, shared) = (held(&lab), parents.clone());
        let half: Vec<_> = lab.run(move |_| (0..count / 2).map(|_| make(&shared)).collect())?;
        *bytes = (held(&lab) - start) / half.len() as f64;
        made.extend(half);
    }
    let (numbers, objects) = made;
    meter.stop(&lab.world[lab.machine], &create, &case, count);
    ensure!(numbers.len() == count, "{count} objects have only {} numbers", numbers.len());
    report(&create, &case, (held(&lab) - before) / count as f64, "bytes held");
    for (half, bytes) in (1..).zip(halves) {
        report(&create, &format!("{case},half={half}"), bytes, "bytes held");
    }

    let meter = Meter::start(&lab.world[lab.machine])?;
    lab.dispose(objects)?;
    meter.stop(&lab.world[lab.machine], &destroy, &case, count);
    report(&destroy, &case, (held(&lab) - before) / count as f64, "bytes held");
    lab.dispose(parents)?;
    lab.world.unload()
}
