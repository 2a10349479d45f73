//! Turns `figures/*.tsv` into sorted tables that constant evaluation can search.

use std::{collections::BTreeMap, env, fs, path::Path};

fn rows(name: &str) -> Vec<String> {
    let source = format!("figures/{name}.tsv");
    println!("cargo::rerun-if-changed={source}");
    let text = fs::read_to_string(&source).expect("the figures are part of the crate");
    text.lines().skip(1).map(String::from).collect()
}

/// Writes `$OUT_DIR/<name>.rs`, a slice of `(key, value)`; `entry` maps a row's columns to both.
fn table(name: &str, entry: impl Fn(&[&str]) -> (String, String)) {
    let later = if name == "constants" { rows("ndis-660") } else { Vec::new() };
    let lines = rows(name).into_iter().chain(later);
    let rows: BTreeMap<_, _> =
        lines.map(|line| entry(&line.split('\t').collect::<Vec<_>>())).collect();
    let body: String = rows.iter().map(|(key, value)| format!("({key:?}, {value}),\n")).collect();
    let out = Path::new(&env::var_os("OUT_DIR").expect("set by Cargo")).join(format!("{name}.rs"));
    fs::write(out, format!("&[\n{body}]")).expect("OUT_DIR is writable");
}

fn or_zero(column: &str) -> &str {
    if column.is_empty() { "0" } else { column }
}

/// An empty or `conditional` bound gives no single level.
fn irql(column: &str) -> Option<u8> {
    column.trim_end_matches('*').parse().ok()
}

fn main() {
    table("constants", |row| (row[0].into(), row[1].into()));
    table("guids", |row| (row[0].into(), format!("0x{}", row[1].replace('-', ""))));
    table("layouts", |row| {
        let key = if row[1].is_empty() { row[0].into() } else { format!("{}.{}", row[0], row[1]) };
        let [offset, size, align, bit_offset, bit_width] = [2, 3, 4, 5, 6].map(|i| or_zero(row[i]));
        let layout = format!(
            "Layout {{ offset: {offset}, size: {size}, align: {align}, \
             bit_offset: {bit_offset}, bit_width: {bit_width} }}"
        );
        (key, layout)
    });
    table("routines", |row| {
        let importable = row[2].ends_with("import") || row[2] == "data";
        let on_windows_10 = row[8].split(',').any(|source| ["wdklib", "mingw"].contains(&source));
        let routine = format!(
            "Routine {{ module: {:?}, exported: {}, is_data: {}, irql_min: {:?}, irql_max: {:?}, \
             documented_irql_max: {:?} }}",
            row[1],
            importable && on_windows_10,
            row[2] == "data",
            irql(row[4]),
            irql(row[5]),
            irql(row[7]),
        );
        (row[0].into(), routine)
    });
}
