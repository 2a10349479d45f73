//! The mailboxes that give the card its memory and start it and its ports.

use ribs_wire::{
    layout,
    layout::{bytes, dword},
};

use crate::PAGE_SHIFT;

/// The size of an entry in the table of responder resources for RDMA reads and atomics.
pub const RDB_ENTRY_SIZE: usize = 32;

layout! {
    /// One block of host memory for `MAP_FA`, `MAP_ICM_AUX` or `MAP_ICM`. It is aligned to its
    /// size. The firmware relies on ICM being zeroed.
    pub struct PageMapping[0x10] {
        /// For `MAP_ICM` only.
        icm_address: u64 = bytes(0x00, 8),
        tagged_address: u64 = bytes(0x08, 8),
        log_pages: u8 = dword(0x0c, 4, 0),
    }

    /// The input of `INIT_HCA`: where each table lies in ICM, aligned to its size, and how many
    /// entries it has. The reserved entries of each table must be mapped by then.
    pub struct InitHca[0x200] {
        /// Lx only: bit 23 of each MPT key repeats its bit 3, which speeds up look-ups.
        lx_key_optimization: bool = dword(0x0c, 0, 0),
        ipoib_checksum: u8 = dword(0x14, 5, 3),
        big_endian_host: bool = dword(0x14, 1, 1),
        /// Refuse a UD send whose address vector names another port than its QP's.
        check_av_port: bool = dword(0x14, 0, 0),
        qpc_base: u64 = bytes(0x30, 8),
        log_qps: u8 = dword(0x34, 4, 0),
        eec_base: u64 = bytes(0x40, 8),
        log_eecs: u8 = dword(0x44, 4, 0),
        srqc_base: u64 = bytes(0x48, 8),
        log_srqs: u8 = dword(0x4c, 4, 0),
        cqc_base: u64 = bytes(0x50, 8),
        log_cqs: u8 = dword(0x54, 4, 0),
        eqpc_base: u64 = bytes(0x60, 8),
        eeec_base: u64 = bytes(0x70, 8),
        eqc_base: u64 = bytes(0x80, 8),
        log_eqs: u8 = dword(0x84, 4, 0),
        rdb_base: u64 = bytes(0x90, 8),
        mgm_base: u64 = bytes(0xc0, 8),
        log_mgm_entry_size: u16 = dword(0xd0, 15, 0),
        /// How many of the MGM entries start hash chains; a power of two.
        mgm_hash_size: u16 = dword(0xd4, 15, 0),
        log_mgms: u8 = dword(0xd8, 4, 0),
        mpt_base: u64 = bytes(0xf0, 8),
        log_mpts: u8 = dword(0xf8, 5, 0),
        mtt_base: u64 = bytes(0x100, 8),
        /// The size of each UAR's context, which holds its doorbell records.
        log_uarc_pages: u8 = dword(0x128, 23, 16),
        log_uars: u8 = dword(0x128, 15, 8),
        log_uar_pages: u8 = dword(0x128, 7, 0),
        uar_scratch_base: u64 = bytes(0x130, 8),
        uarc_base: u64 = bytes(0x138, 8),
    }

    /// The input of `INIT_IB`, which brings a port's link up.
    pub struct InitIb[0x38] {
        replace_system_image_guid: bool = dword(0x00, 18, 18),
        replace_node_guid: bool = dword(0x00, 17, 17),
        replace_port_guid: bool = dword(0x00, 16, 16),
        mtu_cap: u8 = dword(0x00, 15, 12),
        port_width_cap: u8 = dword(0x00, 11, 8),
        vl_cap: u8 = dword(0x00, 7, 4),
        max_gids: u16 = dword(0x04, 15, 0),
        max_pkeys: u16 = dword(0x08, 15, 0),
        port_guid: u64 = bytes(0x10, 8),
        node_guid: u64 = bytes(0x18, 8),
        system_image_guid: u64 = bytes(0x20, 8),
    }

    /// The input of `SET_IB`.
    pub struct SetIb[0x40] {
        replace_system_image_guid: bool = dword(0x00, 18, 18),
        reset_qkey_violations: bool = dword(0x00, 0, 0),
        capability_mask: u32 = dword(0x04, 31, 0),
        system_image_guid: u64 = bytes(0x08, 8),
    }
}

impl PageMapping {
    pub fn new(icm_address: u64, bus_address: u64, log_pages: u8) -> Self {
        Self::ZERO
            .with_icm_address(icm_address)
            .with_tagged_address(bus_address)
            .with_log_pages(log_pages)
    }

    pub fn bus_address(&self) -> u64 {
        self.tagged_address() >> PAGE_SHIFT << PAGE_SHIFT
    }
}

impl InitHca {
    /// The QP, EE, SRQ, CQ and EQ tables keep their sizes in these bits of their bases. So set
    /// the base first, and mask it when reading.
    pub const SIZE_BITS: u64 = 0x1f;
}
