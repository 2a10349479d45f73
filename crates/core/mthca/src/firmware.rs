//! Loading the firmware and giving it its tables.

use alloc::{boxed::Box, vec::Vec};

use ribs_infinihost::{
    PAGE_SIZE,
    cmd::{self, MAILBOX_SIZE, Opcode},
    init::PageMapping,
    query::{DevLim, FirmwareVersion, QueryAdapter, QueryFw},
};
use zerocopy::IntoBytes;

use crate::{
    Error, Platform, Result, boxed,
    cmd::Command,
    eq::EventRegisters,
    icm::{CHUNK_SIZE, blocks},
    mcg::Groups,
    pci::Model,
    profile::{Pool, Profile, Table},
    ranges::Ranges,
    transaction::{Claim, Transaction},
};

/// Real firmware asks for about 5 MiB for itself, and less for the bookkeeping of ICM.
const MAX_AREA_PAGES: u64 = (256 << 20) / PAGE_SIZE as u64;

impl<P: Platform> Transaction<'_, P> {
    /// Takes a card that has just been reset through `INIT_HCA`.
    #[inline(never)]
    pub fn start_firmware(&mut self, model: &Model) -> Result<EventRegisters> {
        let firmware: QueryFw = self.query(Command::new(Opcode::QUERY_FW, 0))?;
        if firmware.version() < model.oldest_firmware {
            return Err(Error::OldFirmware {
                found: firmware.version(),
                needed: model.oldest_firmware,
            });
        }

        match self.run(Command::new(Opcode::ENABLE_LAM, 0).with_output()) {
            Ok(_) => self.claim(Claim::Undo(Command::new(Opcode::DISABLE_LAM, 0)))?,
            Err(Error::Refused { status: cmd::Status::LAM_NOT_PRESENT, .. }) => {}
            Err(error) => return Err(error),
        }
        self.lend_area(Opcode::MAP_FA, Opcode::UNMAP_FA, firmware.fw_pages().into())?;
        self.run(Command::new(Opcode::RUN_FW, 0))?;
        self.resources.commands.registers.locate_error_buffer(&firmware);

        let mut profile = self.negotiate(model)?;
        self.start_hca(&mut profile)?;
        let FirmwareVersion(major, minor, subminor) = firmware.version();
        self.resources.limits.attributes.firmware = [major, minor, subminor];
        Ok(EventRegisters::new(&firmware))
    }

    /// Notes the board's PSID, and returns the pin of its interrupt line.
    #[inline(never)]
    pub fn query_adapter(&mut self) -> Result<u8> {
        let adapter: QueryAdapter = self.query(Command::new(Opcode::QUERY_ADAPTER, 0))?;
        let text = adapter.board_id().into_iter().take_while(|byte| matches!(byte, b' '..=b'~'));
        let psid = &mut self.resources.limits.attributes.psid;
        psid.iter_mut().zip(text).for_each(|(place, byte)| *place = byte);
        Ok(adapter.inta_pin())
    }

    #[inline(never)]
    fn negotiate(&mut self, model: &Model) -> Result<Box<Profile>> {
        let offer: DevLim = self.query(Command::new(Opcode::QUERY_DEV_LIM, 0))?;
        boxed(Profile::new(&offer, model.optimizes_keys)?)
    }

    #[inline(never)]
    fn start_hca(&mut self, profile: &mut Profile) -> Result {
        self.resources.limits = profile.limits;
        self.resources.icm.tables = profile.tables;
        self.resources.groups = Groups::new(&profile.limits.attributes)?;
        for pool in Pool::ALL {
            *pool.of(&mut self.resources.pools) = Ranges::new(pool.of(&mut profile.pools).clone())?;
        }

        let pages = self.run(Command::new(Opcode::SET_ICM_SIZE, 0).in_param(profile.icm_size))?;
        self.lend_area(Opcode::MAP_ICM_AUX, Opcode::UNMAP_ICM_AUX, pages)?;
        for table in Table::ALL {
            self.map_entries(table, 0..table.of(&mut profile.tables).reserved)?;
        }
        self.send(Command::new(Opcode::INIT_HCA, 0), &profile.init_hca().0)?;
        self.claim(Claim::Undo(Command::new(Opcode::CLOSE_HCA, 0)))
    }

    /// Lends the firmware pages for its own use, which one command takes back all at once.
    fn lend_area(&mut self, map: Opcode, unmap: Opcode, pages: u64) -> Result {
        if pages > MAX_AREA_PAGES {
            return Err(Error::Unusable("a need for memory"));
        }
        let size = pages as usize * PAGE_SIZE;
        let mut list = Vec::new();
        for offset in (0..size).step_by(CHUNK_SIZE) {
            let memory = self.allocate(CHUNK_SIZE.min(size - offset))?;
            list.try_reserve(CHUNK_SIZE / PAGE_SIZE)?;
            list.extend(blocks(None, memory.bus_range()));
            self.claim(Claim::Memory(memory))?;
        }
        let mut mapped = false;
        let lent = list.chunks(MAILBOX_SIZE / size_of::<PageMapping>()).try_for_each(|list| {
            self.send(Command::new(map, list.len() as u32), list.as_bytes()).map(|_| mapped = true)
        });
        if mapped {
            self.claim(Claim::Undo(Command::new(unmap, 0)))?;
        }
        lent
    }
}
