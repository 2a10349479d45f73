//! What a miniport says of its adapter: attributes at initialization, status indications afterwards.

use std::{fmt, rc::Rc};

use ribs_sim_base::Topic;
use ribs_wdk_abi::constants;

use super::{
    abi::*,
    broken,
    miniport::{Miniport, NDIS_PAUSE_NDIS_INTERNAL, State},
    power::Supply,
    read_object, require,
};
use crate::{Export, Kernel};

constants! {
    u8: NDIS_OBJECT_TYPE_MINIPORT_ADAPTER_REGISTRATION_ATTRIBUTES,
        NDIS_OBJECT_TYPE_MINIPORT_ADAPTER_GENERAL_ATTRIBUTES;
    u32: MediaConnectStateConnected, NdisMedium802_3, NDIS_MINIPORT_ATTRIBUTES_NDIS_WDM,
        NDIS_WDM_DRIVER;
    i32: NDIS_STATUS_L2_MTU_SIZE_CHANGE, NDIS_STATUS_LINK_STATE;
}

pub(super) const EXPORTS: &[Export] = exports![NdisMIndicateStatusEx, NdisMSetMiniportAttributes];

/// An adapter's link, as its driver last reported it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub connected: bool,
    /// For sending, in bits per second.
    pub speed: u64,
}

#[derive(Default)]
pub(super) struct Attributes {
    pub context: Option<NDIS_HANDLE>,
    pub flags: u32,
    pub general: Option<NDIS_MINIPORT_ADAPTER_GENERAL_ATTRIBUTES>,
    pub oids: Vec<u32>,
    pub mac: [u8; 6],
    /// As protocols know it.
    pub mtu: u32,
    pub link: Link,
}

impl Attributes {
    pub fn for_restart(&self) -> NDIS_RESTART_GENERAL_ATTRIBUTES {
        let general = self.general.unwrap_or_default();
        NDIS_RESTART_GENERAL_ATTRIBUTES {
            Header: header!(
                NDIS_OBJECT_TYPE_RESTART_GENERAL_ATTRIBUTES,
                NDIS_RESTART_GENERAL_ATTRIBUTES_REVISION_2,
                NDIS_SIZEOF_RESTART_GENERAL_ATTRIBUTES_REVISION_2
            ),
            MtuSize: general.MtuSize,
            MaxXmitLinkSpeed: general.MaxXmitLinkSpeed,
            MaxRcvLinkSpeed: general.MaxRcvLinkSpeed,
            LookaheadSize: general.LookaheadSize,
            MacOptions: general.MacOptions,
            SupportedPacketFilters: general.SupportedPacketFilters,
            MaxMulticastListSize: general.MaxMulticastListSize,
            AccessType: general.AccessType,
            ConnectionType: general.ConnectionType,
            SupportedStatistics: general.SupportedStatistics,
            SupportedOidList: self.oids.as_ptr(),
            SupportedOidListLength: general.SupportedOidListLength,
            ..Default::default()
        }
    }
}

impl fmt::Display for Attributes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mac = self.mac.map(|byte| format!("{byte:02x}")).join(":");
        write!(f, "Ethernet adapter {mac}, MTU {}, {}", self.mtu, self.link)
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.connected {
            true => write!(f, "connected at {} Gb/s", self.speed as f64 / 1e9),
            false => f.write_str("disconnected"),
        }
    }
}

fn NdisMSetMiniportAttributes(
    k: &Kernel,
    handle: NDIS_HANDLE,
    object: *const NDIS_OBJECT_HEADER,
) -> NDIS_STATUS {
    let miniport = Miniport::named(k, handle);
    let initializing = miniport.state.get() == State::Initializing;
    require(k, initializing, "attributes were set outside MiniportInitializeEx");
    match k.read(object).Type {
        NDIS_OBJECT_TYPE_MINIPORT_ADAPTER_REGISTRATION_ATTRIBUTES => {
            register(k, &miniport, object.cast());
        }
        NDIS_OBJECT_TYPE_MINIPORT_ADAPTER_GENERAL_ATTRIBUTES if k.allocation_fails() => {
            return NDIS_STATUS_RESOURCES;
        }
        NDIS_OBJECT_TYPE_MINIPORT_ADAPTER_GENERAL_ATTRIBUTES => {
            describe(k, &miniport, object.cast())
        }
        other => broken(k, format!("attributes of type {other:#x} are not simulated")),
    }
    NDIS_STATUS_SUCCESS
}

fn register(
    k: &Kernel,
    miniport: &Miniport,
    object: *const NDIS_MINIPORT_ADAPTER_REGISTRATION_ATTRIBUTES,
) {
    let wanted = header!(
        NDIS_OBJECT_TYPE_MINIPORT_ADAPTER_REGISTRATION_ATTRIBUTES,
        NDIS_MINIPORT_ADAPTER_REGISTRATION_ATTRIBUTES_REVISION_1,
        NDIS_SIZEOF_MINIPORT_ADAPTER_REGISTRATION_ATTRIBUTES_REVISION_1
    );
    let attributes = read_object(k, object, wanted);
    let wdm_adapter = attributes.AttributeFlags & NDIS_MINIPORT_ATTRIBUTES_NDIS_WDM != 0;
    let wdm_driver = miniport.driver.handlers.Flags & NDIS_WDM_DRIVER != 0;
    require(k, wdm_adapter == wdm_driver, "the driver and its adapter disagree on NDIS_WDM");
    let (context, flags) = (Some(attributes.MiniportAdapterContext), attributes.AttributeFlags);
    miniport.attributes.replace(Attributes { context, flags, ..Attributes::default() });
}

