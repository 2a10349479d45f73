//! Bug checks.

use std::{fmt, panic::resume_unwind, time::Duration};

use crate::{Kernel, abi::*, sched::Pause};

/// Why a machine stopped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stop {
    pub machine: Box<str>,
    pub time: Duration,
    /// The bug check code that Windows, under Driver Verifier, gives for such a fault.
    pub code: u32,
    /// The rule that was broken.
    pub rule: String,
    /// The thread at fault, innermost frame first. Other stacks that bear on the fault follow,
    /// each under a heading that ends in a colon.
    pub stack: Vec<String>,
    /// Replays the run.
    pub seed: u64,
}

impl std::error::Error for Stop {}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { machine, time, code, rule, stack, seed } = self;
        let time = time.as_secs_f64();
        write!(f, "{} stopped at {time:.6} s with bug check {code:#X}", Printable(machine))?;
        if let Some((_, name)) = BUG_CHECKS.iter().find(|(known, _)| known == code) {
            write!(f, " {name}")?;
        }
        write!(f, " (seed {seed}): {}", Printable(rule))?;
        stack.iter().try_for_each(|line| {
            write!(f, "\n{}{}", if line.ends_with(':') { "  " } else { "    " }, Printable(line))
        })
    }
}

/// Text with its control characters escaped, as drivers supply parts of it.
struct Printable<'a>(&'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c.is_control() {
            true => c.escape_default().fmt(f),
            false => c.fmt(f),
        })
    }
}

/// Carries a bug check that happened between threads out to the machine.
pub(crate) struct Unwinding;

impl Kernel {
    /// Stops the machine. No thread runs again, and nothing on their stacks is dropped.
    pub(crate) fn bug_check(&self, code: u32, rule: impl fmt::Display) -> ! {
        match self.running() {
            Some(thread) => {
                self.record_stop(code, rule, self.stack_of(thread));
                self.abandon(Pause::Yield)
            }
            None => {
                self.record_stop(code, rule, Vec::new());
                resume_unwind(Box::new(Unwinding))
            }
        }
    }

    /// Stops the machine for a rule that has no bug check code of its own.
    pub(crate) fn violation(&self, rule: impl fmt::Display) -> ! {
        self.bug_check(DRIVER_VERIFIER_DETECTED_VIOLATION, rule)
    }

    /// Stops the machine when the scheduler next runs. The first cause stands.
    pub(crate) fn record_stop(&self, code: u32, rule: impl fmt::Display, stack: Vec<String>) {
        self.stop.get_or_init(|| Stop {
            machine: self.name.as_str().into(),
            time: self.now(),
            code,
            rule: rule.to_string(),
            stack: [stack, self.evidence.take()].concat(),
            seed: self.seed,
        });
    }
}
