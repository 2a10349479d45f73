//! What the firmware says about itself and the card.

use core::fmt;

use ribs_wire::{
    flags, layout,
    layout::{bytes, dword},
};

layout! {
    /// The output of `QUERY_FW`. Register addresses count modulo the size of BAR 0.
    pub struct QueryFw[0x100] {
        /// How many pages `MAP_FA` must supply.
        fw_pages: u16 = dword(0x00, 31, 16),
        major: u16 = dword(0x00, 15, 0),
        subminor: u16 = dword(0x04, 31, 16),
        minor: u16 = dword(0x04, 15, 0),
        /// Limits the commands that may await their events at once.
        log_max_commands: u8 = dword(0x0c, 7, 0),
        clear_interrupt: u64 = bytes(0x20, 8),
        error_buffer: u64 = bytes(0x30, 8),
        error_buffer_words: u32 = dword(0x38, 31, 0),
        eq_arm: u64 = bytes(0x40, 8),
        eq_set_ci: u64 = bytes(0x48, 8),
    }

    /// The output of `QUERY_DEV_LIM`. Reserved objects are the first of their kind.
    pub struct DevLim[0x100] {
        log_max_srq_size: u8 = dword(0x10, 31, 24),
        log_max_qp_size: u8 = dword(0x10, 23, 16),
        log_reserved_qps: u8 = dword(0x10, 11, 8),
        log_max_qps: u8 = dword(0x10, 4, 0),
        log_reserved_srqs: u8 = dword(0x14, 31, 28),
        log_max_srqs: u8 = dword(0x14, 20, 16),
        log_reserved_eecs: u8 = dword(0x14, 11, 8),
        log_max_eecs: u8 = dword(0x14, 4, 0),
        log_max_cq_size: u8 = dword(0x18, 23, 16),
        log_reserved_cqs: u8 = dword(0x18, 11, 8),
        log_max_cqs: u8 = dword(0x18, 4, 0),
        log_max_mpts: u8 = dword(0x1c, 21, 16),
        log_reserved_eqs: u8 = dword(0x1c, 11, 8),
        log_max_eqs: u8 = dword(0x1c, 2, 0),
        /// In entries of 8 bytes.
        log_reserved_mtts: u8 = dword(0x20, 31, 28),
        log_max_region_size: u8 = dword(0x20, 23, 16),
        log_reserved_mpts: u8 = dword(0x20, 11, 8),
        log_max_mtt_segments: u8 = dword(0x20, 5, 0),
        /// Limits the RDMA reads and atomics that one QP may have outstanding.
        log_max_requester_per_qp: u8 = dword(0x28, 21, 16),
        log_max_responder_per_qp: u8 = dword(0x28, 5, 0),
        log_max_responder_total: u8 = dword(0x2c, 5, 0),
        resize_srq: bool = dword(0x30, 0, 0),
        local_ca_ack_delay: u8 = dword(0x34, 20, 16),
        /// As PortInfo encodes it, like `max_port_width` and `max_vl`.
        max_mtu: u8 = dword(0x34, 15, 12),
        max_port_width: u8 = dword(0x34, 11, 8),
        max_vl: u8 = dword(0x34, 7, 4),
        ports: u8 = dword(0x34, 3, 0),
        log_max_gids: u8 = dword(0x38, 3, 0),
        /// A bit for each [`crate::av::StaticRate`] that the card has.
        static_rates: u16 = dword(0x3c, 31, 16),
        log_max_pkeys: u8 = dword(0x3c, 3, 0),
        capabilities: Capabilities = dword(0x44, 31, 0),
        reserved_uars: u8 = dword(0x48, 31, 28),
        log_uar_bar_megabytes: u8 = dword(0x48, 21, 16),
        log_min_page_size: u8 = dword(0x48, 7, 0),
        max_send_sge: u8 = dword(0x50, 23, 16),
        max_send_wqe_size: u16 = dword(0x50, 15, 0),
        max_receive_sge: u8 = dword(0x54, 23, 16),
        max_receive_wqe_size: u16 = dword(0x54, 15, 0),
        log_max_qps_per_group: u8 = dword(0x60, 23, 16),
        reserved_mgms: u8 = dword(0x60, 11, 8),
        log_max_groups: u8 = dword(0x60, 7, 0),
        reserved_pds: u8 = dword(0x64, 31, 28),
        log_max_pds: u8 = dword(0x64, 21, 16),
        eec_entry_size: u16 = dword(0x80, 31, 16),
        qpc_entry_size: u16 = dword(0x80, 15, 0),
        eeec_entry_size: u16 = dword(0x84, 31, 16),
        /// Of the extended QP context.
        eqpc_entry_size: u16 = dword(0x84, 15, 0),
        eqc_entry_size: u16 = dword(0x88, 31, 16),
        cqc_entry_size: u16 = dword(0x88, 15, 0),
        srqc_entry_size: u16 = dword(0x8c, 31, 16),
        uar_scratch_entry_size: u16 = dword(0x8c, 15, 0),
        mtt_entry_size: u16 = dword(0x90, 31, 16),
        mpt_entry_size: u16 = dword(0x90, 15, 0),
        lam_required: bool = dword(0x9c, 0, 0),
        max_icm_size: u64 = bytes(0xa0, 8),
    }

    /// The output of `QUERY_ADAPTER`.
    pub struct QueryAdapter[0x100] {
        /// The interrupt number of an EQ that uses INTx, and the bit that clears it.
        inta_pin: u8 = dword(0x10, 31, 24),
        vsd_signature: u16 = dword(0x20, 31, 16),
        topspin_board_id: [u8; 64] = bytes(0x40, 64),
        /// Text with the bytes of each word reversed.
        swapped_board_id: [u8; 16] = bytes(0xf0, 16),
        vsd_end_signature: u16 = dword(0xfc, 15, 0),
    }
}

flags! {
    pub struct Capabilities: u32 {
        const RC = 1 << 0;
        const UC = 1 << 1;
        const UD = 1 << 2;
        const SRQ = 1 << 6;
        const IPOIB_CHECKSUM = 1 << 7;
        const BAD_PKEY_COUNTER = 1 << 8;
        const BAD_QKEY_COUNTER = 1 << 9;
        const MEMORY_WINDOWS = 1 << 16;
        const AUTO_PATH_MIGRATION = 1 << 17;
        const ATOMIC = 1 << 18;
        const RAW_MULTICAST = 1 << 19;
        const UD_AV_PORT_CHECK = 1 << 20;
        const UD_MULTICAST = 1 << 21;
    }
}

/// Major, minor and subminor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FirmwareVersion(pub u16, pub u16, pub u16);

impl fmt::Display for FirmwareVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

impl QueryFw {
    pub fn version(&self) -> FirmwareVersion {
        FirmwareVersion(self.major(), self.minor(), self.subminor())
    }
}

impl QueryAdapter {
    const TOPSPIN_SIGNATURE: u16 = 0x5ad;

    /// The board's identifier, padded with zeros.
    pub fn board_id(&self) -> [u8; 64] {
        if [self.vsd_signature(), self.vsd_end_signature()] == [Self::TOPSPIN_SIGNATURE; 2] {
            return self.topspin_board_id();
        }
        let swapped = self.swapped_board_id();
        core::array::from_fn(|index| swapped.get(index ^ 3).copied().unwrap_or(0))
    }
}