fn describe(
    k: &Kernel,
    miniport: &Miniport,
    object: *const NDIS_MINIPORT_ADAPTER_GENERAL_ATTRIBUTES,
) {
    let Attributes { context, flags, .. } = *miniport.attributes.borrow();
    require(k, context.is_some(), "general attributes came before registration attributes");
    let wanted = header!(
        NDIS_OBJECT_TYPE_MINIPORT_ADAPTER_GENERAL_ATTRIBUTES,
        NDIS_MINIPORT_ADAPTER_GENERAL_ATTRIBUTES_REVISION_2,
        NDIS_SIZEOF_MINIPORT_ADAPTER_GENERAL_ATTRIBUTES_REVISION_2
    );
    let general = read_object(k, object, wanted);
    let ethernet = general.MediaType == NdisMedium802_3 && general.MacAddressLength == 6;
    require(k, ethernet, "only Ethernet adapters are simulated");
    let mac = *general.CurrentMacAddress.first_chunk().expect("the array is longer");
    require(k, mac != [0; 6] && mac[0] & 1 == 0, "the MAC address is not a unicast address");

    let power = general.PowerManagementCapabilitiesEx;
    let wanted = header!(
        NDIS_OBJECT_TYPE_DEFAULT,
        NDIS_PM_CAPABILITIES_REVISION_2,
        NDIS_SIZEOF_NDIS_PM_CAPABILITIES_REVISION_2
    );
    let modern = general.PowerManagementCapabilities == 0 && !power.is_null();
    let rule = "NDIS 6.30 takes revision 2 of PowerManagementCapabilitiesEx, and no older form";
    require(k, modern && k.read(power).satisfies(wanted), rule);

    let oids = 0..general.SupportedOidListLength as usize / size_of::<u32>();
    let oids = oids.map(|index| k.read(general.SupportedOidList.wrapping_add(index))).collect();
    let connected = general.MediaConnectState == MediaConnectStateConnected;
    let link = Link { connected, speed: general.XmitLinkSpeed };
    let (mtu, general) = (general.MtuSize, Some(general));
    miniport.attributes.replace(Attributes { context, flags, general, oids, mac, mtu, link });
}

fn NdisMIndicateStatusEx(
    k: &Kernel,
    handle: NDIS_HANDLE,
    indication: *const NDIS_STATUS_INDICATION,
) {
    let miniport = Miniport::named(k, handle);
    let registered = miniport.attributes.borrow().context.is_some();
    require(k, registered, "a status was indicated before the registration attributes were set");
    let asleep = matches!(miniport.supply.get(), Supply::Asleep { .. });
    require(k, !asleep, "a status was indicated in a low-power state");
    require(k, k.thread().locks.borrow().is_empty(), "a status was indicated under a lock");
    let wanted = header!(
        NDIS_OBJECT_TYPE_STATUS_INDICATION,
        NDIS_STATUS_INDICATION_REVISION_1,
        NDIS_SIZEOF_STATUS_INDICATION_REVISION_1
    );
    let indication = read_object(k, indication, wanted);
    require(k, indication.SourceHandle == handle, "a status indication has a wrong SourceHandle");
    match indication.StatusCode {
        NDIS_STATUS_LINK_STATE => change_link(k, &miniport, &indication),
        NDIS_STATUS_L2_MTU_SIZE_CHANGE => change_mtu(k, miniport, &indication),
        status => k.log(Topic::Network, format_args!("{}: status {status:#x}", miniport.name)),
    }
}

/// No page describes this status. NetAdapterCx's documented change of the MTU consists of it, and
/// Microsoft's tests of XDP show that NDIS then restarts the data path, and may bind it anew.
fn change_mtu(k: &Kernel, miniport: Rc<Miniport>, indication: &NDIS_STATUS_INDICATION) {
    let knows_it = miniport.driver.handlers.MinorNdisVersion >= 50;
    require(k, knows_it, "a miniport older than NDIS 6.50 indicated a new MTU");
    require(k, indication.StatusBufferSize == 4, "the buffer of a new MTU is not a ULONG");
    let mtu = k.read(indication.StatusBuffer as *const u32);
    miniport.attributes.borrow_mut().general.iter_mut().for_each(|general| general.MtuSize = mtu);
    k.log(Topic::Network, format_args!("{}: MTU {mtu}", miniport.name));
    miniport.mtu_changes.update(|changes| changes + 1);
    k.spawn("NDIS", move |k| {
        miniport.exclusively(k, || {
            if miniport.state.get() == State::Running && miniport.takes_requests() {
                miniport.wind_down(k, NDIS_PAUSE_NDIS_INTERNAL);
                miniport.restart(k);
            }
        });
        miniport.mtu_changes.update(|changes| changes - 1);
    });
}

fn change_link(k: &Kernel, miniport: &Miniport, indication: &NDIS_STATUS_INDICATION) {
    let wanted = header!(
        NDIS_OBJECT_TYPE_DEFAULT,
        NDIS_LINK_STATE_REVISION_1,
        NDIS_SIZEOF_LINK_STATE_REVISION_1
    );
    let whole = indication.StatusBufferSize >= u32::from(wanted.Size);
    require(k, whole, "StatusBufferSize is too small for an NDIS_LINK_STATE");
    let state = read_object(k, indication.StatusBuffer as *const NDIS_LINK_STATE, wanted);
    let connected = state.MediaConnectState == MediaConnectStateConnected;
    let link = Link { connected, speed: state.XmitLinkSpeed };
    miniport.attributes.borrow_mut().link = link;
    k.log(Topic::Network, format_args!("{}: {link}", miniport.name));
}
