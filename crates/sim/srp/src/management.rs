//! The unit's agent of device management.

use ribs_wire::{
    dm::{DmMad, IoControllerProfile, IoUnitInfo, ServiceEntries, ServiceEntry},
    mad::{AttributeId, MadStatus},
    srp,
};

use crate::Controller;

const MELLANOX: u32 = 0x0002c9 << 8;

pub(crate) fn describe(controllers: &[Controller], mut mad: DmMad) -> DmMad {
    let status = fill(controllers, &mut mad).err().unwrap_or(MadStatus::OK);
    mad.header = mad.header.response(status);
    mad
}

fn fill(controllers: &[Controller], mad: &mut DmMad) -> Result<(), MadStatus> {
    let in_slot =
        |slot: usize| controllers.get(slot.wrapping_sub(1)).ok_or(MadStatus::NO_CONTROLLER);
    let modifier = mad.header.attribute_modifier();
    match mad.header.attribute_id() {
        AttributeId::IO_UNIT_INFO => mad.set_attribute(&IoUnitInfo::full(controllers.len() as u8)),
        AttributeId::IO_CONTROLLER_PROFILE => {
            mad.set_attribute(&profile(in_slot(modifier as usize)?))
        }
        AttributeId::SERVICE_ENTRIES => {
            let (slot, first, last) = ServiceEntries::locate(modifier);
            let asked = in_slot(slot.into())?.targets.get(first.into()..=last.into());
            let asked = asked.filter(|it| it.len() <= ServiceEntries::ENTRIES);
            let mut entries = ServiceEntries([ServiceEntry::ZERO; _]);
            for (entry, &id) in entries.0.iter_mut().zip(asked.ok_or(MadStatus::INVALID_FIELD)?) {
                let name = format!("{}{id:016x}", srp::SERVICE_PREFIX);
                *entry = entry.with_id(id).with_name(padded(name.as_bytes()));
            }
            mad.set_attribute(&entries);
        }
        _ => return Err(MadStatus::UNSUPPORTED_ATTRIBUTE),
    }
    Ok(())
}

fn profile(controller: &Controller) -> IoControllerProfile {
    IoControllerProfile::ZERO
        .with_guid(controller.guid)
        .with_vendor_id(MELLANOX)
        .with_device_id(0x5352)
        .with_device_version(0xa1)
        .with_subsystem_vendor_id(MELLANOX)
        .with_subsystem_id(7)
        .with_io_class(controller.io_class)
        .with_io_subclass(srp::IO_SUBCLASS)
        .with_protocol(srp::PROTOCOL)
        .with_protocol_version(1)
        .with_service_entries(controller.targets.len() as u8)
        .with_id_string(padded(&controller.name))
}

fn padded<const N: usize>(text: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| text.get(index).copied().unwrap_or(0))
}
