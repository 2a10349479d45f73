//! A controller's device: its IDs, and its way to ibbus.

use ibbus::{
    Edge, Guid, Status,
    upper::{AlInterface, IoController, IoInterface},
};
use ribs_wdm::{
    DeviceObject, InterfaceRequest, Passive, Result,
    pnp::{Child, Children, IdKind, Identity, Ids},
};
use ribs_wire::dm::Text;

/// The kind of bus that controllers are on.
const GUID_BUS_TYPE_RIBS_IOU: Guid = Guid::from_u128(0x2b7e6a14_90c5_4d3b_8f61_d40a7c53e9b2);

pub struct Controller {
    /// The unit's PDO, which outlives its children.
    pub unit: DeviceObject,
    pub profile: IoController,
}

impl Controller {
    pub fn add(self, passive: &Passive, hca_guid: u64, children: &mut Children) -> Result {
        let IoController { guid, vendor_id, device_id, device_version, slot, name, .. } =
            self.profile;
        let IoController { subsystem_vendor_id, subsystem_id, .. } = self.profile;
        let identity = Identity {
            bus: GUID_BUS_TYPE_RIBS_IOU,
            hardware_id: format_args!(
                r"RIBS\V{vendor_id:06x}P{device_id:08x}S{subsystem_vendor_id:06x}s{subsystem_id:08x}v{device_version:04x}"
            ),
            instance_id: format_args!("{guid:016x}{hca_guid:016x}"),
            description: format_args!("{}", Text::new(&name, "InfiniBand I/O controller")),
            location: format_args!("Slot {slot}"),
            address: slot.into(),
        };
        children.add(passive, identity, self)
    }

    /// The unit's table, with the reference that goes on to our caller.
    fn table<E: Edge>(&self, passive: &Passive) -> ibbus::Result<E> {
        self.unit.query_edge(passive).map_err(|_| Status::LOST)
    }
}

impl Child for Controller {
    fn query_interface(&self, passive: &Passive, request: &InterfaceRequest) -> Option<Result> {
        let controller_guid = self.profile.guid;
        request.serve(|| self.table::<AlInterface>(passive)).or_else(|| {
            request.serve(|| Ok(IoInterface { controller_guid, ..self.table(passive)? }))
        })
    }

    fn more_ids(&self, kind: IdKind, ids: &mut Ids) -> Result {
        let it = &self.profile;
        match kind {
            IdKind::Hardware => {
                let model = format_args!(r"RIBS\V{:06x}P{:08x}", it.vendor_id, it.device_id);
                let (vendor, subsystem) = (it.subsystem_vendor_id, it.subsystem_id);
                ids.add(format_args!("{model}S{vendor:06x}s{subsystem:08x}"))?;
                ids.add(format_args!("{model}v{:04x}", it.device_version))?;
                ids.add(model)
            }
            IdKind::Compatible => {
                let (class, subclass, protocol) = (it.io_class, it.io_subclass, it.protocol);
                let kind = format_args!(r"RIBS\C{class:04x}c{subclass:04x}p{protocol:04x}");
                ids.add(format_args!("{kind}r{:04x}", it.protocol_version))?;
                ids.add(kind)
            }
        }
    }
}
