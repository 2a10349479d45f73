//! Tables on their way out, by the sending half of RMPP (13.6.5).

use alloc::vec::Vec;
use core::time::Duration;

use ribs_wire::{
    mad::{Mad, MadStatus},
    rmpp::{PAYLOAD_SIZE, RmppHeader, RmppKind},
    sa::SaMad,
};

use crate::manager::Datagram;

/// The bytes of a table in each segment.
const DATA_SIZE: usize = 200;
const MAX_TRANSFERS: usize = 1024;
/// Of all tables together.
const MAX_BYTES: usize = 8 << 20;
/// The most segments that are not acknowledged, whatever the receiver allows.
const WINDOW: u32 = 64;
const TIMEOUT: Duration = Duration::from_millis(500);
const RETRIES: u8 = 6;

#[derive(Debug)]
struct Transfer {
    /// With the headers that every segment repeats.
    response: Datagram,
    table: Vec<u8>,
    acknowledged: u32,
    sent: u32,
    /// The last segment that may be sent.
    window: u32,
    retries: u8,
    deadline: Duration,
}

impl Transfer {
    fn segments(&self) -> u32 {
        self.table.len().div_ceil(DATA_SIZE).max(1) as u32
    }

    fn is_for(&self, other: &Datagram) -> bool {
        let key = |it: &Datagram| (it.lid, it.qp, it.mad.header.transaction_id());
        key(&self.response) == key(other)
    }

    fn next_segment(&mut self) -> Datagram {
        let data = self.table.chunks(DATA_SIZE).nth(self.sent as usize).unwrap_or_default();
        self.sent += 1;
        let (is_first, is_last) = (self.sent == 1, self.sent == self.segments());
        let class_header = PAYLOAD_SIZE - DATA_SIZE;
        let length = match (is_first, is_last) {
            (_, true) => class_header + data.len(),
            (true, _) => class_header * self.segments() as usize + self.table.len(),
            _ => 0,
        };
        let mut segment = self.response;
        let mad: &mut SaMad = segment.mad.as_mut();
        let header = RmppHeader::new(RmppKind::DATA).with_first(is_first).with_last(is_last);
        mad.rmpp = header.with_segment(self.sent).with_payload_length(length as u32);
        mad.data.fill(0);
        mad.data.iter_mut().zip(data).for_each(|(to, from)| *to = *from);
        segment
    }
}

#[derive(Debug, Default)]
pub struct Transfers(Vec<Transfer>);

impl Transfers {
    /// A request that is repeated begins its transfer again.
    pub fn begin(
        &mut self,
        now: Duration,
        response: Datagram,
        table: Vec<u8>,
    ) -> Result<(), MadStatus> {
        self.0.retain(|transfer| !transfer.is_for(&response));
        let bytes = self.0.iter().fold(table.len(), |sum, transfer| sum + transfer.table.len());
        if self.0.len() >= MAX_TRANSFERS || bytes > MAX_BYTES {
            return Err(MadStatus::BUSY);
        }
        self.0.try_reserve(1).map_err(|_| MadStatus::SA_NO_RESOURCES)?;
        let deadline = now.saturating_add(TIMEOUT);
        self.0.push(Transfer {
            response,
            table,
            acknowledged: 0,
            sent: 0,
            window: 1,
            retries: 0,
            deadline,
        });
        Ok(())
    }

    /// Gives up a transfer, for another sender to make.
    pub fn take_whole(&mut self) -> Option<(Datagram, Vec<u8>)> {
        let Transfer { mut response, table, .. } = self.0.pop()?;
        AsMut::<SaMad>::as_mut(&mut response.mad).rmpp = RmppHeader::new(RmppKind::DATA);
        Some((response, table))
    }

    /// Whether a MAD is a receiver's part in a transfer.
    pub fn concern(mad: &Mad) -> bool {
        let SaMad { rmpp, .. } = mad.as_ref();
        rmpp.active() && rmpp.kind() != RmppKind::DATA
    }

    /// Anything but an acknowledgement ends the transfer.
    pub fn receive(&mut self, now: Duration, datagram: &Datagram) {
        let SaMad { rmpp, .. } = datagram.mad.as_ref();
        self.0.retain_mut(|transfer| {
            if !transfer.is_for(datagram) {
                return true;
            }
            let (segment, last) = (rmpp.segment(), transfer.segments());
            if rmpp.kind() != RmppKind::ACK || segment >= last {
                return false;
            }
            if segment > transfer.acknowledged {
                (transfer.acknowledged, transfer.sent) = (segment, transfer.sent.max(segment));
                (transfer.retries, transfer.deadline) = (0, now.saturating_add(TIMEOUT));
            }
            transfer.window = transfer.window.max(rmpp.payload_length().min(last));
            true
        });
    }

    pub fn poll(&mut self, now: Duration) -> Option<Datagram> {
        self.0.retain(|transfer| transfer.deadline > now || transfer.retries < RETRIES);
        self.0.iter_mut().find_map(|it| {
            if it.deadline <= now {
                (it.sent, it.deadline) = (it.acknowledged, now.saturating_add(TIMEOUT));
                it.retries += 1;
            }
            (it.sent < it.window.min(it.acknowledged + WINDOW)).then(|| it.next_segment())
        })
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.0.iter().map(|transfer| transfer.deadline).min()
    }
}
