//! `ribs fabric`, with ibnetdiscover and Graphviz as referees.

use std::{collections::BTreeSet, fs, process::Command};

use ribs_sim::{Options, World};
use ribs_sim_fabric::{Link, Topology, Verdict};
use ribs_sim_hca::Model;
use ribs_wire::{LinkSpeed, LinkWidth};
use serde_json::Value;

use crate::rig::*;

/// Each description, and how it is shown.
const HOSTILE: [(&str, &str); 4] = [
    ("\x1b[2J\x1b]0;title\x07\u{9b}1m\x7f", "?[2J?]0;title??1m?"),
    ("a\u{202e}b\u{2066}c\u{2028}é", "a?b?c?é"),
    ("\"\nSwitch 8 \"S-1\"\r\n#\t\"", "\"?Switch 8 \"S-1\"??#?\""),
    (r#"\"]; x -- y [a="\N <b>&lt;\"#, r#"\"]; x -- y [a="\N <b>&lt;\"#),
];

fn assert_same_cables(found: &Topology, real: &Topology) {
    assert_eq!(found.cables().collect::<BTreeSet<_>>(), real.cables().collect());
}

#[test]
fn it_agrees_with_ibnetdiscover_on_a_fat_tree() {
    let models = [Model::Ex, Model::Lx, Model::Ex, Model::Ex, Model::Lx, Model::Lx, Model::Lx];
    let cas: Vec<_> = models.iter().zip(0..).map(|(it, n)| it.ca(&format!("node {n}"))).collect();
    let topology = Topology::fat_tree(6, &cas).unwrap();
    let mut rig = Rig::new(topology.clone(), Options::default(), 1);
    let narrow = Link { width: LinkWidth::X1, speed: LinkSpeed::SDR };
    rig.world.fabric.set_link_limit(topology.nodes()[2].guid, 2, narrow);
    rig.wait(1);
    rig.world.add_workstation().unwrap();
    rig.wait(1);

    let ours = rig.run("fabric --format ibnetdiscover").output(0);
    let theirs = rig.world.diagnose("ibnetdiscover", &[]).unwrap().stdout;
    // They start from different nodes, and so differ in their heading and in the nodes' order.
    let records = |text: &str| {
        text.trim_end().split("\n\n").skip(1).map(String::from).collect::<BTreeSet<_>>()
    };
    assert_eq!(records(&ours), records(&theirs));
    assert_eq!(records(&ours).len(), topology.nodes().len());
    assert!(ours.contains("1xSDR"));
    assert_same_cables(&Topology::parse(ours.as_bytes()).unwrap(), &topology);

    let tree = rig.run("fabric --port 2").output(0);
    assert_eq!(
        tree.lines().filter(|it| !it.ends_with("elsewhere)")).count(),
        topology.nodes().len()
    );
    rig.unload();
}

#[test]
fn hostile_descriptions_stay_text_in_every_format() {
    let names = ["alpha"].into_iter().chain(HOSTILE.map(|(name, _)| name));
    let topology =
        Topology::one_switch(&names.map(|it| Model::Lx.ca(it)).collect::<Vec<_>>()).unwrap();
    let mut rig = Rig::new(topology.clone(), unmanaged(), 1);
    let mut run = |options: &str| {
        let text = rig.run(&format!("fabric{options}")).output(0);
        assert!(text.chars().all(|it| it.is_ascii_graphic() || " \t\né".contains(it)), "{text:?}");
        text
    };
    assert_eq!(run("").lines().count(), topology.nodes().len());

    let json: Value = serde_json::from_str(&run(" --json")).unwrap();
    let described = json["nodes"].as_array().unwrap().iter().skip(2).map(|it| &it["description"]);
    assert!(described.eq(HOSTILE.map(|(name, _)| name)));

    let read_back = Topology::parse(run(" --format ibnetdiscover").as_bytes()).unwrap();
    assert_same_cables(&read_back, &topology);
    let names: Vec<_> = read_back.cas().skip(1).map(|ca| ca.name.clone()).collect();
    assert_eq!(names, HOSTILE.map(|(_, shown)| shown.replace('"', "'")));

    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, run(" --format graphviz")).unwrap();
    let drawn = Command::new("dot").arg("-Tjson").arg(file.path()).output();
    let drawn = drawn.expect("`cargo xtask setup` installs Graphviz");
    assert!(drawn.status.success(), "{}", String::from_utf8_lossy(&drawn.stderr));
    let drawn: Value = serde_json::from_slice(&drawn.stdout).unwrap();
    let first_line = |node: &Value| {
        node["_ldraw_"]
            .as_array()
            .unwrap()
            .iter()
            .find_map(|it| Some(it["text"].as_str()?.to_owned()))
    };
    let labels: Vec<_> =
        drawn["objects"].as_array().unwrap().iter().filter_map(first_line).collect();
    assert_eq!(labels[2..], HOSTILE.map(|(_, shown)| shown));
    assert_eq!(drawn["edges"].as_array().unwrap().len(), topology.cables().count() / 2);
}

#[test]
fn a_silent_node_is_a_gap_and_hides_nothing_else() {
    let topology = one_switch(&[Model::Lx; 3]);
    let (silent, mut world) = (topology.nodes()[1].guid, World::new(topology, unmanaged()));
    world
        .fabric
        .set_hook(move |from, _| if from == silent { Verdict::Drop } else { Verdict::Pass });
    let ran = Rig::with(world, 1, &[], |_| ()).run("fabric --format ibnetdiscover");
    assert_eq!(Topology::parse(ran.out.as_bytes()).unwrap().cas().count(), 2);
    ran.fails(1, "the node at the directed route 0,1,2 does not answer");
}
