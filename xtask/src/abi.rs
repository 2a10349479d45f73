//! Cuts the full measurements of Microsoft's headers down to the figures that the source uses.
//!
//! It finds them by their names, so the source spells each name whole.

use std::{collections::BTreeSet, path::Path};

use anyhow::{Result, ensure};

use crate::host::{self, step};

/// Each table, and whether all its rows stay. Images are checked against every routine.
const TABLES: [(&str, bool); 4] = [
    ("constants.tsv", false),
    ("guids.tsv", false),
    ("layouts.tsv", false),
    ("routines.tsv", true),
];

pub fn run(measurements: &Path) -> Result<()> {
    let mut source = String::new();
    for (_, folder) in host::packages(false)? {
        for file in
            host::files(&folder)?.iter().filter(|file| file.extension() == Some("rs".as_ref()))
        {
            source += &host::read(&folder.join(file))?;
        }
    }
    let words = words(&source);

    let figures = host::root().join("crates/spec/wdk-abi/figures");
    let mut tables = Vec::new();
    for (name, whole) in TABLES {
        let (from, to) = (measurements.join(name), figures.join(name));
        let table = rows(&host::read(&from)?, |key| whole || words.contains(key));
        let same_columns = table.lines().next() == host::read(&to)?.lines().next();
        ensure!(same_columns, "{} does not have the columns of {}", from.display(), to.display());
        tables.push((to, table));
    }
    for (path, table) in tables {
        step("Writing", format_args!("{} rows to {}", table.lines().count() - 1, path.display()));
        host::write(&path, table)?;
    }
    Ok(())
}

/// Every identifier, also those in strings and comments.
fn words(source: &str) -> BTreeSet<&str> {
    source.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').collect()
}

/// The heading, and the rows whose first column `keep` accepts.
fn rows(table: &str, keep: impl Fn(&str) -> bool) -> String {
    let mut lines = table.trim_start_matches('\u{feff}').lines();
    let heading = lines.next();
    let rows = lines.filter(|row| row.split_once('\t').is_some_and(|(key, _)| keep(key)));
    heading.into_iter().chain(rows).flat_map(|line| [line, "\n"]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_mentions_keep_a_row() {
        let words = words("layout(\"ONE.Member\"); TWO_MORE");
        let table = "\u{feff}type\tfield\r\nONE\t\r\nONE\tOther\r\nTWO\tMember\r\n\r\n";
        assert_eq!(rows(table, |key| words.contains(key)), "type\tfield\nONE\t\nONE\tOther\n");
    }
}
