//! A client on a socket pair, with the HCA model as the function. Its numbers are the protocol's.

use std::{
    io::{IoSlice, Read},
    mem::MaybeUninit,
    os::unix::fs::FileExt,
    time::Duration,
};

use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};
use ribs_sim_base::{Clock, Trace};
use ribs_sim_fabric::{Fabric, Topology};
use ribs_sim_hca::{Config, Hca, Model};
use rustix::{
    event::EventfdFlags,
    net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags},
};

use super::*;

const CONFIG: u32 = 7;
const MSI_X_TABLE: u32 = 0x8_2000;

struct Client {
    socket: UnixStream,
    server: VfioUser,
    card: Hca,
    clock: Clock,
}

impl Client {
    fn new() -> Self {
        let clock = Clock::default();
        let ca = Model::Lx.ca("card");
        let (trace, topology) = (Trace::new(&clock), Topology::one_switch(&[ca]).unwrap());
        let mut fabric = Fabric::new(&clock, &trace, &topology, None);
        let config = Config::new(topology.cas().next().unwrap());
        let card = Hca::new(config, &clock, &trace, &mut fabric);
        let (socket, served) = UnixStream::pair().unwrap();
        socket.set_nonblocking(true).unwrap();
        Self { socket, server: VfioUser::new(Socket::Connected(served)), card, clock }
    }

    fn send(&mut self, command: u32, flags: u32, body: &[u32], files: &[&File]) -> Result<()> {
        let header = [command << 16 | 0x1234, 16 + size_of_val(body) as u32, flags, 0];
        let files: Vec<_> = files.iter().map(|file| file.as_fd()).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let parts = [header.as_bytes(), body.as_bytes()].map(IoSlice::new);
        rustix::net::sendmsg(&self.socket, &parts, &mut control, SendFlags::empty()).unwrap();
        self.server.serve(&mut self.card).and_then(|()| self.server.resume())
    }

    /// Gives the reply's body, or its error number.
    fn ask(&mut self, command: u32, body: &[u32], files: &[&File]) -> Result<Vec<u32>, u32> {
        self.send(command, 0, body, files).unwrap();
        let mut reply = [0u32; 64];
        let length = self.socket.read(reply.as_mut_bytes()).unwrap();
        assert_eq!(reply[..2], [command << 16 | 0x1234, length as u32]);
        match reply[2] {
            1 => Ok(reply[4..length.div_ceil(4)].into()),
            flags => {
                assert_eq!(flags, 0x21);
                Err(reply[3])
            }
        }
    }

    fn read(&mut self, region: u32, offset: u32) -> u32 {
        self.ask(9, &[offset, 0, region, 4], &[]).unwrap()[4]
    }

    /// A posted write. A reply to it would fail the next question.
    fn write(&mut self, region: u32, offset: u32, value: u32) {
        self.send(10, 0x10, &[offset, 0, region, 4, value], &[]).unwrap();
    }

    fn connect(&mut self, kind: u32, vector: u32) -> File {
        let eventfd = rustix::event::eventfd(0, EventfdFlags::NONBLOCK).unwrap().into();
        self.ask(8, &[20, 0x24, kind, vector, 1], &[&eventfd]).unwrap();
        eventfd
    }

    fn enable_msi_x(&mut self) {
        self.write(CONFIG, 0x84, 1 << 31);
        self.write(CONFIG, 0x04, 6);
    }

    /// Sends the message that the card's table has for a vector, unless it is masked.
    fn raise(&mut self, vector: u32) {
        let [low, high, data, mask] =
            [0, 4, 8, 12].map(|it| self.read(0, MSI_X_TABLE + 16 * vector + it));
        if mask == 0 {
            self.server.send_message(u64::from(high) << 32 | u64::from(low), data);
        }
    }
}

fn signals(mut eventfd: &File) -> u64 {
    let mut count = 0u64;
    eventfd.read(count.as_mut_bytes()).map_or(0, |_| count)
}

#[test]
fn the_function_is_described() {
    let mut client = Client::new();
    let version = client.ask(1, &[0], &[]).unwrap();
    assert!(version.as_bytes().starts_with(b"\0\0\0\0{\"capabilities\":{"));
    assert_eq!(client.ask(4, &[16, 0, 0, 0], &[]).unwrap(), [16, 3, 9, 5]);
    client.write(CONFIG, 0x10, 0xfe00_0000);
    let sizes = [0, 1, 2, 3, 4, 5, 6, 7, 8]
        .map(|index| client.ask(5, &[32, 0, index, 0, 0, 0, 0, 0], &[]).unwrap()[4]);
    assert_eq!(sizes, [1 << 20, 0, 8 << 20, 0, 0, 0, 0, 4096, 0]);
    assert_eq!([0, 0x10].map(|offset| client.read(CONFIG, offset)), [0x6274_15b3, 0xfe00_0004]);
    let counts = [0, 1, 2, 3, 4].map(|kind| client.ask(7, &[16, 0, kind, 0], &[]).unwrap()[3]);
    assert_eq!(counts, [1, 32, 32, 1, 0]);
}

