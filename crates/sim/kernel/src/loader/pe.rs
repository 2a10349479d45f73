//! Turns a PE file into runnable memory.

use std::ops::Range;

use memmap2::{MmapMut, MmapRaw};
use object::{
    LittleEndian as LE,
    pe::{self, ImageLoadConfigDirectory64, ImageNtHeaders64, ImageSectionHeader},
    read::pe::{Import, PeFile64},
};

use crate::{Export, abi::PAGE_SIZE, ke, mm::protect};

const MAX_IMAGE_SIZE: usize = 256 << 20;

/// Why an image was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LoadError {
    #[error("it is not a valid 64-bit PE image: {0}")]
    Malformed(String),
    #[error("it is not an x64 kernel driver")]
    NotDriver,
    #[error("it cannot be relocated")]
    NotRelocatable,
    #[error("its section {0} is both writable and executable")]
    WritableCode(String),
    #[error("it imports what the simulated kernel does not provide: {}", .0.join(", "))]
    Imports(Vec<String>),
}

impl From<object::Error> for LoadError {
    fn from(error: object::Error) -> Self {
        Self::Malformed(error.to_string())
    }
}

fn malformed(cause: &str) -> LoadError {
    LoadError::Malformed(cause.into())
}

/// Maps, relocates, binds and protects an image, and gives the offset of its entry point.
pub(super) fn map(data: &[u8], cookie: u64) -> Result<(MmapRaw, usize), LoadError> {
    let file = PeFile64::parse(data)?;
    let ImageNtHeaders64 { file_header, optional_header: header, .. } = file.nt_headers();
    if file_header.machine.get(LE) != pe::IMAGE_FILE_MACHINE_AMD64
        || header.subsystem.get(LE) != pe::IMAGE_SUBSYSTEM_NATIVE
    {
        return Err(LoadError::NotDriver);
    }
    if file_header.characteristics.get(LE).contains(pe::IMAGE_FILE_RELOCS_STRIPPED) {
        return Err(LoadError::NotRelocatable);
    }
    let size = (header.size_of_image.get(LE) as usize).next_multiple_of(PAGE_SIZE);
    if !(1..=MAX_IMAGE_SIZE).contains(&size) {
        return Err(malformed("its size in memory is zero or over 256 MiB"));
    }
    let mut memory = MmapMut::map_anon(size).expect("out of address space");

    let headers = data.get(..header.size_of_headers.get(LE) as usize);
    let headers = headers.ok_or_else(|| malformed("the headers are cut short"))?;
    at(&mut memory, 0, headers.len())?.copy_from_slice(headers);
    let mut protections = Vec::new();
    for section in file.section_table().iter() {
        let (range, contents) = (pages(section)?, section.pe_data(data)?);
        at(&mut memory, range.start, range.len())?[..contents.len()].copy_from_slice(contents);
        protections.push((range, protection(section)?));
    }
    let entry_point = header.address_of_entry_point.get(LE) as usize;
    let is_code = |(range, protection): &(Range<_>, _)| {
        range.contains(&entry_point) && protection & libc::PROT_EXEC != 0
    };
    if !protections.iter().any(is_code) {
        return Err(malformed("the entry point is not in code"));
    }

    let preferred = header.image_base.get(LE);
    relocate(&file, &mut memory, preferred)?;
    bind(&file, &mut memory)?;
    if let Some(address) = cookie_address(&file)? {
        *word(&mut memory, address.wrapping_sub(preferred) as usize)? = cookie.to_le_bytes();
    }

    let memory = MmapRaw::from(memory);
    protect(&memory, 0..size, libc::PROT_READ);
    protections.into_iter().for_each(|(range, protection)| protect(&memory, range, protection));
    Ok((memory, entry_point))
}

fn at(memory: &mut [u8], offset: usize, length: usize) -> Result<&mut [u8], LoadError> {
    let bytes = memory.get_mut(offset..).and_then(|rest| rest.get_mut(..length));
    bytes.ok_or_else(|| malformed("an address lies outside the image"))
}

fn word(memory: &mut [u8], offset: usize) -> Result<&mut [u8; 8], LoadError> {
    Ok(at(memory, offset, 8)?.try_into().expect("8 bytes were asked for"))
}

