//! The `ribs-user` library, as a program calls it.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use ibbus::verbs::{
    Access, AddressVector, Arm, Completion, Datagram, Posted, QpChange, QpConnection, QpKind,
    QpRequest, QpState, Receive, Remote, SendRequest,
};
use ribs_tests::client::{QKEY, Route, SLOT};
use ribs_user::{Adapter, Cq, Pd, Qp, ReceiveQueue, Region, SendQueue, system::System};

use crate::{
    CAPACITY,
    traffic::{BURST, DEPTH, End, Measure, RECEIVES, Traffic},
};

/// Declares the functions in which callgrind collects, as libmthca's harness does: each is one call
/// of the library and nothing else. Being exported, they know nothing of their callers.
macro_rules! verbs {
    ($(fn $name:ident($($argument:ident: $type:ty),+) -> $result:ty $body:block)+) => {$(
        #[inline(never)]
        #[unsafe(no_mangle)]
        fn $name($($argument: $type),+) -> $result $body
    )+};
}

verbs! {
    fn verb_post_send(queue: &mut SendQueue, batch: &[SendRequest<'_>]) -> Posted {
        queue.post(batch)
    }

    fn verb_post_datagrams(queue: &mut SendQueue, batch: &[Datagram<'_>]) -> Posted {
        queue.post_datagrams(batch)
    }

    fn verb_post_recv(queue: &mut ReceiveQueue, batch: &[Receive<'_>]) -> Posted {
        queue.post(batch)
    }

    fn verb_poll_cq(cq: &mut Cq, room: &mut [Completion]) -> isize {
        cq.poll(room).map_or(-1, |found| found.len().cast_signed())
    }

    fn verb_req_notify_cq(cq: &mut Cq) -> ibbus::Result {
        cq.arm(Arm::NEXT)
    }
}

struct Program {
    sends: SendQueue,
    receives: ReceiveQueue,
    cqs: [Cq; 2],
    qp: Qp,
    pd: Pd,
    region: Region,
    lid: u16,
    system: Arc<dyn System>,
}

impl Program {
    /// On an adapter's first port, in Init.
    fn new(system: &Arc<dyn System>, adapter: &Adapter, kind: QpKind) -> Result<Self> {
        ensure!(adapter.bypasses_kernel(), "the program has no queues of its own");
        let (pd, cqs) =
            (adapter.alloc_pd()?, [adapter.create_cq(DEPTH)?, adapter.create_cq(DEPTH)?]);
        let request = QpRequest { kind, port: 1, capacity: CAPACITY };
        let (qp, sends, receives) = pd.create_qp(&cqs[0], &cqs[1], &request)?;
        let (region, lid) = (pd.allocate(BURST * SLOT, Access::all())?, adapter.query_port(1)?.lid);
        let end = Self { sends, receives, cqs, qp, pd, region, lid, system: system.clone() };
        end.enter(QpState::INIT).map(|()| end)
    }

    fn enter(&self, state: QpState) -> Result<()> {
        Ok(self.qp.modify(&QpChange { state, pkey_index: 0, qkey: QKEY })?)
    }

    fn vector(&self) -> AddressVector {
        AddressVector { port: 1, dlid: self.lid, ..AddressVector::default() }
    }
}

/// From the first adapter to the second, whose ports are Active.
pub fn traffic(system: &Arc<dyn System>) -> Result<Traffic> {
    let (first, second) =
        (Adapter::open_on(system.clone(), 0)?, Adapter::open_on(system.clone(), 1)?);
    let pair = |kind| {
        anyhow::Ok([Program::new(system, &first, kind)?, Program::new(system, &second, kind)?])
    };
    let (datagram, connected) = (pair(QpKind::UD)?, pair(QpKind::RC)?);
    for state in [QpState::READY_TO_RECEIVE, QpState::READY_TO_SEND] {
        datagram.iter().try_for_each(|end| end.enter(state))?;
        for (end, peer) in connected.iter().zip(connected.iter().rev()) {
            let (path, remote_qpn, access) = (peer.vector(), peer.qp.info().number, Access::all());
            end.qp.connect(
                state,
                &QpConnection { path, remote_qpn, access, mtu: 2048, ..Default::default() },
            )?;
        }
    }
    let [sender, receiver] = &datagram;
    let route = Route {
        address: sender.pd.make_address(&receiver.vector())?,
        qpn: receiver.qp.info().number,
    };
    let boxed = |end| -> Box<dyn End> { Box::new(end) };
    Ok(Traffic::new(datagram.map(boxed), route, connected.map(boxed)))
}

impl End for Program {
    fn start(&self) -> Remote {
        self.region.info().remote(0)
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> ibbus::Result {
        self.region.write(offset, bytes)
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> ibbus::Result {
        self.region.read(offset, bytes)
    }

    fn settle(&self) {
        self.system.sleep(Duration::from_millis(2));
    }

    fn send(&mut self, measure: Measure, batch: &[SendRequest<'_>]) -> u32 {
        match measure {
            Measure::Not => self.sends.post(batch).count,
            _ => verb_post_send(&mut self.sends, batch).count,
        }
    }

    fn send_datagrams(&mut self, measure: Measure, batch: &[Datagram<'_>]) -> u32 {
        match measure {
            Measure::Not => self.sends.post_datagrams(batch).count,
            _ => verb_post_datagrams(&mut self.sends, batch).count,
        }
    }

    fn receive(&mut self, measure: Measure, batch: &[Receive<'_>]) -> u32 {
        match measure {
            Measure::Not => self.receives.post(batch).count,
            _ => verb_post_recv(&mut self.receives, batch).count,
        }
    }

    fn poll(&mut self, measure: Measure, cq: usize, room: &mut [Completion]) -> usize {
        let polled = match measure {
            Measure::Not => self.cqs[cq].poll(room).map(<[_]>::len).ok(),
            _ => verb_poll_cq(&mut self.cqs[cq], room).try_into().ok(),
        };
        polled.expect("the card stays")
    }

    fn arm(&mut self, measure: Measure, cq: usize) {
        let armed = match measure {
            Measure::Not => self.cqs[cq].arm(Arm::NEXT),
            _ => verb_req_notify_cq(&mut self.cqs[cq]),
        };
        armed.expect("the card stays");
    }

    fn was_notified(&self) -> Result<bool> {
        Ok(self.cqs[RECEIVES].wait(Some(Duration::ZERO))?)
    }
}
