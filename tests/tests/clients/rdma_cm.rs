//! Linux's `rping` and `ucmatose` against a client of the signed drivers, in both roles. rping
//! verifies its data while the fabric loses 1% of the packets, and also against a user-mode program.
//! Then each side in turn posts no receives.

mod peer;
mod program;

use std::{cell::Cell, ops::Range, rc::Rc};

use anyhow::{Context, Result, ensure};
use ibbus::verbs::*;
use ribs_sim::{MachineId, Options, World};
use ribs_sim_fabric::Verdict;
use ribs_sim_hca::Model;
use ribs_sim_kernel::{ProcessOptions, Task};
use ribs_sim_qemu::{Guest, Live, ipoib_script};
use ribs_tests::{ADDRESSES, packages, traced};
use ribs_user::Adapter;
use ribs_wire::header::{AckKind, Service};

use self::peer::*;
use crate::linux::{self, Shell};

const GUEST: usize = 0;

const RPING_PORT: u16 = 7174;
const PINGS: usize = 40;
/// How many packets an rping loses. They run out well before it ends, where a lost acknowledgement
/// would race with the disconnection.
const LOSSES: usize = 8;
/// What rping sends: a buffer's address, key and length, in network order.
const ADVERT_SIZE: usize = 16;

const CMATOSE_PORT: u16 = 7471;
const CONNECTIONS: usize = 3;
const MESSAGE_SIZE: usize = 3000;

impl Link<'_> {
    /// Lends rping's server a part of the buffer, until it says that it has done with it.
    fn lend(&mut self, part: Range<usize>) -> Result<()> {
        let Remote { address, key } = self.region.info().remote(part.start as u64);
        let length = part.len() as u32;
        self.send(
            &[&address.to_be_bytes()[..], &key.to_be_bytes(), &length.to_be_bytes()].concat(),
        )?;
        self.receive(ADVERT_SIZE).map(drop)
    }

    /// Learns which buffer rping's client lends.
    fn borrow(&mut self) -> Result<Remote> {
        let advert = self.receive(ADVERT_SIZE)?;
        ensure!(advert[12..] == (PING_SIZE as u32).to_be_bytes(), "{advert:x?}");
        let address = u64::from_be_bytes(advert[..8].try_into()?);
        Ok(Remote { address, key: u32::from_be_bytes(advert[8..12].try_into()?) })
    }
}

/// Text that ends in its only NUL, as rping's server echoes no more than a string.
fn ping_text(round: usize) -> String {
    let letters = (round..).map(|at| char::from(b'a' + (at % 23) as u8));
    format!("ribs-{round}-").chars().chain(letters).take(PING_SIZE - 1).collect()
}

/// Gives the text that it read in each round.
fn rping_server(peer: &mut Peer) -> Result<Vec<String>> {
    let _listener = peer.listen(RPING_PORT)?;
    let (_connection, mut link) = peer.accept()?;
    let mut texts = Vec::new();
    for _ in 0..PINGS {
        let source = link.borrow()?;
        link.work(SINK, |spans| Work::read(0, spans, source))?;
        link.send(&[0; ADVERT_SIZE])?;
        let sink = link.borrow()?;
        link.work(SINK, |spans| Work::write(0, spans, sink))?;
        link.send(&[0; ADVERT_SIZE])?;
        texts.push(String::from_utf8(link.read(SINK.start..SINK.end - 1)?)?);
    }
    peer.expect(&link, Step::Ended(Ok(())))?;
    Ok(texts)
}

/// Gives the text that it had echoed in each round.
fn rping_client(peer: &mut Peer) -> Result<Vec<String>> {
    let (connection, mut link) = peer.connect(RPING_PORT)?;
    let texts: Vec<_> = (0..PINGS).map(ping_text).collect();
    for text in &texts {
        link.buffer.write(SOURCE.start, text.as_bytes())?;
        link.lend(SOURCE)?;
        link.lend(SINK)?;
        ensure!(link.read(SINK)? == link.read(SOURCE)?, "the echo differs");
    }
    connection.disconnect();
    peer.expect(&link, Step::Ended(Ok(())))?;
    Ok(texts)
}

/// What ucmatose's client sends is the last message that it received.
fn cmatose_server(peer: &mut Peer) -> Result<Vec<String>> {
    let _listener = peer.listen(CMATOSE_PORT)?;
    let mut links = (0..CONNECTIONS).map(|_| peer.accept()).collect::<Result<Vec<_>>>()?;
    let message = |link: &Link| ping_text(link.token as usize).as_bytes()[..MESSAGE_SIZE].to_vec();
    for (_, link) in &mut links {
        (0..MESSAGES).try_for_each(|_| link.send(&message(link)))?;
    }
    for (_, link) in &mut links {
        for _ in 0..MESSAGES {
            ensure!(link.receive(MESSAGE_SIZE)? == message(link), "the reply differs");
        }
    }
    for (connection, link) in &links {
        connection.disconnect();
        peer.expect(link, Step::Ended(Ok(())))?;
    }
    Ok(Vec::new())
}

