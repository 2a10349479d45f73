//! A driver's image, damaged in the parts that the loader and the packaging rules read.

use std::fs;

use object::read::pe::PeFile64;
use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};
use ribs_package::rules;
use ribs_sim::Options;
use ribs_tests::{packages, world};

const NAME: &str = "ibsoft.sys";

/// The headers, and the start of each table that they point to.
fn structures(image: &[u8]) -> Vec<usize> {
    let file = PeFile64::parse(image).unwrap();
    let directories = file.data_directories();
    let tables =
        directories.iter().filter_map(|table| table.file_range(&file.section_table()).ok());
    let ranges = tables.map(|(start, size)| start as usize..(start + size.min(128)) as usize);
    ranges.flatten().chain(0..0x300).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn a_damaged_image_is_mapped_whole_or_refused_in_plain_text(
        damage in vec((any::<Index>(), 1..=255u8), 0..6),
        cut in prop::option::weighted(0.1, any::<Index>()),
    ) {
        let package = &packages()[0];
        let original = package.file(NAME).unwrap();
        let (mut image, places) = (original.to_vec(), structures(original));
        damage.iter().for_each(|(at, bits)| image[*at.get(&places)] ^= bits);
        image.truncate(cut.map_or(usize::MAX, |at| at.index(original.len())));
        let is_intact = image == original;

        let pdb = fs::read(package.folder.join(NAME).with_extension("pdb")).unwrap();
        let kept_rules = rules::check(NAME, &image, &pdb, false).map_err(|it| it.to_string());
        prop_assert_eq!(kept_rules.is_ok(), is_intact, "{:?}", kept_rules);

        let mut world = world(&[], Options::default());
        let machine = world.add_machine("vm", &[]);
        let task = world[machine].spawn("loader", move |k| {
            let image = k.image(k.load_image(NAME, &image, None).map_err(|it| it.to_string())?);
            Ok::<_, String>((image.base()..image.base() + image.size()).contains(&image.entry_point()))
        });
        match world.finish(&task).unwrap() {
            Ok(has_entry_point) => prop_assert!(has_entry_point),
            Err(cause) => prop_assert!(!is_intact && !cause.contains(char::is_control), "{cause:?}"),
        }
    }
}
