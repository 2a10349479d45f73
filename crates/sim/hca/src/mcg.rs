//! The multicast group table, which lives in ICM.

use ribs_infinihost::mcg::{MgmHeader, MgmMember};
use ribs_sim_base::pci::Host;
use ribs_wire::Gid;
use zerocopy::FromBytes;

use crate::{
    Hca,
    error::{Result, error, require},
};

impl Hca {
    /// The real function is not known. This one lets groups collide as readily as any.
    pub(crate) fn mgid_hash(&self, gid: [u8; 16]) -> u16 {
        let sum =
            gid.iter().fold(0u16, |sum, &byte| sum.wrapping_mul(31).wrapping_add(byte.into()));
        sum % self.hca.init.mgm_hash_size()
    }

    pub(crate) fn read_mgm(&self, host: &mut dyn Host, index: u32) -> Result<Vec<u8>> {
        let table = self.memory.icm.tables.mgm;
        let mut entry = vec![0; table.entry_size as usize];
        self.memory.icm.read_bytes(host, table.address(table.exact_index(index)?), &mut entry)?;
        Ok(entry)
    }

    pub(crate) fn write_mgm(&self, host: &mut dyn Host, index: u32, mailbox: u64) -> Result {
        let table = self.memory.icm.tables.mgm;
        let mut entry = vec![0; table.entry_size as usize];
        host.dma_read(mailbox, &mut entry)?;
        let next = u64::from(split(&entry).0.next_index());
        let overflow = self.hca.init.mgm_hash_size().into()..table.entries;
        require!(
            next == 0 || overflow.contains(&next),
            Command(BAD_PARAMETER),
            "entry {next} cannot continue a chain"
        );
        self.memory.icm.write(host, table.address(table.exact_index(index)?), &entry)
    }

    /// The QPs that are attached to a group.
    pub(crate) fn group_members(&self, host: &mut dyn Host, gid: Gid) -> Result<Vec<u32>> {
        let table = self.memory.icm.tables.mgm;
        let mut index = self.mgid_hash(gid.0).into();
        // A table that is mapped on demand has no groups where it has no memory.
        if !self.memory.icm.is_mapped(table.address(index)) {
            return Ok(Vec::new());
        }
        for _ in 0..table.entries {
            let entry = self.read_mgm(host, table.index(index))?;
            let (header, members) = split(&entry);
            if header.gid() == gid {
                return Ok(members
                    .iter()
                    .take_while(|member| member.valid())
                    .map(MgmMember::qpn)
                    .collect());
            }
            index = header.next_index();
            if index == 0 {
                return Ok(Vec::new());
            }
        }
        Err(error!(Violation, "the multicast hash chain for {gid} is a loop"))
    }
}

fn split(entry: &[u8]) -> (MgmHeader, &[MgmMember]) {
    let (header, members) = MgmHeader::read_from_prefix(entry).unwrap_or_default();
    (header, <[MgmMember]>::ref_from_bytes(members).unwrap_or_default())
}
