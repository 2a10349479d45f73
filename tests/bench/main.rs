//! Measures the data path of the shipped mthca.sys, or with the argument `library` that of
//! `ribs-user`, for `cargo xtask bench`.
//!
//! It prints a line for each row: the operation, the batch, and nanoseconds and kernel calls for
//! each request. Under callgrind it also dumps a profile for each row, labelled with the operation,
//! the batch, the number of requests and, for the driver, the addresses of its image.

#![expect(unsafe_code, reason = "posting, exported functions, and callgrind's requests")]

mod callgrind;
mod driver;
mod library;
mod traffic;

use std::{cell::RefCell, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use ibbus::verbs::QpCapacity;
use ribs_infinihost::regs::UAR_BAR;
use ribs_sim_kernel::{Process, ProcessOptions, Task};
use ribs_tests::client::{Lab, Port};

use crate::traffic::{BURST, DEPTH, Measure, SENDS, Step, Traffic};

const CAPACITY: QpCapacity = QpCapacity {
    sends: DEPTH,
    receives: DEPTH,
    send_segments: 1,
    receive_segments: 1,
    inline_bytes: 0,
};
/// A whole lap of the rings.
const COUNTED_BURSTS: usize = DEPTH as usize / BURST;
const TIMED_BURSTS: usize = 25;

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    RcSend,
    RcWrite,
    Send,
    Receive,
    PollSends,
    PollReceives,
    PollEmpty,
    Notify,
}

const ROWS: [(&str, Operation, &[usize]); 8] = [
    ("post_send_rc_send", Operation::RcSend, &[1, 16]),
    ("post_send_rc_write", Operation::RcWrite, &[1, 16]),
    ("post_send_ud_send", Operation::Send, &[1, 16]),
    ("post_recv", Operation::Receive, &[1, 16]),
    ("poll_cq_send", Operation::PollSends, &[1, 16]),
    ("poll_cq_recv", Operation::PollReceives, &[1, 16]),
    ("poll_cq_empty", Operation::PollEmpty, &[1, 16]),
    ("req_notify_cq", Operation::Notify, &[1]),
];

struct Bench {
    lab: Lab,
    /// The program that has the traffic, unless a client in the kernel has.
    process: Option<Process>,
    /// Only its owner's threads can drop it, so after an error it is leaked.
    traffic: &'static RefCell<Option<Traffic>>,
}

impl Bench {
    /// Also gives the end of its dumps' labels.
    fn new(library: bool) -> Result<(Self, String)> {
        let mut lab = Lab::usual()?;
        lab.run(|k| Port::open_both(k).map(|_| k.sleep(Duration::from_secs(1))))?;
        let (process, traffic, bounds) = if library {
            let options = ProcessOptions { administrator: true, ..ProcessOptions::default() };
            let (process, task) =
                lab.world.spawn_program(lab.machine, options, |system| library::traffic(&system));
            (Some(process), finish(&mut lab, process, &task)?, String::new())
        } else {
            let (traffic, image) = lab.run(driver::traffic)?;
            (None, traffic, format!(" {} {}", image.start, image.end))
        };
        let mut bench =
            Self { lab, process, traffic: Box::leak(Box::new(RefCell::new(Some(traffic)))) };
        // A card that has dropped a doorbell accepts that the next ones skip ahead.
        bench.discard_doorbells(true);
        bench.run(|traffic| {
            traffic.datagram[0].arm(Measure::Not, SENDS);
            Ok(())
        })?;
        bench.discard_doorbells(false);
        Ok((bench, bounds))
    }

    fn discard_doorbells(&self, discard: bool) {
        self.lab
            .cards
            .iter()
            .for_each(|it| it.probe.inject(|faults| faults.discard_doorbells = discard));
    }

