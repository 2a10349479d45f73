//! What a sweep asks, how that is put to the upper edge, and what can be wrong with an answer.

use alloc::collections::TryReserveError;

use ibbus::{
    Status,
    upper::{Client, MadRequest, Path, PathRequest, Patience, Table, TableRequest},
    verbs::AddressVector,
};
use ribs_wire::{
    Gid,
    dm::DmMad,
    mad::{Attribute, AttributeId, ClassPortInfo, Mad, MadStatus, Method},
    pkey,
    records::{NodeMask, NodeRecord, PortInfoMask, PortInfoRecord},
    sa::SaMad,
    smp::{PortCapabilities, PortInfo},
};
use zerocopy::{FromBytes, IntoBytes};

/// An administrator that serves a large subnet is slower than a unit.
const ADMINISTRATOR_TIMEOUT_MS: u32 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Question {
    /// The administrator's `ClassPortInfo`.
    Administrator,
    /// The records of the ports that offer device management or, unless `filtered`, of all ports.
    Ports { filtered: bool },
    /// The record of the node that has this LID.
    Node(u16),
    /// The path to a port, in the default partition.
    Path(Gid),
    /// An attribute of device management.
    Unit { address: AddressVector, attribute: AttributeId, modifier: u32 },
}

/// A question that must get exactly one [`Discovery::answer`](crate::Discovery::answer).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Query {
    pub token: u64,
    /// The local port.
    pub port: u16,
    pub question: Question,
}

#[derive(Clone, Copy, Debug)]
pub enum Answer<'a> {
    Mad(&'a [u8]),
    Table(&'a Table<'a>),
    Path(&'a Path),
}

impl Query {
    /// If this fails, the failure is the answer.
    pub fn ask(&self, client: &Client, of_units: Patience) -> ibbus::Result {
        let Self { token, port, question } = *self;
        let timeout_ms = of_units.timeout_ms.max(ADMINISTRATOR_TIMEOUT_MS);
        let patience = Patience { timeout_ms, ..of_units };
        let table = |attribute: AttributeId, modifier, component_mask, record: &[u8]| {
            let (attribute, record) = (attribute.0, record.into());
            let request =
                TableRequest { port, attribute, modifier, component_mask, record, patience };
            client.query_table(token, &request)
        };
        let send = |mad: &[u8], address, patience| {
            client.send_mad(token, &MadRequest { mad: mad.into(), address, qpn: 0, patience })
        };
        match question {
            Question::Administrator => {
                let local = client.query_port(port)?;
                let pkey = client.find_pkey(port, pkey::DEFAULT).map_or(0, |entry| entry.pkey);
                let (dlid, sl) = (local.sm_lid, local.sm_sl);
                if local.state != ibbus::upper::PortState::ACTIVE {
                    return Err(Status::PORT_NOT_ACTIVE);
                }
                let mad = SaMad::request(Method::GET, 0, &ClassPortInfo::ZERO);
                let address = AddressVector { port, dlid, sl, pkey, ..Default::default() };
                send(mad.as_bytes(), address, patience)
            }
            Question::Ports { filtered: false } => table(PortInfoRecord::ID, 0, 0, &[]),
            Question::Ports { filtered: true } => {
                let info = PortInfo::ZERO.with_capability_mask(PortCapabilities::DEVICE_MANAGEMENT);
                table(
                    PortInfoRecord::ID,
                    PortInfoRecord::MATCH_CAPABILITY_BITS,
                    PortInfoMask::CAPABILITY_MASK.bits(),
                    &PortInfoRecord::ZERO.with_info(info).0,
                )
            }
            Question::Node(lid) => {
                table(NodeRecord::ID, 0, NodeMask::LID.bits(), &NodeRecord::ZERO.with_lid(lid).0)
            }
            Question::Path(Gid(dgid)) => {
                let pkey = pkey::DEFAULT;
                let request = PathRequest { port, pkey, dgid, patience, ..Default::default() };
                client.query_path(token, &request)
            }
            Question::Unit { address, attribute, modifier } => {
                send(DmMad::get(attribute, modifier).as_bytes(), address, of_units)
            }
        }
    }
}

/// Why a sweep has learnt less than it asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Trouble {
    #[error("{0}")]
    Failed(#[from] Status),
    #[error("it refuses, with status {:#06x}", .0.0)]
    Refused(MadStatus),
    #[error("its answer is not to the question")]
    Mismatched,
    #[error("its records are too short")]
    ShortRecords,
    #[error("a GUID is zero, or is given twice")]
    BadGuid,
    #[error("only the first {0} {1} are used")]
    TooMany(usize, &'static str),
}

impl From<TryReserveError> for Trouble {
    fn from(error: TryReserveError) -> Self {
        Self::Failed(error.into())
    }
}

impl<'a> Answer<'a> {
    /// A successful response about this attribute.
    pub(crate) fn mad(self, attribute: AttributeId, modifier: u32) -> Result<&'a Mad, Trouble> {
        let Self::Mad(bytes) = self else { return Err(Trouble::Mismatched) };
        let mad = Mad::ref_from_bytes(bytes).map_err(|_| Trouble::Mismatched)?;
        let header = mad.header;
        if (header.attribute_id(), header.attribute_modifier()) != (attribute, modifier) {
            Err(Trouble::Mismatched)
        } else if header.status() != MadStatus::OK {
            Err(Trouble::Refused(header.status()))
        } else {
            Ok(mad)
        }
    }

    pub(crate) fn records<R: FromBytes>(
        self,
    ) -> Result<impl Iterator<Item = R> + use<'a, R>, Trouble> {
        let Self::Table(table) = self else { return Err(Trouble::Mismatched) };
        if table.stride < size_of::<R>() && !table.bytes.get().is_empty() {
            return Err(Trouble::ShortRecords);
        }
        Ok(table.records().filter_map(|bytes| Some(R::read_from_prefix(bytes).ok()?.0)))
    }
}
