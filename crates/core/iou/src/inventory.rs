//! The I/O units that are known, and the ports between which each has been seen.

use alloc::vec::Vec;
use core::{mem, time::Duration};

use ibbus::upper::{IoController, IoService};
use ribs_wire::{Gid, Guid, dm::ServiceEntry, pkey};

use crate::{MAX_CONTROLLERS, query::Trouble};

/// The most ports of I/O units that are kept for each local port.
pub const MAX_PORTS: usize = 1024;
/// A unit's port or a controller is given up when it is missed by two sweeps that are this far
/// apart, and by all between them. By default ibsrp waits as long for a lost target.
pub const GRACE: Duration = Duration::from_secs(30);

/// What a unit's node says of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unit {
    pub guid: Guid,
    pub vendor_id: u32,
    pub device_id: u16,
    pub revision: u32,
    /// As the node sent it.
    pub description: [u8; 64],
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Presence {
    /// By the latest sweep that could have.
    seen: bool,
    /// When the first of the sweeps that have missed it ended.
    missed: Option<Duration>,
}

impl Presence {
    pub const SEEN: Self = Self { seen: true, missed: None };

    /// Judged by a sweep that `began` then.
    fn is_gone(self, began: Duration) -> bool {
        !self.seen && self.missed.is_some_and(|missed| missed.saturating_add(GRACE) <= began)
    }

    /// Ends a sweep, and says whether that has missed it.
    fn note(&mut self, now: Duration) -> bool {
        self.missed = self.missed.or((!self.seen).then_some(now));
        !self.seen
    }
}

#[derive(Debug)]
pub(crate) struct Controller {
    pub profile: IoController,
    pub services: Vec<ServiceEntry>,
    pub presence: Presence,
}

/// All that one port of a unit has told one local port.
#[derive(Debug)]
pub(crate) struct Sighting {
    pub unit: Unit,
    pub port: u16,
    pub gid: Gid,
    pub controllers: Vec<Controller>,
}

impl Sighting {
    fn key(&self) -> (Guid, u16, Gid) {
        (self.unit.guid, self.port, self.gid)
    }

    fn controller(&self, guid: u64) -> Option<&Controller> {
        self.controllers.iter().find(|it| it.profile.guid == guid)
    }

    /// Takes what a later visit has found, and keeps the controllers that it has missed as far as
    /// there is room. Says whether anything has changed, and whether anything has gone.
    fn update(&mut self, mut new: Self) -> Result<(bool, bool), Trouble> {
        new.controllers.try_reserve(self.controllers.len())?;
        let (known, mut has_changed, mut has_lost) =
            (self.controllers.len(), self.unit != new.unit, false);
        for mut old in self.controllers.drain(..) {
            if let Some(it) = new.controller(old.profile.guid) {
                has_changed |= (&it.profile, &it.services) != (&old.profile, &old.services);
                has_lost |= old.services.iter().any(|service| !it.services.contains(service));
            } else if new.controllers.len() < MAX_CONTROLLERS {
                old.presence.seen = false;
                new.controllers.push(old);
            } else {
                (has_changed, has_lost) = (true, true);
            }
        }
        *self = new;
        Ok((has_changed || self.controllers.len() != known, has_lost))
    }
}

#[derive(Debug)]
struct Entry {
    sighting: Sighting,
    presence: Presence,
}

#[derive(Debug, Default)]
pub struct Inventory {
    /// In the order of their keys.
    entries: Vec<Entry>,
    pub(crate) changed: bool,
    /// A unit's port, a controller or a service has been removed.
    has_lost: bool,
}

impl Inventory {
    /// The unit with the lowest GUID above `previous`. No unit's is zero.
    pub fn unit_after(&self, previous: Guid) -> Option<Unit> {
        let index = self.entries.partition_point(|entry| entry.sighting.unit.guid <= previous);
        self.entries.get(index).map(|entry| entry.sighting.unit)
    }

    /// Those that any port of the unit has named, each once.
    pub fn controllers(&self, unit: Guid) -> impl Iterator<Item = IoController> {
        let all = self.sightings(unit).flat_map(|it| &it.controllers).map(|it| &it.profile);
        let earlier = all.clone();
        all.enumerate()
            .filter(move |(index, it)| earlier.clone().take(*index).all(|old| old.guid != it.guid))
            .map(|(_, profile)| *profile)
    }

