//! The HCA, the cable or the program goes, in the midst of things.

use std::{cell::Cell, rc::Rc, time::Duration};

use anyhow::{Context, Result, ensure};
use ibbus::{Status, upper::AgentRequest, verbs::*};
use ribs_sim::Options;
use ribs_sim_kernel::Process;
use ribs_user::{Adapter, Error};

use crate::rig::*;

const LOST: Error = Error::Status(Status::LOST);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Disable,
    Rebalance,
    Sleep,
    Pull,
    /// mthca resets the card by itself.
    Failure,
}

const WAYS: [Way; 5] = [Way::Disable, Way::Rebalance, Way::Sleep, Way::Pull, Way::Failure];

impl Site {
    /// Returns once the HCA is gone, or is back already.
    fn take_hca(&mut self, way: Way) -> Result<()> {
        match way {
            Way::Disable => self.manage(|machine, hca| machine.disable(hca))??,
            Way::Rebalance => self.manage(|machine, hca| machine.restart(hca))??,
            Way::Sleep => self.manage(|machine, _| machine.sleep())??,
            Way::Pull => self.manage(|machine, hca| machine.surprise_remove(hca))??,
            Way::Failure => {
                let probe = &self.card.as_ref().context("there is no card")?.probe;
                probe.inject(|faults| faults.eq_overflow = true);
                self.world.run_for(Duration::from_secs(3))?;
            }
        }
        Ok(())
    }

    /// Shows that programs can use the HCA again, unless it was pulled out.
    fn bring_hca_back(&mut self, way: Way) -> Result<()> {
        match way {
            Way::Disable => self.manage(|machine, hca| machine.enable(hca))??,
            Way::Sleep => self.manage(|machine, _| machine.wake())?,
            Way::Pull => return Ok(()),
            Way::Rebalance | Way::Failure => {}
        }
        self.wait_for_ports()?;
        self.run(USER, |adapter| transfer(&adapter, &Cell::new(0), 3))
    }
}

fn in_every_way(seeds: u64, test: impl Fn(&mut Site, Way) -> Result<()>) -> Result<()> {
    for (kind, way) in
        [Kind::Card, Kind::Soft].into_iter().flat_map(|kind| WAYS.map(|way| (kind, way)))
    {
        for seed in (0..seeds).filter(|_| (kind, way) != (Kind::Soft, Way::Failure)) {
            let mut site = Site::new(kind, Options { seed, ..Options::default() })?;
            let outcome = test(&mut site, way).and_then(|()| site.world.unload());
            outcome.with_context(|| format!("{kind:?}, {way:?}, seed {seed}"))?;
        }
    }
    Ok(())
}

/// Writes to a peer and checks what arrives, counting the rounds.
fn transfer(adapter: &Adapter, rounds: &Cell<u64>, limit: u64) -> Result<()> {
    let (_connections, [mut near, far]) = connected(adapter)?;
    let _listener = adapter.listen(&listening())?;
    let _locked = near.pd.register(vec![0; 100], Access::empty())?;
    while rounds.get() < limit {
        let data = pattern(rounds.get(), 3000);
        near.region.write(0, &data)?;
        near.work(
            Operation::RDMA_WRITE,
            near.region.segment(0..3000)?,
            far.region.info().remote(0),
        )?;
        ensure!(far.bytes(0, 3000)? == data, "the data differs");
        rounds.update(|rounds| rounds + 1);
        // Time passes only while every thread waits.
        if rounds.get().is_multiple_of(8) {
            Process::current().context("no process")?.sleep(Duration::from_millis(20));
        }
    }
    Ok(())
}

fn is_loss(error: &anyhow::Error) -> bool {
    error.downcast_ref() == Some(&LOST) || error.downcast_ref() == Some(&Status::LOST)
}

type Running = (Process, ribs_sim_kernel::Task<Result<()>>);

/// Starts a program that transfers until it fails, and runs until that is under way.
fn start_transfer(site: &mut Site) -> Result<Running> {
    let rounds = Rc::new(Cell::new(0));
    let counted = rounds.clone();
    let program = site.spawn(USER, move |adapter| transfer(&adapter, &counted, u64::MAX));
    site.world.wait_for("a transfer", Duration::from_secs(5), |_| rounds.get() > 2)?;
    Ok(program)
}

#[test]
fn a_transfer_fails_as_lost_however_the_hca_goes() -> Result<()> {
    in_every_way(3, |site, way| {
        let program = start_transfer(site)?;
        site.take_hca(way)?;
        // It still has the old HCA open when the new one starts.
        site.bring_hca_back(way)?;
        let error = site.finish(program).err().context("the transfer went on")?;
        ensure!(is_loss(&error), "{error:?}");
        Ok(())
    })
}

