//! The values in the hardware key, as the drivers read them from the registry.

use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};
use ribs_tests::packages;

use super::*;

/// Of any of the registry's types, with text that is nearly right and perhaps cut inside a character.
fn registry_value() -> impl Strategy<Value = RegistryValue> {
    let units = &[0, 0x20, 0x2c, 0x30, 0x31, 0x38, 0x3a, 0x41, 0x66, 0x1b, 0xd800, 0xfeff][..];
    let kind = prop_oneof![2 => select(&[1, 7][..]), 1 => 0..12u32];
    (kind, vec(select(units), 0..40), 0..2usize).prop_map(|(kind, units, cut): (_, Vec<u16>, _)| {
        let data = units.iter().flat_map(|unit| unit.to_le_bytes());
        RegistryValue { kind, data: data.take((2 * units.len()).saturating_sub(cut)).collect() }
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 16,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn the_ports_go_active_whatever_the_settings_hold(values in vec(registry_value(), 3)) {
        let mut bench = Bench::new(Options::default(), &packages()[..1]);
        let device = bench.add().unwrap();
        for (name, value) in ["NodeGuid", "Partitions", "StaticChild"].into_iter().zip(values) {
            bench.vm().edit_hardware_key(&device, name, value);
        }
        bench.act(Machine::disable, &device).unwrap();
        let start = bench.mark();
        bench.act(Machine::enable, &device).unwrap();
        bench.world.run_for(Duration::from_secs(1)).unwrap();
        prop_assert_eq!(bench.lines(start, "is Active").len(), 2);
        prop_assert_eq!(bench.lines(start, "\x1b"), [""; 0]);
        bench.world.unload().unwrap();
    }
}
