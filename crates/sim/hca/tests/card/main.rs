//! What the model refuses and how it fails, which a correct driver such as Linux's never shows.

mod control;
mod faults;
mod immediate;
mod properties;
mod queues;
mod rig;

use ribs_sim_base::pci::Violation;

#[track_caller]
fn assert_violation<T: std::fmt::Debug>(result: Result<T, Violation>, cause: &str) {
    let Violation(text) = result.unwrap_err();
    assert!(text.contains(cause), "{text}");
}
