//! ibiou.sys, the function driver of an I/O unit and the bus driver of its controllers.
//!
//! ibbus has read the unit, and says when it changes. So nothing here waits for the fabric.

#![no_std]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod controller;

use ibbus::{
    Event, EventKind,
    upper::{Client, Handler, IoUnit},
};
use ribs_wdm::{
    DeviceObject, Passive, Result, error, info,
    pnp::{self, Children, Driver, Resources, Role, Stack, Stop},
};

use crate::controller::Controller;

ribs_wdm::driver!(name: "ibiou", tag: b"Riou", entry: pnp::register::<Unit>);

struct Unit;

struct Started {
    unit: IoUnit,
    hca_guid: u64,
    _client: Client,
}

/// Has the device with this PDO scanned when ibbus has news.
struct Watcher(DeviceObject);

impl Handler for Watcher {
    fn event(&self, event: Event) {
        if event.kind == EventKind::IO_CHANGE {
            self.0.invalidate_children();
        }
    }
}

impl Started {
    fn new(passive: &Passive, pdo: DeviceObject) -> Result<Self> {
        let edge = pdo.upper_edge(passive)?;
        Ok(Self {
            unit: pdo.io_unit(passive)?,
            hca_guid: edge.hca().attributes().node_guid,
            _client: edge.open(passive, Watcher(pdo))?,
        })
    }
}

impl Driver for Unit {
    const ROLE: Role = Role::Function;
    type Started = Started;

    fn add(_: &Passive, _: &Stack) -> Result<Self> {
        Ok(Self)
    }

    fn start(&self, passive: &Passive, stack: &Stack, _: &Resources) -> Result<Started> {
        Started::new(passive, stack.pdo())
            .inspect(|it| info!("serving I/O unit {:#018x}", it.unit.unit_guid()))
            .inspect_err(|status| error!("cannot serve an I/O unit: {status}"))
    }

    fn children(
        &self,
        passive: &Passive,
        stack: &Stack,
        started: &Started,
        children: &mut Children,
    ) -> Result {
        started.unit.controllers()?.into_iter().try_for_each(|profile| {
            Controller { unit: stack.pdo(), profile }.add(passive, started.hca_guid, children)
        })
    }

    fn stop(&self, _: &Passive, _: Started, _: Stop) {}

    /// A scan without power would have missed the news.
    fn power_up(&self, _: &Passive, stack: &Stack, _: &mut Started) -> Result {
        stack.pdo().invalidate_children();
        Ok(())
    }
}
