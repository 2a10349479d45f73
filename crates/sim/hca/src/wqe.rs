//! Rings of work queue entries, and the buffers that the entries describe.

use std::ops::Range;

use ribs_infinihost::{
    mr::Access,
    wqe::{ALIGNMENT, DataSegment, UNIT},
};
use ribs_sim_base::pci::Host;
use zerocopy::{FromBytes, IntoBytes};

use crate::{
    error::{Error, Result, error, require},
    icm::RecordSlot,
    memory::{Memory, Place},
};

/// A ring in a region, and the doorbell record that counts what software has posted to it.
#[derive(Clone, Copy)]
pub(crate) struct Ring {
    /// The key, the PD and the high half of the address.
    region: Place,
    base: u32,
    log_size: u8,
    pub stride: usize,
    record: RecordSlot,
}

impl Ring {
    pub fn new(
        region: Place,
        base: u32,
        log_size: u8,
        log_stride: u8,
        record: RecordSlot,
    ) -> Result<Self> {
        let stride = UNIT << log_stride;
        require!(
            stride >= ALIGNMENT && (base as usize).is_multiple_of(stride),
            Command(BAD_PARAMETER),
            "WQEs of {stride} bytes from {base:#x} on are not aligned"
        );
        Ok(Self { region, base, log_size, stride, record })
    }

    pub fn size(&self) -> u32 {
        1 << self.log_size
    }

    /// The address of the WQE that was posted when the queue's counter had this value.
    pub fn address(&self, counter: u16) -> u32 {
        self.base.wrapping_add(u32::from(counter) % self.size() * self.stride as u32)
    }

    pub fn contains(&self, address: u32) -> bool {
        let offset = address.wrapping_sub(self.base) as usize;
        offset.is_multiple_of(self.stride) && offset / self.stride < self.size() as usize
    }

    /// How many WQEs the doorbell record shows beyond `counter`.
    pub fn posted_beyond(&self, memory: &Memory, host: &mut dyn Host, counter: u16) -> Result<u16> {
        let record = memory.icm.record(host, self.record)?;
        let posted = (record.counter() as u16).wrapping_sub(counter);
        require!(
            u32::from(posted) <= self.size(),
            Garbage,
            "{record:x?} overruns a ring of {} whose next WQE is number {counter:#x}",
            self.size()
        );
        Ok(posted)
    }

    pub fn read_bytes(
        &self,
        memory: &mut Memory,
        host: &mut dyn Host,
        address: u32,
        bytes: &mut [u8],
    ) -> Result {
        let place = self.region.offset(address.into());
        memory.read_bytes(host, place, Access::LOCAL_READ, bytes).map_err(|error| match error {
            Error::Work(_, why) => error!(Violation, "a work queue cannot be read: {why}"),
            other => other,
        })
    }

    pub fn read<T: FromBytes + IntoBytes>(
        &self,
        memory: &mut Memory,
        host: &mut dyn Host,
        address: u32,
    ) -> Result<T> {
        let mut value = T::new_zeroed();
        self.read_bytes(memory, host, address, value.as_mut_bytes())?;
        Ok(value)
    }
}

enum Buffer {
    Inline(Vec<u8>),
    Memory(Place),
}

/// A WQE's gather or scatter list: each buffer, and where in the message it lies.
#[derive(Default)]
pub(crate) struct Buffers(Vec<(Range<u64>, Buffer)>);

impl Buffers {
    pub fn push(&mut self, segment: DataSegment, pd: u32) {
        // The field has no room for 2 GiB, and zero stands for that.
        let length = match segment.byte_count() {
            0 => 1 << 31,
            length => length.into(),
        };
        let place = Place { key: segment.lkey(), pd, address: segment.address() };
        self.append(length, Buffer::Memory(place));
    }

    pub fn push_inline(&mut self, data: &[u8]) {
        self.append(data.len() as u64, Buffer::Inline(data.to_vec()));
    }

    fn append(&mut self, length: u64, buffer: Buffer) {
        self.0.push((self.length()..self.length() + length, buffer));
    }

    pub fn length(&self) -> u64 {
        self.0.last().map_or(0, |(range, _)| range.end)
    }

    pub fn read(
        &self,
        memory: &mut Memory,
        host: &mut dyn Host,
        offset: u64,
        bytes: &mut [u8],
    ) -> Result {
        self.walk(offset, bytes.len(), |buffer, start, part| match buffer {
            Buffer::Memory(place) => {
                memory.read_bytes(host, place.offset(start), Access::LOCAL_READ, &mut bytes[part])
            }
            Buffer::Inline(data) => {
                bytes[part.clone()].copy_from_slice(&data[start as usize..][..part.len()]);
                Ok(())
            }
        })
    }

    pub fn write(
        &self,
        memory: &mut Memory,
        host: &mut dyn Host,
        offset: u64,
        bytes: &[u8],
    ) -> Result {
        self.walk(offset, bytes.len(), |buffer, start, part| match buffer {
            Buffer::Memory(place) => {
                memory.write(host, place.offset(start), Access::LOCAL_WRITE, &bytes[part])
            }
            Buffer::Inline(_) => {
                Err(error!(Work(LOCAL_QP_OPERATION), "inline data cannot be written"))
            }
        })
    }

    /// Calls `transfer` with each buffer that an access touches, the offset in it, and the part of
    /// the access that it takes.
    fn walk(
        &self,
        offset: u64,
        length: usize,
        mut transfer: impl FnMut(&Buffer, u64, Range<usize>) -> Result,
    ) -> Result {
        let (end, room) = (offset + length as u64, self.length());
        require!(end <= room, Work(LOCAL_LENGTH), "{end} bytes do not fit in buffers of {room}");
        let rest = &self.0[self.0.partition_point(|(range, _)| range.end <= offset)..];
        for (range, buffer) in rest.iter().take_while(|(range, _)| range.start < end) {
            let (from, to) = (range.start.max(offset), range.end.min(end));
            if from < to {
                transfer(
                    buffer,
                    from - range.start,
                    (from - offset) as usize..(to - offset) as usize,
                )?;
            }
        }
        Ok(())
    }
}
