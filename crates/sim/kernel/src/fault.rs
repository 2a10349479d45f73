//! Faults that strike at a chosen call: an allocation fails, or the card is pulled out.

use std::{
    cell::{Cell, OnceCell, RefCell},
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

/// A fault that strikes once. It stays armed until then, unless another of its kind replaces it.
#[derive(Clone)]
pub struct Trigger(Rc<Armed>);

type Filter = Box<dyn FnMut(&CallSite) -> bool>;

#[derive(Default)]
struct Armed {
    /// How many more chances it lets pass.
    left: Cell<u64>,
    filter: RefCell<Option<Filter>>,
    site: OnceCell<CallSite>,
}

impl Trigger {
    /// Once its count has run out, has it wait for a site that `filter` accepts.
    pub fn only_where(self, filter: impl FnMut(&CallSite) -> bool + 'static) -> Self {
        self.0.filter.replace(Some(Box::new(filter)));
        self
    }

    /// Where it has struck, if it has.
    pub fn site(&self) -> Option<&CallSite> {
        self.0.site.get()
    }
}

#[derive(Default)]
struct Switch(RefCell<Option<Trigger>>);

impl Switch {
    fn arm(&self, chances: u64) -> Trigger {
        let trigger = Trigger(Rc::new(Armed { left: Cell::new(chances), ..Armed::default() }));
        self.0.borrow_mut().insert(trigger).clone()
    }

    fn is_armed(&self) -> bool {
        self.0.borrow().is_some()
    }

    /// Offers the fault a chance, and tells whether it strikes.
    fn strikes(&self, k: &Kernel, what: &str) -> bool {
        let Some(Trigger(armed)) = self.0.borrow().clone() else { return false };
        if let Some(left) = armed.left.get().checked_sub(1) {
            armed.left.set(left);
            return false;
        }
        let site = k.call_site();
        if armed.filter.borrow_mut().as_mut().is_some_and(|accepts| !accepts(&site)) {
            return false;
        }
        self.0.take();
        let site = armed.site.get_or_init(|| site);
        k.log(Topic::Pnp, format_args!("{what} at {site}"));
        true
    }
}

#[derive(Default)]
pub(crate) struct State {
    allocation: Switch,
    pull: Switch,
}

impl Machine {
    /// Makes one routine that allocates or maps for a driver report a lack of resources, after
    /// `successes` more calls of such routines.
    pub fn fail_allocation(&self, successes: u64) -> Trigger {
        self.kernel.fault.allocation.arm(successes)
    }

    /// Pulls out the newest card or root-enumerated device, even in the middle of its START, after
    /// drivers have made `steps` more kernel calls and register accesses. The bus notices after a
    /// time that the seed decides, until which [`Self::is_pnp_idle`] is false.
    pub fn pull_card(&self, steps: u64) -> Trigger {
        self.kernel.fault.pull.arm(steps)
    }
}

impl Kernel {
    /// Whether the routine that is about to allocate for a driver should report a lack of memory.
    pub(crate) fn allocation_fails(&self) -> bool {
        self.fault.allocation.strikes(self, "an allocation fails")
    }

    /// Comes before each kernel call and register access takes effect.
    pub(crate) fn step(&self) {
        let pull = &self.fault.pull;
        if pull.is_armed() && self.caller() != ImageId::HOST && pull.strikes(self, "the card goes")
        {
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