#[test]
fn dma_reaches_what_is_mapped() {
    let (mut client, ram) = (Client::new(), tempfile::tempfile().unwrap());
    client.ask(2, &[32, 3, 0x3000, 0, 0, 1, 0x1000, 0], &[&ram]).unwrap();
    client.ask(2, &[32, 3, 0, 0, 0x1000, 1, 0x1000, 0], &[&ram]).unwrap();
    client.ask(2, &[32, 1, 0, 0, 0xc_0000, 0, 0x1000, 0], &[]).unwrap();
    client.server.dma_write(0x1_0000_0010, b"ribs").unwrap();
    let mut data = [0; 4];
    ram.read_exact_at(&mut data, 0x3010).unwrap();
    assert_eq!(&data, b"ribs");

    client.ask(3, &[24, 0, 0, 1, 0x1000, 0], &[]).unwrap();
    assert_eq!(client.server.dma_read(0x1_0000_1000, &mut data), Ok(()));
    assert_eq!(client.server.dma_read(0x1_0000_0010, &mut data), Err(DmaFault));
    assert!(client.server.resume().unwrap_err().to_string().contains("0x100000010"));
}

#[test]
fn intx_is_signalled_once_until_it_is_unmasked() {
    let mut client = Client::new();
    let eventfd = client.connect(0, 0);
    let unmask = |client: &mut Client| client.ask(8, &[20, 0x11, 0, 0, 1], &[]).unwrap();
    [true, false, true].into_iter().for_each(|level| client.server.set_intx(level));
    assert_eq!(signals(&eventfd), 1);
    unmask(&mut client);
    assert_eq!(signals(&eventfd), 1);
    client.server.set_intx(false);
    unmask(&mut client);
    assert_eq!(signals(&eventfd), 0);
}

#[test]
fn messages_reach_their_vectors_also_after_the_driver_resets_the_card() {
    let mut client = Client::new();
    client.enable_msi_x();
    let eventfds = [0, 2].map(|vector| client.connect(2, vector));
    assert_eq!(client.read(0, MSI_X_TABLE + 16 + 12), 1, "a vector without an eventfd is masked");
    client.raise(2);
    assert_eq!(eventfds.each_ref().map(signals), [0, 1]);

    client.write(0, 0xf_0010, 1u32.to_be());
    client.write(CONFIG, 0x04, 6);
    assert_eq!(client.read(CONFIG, 0), !0);
    client.clock.advance_to(Duration::from_secs(1));
    client.enable_msi_x();
    client.raise(0);
    assert_eq!(eventfds.each_ref().map(signals), [1, 0]);

    client.ask(8, &[20, 0x21, 2, 0, 0], &[]).unwrap();
    client.raise(0);
    let msi = [0, 1].map(|vector| client.connect(1, vector));
    client.server.send_message(0xfee0_0000, 0x4041);
    assert_eq!([&eventfds[0], &msi[0], &msi[1]].map(signals), [0, 0, 1]);
}

#[test]
fn a_reset_reaches_the_function() {
    let mut client = Client::new();
    client.write(CONFIG, 0x04, 6);
    assert_eq!(client.read(CONFIG, 0x04) & 6, 6);
    client.ask(13, &[], &[]).unwrap();
    assert_eq!(client.read(CONFIG, 0x04) & 6, 0);
}

#[test]
fn a_bad_request_is_refused_and_a_violation_ends_the_run() {
    let mut client = Client::new();
    assert_eq!(client.ask(99, &[], &[]), Err(95));
    for access in [[4094, 0, CONFIG, 4], [0, 0, 8, 4], [0, 0, 0, !0]] {
        assert_eq!(client.ask(9, &access, &[]), Err(22));
    }
    assert_eq!(client.ask(10, &[0, 0, CONFIG, 4], &[]), Err(22));
    client.write(CONFIG, 0x04, 6);
    let error = client.send(9, 0, &[0, 0, 0, 4], &[]).unwrap_err();
    assert!(error.to_string().contains("no register can be read"));
}

/// Mostly the sizes, flags, indices and offsets that mean something.
fn word() -> impl Strategy<Value = u32> {
    let notable = select(&[0x11, 0x21, 0x24, 0x84, 4095, 4096, MSI_X_TABLE, 1 << 31, !0][..]);
    prop_oneof![3 => Just(0), 4 => 0..9u32, 3 => notable, 1 => any::<u32>()]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn any_message_gets_one_whole_reply_or_ends_the_run(
        messages in vec((0..15u32, vec(word(), 8), 0..16usize, 0..3usize), 1..24),
    ) {
        let mut client = Client::new();
        client.enable_msi_x();
        let eventfd = File::from(rustix::event::eventfd(0, EventfdFlags::NONBLOCK).unwrap());
        for (command, mut body, words, files) in messages {
            body.truncate(words);
            let served = client.send(command, 0, &body, &vec![&eventfd; files]);
            let mut reply = [0u32; 2048];
            let length = client.socket.read(reply.as_mut_bytes()).ok();
            prop_assert_eq!(length.is_some(), served.is_ok());
            if let Some(length) = length {
                prop_assert_eq!(&reply[..2], [command << 16 | 0x1234, length as u32]);
                prop_assert!(matches!((reply[2], reply[3], length), (1, 0, _) | (0x21, 1.., 16)));
            }
        }
    }
}
