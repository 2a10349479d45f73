//! Runs guests and what surrounds them on the real clock.

use std::{
    io::{self, ErrorKind},
    os::fd::BorrowedFd,
    process::ExitStatus,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use ribs_sim_base::{Clock, pci::Function};
use ribs_sim_fabric::Fabric;
use rustix::{
    event::{PollFd, PollFlags},
    io::Errno,
};

use crate::{Custom, Guest, Job, Output, vm::Vm};

/// Work that is due this soon is done at once, as the host cannot sleep so briefly. A short command
/// thus ends before the guest goes on, however busy the host is.
const LOOKAHEAD: Duration = Duration::from_micros(300);
/// How often [`Live::run_until`] looks at its condition when nothing happens.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// Linux counts on a link being slow to come up. If a subnet manager configures the port while
/// `ib_sa` is still adding it, `ib_sa` can keep the SM LID of 0 that it read before, and IPoIB then
/// never joins a group.
const TRAINING_TIME: Duration = Duration::from_secs(2);

/// The rest of a simulation.
pub trait Surroundings {
    fn fabric(&mut self) -> &mut Fabric;
    /// When [`Self::advance`] next has work.
    fn deadline(&self) -> Option<Duration>;
    /// Does the work that is due.
    fn advance(&mut self) -> Result<()>;

    /// How late that work may be done, in virtual time, so that more of it is done at once.
    fn slack(&self) -> Duration {
        Duration::ZERO
    }

    /// Descriptors by which the host gives it work.
    fn inputs(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    /// Called when one of those is readable.
    fn read_inputs(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Surroundings for Fabric {
    fn fabric(&mut self) -> &mut Fabric {
        self
    }

    fn deadline(&self) -> Option<Duration> {
        Fabric::deadline(self)
    }

    fn advance(&mut self) -> Result<()> {
        Fabric::advance(self);
        Ok(())
    }
}

pub struct Live<S> {
    pub guests: Vec<Guest>,
    pub surroundings: S,
    custom: Option<Vm>,
    clock: Clock,
}

impl<S: Surroundings> Live<S> {
    pub fn new(clock: &Clock, mut surroundings: S, guests: Vec<Guest>) -> Self {
        surroundings.fabric().set_training_time(TRAINING_TIME);
        Self { guests, surroundings, custom: None, clock: clock.clone() }
    }

    /// Starts the user's machine with `function` plugged in, and runs until QEMU has ended.
    pub fn host(
        &mut self,
        machine: Custom,
        function: impl Function + 'static,
    ) -> Result<ExitStatus> {
        self.custom = Some(machine.start(Box::new(function))?);
        let outcome =
            self.run_until(Duration::MAX, |live| !live.custom.as_mut().is_some_and(Vm::is_running));
        let mut vm = self.custom.take().context("the machine has gone")?;
        match outcome {
            Err(error) if !is_hang_up(&error) => Err(error),
            _ => Ok(vm.process.wait()?),
        }
    }

    /// Runs until a job in the guest with this index has ended.
    pub fn wait(&mut self, guest: usize, job: Job, limit: Duration) -> Result<Output> {
        if self.run_until(limit, |live| live.guests[guest].status(job).is_some())? {
            return self.guests[guest].output(job);
        }
        let guest = &self.guests[guest];
        let Output { stdout, stderr, .. } = guest.output(job)?;
        let printed = [stdout, stderr].concat();
        let error = anyhow!(
            "a command still runs after {limit:?}; it printed {:?}",
            String::from_utf8_lossy(&printed)
        );
        Err(error.context(guest.vm.describe()))
    }

    /// Runs until `done` says so, or for `limit`. Returns whether it did.
    pub fn run_until(
        &mut self,
        limit: Duration,
        mut done: impl FnMut(&mut Self) -> bool,
    ) -> Result<bool> {
        let (start, origin) = (Instant::now(), self.clock.now());
        let now = || origin + start.elapsed();
        while !done(self) {
            if start.elapsed() > limit {
                return Ok(false);
            }
            let sleep =
                self.deadline().map_or(LONGEST_SLEEP, |deadline| deadline.saturating_sub(now()));
            let readable = self.poll(sleep.min(LONGEST_SLEEP))?;
            // Read once: catching up takes real time, and the clock must pass no work that is due
            // by more than its slack. What has slack waits for the inputs, to be done with theirs.
            let time = now().saturating_sub(self.surroundings.slack());
            self.catch_up(time)?;
            self.clock.advance_to(time);
            let (controls, others) = readable.split_at(self.guests.len());
            let (devices, inputs) = others.split_at(self.vms().count());
            if inputs.contains(&true) {
                self.surroundings.read_inputs()?;
            }
            for (guest, _) in self.guests.iter_mut().zip(controls).filter(|(_, it)| **it) {
                guest.listen().with_context(|| guest.vm.describe())?;
            }
            for (vm, _) in self.vms_mut().zip(devices).filter(|(_, it)| **it) {
                vm.serve().with_context(|| vm.describe())?;
            }
            self.catch_up(now() + LOOKAHEAD)?;
            for vm in self.vms_mut() {
                vm.transport.resume().with_context(|| vm.describe())?;
            }
        }
        Ok(true)
    }

    fn vms(&self) -> impl Iterator<Item = &Vm> {
        self.guests.iter().map(|guest| &guest.vm).chain(&self.custom)
    }

    fn vms_mut(&mut self) -> impl Iterator<Item = &mut Vm> {
        self.guests.iter_mut().map(|guest| &mut guest.vm).chain(&mut self.custom)
    }

    fn deadline(&self) -> Option<Duration> {
        self.vms().filter_map(Vm::deadline).chain(self.surroundings.deadline()).min()
    }

    /// Does the work that is due by `time`, in order, so that a late start causes no timeout that is
    /// longer than the slack.
    fn catch_up(&mut self, time: Duration) -> Result<()> {
        while let Some(deadline) =
            self.deadline().filter(|&deadline| deadline <= time.max(self.clock.now()))
        {
            if deadline > self.clock.now() {
                self.clock.advance_to(time.min(deadline + self.surroundings.slack()));
            }
            let now = self.clock.now();
            let is_due =
                |deadline: Option<Duration>| deadline.is_some_and(|deadline| deadline <= now);
            for vm in self.vms_mut().filter(|vm| is_due(vm.deadline())) {
                vm.advance().with_context(|| vm.describe())?;
            }
            if is_due(self.surroundings.deadline()) {
                self.surroundings.advance()?;
            }
        }
        Ok(())
    }

    /// Which sockets are readable: the guests' controls, all functions', then the surroundings'.
    fn poll(&self, timeout: Duration) -> Result<Vec<bool>> {
        let sockets = self
            .guests
            .iter()
            .map(Guest::control)
            .chain(self.vms().map(|vm| vm.transport.socket()))
            .chain(self.surroundings.inputs());
        let mut polls: Vec<_> =
            sockets.map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN)).collect();
        match rustix::event::poll(&mut polls, Some(&timeout.try_into()?)) {
            Ok(_) | Err(Errno::INTR) => {
                Ok(polls.iter().map(|poll| !poll.revents().is_empty()).collect())
            }
            Err(error) => Err(error.into()),
        }
    }
}

/// Whether QEMU has closed its end of a socket, as it does on its way out.
fn is_hang_up(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
    matches!(
        kind,
        Some(ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset)
    )
}

#[cfg(test)]
mod tests {
    use std::thread;

    use ribs_sim_base::Trace;
    use ribs_sim_fabric::Topology;

    use super::*;

    const STEP: Duration = Duration::from_micros(100);

    /// Has work at each step, and is slower than real time.
    struct Laggard {
        fabric: Fabric,
        clock: Clock,
        due: Duration,
        slack: Duration,
        /// How late it has been at most.
        lateness: Duration,
    }

    impl Surroundings for Laggard {
        fn fabric(&mut self) -> &mut Fabric {
            &mut self.fabric
        }

        fn deadline(&self) -> Option<Duration> {
            Some(self.due)
        }

        fn slack(&self) -> Duration {
            self.slack
        }

        fn advance(&mut self) -> Result<()> {
            self.lateness = self.lateness.max(self.clock.now() - self.due);
            thread::sleep(2 * STEP);
            self.due += STEP;
            Ok(())
        }
    }

    fn lateness(slack: Duration) -> Duration {
        let (clock, topology) = (Clock::default(), Topology::one_switch(&[]).unwrap());
        let fabric = Fabric::new(&clock, &Trace::new(&clock), &topology, None);
        let laggard = Laggard {
            fabric,
            clock: clock.clone(),
            due: Duration::ZERO,
            slack,
            lateness: Duration::ZERO,
        };
        let mut live = Live::new(&clock, laggard, Vec::new());
        assert!(live.run_until(Duration::MAX, |live| live.surroundings.due > 20 * STEP).unwrap());
        live.surroundings.lateness
    }

    #[test]
    fn work_is_done_at_its_own_time_however_slow_the_host_is() {
        assert_eq!(lateness(Duration::ZERO), Duration::ZERO);
    }

    #[test]
    fn work_that_has_slack_is_late_by_that_and_no_more() {
        assert_eq!(lateness(2 * STEP), 2 * STEP);
    }
}
