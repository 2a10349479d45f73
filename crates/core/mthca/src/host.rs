//! The kernel, as the queues see it.

use ibbus::verbs::CompletionStatus;
use log::Level;
use ribs_queues::Host;
use triomphe::Arc;

use crate::{
    Error, Platform, chip::Chip, cq::Notifier, memory::Owner, profile::Pool, uar::Doorbell,
};

pub struct Kernel<P: Platform>(pub Arc<Chip<P>>);

impl<P: Platform> Clone for Kernel<P> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<P: Platform> Host for Kernel<P> {
    type Owner = Owner<P>;
    type Doorbell = Doorbell<P>;
    type Events = Arc<Notifier<P>>;
    type Lock<T: Send> = P::SpinLock<T>;

    #[inline(always)]
    fn is_alive(&self) -> bool {
        self.0.is_alive()
    }

    #[inline(always)]
    fn ring(doorbell: &Doorbell<P>, offset: u64, value: impl FnOnce() -> u64) {
        doorbell.ring(offset, value);
    }

    #[inline(always)]
    fn sequence(notifier: &Self::Events) -> u32 {
        notifier.sequence()
    }

    fn lock<T: Send>(data: T) -> Self::Lock<T> {
        P::spin_lock(data)
    }

    fn with_lock<T: Send, R>(lock: &Self::Lock<T>, body: impl FnOnce(&mut T) -> R + Send) -> R {
        P::with_spin_lock(lock, body)
    }

    /// Only the card writes to the kernel's CQs, so this is its end.
    fn found_nonsense(&self, what: &'static str) {
        self.0.fail(Error::Nonsense(what));
    }

    /// Logs the failures whose cause lies on another machine. Each ends its QP, and so comes once.
    fn found_failure(&self, qpn: u32, status: CompletionStatus) {
        let cause = match status {
            CompletionStatus::RETRY_EXCEEDED => "its peer did not answer",
            CompletionStatus::RNR_RETRY_EXCEEDED => "its peer posted no receive",
            _ => return,
        };
        if let Some(level) = self.0.level_of((Pool::Qp, qpn), Level::Warn) {
            log::log!(level, "QP {qpn:#x} failed: {cause} within the retries");
        }
    }
}
