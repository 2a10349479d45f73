//! What an idle HCA with one datagram adapter holds.

use std::collections::BTreeMap;

use anyhow::Result;
use ribs_tests::neighbourhood::Neighbourhood;

use crate::report;

const MIB: f64 = (1 << 20) as f64;

pub fn run() -> Result<()> {
    let site = Neighbourhood::new(1)?;
    let mut kinds = BTreeMap::new();
    for (kind, bytes) in site.world[site.machine].memory() {
        let kind = match kind {
            "common buffer" => "dma",
            "image" | "pool" => kind,
            _ => "kernel_objects",
        };
        *kinds.entry(kind).or_insert(0.0) += bytes as f64 / MIB;
    }
    kinds.iter().for_each(|(kind, &size)| report("idle_memory", kind, size, "MiB"));
    report("idle_memory", "all", kinds.values().sum(), "MiB");
    Ok(())
}
