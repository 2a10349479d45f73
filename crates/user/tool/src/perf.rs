//! `ribs perf`.
//!
//! The data moves in rounds, each of which fills a buffer once. Only the RDMA is timed: between
//! rounds, both sides check every byte and lay out new ones.

use std::{ops::Range, time::Duration};

use clap::value_parser;
use ribs_user::{
    Connection, Error, Incoming,
    ibbus::{
        upper::{ListenRequest, RejectReason},
        verbs::{Operation, QpKind, Remote, SendFlags, SendRequest},
    },
    system::System,
};
use ribs_wire::{Gid, Guid};
use serde_json::{Value, json};
use zerocopy::{
    FromBytes, Immutable, IntoBytes,
    big_endian::{U32, U64},
};

use crate::{
    adapters::{Adapters, Name, Port},
    console::Console,
    endpoint::{self, DEPTH, Endpoint, Plan, pattern, succeeded},
    failure::{Context, Exit, Result, ensure},
    spelling, text,
};

/// In the locally administered range (IBA A3.2.3.3). The last byte is the protocol's version.
const SERVICE_ID: u64 = u64::from_be_bytes(*b"\x02ribspf\x01");
/// Of a round, and so of a message.
const MAX_BYTES: u32 = 4 << 20;
/// The server gives up on a client that says nothing for this long.
const SILENCE_LIMIT: Duration = Duration::from_secs(120);

/// The places in each side's memory.
const OUTBOX: Range<usize> = 0..size_of::<Message>();
const INBOX: Range<usize> = 64..64 + size_of::<Message>();
const DATA: usize = 4096;

#[derive(clap::Args)]
pub struct Arguments {
    /// The server's port GUID. Without it, be the server: wait for one client, and serve it
    #[arg(value_name = "GUID", value_parser = spelling::guid)]
    pub server: Option<Guid>,
    /// As the server, fail if no client has come after this long [default: wait until Ctrl+C]
    #[arg(long, value_name = "SECONDS", conflicts_with = "server")]
    pub time: Option<u32>,
    /// The size of each RDMA write and read
    #[arg(long, value_name = "BYTES", default_value_t = 65536, requires = "server")]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(MAX_BYTES)))]
    size: u32,
    /// How many writes, reads and round trips to make
    #[arg(long, value_name = "N", default_value_t = 500, requires = "server")]
    #[arg(value_parser = value_parser!(u32).range(1..=10_000_000))]
    count: u32,
    /// The partition
    #[arg(long, default_value = "0xffff", requires = "server", value_parser = spelling::pkey)]
    pkey: u16,
}

/// The private data: the client gives the length of its rounds, and the server where they go.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Buffer {
    address: U64,
    key: U32,
    length: U32,
}

/// The client sends one, and the server sends it back.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Message {
    kind: U32,
    length: U32,
    seed: U64,
}

impl Message {
    const ECHO: u32 = 1;
    /// The buffer should hold `length` bytes of the seed's pattern. The server replaces them with
    /// that of its complement.
    const WRITTEN: u32 = 2;
    const DONE: u32 = 3;
    /// In place of the echo of `WRITTEN`.
    const WRONG: u32 = 4;

    fn new(kind: u32, length: usize, seed: u64) -> Self {
        Self { kind: kind.into(), length: (length as u32).into(), seed: seed.into() }
    }
}

pub fn run(arguments: &Arguments, adapters: &Adapters, console: &mut Console) -> Result<Exit> {
    match arguments.server {
        Some(server) => {
            let port = adapters.best_port(console)?;
            let client = Client::connect(arguments, &*adapters.system, &port, server)?;
            client.measure(arguments, console)?;
        }
        None => listen(arguments.time, adapters, console)?,
    }
    Ok(Exit::Success)
}

fn send(end: &mut Endpoint, message: Message) -> Result {
    end.memory.write(OUTBOX.start, message.as_bytes())?;
    end.post(Operation::SEND, OUTBOX, Remote::default())
}

/// Takes the message that has come, and makes room for the next.
fn take(end: &mut Endpoint) -> Result<Message> {
    let mut message = Message::new(0, 0, 0);
    end.memory.read(INBOX.start, message.as_mut_bytes())?;
    end.post_receive(INBOX).map(|()| message)
}

