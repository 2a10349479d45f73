use proptest::{
    collection::vec,
    prelude::*,
    sample::Index,
    test_runner::{Config, RngSeed, TestRunner},
};

use super::*;

#[derive(Clone, Debug)]
enum Edit {
    Replace(u8),
    Insert(u8),
    Remove(usize),
    /// Inserts this many bytes from a place in a seed.
    Splice(Index, Index, usize),
}

fn edit() -> impl Strategy<Value = Edit> {
    let byte = || prop_oneof![0..8u8, b' '..=b'~', any::<u8>()];
    prop_oneof![
        6 => byte().prop_map(Edit::Replace),
        1 => byte().prop_map(Edit::Insert),
        1 => (1..16usize).prop_map(Edit::Remove),
        2 => (any::<Index>(), any::<Index>(), 1..64usize)
            .prop_map(|(seed, from, count)| Edit::Splice(seed, from, count)),
    ]
}

/// Every seed is accepted, and no mutation of one breaks a property.
fn holds(target: &Target, cases: u32) {
    let seeds = (target.seeds)();
    for (number, seed) in seeds.iter().enumerate() {
        assert!((target.check)(seed), "seed {number} is refused");
    }
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let inputs = (any::<Index>(), vec((any::<Index>(), edit()), 1..5));
    let outcome = TestRunner::new(config).run(&inputs, |(seed, edits)| {
        let mut input = seed.get(&seeds).clone();
        for (at, edit) in edits {
            let at = at.index(input.len() + 1);
            let (removed, inserted) = match edit {
                Edit::Replace(byte) => (1, vec![byte]),
                Edit::Insert(byte) => (0, vec![byte]),
                Edit::Remove(count) => (count, vec![]),
                Edit::Splice(seed, from, count) => {
                    let seed = seed.get(&seeds);
                    (0, seed.iter().copied().skip(from.index(seed.len())).take(count).collect())
                }
            };
            input.splice(at..input.len().min(at + removed), inserted);
        }
        (target.check)(&input);
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn packets_keep_their_properties() {
    holds(&packets::TARGET, 3000);
}

#[test]
fn mads_keep_their_properties() {
    holds(&mads::TARGET, 300);
}

#[test]
fn ipoib_keeps_its_properties() {
    holds(&ipoib::TARGET, 2000);
}

#[test]
fn storage_keeps_its_properties() {
    holds(&storage::TARGET, 3000);
}

#[test]
fn infs_keep_their_properties() {
    holds(&inf::TARGET, 300);
}

#[test]
fn topologies_keep_their_properties() {
    holds(&topology::TARGET, 1000);
}
