//! Making and managing CQs, SRQs and QPs.

use alloc::vec::Vec;

use ibbus::{
    Passive, Result, Status,
    user::*,
    verbs::{
        QpCapacity, QpConnection, QpKind, QpRequest, QpState, REGION_PAGE_SIZE,
        bypass::{Bypass, Shared},
    },
};

use crate::{
    Charge, Host, Resource, Session,
    events::Relay,
    mailbox::Queue,
    objects::{Object, Plan, QueuePair, SharedQueue},
    require,
};

/// No less than any HCA driver takes for a queue's entries and its records of them.
fn queue_bytes(depth: u32, segments: u32, inline_bytes: u32) -> u64 {
    let entry = 64 + (16 * u64::from(segments)).max(inline_bytes.into());
    let entries = u64::from(depth).next_power_of_two().max(2);
    entries.saturating_mul(entry.next_power_of_two() + 64)
}

/// With a page for rounding up, and one for the gap between two rings and for the object itself.
fn object_bytes([first, second]: [u64; 2]) -> u64 {
    first.saturating_add(second).saturating_add(2 * u64::from(REGION_PAGE_SIZE))
}

impl<H: Host> Session<H> {
    fn charge_queues(&self, queues: [u64; 2]) -> Result<Option<Charge>> {
        self.charge(Resource::Memory, object_bytes(queues)).map(Some)
    }

    fn claim(&self, handle: u64, queue: Queue) -> Result {
        self.host.mailbox(|mailbox| mailbox.add_queue(handle, queue))
    }

    /// Maps a new queue, if the program works on its queues by itself.
    #[expect(unsafe_code, reason = "it maps a queue")]
    fn share_queue(
        &self,
        passive: &Passive,
        handle: u64,
        memory: impl FnOnce(&Bypass) -> Result<Shared>,
    ) -> Result<UserShared> {
        match (&self.bypass, &self.context) {
            // SAFETY: a queue is unmapped before it is destroyed.
            (Some(bypass), Some(_)) => unsafe { self.share(passive, handle, memory(bypass)?) },
            _ => Ok(UserShared::default()),
        }
    }

    pub(crate) fn create_cq(
        &mut self,
        passive: &Passive,
        request: &UserCreateCq,
    ) -> Result<UserCq> {
        let &UserCreateCq { channel, depth, .. } = request;
        let memory = self.charge_queues([queue_bytes(depth, 0, 0), 0])?;
        let plan = Plan { extra: memory, ..Plan::heard_on(Resource::Cq, channel) };
        self.create(passive, plan, |session, handle| {
            let relay = Relay(session.host.clone());
            let handler = move || relay.completion(handle);
            let cq = match (&session.bypass, &session.context) {
                (Some(bypass), Some(context)) => bypass.create_cq(passive, context, depth, handler),
                _ => session.hca.hca().create_cq(passive, depth, handler),
            }?;
            session.claim(handle, Queue::Cq(cq.info().number))?;
            let ring = session.share_queue(passive, handle, |bypass| bypass.cq_memory(&cq))?;
            let info = cq.info();
            Ok((Object::Cq(cq), UserCq { handle, info, ring }))
        })
    }

    pub(crate) fn create_srq(
        &mut self,
        passive: &Passive,
        &UserCreateSrq { pd, capacity }: &UserCreateSrq,
    ) -> Result<UserSrq> {
        // One entry always stays free.
        let depth = capacity.receives.saturating_add(1);
        let memory = self.charge_queues([queue_bytes(depth, capacity.segments, 0), 0])?;
        let plan = Plan { extra: memory, parents: [pd, 0, 0, 0], ..Plan::of(Resource::Srq) };
        self.create(passive, plan, |session, handle| {
            let pd = session.get(pd)?.pd()?;
            let (srq, receives) = pd.create_srq(passive, &capacity)?;
            session.claim(handle, Queue::Srq(srq.info().number))?;
            let ring = session.share_queue(passive, handle, |bypass| bypass.srq_memory(&srq))?;
            let reply = UserSrq { handle, info: srq.info(), reserved: 0, ring };
            Ok((Object::Srq(SharedQueue { srq, receives, pd: pd.clone() }), reply))
        })
    }