fn listen(seconds: Option<u32>, adapters: &Adapters, console: &mut Console) -> Result {
    let best = adapters.best_port(console)?;
    best.active()?;
    endpoint::check_rights(&best)?;
    let names_port = matches!(adapters.choice.adapter, Some(Name::Guid(it)) if it == best.guid);
    let port = if names_port || adapters.choice.port.is_some() { best.number } else { 0 };
    let request =
        ListenRequest { service_id: SERVICE_ID, port, pkey: 0, kind: QpKind::RC, backlog: 1 };
    let listener =
        best.adapter.listen(&request).context("cannot listen; does another server run?")?;
    console.complain(format_args!(
        "Waiting for a client. On its machine, run: ribs perf {}",
        best.guid
    ));

    let incoming = listener.next(seconds.map(|seconds| Duration::from_secs(seconds.into())))?;
    let incoming = incoming.ok_or_else(|| Exit::Failed.because("no client came in time"))?;
    drop(listener);
    let path = incoming.info().qp.path;
    let port = Port { number: path.port, guid: Gid(path.sgid).guid(), ..best };
    let client = Gid(path.dgid).guid();
    let checked = serve(&port, incoming);
    let checked = checked.context(format_args!("serving port {client}"))?;
    console.report(
        &json!({ "client": client.to_string(), "verified_bytes": checked }),
        format_args!("Served port {client}; all {checked} bytes that it wrote were right."),
    );
    Ok(())
}

/// Returns how many bytes it has checked.
fn serve(port: &Port, incoming: Incoming) -> Result<u64> {
    let asked =
        Buffer::read_from_prefix(incoming.private_data()).map_or(0, |(it, _)| it.length.get());
    ensure((1..=MAX_BYTES).contains(&asked), format_args!("it asks for {asked} bytes"))?;
    let plan = Plan::connected(incoming.info().pkey_index, DATA + asked as usize);
    let (mut end, qp) = Endpoint::new(port, plan)?;
    end.post_receive(INBOX)?;
    let Remote { address, key } = end.memory.info().remote(DATA as u64);
    let buffer = Buffer { address: address.into(), key: key.into(), length: asked.into() };
    let mut connection = incoming.accept(qp, &endpoint::offer(buffer.as_bytes()))?;
    connection.wait_until_established()?;

    let mut checked = 0;
    loop {
        let mut message = await_message(&mut end, &mut connection)?;
        let (length, seed) = (message.length.get() as usize, message.seed.get());
        ensure(length <= asked as usize, "it names more bytes than it asked for")?;
        let mut verdict = Ok(());
        if message.kind == Message::WRITTEN {
            verdict = end.check(DATA, &pattern(seed, length));
            end.memory.write(DATA, &pattern(!seed, length))?;
            checked += length as u64;
        }
        if verdict.is_err() {
            message.kind = Message::WRONG.into();
        }
        send(&mut end, message)?;
        if verdict.is_err() || message.kind == Message::DONE {
            // The client disconnects once it has the answer.
            connection.wait_until_ended(Some(SILENCE_LIMIT))?;
            return verdict.map(|()| checked);
        }
    }
}

fn await_message(end: &mut Endpoint, connection: &mut Connection) -> Result<Message> {
    let mut seconds = 0;
    loop {
        match end.next(Duration::from_secs(1))?.map(succeeded).transpose()? {
            Some(completion) if completion.operation.is_receive() => return take(end),
            Some(_) => continue,
            None => seconds += 1,
        }
        ensure(!connection.wait_until_ended(Some(Duration::ZERO))?, "it left before the end")?;
        ensure(seconds < SILENCE_LIMIT.as_secs(), "it has fallen silent")?;
    }
}

struct Client<'a> {
    system: &'a dyn System,
    _connection: Connection,
    end: Endpoint,
    remote: Remote,
    size: usize,
    /// Messages in a round.
    slots: usize,
    heading: String,
}

impl<'a> Client<'a> {
    fn connect(
        arguments: &Arguments,
        system: &'a dyn System,
        port: &Port,
        server: Guid,
    ) -> Result<Self> {
        let &Arguments { size, pkey, .. } = arguments;
        port.active()?;
        endpoint::check_rights(port)?;
        let entry = port.adapter.find_pkey(port.number, pkey);
        let entry = entry.context(format_args!("{port} has no P_Key {}", text::pkey(pkey)))?;
        let path = endpoint::path(port, entry.pkey, server)?;
        let (size, slots) = (size as usize, DEPTH.min((MAX_BYTES / size) as usize));
        let (mut end, qp) = Endpoint::new(port, Plan::connected(entry.index, DATA + size * slots))?;
        end.post_receive(INBOX)?;

        let wish = Buffer { length: ((size * slots) as u32).into(), ..Buffer::default() };
        let mut connection = endpoint::dial(qp, path, SERVICE_ID, wish.as_bytes())?;
        let reply = connection.wait_until_established();
        ensure(
            !matches!(reply, Err(Error::Rejected(RejectReason::INVALID_SERVICE_ID, _))),
            format_args!("no `ribs perf` waits for a client on port {server}"),
        )?;
        let reply = reply.context(format_args!("cannot connect to port {server}"))?;
        let buffer = Buffer::read_from_prefix(reply).map(|(buffer, _)| buffer).unwrap_or_default();
        let remote = Remote { address: buffer.address.get(), key: buffer.key.get() };
        let (rate, mtu) = (text::rate(path.address.rate), path.mtu);
        let heading = format!("From {port} to port {server}, on a path of {rate} with MTU {mtu}");
        Ok(Self { system, _connection: connection, end, remote, size, slots, heading })
    }

