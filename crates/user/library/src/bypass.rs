//! The queues that ibbus maps into this process, on which [`ribs_queues`] works without the kernel.
//!
//! ibbus may put zeroed pages in their place at any time, but sets the open's flag first. So each
//! operation looks at the flag before it starts, and again before its outcome is believed.

#![expect(unsafe_code, reason = "queues and doorbells are mapped memory")]

use std::{
    hint, ptr,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicU32, AtomicU64, Ordering, fence},
    },
};

use ibbus::{
    Result, Status,
    user::{UserCq, UserOpened, UserQp, UserShared, UserSrq},
    verbs::{Posted, QpRequest},
};
use ribs_queues::{
    Host, Pair, Parts, Places, Poller, ReceiveQueue, SendQueue, Sender, SharedQueue,
    connected::Rules,
    layout::{CqLayout, QpLayout, SrqLayout, unpack},
    ring::{ENTRY_SIZE, EntryRing, Memory, Record},
};

use crate::system::View;

pub type Sources = triomphe::Arc<ribs_queues::Sources<Process>>;
type Queues = (SendQueue<Process>, ReceiveQueue<Process>);
pub type Srq = triomphe::Arc<Places>;

/// This process, as the queues see it. It holds the open's flag.
#[derive(Clone)]
pub struct Process(Arc<AtomicU32>);

impl Process {
    /// Whether all that was read and written so far was in the HCA's own memory.
    #[inline(always)]
    pub fn confirm(&self) -> Result {
        fence(Ordering::AcqRel);
        if self.is_alive() {
            return Ok(());
        }
        hint::cold_path();
        Err(Status::LOST)
    }

    #[inline(always)]
    pub fn confirmed(&self, posted: Posted) -> Posted {
        self.confirm().map_or_else(|status| Posted { count: 0, status }, |()| posted)
    }
}

/// The address of the page of doorbells.
#[derive(Clone, Copy)]
pub struct Doorbells(usize);

impl Host for Process {
    /// Each queue is kept beside the object whose memory it uses, and that keeps the open.
    type Owner = ();
    type Doorbell = Doorbells;
    type Events = Record<()>;
    type Lock<T: Send> = Mutex<T>;

    #[inline(always)]
    fn is_alive(&self) -> bool {
        self.0.load(Ordering::Acquire) == 0
    }

    #[inline(always)]
    fn ring(page: &Doorbells, offset: u64, value: impl FnOnce() -> u64) {
        let register = ptr::with_exposed_provenance_mut::<u64>(page.0 + offset as usize);
        fence(Ordering::Release);
        let value = value();
        if cfg!(target_pointer_width = "64") {
            // SAFETY: the register is aligned, and in a page that stays while the open does.
            unsafe { register.write_volatile(value) }
        } else {
            // SAFETY: as above. Here only an atomic store is a single write.
            unsafe { AtomicU64::from_ptr(register) }.store(value, Ordering::Release);
        }
    }

    #[inline(always)]
    fn sequence(events: &Record<()>) -> u32 {
        events.counter()
    }

    fn lock<T: Send>(data: T) -> Mutex<T> {
        Mutex::new(data)
    }

    fn with_lock<T: Send, R>(lock: &Mutex<T>, body: impl FnOnce(&mut T) -> R + Send) -> R {
        body(&mut lock.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// Lists a mapping, and gives its bytes to a queue that is kept beside the mapping's object.
fn map(shared: &UserShared) -> (View, Memory<()>) {
    let start = ptr::with_exposed_provenance_mut(shared.address as usize);
    // SAFETY: ibbus leaves pages there until the object is destroyed, and nothing is used after that.
    let memory = unsafe { Memory::new(start, shared.length as usize, ()) };
    (View::new(shared.address, shared.length), memory)
}

/// An open's doorbells and their records. Each queue comes with the view of its own memory.
pub struct Bypass {
    process: Process,
    doorbells: Doorbells,
    records: Memory<()>,
    _views: [View; 2],
}

impl Bypass {
    pub fn new(opened: &UserOpened, lost: Arc<AtomicU32>) -> Self {
        let ((page, _), (view, records)) = (map(&opened.doorbells), map(&opened.records));
        let doorbells = Doorbells(opened.doorbells.address as usize);
        Self { process: Process(lost), doorbells, records, _views: [page, view] }
    }

    fn records(&self, offsets: [u32; 2]) -> Result<[Record<()>; 2]> {
        let [first, second] = offsets.map(|offset| Record::at(&self.records, offset as usize));
        Ok([first?, second?])
    }

    pub fn cq(&self, cq: &UserCq) -> Result<(View, Sources, Poller<Process>)> {
        let (CqLayout { entries, records }, (view, memory)) =
            (unpack(&cq.ring.layout)?, map(&cq.ring));
        let size = entries as usize * ENTRY_SIZE;
        let ring = EntryRing::new(memory.part(0, size)?, ENTRY_SIZE as u32, 0)?;
        let sources = ribs_queues::Sources::new(self.process.clone(), cq.info.number, ring)?;
        let (records, events) = (self.records(records)?, Record::at(&memory, size)?);
        Ok((view, sources.clone(), Poller::new(sources, records, self.doorbells, events)?))
    }

    pub fn srq(&self, srq: &UserSrq) -> Result<(View, SharedQueue<Process>)> {
        let (SrqLayout { shape, record }, (view, memory)) =
            (unpack(&srq.ring.layout)?, map(&srq.ring));
        let record = Record::at(&self.records, record as usize)?;
        self.process.confirm()?;
        Ok((view, SharedQueue::new(self.process.clone(), &memory, &shape, record)?))
    }

    pub fn qp(
        &self,
        (opened, request, qp): (&UserOpened, &QpRequest, &UserQp),
        cqs: [Sources; 2],
        srq: Option<Srq>,
    ) -> Result<(View, Pair<Process>, Queues)> {
        let (QpLayout { shapes, records }, (view, region)) =
            (unpack(&qp.rings.layout)?, map(&qp.rings));
        let sender = if request.kind.is_connected() {
            Sender::Connected(Rules::new(request, &opened.attributes))
        } else {
            Sender::Datagram
        };
        self.process.confirm()?;
        let (pair, sends, receives) = Pair::new(Parts {
            number: qp.info.number,
            wire_qpn: qp.info.number,
            region,
            shapes: &shapes,
            records: self.records(records)?,
            doorbell: self.doorbells,
            sender,
            max_receive_segments: opened.attributes.max_receive_segments,
            cqs,
            srq,
        })?;
        Ok((view, pair, (sends, receives)))
    }
}
