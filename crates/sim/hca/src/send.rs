//! Send queues: their doorbell, their WQEs and their completions.

use std::time::Duration;

use ribs_infinihost::{
    cq::{Cqe, SEND_ERROR, Syndrome},
    doorbell::SendDoorbell,
    qp::{QpState, Service},
    wqe::{AtomicSegment, DataSegment, NextSegment, RemoteSegment, SendOpcode, UNIT, UdSegment},
};
use ribs_sim_base::pci::Host;
use zerocopy::FromBytes;

use crate::{
    Hca,
    error::{Result, error, require},
    qp::Qp,
    target::syndrome,
    wqe::{Buffers, Ring},
};

/// From a doorbell to the fetch of its first WQE.
const FETCH_TIME: Duration = Duration::from_micros(1);

pub(crate) struct SendQueue {
    ring: Ring,
    /// How many WQEs doorbells have announced, and how many of them the card has taken.
    announced: u16,
    pub fetched: u16,
}

impl SendQueue {
    pub fn new(ring: Ring, counter: u16) -> Self {
        Self { ring, announced: counter, fetched: counter }
    }

    /// The address of the next announced WQE.
    pub fn take(&mut self) -> Option<u32> {
        let counter = self.fetched;
        (counter != self.announced).then(|| {
            self.fetched = counter.wrapping_add(1);
            self.ring.address(counter)
        })
    }
}

/// The segments that its opcode and service do not call for are zero.
#[derive(Default)]
pub(crate) struct SendWqe {
    pub address: u32,
    pub opcode: SendOpcode,
    pub fence: bool,
    pub head: NextSegment,
    pub datagram: UdSegment,
    pub remote: RemoteSegment,
    pub atomic: AtomicSegment,
    pub data: Buffers,
}

impl Hca {
    pub(crate) fn ring_send(
        &mut self,
        host: &mut dyn Host,
        uar: u32,
        doorbell: SendDoorbell,
    ) -> Result {
        self.probe.count().send_doorbells += 1;
        let qpn = doorbell.qpn();
        let accepted = self.with_qp(qpn, |hca, qp| {
            if qp.context.uar() != uar || qp.context.state() < QpState::RTS {
                return Ok(false);
            }
            hca.announce(host, qp, doorbell).map(|()| true)
        })?;
        if accepted == Some(true) {
            self.schedule(qpn, self.clock.now() + FETCH_TIME);
        } else {
            self.refuse(format_args!(
                "ignored a doorbell: UAR {uar} has no QP {qpn:#x} that is ready to send"
            ));
        }
        Ok(())
    }

    fn announce(&mut self, host: &mut dyn Host, qp: &mut Qp, doorbell: SendDoorbell) -> Result {
        let (sq, counter) = (&mut qp.sq, doorbell.counter());
        require!(
            doorbell.count() != 0 && (counter == sq.announced || self.hca.lost_doorbells),
            Garbage,
            "{doorbell:x?} follows one that ended at {:#x}",
            sq.announced
        );
        let end = counter.wrapping_add(doorbell.count().into());
        let recorded = sq.ring.posted_beyond(&self.memory, host, sq.fetched)?;
        require!(
            end.wrapping_sub(sq.fetched) <= recorded,
            Garbage,
            "{doorbell:x?} was rung before its record was written"
        );
        let link = self.link_to(host, sq.ring, counter)?;
        require!(
            (link.next_opcode(), link.next_size(), link.next_fence())
                == (doorbell.opcode(), doorbell.size(), doorbell.fence()),
            Garbage,
            "{doorbell:x?} disagrees with the WQE before its first, {link:x?}"
        );
        sq.announced = end;
        Ok(())
    }

    /// What the WQE before one says about it.
    fn link_to(&mut self, host: &mut dyn Host, ring: Ring, counter: u16) -> Result<NextSegment> {
        let link: NextSegment =
            ring.read(&mut self.memory, host, ring.address(counter.wrapping_sub(1)))?;
        let address = ring.address(counter);
        require!(
            link.next_address() == address && link.next_doorbell(),
            Garbage,
            "the send WQE at {address:#x} is not linked to the one before it, {link:x?}"
        );
        Ok(link)
    }

    /// The next announced WQE's address, and its contents or what is wrong with them.
    pub(crate) fn fetch_send(
        &mut self,
        host: &mut dyn Host,
        qp: &mut Qp,
    ) -> Option<(u32, Result<SendWqe>)> {
        let counter = qp.sq.fetched;
        let address = qp.sq.take()?;
        Some((address, self.read_send(host, qp, counter)))
    }

