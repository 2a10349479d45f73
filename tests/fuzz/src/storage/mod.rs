//! What an I/O unit can say: answers to a sweep, and SRP's replies.

mod initiator;
mod sweep;

use crate::{Target, script};

pub const TARGET: Target = Target { check, seeds };

/// The first step says which of the two the others are for.
fn seeds() -> Vec<Vec<u8>> {
    let seeds = [sweep::seed(), initiator::seed()].into_iter().zip(0..);
    seeds.map(|(steps, which)| script::script(&[vec![vec![which]], steps].concat())).collect()
}

fn check(input: &[u8]) -> bool {
    let mut steps = script::steps(input);
    match steps.next().map_or(0, |mut step| step.byte() % 2) {
        0 => sweep::check(steps),
        _ => initiator::check(steps),
    }
}
