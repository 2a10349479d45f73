//! What the sweeps find, when they run, and what they cost.

use std::{cell::RefCell, collections::BTreeSet, rc::Rc, time::Duration};

use anyhow::Result;
use ribs_sim::{Options, World};
use ribs_sim_fabric::{Topology, Verdict};
use ribs_sim_hca::Model;
use ribs_sim_kernel::{DeviceState, Machine, RegistryValue};
use ribs_sim_srp::Controller;
use ribs_tests::{packages, traced};
use ribs_wire::{
    Guid,
    mad::{AttributeId, Class, Method},
};
use zerocopy::IntoBytes;

use crate::rig::*;

/// The questions that one node has put to the administrator and to units.
#[derive(Default)]
struct Queries {
    /// Of each, in order. A retry does not count.
    attributes: Vec<(Class, AttributeId)>,
    seen: BTreeSet<u64>,
    unanswered: BTreeSet<u64>,
    most_in_flight: usize,
}

impl Queries {
    fn watch(world: &mut World, node: Guid) -> Rc<RefCell<Self>> {
        let queries = Rc::new(RefCell::new(Self::default()));
        let theirs = queries.clone();
        world.fabric.set_hook(move |sender, packet| {
            let header = packet.mad().map(|mad| mad.header);
            let wanted =
                header.filter(|it| [Class::SUBN_ADM, Class::DEV_MGT].contains(&it.class()));
            let Some(header) = wanted else { return Verdict::Pass };
            let (it, id) = (&mut *theirs.borrow_mut(), header.transaction_id());
            if sender != node {
                it.unanswered.remove(&id);
            } else if [Method::GET, Method::GET_TABLE].contains(&header.method())
                && it.seen.insert(id)
            {
                it.attributes.push((header.class(), header.attribute_id()));
                it.unanswered.insert(id);
                it.most_in_flight = it.most_in_flight.max(it.unanswered.len());
            }
            Verdict::Pass
        });
        queries
    }

    /// How many have begun since this was last asked.
    fn take_sweeps(&mut self) -> usize {
        let is_list = |it: &_| *it == (Class::SUBN_ADM, AttributeId::PORT_INFO_RECORD);
        self.attributes.drain(..).filter(is_list).count()
    }
}

#[test]
fn a_unit_that_two_ports_see_is_one_device_with_its_controllers_below() -> Result<()> {
    let mut rig = Rig::new(Model::Ex, 0, &[])?;
    rig.unit().controllers.push(Controller { io_class: 0x4000, ..Controller::new(Guid(0x77)) });
    rig.await_disks(2)?;
    rig.world.run_for(10 * SECOND)?;
    let (unit, hca) = (rig.unit().guid.0, rig.card.guid.0);
    let [iou, srp, other] = &rig.devices()[..] else { panic!("{}", rig.alpha().devices()) };

    assert_eq!(iou.hardware_ids[1], r"RIBS\V0002c9P6282");
    assert!(iou.hardware_ids[0].starts_with(r"RIBS\V0002c9P6282v"));
    assert_eq!(iou.stack, ["RibsBus", "RibsIou"]);
    let ids = [
        r"RIBS\V0002c9P00005352S0002c9s00000007v00a1",
        r"RIBS\V0002c9P00005352S0002c9s00000007",
        r"RIBS\V0002c9P00005352v00a1",
        r"RIBS\V0002c9P00005352",
    ];
    assert_eq!(srp.hardware_ids, ids);
    assert_eq!((srp.depth, &srp.stack[..]), (2, &["RibsIou", "RibsSrp"].map(String::from)[..]));
    assert_eq!((other.depth, &other.stack[..]), (2, &["RibsIou".to_owned()][..]));
    for (device, guid) in [(iou, unit), (srp, unit), (other, 0x77)] {
        assert!(device.instance_path.ends_with(&format!("{guid:016x}{hca:016x}")), "{device:?}");
    }
    let story = [
        r"RibsBus reports RIBS\V0002c9P6282v",
        "DriverEntry of RibsIou",
        "AddDevice of RibsIou",
        r"RibsIou reports RIBS\V0002c9P00005352S",
        "DriverEntry of RibsSrp",
        "AddDevice of RibsSrp",
    ];
    assert!(traced(&rig.world, "alpha", &story));
    assert_eq!((rig.unit().journal.logins.len(), rig.logged()), (1, vec![]));
    rig.unload()
}

