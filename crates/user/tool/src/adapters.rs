//! The adapters and ports that a command works on.

use std::{fmt, sync::Arc};

use ribs_user::{
    Adapter, Status,
    ibbus::{
        upper::{Patience, PortAttributes, PortState},
        user::LocalAttribute,
    },
    system::System,
};
use ribs_wire::{
    Gid, Guid,
    smp::{self, NodeInfo, PortInfo},
};
use zerocopy::FromBytes;

use crate::{
    console::Console,
    failure::{Context, Exit, Failure, Result},
    spelling,
};

/// For the subnet administrator and a peer's connection manager.
pub const PATIENCE: Patience = Patience { timeout_ms: 1000, retries: 3 };

const NO_ADAPTER: &str = "there is no InfiniBand adapter. Check in Device Manager that a card or \
    the software HCA has the ribs drivers and has started. If it has not, the System event log \
    has the cause, such as firmware that is too old";

#[derive(Clone, Copy, clap::Args)]
pub struct Choice {
    /// The adapter: its number, its node GUID, or the GUID of a port, which chooses that port too
    #[arg(short, long, global = true, value_name = "NUMBER|GUID", value_parser = Name::parse)]
    pub adapter: Option<Name>,
    /// The port, from 1
    #[arg(short, long, global = true, value_name = "NUMBER")]
    pub port: Option<u16>,
}

#[derive(Clone, Copy)]
pub enum Name {
    Number(u32),
    Guid(Guid),
}

impl Name {
    fn parse(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(number) if text.len() <= 3 => Ok(Self::Number(number)),
            _ => spelling::guid(text).map(Self::Guid),
        }
    }
}

pub struct Adapters {
    pub system: Arc<dyn System>,
    pub choice: Choice,
}

/// An adapter, and those of its ports that were chosen: at least one.
pub struct Chosen {
    pub adapter: Adapter,
    pub ports: Vec<Port>,
}

impl Adapters {
    /// At least one. An adapter that cannot be opened does not hide the others.
    pub fn all(&self, console: &mut Console) -> Result<Vec<Chosen>> {
        let numbers = Adapter::list_on(&*self.system);
        if numbers.is_empty() {
            return Err(Exit::NoAdapter.because(NO_ADAPTER));
        }
        let (mut chosen, mut failures) = (Vec::new(), Vec::new());
        for number in numbers {
            match self.open(number).context(format_args!("cannot open adapter {number}")) {
                Ok(adapter) => chosen.extend(adapter),
                Err(failure) => failures.push(failure),
            }
        }
        if chosen.is_empty() {
            return Err(failures.pop().unwrap_or_else(|| self.absence()));
        }
        if self.choice.adapter.is_none() {
            failures.iter().for_each(|failure| console.pass_over(&failure.message));
        }
        Ok(chosen)
    }

    /// The first of the chosen ports that are nearest to Active. A card that has a link comes
    /// before the software HCA, which is always Active.
    pub fn best_port(&self, console: &mut Console) -> Result<Port> {
        let ports = self.all(console)?.into_iter().flat_map(|chosen| chosen.ports);
        best(ports, |port, state| Ok((state > smp::PortState::DOWN && !port.is_software()?, state)))
    }

    /// The adapter with this number, if it is chosen.
    pub fn open(&self, number: u32) -> Result<Option<Chosen>> {
        let Choice { adapter: name, port } = self.choice;
        if matches!(name, Some(Name::Number(named)) if named != number) {
            return Ok(None);
        }
        let adapter = Adapter::open_on(self.system.clone(), number)?;
        let mut ports = Vec::new();
        for number in
            (1..=adapter.attributes().ports).filter(|&it| port.is_none_or(|port| port == it))
        {
            let guid = Gid(adapter.query_port(number)?.gid).guid();
            if !matches!(name, Some(Name::Guid(it)) if it != guid && it != node_guid(&adapter)) {
                ports.push(Port { adapter: adapter.clone(), number, guid });
            }
        }
        Ok((!ports.is_empty()).then_some(Chosen { adapter, ports }))
    }

    fn absence(&self) -> Failure {
        let name = match self.choice.adapter {
            Some(Name::Number(number)) => format!(" {number}"),
            Some(Name::Guid(guid)) => format!(" {guid}"),
            None => String::new(),
        };
        let port = self.choice.port.map(|port| format!(" with a port {port}")).unwrap_or_default();
        Exit::NoAdapter
            .because(format_args!("there is no adapter{name}{port}; `ribs stat` lists them"))
    }
}

/// The first port of the highest rank.
pub fn best<R: PartialOrd>(
    ports: impl IntoIterator<Item = Port>,
    rank: impl Fn(&Port, smp::PortState) -> Result<R>,
) -> Result<Port> {
    let mut best: Option<(R, Port)> = None;
    for port in ports {
        let rank = rank(&port, port.info()?.port_state())?;
        if best.as_ref().is_none_or(|(highest, _)| rank > *highest) {
            best = Some((rank, port));
        }
    }
    best.map(|(_, port)| port).ok_or_else(|| Exit::NoAdapter.because(NO_ADAPTER))
}

pub fn node_guid(adapter: &Adapter) -> Guid {
    Guid(adapter.attributes().node_guid)
}

#[derive(Clone)]
pub struct Port {
    pub adapter: Adapter,
    pub number: u16,
    pub guid: Guid,
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "adapter {} port {}", self.adapter.number(), self.number)
    }
}

impl Port {
    /// Asks the port's own agent, which unlike ibbus is never behind.
    pub fn read<A: FromBytes>(&self, attribute: LocalAttribute, block: u16) -> Result<A> {
        let bytes = self.adapter.query_attribute(self.number, attribute, block);
        let bytes = bytes.context(format_args!("cannot read {attribute:?} of {self}"))?;
        Ok(A::read_from_prefix(&bytes).map_err(|_| Status::SHORT_BUFFER)?.0)
    }

    pub fn info(&self) -> Result<PortInfo> {
        self.read(LocalAttribute::PORT_INFO, 0)
    }

    pub fn node(&self) -> Result<NodeInfo> {
        self.read(LocalAttribute::NODE_INFO, 0)
    }

    /// Whether it is ibsoft's, which alone has no vendor.
    pub fn is_software(&self) -> Result<bool> {
        Ok(self.node()?.vendor_id() == 0)
    }

    /// Fails unless the port is Active.
    pub fn active(&self) -> Result<PortAttributes> {
        let attributes = self.adapter.query_port(self.number)?;
        let lack = match attributes.state {
            PortState::ACTIVE => return Ok(attributes),
            PortState::DOWN => "it has no link",
            _ => "no subnet manager has configured it",
        };
        Err(Exit::NoLink.because(format_args!("{self} is not Active: {lack}")))
    }
}
