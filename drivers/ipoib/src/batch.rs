//! The datagrams that one doorbell will announce.

#![expect(unsafe_code, reason = "requests point at what they send")]

use alloc::vec::Vec;
use core::ptr;

use ibbus::verbs::{AddressHandle, Datagram, Segment, SendFlags, SendQueue};
use ribs_ipoib::Target;

pub struct Batch {
    requests: Vec<Datagram<'static>>,
    /// The address of each request lies in the spare capacity, which is that of `requests`.
    addresses: Vec<AddressHandle>,
    pub qkey: u32,
}

impl Batch {
    pub fn new(capacity: usize) -> ibbus::Result<Self> {
        let (mut requests, mut addresses) = (Vec::new(), Vec::new());
        requests.try_reserve_exact(capacity)?;
        addresses.try_reserve_exact(requests.capacity())?;
        Ok(Self { requests, addresses, qkey: 0 })
    }

    /// # Safety
    ///
    /// There is room, and `segments` stays as it is until [`Self::post`].
    #[inline(always)]
    pub unsafe fn push(&mut self, id: usize, segments: &[Segment], target: &Target) {
        let (place, qkey, flags) = (self.requests.len(), self.qkey, SendFlags::empty());
        // SAFETY: as the caller promises. The address is not written again before then either.
        unsafe {
            let (address, segments) =
                (self.addresses.as_mut_ptr().add(place), &*ptr::from_ref(segments));
            address.write(target.address);
            let (id, segments, address, qpn) = (id as u64, segments.into(), &*address, target.qpn);
            let request = Datagram { id, segments, address, qpn, qkey, flags, immediate: 0 };
            self.requests.as_mut_ptr().add(place).write(request);
            self.requests.set_len(place + 1);
        }
    }

    /// Empties the batch into `queue`, and asks to hear of the last.
    ///
    /// # Safety
    ///
    /// As for [`SendQueue::post_datagrams`].
    #[inline]
    pub unsafe fn post(&mut self, queue: &mut SendQueue) -> ibbus::Result {
        self.requests.last_mut().into_iter().for_each(|it| it.flags = SendFlags::SIGNALED);
        // SAFETY: as the caller promises.
        let posted = unsafe { queue.post_datagrams(&self.requests) };
        self.requests.clear();
        posted.status.ok()
    }
}
