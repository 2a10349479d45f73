//! Commands, and the descriptors of their buffers.

use core::ops::Range;

use ibbus::verbs::{Direction, Segment};
use ribs_wire::srp::{self, BufferFormat, Cmd, Descriptor, Indirect, IuType, TaskAttribute};
use zerocopy::IntoBytes;

/// The most bytes under one key. A longer buffer is lent in pieces, by an indirect descriptor.
pub const PIECE_SIZE: u32 = 512 << 10;
pub const MAX_PIECES: usize = 2;
pub const MAX_TRANSFER: u32 = PIECE_SIZE * MAX_PIECES as u32;
/// The longest information unit that we send.
pub const MAX_IU: usize = Cmd::SIZE + Indirect::SIZE + MAX_PIECES * Descriptor::SIZE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// As the HCA moves the data: a write goes to the device.
    pub direction: Direction,
    /// From 1 to [`MAX_TRANSFER`].
    pub length: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Command {
    /// Names it in [`Scope::Task`](crate::Scope::Task).
    pub id: usize,
    pub lun: u8,
    pub attribute: TaskAttribute,
    pub cdb: [u8; 16],
    pub transfer: Option<Transfer>,
}

/// A buffer, as the target may reach it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Loan {
    /// One for each of [`pieces`].
    pub pieces: [Descriptor; MAX_PIECES],
    /// If there are several pieces, memory that holds their descriptors.
    pub table: Descriptor,
}

/// The parts of a buffer that get a key each.
pub fn pieces(length: u32) -> impl ExactSizeIterator<Item = Range<u32>> {
    let piece = move |start: u32| start..start.saturating_add(PIECE_SIZE).min(length);
    (0..length.div_ceil(PIECE_SIZE)).map(move |index| piece(index * PIECE_SIZE))
}

/// The parts of `segments` that hold a range of their concatenation.
pub fn clip(segments: &[Segment], range: Range<u32>) -> impl Iterator<Item = Segment> {
    let mut next = 0_u32;
    segments.iter().filter_map(move |segment| {
        let start = next;
        next = next.saturating_add(segment.length);
        let (from, to) = (start.max(range.start), next.min(range.end));
        let address = segment.address.wrapping_add((from - start).into());
        (from < to).then(|| Segment { address, length: to - from, ..*segment })
    })
}

impl Command {
    pub(crate) fn length(&self) -> u32 {
        self.transfer.map_or(0, |transfer| transfer.length)
    }

    pub(crate) fn writes(&self) -> bool {
        self.transfer.is_some_and(|transfer| transfer.direction == Direction::TO_DEVICE)
    }

    /// One without data may, as FORMAT UNIT does, unless it is known not to.
    pub(crate) fn may_change_the_medium(&self) -> bool {
        const TEST_UNIT_READY: u8 = 0x00;
        const VERIFY: [u8; 3] = [0x2f, 0xaf, 0x8f];
        const PRE_FETCH: [u8; 2] = [0x34, 0x90];
        // However late it is, it stores only what a read would give.
        const SYNCHRONIZE_CACHE: [u8; 2] = [0x35, 0x91];
        let [code, ..] = self.cdb;
        let harmless = [&[TEST_UNIT_READY][..], &VERIFY, &PRE_FETCH, &SYNCHRONIZE_CACHE];
        self.writes() || self.transfer.is_none() && !harmless.iter().any(|it| it.contains(&code))
    }

    /// Whether it only asks what logical units there are.
    pub(crate) fn only_identifies(&self) -> bool {
        const INQUIRY: u8 = 0x12;
        const REPORT_LUNS: u8 = 0xa0;
        matches!(self.cdb, [INQUIRY | REPORT_LUNS, ..])
    }

    /// The whole table goes along, since Linux's target cannot fetch one.
    pub(crate) fn encode<'a>(&self, tag: u64, loan: &Loan, room: &'a mut [u8; MAX_IU]) -> &'a [u8] {
        let pieces = loan.pieces.get(..pieces(self.length()).len()).unwrap_or(&loan.pieces);
        let indirect = Indirect::ZERO.with_table(loan.table).with_length(self.length());
        let (format, count, indirect) = match pieces.len() {
            0 => (BufferFormat::NONE, 0, &[][..]),
            1 => (BufferFormat::DIRECT, 0, &[][..]),
            count => (BufferFormat::INDIRECT, count as u8, &indirect.0[..]),
        };
        let header = Cmd::ZERO
            .with_kind(IuType::CMD)
            .with_tag(tag)
            .with_lun(srp::lun(self.lun))
            .with_attribute(self.attribute)
            .with_cdb(self.cdb);
        let header = match self.writes() {
            true => header.with_data_out_format(format).with_data_out_count(count),
            false => header.with_data_in_format(format).with_data_in_count(count),
        };
        let bytes = header.0.iter().chain(indirect).chain(pieces.as_bytes());
        let length = room.iter_mut().zip(bytes).map(|(to, from)| *to = *from).count();
        room.get(..length).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::vec,
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::*;

    fn encoded(direction: Direction, length: u32) -> Vec<u8> {
        let transfer = (length != 0).then_some(Transfer { direction, length });
        let command =
            Command { id: 0, lun: 1, attribute: TaskAttribute::SIMPLE, cdb: [7; 16], transfer };
        let pieces = [Descriptor([1; 16]), Descriptor([2; 16])];
        command.encode(9, &Loan { pieces, table: Descriptor([3; 16]) }, &mut [0; _]).into()
    }

    #[test]
    fn a_buffer_has_no_descriptor_a_direct_one_or_an_indirect_one() {
        let none = encoded(Direction::TO_DEVICE, 0);
        assert_eq!((none.len(), &none[5..8]), (48, &[0, 0, 0][..]));
        let direct = encoded(Direction::FROM_DEVICE, PIECE_SIZE);
        assert_eq!((&direct[5..8], &direct[48..]), (&[0x01, 0, 0][..], &[1; 16][..]));
        let indirect = encoded(Direction::TO_DEVICE, PIECE_SIZE + 1);
        assert_eq!(indirect[5..8], [0x20, 2, 0]);
        assert_eq!(indirect[48..], [&[3; 16][..], &[0, 8, 0, 1], &[1; 16], &[2; 16]].concat());
    }

    proptest! {
        #![proptest_config(Config {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        })]

        #[test]
        fn the_pieces_of_a_buffer_are_all_of_it_in_order(lengths in vec(1..300_000_u32, 1..8)) {
            let segment = |(index, &length): (usize, &u32)| {
                Segment { address: (index as u64) << 32, length, key: 0 }
            };
            let segments: Vec<_> = lengths.iter().enumerate().map(segment).collect();
            let mut joined = Vec::<Segment>::new();
            for range in pieces(lengths.iter().sum()) {
                let parts: Vec<_> = clip(&segments, range.clone()).collect();
                prop_assert_eq!(parts.iter().map(|it| it.length).sum::<u32>(), range.len() as u32);
                for part in parts {
                    match joined.last_mut() {
                        Some(last) if last.address + u64::from(last.length) == part.address => {
                            last.length += part.length;
                        }
                        _ => joined.push(part),
                    }
                }
            }
            prop_assert_eq!(joined, segments);
        }
    }
}
