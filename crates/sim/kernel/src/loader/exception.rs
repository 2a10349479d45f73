//! Structured exceptions that kernel routines raise, caught through an image's own tables.
//!
//! The `__except` must be in the function that made the call. Nothing in an image tells a C frame
//! without a handler from a Rust one, which no exception may cross.

use std::ptr;

use object::{pe::IMAGE_DIRECTORY_ENTRY_EXCEPTION, read::pe::PeFile64};
use pe_unwind_info::x86_64::FunctionTableEntries;
use ribs_wdk_abi::layout;

use super::Image;
use crate::{
    Export, ImageId, Kernel,
    abi::*,
    io,
    sched::{Frame, Site},
};

pub(crate) const EXPORTS: &[&[Export]] = &[exports![__C_specific_handler, ExRaiseStatus]];

// From Microsoft's "x64 exception handling".
const UNW_FLAG_EHANDLER: u8 = 1;
const UNW_FLAG_UHANDLER: u8 = 2;
const UNW_FLAG_CHAININFO: u8 = 4;
const MAX_CHAIN: usize = 32;
/// `jmp [rip + …]`, by which the linker reaches an import.
const JUMP_TO_IMPORT: [u8; 2] = [0xff, 0x25];
/// A scope has this in place of a filter that is just this constant.
const EXCEPTION_EXECUTE_HANDLER: u32 = 1;
const CONTEXT_SIZE: usize = 1232;

/// One `__try`, with offsets in its image.
struct Scope {
    /// A filter, or the body of a `__finally`.
    handler: u32,
    /// The body of the `__except`, or zero for a `__finally`.
    target: u32,
    /// How far above the function's frame its frame pointer is, if it has one.
    frame_offset: Option<usize>,
}

impl Image {
    /// The scopes that the return address at `offset` is in, innermost first.
    fn scopes(&self, offset: u32) -> Option<Vec<Scope>> {
        let data = self.file.as_slice();
        let file = PeFile64::parse(data).ok()?;
        let sections = file.section_table();
        let bytes = |at: u32| sections.pe_data_at(data, at);
        let word = |at: u32| bytes(at)?.first_chunk().copied().map(u32::from_le_bytes);
        let table = file.data_directory(IMAGE_DIRECTORY_ENTRY_EXCEPTION)?.data(data, &sections);
        let table = FunctionTableEntries::parse(table.ok()?);

        let mut info = table.lookup(offset)?.unwind_info_address.get();
        for _ in 0..MAX_CHAIN {
            let &[version, _, codes, frame] = bytes(info)?.first_chunk()?;
            let trailer = info + 4 + 2 * u32::from(codes).next_multiple_of(2);
            if version >> 3 & UNW_FLAG_CHAININFO != 0 {
                info = word(trailer + 8)?;
                continue;
            }
            (version >> 3 & (UNW_FLAG_EHANDLER | UNW_FLAG_UHANDLER) != 0).then_some(())?;
            let stub = word(trailer).filter(|&at| bytes(at).is_some_and(is_jump))?;
            self.imports_handler((stub + 6).wrapping_add(word(stub + 2)?)).then_some(())?;
            let frame_offset = (frame & 0xf != 0).then_some(16 * usize::from(frame >> 4));
            let mut scopes = Vec::new();
            for index in 0..word(trailer + 4)? {
                let member = |number: u32| word(trailer + 8 + 16 * index + 4 * number);
                if (member(0)?..member(1)?).contains(&offset) {
                    scopes.push(Scope { handler: member(2)?, target: member(3)?, frame_offset });
                }
            }
            return Some(scopes);
        }
        None
    }

    /// Whether the import address table has `__C_specific_handler` at `offset`.
    fn imports_handler(&self, offset: u32) -> bool {
        let handler = EXPORTS[0][0].thunk as usize;
        // SAFETY: the word is inside the image, all of which is readable while it runs.
        let read = |at: usize| unsafe { ((self.base() + at) as *const usize).read_unaligned() };
        offset as usize + size_of::<usize>() <= self.size() && read(offset as usize) == handler
    }
}

fn is_jump(code: &[u8]) -> bool {
    code.starts_with(&JUMP_TO_IMPORT)
}

impl Kernel {
    /// Raises `status` from the running export, which must return the result at once: its caller
    /// then goes on in an `__except`, with that in RAX.
    #[must_use]
    pub(crate) fn raise(&self, status: NTSTATUS) -> usize {
        let frame = self.thread().frames.borrow().last().copied();
        let Some(Frame::Export { name, site }) = frame else {
            unreachable!("only an export raises an exception")
        };
        if let Some(target) = self.catch(site, status) {
            self.write((site.rsp as *mut usize).wrapping_sub(1), target);
            return status as u32 as usize;
        }
        let handles = |&(image, offset): &(ImageId, u32)| {
            let scopes = self.image(image).scopes(offset + 1);
            scopes.into_iter().flatten().any(|scope| scope.target != 0)
        };
        let problem = match self.driver_frames(self.thread()).iter().skip(1).any(handles) {
            true => "which would cross a frame on the way to its handler",
            false => "which nothing handles",
        };
        let rule = format!("{name} raised the exception {status:#010x}, {problem}");
        self.bug_check(KMODE_EXCEPTION_NOT_HANDLED, rule)
    }

    /// Runs the filters at `site` and the `__finally`s on the way, and gives the `__except`'s address.
    fn catch(&self, site: Site, status: NTSTATUS) -> Option<usize> {
        let image = self.image(self.image_at(site.rip));
        let scopes = image.scopes(site.rip.checked_sub(image.base())? as u32)?;
        let run = |what, scope: &Scope, argument: usize| {
            let frame = scope.frame_offset.map_or(site.rsp, |offset| site.rbp - offset);
            io::call(self, what, image.base() + scope.handler as usize, [argument, frame])
        };

        let mut record = [0_u64; const { layout("EXCEPTION_RECORD").size / 8 }];
        record[const { layout("EXCEPTION_RECORD.ExceptionCode").offset / 8 }] =
            status as u32 as u64;
        record[const { layout("EXCEPTION_RECORD.ExceptionAddress").offset / 8 }] = site.rip as u64;
        let mut context = [0_u128; CONTEXT_SIZE / 16];
        let mut pointers = [record.as_mut_ptr(), context.as_mut_ptr().cast()];
        let pointers = ptr::from_mut(&mut pointers).expose_provenance();
        let accepts = |scope: &Scope| match scope {
            Scope { target: 0, .. } => false,
            Scope { handler: EXCEPTION_EXECUTE_HANDLER, .. } => true,
            _ => match run("an exception filter", scope, pointers) {
                ..0 => self.violation("a filter asked to go on after an exception that was raised"),
                verdict => verdict != 0,
            },
        };
        let index = scopes.iter().position(accepts)?;
        for scope in scopes[..index].iter().filter(|scope| scope.target == 0) {
            run("a termination handler", scope, true.into());
        }
        Some(image.base() + scopes[index].target as usize)
    }
}

/// Images name it in their tables, which [`Kernel::raise`] reads itself.
fn __C_specific_handler(k: &Kernel) {
    k.violation("a driver called __C_specific_handler");
}

fn ExRaiseStatus(k: &Kernel, status: NTSTATUS) -> usize {
    k.raise(status)
}
