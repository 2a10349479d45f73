//! Starting and stopping the firmware, and the memory that it borrows.

use std::fmt;

use ribs_infinihost::{
    PAGE_SIZE,
    cmd::{MAILBOX_SIZE, Opcode},
    init::{InitHca, PageMapping},
    query::{QueryAdapter, QueryFw},
};
use ribs_sim_base::pci::Host;

use crate::{
    Hca, Model, Objects,
    command::LOG_MAX_COMMANDS,
    eq::INTA_PIN,
    error::{Result, require},
    icm::{self, Icm, Tables},
    memory::Memory,
    registers,
};

/// A real card asks for 5,136 KB.
const FIRMWARE_PAGES: u16 = 1284;
const PAGE: u64 = PAGE_SIZE as u64;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Phase {
    #[default]
    Boot,
    /// After RUN_FW.
    Running,
    /// After INIT_HCA.
    Open,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Boot => "the firmware is not running",
            Self::Running => "the firmware is running and the HCA is closed",
            Self::Open => "the HCA is open",
        })
    }
}

/// Host pages that the firmware keeps to itself. It writes each one's address into it, and so
/// notices a page that was lent twice or taken back early.
#[derive(Default)]
struct Loan(Vec<u64>);

impl Loan {
    fn add(&mut self, host: &mut dyn Host, page: u64) -> Result {
        require!(
            !self.0.contains(&page),
            Violation,
            "the page at {page:#x} was lent to the firmware twice"
        );
        self.0.push(page);
        Ok(host.dma_write(page, &page.to_ne_bytes())?)
    }

