//! The output of `ibnetdiscover`, old or new, with or without chassis grouping.
//!
//! ```text
//! devid=0x6274
//! caguid=0x2c90200000100
//! Ca  1 "H-0002c90200000100"   # "alpha"
//! [1](2c90200000101)  "S-0002c90200000200"[7]   # lid 2 lmc 0 "switch" lid 1 4xDDR
//! ```
//!
//! LIDs are not taken over: assigning them is the manager's job.

use std::{collections::BTreeMap, fs::File, io::Read, mem, path::Path};

use ribs_sm::agent::Link;
use ribs_wire::{Guid, LinkSpeed, LinkWidth, smp::NodeType};

use super::{End, Node, Topology, TopologyError};

impl Topology {
    pub fn load(path: &Path) -> Result<Self, TopologyError> {
        let mut bytes = Vec::new();
        File::open(path)?.take(Self::MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        Self::parse(&bytes)
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, TopologyError> {
        if bytes.len() > Self::MAX_FILE_BYTES {
            let limit = Self::MAX_FILE_BYTES >> 20;
            return Err(TopologyError::Whole(format!("the file is past the limit of {limit} MiB")));
        }
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let mut parser = Parser::default();
        for (text, line) in text.lines().flat_map(|line| line.split('\r')).zip(1..) {
            parser.line(line, text).map_err(|cause| TopologyError::Line { line, cause })?;
        }
        parser.finish()
    }
}

/// What the `name=value` lines say of the node that follows them.
#[derive(Default)]
struct Preamble {
    vendor_id: Option<u32>,
    device_id: Option<u16>,
    system_image_guid: Option<Guid>,
    guid: Option<Guid>,
    switch_port_guid: Option<Guid>,
}

/// One end's account of a cable.
struct Claim<'a> {
    line: usize,
    peer: &'a str,
    peer_port: u8,
    limit: Option<Link>,
}

#[derive(Default)]
struct Parser<'a> {
    preamble: Preamble,
    nodes: Vec<Node>,
    /// Where each node is declared.
    lines: Vec<usize>,
    /// Nodes by the quoted name that cables use.
    labels: BTreeMap<&'a str, usize>,
    claims: BTreeMap<End, Claim<'a>>,
}

impl<'a> Parser<'a> {
    fn line(&mut self, line: usize, text: &'a str) -> Result<(), String> {
        let mut cursor = Cursor(text);
        if cursor.comment().is_ok() {
            return Ok(());
        }
        if text.trim_start().starts_with('[') {
            return self.port(line, cursor);
        }
        match cursor.word().to_ascii_lowercase().as_str() {
            "switch" => self.node(line, NodeType::SWITCH, cursor),
            "ca" | "hca" => self.node(line, NodeType::CA, cursor),
            "rt" | "rtguid" => Err("routers are not simulated".into()),
            "chassis" | "hostname" | "non-chassis" => Ok(()),
            key if cursor.eat('=') => self.setting(key, cursor),
            _ => Err(Cursor(text).expected("a Switch or Ca line, a [port] line or name=value")),
        }
    }

    fn setting(&mut self, key: &str, mut cursor: Cursor<'_>) -> Result<(), String> {
        let preamble = &mut self.preamble;
        match key {
            "vendid" => preamble.vendor_id = Some(cursor.hex(24)? as u32),
            "devid" => preamble.device_id = Some(cursor.hex(16)? as u16),
            "sysimgguid" => preamble.system_image_guid = Some(Guid(cursor.hex(64)?)),
            "caguid" | "hcaguid" | "switchguid" => {
                preamble.guid = Some(Guid(cursor.hex(64)?));
                preamble.switch_port_guid = cursor.port_guid()?;
            }
            _ => return Err(format!("{} is not a name that ibnetdiscover writes", quote(key))),
        }
        cursor.comment().map(drop)
    }

