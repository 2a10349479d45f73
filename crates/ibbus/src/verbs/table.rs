//! The C table of verbs.

use core::ffi::c_void;

use super::{
    Access, AddressHandle, AddressVector, Arm, Completion, CqInfo, Datagram, Direction,
    DmaAddresses, HcaAttributes, Keys, Posted, QpChange, QpConnection, QpInfo, QpRequest, QpState,
    Receive, RegionInfo, Segment, SendRequest, SrqCapacity, SrqInfo,
};
use crate::{Gid, Handle, Status};

/// A function that the HCA driver calls at DISPATCH_LEVEL: never from within a verb, never on two
/// processors at once, and not after the verb that destroys its object has returned.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Callback {
    pub(super) function: unsafe extern "efiapi" fn(context: Handle),
    pub(super) context: Handle,
}

// SAFETY: the contract lets the HCA driver call it on any processor.
unsafe impl Send for Callback {}
// SAFETY: as for `Send`.
unsafe impl Sync for Callback {}

impl Callback {
    /// # Safety
    ///
    /// The caller is the HCA driver, and keeps the contract above.
    #[inline]
    pub unsafe fn call(&self) {
        // SAFETY: its object has not been destroyed, so the client keeps the context alive.
        unsafe { (self.function)(self.context) }
    }
}

/// A new object.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Created<T> {
    /// Names it in later verbs.
    pub handle: Handle,
    /// What its creator needs to know of it.
    pub info: T,
}

/// Destroys an object that no other object refers to. It cannot fail: when it returns the HCA no
/// longer touches the object's memory, even if that took stopping the HCA. PASSIVE_LEVEL.
pub(super) type Destroy = unsafe extern "efiapi" fn(hca: Handle, object: Handle);

/// An HCA driver's verbs.
///
/// Those marked *data path* run at up to DISPATCH_LEVEL, and neither block nor allocate. The caller
/// serialises them for each send queue, receive queue, SRQ, CQ, mapping and FMR; different ones may be used
/// at once, and also while other verbs run. All other verbs need PASSIVE_LEVEL unless they say
/// otherwise, and may run at once.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[non_exhaustive]
pub struct Verbs {
    /// Of the table, in bytes.
    pub size: u16,
    /// Of the table. Check it before using a verb that a later version added.
    pub version: u16,
    /// At most DISPATCH_LEVEL.
    pub query_hca: unsafe extern "efiapi" fn(hca: Handle, attributes: &mut HcaAttributes),

    /// Allocates a zeroed common buffer.
    pub alloc_dma: unsafe extern "efiapi" fn(
        hca: Handle,
        length: usize,
        buffer: &mut Created<DmaAddresses>,
    ) -> Status,
    /// Frees a common buffer that no outstanding request refers to.
    pub free_dma: Destroy,

    /// Sets aside what it takes to map, one after another, buffers of up to `max_length` bytes in
    /// up to `max_segments` pieces. `ready` is called when a pending `map` has finished. If it is
    /// null, `map` is never pending, and gives [`Status::NO_MEMORY`] where it would have to wait.
    pub create_mapping: unsafe extern "efiapi" fn(
        hca: Handle,
        max_length: u32,
        max_segments: u32,
        ready: Option<&Callback>,
        mapping: &mut Handle,
    ) -> Status,
    /// Destroys a mapping that is neither pending nor mapped.
    pub destroy_mapping: Destroy,
    /// Maps `length` bytes of a chain of locked MDLs, from `offset` into the first. The data may be
    /// bounced. [`Status::PENDING`] means that `ready` will be called, perhaps on another processor
    /// before this returns; the map then has succeeded. *Data path*, DISPATCH_LEVEL only.
    pub map: unsafe extern "efiapi" fn(
        mapping: Handle,
        mdl: *mut c_void,
        offset: u32,
        length: u32,
        direction: Direction,
    ) -> Status,
    /// Writes up to `room` of the mapped pieces, each with `key`, and returns how many there are
    /// in all. *Data path*.
    pub mapped_segments: unsafe extern "efiapi" fn(
        mapping: Handle,
        key: u32,
        segments: *mut Segment,
        room: usize,
    ) -> usize,
    /// Releases what is mapped. Only then does the memory hold what the HCA wrote. *Data path*,
    /// DISPATCH_LEVEL only.
    pub unmap: unsafe extern "efiapi" fn(mapping: Handle),

