//! What each impairment does to the packets between two hosts.

use std::time::Duration;

use ribs_sim_fabric::{Harm, Impairment, Victims};
use ribs_wire::{
    mad::{Mad, MadStatus},
    smp::{PortInfo, Smp},
};

use crate::rig::Rig;

const COUNT: u8 = 100;

fn payload(number: u8) -> Vec<u8> {
    vec![number; 100]
}

fn sent() -> Vec<Vec<u8>> {
    (0..COUNT).map(payload).collect()
}

/// The payloads that pass the receiving port's checks, and how many packets were harmed.
fn arrivals(harm: Harm, victims: Victims) -> (Vec<Vec<u8>>, usize) {
    let mut rig = Rig::pair();
    let impaired = rig.fabric.impair(Impairment { harm, victims, percent: 30, seed: 1 });
    let dlid = rig.hosts[1].info().lid();
    sent().iter().for_each(|payload| rig.hosts[0].send_datagram(dlid, payload));
    rig.run(Duration::from_secs(3));
    (rig.hosts.swap_remove(1).payloads, impaired.count() as usize)
}

#[test]
fn packets_are_lost_and_duplicated_as_counted() {
    let (arrived, lost) = arrivals(Harm::Lose, Victims::Data);
    assert!(lost > 10 && arrived.len() + lost == COUNT.into() && arrived.is_sorted());
    let (mut arrived, copies) = arrivals(Harm::Duplicate, Victims::Data);
    assert!(copies > 10 && arrived.len() - copies == COUNT.into());
    arrived.sort();
    arrived.dedup();
    assert_eq!(arrived, sent());
}

#[test]
fn late_and_reordered_packets_all_arrive() {
    for harm in [Harm::Delay, Harm::Reorder] {
        let (mut arrived, count) = arrivals(harm, Victims::Data);
        assert!(count > 10 && !arrived.is_sorted());
        arrived.sort();
        assert_eq!(arrived, sent());
    }
}

#[test]
fn truncated_and_malformed_packets_have_right_crcs() {
    let (arrived, count) = arrivals(Harm::Truncate, Victims::Data);
    assert!(arrived.iter().zip(sent()).all(|(part, whole)| whole.starts_with(part)));
    assert_eq!(arrived.iter().filter(|it| !sent().contains(it)).count(), count);
    let (arrived, count) = arrivals(Harm::Malform, Victims::Data);
    assert!(arrived.iter().filter(|it| !sent().contains(it)).count() > count / 2);
}

#[test]
fn an_impairment_harms_only_its_victims_and_only_while_it_is_held() {
    assert_eq!(arrivals(Harm::Lose, Victims::Mads), (sent(), 0));
    let mut rig = Rig::pair();
    let ask = |rig: &mut Rig| -> Option<Mad> {
        rig.ask(0, rig.hosts[1].info().lid(), Smp::get::<PortInfo>(1))
    };
    let impairment = Impairment { harm: Harm::Lose, victims: Victims::Mads, percent: 100, seed: 0 };
    let impaired = rig.fabric.impair(impairment);
    assert_eq!((ask(&mut rig), impaired.count()), (None, 1));
    drop(impaired);
    assert_eq!(ask(&mut rig).unwrap().header.status(), MadStatus::OK);
}
