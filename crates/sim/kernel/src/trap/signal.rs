//! From a signal to an ordinary call on the thread that caused it.
//!
//! A signal handler cannot switch coroutines. So it only saves the registers on the interrupted
//! stack, and returns into a trampoline that calls the kernel and then restores them.

use std::{
    arch::{asm, naked_asm},
    cell::{Cell, UnsafeCell},
    ffi::{c_int, c_void},
    io, mem, ptr,
    sync::OnceLock,
};

use libc::{SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTRAP, SIGVTALRM};

use super::{Cause, Trap};
use crate::{
    ImageId, Kernel,
    limits::STACK_GAP,
    sched::{Frame, Thread},
};

const SIGNALS: [c_int; 6] = [SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGVTALRM];

/// The watchdog counts the host thread's own CPU time, so a busy host does not set it off.
const WATCHDOG_PERIOD: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 500_000_000 };
const WATCHDOG_PERIODS: u32 = 4;

/// The flag that makes the processor trap after each instruction.
const TRAP_FLAG: libc::greg_t = 1 << 8;
/// What reporting a stop needs.
pub(crate) const HANDLER_STACK: usize = 256 << 10;

const ARCH_SET_GS: c_int = 0x1001;
// What the headers' inline functions read through GS.
const PCR_PROCESSOR_NUMBER: usize = 0x184;
const PCR_CURRENT_THREAD: usize = 0x188;

static PREVIOUS: OnceLock<[libc::sigaction; SIGNALS.len()]> = OnceLock::new();

thread_local! {
    static HOST: HostThread = HostThread::new();
    /// The top of [`HostThread::spare_stack`], where a signal handler can get it.
    static SPARE_STACK: Cell<usize> = const { Cell::new(0) };
    /// The watchdog's periods since the last switch.
    static SILENCE: Cell<u32> = const { Cell::new(0) };
    /// Whether the single steps have reached the driver that they began for.
    static HAS_ARRIVED: Cell<bool> = const { Cell::new(false) };
    static FAULT_ADDRESS: Cell<usize> = const { Cell::new(0) };
}

/// What a host thread needs to run drivers. The standard library has given it a signal stack.
struct HostThread {
    pcr: Box<UnsafeCell<[u8; 4096]>>,
    /// For a thread whose own stack is used up.
    spare_stack: Vec<u8>,
    watchdog: libc::timer_t,
}

fn check(what: &str, failed: bool) {
    assert!(!failed, "{what} failed: {}", io::Error::last_os_error());
}

impl HostThread {
    fn new() -> Self {
        PREVIOUS.get_or_init(|| SIGNALS.map(install));
        let mut host = Self {
            pcr: Box::new(UnsafeCell::new([0; 4096])),
            spare_stack: vec![0; 2 * HANDLER_STACK],
            watchdog: ptr::null_mut(),
        };
        SPARE_STACK.set(host.spare_stack.as_mut_ptr_range().end.expose_provenance());
        let period = libc::itimerspec { it_interval: WATCHDOG_PERIOD, it_value: WATCHDOG_PERIOD };
        // SAFETY: nothing else in a Linux process uses GS, all zeros is a valid `sigevent`, and the
        // pointers are to live values.
        unsafe {
            check(
                "arch_prctl",
                libc::syscall(libc::SYS_arch_prctl, ARCH_SET_GS, host.pcr.get()) != 0,
            );
            let mut event: libc::sigevent = mem::zeroed();
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, SIGVTALRM);
            event.sigev_notify_thread_id = libc::gettid();
            let clock = libc::CLOCK_THREAD_CPUTIME_ID;
            check("timer_create", libc::timer_create(clock, &mut event, &mut host.watchdog) != 0);
            check(
                "timer_settime",
                libc::timer_settime(host.watchdog, 0, &period, ptr::null_mut()) != 0,
            );
        }
        host
    }
}

impl Drop for HostThread {
    fn drop(&mut self) {
        // SAFETY: `new` created the timer.
        unsafe { libc::timer_delete(self.watchdog) };
    }
}

/// Tells the inlined reads of driver code, and the watchdog, that `thread` is about to run.
pub(crate) fn publish(thread: &Thread) {
    SILENCE.set(0);
    HOST.with(|host| {
        // SAFETY: the offsets are inside the block, and no driver is running to read it.
        unsafe {
            let pcr = host.pcr.get().cast::<u8>();
            pcr.add(PCR_PROCESSOR_NUMBER).cast::<u32>().write_unaligned(thread.cpu.get() as u32);
            pcr.add(PCR_CURRENT_THREAD).cast::<*mut u8>().write_unaligned(thread.object);
        }
    });
}

/// Counts the instructions of the driver that is about to run, until it next leaves its image.
pub(crate) fn single_step() {
    HAS_ARRIVED.set(false);
    // SAFETY: the flag only causes signals, which `on_signal` takes.
    unsafe { asm!("pushfq", "or qword ptr [rsp], {}", "popfq", const TRAP_FLAG) };
}

/// The address that Linux gave for the last trap.
pub(super) fn fault_address() -> usize {
    FAULT_ADDRESS.get()
}

