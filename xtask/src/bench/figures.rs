//! The two tables that the benchmark prints as TSV: that of the verbs, and that of all else.

use std::fmt;

use anyhow::{Context, Result};

#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
}

impl Target {
    fn is_met(self, value: f64) -> bool {
        match self {
            Self::AtMost(most) => value <= most,
            Self::AtLeast(least) => value >= least,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtMost(most) => write!(f, "<= {most}"),
            Self::AtLeast(least) => write!(f, ">= {least}"),
        }
    }
}

/// A figure's measure, case and unit.
pub type Name<'a> = [&'a str; 3];

#[derive(Default)]
pub struct Figures {
    /// The lines of the verbs' table, from its header on.
    pub verbs: Vec<String>,
    others: Vec<([String; 3], f64)>,
    pub missed: Vec<String>,
}

impl Figures {
    pub fn add_verbs_line(&mut self, line: String) {
        println!("{line}");
        self.verbs.push(line);
    }

    pub fn add(&mut self, name: Name<'_>, value: f64, target: Option<Target>) {
        if self.others.is_empty() {
            let gap = if self.verbs.is_empty() { "" } else { "\n" };
            println!("{gap}measure\tcase\tvalue\tunit\ttarget\tverdict");
        }
        let [measure, case, unit] = name;
        let verdict = match target {
            None => "\t".into(),
            Some(target) if target.is_met(value) => format!("{target}\tmet"),
            Some(target) => {
                self.missed.push(format!("{measure} {case} is {value:.2} {unit}, not {target}"));
                format!("{target}\tmissed")
            }
        };
        let decimals = if value < 10.0 { 3 } else { 1 };
        println!("{measure}\t{case}\t{value:.decimals$}\t{unit}\t{verdict}");
        self.others.push((name.map(Into::into), value));
    }

    pub fn get(&self, name: Name<'_>) -> Result<f64> {
        let found = self.others.iter().find(|(other, _)| *other == name);
        Ok(found.with_context(|| format!("{name:?} was not measured"))?.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_beyond_its_target_or_without_a_value_is_missed() {
        let mut figures = Figures::default();
        for (case, value) in [("low", 1.0), ("equal", 2.0), ("high", 3.0), ("none", f64::NAN)] {
            figures.add(["most", case, "s"], value, Some(Target::AtMost(2.0)));
            figures.add(["least", case, "s"], value, Some(Target::AtLeast(2.0)));
        }
        let missed: Vec<_> =
            figures.missed.iter().filter_map(|it| it.split(" is").next()).collect();
        assert_eq!(missed, ["least low", "most high", "most none", "least none"]);
    }
}
