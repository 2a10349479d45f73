//! A child for each I/O unit, and `GUID_IB_IO_INTERFACE` for its drivers.

#![expect(unsafe_code, reason = "clients call these functions")]

use ibbus::{
    Handle, Status,
    upper::{IoController, IoInterface, IoService},
};
use ribs_iou::Unit;
use ribs_wdm::{
    InterfaceRequest, Passive, Result,
    pnp::{Child, Children, IdKind, Identity, Ids},
    shared,
};
use ribs_wire::{Guid, dm::Text, pkey};
use triomphe::Arc;

use crate::{
    children::GUID_BUS_TYPE_RIBS, discovery::Sweeps, lower::Socket, reference, upper::PortChild,
};

pub fn add_children(
    passive: &Passive,
    socket: &Arc<Socket>,
    sweeps: &Arc<Sweeps>,
    children: &mut Children,
) -> Result {
    let hca = socket.hca().ok_or(Status::LOST)?.hca().attributes().node_guid;
    let mut previous = Guid(0);
    while let Some(unit) = sweeps.inventory(|inventory| inventory.unit_after(previous)) {
        let Unit { guid: Guid(guid), vendor_id, device_id, revision, description } = unit;
        let identity = Identity {
            bus: GUID_BUS_TYPE_RIBS,
            hardware_id: format_args!(r"RIBS\V{vendor_id:06x}P{device_id:04x}v{revision:08x}"),
            instance_id: format_args!("{guid:016x}{hca:016x}"),
            description: format_args!("{}", Text::new(&description, "InfiniBand I/O unit")),
            location: format_args!("Node {guid:#018x}"),
            address: u32::MAX,
        };
        let child = UnitChild {
            edge: PortChild { socket: socket.clone(), port: 1, pkey: pkey::DEFAULT },
            context: shared(Context { sweeps: sweeps.clone(), unit: unit.guid })?,
            model: (vendor_id, device_id),
        };
        children.add(passive, identity, child)?;
        previous = unit.guid;
    }
    Ok(())
}

struct UnitChild {
    edge: PortChild,
    context: Arc<Context>,
    /// The vendor and the device.
    model: (u32, u16),
}

struct Context {
    sweeps: Arc<Sweeps>,
    unit: Guid,
}

impl Child for UnitChild {
    fn query_interface(&self, passive: &Passive, request: &InterfaceRequest) -> Option<Result> {
        let table = || {
            Ok(IoInterface {
                header: reference::header::<IoInterface, _>(self.context.clone()),
                unit_guid: self.context.unit.0,
                controller_guid: 0,
                query_controllers,
                query_services,
            })
        };
        request.serve(table).or_else(|| self.edge.query_interface(passive, request))
    }

    fn more_ids(&self, kind: IdKind, ids: &mut Ids) -> Result {
        let (vendor, device) = self.model;
        match kind {
            IdKind::Hardware => ids.add(format_args!(r"RIBS\V{vendor:06x}P{device:04x}")),
            IdKind::Compatible => ids.add(format_args!(r"RIBS\IB_IOU")),
        }
    }
}

/// A caller's array, in non-paged memory.
struct Room<T>(*mut T, usize);

// SAFETY: it is used only within the call that it was passed to.
unsafe impl<T> Send for Room<T> {}

impl<T> Room<T> {
    /// # Safety
    /// The array has as many elements as it says.
    unsafe fn fill(self, entries: impl Iterator<Item = T>) -> usize {
        let store = |(index, entry)| {
            if index < self.1 {
                // SAFETY: as the caller promises.
                unsafe { self.0.add(index).write(entry) };
            }
        };
        entries.enumerate().map(store).count()
    }
}

unsafe extern "efiapi" fn query_controllers(
    context: Handle,
    controllers: *mut IoController,
    room: usize,
) -> usize {
    let room = Room(controllers, room);
    // SAFETY: the caller holds a reference to the context, and passes its array.
    unsafe {
        let Context { sweeps, unit } = &*context.cast();
        sweeps.inventory(|inventory| room.fill(inventory.controllers(*unit)))
    }
}

unsafe extern "efiapi" fn query_services(
    context: Handle,
    controller_guid: u64,
    services: *mut IoService,
    room: usize,
) -> usize {
    let room = Room(services, room);
    // SAFETY: as in `query_controllers`.
    unsafe {
        let Context { sweeps, unit } = &*context.cast();
        sweeps.inventory(|inventory| room.fill(inventory.services(*unit, Guid(controller_guid))))
    }
}
