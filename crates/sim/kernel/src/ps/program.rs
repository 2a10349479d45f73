//! What a program can ask of the system.

use std::time::Duration;

use super::Process;
use crate::{FileHandle, Kernel, Task};

/// What even the shortest sleep takes, so that a polling loop sees the clock move.
const SHORTEST_SLEEP: Duration = Duration::from_micros(1);

/// Errors are `NTSTATUS`es. The methods that take a handle or a path, and `exit`, panic unless they
/// are called on one of the process's own threads.
impl Process {
    /// The process whose code is running, if any.
    pub fn current() -> Option<Self> {
        Kernel::try_with(|k| Some(k.running()?.user.program()?.process)).flatten()
    }

    /// Starts a thread, as [`Machine::spawn_in`](crate::Machine::spawn_in) does.
    pub fn spawn<T: 'static>(
        self,
        name: impl Into<String>,
        body: impl FnOnce() -> T + 'static,
    ) -> Task<T> {
        Kernel::with(|k| k.spawn_in(self, name.into(), body))
    }

    /// Waits for a thread's result, which must not have been taken.
    pub fn join<T>(self, task: Task<T>) -> T {
        Kernel::with(|k| k.join(task))
    }

    /// `ExitProcess`, which is [`Machine::kill`](crate::Machine::kill) from within.
    pub fn exit(self) -> ! {
        Kernel::with(|k| k.exit(self))
    }

    /// `CreateFile`, for overlapped reading and writing, of a path such as `\\.\Name`.
    pub fn open(self, path: &str) -> Result<FileHandle, i32> {
        Kernel::with(|k| k.system_call(self, || k.open_file(self, path)))
    }

    /// `CloseHandle`. A handle that is not open is ignored.
    pub fn close(self, handle: FileHandle) {
        Kernel::with(|k| k.system_call(self, || k.close_file(self, handle)));
    }

    /// `DuplicateHandle`. The result is not open if `handle` is not, or if `to` is ending.
    pub fn duplicate(self, handle: FileHandle, to: Self) -> FileHandle {
        Kernel::with(|k| k.system_call(self, || k.duplicate_file(self, handle, to)))
    }

    /// An overlapped `DeviceIoControl`, which gives the output's length. A request that the driver
    /// has pended is cancelled at the timeout, and awaited even so.
    pub fn control(
        self,
        handle: FileHandle,
        code: u32,
        input: &[u8],
        output: &mut [u8],
        timeout: Option<Duration>,
    ) -> Result<usize, i32> {
        Kernel::with(|k| {
            k.system_call(self, || k.control_file(self, handle, code, input, output, timeout))
        })
    }

    /// `VirtualAlloc`: zeroed pages, followed by one that faults. Null if there is no room, of which a
    /// 32-bit process has 64 MiB.
    pub fn allocate(self, length: usize, writable: bool) -> *mut u8 {
        Kernel::with(|k| k.allocate_private(self, None, length, writable).unwrap_or(0) as *mut u8)
    }

    /// `VirtualFree`. Pages that a driver has locked stay until it unlocks them, and an address that
    /// starts no allocation is ignored.
    pub fn free(self, address: *mut u8) {
        Kernel::with(|k| k.free_private(self, address.addr()));
    }

    pub fn sleep(self, time: Duration) {
        Kernel::with(|k| k.sleep(time.max(SHORTEST_SLEEP)));
    }

    pub fn now(self) -> Duration {
        Kernel::with(Kernel::now)
    }

    /// Sets a vectored exception handler, which gets the address of each access violation on the
    /// thread that caused it. True retries the access. With false, or no handler, the process crashes.
    pub fn on_fault(self, handler: fn(address: usize) -> bool) {
        Kernel::with(|k| k.process(self).fault_handler.set(Some(handler)));
    }
}
