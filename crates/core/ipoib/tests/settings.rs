//! The numbers in an adapter's settings.

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use ribs_ipoib::settings::parse_number;

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn a_number_reads_back_however_it_is_written(
        number: u32,
        (spaces, digits) in (0..8usize, 0..16usize),
        after_nul in vec(any::<u16>(), 0..40),
    ) {
        for text in [format!("{number:0digits$}"), format!("0x{number:0digits$X}")] {
            let text = format!("{:spaces$}{text}\t\0", "");
            let units: Vec<_> = text.encode_utf16().chain(after_nul.clone()).collect();
            prop_assert_eq!(parse_number(&units), Some(number));
        }
    }

    #[test]
    fn a_stray_character_is_never_passed_over(number in 10..u32::MAX, stray in 1..=u16::MAX) {
        let mut units: Vec<_> = number.to_string().encode_utf16().collect();
        // The second has a digit in its low byte.
        for stray in [stray, stray << 8 | 0x131].into_iter().filter(|it| !(0x30..0x3a).contains(it)) {
            units.insert(1, stray);
            prop_assert_eq!(parse_number(&units), None);
            units.remove(1);
        }
    }
}