    fn node(&mut self, line: usize, kind: NodeType, mut cursor: Cursor<'a>) -> Result<(), String> {
        let (ports, label, comment) = (cursor.port_number()?, cursor.quoted()?, cursor.comment()?);
        let index = self.nodes.len();
        if index == Topology::MAX_END_PORTS {
            return Err(Topology::too_large());
        }
        if let Some(first) = self.labels.insert(label, index) {
            return Err(format!(
                "{} is already declared on line {}",
                quote(label),
                self.lines[first]
            ));
        }

        let preamble = mem::take(&mut self.preamble);
        let in_label = label.strip_prefix(['H', 'S']).and_then(|rest| rest.strip_prefix('-'));
        let in_label = in_label.filter(|digits| digits.len() == 16);
        let in_label = in_label.and_then(|digits| u64::from_str_radix(digits, 16).ok()).map(Guid);
        let guid = preamble.guid.or(in_label).unwrap_or(Topology::made_up_guid(index));
        let description = comment.split_once('"').and_then(|(_, rest)| rest.rsplit_once('"'));
        let name = description.map(|(name, _)| name).filter(|name| !name.is_empty());

        let mut node = Node::new(name.unwrap_or(label).into(), kind, guid, ports);
        node.vendor_id = preamble.vendor_id.unwrap_or(node.vendor_id);
        node.device_id = preamble.device_id.unwrap_or(node.device_id);
        node.system_image_guid = preamble.system_image_guid.unwrap_or(guid);
        if let Some(guid) = preamble.switch_port_guid.filter(|_| node.is_switch()) {
            node.ports.iter_mut().for_each(|port| port.guid = guid);
        }
        self.nodes.push(node);
        self.lines.push(line);
        Ok(())
    }

    fn port(&mut self, line: usize, mut cursor: Cursor<'a>) -> Result<(), String> {
        let (port, guid) = cursor.port()?;
        let (peer, (peer_port, _)) = (cursor.quoted()?, cursor.port()?);
        let limit = link_in(cursor.comment()?);

        let index = self.nodes.len().checked_sub(1).ok_or("a port comes before any node")?;
        let node = &mut self.nodes[index];
        if port > node.num_ports() {
            return Err(format!("port {port} is past the node's last, {}", node.num_ports()));
        }
        if let Some(guid) = guid.filter(|_| !node.is_switch()) {
            node.ports[usize::from(port) - 1].guid = guid;
        }
        match self.claims.insert(End { node: index, port }, Claim { line, peer, peer_port, limit })
        {
            Some(first) => Err(format!("port {port} already has a cable, on line {}", first.line)),
            None => Ok(()),
        }
    }

    fn finish(mut self) -> Result<Topology, TopologyError> {
        if self.nodes.is_empty() {
            return Err(TopologyError::Whole("the file has no Switch or Ca line".into()));
        }
        let mut topology = Topology { nodes: mem::take(&mut self.nodes) };
        for (&end, claim) in &self.claims {
            let peer = self.peer(end, claim);
            topology.connect(
                end,
                peer.map_err(|cause| TopologyError::Line { line: claim.line, cause })?,
            );
            if let Some(limit) = claim.limit {
                topology.set_limit(end, limit);
            }
        }
        let checked = topology.check();
        checked.map_err(|(node, cause)| TopologyError::Line { line: self.lines[node], cause })?;
        Ok(topology)
    }

    /// The other end of a cable, if that end tells the same story.
    fn peer(&self, end: End, claim: &Claim<'_>) -> Result<End, String> {
        let (name, port) = (quote(claim.peer), claim.peer_port);
        let node = *self.labels.get(claim.peer).ok_or(format!("no node is declared as {name}"))?;
        let peer = End { node, port };
        match self.claims.get(&peer) {
            _ if peer == end => Err("the port is cabled to itself".into()),
            Some(it) if self.labels.get(it.peer) == Some(&end.node) && it.peer_port == end.port => {
                Ok(peer)
            }
            Some(other) => Err(format!("line {} cables {name}[{port}] elsewhere", other.line)),
            None => Err(format!("{name}, on line {}, lists no port {port}", self.lines[node])),
        }
    }
}

