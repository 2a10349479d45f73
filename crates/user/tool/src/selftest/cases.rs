//! What `ribs selftest` does on an Active port. Each case makes its own objects.

use std::time::Duration;

use ribs_user::{
    Connection, Error, Incoming, Qp, Status,
    ibbus::{
        upper::{
            Group, GroupRequest, JoinState, ListenRequest, MadRequest, PkeyEntry, RejectReason,
        },
        verbs::{
            Access, AddressVector, Arm, Capabilities, CompletionStatus, Datagram, GRH_SIZE,
            Operation, QpChange, QpKind, QpState, SendFlags, SendRequest,
        },
    },
};
use ribs_wire::{
    Gid, lid, pkey, qp,
    smp::{NodeInfo, Smp},
};
use zerocopy::{FromBytes, IntoBytes};

use super::Shortfall;
use crate::{
    adapters::{PATIENCE, Port},
    endpoint::{self, Endpoint, Plan, compare, pattern},
    failure::{self, Context, Exit, ensure},
};

type Result<T = ()> = failure::Result<T, Shortfall>;
type Case = fn(&Port) -> Result;

/// The case that can pass on a port that carries no traffic.
pub const WITHOUT_VERBS: &str = "management datagram";

pub const ALL: [(&str, Case); 13] = [
    ("path record", path_record),
    ("connect and disconnect", connect_and_disconnect),
    ("reject", reject),
    ("send", |port| send(port, false)),
    ("shared receive queue", |port| send(port, true)),
    ("RDMA write and read", write_and_read),
    ("atomics", atomics),
    ("completion event", completion_event),
    ("remote access is checked", remote_access),
    ("registered memory", registered_memory),
    ("datagram", datagram),
    ("multicast", multicast),
    (WITHOUT_VERBS, management_datagram),
];

/// Several packets and pages, and a whole number of neither.
const LENGTH: usize = 20_001;
/// The least that any path carries.
const DATAGRAM_LENGTH: usize = 256;
const QKEY: u32 = 0x7269_6273;
/// For what the port sends to itself.
const WAIT: Option<Duration> = Some(Duration::from_secs(10));

fn skip(reason: impl ToString) -> Result {
    Err(Shortfall::Skipped(reason.to_string()))
}

fn require(port: &Port, capability: Capabilities, name: &str) -> Result {
    let has_it = port.adapter.attributes().capabilities.contains(capability);
    if has_it { Ok(()) } else { skip(format_args!("the adapter has no {name}")) }
}

/// A limited member cannot talk even to itself.
fn partition(port: &Port) -> Result<PkeyEntry> {
    let entry = port.adapter.find_pkey(port.number, pkey::DEFAULT).ok();
    let full = entry.filter(|entry| entry.pkey == pkey::DEFAULT);
    full.ok_or_else(|| {
        Shortfall::Skipped("the port is no full member of the default partition".into())
    })
}

fn path_record(port: &Port) -> Result {
    let dlid = endpoint::path(port, partition(port)?.pkey, port.guid)?.address.dlid;
    Ok(ensure(
        port.info()?.has_lid(dlid),
        format_args!("the path to the port leads to LID {dlid}"),
    )?)
}

/// A request from the port to itself, with `question` as its private data.
fn request(port: &Port, question: &[u8]) -> Result<(Endpoint, Connection, Incoming)> {
    let entry = partition(port)?;
    let (end, qp) = Endpoint::new(port, Plan::connected(entry.index, LENGTH))?;
    // Locally administered, and not that of a test which runs beside this one.
    let service_id = u64::from_be_bytes(*b"\x02ribs\0\0\0") | u64::from(qp.info().number);
    let wish =
        ListenRequest { service_id, port: port.number, pkey: 0, kind: QpKind::RC, backlog: 1 };
    let listener = port.adapter.listen(&wish).context("cannot listen")?;
    let path = endpoint::path(port, entry.pkey, port.guid)?;
    let connection = endpoint::dial(qp, path, service_id, question)?;
    let incoming = listener.next(WAIT)?;
    let incoming = incoming.ok_or_else(|| Exit::Failed.because("the request did not arrive"))?;
    begins_with(incoming.private_data(), question).context("the request's private data")?;
    Ok((end, connection, incoming))
}

fn begins_with(found: &[u8], expected: &[u8]) -> failure::Result {
    compare(&found[..found.len().min(expected.len())], expected)
}

struct Pair {
    connections: [Connection; 2],
    near: Endpoint,
    far: Endpoint,
}

