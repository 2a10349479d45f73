//! The questions to and about one port that offers device management, one after another.

use alloc::vec::Vec;

use ibbus::{Status, upper::IoController, verbs::AddressVector};
use ribs_wire::{
    Gid, Guid,
    dm::{DmMad, IoControllerProfile, IoUnitInfo, ServiceEntries},
    mad::{Attribute, MadStatus},
    records::NodeRecord,
};

use crate::{
    Answer, Question, Unit,
    inventory::{Controller, Presence, Sighting},
    query::Trouble,
};

/// The most controllers that are kept of a unit's port.
pub const MAX_CONTROLLERS: usize = 32;
/// The most services that are kept of a controller.
pub const MAX_SERVICES: usize = 32;

/// A port that the administrator has listed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate {
    pub lid: u16,
    pub prefix: u64,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Node,
    Path,
    Slots,
    Profile {
        slot: u8,
    },
    /// Of the last controller, which has `count`.
    Services {
        slot: u8,
        first: u8,
        count: u8,
    },
}

#[derive(Debug)]
pub(crate) struct Visit {
    pub candidate: Candidate,
    /// Complete once [`Self::answer`] says so.
    pub sighting: Sighting,
    /// Why something was left out of the sighting.
    pub flaw: Option<Trouble>,
    step: Step,
    address: AddressVector,
    /// Those that are yet to be read, the next one last.
    slots: Vec<u8>,
}

impl Visit {
    pub fn new(port: u16, candidate: Candidate) -> Self {
        let unit =
            Unit { guid: Guid(0), vendor_id: 0, device_id: 0, revision: 0, description: [0; _] };
        Self {
            candidate,
            sighting: Sighting { unit, port, gid: Gid::ZERO, controllers: Vec::new() },
            flaw: None,
            step: Step::Node,
            address: AddressVector::default(),
            slots: Vec::new(),
        }
    }

    pub fn question(&self) -> Question {
        let (attribute, modifier) = match self.step {
            Step::Node => return Question::Node(self.candidate.lid),
            Step::Path => return Question::Path(self.sighting.gid),
            Step::Slots => (IoUnitInfo::ID, 0),
            Step::Profile { slot } => (IoControllerProfile::ID, slot.into()),
            Step::Services { slot, first, count } => {
                let last = batch_end(first, count).saturating_sub(1);
                (ServiceEntries::ID, ServiceEntries::modifier(slot, first, last))
            }
        };
        Question::Unit { address: self.address, attribute, modifier }
    }

    /// Says whether the visit is complete.
    pub fn answer(&mut self, answer: Answer<'_>) -> Result<bool, Trouble> {
        let next = match self.step {
            Step::Node => Some(self.node(answer)?),
            Step::Path => {
                let Answer::Path(path) = answer else { return Err(Trouble::Mismatched) };
                self.address = path.address;
                Some(Step::Slots)
            }
            Step::Slots => self.unit_info(&self.attribute(answer)?)?,
            Step::Profile { slot } => match self.attribute(answer) {
                // It has been taken out since the slots were read.
                Err(Trouble::Refused(MadStatus::NO_CONTROLLER)) => self.next_slot(),
                profile => self.profile(slot, &profile?)?,
            },
            Step::Services { slot, first, count } => {
                let (ServiceEntries(entries), end) =
                    (self.attribute(answer)?, batch_end(first, count));
                if let Some(Controller { services, .. }) = self.sighting.controllers.last_mut() {
                    services.extend(entries.into_iter().take((end - first).into()));
                }
                self.services_from(slot, end, count)
            }
        };
        Ok(next.map(|step| self.step = step).is_none())
    }

    fn attribute<A: Attribute>(&self, answer: Answer<'_>) -> Result<A, Trouble> {
        let Question::Unit { attribute, modifier, .. } = self.question() else {
            return Err(Trouble::Mismatched);
        };
        Ok(AsRef::<DmMad>::as_ref(answer.mad(attribute, modifier)?).attribute())
    }

    fn node(&mut self, answer: Answer<'_>) -> Result<Step, Trouble> {
        let record = answer.records::<NodeRecord>()?.find(|it| it.lid() == self.candidate.lid);
        let record = record.ok_or(Status::NOT_FOUND)?;
        let info = record.info();
        if info.node_guid() == Guid(0) || info.port_guid() == Guid(0) {
            return Err(Trouble::BadGuid);
        }
        self.sighting.gid = Gid::new(self.candidate.prefix, info.port_guid());
        self.sighting.unit = Unit {
            guid: info.node_guid(),
            vendor_id: info.vendor_id(),
            device_id: info.device_id(),
            revision: info.revision(),
            description: record.description().0,
        };
        Ok(Step::Path)
    }

    fn unit_info(&mut self, info: &IoUnitInfo) -> Result<Option<Step>, Trouble> {
        let count = self.limit(info.occupied_slots().count(), MAX_CONTROLLERS, "controllers");
        self.slots.try_reserve_exact(count)?;
        self.sighting.controllers.try_reserve_exact(count)?;
        self.slots.extend(info.occupied_slots().take(count));
        self.slots.reverse();
        Ok(self.next_slot())
    }

    fn profile(&mut self, slot: u8, it: &IoControllerProfile) -> Result<Option<Step>, Trouble> {
        let Guid(guid) = it.guid();
        if guid == 0 || self.sighting.controllers.iter().any(|old| old.profile.guid == guid) {
            self.flaw = Some(Trouble::BadGuid);
            return Ok(self.next_slot());
        }
        let count = self.limit(it.service_entries().into(), MAX_SERVICES, "services");
        let mut services = Vec::new();
        services.try_reserve_exact(count)?;
        let profile = IoController {
            reserved: 0,
            guid,
            vendor_id: IoControllerProfile::vendor(it.vendor_id()),
            device_id: it.device_id(),
            subsystem_vendor_id: IoControllerProfile::vendor(it.subsystem_vendor_id()),
            subsystem_id: it.subsystem_id(),
            send_size: it.send_size(),
            rdma_size: it.rdma_size(),
            device_version: it.device_version(),
            io_class: it.io_class(),
            io_subclass: it.io_subclass(),
            protocol: it.protocol(),
            protocol_version: it.protocol_version(),
            send_queue_depth: it.send_queue_depth(),
            slot: slot.into(),
            rdma_read_depth: it.rdma_read_depth(),
            operations: it.operations(),
            name: it.id_string(),
        };
        self.sighting.controllers.push(Controller { profile, services, presence: Presence::SEEN });
        Ok(self.services_from(slot, 0, count as u8))
    }

    fn limit(&mut self, count: usize, most: usize, what: &'static str) -> usize {
        if count > most {
            self.flaw = Some(Trouble::TooMany(most, what));
        }
        count.min(most)
    }

    fn services_from(&mut self, slot: u8, first: u8, count: u8) -> Option<Step> {
        if first < count { Some(Step::Services { slot, first, count }) } else { self.next_slot() }
    }

    fn next_slot(&mut self) -> Option<Step> {
        self.slots.pop().map(|slot| Step::Profile { slot })
    }
}

/// The service after the last that one question from `first` on asks for.
fn batch_end(first: u8, count: u8) -> u8 {
    first.saturating_add(ServiceEntries::ENTRIES as u8).min(count)
}
