//! `ribs fabric`.

mod discover;
mod formats;

use std::collections::BTreeMap;

use ribs_wire::smp::{NodeInfo, NodeType, PortInfo, PortState};

use crate::{
    adapters::Adapters,
    console::Console,
    failure::{Context, Exit, Result},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// How to print it
    #[arg(long, value_enum, default_value_t = Format::Tree, conflicts_with = "json")]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// Each node once, under the one through which it was found
    Tree,
    /// A topology file
    Ibnetdiscover,
    /// A graph for `dot`
    #[value(alias = "dot")]
    Graphviz,
}

/// A port of a node, by the node's index.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct End {
    node: usize,
    port: u8,
}

struct Port {
    /// A switch's ports all have that of port 0.
    guid: ribs_wire::Guid,
    info: PortInfo,
    peer: Option<End>,
}

struct Node {
    info: NodeInfo,
    /// As the node gave it.
    description: String,
    has_enhanced_port0: bool,
    /// The port through which it was found.
    parent: Option<End>,
    /// Those that have answered.
    ports: BTreeMap<u8, Port>,
}

impl Node {
    fn is_switch(&self) -> bool {
        self.info.node_type() == NodeType::SWITCH
    }

    /// What has the addresses that go with a port.
    fn addresses(&self, port: u8) -> PortInfo {
        let port = if self.is_switch() { 0 } else { port };
        self.ports.get(&port).map_or(PortInfo::ZERO, |port| port.info)
    }

    fn cables(&self) -> impl Iterator<Item = (u8, &Port, End)> {
        self.ports.iter().filter_map(|(&number, port)| Some((number, port, port.peer?)))
    }
}

pub fn run(arguments: &Arguments, adapters: &Adapters, console: &mut Console) -> Result<Exit> {
    let port = adapters.best_port(console)?;
    let mads = port.adapter.mads().context("cannot discover the subnet")?;
    if port.info()?.port_state() == PortState::DOWN {
        return Err(Exit::NoLink.because(format_args!("{port} has no link; check the cable")));
    }
    let (nodes, gaps) =
        discover::discover(mads, port.number).context("cannot discover the subnet")?;
    let text = match arguments.format {
        Format::Tree => formats::tree(&nodes),
        Format::Ibnetdiscover => formats::ibnetdiscover(&nodes),
        Format::Graphviz => formats::graphviz(&nodes),
    };
    console.report(&formats::json(&nodes, &gaps), text);
    gaps.iter().for_each(|gap| console.pass_over(gap));
    Ok(Exit::Success)
}
