//! What drivers can ask about processes, and attaching to them.

use std::rc::Rc;

use super::Process;
use crate::{
    Export, Kernel,
    abi::*,
    io::{self, Irp},
    ke::{KeEnterCriticalRegion, KeLeaveCriticalRegion},
};

pub(super) const EXPORTS: &[Export] = exports![
    IoGetCurrentProcess,
    IoIs32bitProcess,
    KeStackAttachProcess,
    KeUnstackDetachProcess,
    PsGetCurrentProcessId,
    PsGetProcessId,
    PsSetCreateProcessNotifyRoutine,
];

const SYSTEM_ID: usize = 4;
const MAX_NOTIFY_ROUTINES: usize = 64;

fn id(process: Option<Process>) -> usize {
    process.map_or(SYSTEM_ID, |process| 1000 + 4 * process.0)
}

impl Kernel {
    /// Calls the process notify routines.
    pub(super) fn notify_drivers(&self, process: Process, is_created: bool) {
        let routines: Vec<_> = self.ps.notify_routines.borrow().iter().map(Rc::downgrade).collect();
        for routine in routines.iter().filter_map(|routine| routine.upgrade()) {
            let arguments = [SYSTEM_ID, id(Some(process)), is_created.into()];
            KeEnterCriticalRegion(self);
            io::call(self, "a process notify routine", *routine, arguments);
            KeLeaveCriticalRegion(self);
        }
    }
}

/// Removing a routine waits for its calls to return.
fn PsSetCreateProcessNotifyRoutine(k: &Kernel, routine: usize, remove: BOOLEAN) -> NTSTATUS {
    let routines = &k.ps.notify_routines;
    let index = routines.borrow().iter().position(|known| **known == routine);
    match (index, remove != 0) {
        (Some(index), true) => {
            let removed = routines.borrow_mut().remove(index);
            k.wait_until("a process notify routine", None, || Rc::strong_count(&removed) == 1);
            k.unpin(routine);
        }
        (None, false) if routines.borrow().len() < MAX_NOTIFY_ROUTINES && !k.allocation_fails() => {
            routines.borrow_mut().push(Rc::new(routine));
            k.pin(routine, "a process notify routine");
        }
        _ => return STATUS_INVALID_PARAMETER,
    }
    STATUS_SUCCESS
}

fn IoGetCurrentProcess(k: &Kernel) -> *mut Option<Process> {
    k.process_object(k.current_process())
}

fn PsGetProcessId(k: &Kernel, process: *mut Option<Process>) -> usize {
    id(k.process_of(process))
}

/// That of the thread's own process, wherever it is attached.
fn PsGetCurrentProcessId(k: &Kernel) -> usize {
    id(k.thread().user.owner.get().map(|record| record.process))
}

fn IoIs32bitProcess(k: &Kernel, irp: Irp) -> BOOLEAN {
    let process = if irp == Irp::NULL { k.current_process() } else { irp.requestor(k) };
    process.is_some_and(|process| k.process(process).options.is_32_bit).into()
}

fn KeStackAttachProcess(k: &Kernel, process: *mut Option<Process>, state: *mut u8) {
    let size = const { ribs_wdk_abi::layout("KAPC_STATE").size };
    k.probe_nonpaged("a KAPC_STATE", state.addr(), size);
    let process = k.process_of(process);
    k.thread().user.attachments.borrow_mut().push((state.addr(), process));
}

fn KeUnstackDetachProcess(k: &Kernel, state: *mut u8) {
    let innermost = k.thread().user.attachments.borrow_mut().pop();
    if innermost.is_none_or(|(saved, _)| saved != state.addr()) {
        let rule = "KeUnstackDetachProcess was not given the state of the last attachment";
        k.bug_check(INVALID_PROCESS_DETACH_ATTEMPT, rule);
    }
}
