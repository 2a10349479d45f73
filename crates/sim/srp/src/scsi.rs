//! The few commands of a disk (SPC-3, SBC-2).

use std::ops::Range;

pub const BLOCK_SIZE: usize = 512;
pub(crate) const CHECK_CONDITION: u8 = 2;

const TEST_UNIT_READY: u8 = 0x00;
const INQUIRY: u8 = 0x12;
const READ_10: u8 = 0x28;
const WRITE_10: u8 = 0x2a;
const REPORT_LUNS: u8 = 0xa0;

// Additional sense codes.
const INVALID_OPERATION_CODE: u8 = 0x20;
const BLOCK_OUT_OF_RANGE: u8 = 0x21;
const NO_SUCH_UNIT: u8 = 0x25;

pub(crate) enum Plan {
    Give(Vec<u8>),
    /// These bytes of the disk.
    Take(Range<usize>),
    /// With this sense data.
    Fail(Vec<u8>),
}

pub(crate) fn plan(disks: &[Vec<u8>], lun: usize, cdb: &[u8; 16]) -> Plan {
    let number =
        |at: Range<usize>| cdb[at].iter().fold(0, |sum, &byte| sum << 8 | usize::from(byte));
    let limited = |mut data: Vec<u8>, allocation_length| {
        data.truncate(allocation_length);
        Plan::Give(data)
    };
    match (cdb[0], disks.get(lun)) {
        (REPORT_LUNS, _) => {
            let header = ((8 * disks.len() as u64) << 32).to_be_bytes();
            let luns =
                (0..disks.len()).flat_map(|lun| ribs_wire::srp::lun(lun as u8).to_be_bytes());
            limited(header.into_iter().chain(luns).collect(), number(6..10))
        }
        (INQUIRY, disk) => {
            let header = [if disk.is_some() { 0 } else { 0x7f }, 0, 5, 2, 31, 0, 0, 2];
            limited([&header[..], b"ribs    Simulated disk  1   "].concat(), number(3..5))
        }
        (_, None) => illegal_request(NO_SUCH_UNIT),
        (TEST_UNIT_READY, _) => Plan::Give(Vec::new()),
        (code @ (READ_10 | WRITE_10), Some(disk)) => {
            let range = number(2..6) * BLOCK_SIZE..(number(2..6) + number(7..9)) * BLOCK_SIZE;
            match disk.get(range.clone()) {
                None => illegal_request(BLOCK_OUT_OF_RANGE),
                Some(data) if code == READ_10 || data.is_empty() => Plan::Give(data.into()),
                Some(_) => Plan::Take(range),
            }
        }
        _ => illegal_request(INVALID_OPERATION_CODE),
    }
}

/// Longer than a class driver has room for, as Linux's is.
fn illegal_request(code: u8) -> Plan {
    let mut sense = vec![0; 96];
    (sense[0], sense[2], sense[7], sense[12]) = (0x70, 5, 10, code);
    Plan::Fail(sense)
}
