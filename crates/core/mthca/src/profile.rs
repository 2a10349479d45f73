//! How many objects of each kind there can be, and where their contexts lie in ICM.

use core::{cmp::Reverse, ops::Range};

use ibbus::verbs::{self, HcaAttributes};
use ribs_infinihost::{
    PAGE_SHIFT, PAGE_SIZE,
    init::{InitHca, InitIb, RDB_ENTRY_SIZE},
    mcg::Mgm,
    mr::Mtt,
    query::{Capabilities, DevLim},
};
use ribs_queues::{connected, wq};
use ribs_wire::qp;

use crate::{EQ_COUNT, Error, Result, mcg};

// The most that the driver asks for, as binary logarithms; the firmware may offer less. Unused
// contexts cost only address space, but every CQ needs an entry in the completion EQ, which is
// contiguous, and the multicast table is mapped whole.
pub const LOG_QPS: u8 = 14;
const LOG_CQS: u8 = 11;
const LOG_EQS: u8 = 5;
const LOG_PDS: u8 = 15;
pub const LOG_MPTS: u8 = 17;
const LOG_MTT_SEGMENTS: u8 = 20;
const LOG_MGMS: u8 = 11;
const LOG_UARC_PAGES: u8 = 6;
/// The largest ring whose size a QP context can hold.
const LOG_QP_DEPTH: u8 = 15;
const LOG_CQ_DEPTH: u8 = 22;
/// Enough for 2 MiB at any alignment. Mapping writes an entry for each, at DISPATCH_LEVEL.
const FMR_PAGES: u32 = 513;
/// The reads and atomics that each QP can serve at once.
const LOG_RESPONDER_DEPTH: u8 = 2;
/// The most that a QP context can hold.
const LOG_REQUESTER_DEPTH: u8 = 7;

/// MTT entries are handed out this many at a time.
pub const MTTS_PER_SEGMENT: usize = 8;
/// Responder resources for each QP.
pub const RDB_BYTES_PER_QP: usize = RDB_ENTRY_SIZE << LOG_RESPONDER_DEPTH;
/// The size of a UAR's context, which holds its doorbell records.
pub const UARC_SIZE: usize = PAGE_SIZE << LOG_UARC_PAGES;
pub const MAX_PORTS: usize = 2;

/// Declares an enumeration that indexes arrays.
macro_rules! kinds {
    ($(#[$meta:meta])* $name:ident { $($kind:ident),+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($kind),+ }

        impl $name {
            pub const COUNT: usize = [$(Self::$kind),+].len();
            pub const ALL: [Self; Self::COUNT] = [$(Self::$kind),+];

            #[expect(clippy::indexing_slicing, reason = "there is an element for each kind")]
            pub fn of<T>(self, all: &mut [T; Self::COUNT]) -> &mut T {
                &mut all[self as usize]
            }
        }
    };
}

kinds! {
    /// What the driver numbers.
    Pool { Pd, Mpt, MttSegment, Cq, Qp, Srq, RecordPair, Uar }
}

kinds! {
    /// The tables in ICM.
    Table { Qp, ExtendedQp, Rdb, Ee, ExtendedEe, Srq, Cq, Eq, Mgm, Mpt, Mtt, UarScratch, Uarc }
}

/// A table's place in ICM.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extent {
    pub base: u64,
    pub entry_size: u64,
    pub log_entries: u8,
    /// How many entries, from the first, must be mapped before `INIT_HCA`.
    pub reserved: u32,
}

impl Extent {
    fn new(entry_size: impl Into<u64>, log_entries: u8, reserved: u32) -> Self {
        Self { base: 0, entry_size: entry_size.into(), log_entries, reserved }
    }

    pub fn size(&self) -> u64 {
        (self.entry_size << self.log_entries).next_power_of_two().max(PAGE_SIZE as u64)
    }

    fn unreserved(&self) -> Range<u32> {
        self.reserved..1 << self.log_entries
    }
}

/// What the verbs need to know of the firmware's limits.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    pub attributes: HcaAttributes,
    pub port: InitIb,
    pub static_rates: u16,
    pub optimizes_keys: bool,
    pub log_mpts: u8,
    pub first_eq: u8,
    /// QP0 of both ports, then QP1 of both, start here.
    pub first_special_qp: u32,
    pub uar: u32,
}

impl Limits {
    pub fn has_port(&self, port: u16) -> bool {
        (1..=self.attributes.ports).contains(&port)
    }

    /// The number by which peers and clients know the QP that the card calls `number`.
    pub fn wire_qpn(&self, number: u32) -> u32 {
        match number.wrapping_sub(self.first_special_qp) / MAX_PORTS as u32 {
            special @ (qp::SMI | qp::GSI) => special,
            _ => number,
        }
    }
}

pub struct Profile {
    pub limits: Limits,
    pub pools: [Range<u32>; Pool::COUNT],
    pub tables: [Extent; Table::COUNT],
    pub icm_size: u64,
}

