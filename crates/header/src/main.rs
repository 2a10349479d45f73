//! Writes `ibbus.h`, and the list of members by which a test compares its layouts with Rust's.

mod abi;

use std::{
    fmt::Write,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use cbindgen::{Builder, Config, DocumentationStyle, Language, Style};
use heck::ToShoutySnakeCase;
use syn::{Expr, Fields, ItemStruct};

use crate::abi::{Abi, is_public, text};

const PREAMBLE: &str = include_str!("preamble.h");
const PREFIX: &str = "IB_";
const EDGES: [&str; 3] = ["ClInterface", "AlInterface", "IoInterface"];

fn checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

fn main() -> Result<()> {
    for (file, contents) in generate()? {
        fs::write(checkout(file), contents).with_context(|| format!("cannot write {file}"))?;
    }
    Ok(())
}

/// The path and contents of each file.
fn generate() -> Result<[(&'static str, String); 2]> {
    let abi = Abi::read(&checkout("crates/ibbus/src"))?;
    let declarations = cbindgen(&abi)?;
    let header = format!("{PREAMBLE}{}{declarations}\n#pragma pack(pop)\n", guids(&abi)?);
    // MSVC reads a file in the system's code page, and warns (C4819) of what that cannot hold.
    let header = header.replace("µs", "microseconds");
    ensure!(header.is_ascii(), "a comment of the header is not in ASCII");
    Ok([
        ("crates/ibbus/include/ibbus.h", resolve_links(&abi, &hide_edges(&rename(&header)))),
        ("tests/tests/clients/members.in", members(&abi, &declarations)),
    ])
}

fn cbindgen(abi: &Abi) -> Result<String> {
    let source = tempfile::Builder::new().suffix(".rs").tempfile()?;
    fs::write(&source, abi.to_rust())?;
    let mut config = Config {
        language: Language::C,
        style: Style::Type,
        documentation_style: DocumentationStyle::C99,
        no_includes: true,
        tab_width: 4,
        // Renaming would spoil the alignment of arguments that are on lines of their own.
        line_length: 200,
        ..Config::default()
    };
    config.export.prefix = Some(PREFIX.into());
    // A structure that no edge or IOCTL leads to is the crate's own affair.
    let roots = abi.types.iter().filter(|item| {
        matches!(item.fields, Fields::Unnamed(_)) || item.ident.to_string().starts_with("User")
    });
    let roots = roots.map(|item| item.ident.to_string());
    config.export.include = EDGES.map(String::from).into_iter().chain(roots).collect();
    let mut output = Vec::new();
    Builder::new().with_config(config).with_src(&source).generate()?.write(&mut output);
    Ok(String::from_utf8(output)?)
}

fn guids(abi: &Abi) -> Result<String> {
    let mut lines = String::new();
    for (name, comment, value) in &abi.guids {
        writeln!(lines, "\n// {comment}")?;
        let Expr::Call(call) = value else {
            writeln!(lines, "#define {name} {}", text(value))?;
            continue;
        };
        let digits: u128 = syn::parse_str::<syn::LitInt>(&text(&call.args))?.base10_parse()?;
        let [a, b, c] = [digits >> 96, digits >> 80 & 0xffff, digits >> 64 & 0xffff];
        let rest = (digits as u64).to_be_bytes().map(|byte| format!("{byte:#04x}")).join(", ");
        writeln!(lines, "DEFINE_GUID({name},\n    {a:#010x}, {b:#06x}, {c:#06x}, {rest});")?;
    }
    Ok(lines + "\n")
}

/// Runs of letters, digits and underscores, and what lies between them.
fn words(text: &str) -> impl Iterator<Item = &str> {
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
    let runs = text.as_bytes().chunk_by(move |a, b| is_word(a) == is_word(b));
    runs.map(|run| str::from_utf8(run).expect("runs end beside ASCII"))
}

/// Gives names the WDK's style, and integers its types: a kernel driver has no `stdint.h`.
fn rename(header: &str) -> String {
    let rename = |word: &str| match word {
        "uint8_t" | "uint16_t" | "uint32_t" | "uint64_t" => word.replace("_t", "").to_uppercase(),
        "uintptr_t" => "SIZE_T".into(),
        "bool" => "BOOLEAN".into(),
        "IB_InterfaceHeader" => "INTERFACE".into(),
        _ if word.starts_with(PREFIX) => word.to_shouty_snake_case(),
        _ => word.into(),
    };
    words(header).map(rename).collect()
}

/// Keeps the edges from programs, which lack the WDK's `INTERFACE`.
fn hide_edges(header: &str) -> String {
    let guard = |text: &str| {
        if text.contains("    INTERFACE header;") {
            format!("#ifndef _WINDOWS_\n{text}\n#endif")
        } else {
            text.into()
        }
    };
    header.split("\n\n").map(guard).collect::<Vec<_>>().join("\n\n")
}

fn c_name(rust: &str) -> String {
    format!("{PREFIX}{}", rust.to_shouty_snake_case())
}

/// Replaces rustdoc's links with the names that C has for their targets.
fn resolve_links(abi: &Abi, header: &str) -> String {
    let is_declared = |name: &str| words(header).any(|word| word == name);
    let has_member = |item: &ItemStruct, member: &str| {
        item.fields.iter().any(|field| text(&field.ident) == member)
    };
    let resolve = |path: &str| match path.split_once("::") {
        Some((owner, member))
            if abi.types.iter().any(|item| item.ident == owner && has_member(item, member)) =>
        {
            format!("{}.{member}", c_name(owner))
        }
        _ if is_declared(&c_name(path)) => c_name(path),
        None if is_declared(path) && path.starts_with("GUID_") => path.into(),
        _ => format!("`{path}` of the Rust crate"),
    };
    let mut pieces = header.split("[`");
    let mut resolved = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (path, rest) = piece.split_once("`]").unwrap_or(("", piece));
        let after_target = rest.strip_prefix('(').and_then(|rest| rest.split_once(')'));
        resolved += &(resolve(path) + after_target.map_or(rest, |(_, rest)| rest));
    }
    resolved
}

/// `"C_NAME": RustType { public, members }` for each type that cbindgen has declared.
fn members(abi: &Abi, declarations: &str) -> String {
    let mut names: Vec<_> = words(declarations).filter_map(|it| it.strip_prefix(PREFIX)).collect();
    names.sort_unstable();
    names.dedup();
    let line = |name: &str| {
        // cbindgen calls `A<B>` `A_B`.
        let (base, argument) = name.split_once('_').unzip();
        let item = abi.types.iter().find(|item| item.ident == base.unwrap_or(name))?;
        let rust = match (argument, item.generics.type_params().count()) {
            (None, 0) => name.into(),
            (Some(argument), 1) => format!("{}<{argument}>", item.ident),
            _ => return None,
        };
        let public = item.fields.iter().filter(|field| is_public(&field.vis));
        let members: Vec<_> = public.filter_map(|field| field.ident.as_ref()).map(text).collect();
        Some(format!("    \"{}\": {rust} {{ {} }}\n", c_name(name), members.join(" ")))
    };
    let lines: String = names.into_iter().filter_map(line).collect();
    format!("// Generated by `cargo run -p ribs-header`; do not edit.\nlayouts! {{\n{lines}}}\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_committed_files_are_current() -> Result<()> {
        for (file, contents) in generate()? {
            let committed = fs::read_to_string(checkout(file))?;
            assert!(
                committed.lines().eq(contents.lines()),
                "{file}: run `cargo run -p ribs-header`"
            );
        }
        Ok(())
    }
}
