//! GUIDs and P_Keys, as people and other tools write them.

use std::net::Ipv6Addr;

use ribs_wire::{Gid, Guid, partitions};

/// Hexadecimal digits, bare or after `0x`; bytes or groups of four, parted by colons or hyphens; or
/// a port's GID.
pub fn guid(text: &str) -> Result<Guid, String> {
    let text = text.trim();
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
    let groups: Vec<_> = digits.split([':', '-']).collect();
    // Eight groups are a GID only if they cannot be bytes.
    let width = 16 / groups.len();
    let append = |value: u64, group: &&str| {
        let is_number = group.len() <= width && group.bytes().all(|it| it.is_ascii_hexdigit());
        let group = u64::from_str_radix(group, 16).ok().filter(|_| is_number)?;
        Some(value.unbounded_shl(4 * width as u32) | group)
    };
    let grouped = groups.iter().try_fold(0, append).filter(|_| matches!(groups.len(), 1 | 4 | 8));
    let gid = || text.parse::<Ipv6Addr>().ok().map(|gid| Gid(gid.octets()).guid());
    grouped.map(Guid).or_else(gid).filter(|&guid| guid != Guid(0)).ok_or_else(|| {
        "a GUID is written like 0x0002c90200201d74, 0002:c902:0020:1d74 or 00-02-c9-02-00-20-1d-74"
            .into()
    })
}

/// With the membership bit.
pub fn pkey(text: &str) -> Result<u16, String> {
    partitions::parse_pkey(text.trim()).map_err(|fault| fault.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guid_is_read_as_tools_print_it() {
        for text in [
            "0x0002c90200201d74",
            "0X2C90200201D74",
            " 2c90200201d74\n",
            "0002:c902:0020:1d74",
            "2:c902:20:1d74",
            "00:02:c9:02:00:20:1d:74",
            "00-02-C9-02-00-20-1D-74",
            "fe80::2:c902:20:1d74",
            "fe80:0000:0000:0000:0002:c902:0020:1d74",
        ] {
            assert_eq!(guid(text), Ok(Guid(0x0002_c902_0020_1d74)), "{text}");
        }
        let many = "1:".repeat(20);
        for text in
            ["", "0x", "0", "+2c9", "10002c90200201d74", "2:c902:20", "1:2:3:12345", "é", &many]
        {
            assert!(guid(text).is_err(), "{text}");
        }
    }
}
