//! Posting, polling and arming by IOCTLs, on an HCA that gives programs no queues of their own.

use ibbus::{
    Result,
    user::{Ioctl, UserArmCq, UserDatagram, UserObject, UserPost, UserReceive, UserSend},
    verbs::{
        AddressHandle, AddressVector, Arm, Completion, Datagram, Posted, Receive, SendFlags,
        SendRequest,
    },
};
use zerocopy::IntoBytes;

use crate::open::{Object, parse};

/// ibbus takes no handle from a program, so here one holds the vector itself.
pub fn wrap(vector: &AddressVector) -> AddressHandle {
    let mut handle = AddressHandle::default();
    handle.as_mut_bytes()[..size_of_val(vector)].copy_from_slice(vector.as_bytes());
    handle
}

#[inline(never)]
pub fn poll(cq: &Object, room: &mut [Completion]) -> Result<usize> {
    if room.is_empty() {
        return cq.open.alive().map(|()| 0);
    }
    let input = UserObject { handle: cq.handle };
    let written =
        cq.open.file.control(Ioctl::POLL_CQ.0, input.as_bytes(), room.as_mut_bytes(), None);
    written.map(|written| written / size_of::<Completion>()).map_err(|error| error.status())
}

#[inline(never)]
pub fn arm(cq: &Object, arm: Arm) -> Result {
    let request = UserArmCq { cq: cq.handle, arm, reserved: 0 };
    cq.open.call(Ioctl::ARM_CQ, &request).map_err(|error| error.status())
}

fn post<T>(queue: &Object, code: Ioctl, batch: &[T], write: impl Fn(&T, &mut Vec<u8>)) -> Posted {
    let head = UserPost { queue: queue.handle, count: batch.len() as u32, reserved: 0 };
    let mut input = head.as_bytes().to_vec();
    batch.iter().for_each(|request| write(request, &mut input));
    let posted = queue.open.call(code, &input[..]);
    posted.unwrap_or_else(|error| Posted { count: 0, status: error.status() })
}

#[inline(never)]
pub fn sends(qp: &Object, batch: &[SendRequest<'_>]) -> Posted {
    post(qp, Ioctl::POST_SENDS, batch, |send, input| {
        let segments = send.segments.get();
        let inline =
            if send.flags.contains(SendFlags::INLINE) { send.inline_data.get() } else { &[] };
        let head = UserSend {
            id: send.id,
            remote_address: send.remote.address,
            operand: send.operand,
            compare: send.compare,
            remote_key: send.remote.key,
            flags: send.flags,
            immediate: send.immediate,
            segments: segments.len() as u32,
            inline_bytes: inline.len() as u32,
            operation: send.operation,
            reserved: [0; _],
        };
        input.extend([head.as_bytes(), segments.as_bytes(), inline].into_iter().flatten());
        input.resize(input.len().next_multiple_of(8), 0);
    })
}

#[inline(never)]
pub fn datagrams(qp: &Object, batch: &[Datagram<'_>]) -> Posted {
    post(qp, Ioctl::POST_DATAGRAMS, batch, |send, input| {
        let &Datagram { id, segments: list, address, qpn, qkey, flags, immediate } = send;
        let segments = list.get().len() as u32;
        // A handle that `wrap` has not made names port 0, and is refused.
        let address = parse(address.as_bytes()).map(|(vector, _)| vector).unwrap_or_default();
        let head = UserDatagram { id, address, qpn, qkey, flags, immediate, segments };
        input.extend([head.as_bytes(), list.get().as_bytes()].into_iter().flatten());
    })
}

#[inline(never)]
pub fn receives(queue: &Object, batch: &[Receive<'_>]) -> Posted {
    post(queue, Ioctl::POST_RECEIVES, batch, |&Receive { id, segments }, input| {
        let head = UserReceive { id, segments: segments.get().len() as u32, reserved: 0 };
        input.extend([head.as_bytes(), segments.get().as_bytes()].into_iter().flatten());
    })
}
