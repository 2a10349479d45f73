use std::{ptr, time::Duration};

use super::*;
use crate::{Config, ImageId, Kernel, abi::*, mm::*, ob::*, testing::*};

const MILLISECOND: i64 = -10_000;
const TICK: Duration = Duration::from_micros(15_625);

fn event(kind: u32) -> *mut KEVENT {
    let event = pool();
    nt!(KeInitializeEvent(event, kind, 0));
    event
}

fn wait<T>(object: *mut T, timeout: i64) -> NTSTATUS {
    nt!(KeWaitForSingleObject(object.cast(), 0, 0, 0, &timeout))
}

/// A DPC, and the sum of the first arguments and the calls that it has had.
fn counting_dpc() -> (*mut KDPC, *mut usize) {
    extern "win64" fn count(_: *mut KDPC, sum: usize, first: usize, _: usize) {
        Kernel::with(|k| k.update(sum as *mut usize, |sum| *sum += first + 1));
    }
    let (dpc, sum) = (pool(), pool::<usize>());
    nt!(KeInitializeDpc(dpc, Some(count), sum.addr()));
    (dpc, sum)
}

fn timer(period: u32, dpc: *mut KDPC) -> *mut KTIMER {
    let timer = pool();
    nt!(KeInitializeTimer(timer));
    assert_eq!(nt!(KeSetTimerEx(timer, MILLISECOND, period, dpc)), 0);
    timer
}

fn fast_mutex() -> *mut FAST_MUTEX {
    let mutex = pool::<FAST_MUTEX>();
    Kernel::with(|k| k.update(mutex, |mutex| mutex.Count = 1));
    nt!(KeInitializeEvent(event_of(mutex), SynchronizationEvent, 0));
    mutex
}

fn mutex() -> *mut KMUTEX {
    let mutex = pool();
    nt!(KeInitializeMutex(mutex, 0));
    mutex
}

/// How many of 60 increments survive when `guard` surrounds each read and write.
fn increments<L: 'static>(lock: fn() -> *mut L, guard: fn(*mut L, &dyn Fn())) -> usize {
    let total = run_on(Config { cpus: 3, ..config() }, move |k| {
        let (lock, total) = (lock(), pool::<usize>());
        let increment = move |k: &Kernel| {
            let before = k.read(total);
            nt!(KeStallExecutionProcessor(1));
            k.write(total, before + 1);
        };
        let work = move |k: &Kernel| (0..20).for_each(|_| guard(lock, &|| increment(k)));
        [(); 3].map(|()| k.spawn("worker", work)).into_iter().for_each(|task| k.join(task));
        k.read(total)
    });
    total.unwrap()
}

#[test]
fn every_lock_excludes() {
    assert!(increments(pool::<usize>, |_, body| body()) < 60);
    let spin = increments(pool::<usize>, |lock, body| {
        let irql = nt!(KeAcquireSpinLockRaiseToDpc(lock));
        body();
        nt!(KeReleaseSpinLock(lock, irql));
    });
    let queued = increments(pool::<usize>, |lock, body| {
        let mut handle = KLOCK_QUEUE_HANDLE::default();
        nt!(KeAcquireInStackQueuedSpinLock(lock, &mut handle));
        body();
        nt!(KeReleaseInStackQueuedSpinLock(&mut handle));
    });
    let fast = increments(fast_mutex, |mutex, body| {
        nt!(ExAcquireFastMutex(mutex));
        body();
        nt!(ExReleaseFastMutex(mutex));
    });
    let recursive = increments(mutex, |mutex, body| {
        assert_eq!([wait(mutex, 1000 * MILLISECOND), wait(mutex, 0)], [STATUS_SUCCESS; 2]);
        nt!(KeReleaseMutex(mutex, 0));
        body();
        nt!(KeReleaseMutex(mutex, 0));
    });
    assert_eq!([spin, queued, fast, recursive], [60; 4]);
}

#[test]
fn misuse_of_a_lock_stops() {
    fn held() -> *mut usize {
        let lock = pool();
        nt!(KeAcquireSpinLockRaiseToDpc(lock));
        lock
    }
    assert_stops(SPIN_LOCK_ALREADY_OWNED, "holder", |k| k.acquire_lock(held().addr()));
    assert_stops(SPIN_LOCK_NOT_OWNED, "not held", |k| {
        k.at_irql(DISPATCH_LEVEL, || nt!(KeReleaseSpinLockFromDpcLevel(pool())));
    });
    assert_violates("while a spin lock is held", |_| (held(), nt!(KeLowerIrql(0))));
    assert_violates("holds a spin lock", |_| nt!(ExFreePool(held().cast())));
    assert_violates("returned holding a lock", |k| k.at_irql(2, || k.call("Send", 1, held)));
    assert_violates("not initialized", |_| nt!(KeAcquireSpinLockRaiseToDpc(&mut 7)));
    assert_stops(THREAD_NOT_MUTEX_OWNER, "a mutex", |_| nt!(KeReleaseMutex(mutex(), 0)));
    assert_violates("by its holder", |_| [fast_mutex(); 2].map(|m| nt!(ExAcquireFastMutex(m))));
    assert_violates("ended holding a lock", |k| k.join(k.spawn("holder", |_| wait(mutex(), 0))));
    assert_stops(APC_INDEX_MISMATCH, "not entered", |_| nt!(KeLeaveCriticalRegion()));
    assert_stops(APC_INDEX_MISMATCH, "open", |k| {
        k.call("Halt", 1, || nt!(KeEnterCriticalRegion()))
    });
}

