//! How sizes and speeds are encoded (14.2.5.6, 15.2.5.16).

use core::fmt;

use crate::open_enum;

open_enum! {
    /// The largest payload of a packet. Codes are ordered as their sizes are.
    pub enum Mtu: u8 { B256 = 1, B512 = 2, B1024 = 3, B2048 = 4, B4096 = 5 }

    /// One width, or in the supported and enabled fields of `PortInfo` the sum of several.
    pub enum LinkWidth: u8 { X1 = 1, X4 = 2, X8 = 4, X12 = 8 }

    /// One lane speed, or in the supported and enabled fields of `PortInfo` the sum of several.
    pub enum LinkSpeed: u8 { SDR = 1, DDR = 2, QDR = 4 }

    /// A signalling rate in Gb/s. Codes are not ordered by speed: compare [`Rate::mbps`].
    pub enum Rate: u8 {
        G2_5 = 2, G10 = 3, G30 = 4, G5 = 5, G20 = 6, G40 = 7, G60 = 8, G80 = 9, G120 = 10,
    }
}

impl Mtu {
    pub const fn bytes(self) -> Option<u16> {
        match self.0 {
            1..=5 => Some(128 << self.0),
            _ => None,
        }
    }

    pub fn from_bytes(bytes: u16) -> Option<Self> {
        (1..=5).map(Self).find(|mtu| mtu.bytes() == Some(bytes))
    }
}

impl LinkWidth {
    pub const fn lanes(self) -> Option<u32> {
        match self {
            Self::X1 => Some(1),
            Self::X4 => Some(4),
            Self::X8 => Some(8),
            Self::X12 => Some(12),
            _ => None,
        }
    }
}

impl LinkSpeed {
    /// The signalling rate of one lane.
    pub const fn mbps(self) -> Option<u32> {
        match self {
            Self::SDR => Some(2_500),
            Self::DDR => Some(5_000),
            Self::QDR => Some(10_000),
            _ => None,
        }
    }
}

/// Mb/s for each code from 2 on. Codes past 10 come from later releases; a newer subnet reports
/// them for its own links and groups.
const RATES: [u32; 21] = [
    2_500, 10_000, 30_000, 5_000, 20_000, 40_000, 60_000, 80_000, 120_000, 14_000, 56_000, 112_000,
    168_000, 25_000, 100_000, 200_000, 300_000, 28_000, 50_000, 400_000, 600_000,
];

impl Rate {
    pub fn mbps(self) -> Option<u32> {
        RATES.get(usize::from(self.0).checked_sub(2)?).copied()
    }

    pub fn from_mbps(mbps: u32) -> Option<Self> {
        (2..).zip(RATES).find(|&(_, rate)| rate == mbps).map(|(code, _)| Self(code))
    }

    pub fn of_link(width: LinkWidth, speed: LinkSpeed) -> Option<Self> {
        Self::from_mbps(width.lanes()? * speed.mbps()?)
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.mbps() {
            Some(mbps) if mbps % 1000 == 0 => write!(f, "{} Gb/s", mbps / 1000),
            Some(mbps) => write!(f, "{}.{} Gb/s", mbps / 1000, mbps % 1000 / 100),
            None => write!(f, "rate code {}", self.0),
        }
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.bytes() {
            Some(bytes) => write!(f, "{bytes} bytes"),
            None => write!(f, "MTU code {}", self.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_and_sizes_decode() {
        assert_eq!(Rate::of_link(LinkWidth::X4, LinkSpeed::DDR), Some(Rate::G20));
        assert_eq!(Rate::of_link(LinkWidth::X12, LinkSpeed::QDR), Some(Rate::G120));
        assert_eq!(Rate::of_link(LinkWidth(3), LinkSpeed::SDR), None);
        assert_eq!(Rate::G2_5.to_string(), "2.5 Gb/s");
        assert_eq!(Rate(1).to_string(), "rate code 1");
        assert_eq!(Mtu::B2048.to_string(), "2048 bytes");
        assert_eq!(Mtu::from_bytes(4096), Some(Mtu::B4096));
        assert_eq!(Mtu(6).bytes(), None);
    }
}
