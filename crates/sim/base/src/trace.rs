//! The record of what happened, in order, for people and for tests.

use std::{cell::RefCell, fmt, rc::Rc, time::Duration};

use crate::Clock;

/// What an [`Entry`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    /// Packages verified and installed.
    Setup,
    /// DriverEntry, AddDevice, start, interface queries, removal and unload.
    Pnp,
    /// A driver's debug output.
    Driver,
    /// A card's firmware state and the requests that it refused.
    Device,
    /// Port states and multicast membership.
    Fabric,
    /// Network adapters and the traffic above them.
    Network,
    /// Faults that a stress run stages.
    Stress,
}

/// One event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub time: Duration,
    /// The machine or fabric node.
    pub source: String,
    pub topic: Topic,
    /// One line. Control characters are escaped, as drivers and input files supply parts of it.
    pub text: String,
}

/// A simulation's events. Clones share one record.
#[derive(Clone, Debug)]
pub struct Trace {
    clock: Clock,
    entries: Rc<RefCell<Vec<Entry>>>,
}

impl Trace {
    pub fn new(clock: &Clock) -> Self {
        Self { clock: clock.clone(), entries: Rc::default() }
    }

    pub fn record(&self, source: &str, topic: Topic, text: impl fmt::Display) {
        let (source, text) = (printable(source), printable(&text.to_string()));
        self.entries.borrow_mut().push(Entry { time: self.clock.now(), source, topic, text });
    }

    /// The entries after the first `seen`.
    pub fn since(&self, seen: usize) -> Vec<Entry> {
        self.entries.borrow().get(seen..).unwrap_or_default().to_vec()
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:10.6} {:8} {}", self.time.as_secs_f64(), self.source, self.text)
    }
}

fn printable(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() { line.extend(c.escape_default()) } else { line.push(c) }
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outside_text_cannot_drive_the_terminal() {
        let trace = Trace::new(&Clock::default());
        trace.record("a\nb", Topic::Driver, "\x1b[2J\"é\"");
        assert_eq!(trace.since(0)[0].to_string(), r#"  0.000000 a\nb     \u{1b}[2J"é""#);
    }
}
