//! Walks and names the frames of a thread.

use std::{fs::File, ops::Range};

use object::{pe::IMAGE_DIRECTORY_ENTRY_EXCEPTION, read::pe::PeFile64};
use pdb_addr2line::{ContextPdbData, pdb::PDB};
use pe_unwind_info::x86_64::{FunctionTableEntries, Register, UnwindState, XmmRegister};

use super::{Image, ImageId};
use crate::{
    Kernel,
    sched::{Frame, Site, Thread},
};

/// Bounds the report of a runaway recursion.
const MAX_FRAMES: usize = 64;

struct Registers {
    values: [u64; 16],
    stack: Range<usize>,
}

impl UnwindState for Registers {
    fn read_register(&mut self, register: Register) -> u64 {
        self.values[register as usize]
    }

    fn read_stack(&mut self, address: u64) -> Option<u64> {
        let readable = (self.stack.start..=self.stack.end - 8).contains(&(address as usize));
        // SAFETY: the address is in the stack of a live thread.
        readable.then(|| unsafe { (address as *const u64).read_unaligned() })
    }

    fn write_register(&mut self, register: Register, value: u64) {
        self.values[register as usize] = value;
    }

    fn write_xmm_register(&mut self, _: XmmRegister, _: u128) {}
}

impl Kernel {
    /// One line for each frame, innermost first, and last the thread's name.
    pub(crate) fn stack_of(&self, thread: &Thread) -> Vec<String> {
        let mut lines = Vec::new();
        for frame in thread.frames.borrow().iter().rev() {
            match *frame {
                Frame::Call { what, routine, .. } => {
                    lines.push(format!("{what} of {}", self.image(self.image_at(routine)).name));
                }
                Frame::Export { name, site } => {
                    lines.push(name.into());
                    self.walk(thread, site, true, &mut lines);
                }
                Frame::Trap(site) => self.walk(thread, site, false, &mut lines),
            }
        }
        let (cpu, irql) = (thread.cpu.get(), thread.irql.get());
        lines.push(format!("'{}' on CPU {cpu} at IRQL {irql}", thread.name));
        lines
    }

    /// The image and offset of each frame that is a driver's, innermost first.
    pub(crate) fn driver_frames(&self, thread: &Thread) -> Vec<(ImageId, u32)> {
        let follow = |frame: &Frame| match *frame {
            Frame::Call { .. } => Vec::new(),
            Frame::Export { site, .. } => self.follow(thread, site, true),
            Frame::Trap(site) => self.follow(thread, site, false),
        };
        thread.frames.borrow().iter().rev().flat_map(follow).collect()
    }

    fn walk(&self, thread: &Thread, site: Site, returning: bool, lines: &mut Vec<String>) {
        for run in self.follow(thread, site, returning).chunk_by(|a, b| a.0 == b.0) {
            self.image(run[0].0).describe(run.iter().map(|&(_, offset)| offset), lines);
        }
    }

    /// Follows drivers' frames from `site`, which `returning` says is a return address.
    fn follow(&self, thread: &Thread, site: Site, mut returning: bool) -> Vec<(ImageId, u32)> {
        let mut registers = Registers { values: [0; 16], stack: thread.stack.clone() };
        registers.write_register(Register::RSP, site.rsp as u64);
        registers.write_register(Register::RBP, site.rbp as u64);
        let mut rip = site.rip;
        let mut offsets = Vec::new();
        while offsets.len() < MAX_FRAMES && self.image_at(rip) != ImageId::HOST {
            let (id, image) = (self.image_at(rip), self.image(self.image_at(rip)));
            let offset = (rip - image.base()) as u32;
            // A return address may belong to the next line, or even the next function.
            offsets.push((id, offset.saturating_sub(returning.into())));
            rip = image.unwind(&mut registers, offset, returning).unwrap_or(0) as usize;
            returning = true;
        }
        offsets
    }
}

impl Image {
    /// Moves `registers` to the caller's frame, and gives the return address.
    fn unwind(&self, registers: &mut Registers, offset: u32, returning: bool) -> Option<u64> {
        let data = self.file.as_slice();
        let file = PeFile64::parse(data).ok()?;
        let sections = file.section_table();
        let table = file.data_directory(IMAGE_DIRECTORY_ENTRY_EXCEPTION);
        let table = table.and_then(|table| table.data(data, &sections).ok()).unwrap_or_default();
        let table = FunctionTableEntries::parse(table);
        let past_end = returning && table.lookup(offset).is_none_or(|f| f.begin_address == offset);
        let offset = offset.saturating_sub(past_end.into());
        table.unwind_frame(registers, move |offset| sections.pe_data_at(data, offset), offset)
    }

    /// Adds a line for each offset, and for each function that is inlined there.
    fn describe(&self, offsets: impl Iterator<Item = u32>, lines: &mut Vec<String>) {
        let symbols = self.symbols();
        let context = symbols.as_ref().and_then(|symbols| symbols.make_context().ok());
        for offset in offsets {
            let found = context.as_ref().and_then(|context| context.find_frames(offset).ok()?);
            let Some(found) = found else {
                lines.push(format!("{}+{offset:#x}", self.name));
                continue;
            };
            lines.extend(found.frames.iter().map(|frame| {
                let function = frame.function.as_deref().unwrap_or("?");
                match (&frame.file, frame.line) {
                    (Some(file), Some(line)) => format!("{}!{function} ({file}:{line})", self.name),
                    _ => format!("{}!{function}", self.name),
                }
            }));
        }
    }

    /// Opens the PDB, unless it belongs to another build.
    fn symbols(&self) -> Option<ContextPdbData<'static, 'static, File>> {
        let mut pdb = PDB::open(File::open(self.pdb.as_ref()?).ok()?).ok()?;
        let file = PeFile64::parse(self.file.as_slice()).ok()?;
        let wanted = object::Object::pdb_info(&file).ok()??;
        if pdb.pdb_information().ok()?.guid.to_bytes_le() != wanted.guid() {
            return None;
        }
        ContextPdbData::try_from_pdb(pdb).ok()
    }
}
