//! Machines for unit tests, on which host code stands in for drivers.

use std::time::Duration;

use ribs_sim_base::{Clock, Trace};

use crate::{
    Config, DmaMode, Kernel, Machine, Stop, Task,
    abi::DRIVER_VERIFIER_DETECTED_VIOLATION,
    mm::{ExAllocatePool2, POOL_FLAG_NON_PAGED},
};

pub(crate) fn config() -> Config {
    let clock = Clock::default();
    let trace = Trace::new(&clock);
    Config { name: "test".into(), clock, trace, seed: 1, cpus: 2, dma: DmaMode::Remapped }
}

pub(crate) fn machine() -> Machine {
    Machine::new(config())
}

/// Runs the machine until `task` ends.
pub(crate) fn finish<T>(machine: &Machine, task: Task<T>) -> Result<T, Stop> {
    loop {
        machine.advance()?;
        if let Some(result) = task.take() {
            return Ok(result);
        }
        let deadline = machine.deadline().filter(|&time| time < Duration::from_secs(3600));
        let deadline = deadline.unwrap_or_else(|| panic!("hung:\n{}", machine.threads()));
        machine.kernel.clock.advance_to(deadline);
    }
}

/// Runs `body` as a thread of a new machine.
pub(crate) fn run_on<T: 'static>(
    config: Config,
    body: impl FnOnce(&Kernel) -> T + 'static,
) -> Result<T, Stop> {
    let machine = Machine::new(config);
    finish(&machine, machine.spawn("test", body))
}

/// Runs `body`, which must break no rule.
#[track_caller]
pub(crate) fn run<T: 'static>(body: impl FnOnce(&Kernel) -> T + 'static) -> T {
    run_on(config(), body).unwrap_or_else(|stop| panic!("{stop}"))
}

/// Runs `body`, which must stop the machine.
#[track_caller]
pub(crate) fn stop<T: 'static>(body: impl FnOnce(&Kernel) -> T + 'static) -> Stop {
    run_on(config(), body).err().expect("the machine did not stop")
}

/// Runs `body`, which must stop the machine with `code` and a rule that contains `words`.
#[track_caller]
pub(crate) fn assert_stops<T: 'static>(
    code: u32,
    words: &str,
    body: impl FnOnce(&Kernel) -> T + 'static,
) {
    let stop = stop(body);
    assert!(stop.code == code && stop.rule.contains(words), "{stop}");
}

/// Like [`assert_stops`], for Driver Verifier's general code.
#[track_caller]
pub(crate) fn assert_violates<T: 'static>(words: &str, body: impl FnOnce(&Kernel) -> T + 'static) {
    assert_stops(DRIVER_VERIFIER_DETECTED_VIOLATION, words, body);
}

/// Zeroed nonpaged pool that host code owns.
pub(crate) fn pool<T>() -> *mut T {
    nt!(ExAllocatePool2(POOL_FLAG_NON_PAGED, size_of::<T>(), *b"Test")).cast()
}