    pub(crate) fn create_qp(&mut self, passive: &Passive, wish: &UserCreateQp) -> Result<UserQp> {
        let &UserCreateQp { pd, send_cq, receive_cq, srq, ref request } = wish;
        let &QpRequest { kind, port, capacity } = request;
        require(kind == QpKind::UD || kind.is_connected(), Status::INVALID_PARAMETER)?;
        let QpCapacity { sends, receives, send_segments, receive_segments, inline_bytes } =
            capacity;
        let memory = self.charge_queues([
            queue_bytes(sends, send_segments, inline_bytes),
            if srq == 0 { queue_bytes(receives, receive_segments, 0) } else { 0 },
        ])?;
        let plan = Plan {
            extra: memory,
            parents: [pd, send_cq, receive_cq, srq],
            ..Plan::of(Resource::Qp)
        };
        self.create(passive, plan, |session, handle| {
            let pd = session.get(pd)?.pd()?;
            let (send_cq, receive_cq) =
                (session.get(send_cq)?.cq()?, session.get(receive_cq)?.cq()?);
            let (qp, sends, receives) = if srq == 0 {
                let (qp, sends, receives) = pd.create_qp(passive, send_cq, receive_cq, request)?;
                (qp, sends, Some(receives))
            } else {
                let srq = &session.get(srq)?.srq()?.srq;
                let (qp, sends) =
                    pd.create_qp_with_srq(passive, send_cq, receive_cq, srq, request)?;
                (qp, sends, None)
            };
            session.claim(handle, Queue::Qp(qp.info().number))?;
            let rings = session.share_queue(passive, handle, |bypass| bypass.qp_memory(&qp))?;
            let (info, pd, groups) = (qp.info(), pd.clone(), Vec::new());
            let pair = QueuePair { qp, kind, port, sends, receives, pd, groups };
            Ok((Object::Qp(pair), UserQp { handle, info, rings }))
        })
    }

    pub(crate) fn modify_qp(&self, passive: &Passive, request: &UserModifyQp) -> Result {
        let pair = self.get(request.qp)?.qp()?;
        let sets_qkey = request.change.state != QpState::ERROR;
        if pair.kind == QpKind::UD && sets_qkey {
            self.check_qkey(request.change.qkey)?;
        }
        pair.qp.modify(passive, &request.change)
    }

    pub(crate) fn connect_qp(&self, passive: &Passive, request: &UserConnectQp) -> Result {
        let connection = QpConnection { reserved: 0, ..request.connection };
        self.get(request.qp)?.qp()?.qp.connect(passive, request.state, &connection)
    }

    pub(crate) fn reset_qp(&mut self, passive: &Passive, handle: u64) -> Result {
        let QueuePair { qp, sends, receives, .. } = self.get_mut(handle)?.qp_mut()?;
        qp.reset(passive, sends, receives.as_mut())
    }

    pub(crate) fn attach(&mut self, passive: &Passive, request: &UserAttach) -> Result {
        let place = Resource::place_in(&request.mgid);
        let charge =
            self.charge(Resource::Group, 1).and_then(|it| Ok([it, self.charge(place, 1)?]));
        let QueuePair { qp, groups, .. } = self.get_mut(request.qp)?.qp_mut()?;
        let is_new = groups.iter().all(|(mgid, _)| *mgid != request.mgid);
        let charge = is_new.then_some(charge).transpose()?;
        groups.try_reserve(1)?;
        qp.attach(passive, &request.mgid, request.mlid)?;
        groups.extend(charge.map(|charge| (request.mgid, charge)));
        Ok(())
    }

    pub(crate) fn detach(&mut self, passive: &Passive, request: &UserAttach) -> Result {
        let QueuePair { qp, groups, .. } = self.get_mut(request.qp)?.qp_mut()?;
        qp.detach(passive, &request.mgid, request.mlid)?;
        groups.retain(|(mgid, _)| *mgid != request.mgid);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use ribs_queues::wq::{DATAGRAM_HEAD, NEXT_HEAD, Shape};

    use super::*;

    #[test]
    fn the_charge_covers_mthcas_rings_and_its_records_of_them() {
        let taken = |bytes: u32, entries: u32| {
            u64::from(bytes.next_multiple_of(REGION_PAGE_SIZE) + 24 * entries)
        };
        for depth in (0..70).chain([255, 256, 257, 4096]) {
            let entries = (depth + 1u32).next_power_of_two();
            assert!(object_bytes([queue_bytes(depth, 0, 0), 0]) >= taken(32 * entries + 8, 0));
            for segments in 0..60 {
                let srq = Shape::new(0, depth + 1, NEXT_HEAD, segments);
                assert!(
                    object_bytes([queue_bytes(depth + 1, segments, 0), 0])
                        >= taken(srq.end(), srq.slots)
                );
                // No send has a longer head than a datagram.
                let rq = Shape::new(0, depth, NEXT_HEAD, segments);
                let sq = Shape::new(rq.end(), depth, DATAGRAM_HEAD, segments);
                assert!(
                    object_bytes([queue_bytes(depth, segments, 0); 2])
                        >= taken(sq.end(), sq.slots + rq.slots)
                );
            }
        }
    }
}