    fn call(&mut self, message: Message) -> Result {
        send(&mut self.end, message)?;
        // The send's and the receive's, in either order.
        self.end.success()?;
        self.end.success()?;
        let answer = take(&mut self.end)?;
        ensure(answer.kind != Message::WRONG, "the data that reached the server is wrong")?;
        ensure(answer == message, "the server's answer is wrong")
    }

    /// Moves the first `count` slots, and returns how long that took.
    fn transfer(&mut self, operation: Operation, count: usize) -> Result<Duration> {
        let offsets = (0..count).map(|slot| slot * self.size);
        let segments =
            offsets.clone().map(|at| self.end.memory.segment(DATA + at..DATA + at + self.size));
        let segments = segments.collect::<Result<Vec<_>, _>>()?;
        let request = |(offset, segment)| SendRequest {
            remote: Remote {
                address: self.remote.address.wrapping_add(offset as u64),
                ..self.remote
            },
            flags: if offset == (count - 1) * self.size {
                SendFlags::SIGNALED
            } else {
                SendFlags::default()
            },
            ..SendRequest::new(0, operation, segment)
        };
        let requests: Vec<_> = offsets.zip(segments.chunks(1)).map(request).collect();
        let start = self.system.now();
        self.end.post_all(&requests)?;
        self.end.success()?;
        Ok(self.system.now().saturating_sub(start))
    }

    fn measure(mut self, arguments: &Arguments, console: &mut Console) -> Result {
        let count = arguments.count as usize;
        let (mut writing, mut reading) = (Duration::ZERO, Duration::ZERO);
        for first in (0..count).step_by(self.slots) {
            let (seed, slots) = (first as u64, self.slots.min(count - first));
            let length = slots * self.size;
            self.end.memory.write(DATA, &pattern(seed, length))?;
            writing += self.transfer(Operation::RDMA_WRITE, slots).context("writing")?;
            self.call(Message::new(Message::WRITTEN, length, seed)).context("writing")?;
            reading += self.transfer(Operation::RDMA_READ, slots).context("reading")?;
            self.end.check(DATA, &pattern(!seed, length)).context("reading")?;
        }
        let mut trips = Vec::with_capacity(count);
        for seed in 0..count {
            let start = self.system.now();
            self.call(Message::new(Message::ECHO, 0, seed as u64)).context("sending")?;
            trips.push(self.system.now().saturating_sub(start));
        }
        self.call(Message::new(Message::DONE, 0, 0))?;

        let (size, bytes) = (self.size, count as u64 * self.size as u64);
        let mut text = format!("{}\n", self.heading);
        let mut bandwidth = |name: &str, time: Duration| {
            let speed = (!time.is_zero()).then(|| bytes as f64 / time.as_secs_f64() / 1e6);
            let shown = speed.map_or("too fast for the clock".into(), |it| format!("{it:.1} MB/s"));
            text += &format!("{name:11} {count} x {size} bytes: {shown}\n");
            json!({ "seconds": time.as_secs_f64(), "megabytes_per_second": speed })
        };
        let (write, read) = (bandwidth("RDMA write", writing), bandwidth("RDMA read", reading));
        trips.sort_unstable();
        let places =
            [("min", 0), ("median", count / 2), ("p99", count * 99 / 100), ("max", count - 1)];
        let latencies = places.map(|(name, place)| (name, trips[place].as_nanos() as f64 / 2000.0));
        let shown = latencies.map(|(name, micros)| format!("{name} {micros:.2}")).join(", ");
        text += &format!(
            "Send        {count} x {} bytes, half a round trip: {shown} us\n",
            OUTBOX.len()
        );
        let value = json!({
            "size": size, "count": count, "write": write, "read": read,
            "latency_microseconds": Value::from_iter(latencies), "verified_bytes": 2 * bytes,
        });
        console.report(&value, text + "Every byte was verified.");
        Ok(())
    }
}
