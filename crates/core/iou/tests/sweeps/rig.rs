//! A subnet that answers a sweep's questions.

use std::{collections::BTreeMap, time::Duration};

use ibbus::{
    Status,
    upper::{Path, Table},
    verbs::AddressVector,
};
use ribs_iou::{Answer, Discovery, Query, Question, WINDOW};
use ribs_wire::{
    Gid, Guid,
    dm::{DmMad, IoControllerProfile, IoUnitInfo, ServiceEntries, ServiceEntry},
    mad::{AttributeId, ClassPortInfo, MadStatus, Method},
    records::{CAPABILITY_MATCH_SUPPORTED, NodeRecord, PortInfoRecord},
    sa::SaMad,
    smp::{NodeInfo, PortCapabilities, PortInfo},
};
use zerocopy::IntoBytes;

/// A port of a node. Its GUID is its LID.
#[derive(Clone, Debug)]
pub struct Node {
    pub guid: u64,
    /// Each controller's GUID and number of services; `None` without device management.
    pub controllers: Option<Vec<(u64, u8)>>,
}

pub fn unit(guid: u64, controllers: &[(u64, u8)]) -> Node {
    Node { guid, controllers: Some(controllers.into()) }
}

/// An answer that owns its bytes.
#[derive(Clone, Debug)]
pub enum Reply {
    Mad(Vec<u8>),
    Table(Vec<u8>, usize),
    Path(Path),
    Failure(Status),
}

pub struct Rig {
    pub discovery: Discovery,
    pub now: Duration,
    /// By LID.
    pub nodes: BTreeMap<u16, Node>,
    pub can_filter: bool,
    pub asked: Vec<(Duration, Query)>,
    pub in_flight: Vec<Query>,
}

impl Rig {
    pub fn new(ports: u16, nodes: impl IntoIterator<Item = Node>) -> Self {
        let mut discovery = Discovery::default();
        discovery.start(ports).unwrap();
        let nodes = (1..).zip(nodes).collect();
        let (asked, in_flight) = Default::default();
        Self { discovery, now: Duration::ZERO, nodes, can_filter: true, asked, in_flight }
    }

    pub fn run(&mut self, seconds: u64) {
        self.run_with(seconds, |_, _| ());
    }

    /// `meddle` may change each reply.
    pub fn run_with(&mut self, seconds: u64, mut meddle: impl FnMut(&Query, &mut Reply)) {
        let end = self.now + Duration::from_secs(seconds);
        loop {
            self.poll();
            if !self.in_flight.is_empty() {
                self.answer(0, &mut meddle);
            } else if let Some(next) = self.discovery.deadline().filter(|&next| next <= end) {
                assert!(next > self.now, "a deadline has passed with nothing to do");
                self.now = next;
            } else {
                self.now = end;
                return;
            }
        }
    }

    pub fn poll(&mut self) {
        while let Some(query) = self.discovery.poll(self.now) {
            self.asked.push((self.now, query));
            self.in_flight.push(query);
            assert!(self.in_flight.len() <= WINDOW);
        }
    }

    pub fn answer(&mut self, index: usize, meddle: impl FnOnce(&Query, &mut Reply)) {
        let query = self.in_flight.remove(index);
        let mut reply = self.reply(query.question).unwrap_or(Reply::Failure(Status::TIMEOUT));
        meddle(&query, &mut reply);
        let table;
        let answer = match &reply {
            Reply::Mad(bytes) => Ok(Answer::Mad(bytes)),
            Reply::Table(bytes, stride) => {
                table = Table { bytes: bytes.as_slice().into(), stride: *stride };
                Ok(Answer::Table(&table))
            }
            Reply::Path(path) => Ok(Answer::Path(path)),
            Reply::Failure(status) => Err(*status),
        };
        self.discovery.answer(self.now, query.token, answer);
    }

    fn reply(&self, question: Question) -> Option<Reply> {
        Some(match question {
            Question::Administrator => {
                let mask = if self.can_filter { CAPABILITY_MATCH_SUPPORTED } else { 0 };
                let info = ClassPortInfo::ZERO.with_capability_mask(mask);
                Reply::Mad(SaMad::request(Method::GET_RESP, 0, &info).as_bytes().into())
            }
            Question::Ports { filtered } => {
                assert!(self.can_filter || !filtered);
                let listed =
                    self.nodes.iter().filter(|(_, it)| !filtered || it.controllers.is_some());
                let records = listed.flat_map(|(&lid, node)| {
                    let mut mask = PortCapabilities::TRAP;
                    mask.set(PortCapabilities::DEVICE_MANAGEMENT, node.controllers.is_some());
                    let info = PortInfo::ZERO.with_gid_prefix(Gid::DEFAULT_PREFIX);
                    PortInfoRecord::ZERO.with_lid(lid).with_info(info.with_capability_mask(mask)).0
                });
                Reply::Table(records.collect(), PortInfoRecord::SIZE)
            }
            Question::Node(lid) => {
                let info = NodeInfo::ZERO.with_node_guid(Guid(self.nodes.get(&lid)?.guid));
                let info = info.with_port_guid(Guid(lid.into()));
                Reply::Table(
                    NodeRecord::ZERO.with_lid(lid).with_info(info).0.into(),
                    NodeRecord::SIZE,
                )
            }
            Question::Path(gid) => {
                let address = AddressVector { dlid: gid.guid().0 as u16, ..Default::default() };
                Reply::Path(Path { address, ..Path::default() })
            }
            Question::Unit { address, attribute, modifier } => {
                let controllers = self.nodes.get(&address.dlid)?.controllers.as_ref()?;
                Reply::Mad(describe(controllers, attribute, modifier).as_bytes().into())
            }
        })
    }

    /// Each unit's GUID, and the GUID and number of services of each of its controllers.
    pub fn found(&self) -> Vec<(u64, Vec<(u64, usize)>)> {
        let inventory = self.discovery.inventory();
        let units = std::iter::successors(inventory.unit_after(Guid(0)), |it| {
            inventory.unit_after(it.guid)
        });
        let describe = |unit| {
            let count = |guid| inventory.services(unit, Guid(guid)).count();
            inventory.controllers(unit).map(|it| (it.guid, count(it.guid))).collect()
        };
        units.map(|unit| (unit.guid.0, describe(unit.guid))).collect()
    }

    /// When sweeps have begun, in milliseconds.
    pub fn sweeps(&self) -> Vec<u128> {
        let first = self.asked.iter().filter(|(_, it)| it.question == Question::Administrator);
        first.map(|(time, _)| time.as_millis()).collect()
    }
}

fn describe(controllers: &[(u64, u8)], attribute: AttributeId, modifier: u32) -> DmMad {
    let mut mad = DmMad::get(attribute, modifier);
    mad.header = mad.header.response(MadStatus::OK);
    match attribute {
        AttributeId::IO_UNIT_INFO => mad.set_attribute(&IoUnitInfo::full(controllers.len() as u8)),
        AttributeId::IO_CONTROLLER_PROFILE => match controllers.get(modifier as usize - 1) {
            Some(&(guid, services)) => mad.set_attribute(
                &IoControllerProfile::ZERO.with_guid(Guid(guid)).with_service_entries(services),
            ),
            None => mad.header.set_status(MadStatus::NO_CONTROLLER),
        },
        _ => {
            let (_, first, last) = ServiceEntries::locate(modifier);
            assert!(first <= last && last - first < 4);
            let entry = |index| ServiceEntry::ZERO.with_id(u64::from(first) + index as u64);
            mad.set_attribute(&ServiceEntries(std::array::from_fn(entry)));
        }
    }
    mad
}