    /// Each of a controller's services, once for each way to it.
    pub fn services(&self, unit: Guid, controller: Guid) -> impl Iterator<Item = IoService> {
        self.sightings(unit).flat_map(move |sighting| {
            let named =
                sighting.controllers.iter().filter(move |it| it.profile.guid == controller.0);
            named.flat_map(|it| &it.services).map(move |entry| IoService {
                service_id: entry.id(),
                name: entry.name(),
                dgid: sighting.gid.0,
                port: sighting.port,
                pkey: pkey::DEFAULT,
                reserved: 0,
            })
        })
    }

    fn sightings(&self, unit: Guid) -> impl Iterator<Item = &Sighting> + Clone {
        let first = self.entries.partition_point(|entry| entry.sighting.unit.guid < unit);
        let rest = self.entries.iter().skip(first).map(|entry| &entry.sighting);
        rest.take_while(move |sighting| sighting.unit.guid == unit)
    }

    fn of_port(&mut self, port: u16) -> impl Iterator<Item = &mut Entry> {
        self.entries.iter_mut().filter(move |entry| entry.sighting.port == port)
    }

    pub(crate) fn begin_sweep(&mut self, port: u16) {
        self.of_port(port).for_each(|entry| entry.presence.seen = false);
    }

    pub(crate) fn record(&mut self, sighting: Sighting) -> Result<(), Trouble> {
        /// Two ports of ours times two of the unit's is usual.
        const MAX_WAYS: usize = 16;

        let found = self.entries.binary_search_by_key(&sighting.key(), |it| it.sighting.key());
        if let Some(entry) = found.ok().and_then(|index| self.entries.get_mut(index)) {
            let (has_changed, has_lost) = entry.sighting.update(sighting)?;
            entry.presence = Presence::SEEN;
            self.changed |= has_changed;
            self.has_lost |= has_lost;
        } else if self.of_port(sighting.port).count() >= MAX_PORTS {
            return Err(Trouble::TooMany(MAX_PORTS, "ports of I/O units"));
        } else if self.sightings(sighting.unit.guid).count() >= MAX_WAYS {
            return Err(Trouble::TooMany(MAX_WAYS, "ways to a unit"));
        } else if let Err(index) = found {
            self.entries.try_reserve(1)?;
            self.entries.insert(index, Entry { sighting, presence: Presence::SEEN });
            self.changed = true;
        }
        Ok(())
    }

    /// Ends a sweep that has had its chance to see every unit, and says whether any is in doubt.
    ///
    /// A port that `is_down` keeps what it has seen, unless another has found that to be gone.
    pub(crate) fn end_sweep(
        &mut self,
        port: u16,
        (began, now): (Duration, Duration),
        is_down: impl Fn(u16) -> bool,
    ) -> bool {
        let is_gone = |entry: &Entry| entry.sighting.port == port && entry.presence.is_gone(began);
        while let Some(gid) = self.entries.iter().find(|it| is_gone(it)).map(|it| it.sighting.gid) {
            self.entries.retain(|entry| {
                entry.sighting.gid != gid || !(is_gone(entry) || is_down(entry.sighting.port))
            });
            (self.changed, self.has_lost) = (true, true);
        }
        while let Some((gid, guid)) = self.gone_controller(port, began) {
            for Entry { sighting: it, .. } in &mut self.entries {
                if it.gid == gid && (it.port == port || is_down(it.port)) {
                    it.controllers.retain(|controller| controller.profile.guid != guid);
                }
            }
            (self.changed, self.has_lost) = (true, true);
        }
        let mut doubt = false;
        for Entry { sighting, presence } in self.of_port(port) {
            doubt |= presence.note(now);
            sighting.controllers.iter_mut().for_each(|it| doubt |= it.presence.note(now));
        }
        doubt
    }

    /// The GUID of one that a sweep from `port` has found to be gone, and its unit's port.
    fn gone_controller(&mut self, port: u16, began: Duration) -> Option<(Gid, u64)> {
        self.of_port(port).filter(|entry| entry.presence.seen).find_map(
            |Entry { sighting, .. }| {
                let gone = sighting.controllers.iter().find(|it| it.presence.is_gone(began))?;
                Some((sighting.gid, gone.profile.guid))
            },
        )
    }

    pub(crate) fn take_loss(&mut self) -> bool {
        mem::take(&mut self.has_lost)
    }

    pub(crate) fn take_change(&mut self) -> bool {
        mem::take(&mut self.changed)
    }
}
