//! What lies in the two BARs.

use ribs_infinihost::{
    PAGE_SIZE,
    cmd::Hcr,
    doorbell::{self, CqDoorbell, SendDoorbell},
    query::QueryFw,
    regs::{self, CatastrophicError},
};
use ribs_sim_base::pci::Host;

use crate::{
    Hca,
    eq::INTA_PIN,
    error::{Error, Result, error, require},
    pci::{MSI_X_PENDING, MSI_X_TABLE},
};

// The registers in BAR 0 that only QUERY_FW reveals.
const CLEAR_INTERRUPT: u64 = 0xf_00d8;
const EQ_ARM: u64 = 0x4_1500;
const EQ_SET_CI: u64 = 0x7_2000;
const ERROR_BUFFER: u64 = 0x8_1f00;
const ERROR_BUFFER_WORDS: u32 = 16;
/// The card reports them in its own address space, in which BAR 0 lies here.
const INTERNAL_BASE: u64 = 0xfa00_0000;

pub(crate) fn with_register_addresses(query: QueryFw) -> QueryFw {
    query
        .with_clear_interrupt(INTERNAL_BASE + CLEAR_INTERRUPT)
        .with_eq_arm(INTERNAL_BASE + EQ_ARM)
        .with_eq_set_ci(INTERNAL_BASE + EQ_SET_CI)
        .with_error_buffer(INTERNAL_BASE + ERROR_BUFFER)
        .with_error_buffer_words(ERROR_BUFFER_WORDS)
}

/// The offset within a block of `size` bytes at `base`.
fn within(offset: u64, base: u64, size: u64) -> Option<u64> {
    offset.checked_sub(base).filter(|&offset| offset < size)
}

fn check_access(offset: u64, length: usize, sizes: &[usize]) -> Result {
    require!(
        sizes.contains(&length) && offset.is_multiple_of(length as u64),
        Garbage,
        "an access of {length} bytes at offset {offset:#x}, which takes aligned ones of {sizes:?}"
    );
    Ok(())
}

impl Hca {
    pub(crate) fn read_register(&self, bar: u8, offset: u64, data: &mut [u8]) -> Result {
        if bar == regs::UAR_BAR && self.is_programs((offset / PAGE_SIZE as u64) as u32) {
            data.fill(0);
            return Ok(());
        }
        require!(bar == regs::REGISTER_BAR, Violation, "BAR {bar} cannot be read");
        if (MSI_X_TABLE.start..MSI_X_PENDING.end).contains(&offset) {
            check_access(offset, data.len(), &[4, 8])?;
            self.pci.read_msi_x(offset, data);
            return Ok(());
        }
        check_access(offset, data.len(), &[4])?;
        if let Some(offset) = within(offset, regs::HCR, Hcr::SIZE as u64) {
            data.copy_from_slice(&self.commands.hcr.0[offset as usize..][..4]);
        } else if let Some(offset) = within(offset, ERROR_BUFFER, u64::from(ERROR_BUFFER_WORDS) * 4)
        {
            let error = self.failure.filter(|_| offset == 0);
            let error = error.map(|kind| CatastrophicError::ZERO.with_kind(kind).with_detail(1));
            data.copy_from_slice(&error.unwrap_or_default().0);
        } else {
            return Err(error!(Violation, "no register can be read at {offset:#x} in BAR 0"));
        }
        Ok(())
    }

    pub(crate) fn write_register(
        &mut self,
        host: &mut dyn Host,
        offset: u64,
        data: &[u8],
    ) -> Result {
        if MSI_X_TABLE.contains(&offset) {
            check_access(offset, data.len(), &[4, 8])?;
            self.pci.write_msi_x(host, offset, data);
            return Ok(());
        }
        check_access(offset, data.len(), &[4])?;
        let value = data.iter().fold(0, |value, &byte| value << 8 | u32::from(byte));
        let as_wide = |offset| u64::from(value) << if offset == 0 { 32 } else { 0 };
        if offset == regs::RESET {
            require!(
                value == regs::RESET_VALUE,
                Violation,
                "{value:#x} written to the reset register"
            );
            self.reset(host);
        } else if let Some(offset) = within(offset, regs::HCR, Hcr::SIZE as u64) {
            self.write_hcr(offset as usize, data)?;
        } else if let Some(offset) = within(offset, CLEAR_INTERRUPT, 8) {
            if as_wide(offset) & 1 << INTA_PIN != 0 {
                self.pci.want_intx(host, false);
            }
        } else if let Some(offset) = within(offset, EQ_ARM, 8) {
            self.arm_eqs(host, as_wide(offset));
        } else if let Some(offset) = within(offset, EQ_SET_CI, 64 * regs::EQ_SET_CI_STRIDE)
            && offset.is_multiple_of(regs::EQ_SET_CI_STRIDE)
        {
            self.set_eq_consumer((offset / regs::EQ_SET_CI_STRIDE) as u8, value)?;
        } else {
            return Err(error!(Violation, "no register can be written at {offset:#x} in BAR 0"));
        }
        Ok(())
    }

    pub(crate) fn write_doorbell(
        &mut self,
        host: &mut dyn Host,
        offset: u64,
        data: &[u8],
    ) -> Result {
        match self.take_doorbell(host, offset, data) {
            Err(Error::Garbage(why)) if self.is_programs((offset / PAGE_SIZE as u64) as u32) => {
                self.refuse(format_args!("ignored a doorbell: {why}"));
                Ok(())
            }
            other => other,
        }
    }

    fn take_doorbell(&mut self, host: &mut dyn Host, offset: u64, data: &[u8]) -> Result {
        check_access(offset, data.len(), &[4, 8])?;
        if self.probe.faults().discard_doorbells {
            self.hca.lost_doorbells = true;
            return Ok(());
        }
        if !self.is_working() {
            return Ok(());
        }
        let (uar, register) = ((offset / PAGE_SIZE as u64) as u32, offset % PAGE_SIZE as u64);
        // A program may have left a half behind, and its UAR may be another's by now.
        let is_afresh = data.len() == 8 && self.is_programs(uar);
        let (register, bytes) = match self.hca.half_doorbells.remove(&uar).filter(|_| !is_afresh) {
            Some((first, half)) => {
                require!(
                    register == first + 4,
                    Garbage,
                    "a write came between the halves of a doorbell in UAR {uar}"
                );
                (first, [&half, data].concat())
            }
            None => (register, data.to_vec()),
        };
        require!(
            matches!(register, doorbell::SEND | doorbell::CQ),
            Garbage,
            "there is no doorbell at {register:#x} in a UAR"
        );
        match bytes.try_into() {
            Ok(bytes) if register == doorbell::SEND => {
                self.ring_send(host, uar, SendDoorbell(bytes))
            }
            Ok(bytes) => self.ring_cq(host, uar, CqDoorbell(bytes)),
            Err(half) => {
                self.hca.half_doorbells.insert(uar, (register, half));
                Ok(())
            }
        }
    }
}