#[test]
fn the_hca_does_not_wait_for_a_suspended_program() -> Result<()> {
    in_every_way(1, |site, way| {
        let program = start_transfer(site)?;
        site.world[site.machine].suspend(program.0);
        site.take_hca(way)?;
        site.bring_hca_back(way)?;
        site.world[site.machine].resume(program.0);
        let error = site.finish(program).err().context("the transfer went on")?;
        ensure!(is_loss(&error), "{error:?}");
        Ok(())
    })
}

/// Disabling the HCA while OpenSM ran crashed Windows.
#[test]
#[expect(unsafe_code, reason = "a program touches memory that has been revoked")]
fn r1_pending_reads_fail_and_every_call_after_them() -> Result<()> {
    in_every_way(1, |site, way| {
        let program = site.spawn(ADMINISTRATOR, |adapter| {
            let process = Process::current().context("no process")?;
            let ([mut connection, _other], [mut near, mut far]) = connected(&adapter)?;
            let (listener, watch) = (adapter.listen(&listening())?, adapter.watch()?);
            let locked = near.pd.register(pattern(1, 100), Access::empty())?;
            near.region.write(0, &[1])?;
            let threads = [
                process.spawn("cq", move || far.cq.next(None).err()),
                process.spawn("listener", move || listener.next(None).err()),
                process.spawn("connection", move || connection.wait_until_ended(None).err()),
                process.spawn("watch", move || {
                    std::iter::repeat_with(|| watch.next(None)).find_map(Result::err)
                }),
            ];
            let mut mads = adapter.mads()?;
            mads.serve(&AgentRequest { port: 1, management_class: 9, class_version: 1, oui: 0 })?;
            assert_eq!(mads.next(None), Err(LOST));
            assert_eq!(threads.map(|thread| process.join(thread)), [const { Some(LOST) }; 4]);

            let segments = [near.region.segment(0..1)?];
            let posted = near.sends.post(&[SendRequest::new(1, Operation::SEND, &segments)]);
            assert_eq!(posted, Posted { count: 0, status: Status::LOST });
            assert_eq!(near.cq.poll(&mut [Completion::default()]), Err(Status::LOST));
            assert_eq!(
                [near.cq.arm(Arm::NEXT), near.region.write(0, &[1])],
                [Err(Status::LOST); 2]
            );
            assert_eq!(adapter.alloc_pd().err(), Some(LOST));
            // SAFETY: the region's first byte stays readable while the region lives.
            assert_eq!(unsafe { near.region.as_ptr().read_volatile() }, 0);
            assert_eq!(locked.into_memory(), Some(pattern(1, 100)));
            Ok(())
        });
        site.world.run_for(Duration::from_secs(2))?;
        site.take_hca(way)?;
        site.bring_hca_back(way)?;
        site.finish(program)
    })
}

/// Pulling the cable during a user-mode transfer crashed Windows.
#[test]
fn r2_a_transfer_ends_with_an_error_when_the_cable_is_pulled() -> Result<()> {
    for port in [1, 2] {
        let mut site = Site::new(Kind::Card, Options::default())?;
        let guid = site.card.as_ref().context("there is no card")?.guid;
        let program = start_transfer(&mut site)?;
        site.world.fabric.set_plugged(guid, port, false);
        let error = site.finish(program).err().context("the transfer went on")?;
        assert_eq!(error.to_string(), "RETRY_EXCEEDED");
        site.world.fabric.set_plugged(guid, port, true);
        site.bring_hca_back(Way::Failure)?;
        site.world.unload()?;
    }
    Ok(())
}

#[test]
fn a_program_that_is_killed_at_any_point_leaves_nothing_even_as_the_hca_goes() -> Result<()> {
    for (kind, seed) in
        [Kind::Card, Kind::Soft].into_iter().flat_map(|kind| (0..6).map(move |seed| (kind, seed)))
    {
        let mut site = Site::new(kind, Options { seed, ..Options::default() })?;
        for pause in (0..10).map(|step| Duration::from_micros(seed + step * step * step * 20)) {
            let (process, _) =
                site.spawn(USER, |adapter| transfer(&adapter, &Cell::new(0), u64::MAX));
            site.world.run_for(pause)?;
            site.manage(|machine, _| machine.kill(process))?;
        }
        let (process, _) = start_transfer(&mut site)?;
        let exit = site.world[site.machine].kill(process);
        site.take_hca(WAYS[seed as usize % 4])?;
        site.bring_hca_back(WAYS[seed as usize % 4])?;
        site.world.finish(&exit)?;
        site.world.unload().with_context(|| format!("{kind:?}, seed {seed}"))?;
    }
    Ok(())
}