fn pages(section: &ImageSectionHeader) -> Result<Range<usize>, LoadError> {
    let (start, size) = section.pe_address_range();
    let (start, size) = (start as usize, size as usize);
    if start % PAGE_SIZE != 0 {
        return Err(malformed("a section does not start a page"));
    }
    Ok(start..start + size.next_multiple_of(PAGE_SIZE))
}

fn protection(section: &ImageSectionHeader) -> Result<i32, LoadError> {
    let has = |flag| section.characteristics.get(LE).contains(flag);
    match (has(pe::IMAGE_SCN_MEM_WRITE), has(pe::IMAGE_SCN_MEM_EXECUTE)) {
        (true, true) => Err(LoadError::WritableCode(section.raw_name().escape_ascii().to_string())),
        (true, false) => Ok(libc::PROT_READ | libc::PROT_WRITE),
        (false, true) => Ok(libc::PROT_READ | libc::PROT_EXEC),
        (false, false) => Ok(libc::PROT_READ),
    }
}

fn relocate(file: &PeFile64<'_>, memory: &mut [u8], preferred: u64) -> Result<(), LoadError> {
    let distance = (memory.as_ptr().addr() as u64).wrapping_sub(preferred);
    let blocks = file.data_directories().relocation_blocks(file.data(), &file.section_table())?;
    for block in blocks.into_iter().flatten() {
        for relocation in block? {
            if relocation.typ != pe::IMAGE_REL_BASED_DIR64 {
                return Err(LoadError::NotRelocatable);
            }
            let word = word(memory, relocation.virtual_address as usize)?;
            *word = u64::from_le_bytes(*word).wrapping_add(distance).to_le_bytes();
        }
    }
    Ok(())
}

fn bind(file: &PeFile64<'_>, memory: &mut [u8]) -> Result<(), LoadError> {
    let Some(table) = file.import_table()? else { return Ok(()) };
    let mut missing = Vec::new();
    for descriptor in table.descriptors()? {
        let descriptor = descriptor?;
        let module = table.name(descriptor.name.get(LE))?.escape_ascii().to_string();
        let (names, addresses) = (&descriptor.original_first_thunk, descriptor.first_thunk.get(LE));
        let mut thunks =
            table.thunks(if names.get(LE) == 0 { addresses } else { names.get(LE) })?;
        let mut offset = addresses as usize;
        while let Some(thunk) = thunks.next::<ImageNtHeaders64>()? {
            let name = match table.import::<ImageNtHeaders64>(thunk)? {
                Import::Name(_, name) => name.escape_ascii().to_string(),
                Import::Ordinal(ordinal) => format!("#{ordinal}"),
            };
            match resolve(&module, &name) {
                Some(address) => *word(memory, offset)? = address.to_le_bytes(),
                None => missing.push(format!("{module}!{name}")),
            }
            offset += 8;
        }
    }
    if missing.is_empty() { Ok(()) } else { Err(LoadError::Imports(missing)) }
}

fn resolve(module: &str, name: &str) -> Option<usize> {
    if module.eq_ignore_ascii_case("ntoskrnl.exe") && name == "PsThreadType" {
        return Some((&raw const ke::THREAD_TYPE).addr());
    }
    let matches =
        |export: &&Export| export.name == name && export.module.eq_ignore_ascii_case(module);
    Export::all().find(matches).map(|export| export.thunk as usize)
}

/// Where the stack cookie is, relative to the preferred base.
fn cookie_address(file: &PeFile64<'_>) -> Result<Option<u64>, LoadError> {
    let Some(directory) = file.data_directory(pe::IMAGE_DIRECTORY_ENTRY_LOAD_CONFIG) else {
        return Ok(None);
    };
    let config = directory.data(file.data(), &file.section_table())?;
    let field = config.get(std::mem::offset_of!(ImageLoadConfigDirectory64, security_cookie)..);
    let address = field.and_then(<[u8]>::first_chunk).map(|bytes| u64::from_le_bytes(*bytes));
    Ok(address.filter(|&address| address != 0))
}
