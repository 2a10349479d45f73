//! ibbus.sys, the upper filter on each HCA: it gives the HCA driver the [`lower`] edge, runs the
//! access layer on it, and gives the [`upper`] edge to its [`children`] and a control device to
//! [`programs`].
//!
//! HCAs share nothing, so a machine may have any number.

#![no_std]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

extern crate alloc;

mod adapter;
mod children;
mod discovery;
mod lower;
mod programs;
mod reference;
mod service;
mod units;
mod upper;

use ibbus::Status;
use ribs_wdm::{
    InterfaceRequest, Mutex, Passive, Result, error, info,
    pnp::{self, Children, Driver, Resources, Role, Stack, Stop},
    shared,
};
use triomphe::Arc;

use crate::{
    adapter::Adapter,
    children::Settings,
    discovery::{Sweeper, Sweeps},
    lower::Socket,
    programs::Programs,
    service::Service,
};

ribs_wdm::driver!(name: "ibbus", tag: b"Rbus", entry: pnp::register::<Bus>);

struct Bus {
    socket: Arc<Socket>,
    settings: Mutex<Settings>,
    sweeps: Arc<Sweeps>,
}

impl Driver for Bus {
    const ROLE: Role = Role::Filter;
    type Started = (Service, Sweeper, Programs);

    fn add(_: &Passive, _: &Stack) -> Result<Self> {
        Ok(Self {
            socket: shared(Socket::default())?,
            settings: Mutex::new(Settings::default())?,
            sweeps: Sweeps::new()?,
        })
    }

    fn query_interface(&self, _: &Passive, request: &InterfaceRequest) -> Option<Result> {
        request.serve(|| Ok(lower::table(&self.socket)))
    }

    fn start(&self, passive: &Passive, stack: &Stack, _: &Resources) -> Result<Self::Started> {
        let Some(hca) = self.socket.hca() else {
            error!("the function driver has started without registering an HCA");
            return Err(Status::INVALID_STATE.into());
        };
        let attributes = hca.hca().attributes();
        let (guid, ports) = (attributes.node_guid, attributes.ports);
        let service = Adapter::new(guid, ports).and_then(|adapter| {
            self.socket.connect(adapter.clone());
            let service = Service::start(passive, adapter, hca)?;
            let (socket, sweeps) = (&self.socket, &self.sweeps);
            let clients = Sweeper::start(passive, stack, socket, sweeps).and_then(|sweeper| {
                Ok((sweeper, Programs::start(passive, stack, socket, sweeps)?))
            });
            match clients {
                Ok((sweeper, programs)) => Ok((service, sweeper, programs)),
                Err(status) => {
                    service.stop(passive, Stop::Orderly);
                    Err(status)
                }
            }
        });
        service
            .inspect(|_| info!("serving HCA {guid:#018x}, ports: {ports}"))
            .inspect_err(|status| error!("cannot serve HCA {guid:#018x}: {status}"))
    }

    fn children(
        &self,
        passive: &Passive,
        stack: &Stack,
        (service, ..): &Self::Started,
        children: &mut Children,
    ) -> Result {
        let mut settings = self.settings.lock(passive);
        let named = stack.settings(passive).and_then(|key| {
            self.sweeps.scan(passive, &key)?;
            settings.refresh(&key)?;
            settings.add_children(passive, &self.socket, service.port_count(), children)?;
            units::add_children(passive, &self.socket, &self.sweeps, children)
        });
        named.inspect_err(|_| self.sweeps.scan_failed())
    }

    fn stop(&self, passive: &Passive, (service, sweeper, programs): Self::Started, why: Stop) {
        programs.stop(passive);
        drop(sweeper);
        service.stop(passive, why);
    }

    /// Paging may have stopped by now on a root-enumerated stack, so programs' objects are freed only
    /// when it is back. A PCI stack is `DO_POWER_PAGABLE`, and its driver revokes the mappings next.
    fn power_down(&self, passive: &Passive, _: &Stack, (.., programs): &mut Self::Started) {
        programs.lose(passive);
    }

    /// The children get their power back after this. So their drivers find an HCA that works, and
    /// clients that open then hear nothing of its loss.
    fn power_up(
        &self,
        passive: &Passive,
        _: &Stack,
        (service, _, programs): &mut Self::Started,
    ) -> Result {
        programs.reap(passive);
        service.await_hca(passive);
        Ok(())
    }
}
