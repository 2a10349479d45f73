//! Completion queues.

use ribs_infinihost::{
    cq::{CqContext, Cqe},
    doorbell::{Arm, CqDoorbell, RecordType},
    eq::{CqError, Eqe, EventType, QueueStatus},
};
use ribs_sim_base::pci::Host;
use zerocopy::IntoBytes;

use crate::{
    Hca,
    error::{Error, Result, error, require},
    icm::RecordSlot,
    memory::Place,
};

pub(crate) struct Cq {
    context: CqContext,
    set_ci_record: RecordSlot,
    arm_record: RecordSlot,
    /// What the CQ is armed for.
    arm: Arm,
    /// The sequence number of the latest doorbell.
    sequence: u8,
    /// A doorbell with the sequence number of the last event predates that event's handling.
    fired_sequence: Option<u8>,
    /// The producer index after the latest solicited or failed completion.
    after_solicited: Option<u32>,
}

impl Hca {
    pub(crate) fn sw2hw_cq(&mut self, host: &mut dyn Host, cqn: u32, context: CqContext) -> Result {
        let (icm, uar) = (&self.memory.icm, context.uar());
        let table = icm.tables.cq;
        let index = table.usable_index(cqn)?;
        require!(
            !self.hca.cqs.contains_key(&index),
            Command(BAD_RESOURCE_STATE),
            "the card already owns CQ {cqn:#x}"
        );
        require!(
            context.cqn() == cqn && context.translated(),
            Command(BAD_PARAMETER),
            "{context:x?}"
        );
        self.check_cq_size(&context)?;
        self.check_domain(context.pd(), uar)?;
        self.query_eq(context.completion_eqn().into())?;
        let cq = Cq {
            context,
            set_ci_record: icm.record_slot(
                uar,
                context.set_ci_record(),
                RecordType::CQ_SET_CI,
                cqn,
            )?,
            arm_record: icm.record_slot(uar, context.arm_record(), RecordType::CQ_ARM, cqn)?,
            arm: Arm::NONE,
            sequence: 0,
            fired_sequence: None,
            after_solicited: None,
        };
        self.memory.icm.claim_zeroed(host, table, cqn, context.as_bytes())?;
        self.hca.cqs.insert(index, cq);
        Ok(())
    }

    pub(crate) fn query_cq(&mut self, cqn: u32) -> Result<CqContext> {
        Ok(self.cq(cqn)?.context)
    }

    pub(crate) fn hw2sw_cq(&mut self, host: &mut dyn Host, cqn: u32) -> Result<CqContext> {
        let (context, table) = (self.query_cq(cqn)?, self.memory.icm.tables.cq);
        self.hca.cqs.remove(&table.index(cqn));
        self.memory.icm.release(host, table, cqn)?;
        Ok(context)
    }

    pub(crate) fn resize_cq(&mut self, host: &mut dyn Host, cqn: u32, new: CqContext) -> Result {
        self.check_cq_size(&new)?;
        let waiting = self.waiting_completions(host, cqn)?;
        require!(
            waiting < 1 << new.log_size(),
            Command(BAD_SIZE),
            "CQ {cqn:#x} holds {waiting} entries"
        );
        let context = &mut self.cq(cqn)?.context;
        *context =
            context.with_start(new.start()).with_log_size(new.log_size()).with_lkey(new.lkey());
        Ok(())
    }

    pub(crate) fn ring_cq(
        &mut self,
        host: &mut dyn Host,
        uar: u32,
        doorbell: CqDoorbell,
    ) -> Result {
        self.probe.count().cq_doorbells += 1;
        let cqn = doorbell.cqn();
        let Some(slot) =
            self.cq(cqn).ok().filter(|cq| cq.context.uar() == uar).map(|cq| cq.arm_record)
        else {
            self.refuse(format_args!("ignored a doorbell: UAR {uar} has no CQ {cqn:#x}"));
            return Ok(());
        };
        require!(
            matches!(doorbell.arm(), Arm::NEXT | Arm::SOLICITED),
            Garbage,
            "unknown request in {doorbell:x?}"
        );
        let record = self.memory.icm.record(host, slot)?;
        require!(
            record.arm() != Arm::NONE,
            Garbage,
            "CQ {cqn:#x} was armed without its doorbell record"
        );

        let cq = self.cq(cqn)?;
        if cq.fired_sequence == Some(doorbell.sequence()) {
            return Ok(());
        }
        (cq.arm, cq.sequence) = (cq.arm.max(doorbell.arm()), doorbell.sequence());
        let newest = if cq.arm == Arm::NEXT {
            Some(cq.context.producer_index())
        } else {
            cq.after_solicited
        };
        if newest
            .is_some_and(|newest| newest.wrapping_sub(doorbell.consumer_index()).cast_signed() > 0)
        {
            self.notify(host, cqn)?;
        }
        Ok(())
    }

