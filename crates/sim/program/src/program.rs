//! Programs that use the `ribs-user` library, as processes of a simulated machine.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use ribs_sim_kernel::{FileHandle, Process, ProcessOptions, Task};
use ribs_user::{
    Error, Status,
    system::{File, Permit, System, view_at},
};

use crate::{MachineId, World};

ribs_wdk_abi::constants! { i32: STATUS_CANCELLED, STATUS_NO_SUCH_DEVICE, STATUS_OBJECT_NAME_NOT_FOUND; }

/// Windows, as a simulated process has it.
pub struct Windows(pub Process);

fn error(status: i32) -> Error {
    match status {
        STATUS_NO_SUCH_DEVICE | STATUS_OBJECT_NAME_NOT_FOUND => Error::NoAdapter,
        STATUS_CANCELLED => Status::TIMEOUT.into(),
        _ => Error::from_code(status.cast_unsigned()),
    }
}

#[expect(unsafe_code, reason = "the library trusts the addresses in replies")]
// SAFETY: the replies are those of the shipped ibbus, in this address space.
unsafe impl System for Windows {
    fn open(&self, path: &str, _: Permit) -> ribs_user::Result<Box<dyn File>> {
        let handle = self.0.open(path).map_err(error)?;
        self.0.on_fault(|address| view_at(address).is_some());
        Ok(Box::new(Device(self.0, handle)))
    }

    fn now(&self) -> Duration {
        self.0.now()
    }

    fn sleep(&self, duration: Duration) {
        self.0.sleep(duration);
    }
}

struct Device(Process, FileHandle);

impl File for Device {
    fn control(
        &self,
        code: u32,
        input: &[u8],
        output: &mut [u8],
        timeout: Option<Duration>,
    ) -> ribs_user::Result<usize> {
        self.0.control(self.1, code, input, output, timeout).map_err(error)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.0.close(self.1);
    }
}

impl World {
    /// Starts a process with one thread. It may lock any of its memory, and lasts until it is killed.
    pub fn spawn_program<T: 'static>(
        &self,
        machine: MachineId,
        options: ProcessOptions,
        main: impl FnOnce(Arc<dyn System>) -> T + 'static,
    ) -> (Process, Task<T>) {
        let options = ProcessOptions { host_memory: true, ..options };
        let process = self[machine].create_process("a program", options);
        (process, self[machine].spawn_in(process, "main", move || main(Arc::new(Windows(process)))))
    }

    /// Runs a program to its exit. Its result must hold nothing of the library's.
    pub fn run_program<T: 'static>(
        &mut self,
        machine: MachineId,
        options: ProcessOptions,
        main: impl FnOnce(Arc<dyn System>) -> T + 'static,
    ) -> Result<T> {
        let (process, task) = self.spawn_program(machine, options, main);
        self.finish_program(machine, process, &task)
    }

    /// Runs until a program's thread has returned, and then until its process has exited.
    pub fn finish_program<T>(
        &mut self,
        machine: MachineId,
        process: Process,
        task: &Task<T>,
    ) -> Result<T> {
        let result = self.finish(task).map_err(|error| match self[machine].crash(process) {
            Some(fault) => anyhow::anyhow!("the program crashed: {fault}"),
            None => error,
        })?;
        self.finish(&self[machine].kill(process)).map(|()| result)
    }
}
