//! Builds, signs, tests and demonstrates ribs.

fn main() {}
