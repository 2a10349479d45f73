//! What the system says about itself, and assertions.

use ribs_wdk_abi::assert_layout;

use crate::{Export, Kernel, abi::*};

pub(super) const EXPORTS: &[Export] =
    exports![DbgBreakPointWithStatus, MmGetSystemRoutineAddress, RtlAssert, RtlGetVersion];

ribs_wdk_abi::constants! { u32: VER_PLATFORM_WIN32_NT; }

/// Windows 10 version 2004.
const BUILD: u32 = 19041;

#[repr(C)]
#[derive(Clone, Copy)]
struct Version {
    dwOSVersionInfoSize: u32,
    dwMajorVersion: u32,
    dwMinorVersion: u32,
    dwBuildNumber: u32,
    dwPlatformId: u32,
    szCSDVersion: [u16; 128],
}
assert_layout!(Version as "RTL_OSVERSIONINFOW" {
    dwOSVersionInfoSize, dwMajorVersion, dwMinorVersion, dwBuildNumber, dwPlatformId, szCSDVersion
});

fn RtlGetVersion(k: &Kernel, version: *mut Version) -> NTSTATUS {
    k.update(version, |version| {
        (version.dwMajorVersion, version.dwMinorVersion, version.dwBuildNumber) = (10, 0, BUILD);
        (version.dwPlatformId, version.szCSDVersion[0]) = (VER_PLATFORM_WIN32_NT, 0);
    });
    STATUS_SUCCESS
}

/// Null for a routine that is not simulated, as for one that this Windows is too old for.
fn MmGetSystemRoutineAddress(k: &Kernel, name: *const UNICODE_STRING) -> usize {
    let name = k.read_unicode(name);
    let mut exports = Export::all().filter(|export| export.module != "ndis.sys");
    exports.find(|export| export.name == name).map_or(0, |export| export.thunk as usize)
}

fn RtlAssert(k: &Kernel, condition: *const u8, file: *const u8, line: u32) {
    let text = |text| k.read_terminated(text, PAGE_SIZE).escape_ascii().to_string();
    let rule = format!("the assertion {} failed at {}:{line}", text(condition), text(file));
    k.bug_check(KMODE_EXCEPTION_NOT_HANDLED, rule);
}

fn DbgBreakPointWithStatus(k: &Kernel) {
    k.bug_check(KMODE_EXCEPTION_NOT_HANDLED, "a breakpoint");
}
