use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, bail};
use ribs_sim_base::{Clock, Topic, Trace};
use ribs_sim_fabric::{Fabric, ManagementPort, Node};
use tempfile::TempDir;

use crate::{Output, Settings, mad_layer::MadLayer, process::Process};

/// How often the programs' sockets are looked at.
const POLL_INTERVAL: Duration = Duration::from_micros(500);

/// A program that has been started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Job(u16);

/// A CA on which the host's management programs run. They end when it is dropped.
///
/// It is passive like the rest of a simulation, and never blocks.
pub struct Workstation {
    clock: Clock,
    trace: Trace,
    mads: MadLayer,
    running: BTreeMap<Job, Process>,
    ended: BTreeMap<Job, Output>,
    last_job: u16,
    opensm: Option<Job>,
    next_poll: Duration,
    /// Last, so that it is removed after the programs have ended. Its name also names the sockets.
    folder: TempDir,
}

impl Workstation {
    /// Occupies `ca`, and uses the first of its ports that has a cable.
    pub fn new(clock: &Clock, trace: &Trace, fabric: &mut Fabric, ca: &Node) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("ribs-opensm-").rand_bytes(12).tempdir();
        let folder = folder.context("cannot make a folder for OpenSM")?;
        let port = ManagementPort::new(clock, fabric, ca);
        Ok(Self {
            clock: clock.clone(),
            trace: trace.clone(),
            mads: MadLayer::new(port, &socket_base(&folder))?,
            running: BTreeMap::new(),
            ended: BTreeMap::new(),
            last_job: 0,
            opensm: None,
            next_poll: clock.now(),
            folder,
        })
    }

    /// Starts OpenSM, whose log goes to the trace. It is an error of [`Self::advance`] if it ends.
    pub fn start_opensm(&mut self) -> Result<()> {
        self.start_opensm_with(&Settings::default())
    }

    pub fn start_opensm_with(&mut self, settings: &Settings) -> Result<()> {
        settings.write(self.folder.path())?;
        self.opensm = Some(self.start("opensm", &["--config", "../opensm.conf"])?);
        Ok(())
    }

    /// Has OpenSM, which must have finished starting, take other settings as far as it can.
    pub fn reconfigure_opensm(&mut self, settings: &Settings) -> Result<()> {
        settings.write(self.folder.path())?;
        self.opensm.and_then(|job| self.running.get(&job)).context("no OpenSM runs")?.hang_up()
    }

    /// Ends OpenSM, if it runs, with no word to the subnet.
    pub fn kill_opensm(&mut self) {
        if let Some(job) = self.opensm.take() {
            self.running.remove(&job);
            self.mads.disconnect(job.0);
        }
    }

    /// Starts a program that uses libibumad, such as `ibnetdiscover`.
    pub fn start(&mut self, program: &str, args: &[&str]) -> Result<Job> {
        self.last_job = self.last_job.checked_add(1).context("too many programs have been run")?;
        let folder = self.folder.path().join(self.last_job.to_string());
        let process = Process::spawn(folder, &socket_base(&self.folder), program, args)?;
        self.running.insert(Job(self.last_job), process);
        Ok(Job(self.last_job))
    }

    /// Given once, after the program has ended.
    pub fn take_output(&mut self, job: Job) -> Option<Output> {
        self.ended.remove(&job)
    }

    /// When [`Self::advance`] next has work.
    pub fn deadline(&self) -> Option<Duration> {
        let poll = (!self.running.is_empty()).then_some(self.next_poll);
        poll.into_iter().chain(self.mads.port.deadline()).min()
    }

    /// Does the work that is due.
    pub fn advance(&mut self) -> Result<()> {
        let now = self.clock.now();
        if self.deadline().is_none_or(|deadline| now < deadline) {
            return Ok(());
        }
        self.next_poll = now + POLL_INTERVAL;
        self.mads.advance(now, |pid| {
            self.running.iter().find(|(_, process)| process.id() == pid).map(|(job, _)| job.0)
        });

        if let Some(opensm) = self.opensm.and_then(|job| self.running.get_mut(&job)) {
            for message in opensm.new_lines()?.lines().filter_map(log_message) {
                self.trace.record("opensm", Topic::Fabric, message);
            }
        }
        for job in self.running.keys().copied().collect::<Vec<_>>() {
            let process = self.running.get_mut(&job).expect("it was just listed");
            let Some(output) = process.output()? else { continue };
            self.running.remove(&job);
            self.mads.disconnect(job.0);
            if self.opensm == Some(job) {
                let last_words = output.stderr.lines().chain(output.stdout.lines().rev()).next();
                bail!("OpenSM ended ({}): {:?}", output.status, last_words.unwrap_or_default());
            }
            self.ended.insert(job, output);
        }
        Ok(())
    }
}

fn socket_base(folder: &TempDir) -> String {
    folder.path().file_name().unwrap_or_default().to_string_lossy().into()
}

/// The text of a line such as `Jan 01 12:00:00 123456 [ABCDEF00] 0x02 -> SUBNET UP`, if it is an
/// error or a change of state.
fn log_message(line: &str) -> Option<&str> {
    let (head, message) = line.split_once(" -> ")?;
    let is_state = message == "SUBNET UP" || message.starts_with("Entering ");
    (is_state || head.ends_with("0x01")).then_some(message)
}
