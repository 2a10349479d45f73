//! The PCI bus driver: one PDO for each card, on a bus of its own as under a PCI Express port.

mod config;
mod interface;
mod power;
mod resources;
mod socket;

use std::{
    cell::{Cell, OnceCell, RefCell},
    rc::Rc,
};

use ribs_sim_base::pci::Function;

pub(crate) use self::power::require_power;
pub(super) use self::{
    interface::check_interface_released,
    power::cut_power,
    resources::{assign, release},
};
use self::{power::PciDispatchPower, socket::Socket};
use super::{
    bus,
    enumerate::{
        BusQueryCompatibleIDs, BusQueryDeviceID, BusQueryHardwareIDs, BusQueryInstanceID,
        DeviceTextDescription, DeviceTextLocationInformation,
    },
};
use crate::{
    Bar, Kernel, Slot,
    io::{Device, Driver, Irp, abi::*},
    registry::Value,
};

ribs_wdk_abi::constants! { u32: PCIBus; }

pub(super) const SERVICE: &str = "pci";

#[derive(Default)]
pub(super) struct Bus {
    driver: OnceCell<Driver>,
    cards: RefCell<Vec<Rc<Card>>>,
    buses_numbered: Cell<u32>,
    pub message_limit: Cell<Option<u16>>,
}

struct Card {
    pdo: Device,
    bus_number: u32,
    slot: Rc<Slot>,
    bars: Vec<Bar>,
    socket: Socket,
    /// The device power state that the bus driver last gave it.
    power: Cell<u32>,
    is_reported: Cell<bool>,
    interface_references: Cell<usize>,
}

impl Card {
    fn find(k: &Kernel, pdo: Device) -> Option<Rc<Self>> {
        k.pnp.pci.cards.borrow().iter().find(|card| card.pdo == pdo).cloned()
    }

    fn of(k: &Kernel, pdo: Device) -> Rc<Self> {
        Self::find(k, pdo).unwrap_or_else(|| k.violation("the context is not that of a PCI device"))
    }

    /// Whether the bus driver, in serving a request, finds that the card has gone. It need not.
    fn is_missed(&self, k: &Kernel) -> bool {
        !self.socket.is_seated() && k.random(0..2) == 0
    }
}

/// Makes the PDO of a new card, with a reference for the PnP manager.
pub(super) fn plug(k: &Kernel, function: Box<dyn Function>) -> Device {
    k.pnp.pci.buses_numbered.update(|count| count + 1);
    report(k, Socket::new(function), k.pnp.pci.buses_numbered.get())
}

/// Makes the PDOs of the cards that the machine had before it shut down.
pub(super) fn inherit(k: &Kernel, old: Bus) -> Vec<Device> {
    k.pnp.pci.buses_numbered.set(old.buses_numbered.get());
    let cards = old.cards.take().into_iter().filter(|card| card.socket.is_seated());
    cards.map(|card| report(k, card.socket.clone(), card.bus_number)).collect()
}

fn report(k: &Kernel, socket: Socket, bus_number: u32) -> Device {
    let bus = &k.pnp.pci;
    let routines = || [entry_point!(PciDispatchPnp), entry_point!(PciDispatchPower)];
    let pdo = bus::create_pdo(k, *bus.driver.get_or_init(|| bus::driver(k, SERVICE, routines())));
    pdo.update(k, |object| object.Flags |= DO_POWER_PAGABLE);
    let slot = k.add_slot(Box::new(socket.clone()));
    slot.set_device_object(pdo.0);
    // Firmware leaves the card in D0, with its BARs assigned.
    config::set_power(k, &slot, PowerDeviceD0);
    let bars = slot.assign_bars(k);
    slot.release_resources(k);
    bus.cards.borrow_mut().push(Rc::new(Card {
        pdo,
        bus_number,
        slot,
        bars,
        socket,
        power: Cell::new(PowerDeviceD0),
        is_reported: Cell::new(true),
        interface_references: Cell::new(0),
    }));
    pdo
}

/// Stops reporting a card, whose PDO then goes with its next removal.
pub(super) fn eject(k: &Kernel, pdo: Device) {
    Card::of(k, pdo).is_reported.set(false);
}

/// Takes a card from its socket, where it stops answering at once, and from its power. Its drivers
/// cannot know, so for them it stays in its power state.
pub(super) fn pull(k: &Kernel, pdo: Device) {
    let card = Card::of(k, pdo);
    config::set_power(k, &card.slot, PowerDeviceD3);
    card.socket.empty();
}

/// Whether the device is a card that has been pulled out.
pub(super) fn is_pulled(k: &Kernel, pdo: Device) -> bool {
    Card::find(k, pdo).is_some_and(|card| !card.socket.is_seated())
}

/// Forgets a card whose PDO is about to be freed, since the address may be used again.
pub(super) fn forget(k: &Kernel, pdo: Device) {
    let mut cards = k.pnp.pci.cards.borrow_mut();
    cards.extract_if(.., |card| card.pdo == pdo).for_each(|card| card.slot.set_device_object(0));
}

fn PciDispatchPnp(k: &Kernel, pdo: Device, irp: Irp) -> NTSTATUS {
    let card = Card::of(k, pdo);
    let answer = |bytes: Vec<u8>| bus::answer(k, irp, &bytes);
    let status = match irp.current(k).MinorFunction {
        IRP_MN_QUERY_ID => card.id(irp.parameters(k)).map(|id| answer(id.data)),
        IRP_MN_QUERY_DEVICE_TEXT => {
            card.text(irp.parameters(k)).map(|text| answer(Value::string(&text).data))
        }
        IRP_MN_QUERY_RESOURCE_REQUIREMENTS => Some(answer(card.requirements(k))),
        IRP_MN_QUERY_INTERFACE => card.query_interface(k, irp.parameters(k)),
        IRP_MN_START_DEVICE if card.is_missed(k) => Some(STATUS_NO_SUCH_DEVICE),
        _ => bus::serve(k, pdo, irp, card.is_reported.get()),
    };
    bus::finish(k, irp, status)
}

impl Card {
    fn id(&self, query: QueryId) -> Option<Value> {
        let ids = config::Ids::read(&self.slot);
        #[expect(non_upper_case_globals, reason = "the headers' spelling")]
        match query.IdType {
            BusQueryDeviceID => Some(Value::string(&ids.hardware[0])),
            BusQueryInstanceID => Some(Value::string(&format!("{:02X}00", self.bus_number))),
            BusQueryHardwareIDs => Some(Value::strings(&ids.hardware)),
            BusQueryCompatibleIDs => Some(Value::strings(&ids.compatible)),
            _ => None,
        }
    }

    fn text(&self, query: QueryDeviceText) -> Option<String> {
        #[expect(non_upper_case_globals, reason = "the headers' spelling")]
        match query.DeviceTextType {
            DeviceTextDescription => Some("PCI Device".into()),
            DeviceTextLocationInformation => {
                Some(format!("PCI bus {}, device 0, function 0", self.bus_number))
            }
            _ => None,
        }
    }
}
