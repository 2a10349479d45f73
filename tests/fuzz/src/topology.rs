//! Topologies in `ibnetdiscover`'s format.

use std::collections::{BTreeMap, BTreeSet};

use ribs_sim_fabric::{CaSpec, Node, Topology, TopologyError};
use ribs_wire::{Guid, smp::NodeType};

use crate::{Target, text};

pub const TARGET: Target = Target { check, seeds };

fn seeds() -> Vec<Vec<u8>> {
    let cas = [1, 2, 1].map(|ports| CaSpec { name: "béta".into(), device_id: 0x6282, ports });
    let generated = [Topology::one_switch(&cas[..2]), Topology::fat_tree(4, &cas)];
    let [small, large] = generated.map(|topology| write(&topology.unwrap()));
    let saved = text::saved_otherwise(small.as_bytes());
    let pair = "Chassis 1\nHca 1 \"a\"\n[1][ext 2] \"b\"[2] # 12xQDR\nCa 2 \"b\"\n[2] \"a\"[1]";
    [small, large, pair.into()].map(Vec::from).into_iter().chain(saved).collect()
}

fn check(input: &[u8]) -> bool {
    let topology = match Topology::parse(input) {
        Ok(topology) => topology,
        Err(error) => {
            let line = if let TopologyError::Line { line, .. } = error { Some(line) } else { None };
            text::check_refusal(input, &error.to_string(), line);
            return false;
        }
    };
    check_subnet(&topology);
    let written = write(&topology);
    assert_eq!(write(&Topology::parse(written.as_bytes()).unwrap()), written);
    if let Some(saved) = text::saved_otherwise(input) {
        assert_eq!(Topology::parse(&saved).unwrap(), topology);
    }
    true
}

/// Each cable has two ends that agree, each node and port a GUID of its own, and all are connected.
fn check_subnet(topology: &Topology) {
    let cables: BTreeMap<_, _> = topology.cables().map(|[near, far]| (near, far)).collect();
    assert!(cables.iter().all(|(near, far)| near != far && cables.get(far) == Some(near)));

    let mut port_guids = BTreeSet::from([Guid(0)]);
    for node in topology.nodes() {
        let agent = node.agent();
        let is_switch = node.node_type == NodeType::SWITCH;
        for port in if is_switch { vec![1] } else { node.cabled_ports().collect() } {
            assert_eq!(agent.node_info(port).port_guid(), node.port_guid(port));
            assert!(port_guids.insert(node.port_guid(port)), "{node:?}");
        }
    }

    let (mut reached, mut pending) = (BTreeSet::new(), vec![topology.nodes()[0].guid]);
    while let Some(node) = pending.pop() {
        if reached.insert(node) {
            pending.extend(cables.range((node, 0)..=(node, u8::MAX)).map(|(_, far)| far.0));
        }
    }
    assert_eq!(reached.len(), topology.nodes().len());
}

/// As `ibnetdiscover` would, but for the links' rates.
fn write(topology: &Topology) -> String {
    let nodes: BTreeMap<_, _> = topology.nodes().iter().map(|node| (node.guid, node)).collect();
    let cables: BTreeMap<_, _> = topology.cables().map(|[near, far]| (near, far)).collect();
    // A node without a description is named by its label.
    let label = |node: &Node| match &*node.name {
        "" => String::new(),
        _ => format!("H-{:016x}", node.guid.0),
    };
    let mut text = String::new();
    for node @ Node { name, guid, vendor_id, device_id, system_image_guid, .. } in topology.nodes()
    {
        text += &format!("\nvendid={vendor_id:#x}\ndevid={device_id:#x}\n");
        text += &format!("sysimgguid={system_image_guid}\n");
        text += &match node.node_type {
            NodeType::SWITCH => format!("switchguid={guid}({:x})\nSwitch", node.port_guid(1).0),
            _ => format!("caguid={guid}\nCa"),
        };
        text += &format!("\t{} \"{}\"\t# \"{name}\"\n", node.num_ports(), label(node));
        for port in node.cabled_ports() {
            let ((peer, peer_port), own) = (cables[&(*guid, port)], node.port_guid(port).0);
            text +=
                &format!("[{port}]({own:x})\t\"{}\"[{peer_port}]\t# 4xDDR\n", label(nodes[&peer]));
        }
    }
    text
}
