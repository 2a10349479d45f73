//! Protection domains, regions and their keys.

use ibbus::{
    Status,
    verbs::{Access, Keys, REGION_PAGE_SIZE, RegionInfo, Segment},
};
use ribs_transport::Error;

use crate::{
    ATTRIBUTES, Card, Result,
    memory::{Data, Extent, Memory},
    require,
    runs::Runs,
    send::total,
    table::Table,
};

/// Marks a domain's local key, which is its number otherwise. No region's key has this bit.
const DOMAIN_KEY: u32 = 1 << 31;
const PAGE_SIZE: u64 = REGION_PAGE_SIZE as u64;

/// Device addresses under a key, which is the region's number.
pub struct Region {
    pd: u32,
    access: Access,
    /// What requests call its first byte.
    address: u64,
    /// Empty while an FMR has no live key.
    extents: Runs<u64>,
    /// Zero unless it is an FMR.
    max_pages: u32,
}

impl Region {
    /// A region that gives `extent` the addresses from `address` on.
    pub fn new(pd: u32, access: Access, address: u64, extent: Extent) -> Result<Self> {
        let length = u64::from(extent.length);
        require(length != 0 && address.checked_add(length).is_some())?;
        let mut region = Self::with_room(pd, access, 1)?;
        region.extents.push(extent.address, extent.length)?;
        Ok(Self { address, ..region })
    }

    pub fn fmr(pd: u32, access: Access, max_pages: u32) -> Result<Self> {
        require((1..=ATTRIBUTES.max_fmr_pages).contains(&max_pages))?;
        Ok(Self { max_pages, ..Self::with_room(pd, access, max_pages)? })
    }

    fn with_room(pd: u32, access: Access, count: u32) -> Result<Self> {
        require(access.is_valid())?;
        Ok(Self { pd, access, address: 0, extents: Runs::new(count as usize)?, max_pages: 0 })
    }

    fn info(&self, key: u32) -> RegionInfo {
        let keys = Keys { local: key, remote: key };
        RegionInfo { address: self.address, length: self.extents.length().into(), keys }
    }

    /// Takes only what a card's page list could hold, though anything would work here.
    fn fill(&mut self, segments: &[Segment]) -> Result {
        let end = |segment: &Segment| segment.address.checked_add(segment.length.into());
        let mut previous = None;
        self.address = segments.first().map_or(0, |first| first.address % PAGE_SIZE);
        for run in segments.chunk_by(|one, next| end(one) == Some(next.address)) {
            require(run.iter().all(|segment| segment.length != 0 && end(segment).is_some()))?;
            let (start, length) = (run.first().map_or(0, |first| first.address), total(run));
            require(previous.is_none_or(|end: u64| (end | start).is_multiple_of(PAGE_SIZE)))?;
            let whole = self.address + u64::from(self.extents.length()) + u64::from(length);
            if whole.div_ceil(PAGE_SIZE) > self.max_pages.into() {
                return Err(Status::LIMIT_REACHED);
            }
            self.extents.push(start, length)?;
            previous = run.last().and_then(end);
        }
        Ok(())
    }
}

pub struct Regions {
    pub domains: Table<()>,
    regions: Table<Region>,
}

impl Default for Regions {
    fn default() -> Self {
        let domains = Table::new(ATTRIBUTES.max_pds, DOMAIN_KEY.ilog2());
        Self { domains, regions: Table::new(ATTRIBUTES.max_regions, DOMAIN_KEY.ilog2()) }
    }
}

impl Card {
    /// Returns its number and its local key.
    pub fn alloc_pd(&mut self) -> Result<(u32, u32)> {
        self.regions.domains.insert(()).map(|pd| (pd, pd | DOMAIN_KEY))
    }

    pub fn free_pd(&mut self, pd: u32) -> Result {
        self.regions.domains.remove(pd)
    }

    pub fn register(&mut self, region: Region) -> Result<RegionInfo> {
        self.regions.domains.get(region.pd)?;
        let key = self.regions.regions.insert(region)?;
        Ok(self.regions.regions.get(key)?.info(key))
    }

    pub fn deregister(&mut self, key: u32) -> Result {
        self.regions.regions.remove(key).map(drop)
    }

    /// Replaces `key`, even if it fails.
    pub fn map_fmr(&mut self, key: &mut u32, segments: &[Segment]) -> Result<RegionInfo> {
        if !self.regions.regions.get(*key)?.extents.is_empty() {
            return Err(Status::BUSY);
        }
        require(!segments.is_empty())?;
        let fmr = self.regions.regions.renumber(key)?;
        fmr.fill(segments).inspect_err(|_| fmr.extents.clear())?;
        Ok(fmr.info(*key))
    }

    /// Takes effect at once, as nothing caches a translation.
    pub fn revoke_fmr(&mut self, key: u32) -> Result {
        self.regions.regions.get_mut(key).map(|fmr| fmr.extents.clear())
    }
}

/// The memory that keys open.
#[derive(Clone, Copy)]
pub struct Keyed<'a> {
    pub memory: &'a Memory,
    pub regions: &'a Regions,
}

impl Keyed<'_> {
    /// Whether a region of the domain `pd` has all of `place`, and allows `access`.
    pub fn permits(self, pd: u32, place: Segment, access: Access) -> bool {
        self.locate(pd, place, access).is_some()
    }

    /// Copies to or from the start of `place`, which is checked as a whole.
    pub fn copy(self, pd: u32, place: Segment, access: Access, data: Data) -> Result<(), Error> {
        let (region, offset) = self.locate(pd, place, access).ok_or(Error::LocalProtection)?;
        let (extents, offset) = region.extents.onward(offset);
        data.spread(extents, offset, |start, at, data| self.memory.copy(start + at, data))
    }

    /// Copies to or from a work request's segments, from `offset` on.
    pub fn copy_local(
        self,
        pd: u32,
        segments: &[Segment],
        offset: u32,
        data: Data,
    ) -> Result<(), Error> {
        let access = if data.is_stored() { Access::LOCAL_WRITE } else { Access::empty() };
        let segments = segments.iter().map(|segment| (segment, segment.length));
        data.spread(segments, offset.into(), |segment, at, data| {
            let address = segment.address.checked_add(at).ok_or(Error::LocalProtection)?;
            if segment.key == pd | DOMAIN_KEY {
                return self.memory.copy(address, data);
            }
            self.copy(pd, Segment { address, length: data.len() as u32, ..*segment }, access, data)
        })
    }

    fn locate(&self, pd: u32, place: Segment, access: Access) -> Option<(&Region, u64)> {
        let region = self.regions.regions.get(place.key).ok()?;
        let offset = place.address.checked_sub(region.address)?;
        let fits = offset.checked_add(place.length.into())? <= region.extents.length().into();
        (fits && region.pd == pd && region.access.contains(access)).then_some((region, offset))
    }
}
