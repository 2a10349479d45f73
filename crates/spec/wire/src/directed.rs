//! What each node does with a directed-route SMP (14.2.2).
//!
//! A route has a directed part, and may have a LID-routed part before it and another after it.
//! Only switches pass an SMP on, or join two parts.

use crate::{
    lid,
    smp::{MAX_HOPS, NodeType, Smp},
};

/// Where an SMP goes next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hop {
    /// To this node's agent or manager.
    Local,
    /// Out of this port, from and to the permissive LID.
    Port(u8),
    /// To the LID that the sender chose: the route does not start with its directed part.
    AsAddressed,
    /// From this switch's LID to the given one: the route does not end with its directed part.
    Relay(u16),
    Discard,
}

/// Steps an SMP that this node's manager or agent sends on `port`.
pub fn send(smp: &mut Smp, node: NodeType, port: u8) -> Hop {
    let (start, origin) = match smp.header.returning() {
        false => (0, smp.dr_slid),
        true => (smp.header.hop_count().saturating_add(1), smp.dr_dlid),
    };
    if smp.header.hop_pointer() != start {
        return Hop::Discard;
    }
    if origin != lid::PERMISSIVE {
        return Hop::AsAddressed;
    }
    match step(smp, None) {
        hop if node == NodeType::SWITCH => hop,
        Hop::Port(exit) if exit == port => Hop::Port(exit),
        Hop::Local => Hop::Local,
        _ => Hop::Discard,
    }
}

/// Steps an SMP that came in by `port`. For a CA the result is `Local` or `Discard`.
pub fn receive(smp: &mut Smp, node: NodeType, port: u8) -> Hop {
    match step(smp, Some(port)) {
        hop if node == NodeType::SWITCH || hop == Hop::Local => hop,
        _ => Hop::Discard,
    }
}

fn step(smp: &mut Smp, entry: Option<u8>) -> Hop {
    let (pointer, count) = (smp.header.hop_pointer(), smp.header.hop_count());
    if usize::from(count) > MAX_HOPS || pointer > count + 1 {
        return Hop::Discard;
    }
    let (next, path, destination) = if smp.header.returning() {
        (pointer.checked_sub(1), &smp.return_path, smp.dr_slid.get())
    } else {
        if let Some((port, slot)) = entry.zip(smp.return_path.get_mut(usize::from(pointer)))
            && (1..=count).contains(&pointer)
        {
            *slot = port;
        }
        ((pointer <= count).then_some(pointer + 1), &smp.initial_path, smp.dr_dlid.get())
    };
    // With no step left, the SMP has come to the end of a LID-routed part.
    let Some(next) = next else { return Hop::Local };
    smp.header.set_hop_pointer(next);
    match path.get(usize::from(next)) {
        Some(&exit) if (1..=count).contains(&next) => Hop::Port(exit),
        _ if destination == lid::PERMISSIVE => Hop::Local,
        _ => Hop::Relay(destination),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{mad::MadStatus, smp::NodeInfo};

    const CA: NodeType = NodeType::CA;
    const SWITCH: NodeType = NodeType::SWITCH;

    fn request(ports: &[u8]) -> Smp {
        Smp::get::<NodeInfo>(0).directed(ports).unwrap()
    }

    #[test]
    fn a_response_retraces_the_request() {
        let smp = &mut request(&[1, 7]);
        assert_eq!(send(smp, CA, 1), Hop::Port(1));
        assert_eq!(receive(smp, SWITCH, 3), Hop::Port(7));
        assert_eq!(receive(smp, CA, 2), Hop::Local);
        smp.header = smp.header.response(MadStatus::OK);
        assert_eq!(send(smp, CA, 2), Hop::Port(2));
        assert_eq!(receive(smp, SWITCH, 7), Hop::Port(3));
        assert_eq!(receive(smp, CA, 1), Hop::Local);
        assert_eq!(smp.header.hop_pointer(), 0);
    }

    #[test]
    fn an_empty_route_stays_here() {
        let smp = &mut request(&[]);
        assert_eq!(send(smp, CA, 1), Hop::Local);
        smp.header = smp.header.response(MadStatus::OK);
        assert_eq!(send(smp, CA, 1), Hop::Local);
    }

    #[test]
    fn switches_join_lid_routed_parts_to_the_directed_one() {
        let smp = &mut request(&[5]);
        (smp.dr_slid, smp.dr_dlid) = (10.into(), 20.into());
        assert_eq!(send(smp, CA, 1), Hop::AsAddressed);
        assert_eq!(receive(smp, SWITCH, 1), Hop::Port(5));
        assert_eq!(receive(smp, SWITCH, 6), Hop::Relay(20));
        assert_eq!(receive(smp, CA, 1), Hop::Local);
        smp.header = smp.header.response(MadStatus::OK);
        assert_eq!(send(smp, CA, 1), Hop::AsAddressed);
        assert_eq!(receive(smp, SWITCH, 2), Hop::Port(6));
        assert_eq!(receive(smp, SWITCH, 5), Hop::Relay(10));
        assert_eq!(receive(smp, CA, 1), Hop::Local);
    }

    #[test]
    fn a_ca_neither_forwards_nor_leaves_by_another_port() {
        assert_eq!(send(&mut request(&[2]), CA, 1), Hop::Discard);
        let smp = &mut request(&[1, 1]);
        send(smp, CA, 1);
        assert_eq!(receive(smp, CA, 1), Hop::Discard);
    }

    #[test]
    fn pointers_and_counts_out_of_range_are_discarded() {
        for (pointer, count) in [(3, 1), (64, 64), (255, 255), (0, 255)] {
            for returning in [false, true] {
                let smp = &mut request(&[]);
                smp.header.set_hop_pointer(pointer);
                smp.header.set_hop_count(count);
                smp.header.set_returning(returning);
                assert_eq!(send(smp, SWITCH, 0), Hop::Discard);
                assert_eq!(receive(smp, SWITCH, 1), Hop::Discard);
            }
        }
    }
}
