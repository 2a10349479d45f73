use std::collections::BTreeSet;

use super::*;
use crate::{Config, ke::*, testing::*};

/// The order in which three threads get through their kernel calls.
fn interleaving(seed: u64, cpus: usize) -> Vec<usize> {
    let order = run_on(Config { seed, cpus, ..config() }, |k| {
        let order = Rc::new(RefCell::new(Vec::new()));
        let tasks = [0, 1, 2].map(|number| {
            let order = order.clone();
            k.spawn("worker", move |_| {
                for _ in 0..20 {
                    nt!(KeGetCurrentIrql());
                    order.borrow_mut().push(number);
                }
            })
        });
        tasks.into_iter().for_each(|task| k.join(task));
        order.take()
    });
    order.unwrap()
}

#[test]
fn a_seed_replays_and_others_differ() {
    for cpus in [1, 4] {
        let orders: Vec<_> = (0..8).map(|seed| interleaving(seed, cpus)).collect();
        assert_eq!(orders, (0..8).map(|seed| interleaving(seed, cpus)).collect::<Vec<_>>());
        assert_eq!(orders.iter().collect::<BTreeSet<_>>().len(), 8);
    }
}

#[test]
fn a_dpc_waits_for_the_irql_to_drop() {
    let seen = run_on(Config { cpus: 1, ..config() }, |k| {
        let irql = Rc::new(Cell::new(None));
        let old = nt!(KfRaiseIrql(DISPATCH_LEVEL));
        let shared = irql.clone();
        k.queue_dpc("test", move |k| shared.set(Some(k.irql())));
        nt!(KeStallExecutionProcessor(50));
        let before = irql.get();
        nt!(KeLowerIrql(old));
        (before, irql.get())
    });
    assert_eq!(seen, Ok((None, Some(DISPATCH_LEVEL))));
}

#[test]
fn host_timers_expire_on_time_unless_cancelled() {
    run(|k| {
        let (fired, delay) = (Rc::new(Cell::new(None)), Duration::from_millis(3));
        let cancelled = k.set_timer("cancelled", delay / 2, |k| k.violation("it expired"));
        let shared = fired.clone();
        let timer = k.set_timer("kept", delay, move |k| shared.set(Some(k.now())));
        assert!(k.cancel_timer(cancelled));
        assert!(!k.wait_until("the timer", Some(delay / 2), || fired.get().is_some()));
        assert!(k.wait_until("the timer", None, || fired.get().is_some()));
        assert_eq!((fired.get(), k.cancel_timer(timer)), (Some(delay), false));
    });
}

#[test]
fn a_polling_loop_sees_time_pass() {
    run(|k| {
        while nt!(KeQueryPerformanceCounter(ptr::null_mut())) < 1000 {}
        assert!(k.now() < Duration::from_micros(110));
    });
}

#[test]
fn a_change_outside_the_machine_wakes_a_thread() {
    let (machine, flag) = (machine(), Rc::new(Cell::new(false)));
    let shared = flag.clone();
    let task = machine.spawn("waiter", move |k| k.wait_until("the flag", None, || shared.get()));
    machine.advance().unwrap();
    assert_eq!(machine.deadline(), None);
    assert!(machine.threads().starts_with("test: waiting for the flag\n    'waiter' on CPU"));
    flag.set(true);
    assert_eq!(machine.deadline(), Some(Duration::ZERO));
    assert_eq!(finish(&machine, task), Ok(true));
}

#[test]
fn a_stop_says_how_to_replay_it_and_lasts() {
    let machine = Machine::new(Config { seed: 7, cpus: 1, ..config() });
    machine.spawn("culprit", |k| k.call("AddDevice", 1, || nt!(KeBugCheckEx(0xc2, 1, 2, 3, 4))));
    let stop = machine.advance().unwrap_err();
    let expected = "test stopped at 0.000000 s with bug check 0xC2 BAD_POOL_CALLER (seed 7): \
        the driver asked for it: 0x1, 0x2, 0x3, 0x4\n    KeBugCheckEx\n    \
        AddDevice of host code\n    'culprit' on CPU 0 at IRQL 0";
    assert_eq!(stop.to_string(), expected);
    assert_eq!(machine.advance(), Err(stop));
}

#[test]
#[should_panic(expected = "a fault of the simulator")]
fn a_panic_in_an_export_reaches_the_host() {
    fn broken(_: &Kernel) {
        panic!("a fault of the simulator");
    }
    // SAFETY: `broken` takes no arguments.
    run(|_| unsafe { std::mem::transmute::<usize, extern "win64" fn()>(entry_point!(broken))() });
}

#[test]
fn irql_rules_are_enforced() {
    assert_violates("KeFlushQueuedDpcs was called at IRQL 2, and needs 0", |k| {
        k.at_irql(DISPATCH_LEVEL, || nt!(KeFlushQueuedDpcs()));
    });
    assert_violates("at IRQL 0, and needs 2 to 15", |_| nt!(KeAcquireSpinLockAtDpcLevel(pool())));
    assert_violates("raised from 2 to 1", |k| k.at_irql(2, || nt!(KfRaiseIrql(1))));
    assert_violates("raised from 0 to 16", |_| nt!(KfRaiseIrql(16)));
    assert_violates("lowered from 0 to 2", |_| nt!(KeLowerIrql(2)));
    assert_violates("a wait for a delay at IRQL 2", |k| k.at_irql(2, || k.sleep(Duration::ZERO)));
    assert_stops(IRQL_UNEXPECTED_VALUE, "Unload returned at IRQL 2", |k| {
        k.call("Unload", 1, || nt!(KfRaiseIrql(2)))
    });
    assert_stops(IRQL_UNEXPECTED_VALUE, "ended at IRQL 1", |k| {
        k.spawn("raised", |_| nt!(KfRaiseIrql(1)));
        k.sleep(DPC_WATCHDOG);
    });
}

#[test]
fn a_dpc_cannot_wait_or_lower_or_linger() {
    fn in_dpc(body: fn(&Kernel)) -> impl FnOnce(&Kernel) {
        move |k| {
            k.queue_dpc("test", body);
            k.sleep(2 * DPC_WATCHDOG);
        }
    }
    assert_stops(ATTEMPTED_SWITCH_FROM_DPC, "a wait", in_dpc(|k| k.sleep(Duration::ZERO)));
    assert_violates("in a DPC", in_dpc(|_| nt!(KeLowerIrql(PASSIVE_LEVEL))));
    let linger = in_dpc(|k| k.spin_until("ever", || false));
    assert_stops(DPC_WATCHDOG_VIOLATION, "waiting for ever", linger);
}
