//! Running the test programs. Those with Linux guests or OpenSM mostly wait for the real clock, so
//! those that only compute run beside them.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::host::{self, Run, step};

/// The long suites that live in virtual time alone, and share no file or program with any other.
const COMPUTING: [&str; 6] = ["ipoib", "storage", "stress", "survival", "user", "verbs"];

struct Suite {
    name: String,
    program: PathBuf,
    package: PathBuf,
}

impl Suite {
    /// From a line of Cargo's messages, if that is of a test program.
    fn parse(line: &str) -> Option<Self> {
        let message: Value = serde_json::from_str(line).ok()?;
        (message["profile"]["test"] == true).then_some(())?;
        Some(Self {
            name: message["target"]["name"].as_str()?.into(),
            program: message["executable"].as_str()?.into(),
            package: Path::new(message["manifest_path"].as_str()?).parent()?.into(),
        })
    }

    /// Gives `command` what Cargo would give the program.
    fn prepare<'a>(&self, command: &'a mut Command, filter: Option<&str>) -> &'a mut Command {
        command.args(filter).current_dir(&self.package).env("CARGO_MANIFEST_DIR", &self.package)
    }

    /// Returns whether it passes.
    fn run(&self, filter: Option<&str>) -> bool {
        step("Running", &self.name);
        let outcome = self.prepare(&mut Command::new(&self.program), filter).run();
        outcome.inspect_err(|error| eprintln!("error: {error:#}")).is_ok()
    }

    /// At the lowest priority. Returns whether it passes, and what it printed.
    fn run_behind(&self, filter: Option<&str>) -> Result<(bool, Vec<u8>)> {
        let mut nice = Command::new("nice");
        let output = self.prepare(nice.args(["-n", "19"]).arg(&self.program), filter).output();
        let output = output.context("cannot start `nice`")?;
        Ok((output.status.success(), [output.stdout, output.stderr].concat()))
    }
}

/// Runs every test of the packages that `selection` names, and fails at the end if any has.
pub fn run(selection: &[String], filter: Option<&str>) -> Result<()> {
    let mut build = host::cargo("test");
    build.args(["--no-run", "--message-format=json-render-diagnostics"]).args(selection);
    let messages = build.stderr(Stdio::inherit()).text()?;
    let mut suites: Vec<_> = messages.lines().filter_map(Suite::parse).collect();
    ensure!(!suites.is_empty(), "Cargo has named no test program");
    suites.sort_by(|a, b| (&a.package, &a.name).cmp(&(&b.package, &b.name)));
    let (behind, ahead): (Vec<_>, Vec<_>) = suites.iter().partition(|suite| {
        suite.package == host::root().join("tests") && COMPUTING.contains(&&*suite.name)
    });

    let mut failed = Vec::new();
    let outcomes = thread::scope(|scope| {
        let others = scope.spawn(|| behind.iter().map(|it| it.run_behind(filter)).collect());
        failed.extend(ahead.iter().filter(|suite| !suite.run(filter)).map(|suite| &*suite.name));
        let mut docs = host::cargo("test");
        if docs
            .args(["--doc", "--no-fail-fast"])
            .args(selection)
            .arg("--")
            .args(filter)
            .run()
            .is_err()
        {
            failed.push("the examples in the documentation");
        }
        others.join().expect("it does not panic")
    });
    let outcomes: Result<Vec<_>> = outcomes;
    for (suite, (has_passed, printed)) in behind.iter().zip(outcomes?) {
        step("Ran", &suite.name);
        io::stdout().write_all(&printed)?;
        failed.extend((!has_passed).then_some(&*suite.name));
    }
    ensure!(failed.is_empty(), "tests failed in: {}", failed.join(", "));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_test_programs_are_suites() {
        let line = |test: bool| {
            let rest =
                r#""target":{"name":"a"},"executable":"/t/a-1","manifest_path":"/p/Cargo.toml""#;
            format!(r#"{{"profile":{{"test":{test}}},{rest}}}"#)
        };
        let suite = Suite::parse(&line(true)).unwrap();
        assert_eq!((&*suite.name, &*suite.package), ("a", Path::new("/p")));
        assert!(Suite::parse(&line(false)).is_none());
        assert!(Suite::parse(r#"{"reason":"build-finished"}"#).is_none());
    }
}