    fn read_send(&mut self, host: &mut dyn Host, qp: &Qp, counter: u16) -> Result<SendWqe> {
        let ring = qp.sq.ring;
        let link = self.link_to(host, ring, counter)?;
        let (address, opcode) = (ring.address(counter), link.next_opcode());
        let mut bytes = vec![0; usize::from(link.next_size()) * UNIT];
        let limit = ring.stride.min(self.config.limits.max_send_wqe_size().into());
        require!(
            bytes.len() <= limit,
            Work(LOCAL_QP_OPERATION),
            "the WQE has {} bytes of at most {limit}",
            bytes.len()
        );
        ring.read_bytes(&mut self.memory, host, address, &mut bytes)?;

        let rest = &mut &bytes[..];
        let mut wqe = SendWqe {
            address,
            opcode,
            fence: link.next_fence(),
            head: take(rest)?,
            ..SendWqe::default()
        };
        let service = qp.context.service();
        require!(
            wqe.head.always_one() != (service == Service::MLX),
            Work(LOCAL_QP_OPERATION),
            "the WQE's flags are wrong"
        );
        match (service, opcode) {
            (Service::UD, SendOpcode::SEND | SendOpcode::SEND_IMMEDIATE) => {
                wqe.datagram = take(rest)?
            }
            (_, SendOpcode::SEND | SendOpcode::SEND_IMMEDIATE) => {}
            (
                Service::RC | Service::UC,
                SendOpcode::RDMA_WRITE | SendOpcode::RDMA_WRITE_IMMEDIATE,
            )
            | (Service::RC, SendOpcode::RDMA_READ) => wqe.remote = take(rest)?,
            (Service::RC, SendOpcode::COMPARE_SWAP | SendOpcode::FETCH_ADD) => {
                (wqe.remote, wqe.atomic) = (take(rest)?, take(rest)?);
            }
            _ => return Err(error!(Work(LOCAL_QP_OPERATION), "{service:?} has no {opcode:?}")),
        }
        while !rest.is_empty() {
            let segment: DataSegment = take(&mut { *rest })?;
            let mut size = DataSegment::SIZE;
            if segment.inline() {
                let end = size_of::<u32>() + segment.byte_count() as usize;
                wqe.data.push_inline(rest.get(size_of::<u32>()..end).ok_or_else(truncated)?);
                size = end.next_multiple_of(UNIT);
            } else {
                wqe.data.push(segment, qp.context.pd());
            }
            *rest = &rest[size..];
        }
        Ok(wqe)
    }

    /// Reports a WQE that has succeeded, if it asks for that.
    pub(crate) fn complete_send(
        &mut self,
        host: &mut dyn Host,
        qp: &mut Qp,
        wqe: &SendWqe,
    ) -> Result {
        if !wqe.head.signaled() && !qp.context.signal_all_sends() {
            return Ok(());
        }
        let cqe = Cqe::ZERO.with_wqe_address(wqe.address).with_opcode(wqe.opcode.0).with_send(true);
        self.complete_on(host, qp, cqe.with_byte_count(wqe.data.length() as u32), false)
    }

    pub(crate) fn flush_sends(&mut self, host: &mut dyn Host, qp: &mut Qp) -> Result {
        if let Some(mut requester) = qp.requester.take() {
            qp.context.set_next_send_psn(requester.next_psn());
            requester.flush();
            while let Some((wqe, result)) = requester.poll_completion() {
                match result {
                    Ok(()) => self.complete_send(host, qp, &wqe)?,
                    Err(error) => {
                        self.fail_wqe(host, qp, SEND_ERROR, wqe.address, syndrome(error))?
                    }
                }
            }
        }
        while let Some(address) = qp.sq.take() {
            self.fail_wqe(host, qp, SEND_ERROR, address, Syndrome::FLUSHED)?;
        }
        Ok(())
    }
}

pub(crate) fn take<T: FromBytes>(rest: &mut &[u8]) -> Result<T> {
    let (value, after) = T::read_from_prefix(rest).map_err(|_| truncated())?;
    *rest = after;
    Ok(value)
}

fn truncated() -> crate::error::Error {
    error!(Work(LOCAL_QP_OPERATION), "the WQE ends too soon")
}
