//! What the library needs from Windows. The simulator has its own. This may change in any release.

#![expect(unsafe_code, reason = "the library trusts the addresses in replies")]

#[cfg(windows)]
mod windows;

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, LazyLock, PoisonError, RwLock},
    thread,
    time::{Duration, Instant},
};

use crate::Result;

/// Keeps other code from sending IOCTLs, by which it could have any memory written.
pub struct Permit(pub(crate) ());

/// # Safety
///
/// Its files give ibbus's own replies, and are not used for anything else.
pub unsafe trait System: Send + Sync {
    /// Fails with [`Error::NoAdapter`](crate::Error::NoAdapter) if there is no such device. From
    /// then on, an access that faults in a [`view_at`] is repeated until it works.
    fn open(&self, path: &str, _: Permit) -> Result<Box<dyn File>>;
    /// A monotonic clock.
    fn now(&self) -> Duration;
    fn sleep(&self, duration: Duration);
}

/// An open control device.
pub trait File: Send + Sync {
    /// Returns the length of the output. A request that is still pending after `timeout` is
    /// cancelled, and fails with [`Status::TIMEOUT`](crate::Status::TIMEOUT).
    fn control(
        &self,
        code: u32,
        input: &[u8],
        output: &mut [u8],
        timeout: Option<Duration>,
    ) -> Result<usize>;
}

/// The system that this program runs on. Only Windows has adapters.
pub fn native() -> Arc<dyn System> {
    Arc::new(Native)
}

struct Native;

// SAFETY: it opens the real devices.
unsafe impl System for Native {
    fn open(&self, path: &str, _: Permit) -> Result<Box<dyn File>> {
        cfg_select! {
            windows => { windows::open(path) }
            _ => {
                _ = path;
                Err(crate::Error::NoAdapter)
            }
        }
    }

    fn now(&self) -> Duration {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        START.elapsed()
    }

    fn sleep(&self, duration: Duration) {
        thread::sleep(duration);
    }
}

/// Where each view ends, by where it starts.
static VIEWS: RwLock<BTreeMap<usize, usize>> = RwLock::new(BTreeMap::new());

/// The memory that ibbus has mapped around `address`. When it revokes that, the addresses are
/// unmapped for a moment before zeroed pages take their place.
pub fn view_at(address: usize) -> Option<Range<usize>> {
    let views = VIEWS.read().unwrap_or_else(PoisonError::into_inner);
    let (&start, &end) = views.range(..=address).next_back()?;
    (address < end).then_some(start..end)
}

/// Lists memory for [`view_at`]. Drop it before ibbus unmaps the memory.
pub(crate) struct View(usize);

impl View {
    pub fn new(address: u64, length: u64) -> Self {
        let (start, end) = (address as usize, (address + length) as usize);
        VIEWS.write().unwrap_or_else(PoisonError::into_inner).insert(start, end);
        Self(start)
    }
}

impl Drop for View {
    fn drop(&mut self) {
        VIEWS.write().unwrap_or_else(PoisonError::into_inner).remove(&self.0);
    }
}