/// Takes one single step, and tells whether the driver may go on.
fn step(k: &Kernel, saved: &mut [libc::greg_t; 23]) -> bool {
    let in_driver = k.image_at(saved[libc::REG_RIP as usize] as usize) != ImageId::HOST;
    if HAS_ARRIVED.replace(in_driver) && !in_driver {
        saved[libc::REG_EFL as usize] &= !TRAP_FLAG;
    }
    !in_driver || k.count_instruction()
}

/// Returns the action from before.
fn install(signal: c_int) -> libc::sigaction {
    // SAFETY: all zeros is a valid `sigaction`, and `on_signal` has the signature of SA_SIGINFO.
    unsafe {
        let [mut action, mut previous]: [libc::sigaction; 2] = mem::zeroed();
        action.sa_sigaction = on_signal as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART;
        libc::sigaddset(&mut action.sa_mask, SIGVTALRM);
        check("sigaction", libc::sigaction(signal, &action, &mut previous) != 0);
        previous
    }
}

extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: Linux passes both to a handler with SA_SIGINFO.
    let (address, code, context) =
        unsafe { ((*info).si_addr(), (*info).si_code, &mut *context.cast::<libc::ucontext_t>()) };
    let saved = &mut context.uc_mcontext.gregs;
    let taken = Kernel::try_with(|k| {
        let thread = k.running()?;
        let cause = match signal {
            // Single steps have a limit of their own, which does not depend on the host's speed.
            SIGVTALRM if saved[libc::REG_EFL as usize] & TRAP_FLAG != 0 => return None,
            SIGVTALRM if !is_stuck(thread) => return None,
            SIGVTALRM => Cause::Watchdog,
            SIGTRAP if code == libc::TRAP_TRACE => match step(k, saved) {
                true => return Some(()),
                false => Cause::Overtime,
            },
            SIGTRAP => Cause::Breakpoint,
            SIGFPE => Cause::Arithmetic,
            SIGSEGV if address.addr() == saved[libc::REG_RIP as usize] as usize => Cause::Fetch,
            _ => Cause::Fault,
        };
        FAULT_ADDRESS.set(address.addr());
        redirect(thread, cause, saved);
        Some(())
    });
    if taken.flatten().is_none() && signal != SIGVTALRM {
        decline(signal);
    }
}

fn is_stuck(thread: &Thread) -> bool {
    let frames = thread.frames.try_borrow();
    let in_driver = frames.is_ok_and(|frames| matches!(frames.last(), Some(Frame::Call { .. })));
    SILENCE.set(SILENCE.get() + u32::from(in_driver));
    in_driver && SILENCE.get() >= WATCHDOG_PERIODS
}

/// Leaves a fault of the simulator itself to whoever had the signal, when it happens again.
fn decline(signal: c_int) {
    let mut actions = SIGNALS.iter().zip(PREVIOUS.get().into_iter().flatten());
    let previous = actions.find(|&(&known, _)| known == signal).map(|(_, action)| action);
    // SAFETY: the action is one that `sigaction` returned, or all zeros for the default.
    unsafe { libc::sigaction(signal, previous.unwrap_or(&mem::zeroed()), ptr::null_mut()) };
}

fn redirect(thread: &Thread, mut cause: Cause, saved: &mut [libc::greg_t; 23]) {
    use libc::*;
    let order = [
        REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI, REG_R8, REG_R9,
        REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15,
    ];
    let get = |register: c_int| saved[register as usize] as u64;
    let mut top = get(REG_RSP) as usize;
    if !(thread.stack.start + HANDLER_STACK..thread.stack.end).contains(&top)
        || !top.is_multiple_of(8)
    {
        (top, cause) = (SPARE_STACK.get() & !15, Cause::StackOverflow);
    }
    let trap = Trap { registers: order.map(get), cause, flags: get(REG_EFL), rip: get(REG_RIP) };
    let place = top - STACK_GAP - size_of::<Trap>();
    // SAFETY: the place is in the unused part of a stack, and aligned.
    unsafe { (place as *mut Trap).write(trap) };
    saved[REG_RSP as usize] = place as greg_t;
    saved[REG_EFL as usize] &= !TRAP_FLAG;
    saved[REG_RIP as usize] = trampoline as *const () as greg_t;
}

extern "sysv64" fn enter(trap: &mut Trap) {
    Kernel::with(|k| k.contain(|| k.handle(trap)));
    HAS_ARRIVED.set(true);
}

/// Entered with the stack pointer at a [`Trap`], and the gap above that.
#[unsafe(naked)]
extern "sysv64" fn trampoline() {
    naked_asm!(
        "mov rbx, rsp",
        "and rsp, -16",
        "sub rsp, 512",
        "fxsave64 [rsp]",
        "cld",
        "mov rdi, rbx",
        "call {enter}",
        "fxrstor64 [rsp]",
        "mov rsp, rbx",
        ".irp register, rax, rcx, rdx, rbx, rbp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15",
        "pop \\register",
        ".endr",
        "add rsp, 8",
        "popfq",
        "ret {gap}",
        enter = sym enter,
        gap = const STACK_GAP,
    )
}
