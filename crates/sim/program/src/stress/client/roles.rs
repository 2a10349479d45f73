//! The two ends. The visitor writes a message to the host's memory and also sends it. The host
//! compares the two and sends the message back, and the visitor then reads the host's memory.

use std::time::Duration;

use ibbus::{
    Result,
    upper::{ConnectRequest, Incoming, ListenRequest, Offer, PathRequest, Patience},
    verbs::{Access, QpKind},
};
use ribs_wire::{Gid, Guid};

use super::{
    PASSIVE,
    endpoint::{Area, Endpoint, LONGEST},
    session::Session,
};
use crate::stress::workload::{message, sending_time};

/// Locally administered.
const SERVICE_ID: u64 = 0x0200_5354_5245_5353;
const PATIENCE: Patience = Patience { timeout_ms: 500, retries: 3 };
const RETRY_COUNT: u8 = 3;
/// A host that has been reset sends no word of it.
const REPLY_LIMIT: Duration = Duration::from_secs(10);
/// Connections are short, so that faults meet their set-up too.
const MOST_EXCHANGES: usize = 10;

pub(super) fn visit(session: &mut Session) -> Result {
    loop {
        session.begin_attempt();
        session.wait_for_beat()?;
        // Faults end connections in every way. What counts is that a later one works.
        let _ = connect(session);
    }
}

fn connect(session: &mut Session) -> Result {
    let (port, pkey, token) = (session.edge.port(), session.edge.pkey(), session.attempt.token);
    let dgid = Gid::new(Gid::DEFAULT_PREFIX, Guid(session.shared.host.get())).0;
    let question = PathRequest { port, pkey, dgid, patience: PATIENCE, ..PathRequest::default() };
    session.client.query_path(token, &question)?;
    let path = session.wait(None, |it| it.attempt.path.take())??;

    let partition = session.client.find_pkey(port, pkey)?;
    let (qp, mut end) = Endpoint::new(session, Access::empty(), partition.index)?;
    let request = ConnectRequest {
        service_id: SERVICE_ID,
        ip: None,
        offer: Offer { requester_depth: 1, ..Offer::default() },
        path,
        patience: PATIENCE,
        kind: QpKind::RC,
        retry_count: RETRY_COUNT,
    };
    let connection = session.client.connect(PASSIVE, token, qp, &request)?;
    let loan = session.wait(None, |it| it.attempt.loan)?;
    connection.establish(PASSIVE, &[])?;

    for _ in 0..=session.k.random(0..MOST_EXCHANGES) {
        let now = session.k.now();
        let sent = message(now, LONGEST);
        end.send(session, &sent, Some(loan))?;
        if end.receive(session, Some(REPLY_LIMIT))? != sent {
            return Err(session.complain("message came back changed"));
        }
        if end.fetch(session, loan, sent.len())? != sent {
            return Err(session.complain("RDMA read gave other data than was written"));
        }
        session.shared.flow.delivered(now);
        session.wait_for_beat()?;
    }
    Ok(())
}

pub(super) fn host(session: &mut Session) -> Result {
    let (port, pkey, kind) = (session.edge.port(), session.edge.pkey(), QpKind::RC);
    let service = ListenRequest { service_id: SERVICE_ID, port, pkey, kind, backlog: 2 };
    let _listener = session.client.listen(0, &service)?;
    session.shared.host.set(session.edge.port_guid());
    loop {
        session.begin_attempt();
        let request = session.wait(None, |it| it.request.take())?;
        // As for the visitor.
        let _ = serve(session, request);
    }
}

fn serve(session: &mut Session, request: Incoming) -> Result {
    let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
    let (qp, mut end) = Endpoint::new(session, access, request.info().pkey_index)?;
    let loan = end.loan();
    let offer =
        Offer { private_data: loan[..].into(), access, responder_depth: 1, ..Offer::default() };
    let _connection = request.accept(PASSIVE, session.attempt.token, qp, &offer)?;
    loop {
        let bytes = end.receive(session, None)?;
        if sending_time(&bytes, LONGEST).is_none() {
            return Err(session.complain("message arrived changed"));
        }
        if end.read(Area::Rdma, bytes.len())? != bytes {
            return Err(session.complain("RDMA write left other data than was sent"));
        }
        end.send(session, &bytes, None)?;
    }
}