#[test]
fn a_cycle_of_locks_stops_without_deadlocking() {
    fn nest(outer: *mut usize, inner: *mut usize) {
        let irql = nt!(KeAcquireSpinLockRaiseToDpc(outer));
        nt!(KeAcquireSpinLockAtDpcLevel(inner));
        nt!(KeReleaseSpinLockFromDpcLevel(inner));
        nt!(KeReleaseSpinLock(outer, irql));
    }
    let orders = |renew: bool| {
        move |_: &Kernel| {
            let [a, b, c] = [pool(), pool(), pool()];
            nest(a, b);
            nest(b, c);
            if renew {
                nt!(KeInitializeSpinLock(b));
            }
            nest(c, a);
        }
    };
    assert_violates("both orders", orders(false));
    run(orders(true));
}

#[test]
fn an_event_wakes_one_waiter_or_all() {
    for (kind, woken) in [(SynchronizationEvent, 1), (NotificationEvent, 3)] {
        let statuses = run(move |k| {
            let event = event(kind);
            let tasks = [(); 3].map(|()| k.spawn("waiter", move |_| wait(event, MILLISECOND)));
            k.sleep(TICK / 2);
            assert_eq!(nt!(KeSetEvent(event, 0, 0)), 0);
            nt!(KeClearEvent(event));
            tasks.map(|task| k.join(task))
        });
        assert_eq!(statuses.iter().filter(|&&status| status == STATUS_SUCCESS).count(), woken);
    }
}

#[test]
fn a_wait_for_several_takes_all_or_nothing() {
    run(|_| {
        let (event, semaphore) = (event(SynchronizationEvent), pool());
        nt!(KeInitializeSemaphore(semaphore, 1, 2));
        let objects = [event.cast(), semaphore.cast()];
        let wait = |kind| nt!(KeWaitForMultipleObjects(2, objects.as_ptr(), kind, 0, 0, 0, &0, 0));
        assert_eq!([WaitAll, WaitAny, WaitAny].map(wait), [STATUS_TIMEOUT, 1, STATUS_TIMEOUT]);
        nt!(KeSetEvent(event, 0, 0));
        nt!(KeReleaseSemaphore(semaphore, 0, 2, 0));
        assert_eq!([WaitAll, WaitAny, WaitAny].map(wait), [0, 1, STATUS_TIMEOUT]);
    });
}

#[test]
fn misuse_of_an_object_stops() {
    assert_violates("an event was used that is not", |_| nt!(KeSetEvent(pool(), 0, 0)));
    assert_violates("has moved", |k| nt!(KeSetEvent(&mut k.read(event(0)), 0, 0)));
    assert_violates("a wait follows", |k| k.at_irql(2, || nt!(KeSetEvent(event(0), 0, 1))));
    assert_eq!(run(|k| k.at_irql(2, || wait(event(0), 0))), STATUS_TIMEOUT);
    assert_violates("at IRQL 2", |k| k.at_irql(2, || wait(event(0), MILLISECOND)));
    assert_violates("a thread waits for", |k| {
        let event = event(0);
        k.spawn("waiter", move |_| wait(event, MILLISECOND));
        k.sleep(TICK / 2);
        nt!(ExFreePool(event.cast()));
    });
    assert_stops(KMODE_EXCEPTION_NOT_HANDLED, "limit", |_| {
        let semaphore = pool();
        nt!(KeInitializeSemaphore(semaphore, 1, 1));
        nt!(KeReleaseSemaphore(semaphore, 0, 1, 0))
    });
    assert_stops(MAXIMUM_WAIT_OBJECTS_EXCEEDED, "4 objects", |_| {
        nt!(KeWaitForMultipleObjects(4, ptr::null(), WaitAny, 0, 0, 0, &0, 0))
    });
}

#[test]
fn delays_end_on_a_tick_and_stalls_do_not() {
    run(|k| {
        nt!(KeDelayExecutionThread(0, 0, &MILLISECOND));
        assert_eq!(k.now(), TICK);
        nt!(KeStallExecutionProcessor(50));
        assert_eq!(k.now(), TICK + Duration::from_micros(50));
        assert_eq!(nt!(KeQueryUnbiasedInterruptTime()), 156_250);
        let mut time = 0;
        nt!(KeQuerySystemTimePrecise(&mut time));
        nt!(KeDelayExecutionThread(0, 0, &(time.cast_signed() + 200_000)));
        assert_eq!(k.now(), 3 * TICK);
    });
    assert_violates("a stall of 51", |_| nt!(KeStallExecutionProcessor(51)));
}

