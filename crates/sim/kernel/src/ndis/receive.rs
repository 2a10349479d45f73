//! Frames on their way up from a miniport.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use ribs_sim_base::buffers::release;
use ribs_wdk_abi::constants;

use super::{
    abi::*,
    at_any_irql, broken,
    buffers::{chain, data, holds, link},
    check_dispatch_flag,
    miniport::{Miniport, State},
    require, send,
};
use crate::{Export, Kernel, loader::Origin};

constants! {
    u32: NDIS_RECEIVE_FLAGS_DISPATCH_LEVEL, NDIS_RECEIVE_FLAGS_RESOURCES,
        NDIS_RETURN_FLAGS_DISPATCH_LEVEL;
}

pub(super) const EXPORTS: &[Export] = exports![NdisMIndicateReceiveNetBufferLists];

/// Frames that the host has not taken are dropped past this many, oldest first.
const BACKLOG: usize = 8192;
/// The longest that an application keeps a list unless it is told to, in microseconds.
const LATEST_RETURN: usize = 500;

type Frame = Arc<Vec<u8>>;

#[derive(Default)]
pub(super) struct Receives {
    pub frames: RefCell<VecDeque<Frame>>,
    /// Lists are kept, as by a slow application, until this is cleared.
    pub holding: Cell<bool>,
    /// What the protocols spend on each frame.
    pub time: Cell<Duration>,
    /// Each with what it held when it was indicated, and where that was.
    lent: RefCell<Vec<(*mut NET_BUFFER_LIST, Frame, Origin)>>,
}

impl Receives {
    pub fn lent(&self) -> usize {
        self.lent.borrow().len()
    }

    /// Stops holding lists, and gives back those that are held.
    pub fn release(&self, k: &Kernel, miniport: &Miniport) {
        self.holding.set(false);
        self.give_back(k, miniport);
    }

    /// Returns the lists as one chain, in any order.
    fn give_back(&self, k: &Kernel, miniport: &Miniport) {
        if self.holding.get() || self.lent() == 0 {
            return;
        }
        let mut lists = Vec::new();
        for (list, indicated, origin) in self.lent.take() {
            k.unpin(list.addr());
            if !holds(k, &buffer(k, list), &indicated) {
                k.cite("indicated at", &origin);
                broken(k, "a receive changed before NDIS returned it");
            }
            release(indicated);
            lists.push(list);
        }
        let turn = k.random(0..lists.len());
        lists.rotate_left(turn);
        at_any_irql(k, NDIS_RETURN_FLAGS_DISPATCH_LEVEL, |flags| {
            let first = link(k, &lists);
            miniport.call(
                k,
                "MiniportReturnNetBufferLists",
                miniport.driver.handlers.ReturnNetBufferListsHandler,
                &[first.addr(), flags as usize],
            );
        });
    }
}

fn buffer(k: &Kernel, list: *mut NET_BUFFER_LIST) -> NET_BUFFER {
    let buffer = k.read(k.read(list).FirstNetBuffer);
    require(k, buffer.Next.is_null(), "a received NET_BUFFER_LIST has more than one NET_BUFFER");
    buffer
}

fn NdisMIndicateReceiveNetBufferLists(
    k: &Kernel,
    handle: NDIS_HANDLE,
    first: *mut NET_BUFFER_LIST,
    _port: u32,
    count: u32,
    flags: u32,
) {
    let miniport = Miniport::named(k, handle);
    let state = miniport.state.get();
    let open = matches!(state, State::Restarting | State::Running | State::Pausing);
    require(k, open, format_args!("receives were indicated in the {state:?} state"));
    check_dispatch_flag(k, flags & NDIS_RECEIVE_FLAGS_DISPATCH_LEVEL != 0);
    // A protocol may send, or return the lists, before this returns.
    require(k, k.thread().locks.borrow().is_empty(), "receives were indicated under a lock");
    let lists = chain(k, first);
    require(k, lists.len() == count as usize, "NumberOfNetBufferLists is not the chain's length");

    let (receives, origin) = (&miniport.receives, k.origin());
    for list in lists {
        require(k, k.read(list).SourceHandle == handle, "a receive has a wrong SourceHandle");
        let owned = receives.lent.borrow().iter().all(|&(lent, ..)| lent != list);
        require(k, owned, "a receive was indicated again before NDIS returned it");
        let bytes = Arc::new(data(k, &buffer(k, list)));
        if flags & NDIS_RECEIVE_FLAGS_RESOURCES == 0 {
            k.pin(list.addr(), "a receive that NDIS has not returned");
            receives.lent.borrow_mut().push((list, bytes.clone(), origin.clone()));
        }
        let mut frames = receives.frames.borrow_mut();
        if frames.len() == BACKLOG {
            frames.pop_front();
        }
        frames.push_back(bytes);
    }
    if !receives.time.get().is_zero() {
        k.spend(receives.time.get() * count);
    }
    send::from_callback(k, &miniport);
    match k.random(0..3) {
        0 => receives.give_back(k, &miniport),
        1 => give_back_after(k, miniport.clone(), Duration::ZERO),
        _ => {
            let delay = Duration::from_micros(k.random(0..LATEST_RETURN) as u64);
            give_back_after(k, miniport.clone(), delay);
        }
    }
}

/// Returns the lists from another thread.
pub(super) fn give_back_after(k: &Kernel, miniport: Rc<Miniport>, delay: Duration) {
    k.schedule(k.now() + delay, |k| {
        if miniport.receives.lent() > 0 {
            k.spawn("application", move |k| miniport.receives.give_back(k, &miniport));
        }
    });
}
