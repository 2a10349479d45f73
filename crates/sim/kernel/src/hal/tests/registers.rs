use super::*;
use crate::{ImageId, abi::*, testing::*};

#[test]
fn loads_and_stores_of_every_width_reach_the_device() {
    let machine = machine();
    let task = machine.spawn("test", |k| {
        let card = Card::new(k);
        assert!(card.bar.address > u32::MAX.into() && card.bar.length == BAR_SIZE as u64);
        let (mut merged, mut extended, mut whole) = (u64::MAX, u64::MAX, 0_u64);
        // SAFETY: the accesses trap.
        unsafe {
            asm!(
                "mov [{base} + 8], {whole}",
                "mov word ptr [{base} + 10], 0x1234",
                "mov dword ptr [{base} + 12], -2",
                "mov ah, [{base} + 10]",
                "movzx {extended:e}, word ptr [{base} + 10]",
                "mov {whole}, [{base} + 8]",
                base = in(reg) card.registers,
                whole = inout(reg) 0x1111_2222_3333_4444_u64 => whole,
                extended = inout(reg) extended,
                inout("rax") merged,
            );
        }
        (merged, extended, whole)
    });
    assert_eq!(finish(&machine, task), Ok((0xffff_ffff_ffff_34ff, 0x1234, 0xffff_fffe_1234_4444)));
    let statistics = machine.statistics();
    assert_eq!((statistics.register_reads, statistics.register_writes), (3, 3));
}

#[test]
fn an_untrapped_bar_is_plain_memory() {
    let machine = machine();
    let register = finish(&machine, machine.spawn("map", |k| Card::new(k).at(0))).unwrap();
    machine.trap_bar(0, false);
    finish(&machine, machine.spawn("store", move |_| store(register, 7))).unwrap();
    machine.trap_bar(0, true);
    assert_eq!(finish(&machine, machine.spawn("load", move |_| load(register))), Ok(0));
    assert_eq!(machine.statistics().register_writes, 0);
}

#[test]
fn a_device_that_has_gone_reads_as_ones() {
    run(|k| {
        let card = Card::new(k);
        card.slot.config_write(k, 0, &[0xff; 24]);
        store(card.at(FORBIDDEN), 1);
        assert_eq!(load(card.at(0)), u32::MAX);
    });
}

#[test]
fn a_bad_access_stops() {
    assert_stops(WHEA_UNCORRECTABLE_ERROR, "the card hangs", |k| {
        store(Card::new(k).at(FORBIDDEN), 1)
    });
    assert_violates("unaligned", |k| load(Card::new(k).at(2)));
    // SAFETY: the access traps.
    assert_violates("Or was used", |k| unsafe {
        asm!("or dword ptr [{}], 1", in(reg) Card::new(k).at(0))
    });
    for register in [0x04, 0x14] {
        assert_stops(WHEA_UNCORRECTABLE_ERROR, "does not decode", move |k| {
            let card = Card::new(k);
            card.slot.config_write(k, register, &[0; 4]);
            load(card.at(0))
        });
    }
    assert_stops(PAGE_FAULT_IN_NONPAGED_AREA, "have been unmapped", |k| {
        let card = Card::new(k);
        nt!(MmUnmapIoSpace(card.registers, BAR_SIZE));
        load(card.at(0))
    });
    assert_stops(ATTEMPTED_WRITE_TO_READONLY_MEMORY, "read-only", |k| {
        store(nt!(MmMapIoSpaceEx(Card::new(k).bar.address, 4, PAGE_READONLY | PAGE_NOCACHE)), 1);
    });
}

#[test]
fn a_bad_mapping_stops() {
    let map = |k: &Kernel, length, protection| {
        nt!(MmMapIoSpaceEx(Card::new(k).bar.address, length, protection))
    };
    assert_violates("in no BAR", move |k| map(k, BAR_SIZE + 1, PAGE_READWRITE | PAGE_NOCACHE));
    assert_violates("cached", move |k| map(k, 4, PAGE_READWRITE));
    assert_violates("were not mapped", |k| nt!(MmUnmapIoSpace(Card::new(k).registers, 4)));
    assert_violates("still mapped", |k| Card::new(k).slot.release_resources(k));
    assert_violates("mapping of registers", |k| (Card::new(k), k.unload_image(ImageId::HOST)));
}
