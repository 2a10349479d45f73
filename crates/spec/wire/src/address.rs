//! Identifiers and keys (4.1).

use core::{fmt, net::Ipv6Addr};

use crate::field_as;

/// An EUI-64 that names a node or a port.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct Guid(pub u64);
field_as!(Guid: u64);

impl fmt::Display for Guid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#018x}", self.0)
    }
}

impl fmt::Debug for Guid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The global address of a port or a multicast group (4.1.1).
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct Gid(pub [u8; 16]);
field_as!(Gid: [u8; 16]);

impl Gid {
    pub const ZERO: Self = Self([0; 16]);
    /// The link-local subnet prefix, which every port answers to.
    pub const DEFAULT_PREFIX: u64 = 0xfe80 << 48;

    pub const fn new(prefix: u64, guid: Guid) -> Self {
        Self(((prefix as u128) << 64 | guid.0 as u128).to_be_bytes())
    }

    /// The link-local IPv4 broadcast group of a partition (RFC 4391, section 4).
    pub const fn ipoib_broadcast(pkey: u16) -> Self {
        let pkey = (pkey | pkey::FULL_MEMBER) as u64;
        Self::new(0xff12_401b << 32 | pkey << 16, Guid(0xffff_ffff))
    }

    pub const fn prefix(self) -> u64 {
        (u128::from_be_bytes(self.0) >> 64) as u64
    }

    pub const fn guid(self) -> Guid {
        Guid(u128::from_be_bytes(self.0) as u64)
    }

    pub const fn is_multicast(self) -> bool {
        matches!(self.0, [0xff, ..])
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Local identifiers (4.1.3).
pub mod lid {
    pub const FIRST_MULTICAST: u16 = 0xc000;
    /// Accepted by QP0 of whichever port receives it.
    pub const PERMISSIVE: u16 = 0xffff;

    pub const fn is_unicast(lid: u16) -> bool {
        lid != 0 && lid < FIRST_MULTICAST
    }

    pub const fn is_multicast(lid: u16) -> bool {
        lid >= FIRST_MULTICAST && lid != PERMISSIVE
    }
}

/// Partition keys (10.9).
pub mod pkey {
    pub const FULL_MEMBER: u16 = 0x8000;
    /// Full membership of the default partition.
    pub const DEFAULT: u16 = 0xffff;

    /// The key without its membership bit. Partition 0 is invalid.
    pub const fn partition(pkey: u16) -> u16 {
        pkey & !FULL_MEMBER
    }

    /// Whether the holders of two keys may talk: same partition, and one a full member (10.9.3).
    pub const fn matches(a: u16, b: u16) -> bool {
        partition(a) != 0 && partition(a) == partition(b) && (a | b) & FULL_MEMBER != 0
    }
}

/// Well-known queue pair numbers and keys.
pub mod qp {
    /// The subnet management interface.
    pub const SMI: u32 = 0;
    /// The general services interface.
    pub const GSI: u32 = 1;
    pub const GSI_QKEY: u32 = 0x8001_0000;
    /// The destination of every multicast packet.
    pub const MULTICAST: u32 = 0xff_ffff;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_print_as_the_diagnostics_print_them() {
        let gid = Gid::new(Gid::DEFAULT_PREFIX, Guid(0x0002_c902_0000_0011));
        assert_eq!(gid.to_string(), "fe80::2:c902:0:11");
        assert_eq!(gid.guid().to_string(), "0x0002c90200000011");
        assert_eq!(Gid::ipoib_broadcast(0x0012).to_string(), "ff12:401b:8012::ffff:ffff");
    }

    #[test]
    fn limited_members_cannot_talk_to_each_other() {
        assert!(pkey::matches(0x8001, 0x0001));
        assert!(!pkey::matches(0x0001, 0x0001));
        assert!(!pkey::matches(0x8001, 0x8002));
        assert!(!pkey::matches(0x8000, 0x8000));
    }
}
