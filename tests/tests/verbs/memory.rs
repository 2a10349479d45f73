//! Memory that is not a common buffer: mappings, registered MDLs and fast memory regions.

#![expect(unsafe_code, reason = "MDLs")]

use std::{
    collections::BTreeSet,
    ffi::c_void,
    slice,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    task::Poll,
};

use anyhow::Result;
use ibbus::{
    Status,
    verbs::{
        Access, CompletionStatus as Ended, Direction, Fmr, GRH_SIZE, MemoryRegion, Pd, QpKind,
        QpState, REGION_PAGE_SIZE, RegionInfo, Remote, Segment, Work,
    },
};
use ribs_sim::Options;
use ribs_sim_kernel::{DmaMode, ImageId, Kernel};
use ribs_tests::client::{Endpoint, Peer, Port, SLOT, completions, passive, settle};

use crate::{DISPATCH_LEVEL, Hca, outcomes, pattern};

on_both_hcas! {
    a_chain_of_mdls_is_mapped_even_if_it_bounces_or_comes_late,
    an_mdl_longer_than_one_mapping_is_read_and_written_in_place,
    an_mdl_is_refused_with_the_cause,
    an_fmr_lends_each_ios_mapping_even_if_it_bounces,
    a_revoked_key_is_refused,
    only_an_fmrs_latest_key_works_whatever_the_order_of_maps_and_revocations,
    no_key_soon_comes_back,
    an_fmr_joins_whole_pages_up_to_its_size,
}

const PAGE: usize = REGION_PAGE_SIZE as usize;
pub const WRITABLE: Access = Access::LOCAL_WRITE.union(Access::REMOTE_WRITE);

/// Zeroed pool with an MDL. The simulated kernel stops the machine if it goes while it is mapped.
struct Locked<'a> {
    k: &'a Kernel,
    block: *mut u8,
    start: *mut u8,
    length: usize,
    mdl: *mut c_void,
}

impl<'a> Locked<'a> {
    fn new(k: &'a Kernel, in_page: usize, length: usize) -> Self {
        let block = k.allocate("locked memory", length + 2 * PAGE, ImageId::KERNEL);
        let start = block.wrapping_add(block.align_offset(PAGE) + in_page);
        let mdl = k.allocate_mdl(start, length as u32, ImageId::KERNEL).cast();
        let mut locked = Self { k, block, start, length, mdl };
        locked.bytes().fill(0);
        locked
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: they are in the block, and no device runs while this thread does.
        unsafe { slice::from_raw_parts_mut(self.start, self.length) }
    }

    fn register(&self, pd: &Pd, base: u64, access: Access) -> ibbus::Result<MemoryRegion> {
        // SAFETY: the kernel checks that the MDL outlives the region.
        unsafe { pd.register_mdl(&passive(), self.mdl, base, access) }
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        self.k.free_mdl(self.mdl.cast());
        self.k.free("locked memory", self.block);
    }
}

/// An FMR that counts its callbacks.
pub struct Fast {
    pub fmr: Fmr,
    pub revoked: Arc<AtomicU32>,
}

impl Fast {
    pub fn new(pd: &Pd, max_pages: u32, access: Access) -> ibbus::Result<Self> {
        let revoked = Arc::new(AtomicU32::new(0));
        let count = revoked.clone();
        let fmr = pd.create_fmr(&passive(), max_pages, access, move || {
            _ = count.fetch_add(1, Ordering::Relaxed)
        })?;
        Ok(Self { fmr, revoked })
    }

    pub fn map(&mut self, k: &Kernel, segments: &[Segment]) -> ibbus::Result<RegionInfo> {
        // SAFETY: the kernel stops the machine at DMA to memory that is not mapped.
        k.at_irql(DISPATCH_LEVEL, || unsafe { self.fmr.map(segments) })
    }

