//! Subnet administration (15).

mod groups;
mod membership;
mod path;
mod records;
mod transfers;

use alloc::vec::Vec;
use core::time::Duration;

pub use groups::Groups;
use ribs_wire::{
    Mtu, Rate,
    mad::{AttributeId, BASE_VERSION, Class, ClassPortInfo, MadStatus, Method},
    records::CAPABILITY_MATCH_SUPPORTED,
    sa::{McMemberMask, PathMask, RmppHeader, SaMad, Selector},
};
pub use transfers::Transfers;

use super::{Datagram, Manager, PACKET_LIFE};

impl Manager {
    /// The reply, unless it goes out as a table or none is due.
    pub(super) fn administer(&mut self, now: Duration, request: &Datagram) -> Option<SaMad> {
        if Transfers::concern(&request.mad) {
            self.transfers.receive(now, request);
            return None;
        }
        let mut mad = SaMad::from(request.mad);
        let served = self.serve(request.lid, &mut mad);
        mad.header = mad.header.response(MadStatus::OK);
        mad.rmpp = RmppHeader::ZERO;
        mad.sm_key = 0.into();
        let status = match served {
            Ok(None) => MadStatus::OK,
            Ok(Some(table)) => {
                self.transfers.begin(now, Datagram { mad: mad.into(), ..*request }, table).err()?
            }
            Err(status) => status,
        };
        self.was_short |= status == MadStatus::SA_NO_RESOURCES;
        mad.header.set_status(status);
        Some(mad)
    }

    /// Gives the records of a table; any other answer is left in `mad`.
    fn serve(&mut self, requester: u16, mad: &mut SaMad) -> Result<Option<Vec<u8>>, MadStatus> {
        if !mad.header.has_known_version() {
            return Err(MadStatus::BAD_VERSION);
        }
        let mask = mad.component_mask.get();
        match (mad.header.attribute_id(), mad.header.method()) {
            (AttributeId::CLASS_PORT_INFO, Method::GET) => mad.set_attribute(
                &ClassPortInfo::ZERO
                    .with_base_version(BASE_VERSION)
                    .with_class_version(Class::SUBN_ADM.version())
                    .with_capability_mask(UD_MULTICAST_SUPPORTED | CAPABILITY_MATCH_SUPPORTED)
                    .with_resp_time_value(PACKET_LIFE),
            ),
            (AttributeId::PATH_RECORD, Method::GET) => {
                let mask = PathMask::from_bits_retain(mask);
                mad.set_attribute(&self.path(&mad.attribute(), mask)?);
            }
            (
                AttributeId::MC_MEMBER_RECORD,
                method @ (Method::GET | Method::SET | Method::DELETE),
            ) => {
                let (record, mask) = (&mad.attribute(), McMemberMask::from_bits_retain(mask));
                mad.set_attribute(&match method {
                    Method::GET => self.look_up(record, mask),
                    Method::SET => self.join(requester, record, mask),
                    _ => self.leave(requester, record, mask),
                }?);
            }
            (
                AttributeId::NODE_RECORD | AttributeId::PORT_INFO_RECORD,
                Method::GET | Method::GET_TABLE,
            ) => return self.records(mad),
            (_, Method::GET | Method::SET | Method::DELETE) => {
                return Err(MadStatus::UNSUPPORTED_ATTRIBUTE);
            }
            _ => return Err(MadStatus::UNSUPPORTED_METHOD),
        }
        Ok(None)
    }
}

const UD_MULTICAST_SUPPORTED: u16 = 1 << 9;

/// What a request asks of an MTU, a rate or a packet life.
#[derive(Clone, Copy)]
struct Bound<T>(Selector, T);

impl<T: PartialOrd> Bound<T> {
    /// A value without its selector is wanted exactly.
    fn new(has_selector: bool, selector: Selector, has_value: bool, value: T) -> Self {
        match (has_value, has_selector) {
            (false, _) => Self(Selector::BEST, value),
            (true, false) => Self(Selector::EXACTLY, value),
            (true, true) => Self(selector, value),
        }
    }

    fn admits(&self, value: T) -> bool {
        match self.0 {
            Selector::GREATER_THAN => value > self.1,
            Selector::LESS_THAN => value < self.1,
            Selector::EXACTLY => value == self.1,
            _ => true,
        }
    }
}

/// The bounds of a path or a group, which both records spell alike.
struct Bounds {
    mtu: Bound<Mtu>,
    mbps: Bound<Option<u32>>,
    packet_life: Bound<u8>,
}

macro_rules! bounds {
    ($record:expr, $mask:expr, $flags:ident) => {{
        use super::{Bound, Bounds};
        let (record, has) = ($record, |flag| $mask.contains(flag));
        Bounds {
            mtu: Bound::new(
                has($flags::MTU_SELECTOR),
                record.mtu_selector(),
                has($flags::MTU),
                record.mtu(),
            ),
            mbps: Bound::new(
                has($flags::RATE_SELECTOR),
                record.rate_selector(),
                has($flags::RATE),
                record.rate().mbps(),
            ),
            packet_life: Bound::new(
                has($flags::PACKET_LIFE_SELECTOR),
                record.packet_life_selector(),
                has($flags::PACKET_LIFE),
                record.packet_life(),
            ),
        }
    }};
}
use bounds;

impl Bounds {
    /// The best MTU, rate and packet life that are within the bounds and `capacity`.
    fn choose(&self, capacity: super::subnet::Capacity) -> Option<(Mtu, Rate, u8)> {
        let mtus = (Mtu::B256.0..=Mtu::B4096.0).map(Mtu);
        let mtu = mtus.filter(|&mtu| mtu <= capacity.mtu && self.mtu.admits(mtu)).max()?;
        let rate = (Rate::G2_5.0..=Rate::G120.0)
            .map(Rate)
            .filter(|rate| rate.mbps() <= Some(capacity.mbps) && self.mbps.admits(rate.mbps()))
            .max_by_key(|rate| rate.mbps())?;
        // Packets here live for microseconds, so any life that is asked for can be promised.
        let lives = (0..=PACKET_LIFE).rev().chain(PACKET_LIFE + 1..64);
        Some((mtu, rate, { lives }.find(|&life| self.packet_life.admits(life))?))
    }
}
