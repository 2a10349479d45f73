//! Fast memory regions: MPT and MTT entries that the driver rewrites where they lie in ICM.

use alloc::vec::Vec;
use core::sync::atomic::Ordering;

use ibbus::{
    Passive, Status,
    verbs::{Access, Callback, Keys, RegionInfo, Segment},
};
use ribs_infinihost::mr::{MPT_SOFTWARE_OWNED, Mpt, Mtt, memory_key, mpt_key};
use triomphe::Arc;

use crate::{
    Platform, Result,
    card::{Card, Held},
    memory::{Memory, Ring},
    mr::{Pd, TAG_SHIFT, for_each_page, rights},
    profile::{LOG_MPTS, MTTS_PER_SEGMENT, Table},
    require,
    revocation::Lease,
    shared,
};

const SEGMENT_SIZE: usize = MTTS_PER_SEGMENT * Mtt::SIZE;

pub struct Entries<P: Platform> {
    mpt: Ring<P, { Mpt::SIZE }>,
    /// One for each segment, as they may lie in different chunks of ICM.
    mtt: Vec<Memory<P>>,
    max_pages: usize,
    index: u32,
    /// The last that was given out, as the MPT entry holds it.
    key: u32,
    lease: Arc<Lease<P>>,
}

pub type Fmr<P> = Held<P, Entries<P>>;

impl<P: Platform> Entries<P> {
    /// Sets who owns the MPT entry, after all earlier writes and before all later ones.
    fn set_status(&self, status: u8) {
        let word = self.mpt.first().word::<0>();
        let entry: Mpt = self.mpt.first().read::<0, _>();
        let [first, ..]: [u32; Mpt::SIZE / 4] = zerocopy::transmute!(entry.with_status(status));
        word.store(first, Ordering::SeqCst);
    }

    /// Gives the card the entry with a new extent. Software must own it.
    fn publish(&self, start: u64, length: u64) {
        let entry: Mpt = self.mpt.first().read::<0, _>();
        let entry = entry.with_key(self.key).with_lkey(self.key);
        self.mpt.first().write::<0, _>(entry.with_start(start).with_length(length));
        self.set_status(0);
    }
}

pub fn create<P: Platform>(
    passive: &Passive,
    pd: &Held<P, Pd>,
    max_pages: u32,
    access: Access,
    revoked: Callback,
) -> Result<Fmr<P>> {
    let card = &pd.card;
    require((1..=card.limits.attributes.max_fmr_pages).contains(&max_pages))?;
    let (max_pages, access) = (max_pages as usize, rights(access)?);
    let lease = shared(Lease::new(revoked))?;
    let (fmr, ()) = Card::create(card, passive, |transaction| {
        let mtt_address = transaction.create_mtt(max_pages)?;
        let empty = Mpt::ZERO.with_pd(pd.object.number).with_access(access);
        let key = mpt_key(transaction.create_mpt(empty.with_mtt_address(mtt_address))?);

        let icm = &mut transaction.resources.icm;
        let index = key % (1 << card.limits.log_mpts);
        let address = icm.address(Table::Mpt, index);
        let mpt = icm.memory(Table::Mpt, address, Mpt::SIZE)?.for_queues();
        let mpt = Ring::<P, _>::new(mpt, Mpt::SIZE as u32, 0)?;
        let (mut mtt, segments) = (Vec::new(), max_pages.div_ceil(MTTS_PER_SEGMENT));
        mtt.try_reserve_exact(segments)?;
        for address in (mtt_address..).step_by(SEGMENT_SIZE).take(segments) {
            mtt.push(icm.memory(Table::Mtt, address, SEGMENT_SIZE)?);
        }
        card.revocations.admit()?;
        Ok((Entries { mpt, mtt, max_pages, index, key, lease }, ()))
    })?;
    Ok(fmr)
}

pub fn map<P: Platform>(fmr: &mut Fmr<P>, segments: &[Segment]) -> Result<RegionInfo> {
    let (card, entries) = (&fmr.card, &mut fmr.object);
    if !card.chip.is_alive() {
        return Err(Status::LOST.into());
    } else if !entries.lease.is_over() {
        return Err(Status::BUSY.into());
    }
    entries.set_status(MPT_SOFTWARE_OWNED);
    let pieces = segments.iter().map(|segment| (segment.address, segment.length));
    let bytes = for_each_page(pieces, |index, page| {
        let segment =
            entries.mtt.get(index / MTTS_PER_SEGMENT).filter(|_| index < entries.max_pages);
        segment
            .ok_or(Status::LIMIT_REACHED)?
            .write(index % MTTS_PER_SEGMENT * Mtt::SIZE, &Mtt::new(page).0)
    })?;
    // All bits above the index count the uses, but a card that optimizes keys has only the top 8.
    let step = 1 << if card.limits.optimizes_keys { TAG_SHIFT } else { LOG_MPTS };
    entries.key = entries.key.wrapping_add(step);
    let (address, length, key) = (bytes.start, bytes.end - bytes.start, memory_key(entries.key));
    entries.publish(address, length);
    entries.lease.begin();
    Ok(RegionInfo { address, length, keys: Keys { local: key, remote: key } })
}

pub fn revoke<P: Platform>(fmr: &mut Fmr<P>) -> Status {
    fmr.object.set_status(MPT_SOFTWARE_OWNED);
    fmr.card.revocations.request(&fmr.object.lease)
}

pub fn destroy<P: Platform>(fmr: Fmr<P>, passive: &Passive) {
    let entries = &fmr.object;
    fmr.card.revocations.dismiss(&entries.lease);
    // Firmware takes back only an entry that the card owns.
    entries.set_status(MPT_SOFTWARE_OWNED);
    entries.publish(0, 0);
    if !entries.lease.is_over() {
        fmr.card.sync_tpt(passive);
    }
    // The entry's next user goes on from the last key, unless the card is lost and has none.
    let last = (entries.key >> TAG_SHIFT) as u8;
    _ = fmr.card.control(passive, |card| card.key_tag(entries.index).map(|tag| *tag = last));
    fmr.destroy(passive, |_, _| {});
}