    /// Creates a protection domain. Its `info` is a local key, useless to peers, for every device
    /// address.
    pub alloc_pd: unsafe extern "efiapi" fn(hca: Handle, pd: &mut Created<u32>) -> Status,
    /// Destroys a protection domain.
    pub free_pd: Destroy,

    /// Registers part of a common buffer, under its device addresses.
    pub register_buffer: unsafe extern "efiapi" fn(
        hca: Handle,
        pd: Handle,
        buffer: Handle,
        offset: usize,
        length: usize,
        access: Access,
        region: &mut Created<Keys>,
    ) -> Status,
    /// Destroys a memory region.
    pub deregister: Destroy,

    /// Creates a CQ, not armed, with room for at least `depth` completions.
    pub create_cq: unsafe extern "efiapi" fn(
        hca: Handle,
        depth: u32,
        handler: &Callback,
        cq: &mut Created<CqInfo>,
    ) -> Status,
    /// Destroys a CQ.
    pub destroy_cq: Destroy,
    /// Takes up to `room` completions and returns how many. *Data path*.
    pub poll_cq:
        unsafe extern "efiapi" fn(cq: Handle, completions: *mut Completion, room: usize) -> usize,
    /// Asks for one call of the CQ's handler. Poll again afterwards, as a completion that is
    /// already there may not cause it. *Data path*.
    pub arm_cq: unsafe extern "efiapi" fn(cq: Handle, arm: Arm),

