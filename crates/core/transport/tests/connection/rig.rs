use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use ribs_transport::{
    Access, Action, Atomic, Connection, Error, Remote, Request, Requester, RequesterConfig,
    Responder, ResponderConfig, Target, is_response,
};
use ribs_wire::{
    Mtu,
    header::Service,
    packet::{MAX_PACKET, MAX_PAYLOAD, Packet},
};

pub const MTU: u32 = 256;
pub const MEMORY: usize = 0x1_0000;
pub const RKEY: u32 = 0x1234;
pub const CONFIG: RequesterConfig =
    RequesterConfig { ack_timeout: 6, retry_count: 7, rnr_retry: 7, depth: 2 };
/// Each direction carries one packet a tick.
const TICK: Duration = Duration::from_micros(1);

pub fn at(address: u64) -> Remote {
    Remote { address, rkey: RKEY }
}

pub fn request(action: Action, length: u32) -> Request {
    Request { action, length, solicited: false, fence: false }
}

pub fn send(length: u32) -> Request {
    request(Action::Send { immediate: None }, length)
}

pub fn pattern(seed: usize, length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251 + seed * 7) as u8).collect()
}

/// What a receive completed with: its data, which a write leaves empty, its length and immediate.
pub type Received = Result<(Vec<u8>, u32, Option<u32>), Error>;

pub struct Host {
    pub memory: Vec<u8>,
    /// The sizes of the receives that are posted.
    pub posted: VecDeque<usize>,
    pub received: Vec<Received>,
    pub is_registered: bool,
    scattered: Vec<u8>,
    immediate: Option<u32>,
    is_write: bool,
}

impl Host {
    fn region(&mut self, at: Remote, length: usize) -> Option<&mut [u8]> {
        let region = self.memory.get_mut(at.address as usize..)?.get_mut(..length);
        region.filter(|_| at.rkey == RKEY && self.is_registered)
    }
}

impl Target for Host {
    type Receive = usize;

    fn take_receive(&mut self) -> Option<usize> {
        self.posted.pop_front()
    }

    fn scatter(&mut self, &size: &usize, offset: u32, data: &[u8]) -> Result<(), Error> {
        self.scattered.truncate(offset as usize);
        self.scattered.extend(data);
        match size {
            0 => Err(Error::LocalProtection),
            _ if self.scattered.len() > size => Err(Error::LocalLength),
            _ => Ok(()),
        }
    }

    fn complete(&mut self, _: usize, result: Result<u32, Error>) {
        let data = if self.is_write { vec![] } else { self.scattered.clone() };
        self.received.push(result.map(|length| (data, length, self.immediate)));
    }

    fn permits(&mut self, at: Remote, length: u32, _: Access) -> bool {
        self.region(at, length as usize).is_some()
    }

    fn read(&mut self, at: Remote, data: &mut [u8]) -> bool {
        self.region(at, data.len()).map(|region| data.copy_from_slice(region)).is_some()
    }

    fn write(&mut self, at: Remote, data: &[u8]) -> bool {
        self.region(at, data.len()).map(|region| region.copy_from_slice(data)).is_some()
    }

    fn atomic(&mut self, at: Remote, operation: Atomic) -> Option<u64> {
        let word = self.region(at, 8)?.first_chunk_mut()?;
        let original = u64::from_be_bytes(*word);
        *word = operation.apply(original).to_be_bytes();
        Some(original)
    }
}

/// Says after how many ticks each copy of a packet arrives, and may change the packet.
pub type Link = Box<dyn FnMut(&mut Packet<'_>) -> Vec<u32>>;

pub struct Rig {
    pub now: Duration,
    pub requester: Requester<usize>,
    pub responder: Responder<usize>,
    pub host: Host,
    pub link: Link,
    /// Each request's buffer. One that is too short stands for a bad key.
    pub buffers: Vec<Vec<u8>>,
    pub results: Vec<Result<(), Error>>,
    pub packets_sent: usize,
    in_flight: BTreeMap<(Duration, usize, usize), Vec<u8>>,
}

impl Rig {
    pub fn new(service: Service, config: RequesterConfig, psn: u32) -> Self {
        let connection = Connection::new(service, Mtu::B256).unwrap();
        let responder = ResponderConfig { min_rnr_timer: 5, depth: CONFIG.depth };
        Self {
            now: Duration::ZERO,
            requester: Requester::new(connection, config, psn, 64).unwrap(),
            responder: Responder::new(connection, responder, psn).unwrap(),
            host: Host {
                memory: pattern(99, MEMORY),
                posted: VecDeque::new(),
                received: Vec::new(),
                is_registered: true,
                scattered: Vec::new(),
                immediate: None,
                is_write: false,
            },
            link: Box::new(|_| vec![3]),
            buffers: Vec::new(),
            results: Vec::new(),
            packets_sent: 0,
            in_flight: BTreeMap::new(),
        }
    }

    pub fn reliable() -> Self {
        Self::new(Service::RC, CONFIG, 0)
    }

    pub fn post(&mut self, request: Request) {
        self.requester.post(self.buffers.len(), Ok(request)).unwrap();
        self.buffers.push(pattern(self.buffers.len(), request.length as usize));
    }

    /// Until every request has ended and the link is empty.
    pub fn finish(&mut self) -> &[Result<(), Error>] {
        while !self.requester.is_drained() || !self.in_flight.is_empty() {
            self.tick();
            assert!(self.now < Duration::from_secs(1), "stuck: {:#?}", self.requester);
        }
        &self.results
    }

    pub fn tick(&mut self) {
        self.now += TICK;
        while let Some(entry) = self.in_flight.first_entry().filter(|it| it.key().0 <= self.now) {
            let bytes = entry.remove();
            self.deliver(&Packet::parse(&bytes).unwrap());
        }
        let buffer = &mut [0; MAX_PAYLOAD];
        let packet = self.requester.poll(self.now, buffer, |&index, offset, data| {
            data.copy_from_slice(part(&mut self.buffers[index], offset, data.len())?);
            Ok(())
        });
        self.transmit(packet);
        let packet = self.responder.poll(buffer, &mut self.host);
        self.transmit(packet);
        while let Some((index, result)) = self.requester.poll_completion() {
            assert_eq!(index, self.results.len());
            self.results.push(result);
        }
    }

    pub fn deliver(&mut self, packet: &Packet<'_>) {
        let opcode = packet.bth.opcode();
        if is_response(opcode) {
            self.requester.receive(self.now, packet, |&index, offset, data| {
                part(&mut self.buffers[index], offset, data.len())?.copy_from_slice(data);
                Ok(())
            });
        } else {
            self.host.immediate = opcode.has_immediate().then(|| packet.immediate.value());
            self.host.is_write = opcode.operation() >= ribs_wire::header::Operation::WRITE_FIRST;
            self.responder.receive(packet, &mut self.host);
        }
    }

    fn transmit(&mut self, packet: Option<Packet<'_>>) {
        let Some(mut packet) = packet else { return };
        self.packets_sent += 1;
        for (copy, ticks) in (self.link)(&mut packet).into_iter().enumerate() {
            let bytes = packet.emit(&mut [0; MAX_PACKET]).unwrap().to_vec();
            self.in_flight.insert((self.now + TICK * ticks, self.packets_sent, copy), bytes);
        }
    }
}

fn part(buffer: &mut [u8], offset: u32, length: usize) -> Result<&mut [u8], Error> {
    buffer.get_mut(offset as usize..offset as usize + length).ok_or(Error::LocalProtection)
}
