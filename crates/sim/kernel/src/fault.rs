//! Faults that strike at a chosen call: an allocation fails, or the card is pulled out.

use std::{
    cell::{Cell, OnceCell, RefCell},
    collections::{BTreeMap, BTreeSet},
    fmt,
    rc::Rc,
};

use ribs_sim_base::Topic;

use crate::{ImageId, Kernel, Machine, pnp, sched::Frame};

/// A place where a driver calls the kernel or touches a register, and the way there.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallSite {
    /// The kernel routine's name, or `a register access`.
    pub routine: &'static str,
    /// Each frame's image and offset, innermost first.
    pub frames: Vec<(String, u32)>,
}

impl fmt::Display for CallSite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.routine)?;
        self.frames.iter().try_for_each(|(image, offset)| write!(f, " < {image}+{offset:#x}"))
    }
}

/// Remembers where a fault has struck, over many runs of a scenario and on any machines. Once a run
/// passes without a strike, every site has been tried. Clones share their memory.
#[derive(Clone)]
pub struct Sweep {
    repeats: u64,
    tried: Rc<RefCell<BTreeSet<(CallSite, u64)>>>,
}

impl Sweep {
    /// Strikes each site on its first pass, its second, and so on up to `repeats`.
    pub fn new(repeats: u64) -> Self {
        Self { repeats, tried: Rc::default() }
    }
}

/// When a fault strikes.
#[derive(Clone)]
pub enum Moment {
    /// After this many chances have passed.
    After(u64),
    /// At the first chance that the sweep has not tried.
    Untried(Sweep),
}

impl From<u64> for Moment {
    fn from(chances: u64) -> Self {
        Self::After(chances)
    }
}

impl From<&Sweep> for Moment {
    fn from(sweep: &Sweep) -> Self {
        Self::Untried(sweep.clone())
    }
}

/// A fault that strikes once. It stays armed until then, unless another of its kind replaces it.
#[derive(Clone)]
pub struct Trigger(Rc<Armed>);

struct Armed {
    moment: RefCell<Option<Moment>>,
    chances: Cell<u64>,
    passes: RefCell<BTreeMap<CallSite, u64>>,
    site: OnceCell<CallSite>,
}

impl Trigger {
    /// Where it has struck, if it has.
    pub fn site(&self) -> Option<&CallSite> {
        self.0.site.get()
    }

    /// How many chances it has let pass. One that is armed for `u64::MAX` only counts.
    pub fn chances(&self) -> u64 {
        self.0.chances.get()
    }

    pub fn disarm(&self) {
        self.0.moment.take();
    }

    /// Offers it a chance, and tells whether it strikes.
    fn strikes(&self, k: &Kernel, what: &str) -> bool {
        let Armed { moment, chances, passes, site } = &*self.0;
        let is_due = match &*moment.borrow() {
            None => return false,
            Some(Moment::After(count)) => chances.get() == *count,
            Some(Moment::Untried(Sweep { repeats, tried })) => {
                let (here, mut passes) = (k.call_site(), passes.borrow_mut());
                let pass = *passes.entry(here.clone()).and_modify(|pass| *pass += 1).or_default();
                pass < *repeats && tried.borrow_mut().insert((here, pass))
            }
        };
        if is_due {
            self.disarm();
            let site = site.get_or_init(|| k.call_site());
            k.log(Topic::Pnp, format_args!("{what} at {site}"));
        } else {
            chances.update(|count| count + 1);
        }
        is_due
    }
}

#[derive(Default)]
struct Switch(RefCell<Option<Trigger>>);

impl Switch {
    fn arm(&self, moment: Moment) -> Trigger {
        let (chances, passes, site) = Default::default();
        let moment = RefCell::new(Some(moment));
        self.0
            .borrow_mut()
            .insert(Trigger(Rc::new(Armed { moment, chances, passes, site })))
            .clone()
    }
}

#[derive(Default)]
pub(crate) struct State {
    allocation: Switch,
    pull: Switch,
}

impl Machine {
    /// Makes one routine that allocates or maps for a driver report a lack of resources. Each call
    /// of any such routine is a chance.
    pub fn fail_allocation(&self, moment: impl Into<Moment>) -> Trigger {
        self.kernel.fault.allocation.arm(moment.into())
    }

    /// Pulls out the newest card or root-enumerated device, even in the middle of its START. Each
    /// kernel call and register access of a driver is a chance. The bus notices the loss after a
    /// time that the seed decides, until which [`Self::is_pnp_idle`] is false.
    pub fn pull_card(&self, moment: impl Into<Moment>) -> Trigger {
        self.kernel.fault.pull.arm(moment.into())
    }
}

impl Kernel {
    /// Whether the routine that is about to allocate for a driver should report a lack of memory.
    pub(crate) fn allocation_fails(&self) -> bool {
        let trigger = self.fault.allocation.0.borrow();
        trigger.as_ref().is_some_and(|trigger| trigger.strikes(self, "an allocation fails"))
    }

    /// Comes before each kernel call and register access takes effect.
    pub(crate) fn step(&self) {
        let is_due = self.fault.pull.0.borrow().as_ref().is_some_and(|trigger| {
            self.caller() != ImageId::HOST && trigger.strikes(self, "the card is pulled out")
        });
        if is_due {
            pnp::pull_newest(self);
        }
    }

    fn call_site(&self) -> CallSite {
        let thread = self.thread();
        let routine = match thread.frames.borrow().last() {
            Some(Frame::Export { name, .. }) => name,
            Some(Frame::Trap(_)) => "a register access",
            Some(Frame::Call { .. }) | None => "the kernel",
        };
        let name = |(image, offset)| (self.image(image).name.clone(), offset);
        CallSite { routine, frames: self.driver_frames(thread).into_iter().map(name).collect() }
    }
}