    /// Returns when the keys are dead.
    fn revoke(&mut self, k: &Kernel) {
        let pending = k.at_irql(DISPATCH_LEVEL, || self.fmr.revoke()).is_pending();
        settle(k);
        assert_eq!(self.revoked.swap(0, Ordering::Relaxed), u32::from(pending));
    }
}

/// Part of a peer's buffer, by its device address.
pub fn piece(peer: &Peer, offset: usize, length: usize) -> Segment {
    Segment {
        address: peer.buffer.addresses().device + offset as u64,
        length: length as u32,
        key: 0,
    }
}

/// Writes the start of a peer's buffer to the other side.
pub fn write(k: &Kernel, from: &mut Peer, length: usize, to: Remote) -> Result<Ended> {
    from.sends.submit(&[Work::write(0, &[from.region.span(0..length)?], to)]).status.ok()?;
    Ok(outcomes(k, &mut from.send_cq, 1)?[0].1)
}

fn read(k: &Kernel, into: &mut Peer, length: usize, from: Remote) -> Result<Vec<u8>> {
    into.sends.submit(&[Work::read(0, &[into.region.span(0..length)?], from)]).status.ok()?;
    assert_eq!(outcomes(k, &mut into.send_cq, 1)?, [(0, Ended::SUCCESS)]);
    into.read(0, length)
}

fn a_chain_of_mdls_is_mapped_even_if_it_bounces_or_comes_late(hca: Hca) -> Result<()> {
    for dma in [DmaMode::Remapped, DmaMode::Bounced] {
        hca.lab_with(Options { dma, ..Options::default() })?.test(move |k, [first, second]| {
            let (mut sender, mut receiver) =
                (Endpoint::new(&first, 4, 4)?, Endpoint::new(&second, 4, 1)?);
            let route = sender.route_to(&receiver)?;
            let (readied, mut late) = (Arc::new(AtomicU32::new(0)), 0);
            let count = readied.clone();
            let ready = move || _ = count.fetch_add(1, Ordering::Relaxed);
            let mut mapping = first.interface.hca().create_mapping(&passive(), 2048, 2, ready)?;
            let memory = k.allocate("message", 200, ImageId::KERNEL);
            let mdls =
                [0, 100].map(|at| k.allocate_mdl(memory.wrapping_add(at), 10, ImageId::KERNEL));
            for round in 0..16 {
                let mut segments = [Segment::default(); 4];
                let message: Vec<u8> = (round..).take(200).collect();
                // SAFETY: the memory and the MDLs are this test's, and last until the end.
                let mapped = k.at_irql(DISPATCH_LEVEL, || unsafe {
                    memory.copy_from(message.as_ptr(), message.len());
                    (*mdls[0]).Next = mdls[1];
                    mapping.map(mdls[0].cast(), 3, 15, Direction::TO_DEVICE)
                });
                late += u32::from(mapped.is_pending());
                assert!(matches!(mapped, Poll::Pending | Poll::Ready(Ok(()))));
                settle(k);
                assert_eq!(readied.load(Ordering::Relaxed), late);
                // SAFETY: the map has succeeded.
                let count = unsafe { mapping.segments(sender.pd.local_key(), &mut segments) };
                receiver.receive(0, &[receiver.segment(0, SLOT)])?;
                sender.send(&[route.datagram(0, &segments[..count])])?;
                completions(k, &mut sender.send_cq, 1)?;
                // SAFETY: the send has completed.
                k.at_irql(DISPATCH_LEVEL, || unsafe { mapping.unmap() });
                completions(k, &mut receiver.receive_cq, 1)?;
                assert_eq!(
                    receiver.read(GRH_SIZE, 15)?,
                    [&message[3..10], &message[100..108]].concat()
                );
            }
            assert_eq!(late > 0, hca.bounces(dma));
            mdls.into_iter().for_each(|mdl| k.free_mdl(mdl));
            k.free("message", memory);
            Ok(())
        })?;
    }
    Ok(())
}

