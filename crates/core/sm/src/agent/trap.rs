//! A port's latest trap, repeated until the manager represses it (13.4.9).

use core::time::Duration;

use ribs_wire::{
    lid,
    mad::{Method, Notice, NoticeKind, Trap},
    smp::{NodeType, PortInfo, PortState, Smp},
};

const INTERVAL: Duration = Duration::from_millis(250);
const ATTEMPTS: u8 = 4;

#[derive(Debug, Default)]
pub struct Traps {
    notice: Notice,
    transaction_id: u64,
    attempts_left: u8,
    due: Duration,
}

impl Traps {
    pub fn raise(&mut self, notice: Notice) {
        let transaction_id = self.transaction_id.wrapping_add(1);
        *self = Self { notice, transaction_id, attempts_left: ATTEMPTS, due: Duration::ZERO };
    }

    pub fn repress(&mut self, transaction_id: u64) {
        if transaction_id == self.transaction_id {
            self.attempts_left = 0;
        }
    }

    pub fn deadline(&self) -> Option<Duration> {
        (self.attempts_left > 0).then_some(self.due)
    }

    pub fn poll(&mut self, now: Duration, producer: NodeType, port: &PortInfo) -> Option<Smp> {
        self.deadline().filter(|&due| due <= now)?;
        if !lid::is_unicast(port.master_sm_lid()) || port.port_state() == PortState::DOWN {
            // There is nobody to tell, and a manager that comes later reads the state anyway.
            self.attempts_left = 0;
            return None;
        }
        self.attempts_left -= 1;
        self.due = now.saturating_add(INTERVAL);

        let kind = match self.notice.trap() {
            Trap::LINK_STATE_CHANGED => NoticeKind::URGENT,
            _ => NoticeKind::INFORMATIONAL,
        };
        let notice = self.notice.with_is_generic(true).with_kind(kind);
        let mut smp =
            Smp::set(0, &notice.with_producer(producer.0.into()).with_issuer_lid(port.lid()));
        smp.header.set_method(Method::TRAP);
        smp.header.set_transaction_id(self.transaction_id);
        smp.m_key = port.m_key().into();
        Some(smp)
    }
}
