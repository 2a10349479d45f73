//! The least driver that can bring a card up, on flat memory. Its QPs talk to each other.

use std::time::Duration;

use ribs_infinihost::{
    PAGE_SIZE,
    av::{AddressPath, AddressVector},
    cmd::{Hcr, MadIfc, MadIfcFlags, Opcode, Status},
    cq::{CqContext, Cqe},
    doorbell::{self, Record, RecordType, SendDoorbell},
    eq::{EqContext, EqState, Eqe},
    init::{InitHca, PageMapping},
    mr::{Access, Mpt, memory_key},
    qp::{MigrationState, Optional, QpContext, QpParams, Service},
    query::{QueryAdapter, QueryFw},
    regs,
    wqe::{DataSegment, END_OF_LIST, NextSegment, SendOpcode, UNIT, UdSegment},
};
use ribs_sim_base::{
    Clock, Trace,
    pci::{DmaFault, Function, Host, Violation},
};
use ribs_sim_fabric::{Fabric, Topology};
use ribs_sim_hca::{Config, Hca, Model};
use ribs_wire::{
    Mtu,
    smp::{PortInfo, Smp},
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

// Host memory.
const INPUT: u64 = 0x1000;
const OUTPUT: u64 = 0x2000;
const EQ: u64 = 0x3000;
pub const CQ: u64 = 0x4000;
const RINGS: u64 = 0x1_0000;
pub const DATA: u64 = 0x2_0000;
/// All of ICM lies here in one piece.
pub const ICM: u64 = 0x40_0000;
pub const FIRMWARE: u64 = 0x80_0000;
const END: usize = 0x100_0000;

// ICM.
pub const QP_TABLE: u64 = 0;
const UAR_TABLE: u64 = 0x8_0000;
pub const MPT_TABLE: u64 = 0x9_0000;
pub const MTT_TABLE: u64 = 0xe_0000;

pub const PD: u32 = 9;
pub const UAR: u32 = 2;
/// All of memory, with every right.
pub const KEY: u32 = memory_key(16);
pub const CQN: u32 = 128;
pub const CQ_SIZE: u32 = 16;
pub const QPS: [u32; 2] = [1024, 1025];
pub const QKEY: u32 = 7;
const LID: u16 = 5;
const RING_SIZE: u16 = 8;
const STRIDE: u32 = 128;

#[derive(Default)]
pub struct Machine {
    memory: Vec<u8>,
    pub intx: bool,
    pub messages: Vec<(u64, u32)>,
}

impl Host for Machine {
    fn dma_read(&mut self, address: u64, data: &mut [u8]) -> Result<(), DmaFault> {
        data.copy_from_slice(
            self.memory.get(address as usize..address as usize + data.len()).ok_or(DmaFault)?,
        );
        Ok(())
    }

    fn dma_write(&mut self, address: u64, data: &[u8]) -> Result<(), DmaFault> {
        self.memory
            .get_mut(address as usize..address as usize + data.len())
            .ok_or(DmaFault)?
            .copy_from_slice(data);
        Ok(())
    }

    fn send_message(&mut self, address: u64, data: u32) {
        self.messages.push((address, data));
    }

    fn set_intx(&mut self, asserted: bool) {
        self.intx = asserted;
    }
}

pub struct Rig {
    pub card: Hca,
    pub host: Machine,
    pub firmware: QueryFw,
    pub trace: Trace,
    clock: Clock,
    events: u64,
    pub completions: u32,
}

pub fn data(address: u64, length: u32) -> DataSegment {
    DataSegment::ZERO.with_address(address).with_byte_count(length).with_lkey(KEY)
}

pub fn datagram(qpn: u32) -> UdSegment {
    let av = AddressVector::ZERO
        .with_port(1)
        .with_pd(PD)
        .with_dlid(LID)
        .with_dgid(AddressVector::NO_GID);
    UdSegment::ZERO
        .with_av(av.with_max_message(AddressVector::MAX_MESSAGE_2048))
        .with_remote_qpn(qpn)
        .with_qkey(QKEY)
}

/// The index of the doorbell record for an object.
pub fn record_index(kind: RecordType, number: u32) -> u32 {
    u32::from(kind.0) * 2 + number % 2
}

/// The address of a QP's WQE.
pub fn wqe_address(kind: RecordType, qpn: u32, counter: u16) -> u32 {
    RINGS as u32
        + (record_index(kind, qpn) * u32::from(RING_SIZE) + u32::from(counter % RING_SIZE)) * STRIDE
}

impl Rig {
    /// A card that is enabled on the bus, and no more.
    pub fn new() -> Self {
        Self::in_topology(&Topology::one_switch(&[Model::Ex.ca("card")]).unwrap())
    }

    /// Likewise, as a topology's first CA.
    pub fn in_topology(topology: &Topology) -> Self {
        let clock = Clock::default();
        let trace = Trace::new(&clock);
        let mut fabric = Fabric::new(&clock, &trace, topology, None);
        let card =
            Hca::new(Config::new(topology.cas().next().unwrap()), &clock, &trace, &mut fabric);
        let host = Machine { memory: vec![0; END], ..Machine::default() };
        let mut rig =
            Self { card, host, firmware: QueryFw::ZERO, trace, clock, events: 0, completions: 0 };
        rig.enable();
        rig
    }

    /// Turns on memory decoding and DMA.
    pub fn enable(&mut self) {
        self.card.config_write(&mut self.host, 4, &[6]);
    }

    /// With the HCA open, one region, one EQ for all events on INTx, and one CQ.
    pub fn open() -> Self {
        Self::new().opened()
    }

    /// Brings a new card to where [`Self::open`] leaves one.
    pub fn opened(self) -> Self {
        let mut rig = self;
        rig.firmware = rig.query(Opcode::QUERY_FW, 0);
        rig.succeed(Opcode::MAP_FA, 1, &PageMapping::new(0, FIRMWARE, 11));
        rig.succeed(Opcode::RUN_FW, 0, &());
        rig.issue(Hcr::ZERO.with_opcode(Opcode::SET_ICM_SIZE).with_in_param(1 << 20)).unwrap();
        rig.succeed(Opcode::MAP_ICM_AUX, 1, &PageMapping::new(0, ICM - 0x4000, 2));
        rig.succeed(Opcode::MAP_ICM, 1, &PageMapping::new(0, ICM, 8));
        let init = InitHca::ZERO
            .with_qpc_base(QP_TABLE)
            .with_log_qps(11)
            .with_uarc_base(UAR_TABLE)
            .with_log_uars(2)
            .with_mpt_base(MPT_TABLE)
            .with_log_mpts(5)
            .with_eqpc_base(0xa_0000)
            .with_srqc_base(0xf_0000)
            .with_log_srqs(7)
            .with_cqc_base(0xb_0000)
            .with_log_cqs(8)
            .with_eqc_base(0xc_0000)
            .with_log_eqs(1)
            .with_mgm_base(0xd_0000)
            .with_log_mgm_entry_size(8)
            .with_log_mgms(1)
            .with_mgm_hash_size(1)
            .with_mtt_base(MTT_TABLE);
        rig.succeed(Opcode::INIT_HCA, 0, &init);
        let region = Mpt::ZERO.with_region(true).with_physical(true).with_access(Access::all());
        rig.succeed(Opcode::SW2HW_MPT, 16, &region.with_key(16).with_pd(PD).with_length(!0));

        rig.put(EQ, &[Eqe::ZERO.with_hardware_owned(true); 64]);
        let pin = rig.query::<QueryAdapter>(Opcode::QUERY_ADAPTER, 0).inta_pin();
        let eq =
            EqContext::ZERO.with_translated(true).with_state(EqState::ARMED).with_interrupt(pin);
        rig.succeed(
            Opcode::SW2HW_EQ,
            1,
            &eq.with_start(EQ).with_log_size(6).with_pd(PD).with_lkey(KEY),
        );
        rig.issue(Hcr::ZERO.with_opcode(Opcode::MAP_EQ).with_in_param(!0).with_in_modifier(1))
            .unwrap();

        rig.put(CQ, &[Cqe::ZERO.with_hardware_owned(true); CQ_SIZE as usize]);
        rig.set_record(RecordType::CQ_SET_CI, CQN, Record::ZERO);
        let cq = CqContext::ZERO
            .with_translated(true)
            .with_start(CQ)
            .with_log_size(CQ_SIZE.ilog2() as u8)
            .with_uar(UAR)
            .with_completion_eqn(1)
            .with_pd(PD)
            .with_lkey(KEY)
            .with_cqn(CQN)
            .with_set_ci_record(record_index(RecordType::CQ_SET_CI, CQN))
            .with_arm_record(record_index(RecordType::CQ_ARM, CQN));
        rig.succeed(Opcode::SW2HW_CQ, CQN, &cq);
        rig
    }

    /// With two QPs that are ready to send, and connected if their service is.
    pub fn with_qps(service: Service) -> Self {
        let mut rig = Self::open();
        let get = Smp::get::<PortInfo>(1);
        let info = rig.mad_ifc(get).attribute::<PortInfo>().unchanged();
        let set = rig.mad_ifc(Smp::set(1, &info.with_lid(LID).with_master_sm_lid(1)));
        assert_eq!(set.attribute::<PortInfo>().lid(), LID);
        for qpn in QPS {
            rig.set_record(RecordType::SQ, qpn, Record::ZERO);
            rig.set_record(RecordType::RQ, qpn, Record::ZERO);
            let params = Self::params(service, qpn);
            for opcode in [Opcode::RST2INIT_QP, Opcode::INIT2RTR_QP, Opcode::RTR2RTS_QP] {
                rig.succeed(opcode, qpn, &params);
            }
        }
        rig
    }

    pub fn params(service: Service, qpn: u32) -> QpParams {
        let (log_size, log_stride) =
            (RING_SIZE.ilog2() as u8, (STRIDE / UNIT as u32).ilog2() as u8);
        let context = QpContext::ZERO
            .with_service(service)
            .with_migration_state(MigrationState::MIGRATED)
            .with_mtu(Mtu::B256.0)
            .with_log_max_message(31)
            .with_log_sq_size(log_size)
            .with_log_sq_stride(log_stride)
            .with_log_rq_size(log_size)
            .with_log_rq_stride(log_stride)
            .with_uar(UAR)
            .with_local_qpn(qpn)
            .with_remote_qpn(qpn ^ 1)
            .with_primary_path(AddressPath::ZERO.with_port(1).with_dlid(LID).with_ack_timeout(1))
            .with_pd(PD)
            .with_wqe_lkey(KEY)
            .with_qkey(QKEY)
            .with_min_rnr_timer(1)
            .with_send_cqn(CQN)
            .with_receive_cqn(CQN)
            .with_sq_base(wqe_address(RecordType::SQ, qpn, 0))
            .with_sq_record(record_index(RecordType::SQ, qpn))
            .with_rq_base(wqe_address(RecordType::RQ, qpn, 0))
            .with_rq_record(record_index(RecordType::RQ, qpn))
            .with_signal_all_sends(true)
            .with_signal_all_receives(true)
            .with_send_write(true)
            .with_send_read(true)
            .with_send_atomic(true)
            .with_remote_write(true)
            .with_remote_read(true)
            .with_remote_atomic(true);
        QpParams::ZERO.with_optional(Optional::empty()).with_context(context)
    }

    pub fn put(&mut self, address: u64, value: &(impl IntoBytes + Immutable + ?Sized)) {
        self.host.dma_write(address, value.as_bytes()).unwrap();
    }

    pub fn get<T: FromBytes>(&self, address: u64) -> T {
        T::read_from_prefix(&self.host.memory[address as usize..]).unwrap().0
    }

    pub fn write(&mut self, offset: u64, value: u32) -> Result<(), Violation> {
        self.card.bar_write(
            &mut self.host,
            regs::REGISTER_BAR,
            offset % regs::REGISTER_BAR_SIZE,
            &value.to_be_bytes(),
        )
    }

    pub fn read(&mut self, offset: u64) -> u32 {
        let mut word = [0; 4];
        self.card
            .bar_read(regs::REGISTER_BAR, offset % regs::REGISTER_BAR_SIZE, &mut word)
            .unwrap();
        u32::from_be_bytes(word)
    }

    pub fn ring(&mut self, register: u64, doorbell: [u8; 8]) -> Result<(), Violation> {
        let offset = u64::from(UAR) * PAGE_SIZE as u64 + register;
        self.card.bar_write(&mut self.host, regs::UAR_BAR, offset, &doorbell)
    }

    /// Lets a second pass.
    pub fn run(&mut self) -> Result<(), Violation> {
        let end = self.clock.now() + Duration::from_secs(1);
        while let Some(deadline) = self.card.deadline().filter(|&deadline| deadline <= end) {
            self.clock.advance_to(deadline);
            self.card.advance(&mut self.host)?;
        }
        self.clock.advance_to(end);
        Ok(())
    }

    /// Issues a command, and returns the register as it is a second later.
    pub fn issue(&mut self, command: Hcr) -> Result<Hcr, Violation> {
        let offsets = (regs::HCR..).step_by(4);
        for (offset, word) in offsets.clone().zip(command.with_go(true).0.as_chunks().0) {
            self.write(offset, u32::from_be_bytes(*word))?;
        }
        self.run()?;
        let words: Vec<_> =
            offsets.take(Hcr::SIZE / 4).map(|offset| self.read(offset).to_be()).collect();
        Ok(Hcr::read_from_bytes(words.as_bytes()).unwrap())
    }

    pub fn command(
        &mut self,
        opcode: Opcode,
        modifier: u32,
        input: &(impl IntoBytes + Immutable),
    ) -> Result<Status, Violation> {
        self.put(INPUT, input);
        let command = Hcr::ZERO
            .with_opcode(opcode)
            .with_in_modifier(modifier)
            .with_in_param(INPUT)
            .with_out_param(OUTPUT);
        let flags = if opcode == Opcode::MAD_IFC { MadIfcFlags::IGNORE_M_KEY.bits() } else { 0 };
        self.issue(command.with_op_modifier(flags)).map(|done| done.status())
    }

    pub fn succeed(&mut self, opcode: Opcode, modifier: u32, input: &(impl IntoBytes + Immutable)) {
        assert_eq!(
            self.command(opcode, modifier, input),
            Ok(Status::OK),
            "{:#?}",
            self.trace.since(0)
        );
    }

    pub fn query<T: FromBytes>(&mut self, opcode: Opcode, modifier: u32) -> T {
        self.succeed(opcode, modifier, &());
        self.get(OUTPUT)
    }

    pub fn mad_ifc(&mut self, smp: Smp) -> Smp {
        self.mad_ifc_on(1, smp)
    }

    pub fn mad_ifc_on(&mut self, port: u32, smp: Smp) -> Smp {
        self.succeed(Opcode::MAD_IFC, port, &MadIfc::ZERO.with_mad(zerocopy::transmute!(smp)));
        self.get(OUTPUT)
    }

    fn record_address(kind: RecordType, number: u32) -> u64 {
        ICM + UAR_TABLE
            + u64::from(UAR) * PAGE_SIZE as u64
            + u64::from(record_index(kind, number)) * Record::SIZE as u64
    }

    pub fn set_record(&mut self, kind: RecordType, number: u32, record: Record) {
        self.put(
            Self::record_address(kind, number),
            &record.with_record_type(kind).with_number(number),
        );
    }

    /// Writes a WQE, links it and counts it in the record. Returns the doorbell for a send.
    pub fn post(
        &mut self,
        kind: RecordType,
        qpn: u32,
        opcode: SendOpcode,
        segments: &[u8],
    ) -> SendDoorbell {
        let counter = self.get::<Record>(Self::record_address(kind, qpn)).counter() as u16;
        let (address, size) = (wqe_address(kind, qpn, counter), 1 + (segments.len() / UNIT) as u8);
        self.put(
            u64::from(address) + 8,
            &[&NextSegment::ZERO.with_always_one(true).0[8..], segments].concat()[..],
        );
        let link = NextSegment::ZERO
            .with_next_address(address)
            .with_next_opcode(opcode)
            .with_next_size(size);
        self.put(
            wqe_address(kind, qpn, counter.wrapping_sub(1)).into(),
            &link.with_next_doorbell(true).0[..8],
        );
        self.set_record(kind, qpn, Record::ZERO.with_counter(u32::from(counter) + 1));
        SendDoorbell::ZERO
            .with_count(1)
            .with_counter(counter)
            .with_opcode(opcode)
            .with_qpn(qpn)
            .with_size(size)
    }

    pub fn post_receive(&mut self, qpn: u32, buffer: DataSegment) {
        self.post(
            RecordType::RQ,
            qpn,
            SendOpcode::NOP,
            [buffer, DataSegment::ZERO.with_lkey(END_OF_LIST)].as_bytes(),
        );
    }

    /// Posts to the first QP without ringing.
    pub fn post_send(&mut self, opcode: SendOpcode, segments: &[&[u8]]) -> SendDoorbell {
        self.post(RecordType::SQ, QPS[0], opcode, &segments.concat())
    }

    /// Sends from the first QP, and lets it happen.
    pub fn send(&mut self, opcode: SendOpcode, segments: &[&[u8]]) {
        let doorbell = self.post_send(opcode, segments);
        self.ring(doorbell::SEND, doorbell.0).and_then(|()| self.run()).unwrap();
    }

    pub fn poll(&mut self) -> Vec<Cqe> {
        let entries = std::iter::from_fn(|| {
            let address = CQ + u64::from(self.completions % CQ_SIZE) * Cqe::SIZE as u64;
            let cqe = Some(self.get::<Cqe>(address)).filter(|cqe| !cqe.hardware_owned())?;
            self.put(address, &cqe.with_hardware_owned(true));
            self.completions += 1;
            self.set_record(
                RecordType::CQ_SET_CI,
                CQN,
                Record::ZERO.with_counter(self.completions),
            );
            Some(cqe)
        });
        entries.collect()
    }

    /// The new events. No test fills the EQ.
    pub fn events(&mut self) -> Vec<Eqe> {
        let entries = (self.events..).map(|index| self.get::<Eqe>(EQ + index * Eqe::SIZE as u64));
        let events: Vec<_> = entries.take_while(|eqe| !eqe.hardware_owned()).collect();
        self.events += events.len() as u64;
        events
    }
}
