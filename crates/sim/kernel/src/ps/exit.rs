//! The end of a process.

use ribs_sim_base::Topic;

use super::{Process, Record};
use crate::{Kernel, Machine, Task};

impl Machine {
    /// Ends a process as `TerminateProcess` does, or joins in its end. Its threads run no more of its
    /// code and drop nothing, and their requests are cancelled and awaited. Then the drivers are
    /// notified, its handles are closed, and its memory goes.
    pub fn kill(&self, process: Process) -> Task<()> {
        self.kernel.kill(process)
    }
}

impl Kernel {
    pub(super) fn kill(&self, process: Process) -> Task<()> {
        let record = self.process(process);
        let is_first = !record.is_killed.replace(true);
        self.spawn(format!("last thread of {}", record.name), move |k| {
            if is_first {
                k.thread().user.owner.get_or_init(|| record.clone());
                k.run_down(&record);
            }
            k.wait_until("a process to exit", None, || record.has_exited.get());
        })
    }

    fn run_down(&self, record: &Record) {
        self.wait_until("a process's threads to end", None, || record.threads.get() == 0);
        self.notify_drivers(record.process, false);
        self.close_handles(record.process);
        self.delete_address_space(record.process);
        record.has_exited.set(true);
        self.dereference(record.object);
    }

    /// Ends the running thread, which is in user mode, and its process.
    pub(super) fn exit(&self, process: Process) -> ! {
        self.system_call(process, || self.kill(process));
        unreachable!("a thread of a killed process has returned to user mode")
    }

    /// The same for a fault that the process does not handle.
    pub(crate) fn crash(&self, record: &Record, fault: String) -> ! {
        self.log(Topic::Pnp, format_args!("{} crashed: {fault}", record.name));
        record.crash.get_or_init(|| fault);
        self.exit(record.process)
    }
}
