//! The I/O units that ibbus has found on the fabric (IBA 16.3).

use alloc::vec::Vec;

use crate::{Edge, Gid, Guid, Handle, InterfaceHeader, Result, Status, interface::Reference};

/// Identifies [`IoInterface`].
pub const GUID_IB_IO_INTERFACE: Guid = Guid::from_u128(0x6f0c5b9d_3a41_4e87_b2d6_19c84e7a05f3);

/// What ibbus knows of an I/O unit. The devices of a unit and of its controllers offer it, beside
/// [`AlInterface`](super::AlInterface), whose `port` says nothing about where the unit is.
///
/// Each function fills in up to `room` entries, in no certain order, and returns how many there are
/// in all: none for a unit or a controller that has gone. With no room, the array may be null. GUIDs
/// and IDs are in the host's byte order. The answers may change at any time, even between two calls,
/// and [`EventKind::IO_CHANGE`](crate::EventKind::IO_CHANGE) follows.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct IoInterface {
    /// The size, version and `context`.
    pub header: InterfaceHeader,
    /// The unit's node GUID.
    pub unit_guid: u64,
    /// On a controller's device, the controller's GUID; otherwise zero.
    pub controller_guid: u64,
    /// Lists the unit's controllers, each once. At most DISPATCH_LEVEL.
    pub query_controllers: unsafe extern "efiapi" fn(
        context: Handle,
        controllers: *mut IoController,
        room: usize,
    ) -> usize,
    /// Lists a controller's services, each once for every pair of ports between which it can be
    /// reached. At most DISPATCH_LEVEL.
    pub query_services: unsafe extern "efiapi" fn(
        context: Handle,
        controller_guid: u64,
        services: *mut IoService,
        room: usize,
    ) -> usize,
}

impl Edge for IoInterface {
    const GUID: Guid = GUID_IB_IO_INTERFACE;
    const VERSION: u16 = 1;
}

/// An I/O controller's profile (IBA 16.3.3.4).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct IoController {
    /// Not zero.
    pub guid: u64,
    /// The vendor's OUI.
    pub vendor_id: u32,
    /// The vendor's number for it.
    pub device_id: u32,
    /// The OUI of the enclosure's vendor.
    pub subsystem_vendor_id: u32,
    /// That vendor's number for it.
    pub subsystem_id: u32,
    /// The longest message that it takes, in bytes.
    pub send_size: u32,
    /// The longest RDMA transfer that it makes, in bytes.
    pub rdma_size: u32,
    /// The vendor's version of it.
    pub device_version: u16,
    /// The kind of I/O.
    pub io_class: u16,
    /// The kind within that class.
    pub io_subclass: u16,
    /// The protocol that it speaks.
    pub protocol: u16,
    /// The protocol's version.
    pub protocol_version: u16,
    /// How many messages it can queue.
    pub send_queue_depth: u16,
    /// Its place in the unit, from 1.
    pub slot: u16,
    /// How many RDMA reads it serves at once.
    pub rdma_read_depth: u8,
    /// The mask of the operations that it supports.
    pub operations: u8,
    /// Meant to be UTF-8 that is padded with NULs, but exactly as the unit sent it.
    pub name: [u8; 64],
    /// To be ignored.
    pub reserved: u64,
}

/// A controller's service (IBA 16.3.3.5), and one way to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct IoService {
    /// What to connect to.
    pub service_id: u64,
    /// Meant to be UTF-8 that is padded with NULs, but exactly as the unit sent it.
    pub name: [u8; 40],
    /// The unit's port.
    pub dgid: Gid,
    /// The local port.
    pub port: u16,
    /// The partition.
    pub pkey: u16,
    /// To be ignored.
    pub reserved: u32,
}

/// An I/O unit. Dropping it, at PASSIVE_LEVEL, gives the query's reference back.
pub struct IoUnit {
    table: IoInterface,
    _reference: Reference,
}

// SAFETY: the table may be used on any thread.
unsafe impl Send for IoUnit {}
// SAFETY: as for `Send`.
unsafe impl Sync for IoUnit {}

impl IoUnit {
    /// Takes over the query's reference.
    ///
    /// # Safety
    ///
    /// `table` is the result of a successful query.
    pub unsafe fn new(table: IoInterface) -> Self {
        Self { table, _reference: Reference(table.header) }
    }

    /// See [`IoInterface::unit_guid`].
    pub fn unit_guid(&self) -> u64 {
        self.table.unit_guid
    }

    /// See [`IoInterface::controller_guid`].
    pub fn controller_guid(&self) -> u64 {
        self.table.controller_guid
    }

    /// See [`IoInterface::query_controllers`].
    pub fn controllers(&self) -> Result<Vec<IoController>> {
        let IoInterface { header, query_controllers, .. } = self.table;
        // SAFETY: the reference keeps the context alive, and the function fills in what it counts.
        unsafe { list(|first, room| query_controllers(header.context, first, room)) }
    }

    /// See [`IoInterface::query_services`].
    pub fn services(&self, controller_guid: u64) -> Result<Vec<IoService>> {
        let IoInterface { header, query_services, .. } = self.table;
        // SAFETY: as in `controllers`.
        unsafe { list(|first, room| query_services(header.context, controller_guid, first, room)) }
    }
}

/// [`Status::BUSY`] if the list keeps growing.
///
/// # Safety
///
/// `query` has the contract of the table's functions.
unsafe fn list<T>(query: impl Fn(*mut T, usize) -> usize) -> Result<Vec<T>> {
    let mut entries = Vec::new();
    for _ in 0..8 {
        let count = query(entries.as_mut_ptr(), entries.capacity());
        if count <= entries.capacity() {
            // SAFETY: that many have been filled in.
            unsafe { entries.set_len(count) };
            return Ok(entries);
        }
        entries.try_reserve_exact(count)?;
    }
    Err(Status::BUSY)
}
