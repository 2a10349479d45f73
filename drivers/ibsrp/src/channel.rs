//! The queues of one connection, and the buffers of its information units.

use core::time::Duration;

use ibbus::{
    Passive, Result, Status,
    verbs::{
        Access, Arm, Completion, CompletionStatus, Cq, DmaBuffer, Hca, MemoryRegion, Operation, Pd,
        Qp, QpCapacity, QpKind, QpRequest, ReceiveQueue, Segment, SendQueue, SendRequest, Work,
    },
};
use ribs_srp::{Fault, Initiator, MAX_IU, MAX_REPLIES};
use ribs_wdm::Dpc;
use triomphe::Arc;

use crate::miniport::Io;

/// Room for a response with the most sense data that SCSI allows. A longer one ends the connection.
const RECEIVE_SIZE: usize = 512;

pub struct Channel {
    sends: SendQueue,
    receives: ReceiveQueue,
    cq: Cq,
    region: MemoryRegion,
    /// The receives, then the sends.
    buffer: DmaBuffer,
    /// Of each queue.
    depth: usize,
    /// Sends complete in order, so their buffers are a ring.
    next_send: usize,
    sending: usize,
    is_severed: bool,
    /// A completion has shown that the QP is in Error.
    has_failed: bool,
}

impl Channel {
    /// For this many commands. The QP is in Reset.
    pub fn new(
        passive: &Passive,
        (hca, pd): (&Hca, &Pd),
        port: u16,
        commands: usize,
        dpc: Arc<Dpc>,
    ) -> Result<(Qp, Self)> {
        // Beside the commands there are task management, a logout, and the target's requests.
        let depth = commands + 2 + MAX_REPLIES;
        let size = depth * (RECEIVE_SIZE + MAX_IU);
        let buffer = hca.alloc_dma(passive, size)?;
        let region = pd.register(passive, &buffer, 0..size, Access::LOCAL_WRITE)?;
        let cq = hca.create_cq(passive, 2 * depth as u32 + 1, move || dpc.queue())?;
        let capacity = QpCapacity {
            // One is kept for `sever`.
            sends: depth as u32 + 1,
            receives: depth as u32,
            send_segments: 1,
            receive_segments: 1,
            inline_bytes: 0,
        };
        let request = QpRequest { kind: QpKind::RC, port, capacity };
        let (qp, sends, receives) = pd.create_qp(passive, &cq, &cq, &request)?;
        let (next_send, sending, is_severed, has_failed) = Default::default();
        Ok((
            qp,
            Self {
                sends,
                receives,
                cq,
                region,
                buffer,
                depth,
                next_send,
                sending,
                is_severed,
                has_failed,
            },
        ))
    }

    /// A target may send as soon as it has accepted, so this comes before the request.
    pub fn post_receives(&mut self) -> Result {
        (0..self.depth).try_for_each(|index| self.post_receive(index))
    }

    fn post_receive(&mut self, index: usize) -> Result {
        let span = self.region.span(index * RECEIVE_SIZE..(index + 1) * RECEIVE_SIZE)?;
        self.receives.receive(index as u64, &[span])
    }

    pub fn has_room(&self) -> bool {
        self.sending < self.depth
    }

    pub fn is_sending(&self) -> bool {
        self.sending != 0
    }

    pub fn send(&mut self, iu: &[u8]) -> Result {
        let offset = self.depth * RECEIVE_SIZE + self.next_send * MAX_IU;
        self.buffer.write(offset, iu)?;
        let payload = [self.region.span(offset..offset + iu.len())?];
        self.sends.submit(&[Work::send(0, &payload)]).status.ok()?;
        self.next_send = (self.next_send + 1) % self.depth;
        self.sending += 1;
        Ok(())
    }

    /// Takes the QP to Error without a command to the HCA, which would block: a send from beyond its
    /// region fails, once the earlier sends have completed.
    #[expect(unsafe_code, reason = "no span lies outside its region")]
    pub fn sever(&mut self) {
        if core::mem::replace(&mut self.is_severed, true) {
            return;
        }
        let region = self.region.info();
        let address = region.address.wrapping_add(region.length);
        let beyond = [Segment { address, length: 1, key: region.keys.local }];
        // SAFETY: the HCA refuses the segment, and so reads no memory.
        let posted = unsafe { self.sends.post(&[SendRequest::new(0, Operation::SEND, &beyond)]) };
        self.sending += usize::from(posted.status == Status::SUCCESS);
    }

    pub fn is_severed(&self) -> bool {
        self.is_severed
    }

    /// Whether it has been severed, and the HCA has stopped serving the target.
    pub fn is_cut_off(&self) -> bool {
        self.is_severed && self.has_failed
    }

    /// Takes a batch of completions. If there is none, it says so and the CQ is armed.
    #[inline(never)]
    pub fn poll(&mut self, initiator: &mut Initiator<Io>, now: Duration) -> bool {
        // No more, so that the target's requests are answered between batches.
        let mut room = [Completion::default(); MAX_REPLIES];
        let mut count = self.cq.poll(&mut room).len();
        if count == 0 {
            self.cq.arm(Arm::NEXT);
            count = self.cq.poll(&mut room).len();
        }
        for completion in room.iter().take(count) {
            if let Err(fault) = self.complete(completion, initiator, now) {
                initiator.lose(now, fault);
            }
        }
        count != 0
    }

    fn complete(
        &mut self,
        completion: &Completion,
        initiator: &mut Initiator<Io>,
        now: Duration,
    ) -> core::result::Result<(), Fault> {
        let is_receive = completion.operation.is_receive();
        if !is_receive {
            self.sending = self.sending.checked_sub(1).ok_or(Status::DEVICE_ERROR)?;
        }
        if completion.status != CompletionStatus::SUCCESS {
            self.has_failed = true;
            return Err(Fault::Completion(completion.status));
        }
        if is_receive {
            let (index, mut room) = (completion.id as usize, [0; RECEIVE_SIZE]);
            let iu = room.get_mut(..completion.length as usize).filter(|_| index < self.depth);
            let iu = iu.ok_or(Status::DEVICE_ERROR)?;
            self.buffer.read(index * RECEIVE_SIZE, iu)?;
            initiator.receive(now, iu);
            self.post_receive(index)?;
        }
        Ok(())
    }
}
