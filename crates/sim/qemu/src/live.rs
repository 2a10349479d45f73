//! Runs guests and what surrounds them on the real clock.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use ribs_sim_base::Clock;
use ribs_sim_fabric::Fabric;
use rustix::{
    event::{PollFd, PollFlags},
    io::Errno,
};

use crate::{Guest, Job, Output};

/// Work that is due this soon is done at once, as the host cannot sleep so briefly. A short command
/// thus ends before the guest goes on, however busy the host is.
const LOOKAHEAD: Duration = Duration::from_micros(300);
/// How often [`Live::run_until`] looks at its condition when nothing happens.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// The rest of a simulation.
pub trait Surroundings {
    /// When [`Self::advance`] next has work.
    fn deadline(&self) -> Option<Duration>;
    /// Does the work that is due.
    fn advance(&mut self) -> Result<()>;
}

impl Surroundings for Fabric {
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
    clock: Clock,
}

impl<S: Surroundings> Live<S> {
    pub fn new(clock: &Clock, surroundings: S, guests: Vec<Guest>) -> Self {
        Self { guests, surroundings, clock: clock.clone() }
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
        Err(error.context(describe(guest)))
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
            self.catch_up(now())?;
            self.clock.advance_to(now());
            for (guest, readable) in self.guests.iter_mut().zip(readable.chunks(2)) {
                let served = if readable[0] { guest.serve() } else { Ok(()) };
                let heard = if readable[1] { guest.listen() } else { Ok(()) };
                heard.and(served).with_context(|| describe(guest))?;
            }
            self.catch_up(now() + LOOKAHEAD)?;
            for guest in &mut self.guests {
                guest.resume().with_context(|| describe(guest))?;
            }
        }
        Ok(true)
    }

    fn deadline(&self) -> Option<Duration> {
        self.guests.iter().filter_map(Guest::deadline).chain(self.surroundings.deadline()).min()
    }

    /// Does the work that is due by `time`, in order, so that a late start causes no timeout.
    fn catch_up(&mut self, time: Duration) -> Result<()> {
        while let Some(deadline) =
            self.deadline().filter(|&deadline| deadline <= time.max(self.clock.now()))
        {
            self.clock.advance_to(deadline);
            let is_due = |deadline: Option<Duration>| {
                deadline.is_some_and(|deadline| deadline <= self.clock.now())
            };
            for guest in self.guests.iter_mut().filter(|guest| is_due(guest.deadline())) {
                guest.advance().with_context(|| describe(guest))?;
            }
            if is_due(self.surroundings.deadline()) {
                self.surroundings.advance()?;
            }
        }
        Ok(())
    }

    /// Which of the guests' sockets are readable.
    fn poll(&self, timeout: Duration) -> Result<Vec<bool>> {
        let sockets = self.guests.iter().flat_map(Guest::sockets);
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

fn describe(guest: &Guest) -> String {
    match guest.console().trim() {
        "" => format!("in the Linux guest {}", guest.name),
        console => format!("in the Linux guest {}, whose console shows:\n{console}\n", guest.name),
    }
}
