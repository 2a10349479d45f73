//! The security reference monitor: tokens, and the ACLs that they are checked against.
//!
//! The formats are those of MS-DTYP, sections 2.4.2 to 2.4.6.

use ribs_wdk_abi::constants;

use crate::{Export, Kernel, Process, abi::*, io::Device};

pub(crate) const EXPORTS: &[&[Export]] = &[exports![
    SeAccessCheck,
    SeCaptureSubjectContext,
    SeReleaseSubjectContext,
    ZwSetSecurityObject,
]];

constants! {
    u8: ACL_REVISION, SECURITY_DESCRIPTOR_REVISION;
    u32: DACL_SECURITY_INFORMATION, FILE_ALL_ACCESS, FILE_GENERIC_EXECUTE, FILE_GENERIC_READ,
        FILE_GENERIC_WRITE, GENERIC_ALL, GENERIC_EXECUTE, GENERIC_READ, GENERIC_WRITE;
    NTSTATUS: STATUS_INVALID_SECURITY_DESCR;
}

const SE_DACL_PRESENT: u16 = 0x0004;
const SE_SELF_RELATIVE: u16 = 0x8000;
const ACCESS_DENIED_ACE_TYPE: u8 = 1;

/// A `GENERIC_MAPPING`: what reading, writing, executing and everything stand for.
type Mapping = [u32; 4];

const GENERIC: Mapping = [GENERIC_READ, GENERIC_WRITE, GENERIC_EXECUTE, GENERIC_ALL];
const FILE_MAPPING: Mapping =
    [FILE_GENERIC_READ, FILE_GENERIC_WRITE, FILE_GENERIC_EXECUTE, FILE_ALL_ACCESS];

/// Everyone, Authenticated Users and Users.
const USERS: [&str; 3] = ["S-1-1-0", "S-1-5-11", "S-1-5-32-545"];
const ADMINISTRATORS: &str = "S-1-5-32-544";
const LOCAL_SYSTEM: &str = "S-1-5-18";

struct Ace {
    allows: bool,
    mask: u32,
    sid: String,
}

/// The default is no DACL at all, which allows everything.
#[derive(Default)]
pub(crate) struct Dacl(Option<Vec<Ace>>);

/// `SECURITY_SUBJECT_CONTEXT`. A process stands for its token.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Subject {
    ClientToken: usize,
    ImpersonationLevel: u32,
    PrimaryToken: *mut Option<Process>,
    ProcessAuditId: usize,
}

impl Dacl {
    /// Reads a security descriptor of either form. `None` if it is malformed.
    fn read(k: &Kernel, descriptor: *const u8) -> Option<Self> {
        let control = k.read(descriptor.wrapping_add(2).cast::<u16>());
        (k.read(descriptor) == SECURITY_DESCRIPTOR_REVISION).then_some(())?;
        let acl = match control & SE_SELF_RELATIVE {
            0 => k.read(descriptor.wrapping_add(32).cast::<*const u8>()),
            _ => match k.read(descriptor.wrapping_add(16).cast::<u32>()) {
                0 => std::ptr::null(),
                offset => descriptor.wrapping_add(offset as usize),
            },
        };
        if control & SE_DACL_PRESENT == 0 || acl.is_null() {
            return Some(Self(None));
        }
        let [revision, size, count, _] = k.read(acl.cast::<[u16; 4]>());
        (revision == u16::from(ACL_REVISION)).then_some(())?;
        let bytes = k.read_bytes(acl, size.into());
        let mut rest = bytes.get(8..)?;
        let next = |_| {
            let &[kind, _flags, low, high] = rest.first_chunk()?;
            Ace::parse(kind, rest.split_off(..u16::from_le_bytes([low, high]).into())?.get(4..)?)
        };
        (0..count).map(next).collect::<Option<_>>().map(|aces| Self(Some(aces)))
    }