/// A link such as `4xDDR`, after the peer's name in a port's comment. One that is faster than QDR
/// runs at QDR, and one with two lanes on one.
fn link_in(comment: &str) -> Option<Link> {
    comment.rsplit('"').next()?.split_whitespace().find_map(|word| {
        let word = word.to_ascii_uppercase();
        let (lanes, speed) = word.split_once('X')?;
        let width = match lanes {
            "1" | "2" => LinkWidth::X1,
            "4" => LinkWidth::X4,
            "8" => LinkWidth::X8,
            "12" => LinkWidth::X12,
            _ => return None,
        };
        let speed = match speed {
            "SDR" => LinkSpeed::SDR,
            "DDR" => LinkSpeed::DDR,
            _ => LinkSpeed::QDR,
        };
        Some(Link { width, speed })
    })
}

/// The start of outside text, escaped, for a message.
fn quote(text: &str) -> String {
    format!("{:?}", &text[..text.floor_char_boundary(40)])
}

/// What is left of a line. White space may come before anything.
#[derive(Clone, Copy)]
struct Cursor<'a>(&'a str);

impl<'a> Cursor<'a> {
    fn expected(self, what: &str) -> String {
        match self.0.trim() {
            "" => format!("expected {what}, but the line ends"),
            rest => format!("expected {what}, but found {}", quote(rest)),
        }
    }

    fn eat(&mut self, wanted: char) -> bool {
        self.0.trim_start().strip_prefix(wanted).inspect(|rest| self.0 = rest).is_some()
    }

    fn expect(&mut self, wanted: char) -> Result<(), String> {
        if self.eat(wanted) { Ok(()) } else { Err(self.expected(&format!("{wanted:?}"))) }
    }

    fn word(&mut self) -> &'a str {
        let text = self.0.trim_start();
        let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '-');
        let word;
        (word, self.0) = text.split_at(end.unwrap_or(text.len()));
        word
    }

    fn hex(&mut self, bits: u32) -> Result<u64, String> {
        let (start, word) = (*self, self.word().to_ascii_lowercase());
        let value = u64::from_str_radix(word.strip_prefix("0x").unwrap_or(&word), 16).ok();
        let value = value.filter(|value| value.unbounded_shr(bits) == 0);
        value.ok_or_else(|| start.expected(&format!("a hexadecimal number of up to {bits} bits")))
    }

    fn port_number(&mut self) -> Result<u8, String> {
        let start = *self;
        let number = self.word().parse().ok().filter(|number| (1..=254).contains(number));
        number.ok_or_else(|| start.expected("a number from 1 to 254"))
    }

    fn quoted(&mut self) -> Result<&'a str, String> {
        let start = *self;
        let parts = self.eat('"').then(|| self.0.split_once('"')).flatten();
        let text;
        (text, self.0) = parts.ok_or_else(|| start.expected("a node's name in double quotes"))?;
        Ok(text)
    }

    fn port_guid(&mut self) -> Result<Option<Guid>, String> {
        if !self.eat('(') {
            return Ok(None);
        }
        let guid = Guid(self.hex(64)?);
        self.expect(')').map(|()| Some(guid))
    }

    /// `[7]`, perhaps a chassis's `[ext 3]`, and perhaps `(guid)`.
    fn port(&mut self) -> Result<(u8, Option<Guid>), String> {
        self.expect('[')?;
        let number = self.port_number()?;
        self.expect(']')?;
        if let Some((_, rest)) = self.0.strip_prefix("[ext").and_then(|it| it.split_once(']')) {
            self.0 = rest;
        }
        Ok((number, self.port_guid()?))
    }

    /// The rest of the line, which must be empty or a comment.
    fn comment(self) -> Result<&'a str, String> {
        let rest = self.0.trim();
        if rest.is_empty() || rest.starts_with('#') { Ok(rest) } else { Err(self.expected("'#'")) }
    }
}
