//! Multicast groups. The card looks a group up in a chain that starts at its GID's hash.
//!
//! The driver keeps its own copy of the entries in use, and so never follows a link that the card
//! supplies. Entries are written in an order that keeps every other group reachable throughout.

use alloc::vec::Vec;
use core::mem;

use ibbus::{Status, verbs::HcaAttributes};
use ribs_infinihost::{
    cmd::Opcode,
    mcg::{Mgm, MgmHeader, MgmMember},
};
use ribs_wire::Gid;
use zerocopy::{FromZeros, IntoBytes};

use crate::{Error, Platform, Result, cmd::Command, ranges::Ranges, transaction::Transaction};

/// How many QPs an entry has room for.
pub const MAX_MEMBERS: u32 = ((size_of::<Mgm>() - MgmHeader::SIZE) / MgmMember::SIZE) as u32;

struct Group {
    gid: Gid,
    index: u32,
    /// The index of the next entry of the chain, or 0.
    next: u32,
    members: Vec<u32>,
}

impl Group {
    fn entry(&self) -> Mgm {
        let mut entry = Mgm::new_zeroed();
        entry.header = MgmHeader::ZERO.with_next_index(self.next).with_gid(self.gid);
        for (member, &qpn) in entry.members.iter_mut().zip(&self.members) {
            *member = MgmMember::ZERO.with_valid(true).with_qpn(qpn);
        }
        entry
    }
}

#[derive(Default)]
pub struct Groups {
    groups: Vec<Group>,
    /// The entries that start no chain.
    overflow: Ranges,
    max_groups: u32,
    max_members: u32,
}

/// Stores an entry in the card's table.
trait Write: FnMut(u32, Mgm) {}
impl<F: FnMut(u32, Mgm)> Write for F {}

impl Groups {
    pub fn new(limits: &HcaAttributes) -> Result<Self> {
        let HcaAttributes { max_groups, max_qps_per_group: max_members, .. } = *limits;
        let overflow = Ranges::new(max_groups..2 * max_groups)?;
        Ok(Self { groups: Vec::new(), overflow, max_groups, max_members })
    }

    fn find(&mut self, wanted: impl Fn(&Group) -> bool) -> Option<&mut Group> {
        self.groups.iter_mut().find(|group| wanted(group))
    }

    fn attach(&mut self, qpn: u32, gid: Gid, hash: u32, mut write: impl Write) -> Result {
        let max_members = self.max_members as usize;
        if let Some(group) = self.find(|group| group.gid == gid) {
            if !group.members.contains(&qpn) {
                if group.members.len() >= max_members {
                    return Err(Status::LIMIT_REACHED.into());
                }
                group.members.try_reserve(1)?;
                group.members.push(qpn);
                write(group.index, group.entry());
            }
            return Ok(());
        }
        if hash >= self.max_groups {
            return Err(Error::Unusable("a multicast hash"));
        } else if self.groups.len() >= self.max_groups as usize {
            return Err(Status::LIMIT_REACHED.into());
        }
        let mut group = Group { gid, index: hash, next: 0, members: Vec::new() };
        group.members.try_reserve(1)?;
        group.members.push(qpn);
        self.groups.try_reserve(1)?;
        if let Some(head) = self.groups.iter_mut().find(|head| head.index == hash) {
            group.index = self.overflow.take(1)?.start;
            group.next = mem::replace(&mut head.next, group.index);
            write(group.index, group.entry());
            write(head.index, head.entry());
        } else {
            write(group.index, group.entry());
        }
        self.groups.push(group);
        Ok(())
    }

    fn detach(&mut self, qpn: u32, gid: Gid, mut write: impl Write) -> Result {
        let group = self.find(|group| group.gid == gid && group.members.contains(&qpn));
        let group = group.ok_or(Status::NOT_FOUND)?;
        group.members.retain(|&member| member != qpn);
        if !group.members.is_empty() {
            write(group.index, group.entry());
            return Ok(());
        }
        let Group { index, next, .. } = *group;
        self.groups.retain(|group| group.gid != gid);
        if let Some(previous) = self.find(|group| group.next == index && index != 0) {
            previous.next = next;
            write(previous.index, previous.entry());
            self.overflow.give(index..index + 1);
        } else if let Some(second) = self.find(|group| group.index == next && next != 0) {
            // A chain must start at its hash, so the second entry moves up.
            second.index = index;
            write(index, second.entry());
            self.overflow.give(next..next + 1);
        } else {
            write(index, Mgm::new_zeroed());
        }
        Ok(())
    }
}

