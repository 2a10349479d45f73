//! Each step answers a sweep's oldest query, fails it, or asks for another sweep.

use std::{collections::VecDeque, iter::successors, time::Duration};

use ibbus::{
    Status,
    upper::{Path, Table},
};
use ribs_iou::{
    Answer, Discovery, Inventory, MAX_CONTROLLERS, MAX_SERVICES, Query, Question, WINDOW,
};
use ribs_wire::{
    Guid,
    dm::{DmMad, IoControllerProfile, IoUnitInfo, ServiceEntries, ServiceEntry, Text},
    mad::{Attribute, ClassPortInfo, MAD_SIZE, Method},
    records::{NodeRecord, PortInfoRecord},
    sa::SaMad,
    smp::{NodeInfo, PortCapabilities, PortInfo},
    srp::{SERVICE_PREFIX, service_extension},
};
use zerocopy::IntoBytes;

use crate::script::Step;

const ANSWER: u8 = 0;
const FAIL: u8 = 1;
const DEMAND: u8 = 2;

pub fn seed() -> Vec<Vec<u8>> {
    fn of_unit<A: Attribute>(modifier: u32, attribute: A) -> Vec<u8> {
        let mut mad = DmMad::get(A::ID, modifier);
        mad.set_attribute(&attribute);
        [&[ANSWER], mad.as_bytes()].concat()
    }
    let table = |record: &[u8]| [&[ANSWER, record.len() as u8], record].concat();
    let port = PortInfo::ZERO.with_capability_mask(PortCapabilities::DEVICE_MANAGEMENT);
    let node = NodeInfo::ZERO.with_node_guid(Guid(1)).with_port_guid(Guid(2));
    let profile = IoControllerProfile::ZERO.with_id_string([b'x'; _]).with_service_entries(2);
    let entry = ServiceEntry::ZERO.with_name(*b"SRP.T10:0002c9020000ab00:a longer name\0\0");
    let mut steps = vec![
        [&[ANSWER], SaMad::request(Method::GET_RESP, 0, &ClassPortInfo::ZERO).as_bytes()].concat(),
        table(&PortInfoRecord::ZERO.with_lid(3).with_info(port).0),
        table(&NodeRecord::ZERO.with_lid(3).with_info(node).0),
        vec![ANSWER],
        of_unit(0, IoUnitInfo::full(2)),
    ];
    for slot in 1..=2 {
        steps.push(of_unit(slot.into(), profile.with_guid(Guid(slot.into()))));
        steps.push(of_unit(ServiceEntries::modifier(slot, 0, 1), ServiceEntries([entry; _])));
    }
    [&steps[..], &[vec![DEMAND, 1]], &steps[..2], &[vec![FAIL, 0]]].concat()
}

#[derive(Default)]
struct Rig {
    discovery: Discovery,
    now: Duration,
    in_flight: VecDeque<Query>,
}

impl Rig {
    fn next_query(&mut self) -> Option<Query> {
        self.in_flight.extend(std::iter::from_fn(|| self.discovery.poll(self.now)));
        assert!(self.in_flight.len() <= WINDOW);
        self.in_flight.pop_front()
    }

    fn answer(&mut self, mut step: Step<'_>) {
        let Some(Query { token, question, .. }) = self.next_query() else { return };
        let (path, mut mad, stride) = (Path::default(), step.0.to_vec(), step.byte().max(1));
        let table = Table { stride: stride.into(), bytes: step.0.into() };
        mad.resize(MAD_SIZE, 0);
        let answer = match question {
            Question::Path(_) => Answer::Path(&path),
            Question::Ports { .. } | Question::Node(_) => Answer::Table(&table),
            Question::Administrator | Question::Unit { .. } => Answer::Mad(&mad),
        };
        self.discovery.answer(self.now, token, Ok(answer));
    }

    fn fail(&mut self, status: Status) -> bool {
        let query = self.next_query();
        query.map(|it| self.discovery.answer(self.now, it.token, Err(status))).is_some()
    }
}

/// Says whether a service of SRP was found.
pub fn check<'a>(steps: impl Iterator<Item = Step<'a>>) -> bool {
    let mut rig = Rig::default();
    rig.discovery.start(1).unwrap();
    for mut step in steps {
        match step.byte() % 3 {
            ANSWER => rig.answer(step),
            FAIL => {
                _ = rig.fail(step.pick(&[
                    Status::TIMEOUT,
                    Status::PORT_NOT_ACTIVE,
                    Status::NO_MEMORY,
                ]))
            }
            _ => {
                rig.now += Duration::from_secs(step.byte().into());
                rig.discovery.demand(None);
            }
        }
    }
    let found = check_inventory(rig.discovery.inventory());

    // On a fabric that has fallen silent, the sweeps end.
    for _ in 0..48 {
        while rig.fail(Status::TIMEOUT) {}
        let Some(next) = rig.discovery.deadline() else { return found };
        rig.now = next;
    }
    panic!("the sweeps go on for ever");
}

/// Two devices with one ID would stop Windows.
fn check_inventory(inventory: &Inventory) -> bool {
    let mut found = false;
    for unit in successors(inventory.unit_after(Guid(0)), |it| inventory.unit_after(it.guid)) {
        check_text(&unit.description);
        let mut guids = vec![0];
        for controller in inventory.controllers(unit.guid) {
            assert!(!guids.contains(&controller.guid) && controller.vendor_id < 1 << 24);
            guids.push(controller.guid);
            check_text(&controller.name);
            let services: Vec<_> = inventory.services(unit.guid, Guid(controller.guid)).collect();
            for ways in services.chunk_by(|a, b| a.dgid == b.dgid) {
                assert!(ways.len() <= MAX_SERVICES);
            }
            for service in services {
                let Some(extension) = service_extension(&service.name) else { continue };
                let name = format!("{SERVICE_PREFIX}{extension:016x}");
                assert!(service.name[..name.len()].eq_ignore_ascii_case(name.as_bytes()));
                found = true;
            }
        }
        assert!(guids.len() <= 1 + 16 * MAX_CONTROLLERS);
    }
    found
}

fn check_text(bytes: &[u8]) {
    let text = Text::new(bytes, "none").to_string();
    let is_unsafe = |c: char| c.is_control() || "@%;\\\u{202e}".contains(c);
    assert!((1..=bytes.len()).contains(&text.len()) && !text.contains(is_unsafe), "{text:?}");
}
