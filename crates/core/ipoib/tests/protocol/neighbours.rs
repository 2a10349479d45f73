//! The table of neighbours, under any order of moves, sends and answers.

use std::{collections::BTreeMap, time::Duration};

use ibbus::{Status, upper::Path};
use proptest::{collection::vec, prelude::*};
use ribs_ipoib::Dropped;

use crate::rig::*;

/// More than may be asked about at once.
const PEERS: u16 = 20;

#[test]
fn a_path_is_asked_for_again_if_the_peer_speaks_from_elsewhere() {
    let (mut rig, away) = (Rig::acquainted(), Node { lid: PEER.lid + 1, ..PEER });
    rig.interface.neighbours.refresh_paths();
    for (old, new) in [(PEER, away), (away, PEER)] {
        rig.hear(PEER);
        assert_eq!(rig.send_ip(PEER.mac()), Ok(old.target()));
        rig.answer(new, Ok(handle(new.lid)));
    }
    rig.hear(PEER);
    assert_eq!(rig.send_ip(PEER.mac()), Ok(PEER.target()));
    assert_eq!(rig.interface.neighbours.next_query(), None);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn packets_go_only_to_where_a_peer_is_now(steps in vec((0..8u8, 0..PEERS), 0..200)) {
        let (mut rig, mut asked) = (Rig::new(), BTreeMap::new());
        let mut peers: Vec<_> = (0..PEERS).map(numbered).collect();
        peers.iter().for_each(|&peer| _ = rig.hear(peer));
        let each = |step| (0..PEERS).map(move |which| (step, which));
        let calm = each(4).chain([(7, 0)]).chain(each(2)).cycle().take(4 * (2 * PEERS as usize + 1));
        for (step, which) in steps.into_iter().chain(calm).chain(each(4)) {
            let peer = &mut peers[usize::from(which)];
            match step {
                0 | 1 => {
                    if step == 0 { peer.lid += PEERS } else { peer.qpn += 1 }
                    prop_assert_eq!(rig.hear(*peer), peer.mac());
                }
                2 | 3 => match rig.send_ip(peer.mac()) {
                    Ok(target) => prop_assert_eq!(target, peer.target()),
                    Err(why) => prop_assert!(matches!(why, Dropped::Unresolved(_) | Dropped::Discarded)),
                },
                // An answer tells where the peer was when it was asked about.
                4 | 5 => if let Some((token, lid)) = asked.remove(&peer.guid) {
                    let mut path = Path::default();
                    path.address.dlid = lid;
                    let error = [Status::TIMEOUT, Status::NOT_FOUND][usize::from(lid % 2)];
                    let answer = if step == 4 { Ok((handle(lid), &path)) } else { Err(error) };
                    rig.interface.neighbours.path_found(token, answer, rig.now);
                },
                6 => rig.interface.neighbours.refresh_paths(),
                _ => rig.now += Duration::from_secs(1),
            }
            while let Some(query) = rig.interface.neighbours.next_query() {
                let peer = peers.iter().find(|peer| peer.gid() == query.gid).unwrap();
                prop_assert!(asked.insert(peer.guid, (query.token, peer.lid)).is_none());
            }
            prop_assert!(asked.len() <= 16);
        }
        for peer in peers {
            prop_assert_eq!(rig.send_ip(peer.mac()), Ok(peer.target()));
        }
    }
}