fn cmatose_client(peer: &mut Peer) -> Result<Vec<String>> {
    let links = (0..CONNECTIONS).map(|_| peer.connect(CMATOSE_PORT));
    let mut links = links.collect::<Result<Vec<_>>>()?;
    for (_, link) in &mut links {
        (0..MESSAGES).try_for_each(|_| link.receive(MESSAGE_SIZE).map(drop))?;
        (0..MESSAGES).try_for_each(|_| link.send(&[0x5a; MESSAGE_SIZE]))?;
    }
    links.iter().try_for_each(|(_, link)| peer.expect(link, Step::Ended(Ok(()))))?;
    Ok(Vec::new())
}

/// ucmatose, with no messages to expect, posts no receives.
fn send_to_unready_cmatose(peer: &mut Peer) -> Result<Vec<String>> {
    let _listener = peer.listen(CMATOSE_PORT)?;
    let (connection, mut link) = peer.accept()?;
    let spans = [link.region.span(SOURCE)?];
    link.sends.submit(&[1, 2, 3].map(|id| Work::send(id, &spans))).status.ok()?;
    let statuses = link.statuses(3, MESSAGES)?;
    ensure!(statuses[0] == CompletionStatus::RNR_RETRY_EXCEEDED, "{statuses:?}");
    ensure!(statuses[1..] == [CompletionStatus::FLUSHED; 2 + MESSAGES], "{statuses:?}");
    connection.disconnect();
    peer.expect(&link, Step::Ended(Ok(())))?;
    Ok(Vec::new())
}

fn unready_rping_server(peer: &mut Peer) -> Result<Vec<String>> {
    peer.is_ready = false;
    let _listener = peer.listen(RPING_PORT)?;
    let (_connection, link) = peer.accept()?;
    peer.expect(&link, Step::Ended(Ok(())))?;
    Ok(Vec::new())
}

/// A ribs machine, whose IPoIB adapter answers Linux's address resolution, and the guest.
struct Neighbours {
    live: Live<World>,
    machine: MachineId,
    linux_guid: u64,
}

impl Neighbours {
    fn boot() -> Result<Self> {
        let mut world = ribs_tests::world(&[Model::Lx, Model::Lx], Options::default());
        let machine = world.add_machine("alpha", packages());
        world[machine].set(&"StaticChild=Peer".parse()?)?;
        world.plug(machine, 0, |_| ())?;
        world.bind(machine, "ib0", ADDRESSES[0]);
        let (_, card) = world.make_card(1, |_| ())?;
        let guest = Guest::boot(&linux::qemu(), &linux::image(), "linux", card)?;
        let mut live = Live::new(&world.clock.clone(), world, vec![guest]);
        live.run(GUEST, &ipoib_script("", 2));
        live.run(GUEST, &format!("ping -c 1 -w 60 {}", ADDRESSES[0]));
        let gid = live.run(GUEST, "cat /sys/class/infiniband/*/ports/1/gids/0");
        let linux_guid = gid.trim().parse::<std::net::Ipv6Addr>()?.to_bits() as u64;
        Ok(Self { live, machine, linux_guid })
    }

    /// Drops every hundredth RC packet, [`LOSSES`] times. Gives the count of those still to drop.
    fn lose_one_percent(&mut self) -> Rc<Cell<usize>> {
        let (left, mut seen) = (Rc::new(Cell::new(LOSSES)), 0_usize);
        let shared = left.clone();
        self.live.surroundings.fabric.set_hook(move |_, packet| {
            let is_rc = packet.bth.opcode().service() == Service::RC;
            seen += usize::from(is_rc);
            if !is_rc || !seen.is_multiple_of(100) || left.get() == 0 {
                return Verdict::Pass;
            }
            left.update(|left| left - 1);
            Verdict::Drop
        });
        shared
    }

    /// Runs a role on the ribs machine and a command in the guest. Both must succeed, and the command
    /// must print each text that the role gives.
    fn play(
        &mut self,
        role: fn(&mut Peer) -> Result<Vec<String>>,
        command: &str,
    ) -> Result<String> {
        let linux_guid = self.linux_guid;
        let task = self.live.surroundings[self.machine]
            .spawn("peer", move |k| role(&mut Peer::new(k, linux_guid)?));
        self.accompany(&task, command)
    }

