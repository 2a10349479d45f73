//! ibbus.sys, the upper filter on each HCA: it gives the HCA driver the [`lower`] edge, runs the
//! access layer on it, and gives the [`upper`] edge to its [`children`].
//!
//! HCAs share nothing, so a machine may have any number.

#![no_std]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

extern crate alloc;

mod adapter;
mod children;
mod lower;
mod reference;
mod service;
mod upper;

use ibbus::Status;
use ribs_wdm::{
    InterfaceRequest, Mutex, Passive, Result, error, info,
    pnp::{self, Children, Driver, Resources, Role, Stack, Stop},
    shared,
};
use triomphe::Arc;

use crate::{adapter::Adapter, children::Settings, lower::Socket, service::Service};

ribs_wdm::driver!(name: "ibbus", tag: b"Rbus", entry: pnp::register::<Bus>);

struct Bus {
    socket: Arc<Socket>,
    settings: Mutex<Settings>,
}

impl Driver for Bus {
    const ROLE: Role = Role::Filter;
    type Started = Service;

    fn add(_: &Passive, _: &Stack) -> Result<Self> {
        Ok(Self { socket: shared(Socket::default())?, settings: Mutex::new(Settings::default())? })
    }

    fn query_interface(&self, _: &Passive, request: &InterfaceRequest) -> Option<Result> {
        request.serve(|| Ok(lower::table(&self.socket)))
    }

    fn start(&self, passive: &Passive, _: &Stack, _: &Resources) -> Result<Service> {
        let Some(hca) = self.socket.hca() else {
            error!("the function driver has started without registering an HCA");
            return Err(Status::INVALID_STATE.into());
        };
        let attributes = hca.hca().attributes();
        let (guid, ports) = (attributes.node_guid, attributes.ports);
        let service = Adapter::new(guid, ports).and_then(|adapter| {
            self.socket.connect(adapter.clone());
            Service::start(passive, adapter, hca)
        });
        service
            .inspect(|_| info!("serving HCA {guid:#018x}, ports: {ports}"))
            .inspect_err(|status| error!("cannot serve HCA {guid:#018x}: {status}"))
    }

    fn children(
        &self,
        passive: &Passive,
        stack: &Stack,
        service: &Service,
        children: &mut Children,
    ) -> Result {
        let mut settings = self.settings.lock(passive);
        settings.refresh(&stack.settings(passive)?)?;
        settings.add_children(passive, &self.socket, service.port_count(), children)
    }

    fn stop(&self, passive: &Passive, service: Service, why: Stop) {
        service.stop(passive, why);
    }

    /// The children get their power back after this. So their drivers find an HCA that works, and
    /// clients that open then hear nothing of its loss.
    fn power_up(&self, passive: &Passive, _: &Stack, service: &mut Service) -> Result {
        service.await_hca(passive);
        Ok(())
    }
}
