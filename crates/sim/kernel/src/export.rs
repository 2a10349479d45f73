//! The two ways across the boundary: drivers calling the kernel, and the kernel calling drivers.

use std::{
    ops::RangeInclusive,
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use crate::{
    ImageId, Kernel,
    abi::*,
    sched::{Frame, Pause, Site},
};

/// The virtual time that a kernel call takes, so that a polling loop sees the clock move.
const CALL_TIME: Duration = Duration::from_nanos(20);

/// A routine that drivers can import.
pub(crate) struct Export {
    pub module: &'static str,
    pub name: &'static str,
    /// For `nt!`; the thunk has its own copy.
    #[cfg(test)]
    pub irql: RangeInclusive<u8>,
    pub thunk: extern "win64" fn(),
}

impl Export {
    pub fn all() -> impl Iterator<Item = &'static Export> {
        crate::EXPORTS.iter().copied().flatten().copied().flatten()
    }
}

/// The IRQLs that the headers allow, or the documentation where they say nothing.
pub(crate) const fn irql_limits(name: &str) -> RangeInclusive<u8> {
    let routine = exported(name);
    let min = match routine.irql_min {
        Some(min) => min,
        None => PASSIVE_LEVEL,
    };
    match (routine.irql_max, routine.documented_irql_max) {
        (Some(max), _) | (None, Some(max)) => min..=max,
        (None, None) => min..=HIGH_LEVEL,
    }
}

pub(crate) const fn exported(name: &str) -> ribs_wdk_abi::Routine {
    let routine = ribs_wdk_abi::routine(name).expect("the headers declare no such routine");
    assert!(routine.exported, "Windows 10 does not export this routine");
    routine
}

/// A table of [`Export`]s, made from functions that have their Windows names.
///
/// `Name: min..=max` overrides [`irql_limits`].
macro_rules! exports {
    (@irql $name:ident) => { $crate::export::irql_limits(stringify!($name)) };
    (@irql $name:ident $irql:expr) => { $irql };
    ($($name:ident $(: $irql:expr)?),* $(,)?) => {
        &[$($crate::Export {
            module: $crate::export::exported(stringify!($name)).module,
            name: stringify!($name),
            #[cfg(test)]
            irql: exports!(@irql $name $($irql)?),
            thunk: thunk!($name, const { exports!(@irql $name $($irql)?) }),
        }),*]
    };
}

/// The address at which drivers can call a function that is not imported by name, for function
/// tables. `function: min..=max` limits the caller's IRQL.
macro_rules! entry_point {
    ($function:path) => {
        entry_point!($function: $crate::abi::PASSIVE_LEVEL..=$crate::abi::HIGH_LEVEL)
    };
    ($function:path: $irql:expr) => {
        thunk!($function, $irql) as *const () as usize
    };
}

/// Spills the register arguments to their home space, which puts all arguments in a row after the
/// return address, and passes on the registers that a stack walk starts from. The kernel's frames go
/// below a gap.
macro_rules! thunk {
    ($function:path, $irql:expr) => {{
        extern "win64" fn enter(stack: *const usize, rbp: usize) -> usize {
            // SAFETY: `thunk` passes the stack pointer that it was entered with.
            unsafe { $crate::export::enter(stringify!($function), $irql, stack, rbp, $function) }
        }
        #[unsafe(naked)]
        extern "win64" fn thunk() {
            std::arch::naked_asm!(
                "mov [rsp + 8], rcx",
                "mov [rsp + 16], rdx",
                "mov [rsp + 24], r8",
                "mov [rsp + 32], r9",
                "mov rcx, rsp",
                "mov rdx, rbp",
                "sub rsp, 40 + {gap}",
                "call {enter}",
                "add rsp, 40 + {gap}",
                "ret",
                enter = sym enter,
                gap = const $crate::limits::STACK_GAP,
            )
        }
        thunk
    }};
}

/// Calls an export as a driver would, from host code that stands in for one.
#[cfg(test)]
macro_rules! nt {
    ($name:ident($($argument:expr),* $(,)?)) => {
        $crate::Kernel::with(|k| {
            let mut exports = $crate::Export::all();
            let export = exports.find(|export| export.name == stringify!($name)).unwrap();
            let site = $crate::sched::Site::default();
            k.serve(export.name, export.irql.clone(), site, || $name(k, $($argument),*))
        })
    };
}

/// A function whose parameters after the kernel are `Arguments`.
pub(crate) trait Routine<Arguments> {
    /// # Safety
    ///
    /// `slots` points at one 8-byte slot for each parameter, holding a value of its type.
    unsafe fn invoke(self, k: &Kernel, slots: *const usize) -> usize;
}

macro_rules! routine {
    ($($argument:ident $slot:literal)*) => {
        impl<F, R: Copy, $($argument: Copy),*> Routine<($($argument,)*)> for F
        where
            F: FnOnce(&Kernel, $($argument),*) -> R,
        {
            unsafe fn invoke(self, k: &Kernel, _slots: *const usize) -> usize {
                const { assert!(size_of::<R>() <= 8 $(&& size_of::<$argument>() <= 8)*) };
                let mut rax = 0_usize;
                // SAFETY: the caller vouches for the slots, and the result fits in `rax`.
                unsafe {
                    let result = self(k, $(_slots.add($slot).cast::<$argument>().read()),*);
                    (&raw mut rax).cast::<R>().write(result);
                }
                rax
            }
        }
    };
}