    /// Runs `body` on a thread of the traffic's owner.
    fn run<T: 'static>(
        &mut self,
        body: impl FnOnce(&mut Traffic) -> Result<T> + 'static,
    ) -> Result<T> {
        let traffic = self.traffic;
        self.spawn(move || body(traffic.borrow_mut().as_mut().context("the traffic has ended")?))
    }

    fn spawn<T: 'static>(&mut self, body: impl FnOnce() -> Result<T> + 'static) -> Result<T> {
        let Some(process) = self.process else { return self.lab.run(|_| body()) };
        let task = self.lab.world[self.lab.machine].spawn_in(process, "step", body);
        finish(&mut self.lab, process, &task)
    }

    fn finish(mut self) -> Result<()> {
        let traffic = self.traffic;
        self.spawn(move || Ok(traffic.take().map(drop)))?;
        let Lab { mut world, machine, .. } = self.lab;
        self.process.map(|process| world.finish(&world[machine].kill(process))).transpose()?;
        world.unload()
    }

    fn kernel_calls(&self) -> u64 {
        self.lab.world[self.lab.machine].statistics().calls.values().sum()
    }

    fn doorbells(&self) -> u64 {
        let counters = self.lab.cards.iter().map(|card| card.probe.counters());
        counters.map(|counters| counters.send_doorbells + counters.cq_doorbells).sum()
    }

    /// Takes a burst through every step that `operation` needs. Returns the time and the kernel
    /// calls of its own step, whose doorbells go to plain memory if it is `measured`.
    fn burst(
        &mut self,
        operation: Operation,
        batch: usize,
        measured: bool,
    ) -> Result<(Duration, u64)> {
        let steps: &[(Option<Operation>, Step)] = match operation {
            Operation::RcSend => &[
                (None, Traffic::post_receives::<true>),
                (Some(operation), Traffic::post_connected::<false>),
                (None, Traffic::finish_connected::<false>),
            ],
            Operation::RcWrite => &[
                (Some(operation), Traffic::post_connected::<true>),
                (None, Traffic::finish_connected::<true>),
            ],
            Operation::PollEmpty => &[(Some(operation), Traffic::poll_empty)],
            Operation::Notify => &[(Some(operation), Traffic::notify)],
            _ => &[
                (Some(Operation::Receive), Traffic::post_receives::<false>),
                (Some(Operation::Send), Traffic::post_datagrams),
                (None, Traffic::ring),
                (Some(Operation::PollSends), Traffic::poll_sends),
                (Some(Operation::PollReceives), Traffic::poll_receives),
            ],
        };
        let mut cost = (Duration::ZERO, 0);
        for &(kind, step) in steps {
            let own = kind == Some(operation);
            let batch = if own { batch } else { BURST };
            let measure = match self.process {
                _ if !(own && measured) => Measure::Not,
                Some(_) => Measure::InVerbs,
                None => Measure::Throughout,
            };
            let calls = self.kernel_calls();
            self.lab.world[self.lab.machine].trap_bar(UAR_BAR, measure == Measure::Not);
            let time = self.run(move |traffic| step(traffic, batch, measure))?;
            self.lab.world[self.lab.machine].trap_bar(UAR_BAR, true);
            if own {
                cost = (time, self.kernel_calls() - calls);
            }
        }
        Ok(cost)
    }

    /// Bursts whose doorbells all reach the card, which checks them. They also warm up.
    fn rehearse(&mut self, operation: Operation, batch: usize) -> Result<()> {
        // Management traffic rings too, now and then.
        let mut rung = u64::MAX;
        for _ in 0..3 {
            let before = self.doorbells();
            self.burst(operation, batch, false)?;
            rung = rung.min(self.doorbells() - before);
        }
        let expected = match operation {
            Operation::RcSend | Operation::RcWrite | Operation::Send => BURST / batch + 1,
            Operation::PollEmpty => 0,
            Operation::Notify => BURST,
            _ => 2,
        };
        ensure!(rung == expected as u64, "{rung} doorbells were rung, and not {expected}");
        Ok(())
    }
}

fn finish<T>(lab: &mut Lab, process: Process, task: &Task<Result<T>>) -> Result<T> {
    lab.world.finish(task).map_err(|error| match lab.world[lab.machine].crash(process) {
        Some(fault) => anyhow!("the program crashed: {fault}"),
        None => error,
    })?
}

fn main() -> Result<()> {
    let (mut bench, bounds) =
        Bench::new(std::env::args().nth(1).is_some_and(|it| it == "library"))?;
    let bursts = if callgrind::is_running() { COUNTED_BURSTS } else { TIMED_BURSTS };
    callgrind::start_instrumentation();
    for (name, operation, batches) in ROWS {
        for &batch in batches {
            bench.rehearse(operation, batch)?;
            let costs = (0..bursts).map(|_| bench.burst(operation, batch, true));
            let mut costs = costs.collect::<Result<Vec<_>>>()?;
            let requests = bursts * BURST;
            callgrind::dump(&format!("{name} {batch} {requests}{bounds}"));
            costs.sort();
            let nanoseconds = costs[bursts / 2].0.as_nanos() as f64 / BURST as f64;
            let calls = costs.iter().map(|cost| cost.1).sum::<u64>() as f64 / requests as f64;
            println!("{name}\t{batch}\t{nanoseconds:.1}\t{calls:.2}");
        }
    }

    let was_notified = |traffic: &mut Traffic| traffic.datagram[1].was_notified();
    ensure!(!bench.run(was_notified)?, "the armed CQ had an event while it was empty");
    bench.burst(Operation::Send, BURST, false)?;
    ensure!(bench.run(was_notified)?, "the armed CQ had no event");
    bench.finish()
}
