//! Posting and polling for a program that has no queues of its own.

#![expect(unsafe_code, reason = "requests name memory")]

use ibbus::{
    Result, Status,
    user::{UserArmCq, UserDatagram, UserObject, UserPost, UserReceive, UserSend},
    verbs::{Arm, Completion, Datagram, Pd, Posted, Receive, Remote, Segment, SendRequest},
};
use zerocopy::{FromBytes, IntoBytes, TryFromBytes};

use crate::{
    Call, Host, Session,
    call::parse,
    objects::{Object, QueuePair, SharedQueue},
    require,
};

/// A request, which is followed by its segments and then its inline data.
trait Request: TryFromBytes {
    /// How many of each there are.
    fn tail(&self) -> (u32, u32);
}

impl Request for UserSend {
    fn tail(&self) -> (u32, u32) {
        (self.segments, self.inline_bytes)
    }
}

impl Request for UserDatagram {
    fn tail(&self) -> (u32, u32) {
        (self.segments, 0)
    }
}

impl Request for UserReceive {
    fn tail(&self) -> (u32, u32) {
        (self.segments, 0)
    }
}

/// Takes one request off `bytes`.
fn next<'a, T: Request>(bytes: &mut &'a [u8]) -> Result<(T, &'a [Segment], &'a [u8])> {
    let (request, rest) = parse::<T>(bytes)?;
    let (segments, inline) = request.tail();
    let (segments, rest) = <[Segment]>::ref_from_prefix_with_elems(rest, segments as usize)
        .map_err(|_| Status::SHORT_BUFFER)?;
    let inline = inline as usize;
    *bytes = rest.get(inline.next_multiple_of(8)..).ok_or(Status::SHORT_BUFFER)?;
    Ok((request, segments, rest.get(..inline).unwrap_or_default()))
}

/// Posts a batch, if it is all there, until a request is refused. `post_one` gets only segments
/// that the HCA confines to the regions of the program's domain: none has the domain's key for all
/// memory.
fn post<T: Request>(
    count: u32,
    mut bytes: &[u8],
    pd: &Pd,
    mut post_one: impl FnMut(&T, &[Segment], &[u8]) -> Posted,
) -> Result<Posted> {
    let mut whole = bytes;
    (0..count).try_for_each(|_| next::<T>(&mut whole).map(drop))?;
    for posted in 0..count {
        let (request, segments, inline) = next(&mut bytes)?;
        let is_allowed =
            |it: &Segment| it.key != pd.local_key() && (1..1 << 31).contains(&it.length);
        let status = if segments.iter().all(is_allowed) {
            post_one(&request, segments, inline).status
        } else {
            Status::INVALID_PARAMETER
        };
        if status != Status::SUCCESS {
            return Ok(Posted { count: posted, status });
        }
    }
    Ok(Posted { count, status: Status::SUCCESS })
}

impl<H: Host> Session<H> {
    fn kernel_queue(&mut self, handle: u64) -> Result<&mut Object<H>> {
        require(self.context.is_none(), Status::INVALID_STATE)?;
        self.get_mut(handle)
    }

    pub(crate) fn post_sends(&mut self, batch: &UserPost, bytes: &[u8]) -> Result<Posted> {
        let QueuePair { sends, pd, .. } = self.kernel_queue(batch.queue)?.qp_mut()?;
        post(batch.count, bytes, pd, |send: &UserSend, segments, inline| {
            let request = SendRequest {
                flags: send.flags,
                immediate: send.immediate,
                remote: Remote { address: send.remote_address, key: send.remote_key },
                operand: send.operand,
                compare: send.compare,
                inline_data: inline.into(),
                ..SendRequest::new(send.id, send.operation, segments)
            };
            // SAFETY: the HCA confines the segments to regions, and refuses them once those are gone.
            unsafe { sends.post(&[request]) }
        })
    }

    pub(crate) fn post_datagrams(&mut self, batch: &UserPost, bytes: &[u8]) -> Result<Posted> {
        let QueuePair { sends, pd, .. } = self.kernel_queue(batch.queue)?.qp_mut()?;
        post(batch.count, bytes, pd, |send: &UserDatagram, segments, _| {
            let &UserDatagram { id, qpn, qkey, flags, immediate, .. } = send;
            let address = &match pd.make_address(&send.address) {
                Ok(address) => address,
                Err(status) => return Posted { count: 0, status },
            };
            let segments = segments.into();
            // SAFETY: as in `post_sends`.
            unsafe {
                sends.post_datagrams(&[Datagram {
                    id,
                    segments,
                    address,
                    qpn,
                    qkey,
                    flags,
                    immediate,
                }])
            }
        })
    }

    pub(crate) fn post_receives(&mut self, batch: &UserPost, bytes: &[u8]) -> Result<Posted> {
        let (receives, pd) = match self.kernel_queue(batch.queue)? {
            Object::Qp(QueuePair { receives: Some(receives), pd, .. })
            | Object::Srq(SharedQueue { receives, pd, .. }) => (receives, &*pd),
            Object::Qp(_) => return Err(Status::INVALID_STATE),
            _ => return Err(Status::INVALID_HANDLE),
        };
        post(batch.count, bytes, pd, |receive: &UserReceive, segments, _| {
            // SAFETY: as in `post_sends`.
            unsafe { receives.post(&[Receive { id: receive.id, segments: segments.into() }]) }
        })
    }

    #[inline(never)]
    pub(crate) fn poll_cq(&mut self, call: &mut Call<'_>) -> Result<usize> {
        let UserObject { handle } = call.input()?;
        let cq = self.kernel_queue(handle)?.cq_mut()?;
        let count = call.output_length / size_of::<Completion>();
        let count = count.min(cq.info().depth as usize);
        require(count > 0, Status::SHORT_BUFFER)?;
        let (room, _) = <[Completion]>::mut_from_prefix_with_elems(call.output(), count)
            .map_err(|_| Status::SHORT_BUFFER)?;
        // The HCA driver writes only the members that hold, and the input is still there.
        room.fill(Completion::default());
        Ok(cq.poll(room).as_bytes().len())
    }

    pub(crate) fn arm_cq(&mut self, &UserArmCq { cq, arm, .. }: &UserArmCq) -> Result {
        let cq = self.kernel_queue(cq)?.cq_mut()?;
        require(matches!(arm, Arm::NEXT | Arm::SOLICITED), Status::INVALID_PARAMETER)?;
        cq.arm(arm);
        Ok(())
    }
}