#[test]
fn a_name_from_the_fabric_is_made_safe() -> Result<()> {
    let mut rig = Rig::new(Model::Lx, 0, &[])?;
    let name = b"@evil.dll,-1;%1\\\x1b[2J\xff".into();
    rig.unit().controllers = vec![Controller { name, io_class: 1, ..Controller::new(Guid(1)) }];
    rig.world.run_for(10 * SECOND)?;
    assert_eq!(rig.devices()[1].description, "?evil.dll,-1??1??[2J?");
    rig.unload()
}

#[test]
fn each_interval_sweeps_when_it_should() -> Result<()> {
    // In a quiet minute, for a scan, and for a port that goes Active.
    for (interval, expected) in [(0, [0, 0, 0]), (1, [0, 1, 1]), (20_000, [3, 1, 1])] {
        let mut rig = Rig::new(Model::Lx, 0, &[&format!("IocPollInterval={interval}")])?;
        let queries = Queries::watch(&mut rig.world, rig.card.guid);
        let sweeps_in = |rig: &mut Rig, seconds| {
            rig.world.run_for(seconds * SECOND).map(|()| queries.borrow_mut().take_sweeps())
        };
        assert_eq!(sweeps_in(&mut rig, 5)?, expected[2]);
        assert_eq!(rig.devices().len(), 2 * expected[2]);
        let quiet = sweeps_in(&mut rig, 60)?;
        rig.act_on_hca(Machine::rescan)?;
        let scanned = sweeps_in(&mut rig, 5)?;
        rig.set_plugged(1, true);
        assert_eq!([quiet, scanned, sweeps_in(&mut rig, 5)?], expected, "{interval}");

        // A scan reads the setting again.
        rig.alpha().edit_hardware_key(&rig.hca, "IocPollInterval", RegistryValue::dword(2000));
        rig.act_on_hca(Machine::rescan)?;
        assert_eq!((sweeps_in(&mut rig, 5)?, rig.devices().len()), (3, 2));
        rig.unload()?;
    }
    Ok(())
}

#[test]
fn controllers_and_services_come_and_go() -> Result<()> {
    let mut rig = Rig::online(0)?;
    rig.unit().controllers[0].targets.push(7);
    rig.unit().controllers.push(Controller::new(Guid(0x77)));
    rig.act_on_hca(Machine::rescan)?;
    rig.await_disks(4)?;
    rig.await_logins(3)?;
    assert_eq!(rig.devices().len(), 3);

    rig.unit().controllers.pop();
    rig.act_on_hca(Machine::rescan)?;
    rig.world.run_for(31 * SECOND)?;
    assert_eq!((rig.devices().len(), rig.unit().channel_count()), (2, 2));
    assert_eq!(rig.try_disk()?, SRB_STATUS_SUCCESS);
    rig.unload()
}

#[test]
fn a_silent_unit_holds_up_no_scan_and_is_not_dropped_at_once() -> Result<()> {
    let mut rig = Rig::online(0)?;
    let devices = rig.devices();
    // One reply of each kind, and then one with all its retries.
    for lost in [0..1, 1..2, 2..3, 0..5] {
        let mut count = 0..;
        rig.unit().faults.mads = Some(Box::new(move |_| !lost.contains(&count.next().unwrap())));
        let began = rig.world.clock.now();
        rig.act_on_hca(Machine::rescan)?;
        assert!(rig.world.clock.now() - began < Duration::from_millis(100));
        rig.world.run_for(30 * SECOND)?;
    }
    assert_eq!((rig.devices(), rig.logged()), (devices, vec![]));
    assert!(!traced(&rig.world, "alpha", &["is no longer reported"]));

    // Nor does the card's removal wait for the queries in flight.
    rig.unit().faults.mads = Some(Box::new(|_| false));
    rig.alpha().edit_hardware_key(&rig.hca, "IocQueryTimeout", RegistryValue::dword(60_000));
    rig.act_on_hca(Machine::rescan)?;
    rig.world.run_for(SECOND)?;
    let began = rig.world.clock.now();
    rig.act_on_hca(Machine::disable)?;
    assert!(rig.world.clock.now() - began < 10 * SECOND);
    rig.unload()
}