fn an_mdl_longer_than_one_mapping_is_read_and_written_in_place(hca: Hca) -> Result<()> {
    hca.test(|k, [first, second]| {
        const LENGTH: usize = (5 << 19) + 77;
        const PART: usize = 16 * SLOT;
        let [mut a, mut b] = Peer::pair([&first, &second], QpKind::RC)?;
        let mut memory = Locked::new(k, 0x123, LENGTH);
        let readable = memory.register(&b.pd, 0x7000_0000_0000, Access::REMOTE_READ)?;
        let writable = memory.register(&b.pd, 0, WRITABLE)?;
        assert_eq!(
            (readable.info().address, readable.info().length),
            (0x7000_0000_0123, LENGTH as u64)
        );

        // The middle two lie across the ends of the adapter's mappings.
        for offset in [0, (1 << 20) - PART / 2, (2 << 20) - PART / 2, LENGTH - PART] {
            let data = pattern(offset as u32 % 1000, PART);
            a.buffer.write(0, &data)?;
            assert_eq!(
                write(k, &mut a, PART, writable.info().remote(offset as u64))?,
                Ended::SUCCESS
            );
            let in_place = &mut memory.bytes()[offset..][..PART];
            assert_eq!(in_place, data);
            in_place.reverse();
            assert_eq!(read(k, &mut a, PART, readable.info().remote(offset as u64))?, in_place);
        }

        memory.bytes()[..5].copy_from_slice(b"local");
        a.receive(0)?;
        b.sends.submit(&[Work::send(0, &[readable.span(0..5)?])]).status.ok()?;
        completions(k, &mut a.receive_cq, 1)?;
        assert_eq!(a.read(0, 5)?, b"local");
        assert_eq!(
            write(k, &mut a, 2, writable.info().remote(LENGTH as u64 - 1))?,
            Ended::REMOTE_ACCESS
        );
        Ok(())
    })
}

