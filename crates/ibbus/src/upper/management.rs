//! Management datagrams, their agents, and the subnet administrator's tables.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Bytes, Patience};
use crate::verbs::AddressVector;

/// The longest MAD that RMPP sends or receives, in bytes with its headers.
pub const MAX_MAD_SIZE: usize = 1048576;

/// A MAD to send. Subnet management classes go out on QP0, all others on QP1.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct MadRequest<'a> {
    /// In network order: the common header, any RMPP header, the class's header, and the data. It
    /// goes by RMPP, whose header ibbus fills in, if it is longer than 256 bytes or its RMPP header
    /// says Active; otherwise it is padded with zeros. What arrives has the same form.
    ///
    /// A request goes under a transaction ID of ibbus's, and its response is given this one back.
    pub mad: Bytes<'a>,
    /// The local port and the destination.
    pub address: AddressVector,
    /// The destination's QP, or zero for the special QP of the class.
    pub qpn: u32,
    /// How long to wait for the response, and for each of RMPP's acknowledgements. A response by
    /// RMPP that has begun is waited for until it stalls for 10 s.
    pub patience: Patience,
}

/// A management class to serve. ibbus and the HCA keep performance, baseboard and communication
/// management for themselves. The agent of class 0x01 is the port's subnet manager, and gets only
/// traps and requests for SMInfo, by either kind of route.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct AgentRequest {
    /// The local port.
    pub port: u16,
    /// The management class.
    pub management_class: u8,
    /// Its version.
    pub class_version: u8,
    /// The vendor's OUI for classes 0x30 to 0x4f, and otherwise zero.
    pub oui: u32,
}

/// A request that came to an agent.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct MadArrival<'a> {
    /// In the form of [`MadRequest::mad`].
    pub mad: Bytes<'a>,
    /// Where the response goes.
    pub address: AddressVector,
    /// The QP that the response goes to.
    pub qpn: u32,
}

/// A question to the subnet administrator for all records of one kind that match (IBA 15.4.5).
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct TableRequest<'a> {
    /// The local port.
    pub port: u16,
    /// The kind of record, such as 0x11 for NodeRecord.
    pub attribute: u16,
    /// The attribute modifier; zero for most records.
    pub modifier: u32,
    /// The fields of `record` that must match.
    pub component_mask: u64,
    /// In network order. Up to 200 bytes, which are padded with zeros.
    pub record: Bytes<'a>,
    /// How long to wait for the answer to begin.
    pub patience: Patience,
}

/// The subnet administrator's records.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Table<'a> {
    /// A whole number of records, in network order; perhaps none.
    pub bytes: Bytes<'a>,
    /// The distance between records, in bytes. Not zero.
    pub stride: usize,
}

impl<'a> Table<'a> {
    /// Each record, with its padding.
    pub fn records(&self) -> impl ExactSizeIterator<Item = &'a [u8]> + use<'a> {
        self.bytes.get().chunks_exact(self.stride.max(1))
    }
}