impl Profile {
    pub fn new(offer: &DevLim, optimizes_keys: bool) -> Result<Self> {
        let usable = |valid, what| if valid { Ok(()) } else { Err(Error::Unusable(what)) };
        usable((1..=MAX_PORTS).contains(&offer.ports().into()), "a number of ports")?;
        usable(u32::from(offer.log_min_page_size()) <= PAGE_SHIFT, "a page size")?;
        usable(offer.log_uar_bar_megabytes() <= 12, "a size of BAR 2")?;

        let mut tables = Table::ALL.map(|table| extent(table, offer));
        let icm_size = pack(&mut tables);
        usable(icm_size <= offer.max_icm_size(), "a limit on context memory")?;
        let overbooked = |table: &Extent| table.reserved > table.unreserved().end;
        usable(!tables.iter().any(overbooked), "a number of reserved objects")?;

        let mut unreserved = |table: Table| table.of(&mut tables).unreserved();
        let first_special_qp = unreserved(Table::Qp).start.next_multiple_of(2);
        let has_srqs = offer.capabilities().contains(Capabilities::SRQ);
        // The page after the reserved ones is for commands by doorbell.
        let uar = u32::from(offer.reserved_uars()) + 1;
        let mut pools = Pool::ALL.map(|pool| match pool {
            Pool::Pd => offer.reserved_pds().into()..1 << offer.log_max_pds().min(LOG_PDS),
            Pool::Mpt => unreserved(Table::Mpt),
            Pool::MttSegment => unreserved(Table::Mtt),
            Pool::Cq => unreserved(Table::Cq),
            Pool::Qp => first_special_qp + 2 * MAX_PORTS as u32..unreserved(Table::Qp).end,
            Pool::Srq if has_srqs => unreserved(Table::Srq),
            Pool::Srq => 0..0,
            Pool::RecordPair => 0..(UARC_SIZE / 16) as u32,
            Pool::Uar => uar + 1..unreserved(Table::Uarc).end,
        });
        let mut needed = Pool::ALL.into_iter().filter(|&pool| pool != Pool::Srq);
        usable(needed.all(|pool| !Range::is_empty(pool.of(&mut pools))), "a number of objects")?;
        let first_eq = 1u32 << offer.log_reserved_eqs();
        usable(first_eq + EQ_COUNT as u32 <= unreserved(Table::Eq).end, "a number of EQs")?;

        let mut count = |pool: Pool| pool.of(&mut pools).len() as u32;
        let max_receive_segments =
            wq::max_segments(offer.max_receive_sge(), offer.max_receive_wqe_size(), wq::NEXT_HEAD);
        let max_srqs = count(Pool::Srq);
        let if_srqs = |limit| if max_srqs > 0 { limit } else { 0 };
        let mut capabilities = verbs::Capabilities::FMR;
        capabilities.set(verbs::Capabilities::SRQ, max_srqs > 0);
        capabilities
            .set(verbs::Capabilities::ATOMICS, offer.capabilities().contains(Capabilities::ATOMIC));
        let attributes = HcaAttributes {
            ports: offer.ports().into(),
            // The driver has a PD of its own, with its key and a region for each EQ.
            max_pds: count(Pool::Pd) - 1,
            max_regions: count(Pool::Mpt).saturating_sub(1 + EQ_COUNT as u32),
            max_cqs: count(Pool::Cq),
            max_cq_depth: (1 << offer.log_max_cq_size().min(LOG_CQ_DEPTH)) - 1,
            max_qps: count(Pool::Qp),
            max_qp_depth: 1 << offer.log_max_qp_size().min(LOG_QP_DEPTH),
            max_datagram_segments: wq::max_segments(
                offer.max_send_sge(),
                offer.max_send_wqe_size(),
                wq::DATAGRAM_HEAD,
            ),
            max_receive_segments,
            // Half of the table starts chains. The other half suffices however groups collide.
            max_groups: unreserved(Table::Mgm).end / 2,
            max_qps_per_group: (1 << offer.log_max_qps_per_group().min(8)).min(mcg::MAX_MEMBERS),
            capabilities,
            max_send_segments: wq::max_segments(
                offer.max_send_sge(),
                offer.max_send_wqe_size(),
                connected::RDMA_HEAD,
            ),
            max_inline_bytes: connected::max_inline_bytes(offer.max_send_wqe_size()),
            max_srqs,
            // One of the ring's WQEs always stays free.
            max_srq_depth: if_srqs((1 << offer.log_max_srq_size().min(LOG_QP_DEPTH)) - 1),
            max_srq_segments: if_srqs(max_receive_segments),
            max_fmr_pages: FMR_PAGES,
            max_requester_depth: 1 << offer.log_max_requester_per_qp().min(LOG_REQUESTER_DEPTH),
            max_responder_depth: 1 << offer.log_max_responder_per_qp().min(LOG_RESPONDER_DEPTH),
            ack_delay: offer.local_ca_ack_delay(),
            ..HcaAttributes::default()
        };
        let limits = Limits {
            attributes,
            port: InitIb::ZERO
                .with_mtu_cap(offer.max_mtu())
                .with_port_width_cap(offer.max_port_width())
                .with_vl_cap(offer.max_vl())
                .with_max_gids(1 << offer.log_max_gids())
                .with_max_pkeys(1 << offer.log_max_pkeys()),
            // Old firmware does not say. An Lx has all four rates, and an Ex the first two.
            static_rates: match offer.static_rates() {
                0 if optimizes_keys => 0b1111,
                0 => 0b11,
                rates => rates,
            },
            optimizes_keys,
            log_mpts: Table::Mpt.of(&mut tables).log_entries,
            first_eq: first_eq as u8,
            first_special_qp,
            uar,
        };
        Ok(Self { limits, pools, tables, icm_size })
    }

