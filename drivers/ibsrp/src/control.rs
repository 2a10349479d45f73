//! The adapter's thread: it follows the controller's services, and tends the links to them.

use alloc::{boxed::Box, vec::Vec};
use core::{array, time::Duration};

use ibbus::{
    Status,
    upper::{self, Client, IoService, IoUnit},
};
use ribs_wdm::{DeviceObject, NtStatus, Number, Passive, Result, boxed, info, time, warn};
use ribs_wire::{
    Guid,
    srp::{PortId, service_extension},
};
use triomphe::Arc;

use crate::{
    link::Link,
    mailbox::{Mailbox, Postman, Roll},
    miniport::MAX_TARGETS,
    target::Target,
};

/// The wait before the services are read again, if there was no memory for them.
const RETRY: Duration = Duration::from_secs(1);
/// How long a stop waits for the logouts to be acknowledged.
const LINGER: Duration = Duration::from_millis(100);

/// What all links share.
pub struct Site {
    pub client: Client,
    pub edge: upper::Interface,
    pub mailbox: Arc<Mailbox>,
    pub controller: Guid,
    pub io_class: u16,
    /// The same from both ports of an HCA, so that a target needs one ACL for it.
    pub initiator: PortId,
    /// The commands that each target is given at once.
    pub depth: usize,
    /// How long commands wait for a target that is lost.
    pub hold: Duration,
}

pub struct Control {
    /// By SCSI ID. An ID is never given to a second service, whose disks would pass for the first's.
    links: Vec<Link>,
    /// Those that have no link yet, the next one last.
    unused: Vec<Arc<Target>>,
    unit: IoUnit,
    site: Site,
    /// That there are too many services has been logged.
    overflowed: bool,
}

impl Control {
    /// The targets of `roll` keep their IDs, and their commands wait as for a lost target.
    pub fn new(
        passive: &Passive,
        pdo: DeviceObject,
        mailbox: &Arc<Mailbox>,
        targets: &[Arc<Target>],
        roll: &Roll,
    ) -> Result<Box<Self>> {
        let key = pdo.settings(passive)?;
        let depth = Number::new("QueueDepth", 1..=128, 32).read(&key)? as usize;
        let hold =
            Duration::from_secs(Number::new("ReconnectTimeout", 0..=600, 30).read(&key)?.into());

        let (edge, unit) = (pdo.upper_edge(passive)?, pdo.io_unit(passive)?);
        let controller = Guid(unit.controller_guid());
        let profile = unit.controllers()?.into_iter().find(|it| it.guid == controller.0);
        let io_class = profile.ok_or(Status::NOT_FOUND)?.io_class;
        let initiator = PortId::new(io_class, 0, Guid(edge.hca().attributes().node_guid));
        info!("the initiator port ID for controller {controller} is {initiator}");

        let (mut links, mut unused) = (Vec::new(), Vec::new());
        let reserved =
            links.try_reserve_exact(MAX_TARGETS).and(unused.try_reserve_exact(MAX_TARGETS));
        reserved.map_err(|_| NtStatus::from(Status::NO_MEMORY))?;
        unused.extend(targets.iter().take(MAX_TARGETS).rev().cloned());
        let client = edge.open(passive, Postman(mailbox.clone()))?;
        let mailbox = mailbox.clone();
        let site = Site { client, edge, mailbox, controller, io_class, initiator, depth, hold };
        let mut this = boxed(Self { links, unused, unit, site, overflowed: false })?;
        for (&(extension, in_doubt), target) in roll.iter().flatten().zip(targets) {
            this.add_link(extension)?;
            target.with(|initiator, _, now| {
                initiator.inherit(in_doubt);
                initiator.expect(now);
            });
        }
        Ok(this)
    }

    /// Says whether there was an ID for it.
    fn add_link(&mut self, extension: u64) -> Result<bool> {
        let Some(target) = self.unused.last() else { return Ok(false) };
        self.links.push(Link::new(&self.site, self.links.len(), extension, target)?);
        self.unused.pop();
        Ok(true)
    }

    pub fn run(mut self: Box<Self>, passive: &Passive) {
        let mailbox = self.site.mailbox.clone();
        let mut read_services = Some(Duration::ZERO);
        loop {
            let (news, now) = (mailbox.take_news(), time::now());
            if news.stop {
                break;
            }
            if news.services_changed || read_services.is_some_and(|at| at <= now) {
                read_services = self.follow_services().err().map(|_| now.saturating_add(RETRY));
            }
            let links = self.links.iter_mut().filter_map(|it| it.tend(passive, &self.site, &news));
            match links.chain(read_services).min() {
                Some(next) => _ = mailbox.wake.wait_for(passive, next.saturating_sub(time::now())),
                None => mailbox.wake.wait(passive),
            }
        }
        self.close(passive);
        self.hand_over(&mailbox);
    }

    #[inline(never)]
    fn hand_over(self: Box<Self>, mailbox: &Mailbox) {
        let roll = array::from_fn(|id| self.links.get(id).map(|it| (it.extension, it.in_doubt())));
        drop(self);
        mailbox.stopped(roll);
    }

    #[inline(never)]
    fn follow_services(&mut self) -> Result {
        let services = self.unit.services(self.site.controller.0)?;
        let extension_of = |service: &IoService| service_extension(&service.name);
        for extension in services.iter().filter_map(extension_of) {
            if self.links.iter().any(|link| link.extension == extension) {
                continue;
            }
            if !self.add_link(extension)? && !core::mem::replace(&mut self.overflowed, true) {
                warn!(
                    "only the first {MAX_TARGETS} targets of controller {} are used",
                    self.site.controller
                );
            }
        }
        for link in &mut self.links {
            let extension = Some(link.extension);
            link.set_ways(services.iter().filter(|it| extension_of(it) == extension))?;
        }
        Ok(())
    }

    /// The HCA driver ends every revocation and mapping that is pending, even if the HCA is lost.
    #[inline(never)]
    fn close(&mut self, passive: &Passive) {
        let limit = time::now().saturating_add(LINGER);
        self.links.iter().for_each(Link::log_out);
        while !self.links.iter().all(|link| link.is_quiet(time::now() < limit)) {
            _ = self.site.mailbox.wake.wait_for(passive, LINGER);
        }
    }
}
