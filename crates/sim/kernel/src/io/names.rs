//! What a driver publishes about its devices, and what it can ask about them.
//!
//! Programs open devices by their links. Other names are kept so that those left behind are noticed.

use std::collections::{BTreeMap, btree_map::Entry};

use super::{Device, abi::*};
use crate::{Export, ImageId, Kernel, loader::Origin, pnp::Node, registry::Value};

pub(super) const EXPORTS: &[Export] = exports![
    IoCreateSymbolicLink,
    IoDeleteSymbolicLink,
    IoGetDeviceProperty,
    IoRegisterDeviceInterface,
    IoSetDeviceInterfaceState,
    IoWMIRegistrationControl,
];

ribs_wdk_abi::constants! {
    u32: DevicePropertyDeviceDescription, DevicePropertyHardwareID, DevicePropertyCompatibleIDs,
        DevicePropertyFriendlyName, WMIREG_ACTION_REGISTER, WMIREG_ACTION_DEREGISTER;
    NTSTATUS: STATUS_OBJECT_NAME_COLLISION, STATUS_OBJECT_NAME_EXISTS, STATUS_OBJECT_NAME_NOT_FOUND;
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Name {
    /// In upper case, as is that of an interface.
    Link(String),
    Interface(String),
    /// A device object's address.
    WmiProvider(usize),
}

#[derive(Default)]
pub(super) struct Names {
    published: BTreeMap<Name, (ImageId, Origin)>,
    /// The interfaces that may be enabled.
    registered: Vec<Name>,
    /// What each link has led to, in upper case.
    targets: BTreeMap<Name, String>,
}

pub(super) fn leaks(k: &Kernel, image: ImageId) -> Vec<String> {
    let names = k.io.names.borrow();
    let left = names.published.iter().filter(|(_, (owner, _))| *owner == image);
    let describe = |(name, (_, origin)): (&Name, &(ImageId, Origin))| {
        k.cite("published at", origin);
        match name {
            Name::Link(name) => format!("the symbolic link {name}"),
            Name::Interface(name) => format!("the enabled interface {name}"),
            Name::WmiProvider(_) => "a registration with WMI".into(),
        }
    };
    left.map(describe).collect()
}

/// Gives `taken` if the name is published already.
fn publish(k: &Kernel, name: Name, taken: NTSTATUS) -> NTSTATUS {
    match k.io.names.borrow_mut().published.entry(name) {
        Entry::Occupied(_) => return taken,
        Entry::Vacant(entry) => entry.insert((k.caller(), k.origin())),
    };
    STATUS_SUCCESS
}

fn withdraw(k: &Kernel, name: &Name) -> NTSTATUS {
    let removed = k.io.names.borrow_mut().published.remove(name);
    removed.map_or(STATUS_OBJECT_NAME_NOT_FOUND, |_| STATUS_SUCCESS)
}

fn link(k: &Kernel, name: *const UNICODE_STRING) -> Name {
    let name = k.read_unicode(name).to_uppercase();
    // There are no sessions, so every one of these is the global directory.
    let directories = [r"\DOSDEVICES\GLOBAL\", r"\??\GLOBAL\", r"\GLOBAL??\", r"\DOSDEVICES\"];
    let short = directories.into_iter().find_map(|directory| name.strip_prefix(directory));
    Name::Link(short.map_or(name.clone(), |short| format!(r"\??\{short}")))
}

/// The target of the link that programs know as `name`.
pub(super) fn follow(k: &Kernel, name: &str) -> Option<String> {
    let (names, link) = (k.io.names.borrow(), Name::Link(format!(r"\??\{}", name.to_uppercase())));
    names.targets.get(&link).filter(|_| names.published.contains_key(&link)).cloned()
}

fn IoCreateSymbolicLink(
    k: &Kernel,
    name: *const UNICODE_STRING,
    target: *const UNICODE_STRING,
) -> NTSTATUS {
    let (link, target) = (link(k, name), k.read_unicode(target).to_uppercase());
    if k.allocation_fails() {
        return STATUS_INSUFFICIENT_RESOURCES;
    }
    let status = publish(k, link.clone(), STATUS_OBJECT_NAME_COLLISION);
    if status == STATUS_SUCCESS {
        k.io.names.borrow_mut().targets.insert(link, target);
    }
    status
}

fn IoDeleteSymbolicLink(k: &Kernel, name: *const UNICODE_STRING) -> NTSTATUS {
    withdraw(k, &link(k, name))
}

fn IoRegisterDeviceInterface(
    k: &Kernel,
    pdo: Device,
    class: *const GUID,
    reference: *const UNICODE_STRING,
    result: *mut UNICODE_STRING,
) -> NTSTATUS {
    let device = Node::of(k, pdo).identity.instance_path.replace('\\', "#");
    let mut text = format!(r"\??\{device}#{}", k.read(class));
    if !reference.is_null() {
        text = format!(r"{text}\{}", k.read_unicode(reference));
    }
    let status = k.give_string(result, &text.encode_utf16().collect::<Vec<_>>(), true);
    let (name, mut names) = (Name::Interface(text.to_uppercase()), k.io.names.borrow_mut());
    match status {
        STATUS_SUCCESS if names.registered.contains(&name) => return STATUS_OBJECT_NAME_EXISTS,
        STATUS_SUCCESS => names.registered.push(name),
        _ => {}
    }
    status
}

fn IoSetDeviceInterfaceState(k: &Kernel, name: *const UNICODE_STRING, enable: BOOLEAN) -> NTSTATUS {
    let name = Name::Interface(k.read_unicode(name).to_uppercase());
    let is_registered = k.io.names.borrow().registered.contains(&name);
    match enable != 0 && is_registered {
        true => publish(k, name, STATUS_OBJECT_NAME_EXISTS),
        false => withdraw(k, &name),
    }
}

/// No WMI request is ever sent.
fn IoWMIRegistrationControl(k: &Kernel, device: Device, action: u32) -> NTSTATUS {
    device.record(k);
    let name = Name::WmiProvider(device.0);
    match action {
        WMIREG_ACTION_REGISTER => publish(k, name, STATUS_OBJECT_NAME_EXISTS),
        WMIREG_ACTION_DEREGISTER => withdraw(k, &name),
        _ => STATUS_SUCCESS,
    }
}

fn IoGetDeviceProperty(
    k: &Kernel,
    pdo: Device,
    property: u32,
    room: u32,
    buffer: *mut u8,
    needed: *mut u32,
) -> NTSTATUS {
    let node = Node::of(k, pdo);
    #[expect(non_upper_case_globals, reason = "the headers' spelling")]
    let value = match property {
        DevicePropertyDeviceDescription => Value::string(&node.description(k)),
        DevicePropertyHardwareID => Value::strings(&node.identity.hardware_ids),
        DevicePropertyCompatibleIDs => Value::strings(&node.identity.compatible_ids),
        DevicePropertyFriendlyName => return STATUS_OBJECT_NAME_NOT_FOUND,
        _ => k.violation(format_args!("IoGetDeviceProperty: property {property} is not simulated")),
    };
    k.write(needed, value.data.len() as u32);
    if value.data.len() > room as usize {
        return STATUS_BUFFER_TOO_SMALL;
    }
    k.write_bytes(buffer, &value.data);
    STATUS_SUCCESS
}
