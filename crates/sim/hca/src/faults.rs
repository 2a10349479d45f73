//! The faults that strike by themselves, and the nonsense that is put in entries.
//!
//! Nonsense is always a value that no sound card could have written, so that a driver can tell.

use std::time::Duration;

use fastrand::Rng;
use ribs_infinihost::{
    cq::{Cqe, RECEIVE_ERROR, SEND_ERROR, Syndrome},
    eq::{Eqe, EventType, PortChange},
};
use ribs_sim_base::pci::Host;
use ribs_wire::header::Operation;

use crate::{Hca, error::Result, probe::spend};

/// Between spurious interrupts, so that a machine does not merge them.
const SPURIOUS_INTERVAL: Duration = Duration::from_micros(100);

impl Hca {
    /// When [`Self::strike`] next has work.
    pub(crate) fn fault_deadline(&self) -> Option<Duration> {
        let faults = self.probe.faults();
        let has_events = self.is_working() && self.control_eq().is_some();
        if faults.catastrophe.or(faults.silent_catastrophe).is_some()
            || (has_events && faults.eq_overflow)
        {
            return Some(self.clock.now());
        }
        (has_events && faults.spurious_interrupts > 0).then_some(self.hca.next_spurious)
    }

    pub(crate) fn strike(&mut self, host: &mut dyn Host) -> Result {
        let loud = self.probe.faults_mut().catastrophe.take();
        let silent = self.probe.faults_mut().silent_catastrophe.take();
        if let Some(kind) = loud.or(silent) {
            self.probe.count().catastrophes += 1;
            if loud.is_some() && self.is_working() {
                self.report(host, Eqe::ZERO.with_event_type(EventType::LOCAL_CATASTROPHIC))?;
            }
            self.fail(kind);
        }
        let Some(eqn) = self.control_eq().filter(|_| self.is_working()) else { return Ok(()) };
        let now = self.clock.now();
        if now >= self.hca.next_spurious && spend(&mut self.probe.faults_mut().spurious_interrupts)
        {
            self.hca.next_spurious = now + SPURIOUS_INTERVAL;
            self.interrupt_for_nothing(host);
        }
        if std::mem::take(&mut self.probe.faults_mut().eq_overflow) {
            self.probe.count().eq_overflows += 1;
            self.report_to(host, eqn, Eqe::ZERO.with_event_type(EventType::EQ_OVERFLOW))?;
        }
        Ok(())
    }

    /// What is written in place of `cqe`.
    pub(crate) fn garble_cqe(&self, cqe: Cqe) -> Cqe {
        if !spend(&mut self.probe.faults_mut().nonsense_cqes) {
            return cqe;
        }
        let mut random = self.random();
        let has_length = !cqe.is_send() && !cqe.is_error();
        let (field, garbled) = match random.u8(..if has_length { 5 } else { 4 }) {
            0 => ("QP", cqe.with_qpn(self.unknown_number(&mut random))),
            1 => ("WQE address", cqe.with_wqe_address(cqe.wqe_address() | 1 << random.u8(26..32))),
            2 => {
                let opcode = random.u8(..8) << 5 | random.u8(0x19..0x1e);
                ("opcode", cqe.with_send(cqe.is_send()).with_opcode(opcode))
            }
            3 => {
                let opcode = if cqe.is_send() { SEND_ERROR } else { RECEIVE_ERROR };
                ("syndrome", cqe.with_opcode(opcode).with_syndrome(Syndrome(random.u8(0x30..))))
            }
            _ => {
                // An RDMA write is not limited by the receive that it uses up.
                let is_send = cqe.opcode() & 0x1f <= Operation::SEND_ONLY_IMMEDIATE.0;
                let least = 1 << if is_send { random.u8(24..32) } else { 31 };
                ("length", cqe.with_byte_count(random.u32(least + 1..=least | (least - 1))))
            }
        };
        self.probe.count().nonsense_cqes += 1;
        self.note(format_args!("a CQE of QP {:#x} has a nonsensical {field}", cqe.qpn()));
        garbled
    }

    /// What is written in place of `event`.
    pub(crate) fn garble_eqe(&self, event: Eqe) -> Eqe {
        if !spend(&mut self.probe.faults_mut().nonsense_eqes) {
            return event;
        }
        let mut random = self.random();
        let unknown = Eqe::ZERO.with_number(self.unknown_number(&mut random));
        let (field, garbled) = match random.u8(..7) {
            0 => ("type", event.with_event_type(EventType(random.u8(0x15..)))),
            1 => ("CQ", unknown.with_event_type(EventType::COMPLETION)),
            2 => ("CQ", unknown.with_event_type(EventType::CQ_ERROR)),
            3 => ("QP", unknown.with_event_type(EventType::WQ_CATASTROPHIC)),
            4 => ("SRQ", unknown.with_event_type(EventType::SRQ_LIMIT)),
            5 => {
                let token = self.commands.hcr.token() ^ random.u16(0x100..);
                ("token", Eqe::ZERO.with_event_type(EventType::COMMAND).with_token(token))
            }
            _ => {
                let change = Eqe::ZERO.with_event_type(EventType::PORT_CHANGE);
                let port = if random.bool() { 0 } else { self.config.model.ports() + 1 };
                ("port", change.with_port_change(PortChange::DOWN).with_port(port))
            }
        };
        self.probe.count().nonsense_eqes += 1;
        self.note(format_args!("a {:?} event has a nonsensical {field}", event.event_type()));
        garbled
    }

    fn random(&self) -> Rng {
        let seed = &mut self.probe.faults_mut().seed;
        let mut random = Rng::with_seed(*seed);
        *seed = random.u64(..);
        random
    }

    /// A number whose place in the tables no QP, CQ or SRQ has.
    fn unknown_number(&self, random: &mut Rng) -> u32 {
        let tables = &self.memory.icm.tables;
        loop {
            let number =
                [0xff_ffff, random.u32(..1 << 11), random.u32(..1 << 24)][random.usize(..3)];
            if !self.hca.qps.contains_key(&tables.qp.index(number))
                && !self.hca.cqs.contains_key(&tables.cq.index(number))
                && !self.hca.srqs.contains_key(&tables.srq.index(number))
            {
                return number;
            }
        }
    }
}