impl Pair {
    fn new(port: &Port, has_srq: bool) -> Result<Self> {
        let (near, mut dialled, incoming) = request(port, &pattern(1, 92))?;
        let plan = Plan { has_srq, ..Plan::connected(incoming.info().pkey_index, LENGTH) };
        let ((far, qp), answer) = (Endpoint::new(port, plan)?, pattern(2, 196));
        let mut accepted =
            incoming.accept(qp, &endpoint::offer(&answer)).context("cannot accept")?;
        let reply = dialled.wait_until_established().context("cannot connect")?;
        begins_with(reply, &answer).context("the reply's private data")?;
        accepted.wait_until_established().context("cannot connect")?;
        Ok(Self { connections: [dialled, accepted], near, far })
    }

    /// Between the starts of the two memories.
    fn transfer(&mut self, operation: Operation) -> Result {
        self.near.post(operation, 0..LENGTH, self.far.memory.info().remote(0))?;
        self.near.success()?;
        Ok(())
    }
}

fn connect_and_disconnect(port: &Port) -> Result {
    let mut pair = Pair::new(port, false)?;
    pair.connections[0].disconnect()?;
    for connection in &mut pair.connections {
        ensure(connection.wait_until_ended(WAIT)?, "the connection did not end")?;
    }
    Ok(())
}

fn reject(port: &Port) -> Result {
    let ((_end, mut connection, incoming), excuse) = (request(port, &[])?, pattern(3, 148));
    incoming.reject(RejectReason::CONSUMER, &excuse)?;
    match connection.wait_until_established() {
        Err(Error::Rejected(RejectReason::CONSUMER, data)) => Ok(begins_with(&data, &excuse)?),
        Err(error) => Err(error.into()),
        Ok(_) => Err(Exit::Failed.because("the connection was established").into()),
    }
}

fn send(port: &Port, has_srq: bool) -> Result {
    if has_srq {
        require(port, Capabilities::SRQ, "shared receive queues")?;
    }
    let (mut pair, data) = (Pair::new(port, has_srq)?, pattern(4, LENGTH));
    pair.near.memory.write(0, &data)?;
    pair.far.post_receive(0..LENGTH)?;
    pair.transfer(Operation::SEND)?;
    let length = pair.far.success()?.length as usize;
    ensure(length == LENGTH, format_args!("{length} of {LENGTH} bytes arrived"))?;
    Ok(pair.far.check(0, &data)?)
}

fn write_and_read(port: &Port) -> Result {
    let (mut pair, [written, read]) =
        (Pair::new(port, false)?, [5, 6].map(|it| pattern(it, LENGTH)));
    pair.near.memory.write(0, &written)?;
    pair.transfer(Operation::RDMA_WRITE)?;
    pair.far.check(0, &written).context("the write")?;
    pair.far.memory.write(0, &read)?;
    pair.transfer(Operation::RDMA_READ)?;
    Ok(pair.near.check(0, &read).context("the read")?)
}

fn atomics(port: &Port) -> Result {
    require(port, Capabilities::ATOMICS, "atomics")?;
    let Pair { near, far, .. } = &mut Pair::new(port, false)?;
    let (segments, remote) = ([near.memory.segment(0..8)?], far.memory.info().remote(0));
    far.memory.write(0, 40u64.as_bytes())?;
    for (operation, compare, operand, before, after) in [
        (Operation::FETCH_ADD, 0, 2, 40u64, 42u64),
        (Operation::COMPARE_SWAP, 41, 7, 42, 42),
        (Operation::COMPARE_SWAP, 42, 7, 42, 7),
    ] {
        let request = SendRequest::new(0, operation, &segments);
        near.post_all(&[SendRequest { remote, compare, operand, ..request }])?;
        near.success()?;
        near.check(0, before.as_bytes()).context("the old value")?;
        far.check(0, after.as_bytes()).context("the new value")?;
    }
    Ok(())
}

fn completion_event(port: &Port) -> Result {
    let mut pair = Pair::new(port, false)?;
    pair.far.post_receive(0..LENGTH)?;
    pair.far.cq.arm(Arm::NEXT)?;
    ensure(!pair.far.cq.wait(Some(Duration::ZERO))?, "the event came before the completion")?;
    pair.transfer(Operation::SEND)?;
    Ok(ensure(pair.far.cq.wait(WAIT)?, "the event did not come")?)
}

fn remote_access(port: &Port) -> Result {
    let Pair { near, far, .. } = &mut Pair::new(port, false)?;
    let read_only = far.pd.allocate(LENGTH, Access::REMOTE_READ)?;
    near.memory.write(0, &pattern(7, LENGTH))?;
    near.post(Operation::RDMA_WRITE, 0..LENGTH, read_only.info().remote(0))?;
    let status = near.completion()?.status;
    let is_refused = status == CompletionStatus::REMOTE_ACCESS;
    ensure(is_refused, format_args!("a write to a read-only region ended as {status:?}"))?;
    let mut after = vec![1; LENGTH];
    read_only.read(0, &mut after)?;
    Ok(compare(&after, &vec![0; LENGTH]).context("the read-only region")?)
}

