//! The driver against the model of the card, with no kernel between them.

use proptest::test_runner::{Config, RngSeed};

/// Makes a property test quick and repeatable.
pub fn seeded() -> Config {
    Config {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}
