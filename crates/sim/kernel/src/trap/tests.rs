use std::{arch::asm, hint, ptr};

use super::*;
use crate::{ke::*, mm::*, testing::*};

/// Runs instructions as a driver's routine.
macro_rules! execute {
    ($($assembly:tt)*) => {
        // SAFETY: the instructions touch only their operands, or trap.
        Kernel::with(|k| k.call("the test", 1, || unsafe { asm!($($assembly)*) }))
    };
}

#[test]
fn inlined_irql_access_is_emulated() {
    run(|k| {
        let mut seen = 0_u64;
        execute!("mov cr8, {}", "mov {}, cr8", "mov cr8, {}", in(reg) 2_u64, out(reg) seen, in(reg) 0_u64);
        assert_eq!((seen, k.irql()), (2, 0));
    });
    assert_violates("raised from 0 to 16", |_| execute!("mov cr8, {}", in(reg) 16_u64));
}

#[test]
fn a_trap_keeps_flags_and_vector_registers() {
    run(|k| {
        let tasks = [1.5_f64, 2.5].map(|value| {
            k.spawn("worker", move |_| {
                for _ in 0..50 {
                    let (mut float, mut carry, mut scratch) = (value, 0_u8, value.to_bits());
                    execute!(
                        "stc", "mov cr8, {}", "setc {}",
                        in(reg) 0_u64, out(reg_byte) carry, inout("xmm0") float, inout("r11") scratch,
                    );
                    assert_eq!((float, carry, scratch), (value, 1, value.to_bits()));
                }
            })
        });
        tasks.into_iter().for_each(|task| k.join(task));
    });
}

#[test]
fn inlined_thread_and_clock_reads_work() {
    run(|k| {
        k.sleep(Duration::from_millis(40));
        let (mut thread, mut cpu, mut time) = (ptr::null_mut::<u8>(), 0_u32, 0_u64);
        execute!("mov {}, gs:[0x188]", "mov {:e}, gs:[0x184]", out(reg) thread, out(reg) cpu);
        assert_eq!((cpu as usize, thread), (k.cpu(), nt!(KeGetCurrentThread())));
        execute!("movabs rax, [0xfffff78000000008]", out("rax") time);
        assert_eq!(time, 2 * 156_250);
    });
}

#[test]
fn exceptions_become_stops() {
    assert_stops(KMODE_EXCEPTION_NOT_HANDLED, "breakpoint", |_| execute!("int3"));
    assert_stops(KMODE_EXCEPTION_NOT_HANDLED, "Ud2", |_| execute!("ud2"));
    assert_stops(KMODE_EXCEPTION_NOT_HANDLED, "division", |_| {
        execute!("div {}", in(reg) 0_u64, out("rax") _, out("rdx") _);
    });
    assert_stops(KERNEL_SECURITY_CHECK_FAILURE, "code 3", |_| execute!("int 0x29", in("ecx") 3));
    assert_stops(
        PAGE_FAULT_IN_NONPAGED_AREA,
        "a call to 0x8",
        |_| execute!("call {}", in(reg) 8_u64),
    );
    assert_stops(DRIVER_IRQL_NOT_LESS_OR_EQUAL, "an access to 0x18", |k| {
        k.at_irql(DISPATCH_LEVEL, || execute!("inc dword ptr [{} + 8]", in(reg) 16_u64));
    });
    assert_stops(PAGE_FAULT_IN_NONPAGED_AREA, "a kernel routine", |_| {
        nt!(KeClearEvent(ptr::without_provenance_mut(0xffff_8000_0000_0000)));
    });
}

#[test]
fn a_pointer_from_freed_pool_is_recognized() {
    assert_stops(PAGE_FAULT_IN_NONPAGED_AREA, "read from freed pool", |_| {
        let block = pool::<usize>();
        nt!(ExFreePool(block.cast()));
        execute!("mov {0}, [{0}]", "mov {0}, [{0} + 8]", inout(reg) block => _);
    });
}

#[test]
fn runaway_code_is_reported() {
    assert_stops(UNEXPECTED_KERNEL_MODE_TRAP, "stack overflow", |_| execute!("2: call 2b"));
    assert_stops(CLOCK_WATCHDOG_TIMEOUT, "spins", |k| {
        k.call("the test", 1, || {
            while hint::black_box(true) {
                hint::spin_loop();
            }
        });
    });
}
