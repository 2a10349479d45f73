//! Random work over links that lose, repeat and reorder packets, against a model with no link.

use proptest::{
    collection::vec,
    option,
    prelude::*,
    test_runner::{Config, RngAlgorithm, RngSeed, TestRng},
};
use ribs_transport::{Action, Atomic, Request, RequesterConfig};
use ribs_wire::{
    header::{Bth, Opcode, Operation, Service},
    packet::Packet,
};

use crate::rig::{CONFIG, Link, MEMORY, MTU, RKEY, Received, Rig, at, pattern, request};

/// Reads stay in the upper half of memory and all else in the lower, as a read that is repeated may
/// rightly see later writes.
const HALF: u64 = MEMORY as u64 / 2;

fn lengths() -> impl Strategy<Value = u32> {
    prop_oneof![4 => 0..4 * MTU, 2 => (0..4u32).prop_map(|n| n * MTU), 1 => 0..90 * MTU]
}

fn stores() -> impl Strategy<Value = Request> {
    (option::of(0..512u64), option::of(any::<u32>()), lengths()).prop_map(
        |(to, immediate, length)| {
            let write = to.map(|address| Action::Write { to: at(address), immediate });
            request(write.unwrap_or(Action::Send { immediate }), length)
        },
    )
}

fn requests() -> impl Strategy<Value = Request> {
    let read = (0..512u64, lengths())
        .prop_map(|(offset, length)| request(Action::Read { from: at(HALF + offset) }, length));
    let operation = prop_oneof![
        any::<u64>().prop_map(Atomic::FetchAdd),
        any::<u64>().prop_map(|swap| {
            let compare = u64::from_be_bytes(pattern(99, 8).try_into().unwrap());
            Atomic::CompareSwap { compare, swap }
        }),
    ];
    let atomic = (0..2u64, operation)
        .prop_map(|(word, operation)| request(Action::Atomic { at: at(word * 8), operation }, 8));
    (prop_oneof![2 => stores(), 1 => read, 1 => atomic], prop::bool::weighted(0.2))
        .prop_map(|(request, fence)| Request { fence, ..request })
}

/// Often just short of wrapping.
fn psns() -> impl Strategy<Value = u32> {
    prop_oneof![0..1u32 << 24, 0xff_ff80..1u32 << 24]
}

/// Loses `loss` packets in 100 and, if it `misorders`, repeats and delays as many.
fn link(seed: [u8; 32], loss: u32, misorders: bool) -> Link {
    let mut rng = TestRng::from_seed(RngAlgorithm::ChaCha, &seed);
    Box::new(move |_| match (rng.next_u32() % 100).checked_div(loss) {
        Some(0) => vec![],
        Some(1) if misorders => vec![3, 3 + rng.next_u32() % 400],
        Some(2) if misorders => vec![3 + rng.next_u32() % 20],
        _ => vec![3],
    })
}

/// The responder's memory, the requester's buffers and the receives, after each request ran once.
fn model(requests: &[Request]) -> (Vec<u8>, Vec<Vec<u8>>, Vec<Received>) {
    let (mut memory, mut buffers, mut received) = (pattern(99, MEMORY), vec![], vec![]);
    for (index, &Request { action, length, .. }) in requests.iter().enumerate() {
        let mut buffer = pattern(index, length as usize);
        let range = |address: u64| address as usize..address as usize + length as usize;
        match action {
            Action::Send { immediate } => received.push(Ok((buffer.clone(), length, immediate))),
            Action::Write { to, immediate } => {
                memory[range(to.address)].copy_from_slice(&buffer);
                received.extend(immediate.map(|_| Ok((vec![], length, immediate))));
            }
            Action::Read { from } => buffer.copy_from_slice(&memory[range(from.address)]),
            Action::Atomic { at, operation } => {
                buffer.copy_from_slice(&memory[range(at.address)]);
                let word = u64::from_be_bytes(buffer[..].try_into().unwrap());
                let word = match operation {
                    Atomic::FetchAdd(addend) => word.wrapping_add(addend),
                    Atomic::CompareSwap { compare, swap } => {
                        [word, swap][usize::from(word == compare)]
                    }
                };
                memory[range(at.address)].copy_from_slice(&word.to_be_bytes());
            }
        }
        buffers.push(buffer);
    }
    (memory, buffers, received)
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn rc_executes_each_request_once_and_in_order(
        requests in vec(requests(), 1..16),
        psn in psns(),
        seed: [u8; 32],
        loss in 0..15u32,
        ticks_between_receives in 1..200u32,
    ) {
        // More retries than the wire's three bits allow, so that no run ends by bad luck.
        let mut rig = Rig::new(Service::RC, RequesterConfig { retry_count: 50, ..CONFIG }, psn);
        rig.link = link(seed, loss, true);
        requests.iter().for_each(|&request| rig.post(request));
        for _ in &requests {
            (0..ticks_between_receives).for_each(|_| rig.tick());
            rig.host.posted.push_back(MEMORY);
        }
        prop_assert_eq!(rig.finish(), vec![Ok(()); requests.len()]);
        prop_assert_eq!(rig.responder.failure(), None);
        prop_assert_eq!(rig.responder.expected_psn(), rig.requester.next_psn());
        prop_assert!((rig.host.memory, rig.buffers, rig.host.received) == model(&requests));
    }

    #[test]
    fn uc_delivers_whole_messages_or_nothing(
        requests in vec(stores(), 1..16),
        psn in psns(),
        seed: [u8; 32],
        loss in 0..4u32,
    ) {
        let mut rig = Rig::new(Service::UC, CONFIG, psn);
        rig.link = link(seed, loss, false);
        rig.host.posted.extend(vec![MEMORY; requests.len()]);
        requests.iter().for_each(|&request| rig.post(request));
        prop_assert_eq!(rig.finish(), vec![Ok(()); requests.len()]);

        let (memory, _, sent) = model(&requests);
        let mut rest = sent.iter();
        prop_assert!(rig.host.received.iter().all(|message| rest.any(|it| it == message)));
        prop_assert!(loss > 0 || (rig.host.memory, rig.host.received) == (memory, sent));
    }

    #[test]
    fn every_request_ends_whatever_the_peer_sends(
        requests in vec(requests(), 1..8),
        packets in vec((0..0x18u8, 0..12u32, any::<[u8; 4]>(), lengths(), 0..3usize), 1..24),
    ) {
        let mut rig = Rig::reliable();
        rig.host.posted.extend([MEMORY; 40]);
        requests.iter().for_each(|&request| rig.post(request));
        for (operation, psn, aeth, length, halves) in packets {
            rig.tick();
            let payload = &[0; MTU as usize][..halves * MTU as usize / 2];
            let opcode = Opcode::new(Service::RC, Operation(operation));
            let bth = Bth::ZERO.with_opcode(opcode).with_psn(psn);
            let mut packet = Packet { bth, payload, ..Packet::default() };
            // An RNR NAK's longest delays would outlast the test.
            packet.aeth.0 = aeth;
            packet.aeth.set_value(packet.aeth.value() % 4 + 1);
            packet.reth = packet.reth.with_rkey(RKEY).with_length(length);
            rig.deliver(&packet);
        }
        prop_assert_eq!(rig.finish().len(), requests.len());
    }
}
