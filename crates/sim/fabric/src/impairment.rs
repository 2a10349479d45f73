//! Bad cables and faulty senders: packets that are lost, late, repeated, overtaken or changed.

use std::{cell::Cell, rc::Rc, time::Duration};

use fastrand::Rng;
use ribs_wire::{
    mad::{Class, MAD_SIZE, Mad, MadHeader, Method},
    packet::Packet,
    sa::SaMad,
};
use zerocopy::{FromBytes, IntoBytes};

use crate::transit::emit;

/// The range of a late packet's delay, as powers of two of a microsecond: 1 ms to 2 s.
const LATENESS: std::ops::Range<u32> = 10..22;
/// How long a packet waits to be overtaken.
const PAUSE: Duration = Duration::from_micros(50);
/// Enough for the headers of IPoIB, ARP, IP and UDP, or of a MAD and its class.
const HEADERS: usize = 64;

/// What is done to a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Harm {
    Lose,
    Delay,
    Duplicate,
    /// It is held for a moment, and counts as harmed if a later one overtakes it.
    Reorder,
    /// Its payload is cut short, under right lengths and CRCs.
    Truncate,
    /// Its headers or payload are changed, under right lengths and CRCs.
    ///
    /// A port cannot doubt a well-formed word of its subnet manager, so none is forged: SMPs get a
    /// changed copy that is no Set, and the administrator's records are spoilt whole.
    Malform,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Victims {
    Mads,
    /// Every packet that is not a MAD.
    Data,
}

/// Harm that befalls packets as they leave the node that made them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Impairment {
    pub harm: Harm,
    pub victims: Victims,
    /// The chance for each of them.
    pub percent: u8,
    pub seed: u64,
}

/// An impairment, which lasts until this is dropped.
#[must_use = "dropping it ends the impairment"]
pub struct Impaired(Rc<Cell<u64>>);

impl Impaired {
    /// How many packets it has harmed.
    pub fn count(&self) -> u64 {
        self.0.get()
    }
}

/// A packet for the wire, and how long it is held up.
pub(crate) type Transmission = (Vec<u8>, Duration);

struct Active {
    impairment: Impairment,
    rng: Rng,
    count: Rc<Cell<u64>>,
    /// The sender of the latest packet that waits to be overtaken, and when it goes on.
    held: Option<(usize, Duration)>,
}

#[derive(Default)]
pub(crate) struct Impairments(Vec<Active>);

impl Impairments {
    pub fn add(&mut self, impairment: Impairment) -> Impaired {
        let (rng, count) = (Rng::with_seed(impairment.seed), Rc::default());
        self.0.push(Active { impairment, rng, count: Rc::clone(&count), held: None });
        Impaired(count)
    }

    /// What goes on the wire in place of a packet from `node`, if anything befalls it.
    pub fn apply(
        &mut self,
        now: Duration,
        node: usize,
        packet: &Packet<'_>,
    ) -> Option<Vec<Transmission>> {
        self.0.retain(|active| Rc::strong_count(&active.count) > 1);
        self.0.iter_mut().find_map(|active| active.apply(now, node, packet))
    }
}

