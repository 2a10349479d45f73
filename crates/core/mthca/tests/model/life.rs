//! Starting and stopping.

use std::time::Duration;

use ibbus::{EventKind, Status, verbs::Provider};
use ribs_infinihost::{
    cmd::{self, Opcode},
    query::DevLim,
    regs::CatastrophicKind,
};
use ribs_mthca::{Device, Error, Keeper};
use triomphe::Arc;

use crate::machine::{Machine, Rig, boot, event_kinds, machine, passive, run};

pub fn start(device: &Arc<Device<Rig>>) -> Result<Keeper<Rig>, Error> {
    Keeper::start(device.clone(), &passive())
}

pub fn assert_nothing_is_left(device: Arc<Device<Rig>>) {
    drop(device);
    assert!(!machine(Machine::may_do_dma));
    assert_eq!(machine(|machine| machine.bus.bytes_allocated()), 0);
}

/// Starts and stops a card that `prepare` has set up for trouble.
fn cycle(prepare: impl FnOnce(&mut Machine)) -> Result<(), Error> {
    let device = boot(1, 2, |_| {});
    machine(prepare);
    let started = start(&device).map(|running| running.stop(&passive()));
    assert_nothing_is_left(device);
    started
}

#[test]
fn either_card_starts_with_any_interrupts_and_winds_down_without_a_reset() {
    for (ports, messages) in [(1, 0), (1, 1), (2, 0), (2, 2), (2, 32)] {
        let device = boot(ports, messages, |_| {});
        let running = start(&device).unwrap();
        assert_eq!(device.query_hca().ports, ports.into());
        assert!(machine(|machine| machine.bus.bytes_allocated()) < 10 << 20);
        assert_eq!(machine(|machine| machine.bus.largest_buffer()), 64 << 10);
        running.stop(&passive());
        let counters = machine(|machine| machine.probe.counters());
        assert_eq!((counters.resets, counters.commands[&Opcode::UNMAP_FA]), (1, 1));
        // The one refusal is the answer to ENABLE_LAM.
        assert!(counters.refusals <= 1);
        assert_nothing_is_left(device);
    }
}

#[test]
fn any_command_may_be_refused_or_never_finish() {
    cycle(|_| {}).unwrap();
    for opcode in machine(|machine| machine.probe.counters()).commands.into_keys() {
        let status = cmd::Status::INTERNAL_ERROR;
        let refused =
            cycle(|m| m.probe.inject(|faults| faults.failing_command = Some((opcode, status))));
        let stalled = cycle(|m| m.probe.inject(|faults| faults.stalled_command = Some(opcode)));
        let resets = machine(|machine| machine.probe.counters()).resets;
        assert_eq!(resets, 2, "{opcode:?} stalled");
        let name = format!("{opcode:?}");
        if ["UNMAP", "HW2SW", "CLOSE", "TO_RST"].iter().all(|undoing| !name.starts_with(undoing)) {
            assert_eq!(refused, Err(Error::Refused { opcode, status }));
            assert_eq!(stalled, Err(Error::Timeout(opcode)));
        }
    }
}

#[test]
fn any_allocation_may_fail_and_the_firmware_is_still_wound_down() {
    cycle(|_| {}).unwrap();
    let needed = usize::MAX - machine(|machine| machine.buffers_left);
    // Those in the middle are more of the firmware's own area.
    for buffers in (0..5).chain(needed - 30..needed) {
        assert_eq!(cycle(|machine| machine.buffers_left = buffers), Err(Status::NO_MEMORY.into()));
        assert_eq!(machine(|machine| machine.probe.counters()).resets, 1);
    }
}

#[test]
fn the_card_may_vanish_at_any_time_without_a_long_wait() {
    cycle(|_| {}).unwrap();
    let needed = usize::MAX - machine(|machine| machine.writes_left);
    let mut failures = 0;
    for writes in (0..needed).step_by(17) {
        failures += usize::from(cycle(|machine| machine.writes_left = writes).is_err());
        assert!(machine(|machine| machine.clock.now()) < Duration::from_secs(15));
    }
    assert!(failures > 20);
}

#[test]
fn limits_that_make_no_sense_are_refused() {
    let nonsense: [fn(DevLim) -> DevLim; 7] = [
        |_| DevLim::ZERO,
        |_| DevLim([0xff; DevLim::SIZE]),
        |limits| limits.with_log_min_page_size(16),
        |limits| limits.with_max_icm_size(1 << 20),
        |limits| limits.with_log_max_qps(10),
        |limits| limits.with_log_reserved_cqs(15),
        |limits| limits.with_log_max_eqs(1),
    ];
    for spoil in nonsense {
        let device =
            boot(1, 2, |config| config.limits = spoil(config.limits).with_log_uar_bar_megabytes(3));
        assert!(matches!(start(&device), Err(Error::Unusable(_))));
        assert_nothing_is_left(device);
    }
}

#[test]
fn a_failed_card_stops_at_once_and_is_reset_before_any_of_its_memory_is_freed() {
    let resets = || machine(|machine| machine.probe.counters()).resets;
    type Free = fn(&Device<Rig>, &dyn Fn());
    let frees: [Free; 2] = [
        |device, fail| {
            let (buffer, _) = device.alloc_dma(&passive(), 1).unwrap();
            fail();
            device.free_dma(&passive(), buffer);
        },
        |device, fail| {
            let (pd, _) = device.alloc_pd(&passive()).unwrap();
            fail();
            device.free_pd(&passive(), pd);
        },
    ];
    for free in frees {
        let device = boot(2, 2, |_| {});
        let keeper = start(&device).unwrap();
        free(&device, &|| {
            machine(|m| m.probe.inject(|it| it.catastrophe = Some(CatastrophicKind::PARITY)));
            run(Duration::from_millis(1), || false);
            assert!(!machine(Machine::may_do_dma));
            assert_eq!((event_kinds(), resets()), (vec![EventKind::LOST], 1));
        });
        assert_eq!(resets(), 2);
        assert_eq!(device.alloc_pd(&passive()).err(), Some(Status::LOST));

        assert_eq!(keeper.tend(&passive()), Duration::ZERO);
        assert_eq!(machine(|machine| machine.bus.bytes_allocated()), 0);
        keeper.tend(&passive());
        assert_eq!(event_kinds(), [EventKind::LOST, EventKind::RESTORED]);
        keeper.stop(&passive());
        assert_nothing_is_left(device);
    }
}

#[test]
fn a_card_that_keeps_failing_is_given_up_unless_it_works_for_a_while_in_between() {
    for (seconds, lives) in [(1, 10), (30, 12)] {
        let device = boot(1, 2, |_| {});
        let keeper = start(&device).unwrap();
        for _ in 0..12 {
            run(Duration::from_secs(seconds), || false);
            machine(|machine| machine.probe.inject(|faults| faults.eq_overflow = true));
            run(Duration::from_millis(1), || false);
            run(keeper.tend(&passive()), || false);
            keeper.tend(&passive());
        }
        assert_eq!(
            event_kinds().iter().filter(|&&kind| kind == EventKind::RESTORED).count(),
            lives
        );
        keeper.stop(&passive());
        assert_nothing_is_left(device);
    }
}