impl<P: Platform> Transaction<'_, P> {
    pub fn attach(&mut self, qpn: u32, gid: Gid) -> Result {
        let hash = self.send(Command::new(Opcode::MGID_HASH, 0), &gid.0)? as u16;
        self.edit_groups(|groups, write| groups.attach(qpn, gid, hash.into(), write))
    }

    pub fn detach(&mut self, qpn: u32, gid: Gid) -> Result {
        self.edit_groups(|groups, write| groups.detach(qpn, gid, write))
    }

    pub fn detach_all(&mut self, qpn: u32) {
        while let Some(&mut Group { gid, .. }) =
            self.resources.groups.find(|group| group.members.contains(&qpn))
        {
            // It can fail only by halting the card, and leaves the group even then.
            _ = self.detach(qpn, gid);
        }
    }

    /// A write that fails halts the card, whose table would no longer match the driver's.
    fn edit_groups(&mut self, edit: impl FnOnce(&mut Groups, &mut dyn Write) -> Result) -> Result {
        let commands = &mut self.resources.commands;
        let mut written = Ok(());
        edit(&mut self.resources.groups, &mut |index, entry: Mgm| {
            let command = Command::new(Opcode::WRITE_MGM, index);
            if let Err(cause) = commands.send(self.passive, command, entry.as_bytes()) {
                written = Err(commands.fail(cause));
            }
        })?;
        written
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    const CHAINS: u32 = 8;

    fn gid(group: u8) -> Gid {
        Gid([group | 0x80; 16])
    }

    /// Three chains for ten groups, one of them at index 0.
    fn hash(group: u8) -> u32 {
        u32::from(group % 3)
    }

    /// The QPs that the card would find.
    fn look_up(table: &[Mgm], group: u8) -> BTreeSet<u32> {
        let next = |entry: &&Mgm| {
            Some(entry.header.next_index() as usize).filter(|&next| next != 0).map(|n| &table[n])
        };
        let mut chain = std::iter::successors(Some(&table[hash(group) as usize]), next);
        let members = chain.find(|entry| entry.header.gid() == gid(group)).map(|e| e.members);
        members.iter().flatten().take_while(|m| m.valid()).map(MgmMember::qpn).collect()
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_card_finds_every_group_after_every_write(
            steps in prop::collection::vec((any::<bool>(), 0..10u8, 0..3u32), 0..150),
        ) {
            let limits = HcaAttributes { max_groups: CHAINS, max_qps_per_group: 2, ..Default::default() };
            let mut groups = Groups::new(&limits).unwrap();
            let mut table = vec![Mgm::new_zeroed(); 2 * CHAINS as usize];
            let mut members: [BTreeSet<u32>; 10] = Default::default();
            for (attach, group, qpn) in steps {
                let write = |index: u32, entry| {
                    table[index as usize] = entry;
                    for other in (0..10).filter(|&other| other != group) {
                        assert_eq!(look_up(&table, other), members[usize::from(other)]);
                    }
                };
                let done = match attach {
                    true => groups.attach(qpn, gid(group), hash(group), write),
                    false => groups.detach(qpn, gid(group), write),
                };
                let used = members.iter().filter(|set| !set.is_empty()).count();
                let set = &mut members[usize::from(group)];
                let full = if set.is_empty() { used == CHAINS as usize } else { set.len() == 2 };
                let expected = match attach {
                    true if full && !set.contains(&qpn) => Status::LIMIT_REACHED,
                    true => { set.insert(qpn); Status::SUCCESS }
                    false if set.remove(&qpn) => Status::SUCCESS,
                    false => Status::NOT_FOUND,
                };
                prop_assert_eq!(done, expected.ok().map_err(Error::from));
                prop_assert_eq!(&look_up(&table, group), &*set);
            }
        }
    }
}
