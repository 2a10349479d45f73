//! Reset, commands, borrowed memory and interrupts.

use ribs_infinihost::{
    cmd::{Hcr, Opcode, Status},
    eq::{EqContext, EventType, INTERRUPT_MSI_X},
    init::PageMapping,
    mr::Mpt,
    qp::Service,
    query::QueryAdapter,
    regs::{self, CatastrophicKind},
};
use ribs_sim_base::pci::Function;
use ribs_sim_fabric::Topology;
use ribs_wire::{
    Guid,
    smp::{GuidInfo, NodeInfo, Smp},
};

use crate::{
    assert_violation,
    rig::{FIRMWARE, ICM, QP_TABLE, QPS, Rig},
};

const MSI_X_CONTROL: u16 = 0x86;
const MSI_X_TABLE: u64 = 0x8_2000;

fn config(rig: &mut Rig, offset: u16) -> u32 {
    let mut word = [0; 4];
    rig.card.config_read(offset, &mut word);
    u32::from_le_bytes(word)
}

fn nop_by_event(rig: &mut Rig) {
    rig.issue(Hcr::ZERO.with_opcode(Opcode::NOP).with_event(true).with_token(0x1234)).unwrap();
    let events = rig.events();
    assert_eq!(
        events.iter().map(|eqe| (eqe.event_type(), eqe.token())).collect::<Vec<_>>(),
        [(EventType::COMMAND, 0x1234)]
    );
}

#[test]
fn a_reset_clears_configuration_space_and_the_msi_x_table() {
    let mut rig = Rig::open();
    rig.card.config_write(&mut rig.host, 0x18, &[!0; 4]);
    assert_eq!(config(&mut rig, 0x18), 0xff80_000c);
    rig.write(MSI_X_TABLE, 1).unwrap();
    rig.write(regs::RESET, regs::RESET_VALUE).unwrap();
    assert_eq!(config(&mut rig, 0), !0);
    rig.run().unwrap();
    assert_eq!([0, 0x18].map(|offset| config(&mut rig, offset)), [0x6282_15b3, 0xc]);
    assert_eq!(rig.read(regs::HCR), !0);

    rig.card.config_write(&mut rig.host, 4, &[6]);
    assert_eq!(rig.read(MSI_X_TABLE), 0);
    assert_eq!(rig.command(Opcode::QUERY_DEV_LIM, 0, &()), Ok(Status::BAD_SYSTEM_STATE));
}

#[test]
fn the_firmware_needs_all_of_its_memory_and_keeps_it() {
    let mut rig = Rig::new();
    assert_eq!(
        rig.command(Opcode::MAP_FA, 1, &PageMapping::new(0, FIRMWARE + 0x1000, 1)),
        Ok(Status::BAD_PARAMETER)
    );
    rig.succeed(Opcode::MAP_FA, 1, &PageMapping::new(0, FIRMWARE, 10));
    assert_eq!(rig.command(Opcode::RUN_FW, 0, &()), Ok(Status::BAD_SYSTEM_STATE));
    assert!(rig.trace.since(0).last().unwrap().text.contains("1024 of its 1284 pages"));
    rig.put(FIRMWARE, &0u64);
    assert_violation(rig.command(Opcode::UNMAP_FA, 0, &()), "was overwritten");
}

#[test]
fn commands_on_objects_are_checked() {
    let mut rig = Rig::open();
    let (region, qp) =
        (Mpt::ZERO.with_region(true).with_physical(true), Rig::params(Service::UD, QPS[0]));
    for (index, status) in
        [(15, Status::BAD_RESOURCE), (16, Status::BAD_RESOURCE_STATE), (32, Status::BAD_INDEX)]
    {
        assert_eq!(rig.command(Opcode::SW2HW_MPT, index, &region.with_key(index)), Ok(status));
    }
    assert_eq!(rig.command(Opcode::INIT2RTR_QP, QPS[0], &qp), Ok(Status::BAD_QP_STATE));
    let too_deep = qp.with_context(qp.context().with_log_sq_size(15));
    assert_eq!(rig.command(Opcode::RST2INIT_QP, QPS[0], &too_deep), Ok(Status::EXCEEDS_LIMIT));
    assert_eq!(rig.command(Opcode(0x777), 0, &()), Ok(Status::BAD_OPCODE));
    assert_eq!(rig.card.probe().counters().refusals, 6);
}

