//! `ribs-sim stress`: a range of seeds, on every core.

use std::{
    collections::BTreeMap,
    env,
    io::{self, IsTerminal},
    num::NonZero,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    path::PathBuf,
    sync::{Mutex, mpsc},
    thread,
};

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use ribs_package::Package;
use ribs_sim_kernel::Setting;

use super::{FAULTS, Plan, Run};
use crate::cli::{open_packages, say};

#[derive(Args)]
pub(crate) struct Arguments {
    /// The seeds from A up to but without B; a single one also shows its trace
    #[arg(long, value_name = "A..B", value_parser = parse_seeds, allow_hyphen_values = true)]
    seeds: Range<u64>,
    /// The folder that holds the packages and ribs-test.cer: dist, or the unpacked zip
    #[arg(long, value_name = "DIR", default_value = "dist")]
    packages: PathBuf,
    /// Write every packet of a single seed to FILE, for Wireshark
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
    /// Change a driver setting on every machine, whatever the seed chose; may be repeated
    #[arg(long = "set", value_name = "NAME=VALUE")]
    settings: Vec<Setting>,
}

fn parse_seeds(text: &str) -> Result<Range<u64>, String> {
    let (first, end) = text.split_once("..").ok_or("a range is written A..B, such as 0..200")?;
    let number = |text: &str| {
        text.parse::<u64>().map_err(|_| format!("{text:?} is no number from 0 to {}", u64::MAX))
    };
    let seeds = number(first)?..number(end)?;
    if seeds.is_empty() {
        return Err("it holds no seed: B is left out, and so must be greater than A".into());
    }
    Ok(seeds)
}

pub(crate) struct Stress<'a> {
    arguments: &'a Arguments,
    packages: Vec<Package>,
    /// The run, if there is only one.
    single: Option<Run>,
}

/// How a seed fared.
struct Outcome {
    seed: u64,
    staged: Vec<(&'static str, bool)>,
    failure: Option<String>,
}

impl<'a> Stress<'a> {
    /// An error is a fault of the input.
    pub fn new(arguments: &'a Arguments) -> Result<Self> {
        let Arguments { seeds, packages, pcap, settings } = arguments;
        let is_single = seeds.end - seeds.start == 1;
        ensure!(is_single || pcap.is_none(), "--pcap takes a single seed, such as --seeds 7..8");
        let packages = open_packages(packages)?;
        let mut first = Run::new(Plan::new(seeds.start), &packages, settings)?;
        pcap.iter().try_for_each(|path| first.capture(path))?;
        Ok(Self { arguments, packages, single: is_single.then_some(first) })
    }

    pub fn run(self) -> Result<()> {
        let Self { arguments, packages, single } = self;
        let mut summary = Summary::new(arguments);
        if let Some(mut run) = single {
            say(format_args!("== {}", Plan::new(arguments.seeds.start)));
            run.world().watch(|entry| say(entry));
            summary.add(play(arguments.seeds.start, run));
            return summary.conclude();
        }
        let seeds = Mutex::new(arguments.seeds.clone());
        let next = || seeds.lock().expect("taking a seed cannot panic").next();
        thread::scope(|scope| {
            let (sender, outcomes) = mpsc::channel();
            for _ in 0..thread::available_parallelism().map_or(1, NonZero::get) {
                let (sender, packages) = (sender.clone(), &packages);
                scope.spawn(move || {
                    while let Some(seed) = next() {
                        let run = Run::new(Plan::new(seed), packages, &arguments.settings);
                        let run = run.expect("the first seed has shown that the input is good");
                        sender.send(play(seed, run)).expect("the summary waits for every seed");
                    }
                });
            }
            drop(sender);
            outcomes.into_iter().for_each(|outcome| summary.add(outcome));
        });
        summary.conclude()
    }
}

fn play(seed: u64, mut run: Run) -> Outcome {
    let outcome = catch_unwind(AssertUnwindSafe(|| run.play()));
    let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("the simulator panicked")));
    let failure = outcome.err().map(|error| {
        let history: String = run.history().iter().map(|line| format!("{line}\n")).collect();
        format!("{}\n{history}{error:#}", Plan::new(seed))
    });
    Outcome { seed, staged: run.staged().to_vec(), failure }
}

struct Summary<'a> {
    arguments: &'a Arguments,
    done: u64,
    failed: u64,
    /// How often each fault was staged, and how often it took effect.
    faults: BTreeMap<&'static str, [u64; 2]>,
}

impl<'a> Summary<'a> {
    fn new(arguments: &'a Arguments) -> Self {
        Self { arguments, done: 0, failed: 0, faults: BTreeMap::new() }
    }

    fn add(&mut self, Outcome { seed, staged, failure }: Outcome) {
        self.done += 1;
        for (name, took_effect) in staged {
            let [staged, effective] = self.faults.entry(name).or_default();
            *staged += 1;
            *effective += u64::from(took_effect);
        }
        if let Some(failure) = failure {
            self.failed += 1;
            show_progress("");
            say(format_args!("seed {seed} failed: {failure}\nreplay: {}\n", self.replay(seed)));
        }
        let (Self { done, failed, .. }, Range { start, end }) = (&self, &self.arguments.seeds);
        show_progress(&format!("{done} of {} seeds, {failed} failed", end - start));
    }

    fn replay(&self, seed: u64) -> String {
        let Arguments { packages, settings, .. } = self.arguments;
        let program = env::args_os().next().unwrap_or("ribs-sim".into());
        let (program, packages) = (program.to_string_lossy(), packages.to_string_lossy());
        let (program, packages) = (quoted(&program), quoted(&packages));
        let settings = settings.iter().map(|it| format!(" --set {}", quoted(&it.to_string())));
        let (end, settings) = (seed + 1, settings.collect::<String>());
        format!("{program} stress --seeds {seed}..{end} --packages {packages}{settings}")
    }

    fn conclude(self) -> Result<()> {
        show_progress("");
        say(format_args!("{:32} {:>8} {:>12}", "Fault", "Staged", "Took effect"));
        for fault in FAULTS {
            let [staged, effective] = self.faults.get(fault.name).copied().unwrap_or_default();
            say(format_args!("{:32} {staged:8} {effective:12}", fault.name));
        }
        let Self { done, failed, .. } = self;
        ensure!(failed == 0, "{failed} of {done} seeds failed");
        say(format_args!("\n{done} of {done} seeds passed."));
        Ok(())
    }
}

/// Replaces the last line of a terminal.
fn show_progress(line: &str) {
    if io::stderr().is_terminal() {
        eprint!("\r\x1b[K{line}");
    }
}

/// As one word for a shell.
fn quoted(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "/.-_=,:+".contains(c);
    if word.chars().all(is_plain) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}
