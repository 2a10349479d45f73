//! The console's QuickEdit mode, in which a click selects text and so blocks whoever prints next.

#![expect(unsafe_code, reason = "the standard library has no console modes")]

use std::{fs::File, os::windows::io::AsRawHandle, sync::OnceLock};

use windows_sys::{
    Win32::System::Console::{
        ENABLE_EXTENDED_FLAGS, ENABLE_QUICK_EDIT_MODE, GetConsoleMode, SetConsoleCtrlHandler,
        SetConsoleMode,
    },
    core::BOOL,
};

/// The console's input, and the mode that it had.
static SAVED: OnceLock<(File, u32)> = OnceLock::new();

/// QuickEdit is off until this is dropped, or Ctrl+C ends the program.
pub struct Suspended;

/// `None` if there is no console, or it has no QuickEdit.
pub fn suspend() -> Option<Suspended> {
    // Standard input may be redirected.
    let input = File::options().read(true).write(true).open("CONIN$").ok()?;
    let mut mode = 0;
    // SAFETY: the handle is open, and `mode` may be written.
    let is_known = unsafe { GetConsoleMode(input.as_raw_handle(), &mut mode) } != 0;
    if !is_known || mode & ENABLE_QUICK_EDIT_MODE == 0 {
        return None;
    }
    SAVED.set((input, mode)).ok()?;
    // SAFETY: the handler lasts as long as the program, and may run on any thread.
    unsafe { SetConsoleCtrlHandler(Some(interrupted), 1) };
    set_mode_without(ENABLE_QUICK_EDIT_MODE);
    Some(Suspended)
}

impl Drop for Suspended {
    fn drop(&mut self) {
        set_mode_without(0);
    }
}

/// Leaves it to the next handler to end the program.
extern "system" fn interrupted(_event: u32) -> BOOL {
    set_mode_without(0);
    0
}

fn set_mode_without(flags: u32) {
    if let Some((input, mode)) = SAVED.get() {
        // SAFETY: the handle is never closed.
        unsafe { SetConsoleMode(input.as_raw_handle(), (mode & !flags) | ENABLE_EXTENDED_FLAGS) };
    }
}
