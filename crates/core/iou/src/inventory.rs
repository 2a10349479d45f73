//! The I/O units that are known, and the ports between which each has been seen.

use alloc::vec::Vec;
use core::{mem, time::Duration};

use ibbus::upper::{IoController, IoService};
use ribs_wire::{Gid, Guid, dm::ServiceEntry, pkey};

use crate::query::Trouble;

/// The most ports of I/O units that are kept for each local port.
pub const MAX_PORTS: usize = 1024;
/// A unit's port is given up when it is missed by two sweeps that are this far apart, and by all
/// between them.
pub const GRACE: Duration = Duration::from_secs(5);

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

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Controller {
    pub profile: IoController,
    pub services: Vec<ServiceEntry>,
}

/// All that one port of a unit has told one local port.
#[derive(Debug, PartialEq, Eq)]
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
}

#[derive(Debug)]
struct Entry {
    sighting: Sighting,
    /// By its port's latest sweep.
    seen: bool,
    /// When the first of the sweeps that have missed it ended.
    missed: Option<Duration>,
}

#[derive(Debug, Default)]
pub struct Inventory {
    /// In the order of their keys.
    entries: Vec<Entry>,
    pub(crate) changed: bool,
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
        self.of_port(port).for_each(|entry| entry.seen = false);
    }

    pub(crate) fn record(&mut self, sighting: Sighting) -> Result<(), Trouble> {
        /// Two ports of ours times two of the unit's is usual.
        const MAX_WAYS: usize = 16;

        let found = self.entries.binary_search_by_key(&sighting.key(), |it| it.sighting.key());
        if let Some(entry) = found.ok().and_then(|index| self.entries.get_mut(index)) {
            self.changed |= entry.sighting != sighting;
            *entry = Entry { sighting, seen: true, missed: None };
        } else if self.of_port(sighting.port).count() >= MAX_PORTS {
            return Err(Trouble::TooMany(MAX_PORTS, "ports of I/O units"));
        } else if self.sightings(sighting.unit.guid).count() >= MAX_WAYS {
            return Err(Trouble::TooMany(MAX_WAYS, "ways to a unit"));
        } else if let Err(index) = found {
            self.entries.try_reserve(1)?;
            self.entries.insert(index, Entry { sighting, seen: true, missed: None });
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
        let is_gone = |entry: &Entry| {
            let overdue = entry.missed.is_some_and(|missed| missed.saturating_add(GRACE) <= began);
            entry.sighting.port == port && !entry.seen && overdue
        };
        while let Some(gid) = self.entries.iter().find(|it| is_gone(it)).map(|it| it.sighting.gid) {
            self.entries.retain(|entry| {
                entry.sighting.gid != gid || !(is_gone(entry) || is_down(entry.sighting.port))
            });
            self.changed = true;
        }
        let mut doubt = false;
        for entry in self.of_port(port).filter(|entry| !entry.seen) {
            entry.missed.get_or_insert(now);
            doubt = true;
        }
        doubt
    }

    pub(crate) fn take_change(&mut self) -> bool {
        mem::take(&mut self.changed)
    }
}
