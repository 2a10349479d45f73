//! When each port sweeps, and the window of queries that all of them share.

use alloc::vec::Vec;
use core::{mem, time::Duration};

use ibbus::Status;
use ribs_wire::{
    lid,
    mad::{Attribute, ClassPortInfo},
    records::{CAPABILITY_MATCH_SUPPORTED, PortInfoRecord},
    sa::SaMad,
    smp::PortCapabilities,
};

use crate::{
    Answer, Inventory, MAX_PORTS, Query, Question,
    query::Trouble,
    visit::{Candidate, Visit},
};

/// The most queries that an HCA has in flight.
pub const WINDOW: usize = 16;
/// The wait before a sweep is repeated unasked, as it is while anything is in doubt.
const REST: Duration = Duration::from_secs(5);
/// How often a sweep that met trouble is repeated, with waits that double.
const REPEATS: u32 = 3;
/// After a removal, sweeps look out for the return for this long: enough for a server to restart.
/// Their waits double, up to [`LONGEST_REST`].
const SEARCH: Duration = Duration::from_secs(30 * 60);
const LONGEST_REST: Duration = Duration::from_secs(60);

/// When to sweep.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    Never,
    #[default]
    OnDemand,
    /// On demand too. The time runs from one sweep's beginning to the next one's.
    Every(Duration),
}

impl Mode {
    /// From the setting `IocPollInterval`.
    pub fn from_interval(interval: u32) -> Self {
        match interval {
            0 => Self::Never,
            1 => Self::OnDemand,
            _ => Self::Every(Duration::from_millis(interval.into())),
        }
    }
}

/// With the LID of the unit's port, or zero for the administrator.
type Complaint = (u16, Trouble);

#[derive(Debug, Default)]
struct Sweep {
    port: u16,
    running: bool,
    /// When one is wanted, whatever the period.
    due: Option<Duration>,
    began: Duration,
    repeats: u32,
    /// The administrator has answered.
    listed: bool,
    /// The port was not Active when it was last tried.
    is_down: bool,
    waiting: Vec<Candidate>,
    /// Of this sweep, the one with the lowest LID.
    complaint: Option<Complaint>,
    logged: Option<Complaint>,
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "the window is allocated once")]
enum Work {
    Survey(Question),
    Visit(Visit),
}

#[derive(Debug)]
struct Job {
    port: u16,
    /// Of its query, if that is in flight.
    token: Option<u64>,
    work: Work,
}

/// Finds the I/O units that one HCA can reach.
#[derive(Debug, Default)]
pub struct Discovery {
    inventory: Inventory,
    mode: Mode,
    sweeps: Vec<Sweep>,
    jobs: Vec<Job>,
    last_token: u64,
    /// A sweep that changed the inventory has ended.
    news: bool,
    /// When a sweep last removed something.
    last_loss: Option<Duration>,
}

impl Discovery {
    /// Forgets the queries in flight, keeps the inventory, and wants a sweep from each port.
    pub fn start(&mut self, ports: u16) -> ibbus::Result {
        self.jobs.clear();
        self.sweeps.clear();
        self.jobs.try_reserve_exact(WINDOW)?;
        self.sweeps.try_reserve_exact(ports.into())?;
        let due = Some(Duration::ZERO);
        self.sweeps.extend((1..=ports).map(|port| Sweep { port, due, ..Sweep::default() }));
        Ok(())
    }

    /// A sweep that is running goes on to its end.
    pub fn set_mode(&mut self, mode: Mode) {
        self.mode = mode;
    }

    /// Wants a sweep that begins from now on, from one port or from all.
    pub fn demand(&mut self, port: Option<u16>) {
        for sweep in self.sweeps.iter_mut().filter(|it| port.is_none_or(|port| it.port == port)) {
            (sweep.due, sweep.repeats) = (Some(Duration::ZERO), 0);
        }
    }

    pub fn inventory(&self) -> &Inventory {
        &self.inventory
    }

    /// Whether a sweep has changed the inventory since this was last asked.
    pub fn take_news(&mut self) -> bool {
        mem::take(&mut self.news)
    }

    /// Has the next sweep bring news whatever it finds, as the last has not got through.
    pub fn repeat_news(&mut self) {
        self.inventory.changed = true;
    }

    /// When to call [`Self::poll`], if nothing else is called first.
    pub fn deadline(&self) -> Option<Duration> {
        let starts = self.sweeps.iter().filter_map(|sweep| sweep.next_start(self.mode));
        starts.min().filter(|_| self.jobs.len() < WINDOW)
    }

    /// The next query. Call it until it gives `None`, after every other call.
    pub fn poll(&mut self, now: Duration) -> Option<Query> {
        self.fill_window(now);
        let job = self.jobs.iter_mut().find(|job| job.token.is_none())?;
        self.last_token = self.last_token.wrapping_add(1);
        job.token = Some(self.last_token);
        let question = match &job.work {
            Work::Survey(question) => *question,
            Work::Visit(visit) => visit.question(),
        };
        Some(Query { token: self.last_token, port: job.port, question })
    }

    fn fill_window(&mut self, now: Duration) {
        for sweep in &mut self.sweeps {
            let port = sweep.port;
            if self.jobs.len() < WINDOW && sweep.next_start(self.mode).is_some_and(|at| at <= now) {
                (sweep.running, sweep.due, sweep.began) = (true, None, now);
                (sweep.listed, sweep.is_down, sweep.complaint) = (false, false, None);
                self.inventory.begin_sweep(port);
                self.jobs.push(Job {
                    port,
                    token: None,
                    work: Work::Survey(Question::Administrator),
                });
            }
        }
        for sweep in &mut self.sweeps {
            let port = sweep.port;
            while self.jobs.len() < WINDOW
                && let Some(candidate) = sweep.waiting.pop()
            {
                self.jobs.push(Job {
                    port,
                    token: None,
                    work: Work::Visit(Visit::new(port, candidate)),
                });
            }
        }
    }