    /// Adds a completion. Returns false if the CQ has failed and so cannot take it.
    pub(crate) fn complete(
        &mut self,
        host: &mut dyn Host,
        cqn: u32,
        cqe: Cqe,
        solicited: bool,
    ) -> Result<bool> {
        let context = self
            .query_cq(cqn)
            .map_err(|_| error!(Violation, "QP {:#x} outlived its CQ {cqn:#x}", cqe.qpn()))?;
        if context.status() != QueueStatus::OK {
            return Ok(false);
        }
        let size = 1 << context.log_size();
        let is_programs = self.is_programs(context.uar());
        let waiting = match self.waiting_completions(host, cqn) {
            Err(Error::Garbage(_)) if is_programs => size,
            other => other?,
        };
        if waiting + 1 >= size && !context.ignore_overrun() {
            self.fail_cq(host, cqn, QueueStatus::OVERFLOW, "it is full")?;
            return Ok(false);
        }
        let ring = Place { key: context.lkey(), pd: context.pd(), address: context.start() };
        let place = ring.offset(u64::from(context.producer_index() % size) * Cqe::SIZE as u64);
        match self.memory.publish(host, place, self.garble_cqe(cqe).as_bytes()) {
            Err(Error::Work(_, why)) => {
                self.fail_cq(host, cqn, QueueStatus::WRITE_FAILED, &why)?;
                return Ok(false);
            }
            Err(Error::Violation(why)) if is_programs => {
                self.fail_cq(host, cqn, QueueStatus::OVERFLOW, &why)?;
                return Ok(false);
            }
            other => other?,
        }
        self.probe.count().completions += 1;

        let cq = self.cq(cqn)?;
        let (producer, solicited) =
            (context.producer_index().wrapping_add(1), solicited || cqe.is_error());
        cq.context.set_producer_index(producer);
        if solicited {
            cq.after_solicited = Some(producer);
        }
        if cq.arm == Arm::NEXT || (cq.arm == Arm::SOLICITED && solicited) {
            self.notify(host, cqn)?;
        }
        Ok(true)
    }

    fn notify(&mut self, host: &mut dyn Host, cqn: u32) -> Result {
        let cq = self.cq(cqn)?;
        (cq.arm, cq.fired_sequence) = (Arm::NONE, Some(cq.sequence));
        let eqn = cq.context.completion_eqn();
        self.report_to(host, eqn, Eqe::ZERO.with_event_type(EventType::COMPLETION).with_number(cqn))
    }

    fn fail_cq(&mut self, host: &mut dyn Host, cqn: u32, status: QueueStatus, why: &str) -> Result {
        self.refuse(format_args!("CQ {cqn:#x} failed: {why}"));
        self.cq(cqn)?.context.set_status(status);
        let cause = if status == QueueStatus::OVERFLOW {
            CqError::OVERRUN
        } else {
            CqError::ACCESS_VIOLATION
        };
        self.report(
            host,
            Eqe::ZERO.with_event_type(EventType::CQ_ERROR).with_number(cqn).with_cq_error(cause),
        )
    }

    /// How many entries software has yet to consume, going by its doorbell record.
    fn waiting_completions(&mut self, host: &mut dyn Host, cqn: u32) -> Result<u32> {
        let slot = self.cq(cqn)?.set_ci_record;
        let consumer = self.memory.icm.record(host, slot)?.counter();
        let context = &mut self.cq(cqn)?.context;
        context.set_consumer_index(consumer);
        let waiting = context.producer_index().wrapping_sub(consumer);
        require!(
            waiting.cast_signed() >= 0,
            Garbage,
            "CQ {cqn:#x}'s consumer index {consumer} is ahead of its producer"
        );
        Ok(waiting)
    }

    fn check_cq_size(&self, context: &CqContext) -> Result {
        let log_size = context.log_size();
        require!(
            log_size <= self.config.limits.log_max_cq_size(),
            Command(EXCEEDS_LIMIT),
            "a CQ of 2^{log_size} entries"
        );
        Ok(())
    }

    fn cq(&mut self, cqn: u32) -> Result<&mut Cq> {
        let cq = self.hca.cqs.get_mut(&self.memory.icm.tables.cq.index(cqn));
        cq.filter(|cq| cq.context.cqn() == cqn)
            .ok_or_else(|| error!(Command(BAD_RESOURCE_STATE), "the card does not own CQ {cqn:#x}"))
    }
}