#[test]
fn a_reply_to_another_question_is_refused_and_logged_once() -> Result<()> {
    let mut rig = Rig::new(Model::Lx, 0, &["IocPollInterval=1000"])?;
    rig.unit().faults.mads = Some(Box::new(|mad| {
        mad.header.set_attribute_modifier(9);
        true
    }));
    rig.world.run_for(60 * SECOND)?;
    let [line] = &rig.logged()[..] else { panic!("{:?}", rig.logged()) };
    assert!(
        line.contains("cannot read all of the I/O unit at LID")
            && line.ends_with("not to the question"),
        "{line}"
    );
    assert_eq!(rig.devices(), []);
    rig.unit().faults.mads = None;
    rig.await_disks(2)?;
    rig.unload()
}

#[test]
fn after_any_malformed_replies_true_ones_give_the_true_devices() -> Result<()> {
    for seed in 0..2 {
        let mut rig = Rig::new(Model::Lx, seed, &["IocPollInterval=200", "QueueDepth=1"])?;
        let mut rng = fastrand::Rng::with_seed(seed);
        rig.unit().faults.mads = Some(Box::new(move |mad| {
            if mad.header.class() == Class::DEV_MGT {
                let (bytes, fill) =
                    (mad.as_mut_bytes(), rng.choice([0, 0xff, rng.clone().u8(..)]).unwrap());
                let start = if rng.u8(..8) == 0 { rng.usize(..64) } else { rng.usize(64..192) };
                bytes[start..].iter_mut().take(1 << rng.u32(..7)).for_each(|byte| *byte = fill);
            }
            true
        }));
        rig.world.run_for(15 * SECOND)?;
        assert!(traced(&rig.world, "alpha", &["is no longer reported"]));
        rig.unit().faults.mads = None;
        rig.alpha().edit_hardware_key(&rig.hca, "IocPollInterval", RegistryValue::dword(1));
        rig.act_on_hca(Machine::rescan)?;
        rig.world.run_for(45 * SECOND)?;
        let devices = rig.devices();
        assert!(
            devices.len() == 2 && devices.iter().all(|it| it.state == DeviceState::Started),
            "{devices:#?}"
        );
        assert_eq!(devices[1].hardware_ids[0], r"RIBS\V0002c9P00005352S0002c9s00000007v00a1");
        let names = (0..40).map(|index| format!("scsi{index}"));
        let disks: usize =
            names.filter_map(|name| Some(rig.alpha().storage_adapter(&name)?.units().len())).sum();
        assert_eq!(disks, 2);
        rig.unload()?;
    }
    Ok(())
}

/// Every fourth node is a unit.
#[test]
fn on_648_nodes_queries_grow_linearly_and_few_are_in_flight() -> Result<()> {
    for nodes in [162, 648] {
        let cas: Vec<_> = (0..nodes).map(|index| Model::Lx.ca(&format!("ca{index}"))).collect();
        let mut world = World::new(Topology::fat_tree(36, &cas)?, Options::default());
        let alpha = world.add_machine("alpha", &packages()[..1]);
        let card = world.plug(alpha, 0, |_| ())?;
        (1..nodes).step_by(4).try_for_each(|ca| world.add_io_unit(ca).map(drop))?;
        let (hca, units) = (world.finish(&card.started)?, world.io_units.len());
        world.run_for(5 * SECOND)?;

        let queries = Queries::watch(&mut world, card.guid);
        world.finish(&world[alpha].rescan(&hca))??;
        world.run_for(SECOND)?;
        assert_eq!(world[alpha].devices().with_id(r"RIBS\V0002c9P6274").count(), units);
        let queries = queries.borrow();
        assert_eq!(queries.attributes.len(), 2 + 5 * units);
        assert!((2..=16).contains(&queries.most_in_flight), "{}", queries.most_in_flight);
        drop(queries);
        world.unload()?;
    }
    Ok(())
}