#[test]
fn a_dpc_is_queued_once_and_can_be_removed() {
    run(|k| {
        let (dpc, sum) = counting_dpc();
        k.at_irql(DISPATCH_LEVEL, || {
            assert_eq!([10, 20].map(|first| nt!(KeInsertQueueDpc(dpc, first, 0))), [1, 0]);
            assert_eq!([dpc; 2].map(|dpc| nt!(KeRemoveQueueDpc(dpc))), [1, 0]);
            assert_eq!([30, 40].map(|first| nt!(KeInsertQueueDpc(dpc, first, 0))), [1, 0]);
        });
        nt!(KeFlushQueuedDpcs());
        assert_eq!(k.read(sum), 31);
        nt!(ExFreePool(dpc.cast()));
    });
}

#[test]
fn timers_signal_repeat_and_cancel() {
    run(|k| {
        let once = timer(0, ptr::null_mut());
        assert_eq!((wait(once, 100 * MILLISECOND), k.now()), (STATUS_SUCCESS, TICK));
        assert_eq!(nt!(KeCancelTimer(once)), 0);
        let (dpc, sum) = counting_dpc();
        let periodic = timer(20, dpc);
        k.sleep(6 * TICK);
        assert_eq!(nt!(KeCancelTimer(periodic)), 1);
        k.sleep(6 * TICK);
        assert_eq!(k.read(sum), 3);
        nt!(ExFreePool(periodic.cast()));
        nt!(ExFreePool(dpc.cast()));
    });
}

#[test]
fn a_live_timer_or_dpc_keeps_its_memory() {
    assert_violates("a timer that is set", |_| nt!(ExFreePool(timer(0, ptr::null_mut()).cast())));
    assert_violates("a timer that is set", |_| nt!(KeInitializeTimer(timer(0, ptr::null_mut()))));
    assert_violates("the DPC of a timer", |_| {
        let (dpc, _) = counting_dpc();
        timer(0, dpc);
        nt!(ExFreePool(dpc.cast()));
    });
    assert_stops(TIMER_OR_DPC_INVALID, "a queued DPC", |k| {
        let (dpc, _) = counting_dpc();
        k.raise_irql(DISPATCH_LEVEL);
        nt!(KeInsertQueueDpc(dpc, 0, 0));
        nt!(ExFreePool(dpc.cast()));
    });
    assert_violates("the stack of a thread that ended holds a timer", |_| {
        let mut timer = KTIMER::default();
        nt!(KeInitializeTimer(&mut timer));
        nt!(KeSetTimer(&mut timer, MILLISECOND, ptr::null_mut()));
    });
    assert_stops(TIMER_OR_DPC_INVALID, "not initialized", |_| nt!(KeInsertQueueDpc(pool(), 0, 0)));
}

fn system_thread() -> HANDLE {
    extern "win64" fn start(_: usize) {
        nt!(KeDelayExecutionThread(0, 0, &MILLISECOND));
        nt!(PsTerminateSystemThread(STATUS_SUCCESS));
        unreachable!("the thread has ended");
    }
    let mut handle = 0;
    assert_eq!(nt!(PsCreateSystemThread(&mut handle, 0, 0, 0, 0, Some(start), 0)), STATUS_SUCCESS);
    handle
}

#[test]
fn a_system_thread_is_signalled_when_it_ends() {
    run(|k| {
        let (handle, mut object) = (system_thread(), ptr::null_mut());
        let reference =
            |kind, object| nt!(ObReferenceObjectByHandle(handle, 0, kind, 0, object, 0));
        assert_eq!(reference(&"key", &mut object), STATUS_OBJECT_TYPE_MISMATCH);
        assert_eq!(reference(THREAD_TYPE, &mut object), STATUS_SUCCESS);
        assert_eq!(wait(object, 0), STATUS_TIMEOUT);
        assert_eq!(nt!(ZwWaitForSingleObject(handle, 0, ptr::null())), STATUS_SUCCESS);
        nt!(ZwClose(handle));
        assert_eq!(nt!(ObfDereferenceObject(object)), 0);
        k.unload_image(ImageId::HOST);
    });
}

#[test]
fn misuse_of_threads_and_handles_stops() {
    assert_violates("a handle to a thread", |k| (system_thread(), k.unload_image(ImageId::HOST)));
    assert_stops(INVALID_KERNEL_HANDLE, "not open", |_| {
        [system_thread(); 2].map(|h| nt!(ZwClose(h)))
    });
    assert_stops(REFERENCE_BY_POINTER, "no object", |_| nt!(ObfDereferenceObject(pool())));
    assert_violates("did not start", |_| nt!(PsTerminateSystemThread(STATUS_SUCCESS)));
}

#[test]
fn a_rust_panic_names_its_place() {
    let (code, file) = (u32::from_be_bytes(*b"RPNC"), "src/cq.rs");
    assert_stops(code, "panicked at src/cq.rs:12:5", move |_| {
        nt!(KeBugCheckEx(code, file.as_ptr().addr(), file.len(), 12, 5));
    });
}