fn registered_memory(port: &Port) -> Result {
    let (Pair { near, far, .. }, data) = (&mut Pair::new(port, false)?, pattern(8, LENGTH));
    let source = match near.pd.register(data.clone(), Access::default()) {
        Err(bounces @ Error::Status(Status::WOULD_BOUNCE)) => return skip(bounces),
        source => source.context("cannot register memory")?,
    };
    let target = far.pd.register(vec![0; LENGTH], Access::LOCAL_WRITE | Access::REMOTE_WRITE)?;
    let (segments, remote) = ([source.segment(0..LENGTH)?], target.info().remote(0));
    near.post_all(&[SendRequest {
        remote,
        ..SendRequest::new(0, Operation::RDMA_WRITE, &segments)
    }])?;
    near.success()?;
    Ok(compare(&target.into_memory().unwrap_or_default(), &data)?)
}

/// One that is ready to send.
fn datagram_endpoint(port: &Port) -> Result<(Endpoint, Qp)> {
    let (pkey_index, qkey) = (partition(port)?.index, QKEY);
    let plan = Plan { kind: QpKind::UD, pkey_index, qkey, bytes: LENGTH, has_srq: false };
    let (end, qp) = Endpoint::new(port, plan)?;
    for state in [QpState::READY_TO_RECEIVE, QpState::READY_TO_SEND] {
        qp.modify(&QpChange { state, pkey_index, qkey })?;
    }
    Ok((end, qp))
}

/// Sends from a new QP, and checks what `far` gets.
fn exchange(port: &Port, far: &mut Endpoint, to: &AddressVector, qpn: u32) -> Result {
    let ((mut near, _qp), data) = (datagram_endpoint(port)?, pattern(9, DATAGRAM_LENGTH));
    far.post_receive(0..GRH_SIZE + data.len())?;
    near.memory.write(0, &data)?;
    let (address, segments) = (&near.pd.make_address(to)?, [near.memory.segment(0..data.len())?]);
    let (segments, flags) = (segments[..].into(), SendFlags::SIGNALED);
    let datagram = Datagram { id: 0, segments, address, qpn, qkey: QKEY, flags, immediate: 0 };
    near.sends.post_datagrams(&[datagram]).status.ok()?;
    near.success()?;
    let received = far.cq.next(WAIT)?;
    endpoint::succeeded(received.ok_or_else(|| Exit::Failed.because("it did not arrive"))?)?;
    Ok(far.check(GRH_SIZE, &data)?)
}

fn datagram(port: &Port) -> Result {
    let (mut far, qp) = datagram_endpoint(port)?;
    exchange(
        port,
        &mut far,
        &endpoint::path(port, pkey::DEFAULT, port.guid)?.address,
        qp.info().number,
    )
}

fn multicast(port: &Port) -> Result {
    let (mut far, qp) = datagram_endpoint(port)?;
    let like = Group { path: endpoint::path(port, pkey::DEFAULT, port.guid)?, qkey: QKEY };
    // A transient, link-local group that no other port or test has.
    let prefix = 0xff12_7262_0000_0000 | u64::from(qp.info().number);
    let Gid(mgid) = Gid::new(prefix, port.guid);
    let request = GroupRequest {
        port: port.number,
        pkey: pkey::DEFAULT,
        mgid,
        patience: PATIENCE,
        join_state: JoinState::FULL,
        create_like: Some(&like),
    };
    let membership = port.adapter.join(&request).context("cannot create a group")?;
    let address = membership.group().path.address;
    qp.attach(&mgid, address.dlid).context("cannot attach a QP")?;
    exchange(port, &mut far, &address, qp::MULTICAST)?;
    Ok(qp.detach(&mgid, address.dlid).context("cannot detach the QP")?)
}

fn management_datagram(port: &Port) -> Result {
    if !port.adapter.is_administrator() {
        return skip(Status::ACCESS_DENIED);
    }
    let request = Smp::get::<NodeInfo>(0).directed(&[]).ok_or(Status::INVALID_PARAMETER)?;
    let address = AddressVector { port: port.number, dlid: lid::PERMISSIVE, ..Default::default() };
    let request =
        MadRequest { mad: request.as_bytes().into(), address, qpn: 0, patience: PATIENCE };
    let response = Smp::read_from_bytes(&port.adapter.mads()?.call(&request)?).ok();
    let guid = response.map(|smp| smp.attribute::<NodeInfo>().port_guid());
    Ok(ensure(guid == Some(port.guid), "the port's agent gives another GUID")?)
}