#[test]
fn a_context_needs_zeroed_icm_for_as_long_as_it_lives() {
    let (entry, params) = (QP_TABLE + u64::from(QPS[0]) * 256, Rig::params(Service::UD, QPS[0]));
    let unmap = Hcr::ZERO.with_opcode(Opcode::UNMAP_ICM).with_in_param(entry).with_in_modifier(1);

    let mut rig = Rig::open();
    rig.put(ICM + entry + 255, &1u8);
    assert_violation(rig.command(Opcode::RST2INIT_QP, QPS[0], &params), "not zeroed");

    let mut rig = Rig::open();
    rig.issue(unmap).unwrap();
    assert_violation(rig.command(Opcode::RST2INIT_QP, QPS[0], &params), "not mapped");

    assert_violation(Rig::with_qps(Service::UD).issue(unmap), "kept a context there");
}

#[test]
fn intx_stays_asserted_until_cleared_and_needs_arming() {
    let mut rig = Rig::open();
    let (offset, mask) =
        regs::bit_of_wide_register(rig.query::<QueryAdapter>(Opcode::QUERY_ADAPTER, 0).inta_pin());
    let (clear, arm) = (rig.firmware.clear_interrupt() + offset, rig.firmware.eq_arm() + 4);
    nop_by_event(&mut rig);
    assert!(rig.host.intx);
    rig.write(clear, mask).unwrap();
    nop_by_event(&mut rig);
    assert!(!rig.host.intx);

    // Arming interrupts at once while the consumer index is behind.
    rig.write(arm, 2).unwrap();
    assert!(rig.host.intx);
    rig.write(clear, mask).unwrap();
    rig.write(rig.firmware.eq_set_ci() + regs::EQ_SET_CI_STRIDE, 2).unwrap();
    rig.write(arm, 2).unwrap();
    rig.card.probe().inject(|faults| faults.suppress_interrupts = true);
    nop_by_event(&mut rig);
    assert!(!rig.host.intx);
}

#[test]
fn a_masked_vector_waits() {
    let mut rig = Rig::open();
    let eq: EqContext = rig.query(Opcode::HW2SW_EQ, 1);
    rig.succeed(Opcode::SW2HW_EQ, 1, &eq.with_interrupt(INTERRUPT_MSI_X));
    rig.issue(Hcr::ZERO.with_opcode(Opcode::MAP_EQ).with_in_param(!0).with_in_modifier(1)).unwrap();
    rig.card.config_write(&mut rig.host, MSI_X_CONTROL, &0x8000u16.to_le_bytes());
    rig.write(MSI_X_TABLE, 0xfee0_0000u32.swap_bytes()).unwrap();
    nop_by_event(&mut rig);
    assert_eq!(rig.host.messages, []);
    rig.write(MSI_X_TABLE + 12, 0).unwrap();
    assert_eq!((&rig.host.messages[..], rig.host.intx), (&[(0xfee0_0000, 0)][..], false));
}

#[test]
fn commands_fail_or_stall_on_request() {
    let mut rig = Rig::new();
    rig.card.probe().inject(|faults| {
        faults.failing_command = Some((Opcode::QUERY_FW, Status::INTERNAL_ERROR));
        faults.stalled_command = Some(Opcode::NOP);
    });
    assert_eq!(rig.command(Opcode::QUERY_FW, 0, &()), Ok(Status::INTERNAL_ERROR));
    assert!(rig.issue(Hcr::ZERO.with_opcode(Opcode::NOP)).unwrap().go());
    assert_violation(rig.write(regs::HCR, 0), "while NOP occupied it");
}

#[test]
fn a_failed_card_fills_its_error_buffer_and_stops() {
    let mut rig = Rig::open();
    assert_eq!(rig.read(rig.firmware.error_buffer()), 0);
    rig.card.probe().inject(|faults| faults.catastrophe = Some(CatastrophicKind::PARITY));
    assert!(rig.issue(Hcr::ZERO.with_opcode(Opcode::NOP)).unwrap().go());
    assert_eq!(rig.read(rig.firmware.error_buffer()) >> 24, CatastrophicKind::PARITY.0.into());
}

#[test]
fn each_port_has_the_guid_that_the_topology_gives_it() {
    let file = br#"Switch 8 "switch"
[1] "card"[1](55)
[2] "card"[2](77)
caguid=0x10
Ca 2 "card"
[1](55) "switch"[1]
[2](77) "switch"[2]
"#;
    let mut rig = Rig::in_topology(&Topology::parse(file).unwrap()).opened();
    for (port, guid) in [(1, 0x55), (2, 0x77)] {
        let node: NodeInfo = rig.mad_ifc_on(port, Smp::get::<NodeInfo>(0)).attribute();
        assert_eq!((node.node_guid(), node.port_guid()), (Guid(0x10), Guid(guid)));
        let table: GuidInfo = rig.mad_ifc_on(port, Smp::get::<GuidInfo>(0)).attribute();
        assert_eq!(table.0[0].get(), guid);
    }
}
