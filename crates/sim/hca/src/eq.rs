//! Event queues and their interrupts.

use std::collections::BTreeMap;

use ribs_infinihost::{
    cmd::MapEqModifier,
    eq::{EqContext, EqState, Eqe, EventType, INTERRUPT_MSI_X, QueueStatus},
};
use ribs_sim_base::pci::Host;
use zerocopy::IntoBytes;

use crate::{
    Hca,
    error::{Error, Result, error, require},
    memory::Place,
    probe::spend,
};

/// The interrupt number that means INTx.
pub(crate) const INTA_PIN: u8 = 0x3c;

#[derive(Default)]
pub(crate) struct EventQueues {
    queues: BTreeMap<u8, EqContext>,
    /// Where MAP_EQ sends each type of event.
    routes: BTreeMap<EventType, u8>,
}

impl Hca {
    pub(crate) fn sw2hw_eq(&mut self, host: &mut dyn Host, eqn: u32, eq: EqContext) -> Result {
        let table = self.memory.icm.tables.eq;
        let eqn = table.exact_index(eqn)? as u8;
        require!(
            !self.hca.eqs.queues.contains_key(&eqn),
            Command(BAD_RESOURCE_STATE),
            "the card already owns EQ {eqn}"
        );
        require!(
            eq.translated()
                && eq.log_size() > 0
                && (EqState::ARMED..=EqState::ALWAYS_ARMED).contains(&eq.state()),
            Command(BAD_PARAMETER),
            "{eq:x?}"
        );
        require!(
            eq.interrupt() == INTA_PIN || eq.interrupt() >= INTERRUPT_MSI_X,
            Command(BAD_PARAMETER),
            "interrupt {} is neither the pin nor a vector",
            eq.interrupt()
        );
        self.memory.icm.claim(host, table, eqn.into(), eq.as_bytes())?;
        self.hca.eqs.queues.insert(eqn, eq);
        Ok(())
    }

    pub(crate) fn query_eq(&self, eqn: u32) -> Result<EqContext> {
        let eqn = self.memory.icm.tables.eq.exact_index(eqn)? as u8;
        let eq = self.hca.eqs.queues.get(&eqn).copied();
        eq.ok_or_else(|| error!(Command(BAD_RESOURCE_STATE), "the card does not own EQ {eqn}"))
    }

    pub(crate) fn hw2sw_eq(&mut self, host: &mut dyn Host, eqn: u32) -> Result<EqContext> {
        let eq = self.query_eq(eqn)?;
        self.hca.eqs.queues.remove(&(eqn as u8));
        self.hca.eqs.routes.retain(|_, to| u32::from(*to) != eqn);
        self.memory.icm.release(host, self.memory.icm.tables.eq, eqn)?;
        Ok(eq)
    }

    pub(crate) fn map_eq(&mut self, mask: u64, modifier: MapEqModifier) -> Result {
        self.query_eq(modifier.eqn().into())?;
        for event_type in (0..64).map(EventType).filter(|event_type| mask & event_type.mask() != 0)
        {
            if modifier.unmap() {
                self.hca.eqs.routes.remove(&event_type);
            } else {
                self.hca.eqs.routes.insert(event_type, modifier.eqn());
            }
        }
        Ok(())
    }

    /// Arms each EQ whose bit is set.
    pub(crate) fn arm_eqs(&mut self, host: &mut dyn Host, mask: u64) {
        for eqn in (0..64).filter(|eqn| mask & 1 << eqn != 0) {
            if let Some(eq) = self.hca.eqs.queues.get_mut(&eqn) {
                if eq.state() == EqState::FIRED {
                    eq.set_state(EqState::ARMED);
                }
                self.interrupt(host, eqn);
            }
        }
    }

    pub(crate) fn set_eq_consumer(&mut self, eqn: u8, index: u32) -> Result {
        if let Some(eq) = self.hca.eqs.queues.get_mut(&eqn) {
            let producer = eq.producer_index();
            require!(
                producer.wrapping_sub(index) <= waiting(eq),
                Violation,
                "EQ {eqn}'s consumer index moved from {} to {index}, with its producer at {producer}",
                eq.consumer_index()
            );
            eq.set_consumer_index(index);
        }
        Ok(())
    }