    pub fn answer(&mut self, now: Duration, token: u64, answer: ibbus::Result<Answer<'_>>) {
        let mut jobs = self.jobs.iter_mut().enumerate();
        let Some((index, job)) = jobs.find(|(_, job)| job.token == Some(token)) else { return };
        let Some(sweep) = self.sweeps.iter_mut().find(|it| it.port == job.port) else { return };
        job.token = None;
        let answer = answer.map_err(Trouble::from);
        let (lid, progress) = match &mut job.work {
            Work::Survey(question) => (0, answer.and_then(|answer| sweep.survey(question, answer))),
            Work::Visit(visit) => (visit.candidate.lid, answer.and_then(|it| visit.answer(it))),
        };
        if progress == Ok(false) {
            return;
        }
        let trouble = match (progress, self.jobs.swap_remove(index).work) {
            (Ok(_), Work::Visit(visit)) => {
                self.inventory.record(visit.sighting).err().or(visit.flaw)
            }
            (progress, _) => progress.err(),
        };
        if let Some(trouble) = trouble {
            sweep.complain(lid, trouble);
        }
        let port = sweep.port;
        if sweep.waiting.is_empty() && self.jobs.iter().all(|job| job.port != port) {
            self.finish(now, port);
        }
    }

    fn finish(&mut self, now: Duration, port: u16) {
        let is_down = |port| self.sweeps.iter().any(|it| it.port == port && it.is_down);
        let complete = self.sweeps.iter().find(|it| it.port == port && it.listed && !it.is_down);
        let doubt =
            complete.is_some_and(|it| self.inventory.end_sweep(port, (it.began, now), is_down));
        self.news |= self.inventory.take_change();
        if self.inventory.take_loss() {
            self.last_loss = Some(now);
        }
        let searched = self.last_loss.map(|at| now.saturating_sub(at)).filter(|&it| it < SEARCH);
        let search = searched.map(|it| it.clamp(REST, LONGEST_REST));
        if let Some(sweep) = self.sweeps.iter_mut().find(|it| it.port == port) {
            sweep.rest(now, doubt.then_some(REST).or(search));
        }
    }
}

impl Sweep {
    fn next_start(&self, mode: Mode) -> Option<Duration> {
        match mode {
            _ if self.running => None,
            Mode::Never => None,
            Mode::OnDemand => self.due,
            Mode::Every(period) => {
                Some(self.began.saturating_add(period).min(self.due.unwrap_or(Duration::MAX)))
            }
        }
    }

    /// Takes an answer of the administrator's, and says whether that was the last that is needed.
    fn survey(&mut self, question: &mut Question, answer: Answer<'_>) -> Result<bool, Trouble> {
        if *question == Question::Administrator {
            let mad: &SaMad = answer.mad(ClassPortInfo::ID, 0)?.as_ref();
            let capabilities = mad.attribute::<ClassPortInfo>().capability_mask();
            *question =
                Question::Ports { filtered: capabilities & CAPABILITY_MATCH_SUPPORTED != 0 };
            return Ok(false);
        }
        for record in answer.records::<PortInfoRecord>()? {
            let (lid, info) = (record.lid(), record.info());
            let offers = info.capability_mask().contains(PortCapabilities::DEVICE_MANAGEMENT);
            // A switch has a record for each of its ports, all with one LID.
            if offers
                && lid::is_unicast(lid)
                && let Err(index) = self.waiting.binary_search_by_key(&lid, |it| it.lid)
            {
                if self.waiting.len() == MAX_PORTS {
                    self.complain(0, Trouble::TooMany(MAX_PORTS, "ports of I/O units"));
                    break;
                }
                self.waiting.try_reserve(1)?;
                self.waiting.insert(index, Candidate { lid, prefix: info.gid_prefix() });
            }
        }
        self.listed = true;
        Ok(true)
    }

    fn complain(&mut self, lid: u16, trouble: Trouble) {
        if let Trouble::Failed(Status::PORT_NOT_ACTIVE | Status::LOST | Status::CANCELLED) = trouble
        {
            self.is_down = true;
            self.waiting.clear();
        } else if self.complaint.is_none_or(|(lowest, _)| lid < lowest) {
            self.complaint = Some((lid, trouble));
        }
    }

    /// Plans the next sweep, after `wait` at the latest. Trouble is logged once, and the fabric's only when it has outlasted a
    /// repeat.
    fn rest(&mut self, now: Duration, mut wait: Option<Duration>) {
        (self.running, self.waiting) = (false, Vec::new());
        if self.is_down {
            return;
        }
        match self.complaint {
            None => (self.repeats, self.logged) = (0, None),
            Some((lid, trouble)) => {
                let port = self.port;
                let matters = self.repeats > 0 || trouble == Trouble::Failed(Status::NO_MEMORY);
                if matters && self.logged.replace((lid, trouble)) != self.complaint {
                    match lid {
                        0 => log::warn!(
                            "port {port} cannot list the I/O units at the subnet administrator: {trouble}"
                        ),
                        _ => log::warn!(
                            "port {port} cannot read all of the I/O unit at LID {lid}: {trouble}"
                        ),
                    }
                }
                if self.repeats < REPEATS {
                    wait = wait.into_iter().chain([REST.saturating_mul(1 << self.repeats)]).min();
                    self.repeats += 1;
                }
            }
        }
        self.due = self.due.or(wait.map(|wait| now.saturating_add(wait)));
    }
}