    /// Creates a QP in the Reset state. The two CQs may be the same. `srq` is null, or an SRQ from
    /// which a connected QP takes its receives.
    pub create_qp: unsafe extern "efiapi" fn(
        hca: Handle,
        pd: Handle,
        send_cq: Handle,
        receive_cq: Handle,
        srq: Handle,
        request: &QpRequest,
        qp: &mut Created<QpInfo>,
    ) -> Status,
    /// Destroys a QP in any state, detaching it from its groups. Its CQs may be polled meanwhile,
    /// and yield none of its completions afterwards. To get back all the receives that it took from
    /// an SRQ, first take it to Error, await its `LAST_WQE_REACHED` event and poll.
    pub destroy_qp: Destroy,
    /// Changes a QP's state, in any step that is not for `connect_qp` or `reset_qp`. A port's link
    /// comes up when its QP0 is ready to receive.
    pub modify_qp: unsafe extern "efiapi" fn(hca: Handle, qp: Handle, change: &QpChange) -> Status,
    /// Has a UD QP receive a multicast group's packets. Joining the group is a separate matter.
    pub attach_multicast:
        unsafe extern "efiapi" fn(hca: Handle, qp: Handle, mgid: &Gid, mlid: u16) -> Status,
    /// Undoes `attach_multicast`.
    pub detach_multicast:
        unsafe extern "efiapi" fn(hca: Handle, qp: Handle, mgid: &Gid, mlid: u16) -> Status,
    /// Converts an address vector for QPs of `pd`. At most DISPATCH_LEVEL.
    pub make_address: unsafe extern "efiapi" fn(
        hca: Handle,
        pd: Handle,
        vector: &AddressVector,
        address: &mut AddressHandle,
    ) -> Status,
    /// Posts a batch of sends on a UD or special QP, with one doorbell. *Data path*.
    pub post_datagrams:
        unsafe extern "efiapi" fn(qp: Handle, sends: *const Datagram<'_>, count: usize) -> Posted,
    /// Posts a batch of receives on a QP that has no SRQ. *Data path*.
    pub post_receives:
        unsafe extern "efiapi" fn(qp: Handle, receives: *const Receive<'_>, count: usize) -> Posted,

    /// Takes a connected QP from Init to Ready to Receive, or from there to Ready to Send.
    pub connect_qp: unsafe extern "efiapi" fn(
        hca: Handle,
        qp: Handle,
        state: QpState,
        connection: &QpConnection,
    ) -> Status,
    /// Takes a QP from any state to Reset. Its requests and completions vanish as in `destroy_qp`,
    /// but it stays attached to its groups. Nothing may be posted on it meanwhile.
    pub reset_qp: unsafe extern "efiapi" fn(hca: Handle, qp: Handle) -> Status,
    /// Gets a QP's state, which a failure may have changed.
    pub query_qp: unsafe extern "efiapi" fn(hca: Handle, qp: Handle, state: &mut QpState) -> Status,
    /// Posts a batch of requests on a connected QP, with one doorbell. *Data path*.
    pub post_sends: unsafe extern "efiapi" fn(
        qp: Handle,
        sends: *const SendRequest<'_>,
        count: usize,
    ) -> Posted,

    /// Creates a shared receive queue, not armed.
    pub create_srq: unsafe extern "efiapi" fn(
        hca: Handle,
        pd: Handle,
        capacity: &SrqCapacity,
        srq: &mut Created<SrqInfo>,
    ) -> Status,
    /// Destroys an SRQ. Its receives vanish.
    pub destroy_srq: Destroy,
    /// Asks for one `SRQ_LIMIT_REACHED` event, when a message leaves the SRQ fewer than `limit`
    /// receives. The limit is at most its capacity; zero disarms it.
    pub arm_srq: unsafe extern "efiapi" fn(hca: Handle, srq: Handle, limit: u32) -> Status,
    /// Posts a batch of receives on an SRQ. Each completes on the QP that takes it. *Data path*.
    pub post_shared_receives: unsafe extern "efiapi" fn(
        srq: Handle,
        receives: *const Receive<'_>,
        count: usize,
    ) -> Posted,

    /// Registers the memory of one locked MDL, which stays locked until `deregister`. Its first
    /// page gets the address `base`, a multiple of the page size. Fails with
    /// [`Status::WOULD_BOUNCE`] where DMA is double-buffered, as under Driver Verifier's DMA checks;
    /// common buffers and FMRs work there.
    ///
    /// Windows maps memory for one direction. So with `LOCAL_WRITE` the HCA only writes the region,
    /// which must not be a payload, and `REMOTE_READ` or `REMOTE_ATOMIC` then fail with
    /// [`Status::UNSUPPORTED`]. Register the MDL once for each direction, or use a common buffer.
    pub register_mdl: unsafe extern "efiapi" fn(
        hca: Handle,
        pd: Handle,
        mdl: *mut c_void,
        base: u64,
        access: Access,
        region: &mut Created<RegionInfo>,
    ) -> Status,

    /// Creates a fast memory region, which lends one I/O's memory at a time, of up to `max_pages`
    /// pages. `revoked` is called when a pending `revoke_fmr` has finished, and may use the FMR.
    pub create_fmr: unsafe extern "efiapi" fn(
        hca: Handle,
        pd: Handle,
        max_pages: u32,
        access: Access,
        revoked: &Callback,
        fmr: &mut Handle,
    ) -> Status,
    /// Destroys an FMR in any state, and with it its keys.
    pub destroy_fmr: Destroy,
    /// Gives new keys to the concatenation of `segments`, such as a mapping's, whose own keys are
    /// ignored. Each must end on a page boundary where the next starts on one, or else be
    /// contiguous with it. Fails with [`Status::BUSY`] until the last keys have been revoked, and
    /// with [`Status::LIMIT_REACHED`] for too many pages. *Data path*.
    pub map_fmr: unsafe extern "efiapi" fn(
        fmr: Handle,
        segments: *const Segment,
        count: usize,
        region: &mut RegionInfo,
    ) -> Status,
    /// Revokes an FMR's keys. [`Status::SUCCESS`] means that none is live. [`Status::PENDING`] means
    /// that they may work until `revoked` is called, perhaps on another processor before this
    /// returns, and even if the HCA is lost. Only then may the memory be unmapped. Revocations
    /// that are pending together share the cost. *Data path*.
    pub revoke_fmr: unsafe extern "efiapi" fn(fmr: Handle) -> Status,
}

impl Verbs {
    /// The version that this crate declares.
    pub const VERSION: u16 = 1;
}
