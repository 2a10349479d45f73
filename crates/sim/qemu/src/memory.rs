//! A guest's memory, through the files that QEMU shares.

use std::{fs::File, io, os::unix::fs::FileExt};

/// Guest addresses from `address` on lie in `file` from `offset` on.
pub(crate) struct Region {
    pub address: u64,
    pub size: u64,
    pub file: File,
    pub offset: u64,
}

#[derive(Default)]
pub(crate) struct Memory(pub Vec<Region>);

impl Memory {
    pub fn read(&self, address: u64, data: &mut [u8]) -> io::Result<()> {
        let (file, offset) = self.locate(address, data.len())?;
        file.read_exact_at(data, offset)
    }

    pub fn write(&self, address: u64, data: &[u8]) -> io::Result<()> {
        let (file, offset) = self.locate(address, data.len())?;
        file.write_all_at(data, offset)
    }

    fn locate(&self, address: u64, length: usize) -> io::Result<(&File, u64)> {
        let found = self.0.iter().find_map(|region| {
            let start = address.checked_sub(region.address)?;
            (start.checked_add(length as u64)? <= region.size)
                .then(|| (&region.file, region.offset + start))
        });
        found.ok_or_else(|| {
            io::Error::other(format!(
                "the guest has no memory for {length} bytes of DMA at {address:#x}"
            ))
        })
    }
}
