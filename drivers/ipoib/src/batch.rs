//! The datagrams that one doorbell will announce.

#![expect(unsafe_code, reason = "requests point at what they send")]

use alloc::vec::Vec;
use core::{mem, ptr};

use ibbus::verbs::{AddressHandle, Datagram, Segment, SendFlags, SendQueue};
use ribs_ipoib::Target;

use crate::with_room;

/// Its requests are kept from post to post, so that only what differs is written for each.
pub struct Batch {
    requests: Vec<Datagram<'static>>,
    /// The addresses of the first `detached` requests lie in the spare capacity, which no slice covers.
    addresses: Vec<AddressHandle>,
    detached: usize,
}

pub struct Requests<'a>(&'a mut [Datagram<'static>]);

/// A request that has its destination.
pub struct Request<'a>(&'a mut Datagram<'static>);

impl Batch {
    pub fn new(capacity: usize) -> ibbus::Result<Self> {
        let (mut requests, addresses) = (with_room(capacity)?, with_room(capacity)?);
        let (segments, address) = ([].as_slice().into(), &AddressHandle { opaque: [0; _] });
        let flags = SendFlags::empty();
        let blank = Datagram { id: 0, segments, address, qpn: 0, qkey: 0, flags, immediate: 0 };
        requests.resize(capacity, blank);
        Ok(Self { requests, addresses, detached: 0 })
    }

    pub fn set_qkey(&mut self, qkey: u32) {
        self.requests.iter_mut().for_each(|request| request.qkey = qkey);
    }

    #[inline(always)]
    pub fn starting_at(&mut self, place: usize) -> Requests<'_> {
        Requests(self.requests.get_mut(place..).unwrap_or_default())
    }

    /// Gives the first `count` requests copies of their addresses.
    ///
    /// # Safety
    ///
    /// Each has been begun since the last post.
    pub unsafe fn detach(&mut self, count: usize) {
        let places = self.requests.iter_mut().enumerate().take(count);
        for (place, request) in places.skip(mem::replace(&mut self.detached, count)) {
            // SAFETY: there is an address for each request, to which only that one refers.
            unsafe {
                let copy = self.addresses.as_mut_ptr().add(place);
                copy.write(*request.address);
                request.address = &*copy;
            }
        }
    }

    /// Posts the first `count` requests, and asks to hear of the last.
    ///
    /// # Safety
    ///
    /// As for [`SendQueue::post_datagrams`]. Each has been [finished](Request::carry) since the last
    /// post, and its segments are as they were then.
    #[inline]
    pub unsafe fn post(&mut self, count: usize, queue: &mut SendQueue) -> ibbus::Result {
        self.detached = 0;
        let Some(requests @ [.., _]) = self.requests.get_mut(..count) else { return Ok(()) };
        let flag = |requests: &mut [Datagram<'_>], flags| {
            if let [.., last] = requests {
                last.flags = flags;
            }
        };
        flag(requests, SendFlags::SIGNALED);
        // SAFETY: as the caller promises.
        let posted = unsafe { queue.post_datagrams(requests) };
        flag(requests, SendFlags::empty());
        posted.status.ok()
    }
}

impl Requests<'_> {
    /// Begins one of them.
    ///
    /// # Safety
    ///
    /// The batch has that many. `target` stays as it is until the request has been posted or
    /// [detached](Batch::detach).
    #[inline(always)]
    pub unsafe fn begin(&mut self, index: usize, id: usize, target: &Target) -> Request<'_> {
        // SAFETY: as the caller promises.
        let (request, target) =
            unsafe { (self.0.get_unchecked_mut(index), &*ptr::from_ref(target)) };
        (request.id, request.address, request.qpn) = (id as u64, &target.address, target.qpn);
        Request(request)
    }
}

impl Request<'_> {
    #[inline(always)]
    pub fn carry(self, segments: &[Segment]) {
        // SAFETY: they are read only by `post`, whose caller vouches for them. Their owner may
        // be borrowed again meanwhile, as long as these bytes are not written.
        self.0.segments = unsafe { &*ptr::from_ref(segments) }.into();
    }
}
