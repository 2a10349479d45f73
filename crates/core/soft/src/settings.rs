//! What a software HCA is told in place of a card's flash.

use core::{fmt, str::FromStr};

use ibbus::Status;
use ribs_wire::Guid;

use crate::Result;

/// A node's GUID. Its ports have the next two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeGuid(u64);

impl NodeGuid {
    /// A locally administered EUI-64 with 54 bits that depend on all of `seed`.
    pub fn from_seed(seed: u128) -> Self {
        const ODD: u128 = 0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835;
        const LOCAL: u64 = 2 << 56;

        let stir = |value: u128| (value ^ value >> 64).wrapping_mul(ODD);
        Self(LOCAL | ((stir(stir(seed)) >> 74) as u64) << 2)
    }

    pub fn get(self) -> Guid {
        Guid(self.0)
    }

    pub(crate) fn first_port(self) -> Guid {
        Guid(self.0 + 1)
    }
}

impl fmt::Display for NodeGuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}

/// Sixteen hexadecimal digits, which may follow `0x` and be parted by colons or hyphens.
impl FromStr for NodeGuid {
    type Err = Status;

    fn from_str(text: &str) -> Result<Self, Status> {
        let text = text.trim();
        let text = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
        let digits = text.chars().filter(|digit| !matches!(digit, ':' | '-'));
        let append = |value: u64, digit: char| Some(value << 4 | u64::from(digit.to_digit(16)?));
        let value = digits.clone().try_fold(0, append).filter(|_| digits.count() == 16);
        let has_room_for_ports = |value: &u64| (1..u64::MAX - 2).contains(value);
        value.filter(has_room_for_ports).map(Self).ok_or(Status::INVALID_PARAMETER)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_bit_of_the_seed_reaches_the_bytes_that_end_a_mac_address() {
        let guids = (0..128).map(|bit| NodeGuid::from_seed(1 << bit).0);
        assert!(guids.clone().all(|guid| guid >> 56 == 2 && guid % 4 == 0));
        assert_eq!(guids.map(|guid| guid & 0xff_ffff).collect::<BTreeSet<_>>().len(), 128);
    }

    #[test]
    fn a_guid_is_read_as_tools_print_it() {
        let guid = NodeGuid(0x0002_c902_0000_00a0);
        for text in [&guid.to_string(), "0002:c902:0000:00A0", " 00-02-c9-02-00-00-00-a0\n"] {
            assert_eq!(text.parse(), Ok(guid));
        }
        let short_long = ["", "2c902000000a0", "00002c902000000a0", "+002c902000000a0"];
        for text in short_long.into_iter().chain(["0000000000000000", "fffffffffffffffe"]) {
            assert!(text.parse::<NodeGuid>().is_err(), "{text}");
        }
    }
}