    /// The EQ that commands complete to.
    pub(crate) fn control_eq(&self) -> Option<u8> {
        self.hca.eqs.routes.get(&EventType::COMMAND).copied()
    }

    /// Reports an event to the EQ that its type is mapped to, if any.
    pub(crate) fn report(&mut self, host: &mut dyn Host, event: Eqe) -> Result {
        match self.hca.eqs.routes.get(&event.event_type()) {
            Some(&eqn) => self.report_to(host, eqn, event),
            None => Ok(()),
        }
    }

    /// Reports an event about a QP or an SRQ.
    pub(crate) fn report_about(
        &mut self,
        host: &mut dyn Host,
        event_type: EventType,
        number: u32,
    ) -> Result {
        self.report(host, Eqe::ZERO.with_event_type(event_type).with_number(number))
    }

    pub(crate) fn report_to(&mut self, host: &mut dyn Host, eqn: u8, mut event: Eqe) -> Result {
        let eq = self.hca.eqs.queues.get_mut(&eqn);
        let eq =
            eq.ok_or_else(|| error!(Violation, "an event is due on EQ {eqn}, which is gone"))?;
        if eq.status() != QueueStatus::OK {
            return Ok(());
        }
        let size = 1 << eq.log_size();
        // The last free entry is kept for the news that there are no more.
        let overflows = (waiting(eq) + 1 >= size && !eq.ignore_overrun())
            || event.event_type() == EventType::EQ_OVERFLOW;
        if overflows {
            eq.set_status(QueueStatus::OVERFLOW);
            event = Eqe::ZERO.with_event_type(EventType::EQ_OVERFLOW);
        }
        let ring = Place { key: eq.lkey(), pd: eq.pd(), address: eq.start() };
        let place = ring.offset(u64::from(eq.producer_index() % size) * Eqe::SIZE as u64);
        eq.set_producer_index(eq.producer_index().wrapping_add(1));
        let event = self.garble_eqe(event);
        self.memory.publish(host, place, event.as_bytes()).map_err(|error| match error {
            Error::Work(_, why) => error!(Violation, "EQ {eqn} cannot be written: {why}"),
            other => other,
        })?;
        if overflows {
            self.refuse(format_args!("EQ {eqn} overflowed"));
        }
        self.interrupt(host, eqn);
        Ok(())
    }

    /// Interrupts if the EQ is armed and not empty.
    fn interrupt(&mut self, host: &mut dyn Host, eqn: u8) {
        let Some(eq) = self.hca.eqs.queues.get_mut(&eqn) else { return };
        if eq.state() == EqState::FIRED || waiting(eq) == 0 {
            return;
        }
        if eq.state() == EqState::ARMED {
            eq.set_state(EqState::FIRED);
        }
        let interrupt = eq.interrupt();
        if spend(&mut self.probe.faults_mut().lost_interrupts) {
            self.probe.count().lost_interrupts += 1;
        } else if !self.probe.faults().suppress_interrupts {
            self.probe.count().interrupts += 1;
            self.signal(host, eqn, interrupt);
        }
    }

    /// Interrupts for each EQ in turn, whatever it holds.
    pub(crate) fn interrupt_for_nothing(&mut self, host: &mut dyn Host) {
        let (queues, turn) =
            (&self.hca.eqs.queues, self.probe.count().spurious_interrupts as usize);
        if let Some((&eqn, eq)) = queues.iter().nth(turn % queues.len().max(1)) {
            self.probe.count().spurious_interrupts += 1;
            self.signal(host, eqn, eq.interrupt());
        }
    }

    fn signal(&mut self, host: &mut dyn Host, eqn: u8, interrupt: u8) {
        match interrupt.checked_sub(INTERRUPT_MSI_X) {
            None => self.pci.want_intx(host, true),
            Some(vector) if self.pci.signal(host, vector) => {}
            Some(vector) => self.refuse(format_args!(
                "EQ {eqn}'s interrupt is lost: vector {vector} is not enabled"
            )),
        }
    }
}

fn waiting(eq: &EqContext) -> u32 {
    eq.producer_index().wrapping_sub(eq.consumer_index())
}
