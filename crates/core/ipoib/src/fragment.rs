//! IPv4 fragmentation (RFC 791), for a link whose MTU is smaller than the host was told.

use core::ops::Range;

use ribs_wire::ipoib::Ipv4Header;
use zerocopy::FromBytes;

/// One fragment of a packet: a header, then some of the packet's bytes.
#[derive(Debug, PartialEq, Eq)]
pub struct Fragment {
    pub header_size: usize,
    /// Counted from the start of the packet.
    pub data: Range<usize>,
    /// The `done` of the next fragment, if there is one.
    pub next: Option<usize>,
}

impl Fragment {
    /// The largest IPv4 header.
    pub const MAX_HEADER: usize = 60;

    /// Turns `header`, which begins with a copy of the packet's, into that of the fragment that
    /// follows `done` bytes of data and fits `mtu`. `None` if the header makes no sense.
    ///
    /// Don't Fragment is overridden, since the host would otherwise never learn why its packets
    /// vanish. Every fragment keeps all the options.
    pub fn cut(header: &mut [u8], done: usize, mtu: usize) -> Option<Self> {
        let header_size = Ipv4Header::ref_from_prefix(header).ok()?.0.size();
        let header = header.get_mut(..header_size)?;
        let (ip, _options) = Ipv4Header::mut_from_prefix(header).ok()?;

        let left = usize::from(ip.total_length.get()).checked_sub(header_size + done)?;
        let room = Some(mtu.checked_sub(header_size)? & !7).filter(|&room| room > 0)?;
        let size = left.min(room);
        let next = (size < left).then_some(done + size);

        let offset = (ip.fragment.get() & Ipv4Header::FRAGMENT_OFFSET) + (done / 8) as u16;
        if offset > Ipv4Header::FRAGMENT_OFFSET {
            return None;
        }
        let more = if next.is_some() { u16::MAX } else { ip.fragment.get() };
        ip.fragment.set(more & Ipv4Header::MORE_FRAGMENTS | offset);
        ip.total_length.set((header_size + size) as u16);
        ip.checksum.set(0);
        let sum = checksum(header);
        Ipv4Header::mut_from_prefix(header).ok()?.0.checksum.set(sum);

        let start = header_size + done;
        Some(Self { header_size, data: start..start + size, next })
    }
}

/// RFC 1071.
fn checksum(header: &[u8]) -> u16 {
    let words = header.as_chunks().0.iter().map(|&word| u16::from_be_bytes(word));
    !words.fold(0, |sum: u16, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    })
}
