//! Services that are named by IP address and port, as Linux's `rdma_cm` names them (IBA Annex A11).

use core::net::{IpAddr, Ipv4Addr, SocketAddr};

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The service ID of an IP port is this, plus the protocol times 65,536, plus the port.
pub const IP_SERVICE_BASE: u64 = 0x0100_0000;

open_enum! {
    /// Whose port numbers a service uses.
    IpProtocol(u8) {
        /// For connections: Linux's `RDMA_PS_TCP`.
        TCP = 6,
        /// For datagram services: Linux's `RDMA_PS_UDP`.
        UDP = 17,
    }
}

impl IpProtocol {
    /// The service ID of one of its ports.
    pub const fn service_id(self, port: u16) -> u64 {
        IP_SERVICE_BASE | (self.0 as u64) << 16 | port as u64
    }
}

/// The addresses with which a request to an IP port begins, as they go on the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct IpHeader {
    /// Zero.
    pub version: u8,
    /// 0x40 for IPv4 and 0x60 for IPv6.
    pub ip_version: u8,
    /// The requester's port, in network order.
    pub source_port: [u8; 2],
    /// The requester's address. An IPv4 address is the last four bytes, after zeros.
    pub source: [u8; 16],
    /// The listener's address, likewise.
    pub destination: [u8; 16],
}

impl IpHeader {
    /// `None` if the addresses are not of one IP version.
    pub fn new(source: SocketAddr, destination: IpAddr) -> Option<Self> {
        let octets = |address| match address {
            IpAddr::V4(address) => address.to_ipv6_compatible().octets(),
            IpAddr::V6(address) => address.octets(),
        };
        (source.is_ipv4() == destination.is_ipv4()).then(|| Self {
            version: 0,
            ip_version: if source.is_ipv4() { 0x40 } else { 0x60 },
            source_port: source.port().to_be_bytes(),
            source: octets(source.ip()),
            destination: octets(destination),
        })
    }

    /// The requester's address and port.
    pub fn source(&self) -> SocketAddr {
        SocketAddr::new(self.address(self.source), u16::from_be_bytes(self.source_port))
    }

    /// The address that the requester asked for. ibbus does not know whether that is this machine's.
    pub fn destination(&self) -> IpAddr {
        self.address(self.destination)
    }

    fn address(&self, octets: [u8; 16]) -> IpAddr {
        let [.., a, b, c, d] = octets;
        if self.ip_version >> 4 == 4 { Ipv4Addr::new(a, b, c, d).into() } else { octets.into() }
    }
}
