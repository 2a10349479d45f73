//! Who may open a control device, and who counts as an administrator.
//!
//! The structures are those of MS-DTYP, sections 2.4.2 to 2.4.6.

use core::{mem::offset_of, ptr};

use wdk_sys::{
    SECURITY_SUBJECT_CONTEXT,
    ntddk::{
        ObOpenObjectByPointer, SeAccessCheck, SeCaptureSubjectContext, SeReleaseSubjectContext,
        ZwClose, ZwSetSecurityObject,
    },
};

use super::UserMode;
use crate::{DeviceObject, Passive, Result, nt};

ribs_wdk_abi::constants! {
    u8: ACL_REVISION, SECURITY_DESCRIPTOR_REVISION;
    u32: DACL_SECURITY_INFORMATION, FILE_ALL_ACCESS, FILE_GENERIC_EXECUTE, FILE_GENERIC_READ,
        FILE_GENERIC_WRITE, WRITE_DAC;
}

const SE_DACL_PRESENT: u16 = 0x0004;
const SE_SELF_RELATIVE: u16 = 0x8000;
const ACCESS_ALLOWED_ACE_TYPE: u8 = 0;

const LOCAL_SYSTEM: Sid<1> = Sid::nt_authority([18]);
const ADMINISTRATORS: Sid<2> = Sid::nt_authority([32, 544]);
const AUTHENTICATED_USERS: Sid<1> = Sid::nt_authority([11]);

#[repr(C)]
struct Sid<const N: usize> {
    revision: u8,
    count: u8,
    authority: [u8; 6],
    sub_authorities: [u32; N],
}

impl<const N: usize> Sid<N> {
    /// `S-1-5-…`
    const fn nt_authority(sub_authorities: [u32; N]) -> Self {
        Self { revision: 1, count: N as u8, authority: [0, 0, 0, 0, 0, 5], sub_authorities }
    }
}

#[repr(C)]
struct Ace<const N: usize> {
    kind: u8,
    flags: u8,
    size: u16,
    mask: u32,
    sid: Sid<N>,
}

impl<const N: usize> Ace<N> {
    const fn allow(sid: Sid<N>, mask: u32) -> Self {
        Self { kind: ACCESS_ALLOWED_ACE_TYPE, flags: 0, size: size_of::<Self>() as u16, mask, sid }
    }
}

#[repr(C)]
struct Acl {
    revision: [u8; 2],
    size: u16,
    count: [u16; 2],
    system: Ace<1>,
    administrators: Ace<2>,
    users: Ace<1>,
}

#[repr(C)]
struct Descriptor {
    revision: [u8; 2],
    control: u16,
    owner_offset: u32,
    group_offset: u32,
    sacl_offset: u32,
    dacl_offset: u32,
    dacl: Acl,
    owner: Sid<1>,
}

/// `O:SYG:SYD:(A;;FA;;;SY)(A;;FA;;;BA)(A;;FRFW;;;AU)`
static DESCRIPTOR: Descriptor = Descriptor {
    revision: [SECURITY_DESCRIPTOR_REVISION, 0],
    control: SE_SELF_RELATIVE | SE_DACL_PRESENT,
    owner_offset: offset_of!(Descriptor, owner) as u32,
    group_offset: offset_of!(Descriptor, owner) as u32,
    sacl_offset: 0,
    dacl_offset: offset_of!(Descriptor, dacl) as u32,
    dacl: Acl {
        revision: [ACL_REVISION, 0],
        size: size_of::<Acl>() as u16,
        count: [3, 0],
        system: Ace::allow(LOCAL_SYSTEM, FILE_ALL_ACCESS),
        administrators: Ace::allow(ADMINISTRATORS, FILE_ALL_ACCESS),
        users: Ace::allow(AUTHENTICATED_USERS, FILE_GENERIC_READ | FILE_GENERIC_WRITE),
    },
    owner: LOCAL_SYSTEM,
};

/// Gives a device its ACL.
pub(super) fn protect(_: &Passive, device: DeviceObject) -> Result {
    let mut handle = ptr::null_mut();
    // SAFETY: the token proves the IRQL, the device is alive, and the descriptor is only read.
    unsafe {
        nt::check(ObOpenObjectByPointer(
            device.as_ptr(),
            nt::OBJ_KERNEL_HANDLE,
            ptr::null_mut(),
            WRITE_DAC,
            ptr::null_mut(),
            nt::KernelMode,
            &mut handle,
        ))?;
        let descriptor = (&raw const DESCRIPTOR).cast_mut().cast();
        let status = ZwSetSecurityObject(handle, DACL_SECURITY_INFORMATION, descriptor);
        let _ = ZwClose(handle);
        nt::check(status)
    }
}

/// Whether the thread has a right that the ACL keeps from users. Unlike a look at the token's
/// groups, this heeds restricted tokens, and a client that the thread may identify but not act for.
pub(super) fn is_administrator(_: &Passive) -> bool {
    let mut mapping =
        [FILE_GENERIC_READ, FILE_GENERIC_WRITE, FILE_GENERIC_EXECUTE, FILE_ALL_ACCESS];
    let mut subject = SECURITY_SUBJECT_CONTEXT::default();
    // SAFETY: the token proves the IRQL, the descriptor is only read, and the array is laid out as a
    // `GENERIC_MAPPING`.
    unsafe {
        SeCaptureSubjectContext(&mut subject);
        let is_granted = SeAccessCheck(
            (&raw const DESCRIPTOR).cast_mut().cast(),
            &mut subject,
            0,
            WRITE_DAC,
            0,
            ptr::null_mut(),
            mapping.as_mut_ptr().cast(),
            UserMode,
            &mut 0,
            &mut 0,
        );
        SeReleaseSubjectContext(&mut subject);
        is_granted != 0
    }
}
