//! `ribs selftest`.

mod cases;

use std::time::Duration;

use serde_json::{Value, json};

use crate::{
    adapters::Adapters,
    console::Console,
    endpoint,
    failure::{Exit, Failure, Result},
    text,
};

/// Why a case has not passed.
enum Shortfall {
    Failed(String),
    Skipped(String),
}

impl<E: Into<Failure>> From<E> for Shortfall {
    fn from(error: E) -> Self {
        Self::Failed(error.into().message)
    }
}

struct Outcome {
    group: String,
    name: &'static str,
    time: Duration,
    result: Result<(), Shortfall>,
}

impl Outcome {
    /// As JUnit names it, with the reason.
    fn verdict(&self) -> (&'static str, Option<&str>) {
        match &self.result {
            Ok(()) => ("passed", None),
            Err(Shortfall::Failed(reason)) => ("failure", Some(reason)),
            Err(Shortfall::Skipped(reason)) => ("skipped", Some(reason)),
        }
    }
}

pub fn run(adapters: &Adapters, console: &mut Console) -> Result<Exit> {
    let (mut outcomes, mut has_active_port) = (Vec::new(), false);
    for port in adapters.all(console)?.iter().flat_map(|chosen| &chosen.ports) {
        endpoint::check_rights(port)?;
        has_active_port |= port.active().is_ok();
        for (name, case) in cases::ALL {
            let start = adapters.system.now();
            // A port that goes down meanwhile fails the case that it is in.
            let result = match port.active() {
                Err(inactive) if inactive.exit == Exit::NoLink => {
                    Err(Shortfall::Skipped(inactive.message))
                }
                active => active.map_err(Shortfall::from).and_then(|_| case(port)),
            };
            let time = adapters.system.now().saturating_sub(start);
            outcomes.push(Outcome { group: port.to_string(), name, time, result });
        }
    }
    let count = |verdict| outcomes.iter().filter(|it| it.verdict().0 == verdict).count();
    let (failures, skipped) = (count("failure"), count("skipped"));
    let value = json!({
        "tests": outcomes.len(), "failures": failures, "skipped": skipped,
        "cases": outcomes.iter().map(describe).collect::<Value>(),
    });
    console.report(&value, junit(&outcomes, failures, skipped));
    let verbs = || outcomes.iter().filter(|it| it.name != cases::WITHOUT_VERBS);
    if failures > 0 || verbs().any(|it| it.result.is_ok()) {
        return Ok(Exit::failed_if(failures > 0));
    }
    if !has_active_port {
        console.complain("error: no port is Active, so nothing was tested; `ribs doctor` says why");
        return Ok(Exit::NoLink);
    }
    let mut reasons: Vec<_> = verbs().filter_map(|it| it.verdict().1).collect();
    reasons.sort_unstable();
    reasons.dedup();
    console.complain(format_args!("error: no verb was tested: {}", reasons.join("; ")));
    Ok(Exit::Failed)
}

fn describe(outcome: &Outcome) -> Value {
    let (Outcome { group, name, time, .. }, (verdict, reason)) = (outcome, outcome.verdict());
    json!({
        "group": group, "name": name, "seconds": time.as_secs_f64(), "verdict": verdict,
        "reason": reason,
    })
}

fn junit(outcomes: &[Outcome], failures: usize, skipped: usize) -> String {
    let tests = outcomes.len();
    let mut xml = format!(
        "<?xml version=\"1.0\"?>\n<testsuites>\n  <testsuite name=\"ribs selftest\" \
         tests=\"{tests}\" failures=\"{failures}\" errors=\"0\" skipped=\"{skipped}\">\n"
    );
    for outcome @ Outcome { group, name, time, .. } in outcomes {
        let seconds = time.as_secs_f64();
        xml += &format!(r#"    <testcase classname="{group}" name="{name}" time="{seconds:.3}""#);
        xml += &match outcome.verdict() {
            (_, None) => "/>\n".into(),
            (verdict, Some(reason)) => {
                format!("><{verdict} message=\"{}\"/></testcase>\n", text::xml(reason))
            }
        };
    }
    xml + "  </testsuite>\n</testsuites>"
}
