//! Each firmware command of start-up, of resume and of making a connection fails in turn.

use std::{
    sync::mpsc::{self, Receiver, Sender},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use ibbus::{
    upper::{
        ConnectRequest, ConnectionEvent, Handler, Incoming, ListenRequest, Offer, Path,
        PathRequest, Patience,
    },
    verbs::{CompletionStatus, QpKind, Work},
};
use ribs_infinihost::cmd::Opcode;
use ribs_sim_hca::CommandFault;
use ribs_sim_kernel::{Kernel, Machine};
use ribs_tests::client::{Peer, Port, completions, passive};

use super::{
    REFUSED,
    bench::{Bench, MINUTE, SECOND},
};
use crate::rig::Kind;

const TRANSITIONS: [Opcode; 3] = [Opcode::RST2INIT_QP, Opcode::INIT2RTR_QP, Opcode::RTR2RTS_QP];

/// Calls `act` with its first command failing, then its second, and so on until none is left. Each
/// failure must be logged once, by name, and `after` is then told whether it ended the card's life.
/// Asserts that `expected` were among them.
fn sweep(
    bench: &mut Bench,
    expected: &[Opcode],
    mut act: impl FnMut(&mut Bench) -> Result<()>,
    mut after: impl FnMut(&mut Bench, Opcode, &str) -> Result<()>,
) -> Result<()> {
    let probe = bench.probe();
    for before in 0.. {
        probe.inject(|faults| faults.nth_command = Some((before, CommandFault::Fail(REFUSED))));
        act(bench)?;
        probe.inject(|faults| faults.nth_command = None);
        // The driver may have yet to see the answer.
        bench.run_for(SECOND / 100)?;
        let Some(&opcode) = probe.counters().faulted_commands.get(before as usize) else { break };
        let (log, cause) =
            (bench.news(), format!("the firmware refused {opcode:?} with {REFUSED:?}"));
        let [line] = &log[..] else { panic!("command {before}, {opcode:?}: {log:#?}") };
        let outcome = line.strip_suffix(&cause).with_context(|| format!("{opcode:?}: {line}"))?;
        after(bench, opcode, outcome).with_context(|| format!("command {before}: {line}"))?;
    }
    let failed = probe.counters().faulted_commands;
    assert!(expected.iter().all(|opcode| failed.contains(opcode)), "{failed:?}");
    Ok(())
}

const RESETTING: &str = "resetting the card: ";
const OF_START_UP: [Opcode; 5] =
    [Opcode::QUERY_FW, Opcode::INIT_HCA, Opcode::NOP, Opcode::INIT_IB, Opcode::WRITE_MGM];

#[test]
fn each_command_of_start_up_may_fail() -> Result<()> {
    let mut bench = Bench::new(Kind::Lx, 0, 2, &[])?;
    bench.detach()?;
    let disable = |bench: &mut Bench| bench.rig.act(Machine::disable, 0);
    disable(&mut bench)?;
    let start = |bench: &mut Bench| {
        let device = bench.rig.device(0);
        match bench.rig.run(|alpha| alpha.enable(&device))? {
            Ok(()) => bench.assert_pings(),
            Err(_) => Ok(()),
        }
    };
    sweep(&mut bench, &OF_START_UP, start, |bench, _, _| {
        if bench.rig.alpha().adapter("ib0").is_some() { disable(bench) } else { Ok(()) }
    })?;
    bench.assert_pings()?;
    bench.unload()
}

#[test]
fn each_command_of_resume_may_fail() -> Result<()> {
    let mut bench = Bench::new(Kind::Lx, 1, 2, &[])?;
    bench.sleep()?;
    let resume = |bench: &mut Bench| {
        bench.run_for(MINUTE)?;
        bench.wake()?;
        bench.assert_pings()
    };
    sweep(&mut bench, &OF_START_UP, resume, |bench, _, _| bench.sleep())?;
    bench.unload()
}

#[test]
fn each_command_of_a_connection_in_ipoib_may_fail() -> Result<()> {
    let mut bench = Bench::new(Kind::Lx, 2, 2, &["CmEnabled=1"])?;
    let end_connections = |bench: &mut Bench| bench.run_for(5 * MINUTE / 2);
    end_connections(&mut bench)?;
    let connect = |bench: &mut Bench| {
        bench.assert_pings()?;
        bench.run_with_traffic(SECOND, |_| false)
    };
    sweep(&mut bench, &TRANSITIONS, connect, |bench, _, outcome| {
        if outcome == RESETTING {
            bench.recover()?;
        }
        bench.assert_pings_of(9000)?;
        end_connections(bench)
    })?;
    bench.unload()
}

#[test]
fn each_command_of_a_connection_through_the_cm_may_fail() -> Result<()> {
    let mut bench = Bench::new(Kind::Lx, 3, 2, &[])?;
    let try_to_connect = |bench: &mut Bench| {
        bench.run_with_traffic(Duration::ZERO, |_| false)?;
        bench.with_client(|k, client| Ok(converse(k, &client.port))).map(drop)
    };
    let expected = [&TRANSITIONS[..], &[Opcode::SW2HW_CQ, Opcode::TO_RST_QP]].concat();
    sweep(&mut bench, &expected, try_to_connect, |bench, _, outcome| {
        if outcome == RESETTING {
            bench.recover()?;
        }
        bench.with_client(|k, client| converse(k, &client.port))?;
        bench.run_for(MINUTE)
    })?;
    bench.unload()
}

enum Step {
    Path(ibbus::Result<Path>),
    Incoming(Box<Incoming>),
    Replied,
    Established,
    Ended,
}

struct Steps(Sender<Step>);

impl Handler for Steps {
    fn path(&self, _: u64, path: ibbus::Result<&Path>) {
        _ = self.0.send(Step::Path(path.copied()));
    }

    fn incoming(&self, _: u64, request: Incoming) {
        _ = self.0.send(Step::Incoming(request.into()));
    }

    fn connection(&self, _: u64, event: ConnectionEvent<'_>) {
        _ = self.0.send(match event {
            ConnectionEvent::Replied(_) => Step::Replied,
            ConnectionEvent::Established(_) => Step::Established,
            _ => Step::Ended,
        });
    }
}

/// Panics if the client is left waiting.
fn next(k: &Kernel, steps: &Receiver<Step>) -> Step {
    let mut attempts = (0..1000).map(|_| {
        k.sleep(SECOND / 100);
        steps.try_recv()
    });
    attempts.find_map(Result::ok).expect("the client hears nothing")
}

/// Connects a port to itself, sends a message, and disconnects.
fn converse(k: &Kernel, port: &Port) -> Result<()> {
    let (passive, (sender, steps), kind, service_id) =
        (&passive(), mpsc::channel(), QpKind::RC, 77);
    let client = port.interface.open(passive, Steps(sender))?;
    let (dgid, patience) = (client.query_port(1)?.gid, Patience { timeout_ms: 200, retries: 2 });
    client.query_path(
        0,
        &PathRequest { port: 1, pkey: 0xffff, dgid, patience, ..Default::default() },
    )?;
    let Step::Path(path) = next(k, &steps) else { panic!("another callback came first") };
    let _listener =
        client.listen(0, &ListenRequest { service_id, kind, backlog: 1, ..Default::default() })?;

    let ([mut a, mut b], offer) = (Peer::apart([port; 2], kind)?, Offer::default());
    b.receive(0)?;
    let request =
        ConnectRequest { service_id, ip: None, offer, path: path?, patience, kind, retry_count: 6 };
    let ours = client.connect(passive, 1, a.qp, &request)?;
    let Step::Incoming(incoming) = next(k, &steps) else { anyhow::bail!("no request came") };
    let _theirs = incoming.accept(passive, 2, b.qp, &offer)?;
    ensure!(matches!(next(k, &steps), Step::Replied));
    ours.establish(passive, &[])?;
    for _ in 0..2 {
        ensure!(matches!(next(k, &steps), Step::Established));
    }
    a.sends.submit(&[Work::send(0, &[a.region.span(0..8)?])]).status.ok()?;
    ensure!(completions(k, &mut b.receive_cq, 1)?[0].status == CompletionStatus::SUCCESS);
    Ok(())
}
