//! Walks and names the frames of a thread.

use std::{fs::File, iter, ops::Range, rc::Rc, slice};

use iced_x86::{Decoder, DecoderOptions};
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
const NOP: u8 = 0x90;

/// A kernel call or register access of a driver, with a copy of that driver's frames. They are walked
/// only if a stop needs them. The default is for what the kernel did by itself.
#[derive(Clone, Default)]
pub(crate) struct Origin(Option<Rc<Snapshot>>);

struct Snapshot {
    /// `None` for a register access.
    routine: Option<&'static str>,
    site: Site,
    stack: Vec<u8>,
}

struct Registers<'a> {
    values: [u64; 16],
    /// The stack from `base` upwards.
    stack: &'a [u8],
    base: usize,
}

impl UnwindState for Registers<'_> {
    fn read_register(&mut self, register: Register) -> u64 {
        self.values[register as usize]
    }

    fn read_stack(&mut self, address: u64) -> Option<u64> {
        let rest = self.stack.get((address as usize).checked_sub(self.base)?..)?;
        rest.first_chunk().copied().map(u64::from_le_bytes)
    }

    fn write_register(&mut self, register: Register, value: u64) {
        self.values[register as usize] = value;
    }

    fn write_xmm_register(&mut self, _: XmmRegister, _: u128) {}
}

impl Thread {
    /// Its stack from `start` up to `end`, as far as they are in it.
    fn memory(&self, start: usize, end: usize) -> &[u8] {
        if !self.stack.contains(&start) {
            return &[];
        }
        let length = end.min(self.stack.end).saturating_sub(start);
        // SAFETY: the bytes are in the stack of a live thread, in frames that are not running.
        unsafe { slice::from_raw_parts(start as *const u8, length) }
    }
}

impl Kernel {
    /// Where the running driver has called the kernel.
    pub(crate) fn origin(&self) -> Origin {
        let Some(thread) = self.running() else { return Origin::default() };
        let origin = thread.origin.take().unwrap_or_else(|| self.snapshot(thread));
        thread.origin.set(Some(origin.clone()));
        origin
    }

    fn snapshot(&self, thread: &Thread) -> Origin {
        let (rsp, routine, site) = match thread.frames.borrow()[..] {
            [.., Frame::Call { rsp, .. }, Frame::Export { name, site }] => (rsp, Some(name), site),
            [.., Frame::Call { rsp, .. }, Frame::Trap(site)] => (rsp, None, site),
            _ => return Origin::default(),
        };
        let copy =
            || Rc::new(Snapshot { routine, site, stack: thread.memory(site.rsp, rsp).into() });
        Origin((self.image_at(site.rip) != ImageId::HOST).then(copy))
    }

    /// Adds a stack to the stop that is about to be recorded.
    pub(crate) fn cite(&self, heading: &str, origin: &Origin) {
        let Some(Snapshot { routine, site, stack }) = origin.0.as_deref() else { return };
        let mut lines = self.evidence.borrow_mut();
        lines.extend(iter::once(format!("{heading}:")).chain(routine.map(String::from)));
        self.walk(stack, *site, routine.is_some(), &mut lines);
    }

    /// The same for a routine that has returned.
    pub(crate) fn cite_routine(&self, heading: &str, routine: usize) {
        let mut lines = self.evidence.borrow_mut();
        lines.push(format!("{heading}:"));
        self.name_routine(routine, &mut lines);
    }

    /// Adds the lines that name a routine by its address.
    fn name_routine(&self, routine: usize, lines: &mut Vec<String>) {
        let image = self.image(self.image_at(routine));
        if image.size() != 0 {
            image.describe(iter::once((routine - image.base()) as u32), lines);
        }
    }

    /// One line for each frame, innermost first, and last the thread's name.
    pub(crate) fn stack_of(&self, thread: &Thread) -> Vec<String> {
        let mut lines = Vec::new();
        let above = |site: Site| thread.memory(site.rsp, usize::MAX);
        if let Some(&Frame::Call { routine, .. }) = thread.frames.borrow().last() {
            self.name_routine(routine, &mut lines);
        }
        for frame in thread.frames.borrow().iter().rev() {
            match *frame {
                Frame::Call { what, routine, .. } => {
                    lines.push(format!("{what} of {}", self.image(self.image_at(routine)).name));
                }
                Frame::Export { name, site } => {
                    lines.push(name.into());
                    self.walk(above(site), site, true, &mut lines);
                }
                Frame::Trap(site) => self.walk(above(site), site, false, &mut lines),
            }
        }
        let (cpu, irql) = (thread.cpu.get(), thread.irql.get());
        lines.push(format!("'{}' on CPU {cpu} at IRQL {irql}", thread.name));
        if let Some((what, routine)) = thread.last_call.get() {
            lines.push(format!("after {what}:"));
            self.name_routine(routine, &mut lines);
        }
        lines
    }

    /// The image and offset of each frame that is a driver's, innermost first.
    pub(crate) fn driver_frames(&self, thread: &Thread) -> Vec<(ImageId, u32)> {
        let above = |site: Site| thread.memory(site.rsp, usize::MAX);
        let follow = |frame: &Frame| match *frame {
            Frame::Call { .. } => Vec::new(),
            Frame::Export { site, .. } => self.follow(above(site), site, true),
            Frame::Trap(site) => self.follow(above(site), site, false),
        };
        thread.frames.borrow().iter().rev().flat_map(follow).collect()
    }

    fn walk(&self, stack: &[u8], site: Site, returning: bool, lines: &mut Vec<String>) {
        for run in self.follow(stack, site, returning).chunk_by(|a, b| a.0 == b.0) {
            self.image(run[0].0).describe(run.iter().map(|&(_, offset)| offset), lines);
        }
    }

    /// Follows drivers' frames from `site`, which `returning` says is a return address.
    fn follow(&self, stack: &[u8], site: Site, mut returning: bool) -> Vec<(ImageId, u32)> {
        let mut registers = Registers { values: [0; 16], stack, base: site.rsp };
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
    fn unwind(&self, registers: &mut Registers<'_>, offset: u32, returning: bool) -> Option<u64> {
        let data = self.file.as_slice();
        let file = PeFile64::parse(data).ok()?;
        let sections = file.section_table();
        let table = file.data_directory(IMAGE_DIRECTORY_ENTRY_EXCEPTION);
        let table = table.and_then(|table| table.data(data, &sections).ok()).unwrap_or_default();
        let table = FunctionTableEntries::parse(table);
        let past_end = returning && table.lookup(offset).is_none_or(|f| f.begin_address == offset);
        let offset = offset.saturating_sub(past_end.into());
        let bytes_at = move |offset| sections.pe_data_at(data, offset);

        // The unwinder takes any jump for the tail call that ends an epilog, so it is shown no
        // instruction where that cannot be: just after a call, or at a jump within the function.
        let function = table.lookup(offset).map(|f| f.begin_address.get()..f.end_address.get());
        let Range { start, end } = function.unwrap_or(offset..offset);
        let code = bytes_at(offset)?.get(..(end - offset) as usize)?;
        let next = Decoder::with_ip(64, code, offset.into(), DecoderOptions::NONE).decode();
        let stays = (u64::from(start) + 1..end.into()).contains(&next.near_branch_target());
        let nops = vec![NOP; code.len()];
        let shown = if returning || stays { &nops } else { code };
        let memory = move |at| if at == offset { Some(shown) } else { bytes_at(at) };
        table.unwind_frame(registers, memory, offset)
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