routine!();
routine!(A 0);
routine!(A 0 B 1);
routine!(A 0 B 1 C 2);
routine!(A 0 B 1 C 2 D 3);
routine!(A 0 B 1 C 2 D 3 E 4);
routine!(A 0 B 1 C 2 D 3 E 4 G 5);
routine!(A 0 B 1 C 2 D 3 E 4 G 5 H 6);
routine!(A 0 B 1 C 2 D 3 E 4 G 5 H 6 I 7);
routine!(A 0 B 1 C 2 D 3 E 4 G 5 H 6 I 7 J 8);
routine!(A 0 B 1 C 2 D 3 E 4 G 5 H 6 I 7 J 8 K 9);
routine!(A 0 B 1 C 2 D 3 E 4 G 5 H 6 I 7 J 8 K 9 L 10);
routine!(A 0 B 1 C 2 D 3 E 4 G 5 H 6 I 7 J 8 K 9 L 10 M 11);
routine!(A 0 B 1 C 2 D 3 E 4 G 5 H 6 I 7 J 8 K 9 L 10 M 11 N 12);
routine!(A 0 B 1 C 2 D 3 E 4 G 5 H 6 I 7 J 8 K 9 L 10 M 11 N 12 O 13);
routine!(A 0 B 1 C 2 D 3 E 4 G 5 H 6 I 7 J 8 K 9 L 10 M 11 N 12 O 13 P 14);
routine!(A 0 B 1 C 2 D 3 E 4 G 5 H 6 I 7 J 8 K 9 L 10 M 11 N 12 O 13 P 14 Q 15);

/// Where every thunk leads.
///
/// # Safety
///
/// `stack` points at the caller's return address, which the arguments of `routine` follow.
pub(crate) unsafe fn enter<Arguments>(
    name: &'static str,
    irql: RangeInclusive<u8>,
    stack: *const usize,
    rbp: usize,
    routine: impl Routine<Arguments>,
) -> usize {
    // SAFETY: the caller vouches for `stack`.
    let (rip, slots) = unsafe { (stack.read(), stack.add(1)) };
    let site = Site { rip, rsp: slots.addr(), rbp };
    // SAFETY: as above.
    let body = |k: &Kernel| unsafe { routine.invoke(k, slots) };
    Kernel::with(|k| {
        let result = k.contain(|| k.serve(name, irql, site, || body(k)));
        k.resume_counting(rip);
        result
    })
}

impl Kernel {
    /// Calls the driver's `routine` through `call`. It must return at the IRQL that it was called
    /// at. `what` names its role, such as `AddDevice`.
    pub fn call<R>(&self, what: &'static str, routine: usize, call: impl FnOnce() -> R) -> R {
        self.call_returning_at(self.irql(), IRQL_UNEXPECTED_VALUE, what, routine, call)
    }

    /// Like [`Self::call`], for a routine that must return at `irql`, on pain of the bug check `code`.
    pub(crate) fn call_returning_at<R>(
        &self,
        irql: u8,
        code: u32,
        what: &'static str,
        routine: usize,
        call: impl FnOnce() -> R,
    ) -> R {
        let thread = self.thread();
        let (locks, regions) = (thread.locks.borrow().len(), thread.critical_regions.get());
        let attachments = thread.user.attachments.borrow().len();
        let result = self.cross(what, routine, call);
        self.require_detached(what, attachments);
        if self.irql() != irql {
            self.bug_check(
                code,
                format_args!("{what} returned at IRQL {}, not {irql}", self.irql()),
            );
        }
        if thread.locks.borrow().len() > locks {
            self.violation(format_args!("{what} returned holding a lock"));
        }
        if thread.critical_regions.get() != regions {
            self.bug_check(APC_INDEX_MISMATCH, format_args!("{what} left a critical region open"));
        }
        result
    }

    /// The driver that called the running export.
    pub(crate) fn caller(&self) -> ImageId {
        // After a tail call the return address is the kernel's, and only the callback tells.
        for frame in self.thread().frames.borrow().iter().rev() {
            match *frame {
                Frame::Call { routine, .. } => return self.image_at(routine),
                Frame::Export { site, .. } | Frame::Trap(site) => match self.image_at(site.rip) {
                    ImageId::HOST => {}
                    image => return image,
                },
            }
        }
        ImageId::HOST
    }

    /// The arguments of the running export that follow its `named` ones.
    pub(crate) fn variadic_arguments(&self, named: usize) -> *const u64 {
        match self.thread().frames.borrow().last() {
            Some(Frame::Export { site, .. }) => (site.rsp as *const u64).wrapping_add(named),
            _ => unreachable!("only an export has variadic arguments"),
        }
    }

    /// Runs `body` as the kernel routine `name`, called from `site`.
    pub(crate) fn serve<R>(
        &self,
        name: &'static str,
        irql: RangeInclusive<u8>,
        site: Site,
        body: impl FnOnce() -> R,
    ) -> R {
        self.admit(name, irql, site);
        let result = body();
        self.yield_now();
        self.thread().pop();
        result
    }

    fn admit(&self, name: &'static str, irql: RangeInclusive<u8>, site: Site) {
        self.thread().push(Frame::Export { name, site });
        *self.statistics.borrow_mut().calls.entry(name).or_default() += 1;
        self.require_irql(name, irql);
        self.check_stack();
        self.step();
        self.spend(CALL_TIME);
    }

    /// Keeps a panic of the simulator from unwinding into a driver's frames, which would abort the
    /// process. It resumes in [`Machine::advance`](crate::Machine::advance).
    pub(crate) fn contain<R>(&self, body: impl FnOnce() -> R) -> R {
        catch_unwind(AssertUnwindSafe(body))
            .unwrap_or_else(|panic| self.abandon(Pause::Panic(panic)))
    }
}
