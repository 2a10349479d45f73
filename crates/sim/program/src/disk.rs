//! Reads and writes on a disk, and a model of what they must have left there.

use std::{collections::BTreeMap, ops::Range, rc::Rc, time::Duration};

use anyhow::{Result, ensure};
use ribs_sim_kernel::{Address, Operation, Payload, StorageAdapter, Submitted};
use ribs_sim_srp::BLOCK_SIZE;

/// What a class driver allows a command.
const TIMEOUT: Duration = Duration::from_secs(60);

/// READ (10) or WRITE (10), from the block `first` on.
pub fn block_command(first: usize, payload: Payload) -> Operation {
    let (code, length) = match &payload {
        Payload::Out(data) => (0x2a, data.len()),
        Payload::In(length) => (0x28, *length),
        Payload::None => (0x28, 0),
    };
    let (first, count) =
        ((first as u32).to_be_bytes(), ((length / BLOCK_SIZE) as u16).to_be_bytes());
    Operation::Command {
        cdb: [&[code, 0][..], &first, &[0], &count, &[0]].concat(),
        payload,
        timeout: TIMEOUT,
    }
}

struct Pending {
    blocks: Range<usize>,
    /// `None` for a read.
    written: Option<Rc<[u8]>>,
    fate: Submitted,
}

/// What a block may hold beside what was last acknowledged.
#[derive(Clone)]
enum Doubt {
    /// What each write has brought that has failed since.
    Attempts(Vec<Box<[u8]>>),
    Anything,
}

const NO_DOUBT: Doubt = Doubt::Attempts(Vec::new());

/// Seeded requests of mixed sizes. Those that are outstanding together never overlap, and none is
/// repeated if it fails.
pub struct DiskLoad {
    pub address: Address,
    /// How many requests it keeps outstanding.
    pub depth: usize,
    /// Sizes go from one block to this many, which is a power of two.
    pub max_blocks: usize,
    /// The bytes that are still to be asked for.
    pub budget: usize,
    /// The bytes of the requests that have succeeded.
    pub moved: usize,
    /// How many requests have failed, by their SRB status.
    pub failures: BTreeMap<u8, usize>,
    rng: fastrand::Rng,
    disk: Vec<u8>,
    /// For each block.
    doubts: Vec<Doubt>,
    pending: Vec<Pending>,
}

impl DiskLoad {
    /// For a disk of `size` bytes that are all zero. It has no budget yet.
    pub fn new(seed: u64, address: Address, size: usize) -> Self {
        Self {
            address,
            depth: 32,
            max_blocks: (1 << 20) / BLOCK_SIZE,
            budget: 0,
            moved: 0,
            failures: BTreeMap::new(),
            rng: fastrand::Rng::with_seed(seed),
            disk: vec![0; size],
            doubts: vec![NO_DOUBT; size / BLOCK_SIZE],
            pending: Vec::new(),
        }
    }

    pub fn outstanding_writes(&self) -> usize {
        self.pending.iter().filter(|it| it.written.is_some()).count()
    }

    /// Checks what has completed, submits more, and says whether all is done. Without an adapter
    /// it submits nothing.
    pub fn step(&mut self, adapter: Option<StorageAdapter<'_>>) -> Result<bool> {
        while let Some(index) = self.pending.iter().position(|it| it.fate.is_finished()) {
            let Pending { blocks, written, fate } = self.pending.swap_remove(index);
            let reply = fate.take().expect("it has finished");
            if !reply.is_success() {
                *self.failures.entry(reply.srb_status).or_default() += 1;
                self.doubt(blocks, written);
                continue;
            }
            ensure!(reply.transferred == blocks.len() * BLOCK_SIZE, "a success moved too little");
            self.moved += reply.transferred;
            match written {
                None => self.compare(blocks.start, &reply.data)?,
                Some(data) => {
                    self.disk[blocks.start * BLOCK_SIZE..][..data.len()].copy_from_slice(&data);
                    self.doubts[blocks].fill(NO_DOUBT);
                }
            }
        }
        if let Some(adapter) = adapter {
            while self.budget > 0 && self.pending.len() < self.depth && self.submit(&adapter) {}
        }
        Ok(self.budget == 0 && self.pending.is_empty())
    }

    /// Notes a request that may or may not have been executed.
    fn doubt(&mut self, blocks: Range<usize>, written: Option<Rc<[u8]>>) {
        let attempted = written.iter().flat_map(|data| data.chunks(BLOCK_SIZE));
        for (doubt, block) in self.doubts[blocks].iter_mut().zip(attempted) {
            if let Doubt::Attempts(attempts) = doubt {
                attempts.push(block.into());
            }
        }
    }

    /// Says whether it has found room on the disk.
    fn submit(&mut self, adapter: &StorageAdapter<'_>) -> bool {
        let most = 1 << self.rng.u32(0..=self.max_blocks.ilog2());
        let count = if self.rng.bool() { most } else { self.rng.usize(most / 2 + 1..=most) };
        let is_free = |blocks: &Range<usize>| {
            self.pending
                .iter()
                .all(|it| it.blocks.end <= blocks.start || blocks.end <= it.blocks.start)
        };
        let places = (0..100).map(|_| self.rng.usize(0..=self.doubts.len() - count));
        let Some(blocks) = places.map(|first| first..first + count).find(is_free) else {
            return false;
        };
        let length = count * BLOCK_SIZE;
        let written = self.rng.bool().then(|| {
            let mut data = vec![0; length];
            self.rng.fill(&mut data);
            Rc::<[u8]>::from(data)
        });
        let payload = written.clone().map_or(Payload::In(length), Payload::Out);
        let fate = adapter.submit(self.address, block_command(blocks.start, payload));
        self.budget = self.budget.saturating_sub(length);
        self.pending.push(Pending { blocks, written, fate });
        true
    }

    /// Fails unless each block of `data`, from the block `first` on, holds the last write that was
    /// acknowledged or one that has failed since.
    pub fn compare(&self, first: usize, data: &[u8]) -> Result<()> {
        for (block, found) in (first..).zip(data.chunks(BLOCK_SIZE)) {
            let expected = &self.disk[block * BLOCK_SIZE..][..BLOCK_SIZE];
            let is_excused = match &self.doubts[block] {
                Doubt::Attempts(attempts) => attempts.iter().any(|it| **it == *found),
                Doubt::Anything => true,
            };
            ensure!(found == expected || is_excused, "block {block} is not as it was written");
        }
        Ok(())
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.pending.is_empty()
    }

    /// Gives up its requests, which will never end.
    pub(crate) fn abandon(&mut self) {
        std::mem::take(&mut self.pending)
            .into_iter()
            .for_each(|it| self.doubt(it.blocks, it.written));
    }

    /// Gives up what it knows of the disk.
    pub(crate) fn forget(&mut self) {
        self.doubts.fill(Doubt::Anything);
    }

    /// What the disk holds, if no write has failed.
    pub fn disk(&self) -> &[u8] {
        &self.disk
    }
}