    /// The same for a role that a program plays.
    fn play_program(
        &mut self,
        role: fn(Adapter, u64) -> Result<Vec<String>>,
        command: &str,
    ) -> Result<String> {
        let (linux_guid, world) = (self.linux_guid, &self.live.surroundings);
        let main = move |system| role(Adapter::open_on(system, 0)?, linux_guid);
        let options = ProcessOptions { administrator: true, ..ProcessOptions::default() };
        let (_, task) = world.spawn_program(self.machine, options, main);
        self.accompany(&task, command)
    }

    fn accompany(&mut self, task: &Task<Result<Vec<String>>>, command: &str) -> Result<String> {
        // Or what it says on standard error may land in the middle of a line.
        let script = format!("trap 'cat out' EXIT; timeout 200 {command} >out");
        let job = self.live.start(GUEST, &script);
        let mut outcome = None;
        self.live.run_until(2 * LIMIT, |_| {
            outcome = task.take();
            outcome.is_some()
        })?;
        let texts = outcome.context("the peer has not ended")?.context(command.to_owned())?;
        let printed = self.live.finish(job);
        ensure!(texts.iter().all(|text| printed.contains(&format!("ping data: {text}\n"))));
        Ok(printed)
    }
}

/// Jobs died of exhausted receiver-not-ready retries.
fn h5_a_peer_without_receives_gives_the_exact_status(pair: &mut Neighbours) -> Result<()> {
    let ribs = ADDRESSES[0];
    let (refusals, lid) = (Rc::new(Cell::new(0)), Rc::new(Cell::new(0)));
    let (counted, refuser) = (refusals.clone(), lid.clone());
    pair.live.surroundings.fabric.set_hook(move |_, packet| {
        if packet.aeth.kind() == AckKind::RNR_NAK {
            counted.update(|count| count + 1);
            refuser.set(packet.lrh.slid());
        }
        Verdict::Pass
    });
    // rping gives the number of libibverbs' IBV_WC_RNR_RETRY_EXC_ERR.
    let printed =
        pair.play(unready_rping_server, &format!("rping -c -C 1 -a {ribs} 2>&1 || true"))?;
    assert!(printed.contains("cq completion failed status 13"));
    assert_eq!(refusals.take(), 3);

    // The counters clear the link: the data has left the port, without errors.
    let (lid, counter) = (lid.get(), |printed: &str, name: &str| -> Result<usize> {
        let value = printed.lines().find_map(|line| line.strip_prefix(name));
        Ok(value.context(name.to_owned())?.trim_start_matches([':', '.']).parse()?)
    });
    pair.live.run(GUEST, &format!("perfquery -t 20000 --Reset_only {lid} 1"));
    pair.play(send_to_unready_cmatose, &format!("ucmatose -C 0 -s {ribs}"))?;
    assert_ne!(refusals.take(), 0);
    assert!(traced(&pair.live.surroundings, "alpha", &["failed: its peer posted no receive"]));
    let printed = pair.live.run(GUEST, &format!("perfquery -t 20000 {lid} 1"));
    assert!(counter(&printed, "PortXmitData")? >= 2048 / 4);
    for name in ["SymbolErrorCounter", "PortRcvErrors", "PortXmitDiscards"] {
        assert_eq!(counter(&printed, name)?, 0);
    }
    Ok(())
}

#[test]
fn h5_rping_and_ucmatose_work_in_both_roles_and_say_when_receives_are_missing() -> Result<()> {
    let mut pair = Neighbours::boot()?;
    let ribs = ADDRESSES[0];
    let rping = format!("rping -V -v -C {PINGS} -S {PING_SIZE}");
    let as_server = pair.lose_one_percent();
    let printed = pair.play(rping_server, &format!("{rping} -c -a {ribs}"))?;
    assert!(printed.contains(&format!("rdma-ping-{}: ", PINGS - 1)));
    let as_client = pair.lose_one_percent();
    pair.play(rping_client, &format!("{rping} -s"))?;
    assert_eq!([as_server.get(), as_client.get()], [0, 0], "rping ended before its losses");
    pair.play_program(program::server, &format!("{rping} -c -a {ribs}"))?;
    pair.play_program(program::client, &format!("{rping} -s"))?;

    let cmatose = format!("ucmatose -c {CONNECTIONS} -C {MESSAGES} -S {MESSAGE_SIZE}");
    for printed in [
        pair.play(cmatose_server, &format!("{cmatose} -s {ribs}"))?,
        pair.play(cmatose_client, &cmatose)?,
    ] {
        assert!(printed.contains("data transfers complete") && printed.contains("return status 0"));
    }
    h5_a_peer_without_receives_gives_the_exact_status(&mut pair)?;
    assert_eq!(pair.live.run(GUEST, linux::UNLOAD), "");
    pair.live.guests.clear();
    pair.live.surroundings.unload()
}
