//! A packet on its way.
//!
//! Nothing can change a packet between two ports, so its CRCs would be right wherever they were
//! checked. It is therefore written out, and then parsed and checked by every port on its way, only
//! if a capture or an impairment has to do with it, or if it would not parse.

use std::{cell::RefCell, mem};

use ribs_sm::agent::Port;
use ribs_wire::packet::Packet;

/// How many payload buffers are kept for reuse.
const SPARES: usize = 256;

thread_local! {
    /// The last to be given back is the likeliest to be in the host's caches.
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone)]
pub struct Transit(Box<Form>);

#[derive(Clone)]
enum Form {
    /// From the LRH through the VCRC.
    Bytes(Vec<u8>),
    /// What a port would make of those bytes, and how many they would be.
    Parsed { headers: Packet<'static>, payload: Vec<u8>, length: usize },
}

impl Transit {
    /// # Panics
    /// If the payload is larger than any MTU.
    pub fn new(packet: &Packet<'_>) -> Self {
        let Ok(parsed) = packet.round_trip() else { return emit(packet).into() };
        let mut payload = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
        parsed.payload.clone_into(&mut payload);
        let (headers, length) = (parsed.with_payload(&[]), parsed.wire_length());
        Self(Box::new(Form::Parsed { headers, payload, length }))
    }

    /// How many bytes the link carries.
    pub(crate) fn length(&self) -> usize {
        match &*self.0 {
            Form::Bytes(bytes) => bytes.len(),
            Form::Parsed { length, .. } => *length,
        }
    }

    /// The packet, unless the port at which it has arrived refuses it. The port counts it either way.
    pub fn arrive(&self, port: &mut Port) -> Option<Packet<'_>> {
        match &*self.0 {
            Form::Bytes(bytes) => port.receive(bytes),
            Form::Parsed { headers, payload, .. } => {
                Some(headers.with_payload(payload)).filter(|packet| port.admit(packet))
            }
        }
    }
}

impl From<Vec<u8>> for Transit {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Box::new(Form::Bytes(bytes)))
    }
}

impl Drop for Transit {
    fn drop(&mut self) {
        if let Form::Parsed { payload, .. } = &mut *self.0 {
            // The thread may be ending.
            _ = SPARE.try_with(|spare| {
                if spare.borrow().len() < SPARES {
                    spare.borrow_mut().push(mem::take(payload));
                }
            });
        }
    }
}

/// # Panics
/// If the payload is larger than any MTU.
pub(crate) fn emit(packet: &Packet<'_>) -> Vec<u8> {
    let mut bytes = vec![0; packet.wire_length()];
    packet.emit(&mut bytes).expect("the port has checked the payload against its MTU");
    bytes
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use ribs_sim_base::{Clock, Trace};
    use ribs_wire::{
        lid,
        mad::Mad,
        smp::{PortInfo, Smp},
    };

    use super::*;
    use crate::{CaSpec, Cable, Fabric, Harm, Impairment, Topology, Victims, station::Station};

    /// A switch's cable, and the CA at its other end.
    struct Bench {
        clock: Clock,
        fabric: Fabric,
        sender: Cable,
        receiver: Station,
    }

    impl Bench {
        fn new() -> Self {
            let ca = CaSpec { name: "ca".into(), device_id: 0x6274, ports: 1 };
            let topology = Topology::one_switch(&[ca]).unwrap();
            let clock = Clock::default();
            let mut fabric = Fabric::new(&clock, &Trace::new(&clock), &topology, None);
            let [mut receiver, mut sender] = [0, 1].map(|index| {
                let node = &topology.nodes()[index];
                Station::new(&clock, node, vec![fabric.cable(node.guid, 1)])
            });
            clock.advance_to(clock.now() + Duration::from_secs(1));
            receiver.serve(1);
            Self { clock, fabric, sender: sender.cables.remove(0), receiver }
        }

        fn carry(&mut self, packet: &Packet<'_>) -> Transit {
            self.sender.send(packet);
            self.clock.advance_to(self.clock.now() + Duration::from_secs(9));
            self.receiver.cables[0].receive().unwrap().1
        }

        fn port(&mut self) -> &mut Port {
            self.receiver.agent.port_mut(1).unwrap()
        }
    }

    fn smp() -> Mad {
        Smp::get::<PortInfo>(1).into()
    }

    #[test]
    fn a_port_makes_the_same_of_either_form() {
        let ([mut bench, mut twin], mad) = ([(); 2].map(|()| Bench::new()), smp());
        let sound = Packet::management(1, lid::PERMISSIVE, &mad);
        let for_another = Packet { lrh: sound.lrh.with_vl(0).with_dlid(9), ..sound };
        let unknown = Packet { bth: sound.bth.with_version(1), ..sound };
        for (packet, parses, is_taken) in
            [(sound, true, true), (for_another, true, false), (unknown, false, false)]
        {
            let [quick, written] = [bench.carry(&packet), emit(&packet).into()];
            assert_eq!(matches!(*quick.0, Form::Parsed { .. }), parses);
            assert_eq!(quick.length(), written.length());
            let arrived = quick.arrive(bench.port());
            assert_eq!((arrived, arrived.is_some()), (written.arrive(twin.port()), is_taken));
            // This includes the counters.
            assert_eq!(format!("{:?}", bench.port()), format!("{:?}", twin.port()));
        }
    }

    #[test]
    fn what_is_harmed_or_captured_has_crcs_that_are_checked() {
        let (mut bench, mad) = (Bench::new(), smp());
        let packet = Packet::management(1, lid::PERMISSIVE, &mad);
        let (harm, victims) = (Harm::Delay, Victims::Mads);
        let impaired = bench.fabric.impair(Impairment { harm, victims, percent: 100, seed: 0 });
        let harmed = bench.carry(&packet);
        drop(impaired);
        let file = tempfile::NamedTempFile::new().unwrap();
        bench.fabric.capture(&file).unwrap();
        for mut transit in [harmed, bench.carry(&packet)] {
            assert!(transit.arrive(bench.port()).is_some());
            let Form::Bytes(bytes) = &mut *transit.0 else { panic!("it was not written out") };
            bytes[100] ^= 1;
            assert_eq!(transit.arrive(bench.port()), None);
        }
    }
}