fn an_mdl_is_refused_with_the_cause(hca: Hca) -> Result<()> {
    for dma in [DmaMode::Remapped, DmaMode::Bounced] {
        hca.lab_with(Options { dma, ..Options::default() })?.test(move |k, [port, _]| {
            let (pd, memory) =
                (port.interface.hca().alloc_pd(&passive())?, Locked::new(k, 0, PAGE));
            let refusal = |base, access| memory.register(&pd, base, access).err();
            assert_eq!(refusal(0, WRITABLE | Access::REMOTE_READ), Some(Status::UNSUPPORTED));
            if hca.bounces(dma) {
                assert_eq!(refusal(0, WRITABLE), Some(Status::WOULD_BOUNCE));
                return Ok(());
            }
            assert_eq!(refusal(0, WRITABLE), None);
            for (base, access) in [(8, WRITABLE), (!0xfff, WRITABLE), (0, Access::REMOTE_WRITE)] {
                assert_eq!(refusal(base, access), Some(Status::INVALID_PARAMETER), "{base:#x}");
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// Maps memory for one transfer, as a storage driver does, and lends it to the other side.
fn lend(
    k: &Kernel,
    port: &Port,
    fast: &mut Fast,
    memory: &Locked,
    direction: Direction,
    transfer: impl FnOnce(Remote) -> Result<()>,
) -> Result<()> {
    let length = memory.length as u32;
    let mut mapping = port.interface.hca().create_mapping(&passive(), length, 1, || {})?;
    // SAFETY: the memory outlives the mapping.
    let mapped =
        k.at_irql(DISPATCH_LEVEL, || unsafe { mapping.map(memory.mdl, 0, length, direction) });
    assert!(matches!(mapped, Poll::Pending | Poll::Ready(Ok(()))));
    settle(k);
    let mut segments = [Segment::default(); 16];
    // SAFETY: the map has succeeded.
    let count = unsafe { mapping.segments(0, &mut segments) };
    let region = fast.map(k, &segments[..count])?;
    assert_eq!(region.length, u64::from(length));
    transfer(region.remote(0))?;
    fast.revoke(k);
    // SAFETY: the keys are dead.
    k.at_irql(DISPATCH_LEVEL, || unsafe { mapping.unmap() });
    Ok(())
}

fn an_fmr_lends_each_ios_mapping_even_if_it_bounces(hca: Hca) -> Result<()> {
    for dma in [DmaMode::Remapped, DmaMode::Bounced] {
        hca.lab_with(Options { dma, ..Options::default() })?.test(|k, [first, second]| {
            for (initiator, target) in [(&first, &second), (&second, &first)] {
                let [mut a, b] = Peer::pair([target, initiator], QpKind::RC)?;
                let mut fast = Fast::new(&b.pd, 12, WRITABLE | Access::REMOTE_READ)?;
                for (in_page, length) in [(0, 512), (0xe00, 11 * PAGE), (1, 9 * PAGE + 3)] {
                    let (mut memory, data) =
                        (Locked::new(k, in_page, length), pattern(in_page as u32, length));
                    a.buffer.write(0, &data)?;
                    lend(k, initiator, &mut fast, &memory, Direction::FROM_DEVICE, |at| {
                        assert_eq!(write(k, &mut a, length, at)?, Ended::SUCCESS);
                        Ok(())
                    })?;
                    assert_eq!(memory.bytes(), data);
                    memory.bytes().reverse();
                    lend(k, initiator, &mut fast, &memory, Direction::TO_DEVICE, |at| {
                        assert!(read(k, &mut a, length, at)?.iter().eq(data.iter().rev()));
                        Ok(())
                    })?;
                }
            }
            Ok(())
        })?;
    }
    Ok(())
}

fn a_revoked_key_is_refused(hca: Hca) -> Result<()> {
    hca.test(|k, [first, second]| {
        for ports in [[&first, &second], [&second, &first]] {
            for end in ["revoked", "mapped again", "destroyed", "destroyed while pending"] {
                let [mut a, b] = Peer::pair(ports, QpKind::RC)?;
                let mut fast = Fast::new(&b.pd, 1, WRITABLE)?;
                let at = fast.map(k, &[piece(&b, 0, 8)])?.remote(0);
                // An HCA that caches translations now has this one.
                assert_eq!(write(k, &mut a, 8, at)?, Ended::SUCCESS);
                match end {
                    "revoked" | "mapped again" => fast.revoke(k),
                    "destroyed while pending" => _ = fast.fmr.revoke(),
                    _ => {}
                }
                if end == "mapped again" {
                    assert_ne!(fast.map(k, &[piece(&b, 0, 8)])?.keys.remote, at.key);
                }
                let _kept = (!end.starts_with("destroyed")).then_some(fast);
                a.buffer.write(0, b"too late")?;
                assert_eq!(write(k, &mut a, 8, at)?, Ended::REMOTE_ACCESS, "{end}");
                assert_eq!(b.read(0, 8)?, [0; 8]);
            }
        }
        Ok(())
    })
}

/// The machine's seed makes the steps.
fn only_an_fmrs_latest_key_works_whatever_the_order_of_maps_and_revocations(
    hca: Hca,
) -> Result<()> {
    hca.test(|k, [first, second]| {
        let [mut a, mut b] = Peer::pair([&first, &second], QpKind::RC)?;
        let new = |pd: &Pd| Fast::new(pd, 1, WRITABLE).map(|fast| (fast, None));
        let (mut fmrs, mut revoked) = ([new(&b.pd)?, new(&b.pd)?, new(&b.pd)?], Vec::new());
        for _ in 0..150 {
            let (fast, live) = &mut fmrs[k.random(0..3)];
            match (k.random(0..8), *live) {
                (_, None) => *live = Some(fast.map(k, &[piece(&b, 0, 8)])?.remote(0)),
                (0..3, Some(at)) => assert_eq!(write(k, &mut a, 8, at)?, Ended::SUCCESS),
                (3..6, _) => {
                    fast.revoke(k);
                    revoked.extend(live.take());
                }
                (6, _) => {
                    _ = fast.fmr.revoke();
                    revoked.extend(live.take());
                    *fast = new(&b.pd)?.0;
                }
                _ if revoked.is_empty() => {}
                _ => {
                    let at = revoked[k.random(0..revoked.len())];
                    assert_eq!(write(k, &mut a, 8, at)?, Ended::REMOTE_ACCESS);
                    for peer in [&mut a, &mut b] {
                        peer.qp.reset(&passive(), &mut peer.sends, Some(&mut peer.receives))?;
                        peer.enter(QpState::INIT)?;
                    }
                    a.join(&b, |_| {})?;
                }
            }
        }
        Ok(())
    })
}

fn no_key_soon_comes_back(hca: Hca) -> Result<()> {
    hca.test(|k, ports| {
        for port in &ports {
            let (peer, mut keys) = (Peer::new(port, QpKind::RC, Peer::CAPACITY)?, BTreeSet::new());
            for _ in 0..4 {
                let mut fast = Fast::new(&peer.pd, 1, WRITABLE)?;
                for _ in 0..3 {
                    assert!(keys.insert(fast.map(k, &[piece(&peer, 0, 8)])?.keys.remote));
                    fast.revoke(k);
                }
                drop(fast);
                let region = peer.pd.register(&passive(), &peer.buffer, 0..8, WRITABLE)?;
                assert!(keys.insert(region.keys().remote));
            }
        }
        Ok(())
    })
}

fn an_fmr_joins_whole_pages_up_to_its_size(hca: Hca) -> Result<()> {
    hca.test(|k, [first, second]| {
        let [mut a, b] = Peer::pair([&first, &second], QpKind::RC)?;
        let most = second.interface.hca().attributes().max_fmr_pages;
        for pages in [0, most + 1] {
            assert_eq!(Fast::new(&b.pd, pages, WRITABLE).err(), Some(Status::INVALID_PARAMETER));
        }
        let mut largest = Fast::new(&b.pd, most, WRITABLE)?;
        let region = largest.map(k, &vec![piece(&b, 15 * PAGE, PAGE); most as usize])?;
        assert_eq!(write(k, &mut a, 1, region.remote(region.length - 1))?, Ended::SUCCESS);

        let mut fast = Fast::new(&b.pd, 3, WRITABLE)?;
        assert_eq!(fast.fmr.revoke(), Poll::Ready(()));
        for (segments, cause) in [
            (&[][..], Status::INVALID_PARAMETER),
            (&[piece(&b, 0, 8), piece(&b, PAGE, 8)], Status::INVALID_PARAMETER),
            (&[piece(&b, 1, 3 * PAGE)], Status::LIMIT_REACHED),
        ] {
            assert_eq!(fast.map(k, segments), Err(cause));
        }
        let segments =
            [piece(&b, 6 * PAGE - 9, 4), piece(&b, 6 * PAGE - 5, 5), piece(&b, PAGE, PAGE + 2)];
        let region = fast.map(k, &segments)?;
        assert_eq!((region.address, region.length), (PAGE as u64 - 9, PAGE as u64 + 11));
        assert_eq!(fast.map(k, &segments), Err(Status::BUSY));
        let data = pattern(4, PAGE + 11);
        a.buffer.write(0, &data)?;
        assert_eq!(write(k, &mut a, data.len(), region.remote(0))?, Ended::SUCCESS);
        assert_eq!([b.read(6 * PAGE - 9, 9)?, b.read(PAGE, PAGE + 2)?].concat(), data);
        assert_eq!(write(k, &mut a, data.len(), region.remote(1))?, Ended::REMOTE_ACCESS);
        Ok(())
    })
}