    pub fn init_hca(&self) -> InitHca {
        let [qp, extended_qp, rdb, ee, extended_ee, srq, cq, eq, mgm, mpt, mtt, scratch, uarc] =
            self.tables;
        InitHca::ZERO
            .with_lx_key_optimization(self.limits.optimizes_keys)
            .with_check_av_port(true)
            .with_qpc_base(qp.base)
            .with_log_qps(qp.log_entries)
            .with_eqpc_base(extended_qp.base)
            .with_rdb_base(rdb.base)
            .with_eec_base(ee.base)
            .with_eeec_base(extended_ee.base)
            .with_srqc_base(srq.base)
            .with_log_srqs(srq.log_entries)
            .with_cqc_base(cq.base)
            .with_log_cqs(cq.log_entries)
            .with_eqc_base(eq.base)
            .with_log_eqs(eq.log_entries)
            .with_mgm_base(mgm.base)
            .with_log_mgm_entry_size(mgm.entry_size.trailing_zeros() as u16)
            .with_mgm_hash_size(self.limits.attributes.max_groups as u16)
            .with_log_mgms(mgm.log_entries)
            .with_mpt_base(mpt.base)
            .with_log_mpts(mpt.log_entries)
            .with_mtt_base(mtt.base)
            .with_uar_scratch_base(scratch.base)
            .with_uarc_base(uarc.base)
            .with_log_uarc_pages(LOG_UARC_PAGES)
            .with_log_uars(uarc.log_entries)
    }
}

fn extent(table: Table, offer: &DevLim) -> Extent {
    let log_qps = offer.log_max_qps().min(LOG_QPS);
    let reserved_qps = 1 << offer.log_reserved_qps();
    let log_uars = offer.log_uar_bar_megabytes() + (20 - PAGE_SHIFT as u8);
    match table {
        Table::Qp => Extent::new(offer.qpc_entry_size(), log_qps, reserved_qps),
        Table::ExtendedQp => Extent::new(offer.eqpc_entry_size(), log_qps, reserved_qps),
        Table::Rdb => Extent::new(RDB_BYTES_PER_QP as u64, log_qps, 0),
        Table::Srq if offer.capabilities().contains(Capabilities::SRQ) => Extent::new(
            offer.srqc_entry_size(),
            offer.log_max_srqs().min(LOG_QPS),
            1 << offer.log_reserved_srqs(),
        ),
        Table::Srq | Table::Ee | Table::ExtendedEe => Extent::default(),
        Table::Cq => Extent::new(
            offer.cqc_entry_size(),
            offer.log_max_cqs().min(LOG_CQS),
            1 << offer.log_reserved_cqs(),
        ),
        Table::Eq => {
            let log_eqs = offer.log_max_eqs().min(LOG_EQS);
            Extent::new(offer.eqc_entry_size(), log_eqs, 1 << log_eqs)
        }
        Table::Mgm => {
            let log_mgms = offer.log_max_groups().clamp(1, LOG_MGMS);
            Extent::new(size_of::<Mgm>() as u64, log_mgms, 1 << log_mgms)
        }
        Table::Mpt => Extent::new(
            offer.mpt_entry_size(),
            offer.log_max_mpts().min(LOG_MPTS),
            1 << offer.log_reserved_mpts(),
        ),
        Table::Mtt => Extent::new(
            (MTTS_PER_SEGMENT * Mtt::SIZE) as u64,
            LOG_MTT_SEGMENTS,
            (1u32 << offer.log_reserved_mtts()).div_ceil(MTTS_PER_SEGMENT as u32),
        ),
        Table::UarScratch => Extent::new(offer.uar_scratch_entry_size(), log_uars, 0),
        Table::Uarc => Extent::new(UARC_SIZE as u64, log_uars, 0),
    }
}

/// Gives each table a base and returns the total size. As sizes are powers of two, placing the
/// largest first aligns each table to its size without gaps.
fn pack(tables: &mut [Extent; Table::COUNT]) -> u64 {
    let mut order = tables.each_mut();
    order.sort_unstable_by_key(|table| Reverse(table.size()));
    order.into_iter().fold(0, |base, table| {
        table.base = base;
        base + table.size()
    })
}