impl Active {
    fn apply(
        &mut self,
        now: Duration,
        node: usize,
        packet: &Packet<'_>,
    ) -> Option<Vec<Transmission>> {
        let Impairment { harm, victims, percent, .. } = self.impairment;
        if packet.mad().is_some() != (victims == Victims::Mads) {
            return None;
        }
        if self.held.take_if(|&mut (sender, until)| sender == node && now < until).is_some() {
            self.count.update(|count| count + 1);
            return None;
        }
        if self.rng.u8(..100) >= percent {
            return None;
        }
        let rng = &mut self.rng;
        let at_once = |bytes| (bytes, Duration::ZERO);
        let late = |rng: &mut Rng| Duration::from_micros(1 << rng.u32(LATENESS));
        let transmissions = match harm {
            Harm::Lose => Vec::new(),
            Harm::Delay => vec![(emit(packet), late(rng))],
            Harm::Duplicate => {
                let delay = if rng.bool() { late(rng) } else { Duration::ZERO };
                vec![at_once(emit(packet)), (emit(packet), delay)]
            }
            Harm::Reorder => {
                self.held = Some((node, now + PAUSE));
                return Some(vec![(emit(packet), PAUSE)]);
            }
            Harm::Truncate => {
                let longest = packet.payload.len().checked_sub(1)?;
                let length = rng.usize(..=longest) >> rng.u8(..6);
                vec![at_once(emit(&Packet { payload: &packet.payload[..length], ..*packet }))]
            }
            Harm::Malform => match packet.mad() {
                None => vec![at_once(malformed_data(rng, *packet))],
                Some(mad) => {
                    let changed = malformed_mad(rng, *mad)?;
                    let changed = emit(&Packet { payload: changed.as_bytes(), ..*packet });
                    let original = mad.header.class().is_subnet_management().then(|| emit(packet));
                    [changed].into_iter().chain(original).map(at_once).collect()
                }
            },
        };
        self.count.update(|count| count + 1);
        Some(transmissions)
    }
}

/// Changes from one to four bytes, often to the extremes.
fn scribble(rng: &mut Rng, bytes: &mut [u8]) {
    let start = rng.usize(..bytes.len());
    let fill = rng.choice([Some(0), Some(0xff), None, None]).flatten();
    for byte in bytes[start..].iter_mut().take(rng.usize(1..=4)) {
        *byte = fill.filter(|fill| fill != byte).unwrap_or(*byte ^ rng.u8(1..));
    }
}

fn spoil(rng: &mut Rng, bytes: &mut [u8]) {
    match rng.u8(..3) {
        0 => bytes.fill(0),
        1 => bytes.fill(0xff),
        _ => rng.fill(bytes),
    }
}

fn malformed_data(rng: &mut Rng, mut packet: Packet<'_>) -> Vec<u8> {
    let mut payload = packet.payload.to_vec();
    let headers = payload.len().min(HEADERS);
    match rng.u8(..8) {
        _ if payload.is_empty() && rng.bool() => {
            scribble(rng, &mut packet.aeth.0);
            scribble(rng, &mut packet.reth.0);
        }
        kind if kind < 2 || payload.is_empty() => scribble(rng, &mut packet.bth.0),
        2 => {
            scribble(rng, &mut packet.deth.0);
            scribble(rng, &mut packet.reth.0);
        }
        3 => spoil(rng, &mut payload),
        4 => scribble(rng, &mut payload),
        _ => scribble(rng, &mut payload[..headers]),
    }
    emit(&Packet { payload: &payload, ..packet })
}

/// `None` for what only the subnet manager would read.
fn malformed_mad(rng: &mut Rng, mut mad: Mad) -> Option<Mad> {
    let (class, method) = (mad.header.class(), mad.header.method());
    let is_for_manager = match class {
        Class::SUBN_ADM => !method.is_response(),
        _ => class.is_subnet_management() && ![Method::GET, Method::SET].contains(&method),
    };
    if is_for_manager {
        return None;
    }
    let record = MAD_SIZE - size_of_val(&SaMad::read_from_bytes(mad.as_bytes()).ok()?.data);
    let bytes = mad.as_mut_bytes();
    match (class, rng.u8(..4)) {
        (_, 0) => scribble(rng, &mut bytes[..MadHeader::SIZE]),
        (Class::SUBN_ADM, 1) => spoil(rng, &mut bytes[record..]),
        (Class::SUBN_ADM, _) => scribble(rng, &mut bytes[MadHeader::SIZE..record]),
        (_, 1) => spoil(rng, &mut bytes[MadHeader::SIZE..]),
        _ => scribble(rng, &mut bytes[MadHeader::SIZE..]),
    }
    if class.is_subnet_management() {
        // Nor may the manager take the copy's answer for that of its own request.
        mad.header.set_transaction_id(rng.u64(..));
        if mad.header.method() == Method::SET {
            mad.header.set_method(Method::GET);
        }
    }
    Some(mad)
}
