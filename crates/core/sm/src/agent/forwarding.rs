//! A switch's forwarding tables (18.2.4.3).

use alloc::vec::Vec;

use ribs_wire::{
    lid,
    mad::{Attribute, AttributeId, MadStatus, Method},
    smp::{LinearForwardingTable as Lft, MulticastForwardingTable as Mft, Smp, SwitchInfo},
};
use zerocopy::FromZeros;

use super::access_stored;
use crate::memory;

const MULTICAST_LIDS: u16 = 1024;

/// Each table is stored only as far as it has been written.
#[derive(Debug)]
pub struct Forwarding {
    info: SwitchInfo,
    num_ports: u8,
    linear: Vec<Lft>,
    /// Every position of block 0, then of block 1, and so on.
    multicast: Vec<Mft>,
}

impl Forwarding {
    pub(super) fn new(num_ports: u8) -> Self {
        let info = SwitchInfo::ZERO
            .with_linear_fdb_cap(lid::FIRST_MULTICAST)
            .with_multicast_fdb_cap(MULTICAST_LIDS);
        Self { info, num_ports, linear: Vec::new(), multicast: Vec::new() }
    }

    pub fn unicast_exit(&self, dlid: u16) -> Option<u8> {
        let index = usize::from(dlid);
        let port = *self.linear.get(index / Lft::ENTRIES)?.0.get(index % Lft::ENTRIES)?;
        (dlid <= self.info.linear_fdb_top() && port <= self.num_ports).then_some(port)
    }

    pub fn multicast_exits(&self, dlid: u16) -> impl Iterator<Item = u8> {
        let index = usize::from(dlid.wrapping_sub(lid::FIRST_MULTICAST));
        (0..=self.num_ports).filter(move |port| {
            let block = self.multicast_index(index / Mft::ENTRIES, port / Mft::PORTS_PER_MASK);
            let mask = block.and_then(|at| self.multicast.get(at)?.0.get(index % Mft::ENTRIES));
            mask.is_some_and(|mask| mask.get() >> (port % Mft::PORTS_PER_MASK) & 1 != 0)
        })
    }

    pub(super) fn note_port_state_change(&mut self) {
        self.info.set_port_state_change(true);
    }

    pub(super) fn access(&mut self, smp: &mut Smp) -> Result<(), MadStatus> {
        let modifier = smp.header.attribute_modifier();
        match smp.header.attribute_id() {
            AttributeId::LINEAR_FORWARDING_TABLE => {
                let blocks = usize::from(self.info.linear_fdb_cap()) / Lft::ENTRIES;
                let index = Some(modifier as usize).filter(|&block| block < blocks);
                access_block(smp, &mut self.linear, index, Lft([Lft::NO_PORT; Lft::ENTRIES]))
            }
            AttributeId::MULTICAST_FORWARDING_TABLE => {
                let (block, position) = Mft::locate(modifier);
                let index = self.multicast_index(block.into(), position);
                access_block(smp, &mut self.multicast, index, Mft::new_zeroed())
            }
            _ => {
                let is_set = smp.header.method() == Method::SET;
                let result = if is_set { self.set_info(&smp.attribute()) } else { Ok(()) };
                smp.set_attribute(&self.info);
                result
            }
        }
    }

    fn multicast_index(&self, block: usize, position: u8) -> Option<usize> {
        let positions = self.num_ports / Mft::PORTS_PER_MASK + 1;
        (block < usize::from(MULTICAST_LIDS) / Mft::ENTRIES && position < positions)
            .then(|| block * usize::from(positions) + usize::from(position))
    }

    fn set_info(&mut self, wanted: &SwitchInfo) -> Result<(), MadStatus> {
        if wanted.linear_fdb_top() >= self.info.linear_fdb_cap() {
            return Err(MadStatus::INVALID_FIELD);
        }
        self.info = self
            .info
            .with_linear_fdb_top(wanted.linear_fdb_top())
            .with_life_time_value(wanted.life_time_value())
            .with_port_state_change(self.info.port_state_change() && !wanted.port_state_change());
        Ok(())
    }
}

fn access_block<A: Attribute + Clone>(
    smp: &mut Smp,
    table: &mut Vec<A>,
    index: Option<usize>,
    mut unwritten: A,
) -> Result<(), MadStatus> {
    let index = index.ok_or(MadStatus::INVALID_FIELD)?;
    if smp.header.method() == Method::SET {
        memory::grow(table, index + 1, unwritten.clone()).map_err(|_| MadStatus::BUSY)?;
    }
    access_stored(smp, table.get_mut(index).or(Some(&mut unwritten)))
}