    fn give_back(&mut self, host: &mut dyn Host) -> Result {
        for page in self.0.drain(..) {
            require!(
                icm::read::<u64>(host, page)? == page,
                Violation,
                "the firmware's page at {page:#x} was overwritten"
            );
        }
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct Firmware {
    pub phase: Phase,
    area: Loan,
    auxiliary: Loan,
}

/// A page table with 8 bytes for each page: 1,240 KB for 629,104 KB, as on a real card.
fn auxiliary_pages(icm_size: u64) -> u64 {
    icm_size.div_ceil(PAGE * (PAGE / 8)) + 2
}

impl Hca {
    pub(crate) fn query_fw(&self) -> QueryFw {
        let version = self.config.firmware;
        registers::with_register_addresses(QueryFw::ZERO)
            .with_fw_pages(FIRMWARE_PAGES)
            .with_major(version.0)
            .with_minor(version.1)
            .with_subminor(version.2)
            .with_log_max_commands(LOG_MAX_COMMANDS)
    }

    pub(crate) fn query_adapter(&self) -> QueryAdapter {
        let id = self.config.model.board_id().as_bytes();
        let swapped = std::array::from_fn(|index| id.get(index ^ 3).copied().unwrap_or(0));
        QueryAdapter::ZERO.with_inta_pin(INTA_PIN).with_swapped_board_id(swapped)
    }

    pub(crate) fn map_pages(
        &mut self,
        host: &mut dyn Host,
        opcode: Opcode,
        mailbox: u64,
        count: u32,
    ) -> Result {
        let room = (MAILBOX_SIZE / PageMapping::SIZE) as u32;
        require!((1..=room).contains(&count), Command(BAD_PARAMETER), "{count} entries");
        require!(
            opcode == Opcode::MAP_FA || self.memory.icm.size != 0,
            Command(BAD_SYSTEM_STATE),
            "ICM has no size yet"
        );
        require!(
            opcode != Opcode::MAP_ICM || self.has_auxiliary_memory(),
            Command(BAD_SYSTEM_STATE),
            "ICM lacks its auxiliary memory"
        );
        for index in 0..u64::from(count) {
            let mapping: PageMapping = icm::read(host, mailbox + index * PageMapping::SIZE as u64)?;
            let (start, size) = (mapping.bus_address(), PAGE << mapping.log_pages());
            let aligned = start.is_multiple_of(size) && mapping.icm_address().is_multiple_of(PAGE);
            require!(aligned, Command(BAD_PARAMETER), "{mapping:x?} is not aligned");
            for offset in (0..size).step_by(PAGE_SIZE) {
                match opcode {
                    Opcode::MAP_FA => self.firmware.area.add(host, start + offset)?,
                    Opcode::MAP_ICM_AUX => self.firmware.auxiliary.add(host, start + offset)?,
                    _ => self
                        .memory
                        .icm
                        .map(mapping.icm_address().saturating_add(offset), start + offset)?,
                }
            }
        }
        Ok(())
    }

    pub(crate) fn run_fw(&mut self) -> Result {
        let pages = self.firmware.area.0.len();
        require!(
            pages >= FIRMWARE_PAGES.into(),
            Command(BAD_SYSTEM_STATE),
            "the firmware has {pages} of its {FIRMWARE_PAGES} pages"
        );
        self.firmware.phase = Phase::Running;
        self.note(format_args!("firmware {} is running", self.config.firmware));
        Ok(())
    }

    pub(crate) fn unmap_fa(&mut self, host: &mut dyn Host) -> Result {
        self.unmap_icm_aux(host)?;
        self.memory = Memory::default();
        self.firmware.phase = Phase::Boot;
        self.note("firmware has stopped");
        self.firmware.area.give_back(host)
    }

    pub(crate) fn set_icm_size(&mut self, size: u64) -> Result<u64> {
        require!(self.firmware.auxiliary.0.is_empty(), Command(BAD_SYSTEM_STATE), "ICM is in use");
        require!(
            size <= self.config.limits.max_icm_size(),
            Command(EXCEEDS_LIMIT),
            "{size} bytes of ICM"
        );
        self.memory.icm.size = size;
        Ok(auxiliary_pages(size))
    }

    pub(crate) fn unmap_icm_aux(&mut self, host: &mut dyn Host) -> Result {
        let size = self.memory.icm.size;
        self.memory.icm = Icm::default();
        self.memory.icm.size = size;
        self.firmware.auxiliary.give_back(host)
    }

    pub(crate) fn init_hca(&mut self, init: InitHca) -> Result {
        require!(
            self.has_auxiliary_memory(),
            Command(BAD_SYSTEM_STATE),
            "ICM lacks its auxiliary memory"
        );
        let tables = Tables::new(&init, &self.config.limits, self.memory.icm.size)?;
        let hash_size = init.mgm_hash_size();
        require!(
            hash_size.is_power_of_two() && u64::from(hash_size) <= tables.mgm.entries,
            Command(BAD_PARAMETER),
            "{hash_size} multicast hash chains"
        );
        require!(
            !init.big_endian_host() && init.log_uar_pages() == 0 && init.ipoib_checksum() == 0,
            Command(BAD_PARAMETER),
            "big-endian hosts, large UARs and checksum offload are not modelled"
        );
        require!(
            !init.lx_key_optimization()
                || (self.config.model == Model::Lx && init.log_mpts() <= 23),
            Command(BAD_PARAMETER),
            "the key optimization needs an Lx with at most 2^23 MPT entries"
        );
        self.memory.icm.open(tables)?;
        self.hca = Objects { init, ..Objects::default() };
        self.firmware.phase = Phase::Open;
        self.note("the HCA is open");
        Ok(())
    }

    pub(crate) fn close_hca(&mut self) {
        self.close_ports();
        self.hca = Objects::default();
        self.memory.close();
        self.firmware.phase = Phase::Running;
        self.note("the HCA is closed");
    }

    /// Checks the PD and the UAR in a new context.
    pub(crate) fn check_domain(&self, pd: u32, uar: u32) -> Result {
        let limits = &self.config.limits;
        let pds = u64::from(limits.reserved_pds())..1 << limits.log_max_pds();
        require!(
            pds.contains(&pd.into()),
            Command(BAD_PARAMETER),
            "PD {pd} is reserved or beyond the limit"
        );
        // UAR 0 never serves queues, and the reserved ones follow it.
        require!(
            uar > limits.reserved_uars().into(),
            Command(BAD_PARAMETER),
            "UAR {uar} is reserved"
        );
        Ok(())
    }

    fn has_auxiliary_memory(&self) -> bool {
        self.firmware.auxiliary.0.len() as u64 >= auxiliary_pages(self.memory.icm.size)
    }
}
