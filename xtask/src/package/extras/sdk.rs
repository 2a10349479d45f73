//! The zip's `sdk/`: the C header, the library for programs, the samples, and a workspace in which
//! the Rust ones build.

use anyhow::Result;

use super::File;
use crate::host;

/// Each folder in the checkout, and its place in the SDK.
const FOLDERS: [(&str, &str); 9] = [
    ("crates/ibbus/include", "include"),
    ("crates/ibbus/samples", "samples"),
    ("crates/ibbus", "lib/ibbus"),
    ("crates/core/queues", "lib/queues"),
    ("crates/spec/infinihost", "lib/infinihost"),
    ("crates/spec/wdk-abi", "lib/wdk-abi"),
    ("crates/spec/wire", "lib/wire"),
    ("crates/user/library", "lib/user"),
    ("crates/windows/wdm", "lib/wdm"),
];

const WORKSPACE: &str = r#"[workspace]
resolver = "3"
members = ["lib/user", "samples/rust"]
default-members = ["samples/rust"]
"#;

const CARGO_CONFIG: &str = r#"[build]
target = "x86_64-pc-windows-msvc"
rustflags = ["-Ctarget-feature=+crt-static"]
"#;

pub fn gather() -> Result<Vec<File>> {
    let root = host::root();
    let mut files = vec![
        ("Cargo.toml".into(), manifest(&host::read(&root.join("Cargo.toml"))?).into()),
        (".cargo/config.toml".into(), CARGO_CONFIG.into()),
        ("README.md".into(), host::read_bytes(&root.join("docs/edges.md"))?),
    ];
    for name in ["Cargo.lock", "rust-toolchain.toml"] {
        files.push((name.into(), host::read_bytes(&root.join(name))?));
    }
    for (index, (from, to)) in FOLDERS.into_iter().enumerate() {
        for file in host::files(&root.join(from))? {
            let path = root.join(from).join(&file);
            let is_taken = FOLDERS[..index].iter().any(|(it, _)| path.starts_with(root.join(it)));
            if !is_taken {
                let name = file.to_string_lossy().replace('\\', "/");
                files.push((format!("{to}/{name}"), host::read_bytes(&path)?));
            }
        }
    }
    Ok(files.into_iter().map(|(name, bytes)| (format!("sdk/{name}"), bytes)).collect())
}

/// The checkout's manifest, without what the SDK lacks.
fn manifest(own: &str) -> String {
    let (mut manifest, mut is_kept) = (WORKSPACE.to_owned(), false);
    for line in own.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        if line.starts_with('[') {
            is_kept = line.starts_with("[workspace.") || line.starts_with("[profile.driver");
            manifest.extend(is_kept.then_some('\n'));
        }
        let moved = |&(from, to): &(&str, &str)| {
            let (from, to) = (format!("\"{from}\""), format!("\"{to}\""));
            line.contains(&from).then(|| line.replace(&from, &to))
        };
        let line = if line.contains("path =") {
            FOLDERS.iter().find_map(moved)
        } else {
            Some(line.into())
        };
        manifest.extend(line.filter(|_| is_kept).map(|line| line + "\n"));
    }
    manifest
}