    /// Whether `process`, or with `None` the system, has every right in `desired`.
    fn grants(&self, k: &Kernel, process: Option<Process>, desired: u32, mapping: Mapping) -> bool {
        let Some(aces) = &self.0 else { return true };
        let is_member = |ace: &&Ace| match &*ace.sid {
            ADMINISTRATORS => process.is_none_or(|it| k.process(it).options.administrator),
            LOCAL_SYSTEM => process.is_none(),
            sid => USERS.contains(&sid),
        };
        let specific = |mask: u32| {
            let pairs = GENERIC.into_iter().zip(mapping).filter(|(generic, _)| mask & generic != 0);
            pairs.fold(mask, |mask, (generic, rights)| mask & !generic | rights)
        };
        let mut wanted = specific(desired);
        for ace in aces.iter().filter(is_member) {
            match ace.allows {
                true => wanted &= !specific(ace.mask),
                false if wanted & specific(ace.mask) != 0 => return false,
                false => {}
            }
        }
        wanted == 0
    }

    /// Whether `process` may open a device for reading and writing.
    pub fn lets_open(&self, k: &Kernel, process: Process) -> bool {
        self.grants(k, Some(process), GENERIC_READ | GENERIC_WRITE, FILE_MAPPING)
    }
}

impl Ace {
    /// Takes what follows the header of an ACE that allows or denies.
    fn parse(kind: u8, body: &[u8]) -> Option<Self> {
        let (mask, sid) = body.split_first_chunk()?;
        let (&[revision, count, authority @ ..], parts) = sid.split_first_chunk::<8>()?;
        let authority = authority.into_iter().fold(0, |sum, byte| sum << 8 | u64::from(byte));
        let parts = parts.as_chunks().0.get(..count.into())?.iter();
        let parts: String = parts.map(|&part| format!("-{}", u32::from_le_bytes(part))).collect();
        (revision == 1 && kind <= ACCESS_DENIED_ACE_TYPE).then(|| Self {
            allows: kind != ACCESS_DENIED_ACE_TYPE,
            mask: u32::from_le_bytes(*mask),
            sid: format!("S-1-{authority}{parts}"),
        })
    }
}

fn SeCaptureSubjectContext(k: &Kernel, subject: *mut Subject) {
    let PrimaryToken = k.process_object(k.current_process());
    k.lend_reference(PrimaryToken);
    k.write(subject, Subject { PrimaryToken, ..Subject::default() });
}

fn SeReleaseSubjectContext(k: &Kernel, subject: *mut Subject) {
    crate::ob::ObfDereferenceObject(k, k.update(subject, std::mem::take).PrimaryToken.cast());
}

fn SeAccessCheck(
    k: &Kernel,
    descriptor: *const u8,
    subject: *const Subject,
    _is_locked: BOOLEAN,
    desired: u32,
    held: u32,
    _privileges: usize,
    mapping: *const Mapping,
    mode: u8,
    granted: *mut u32,
    status: *mut NTSTATUS,
) -> BOOLEAN {
    let Some(dacl) = Dacl::read(k, descriptor) else {
        k.violation("SeAccessCheck was given a malformed security descriptor")
    };
    let process = k.process_of(k.read(subject).PrimaryToken);
    let is_granted =
        mode == KernelMode || dacl.grants(k, process, desired & !held, k.read(mapping));
    k.write(granted, if is_granted { desired | held } else { 0 });
    k.write(status, if is_granted { STATUS_SUCCESS } else { STATUS_ACCESS_DENIED });
    is_granted.into()
}

fn ZwSetSecurityObject(k: &Kernel, handle: HANDLE, parts: u32, descriptor: *const u8) -> NTSTATUS {
    let device = Device(k.handle_object(handle).addr());
    if !device.exists(k) || parts != DACL_SECURITY_INFORMATION {
        k.violation("ZwSetSecurityObject: only the DACL of a device is simulated");
    }
    let Some(dacl) = Dacl::read(k, descriptor) else { return STATUS_INVALID_SECURITY_DESCR };
    if k.allocation_fails() {
        return STATUS_INSUFFICIENT_RESOURCES;
    }
    device.set_dacl(k, dacl);
    STATUS_SUCCESS
}
