//! A user-mode program as the peer of Linux's `rping`.

use std::{net::SocketAddr, ops::Range, time::Duration};

use anyhow::{Context, Result, ensure};
use ibbus::{upper::*, verbs::*};
use ribs_sim_kernel::Process;
use ribs_tests::ADDRESSES;
use ribs_user::{Adapter, Connection, Cq, Error, Qp, ReceiveQueue, Region, SendQueue};

use super::{ADVERT_SIZE, PINGS, RPING_PORT, peer::*, ping_text};

const OUTGOING: Range<usize> = 0..ADVERT_SIZE;
const INCOMING: Range<usize> = ADVERT_SIZE..2 * ADVERT_SIZE;

struct Session {
    sends: SendQueue,
    receives: ReceiveQueue,
    /// Of the sends, and of the receives.
    cqs: [Cq; 2],
    region: Region,
}

fn offer() -> Offer<'static> {
    let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
    Offer { access, responder_depth: 1, requester_depth: 1, rnr_retry: 7, ..Offer::default() }
}

fn complete(cq: &mut Cq) -> Result<()> {
    let status = cq.next(Some(LIMIT))?.context("no completion has come")?.status;
    ensure!(status == CompletionStatus::SUCCESS, "{status:?}");
    Ok(())
}

impl Session {
    fn new(adapter: &Adapter) -> Result<(Qp, Self)> {
        let (pd, cqs) = (adapter.alloc_pd()?, [adapter.create_cq(4)?, adapter.create_cq(4)?]);
        let capacity = QpCapacity {
            sends: 2,
            receives: 2,
            send_segments: 1,
            receive_segments: 1,
            inline_bytes: 0,
        };
        let request = QpRequest { kind: QpKind::RC, port: 1, capacity };
        let (qp, sends, receives) = pd.create_qp(&cqs[0], &cqs[1], &request)?;
        qp.modify(&QpChange { state: QpState::INIT, ..QpChange::default() })?;
        let region = pd.allocate(SINK.end, Access::LOCAL_WRITE | offer().access)?;
        let mut session = Self { sends, receives, cqs, region };
        session.post_receive().map(|()| (qp, session))
    }

    fn post_receive(&mut self) -> Result<()> {
        let into = [self.region.segment(INCOMING)?];
        Ok(self.receives.post(&[Receive { id: 0, segments: into[..].into() }]).status.ok()?)
    }

    fn work(&mut self, operation: Operation, local: Range<usize>, remote: Remote) -> Result<()> {
        let segments = [self.region.segment(local)?];
        self.sends
            .post(&[SendRequest { remote, ..SendRequest::new(0, operation, &segments) }])
            .status
            .ok()?;
        complete(&mut self.cqs[0])
    }

    fn read(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; range.len()];
        self.region.read(range.start, &mut bytes)?;
        Ok(bytes)
    }

    /// Offers a part of the region, which as a server is only a signal.
    fn advertise(&mut self, part: Range<usize>) -> Result<()> {
        let (Remote { address, key }, length) =
            (self.region.info().remote(part.start as u64), part.len() as u32);
        self.region.write(
            0,
            &[&address.to_be_bytes()[..], &key.to_be_bytes(), &length.to_be_bytes()].concat(),
        )?;
        self.work(Operation::SEND, OUTGOING, Remote::default())
    }

    fn advert(&mut self) -> Result<Remote> {
        complete(&mut self.cqs[1])?;
        let advert = self.read(INCOMING)?;
        self.post_receive()?;
        let address = u64::from_be_bytes(advert[..8].try_into()?);
        Ok(Remote { address, key: u32::from_be_bytes(advert[8..12].try_into()?) })
    }
}

/// Gives the text that it read in each round.
pub fn server(adapter: Adapter, _: u64) -> Result<Vec<String>> {
    let service_id = IpProtocol::TCP.service_id(RPING_PORT);
    let listener = adapter.listen(&ListenRequest {
        service_id,
        kind: QpKind::RC,
        backlog: 1,
        ..Default::default()
    })?;
    let (qp, mut session) = Session::new(&adapter)?;
    let mut connection =
        listener.next(Some(LIMIT))?.context("no request has come")?.accept(qp, &offer())?;
    let mut texts = Vec::new();
    for _ in 0..PINGS {
        for operation in [Operation::RDMA_READ, Operation::RDMA_WRITE] {
            let remote = session.advert()?;
            session.work(operation, SINK, remote)?;
            session.advertise(SINK)?;
        }
        texts.push(String::from_utf8(session.read(SINK.start..SINK.end - 1)?)?);
    }
    ensure!(connection.wait_until_ended(Some(LIMIT))?);
    Ok(texts)
}

/// Tries until Linux listens.
fn dial(adapter: &Adapter, linux_guid: u64) -> Result<(Connection, Session)> {
    let (mut dgid, patience) =
        (adapter.query_port(1)?.gid, Patience { timeout_ms: 4000, retries: 15 });
    dgid[8..].copy_from_slice(&linux_guid.to_be_bytes());
    let path = adapter.query_path(&PathRequest {
        port: 1,
        pkey: 0xffff,
        dgid,
        patience,
        ..Default::default()
    })?;
    let ip = IpHeader::new(SocketAddr::from((ADDRESSES[0], 50_000)), ADDRESSES[1].into());
    let (service_id, ip) = (IpProtocol::TCP.service_id(RPING_PORT), ip.as_ref());
    let request = ConnectRequest {
        service_id,
        ip,
        offer: offer(),
        path,
        patience,
        retry_count: 7,
        ..Default::default()
    };
    let process = Process::current().context("this is no program")?;
    let end = process.now() + LIMIT;
    loop {
        let (qp, session) = Session::new(adapter)?;
        let mut connection = qp.dial(&request)?;
        match connection.wait_until_established() {
            Ok(_) => return Ok((connection, session)),
            Err(Error::Rejected(..)) if process.now() < end => {
                process.sleep(Duration::from_millis(500))
            }
            Err(error) => return Err(error.into()),
        }
    }
}

/// Gives the text that it had echoed in each round.
pub fn client(adapter: Adapter, linux_guid: u64) -> Result<Vec<String>> {
    let (mut connection, mut session) = dial(&adapter, linux_guid)?;
    let texts: Vec<_> = (0..PINGS).map(ping_text).collect();
    for text in &texts {
        session.region.write(SOURCE.start, text.as_bytes())?;
        for part in [SOURCE, SINK] {
            session.advertise(part)?;
            session.advert()?;
        }
        ensure!(session.read(SINK)? == session.read(SOURCE)?, "the echo differs");
    }
    connection.disconnect()?;
    ensure!(connection.wait_until_ended(Some(LIMIT))?);
    Ok(texts)
}
