//! What Cargo needs to build for Windows: the target's standard library and, on other hosts, a
//! stand-in for the WDK. Each part is made on demand under `target/kit`.

pub mod cc;
mod patches;
pub mod paths;
pub mod program;
mod stand_in;
mod sysroot;

use std::{
    env,
    ffi::OsString,
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    host::{self, Run},
    setup::{self, Purpose},
};

pub const TARGET: &str = "x86_64-pc-windows-msvc";

/// The settings that point Cargo at the kit.
#[derive(Default)]
pub struct Kit {
    args: Vec<String>,
    env: Vec<(&'static str, OsString)>,
}

impl Kit {
    /// Installs or makes whatever is missing.
    pub fn prepare() -> Result<Self> {
        setup::install(&[Purpose::Build])?;
        let mut kit = Self::default();
        let mut rustflags = users_rustflags();
        rustflags.extend(paths::rustflags()?);
        rustflags.push("-Ctarget-feature=+crt-static".into());
        if let Some(sysroot) = sysroot::prepare()? {
            rustflags.push(format!("--sysroot={}", utf8(&sysroot)?));
        }
        kit.env.push(("CARGO_ENCODED_RUSTFLAGS", rustflags.join("\x1f").into()));
        kit.env.extend(libclang().map(|folder| ("LIBCLANG_PATH", folder.into())));

        if !cfg!(windows) {
            // A JSON array of strings is a TOML one too.
            let paths = serde_json::to_string(&patches::prepare()?)?;
            kit.args.extend(["--config".into(), format!("paths={paths}")]);
            let clang_args = format!("-fgnuc-version=12 '-resource-dir={}'", clang_resources()?);
            kit.env.extend([
                ("WDKContentRoot", stand_in::prepare()?.into()),
                ("BINDGEN_EXTRA_CLANG_ARGS", clang_args.into()),
                ("CARGO_TARGET_X86_64_PC_WINDOWS_MSVC_LINKER", "rust-lld".into()),
            ]);
        }
        Ok(kit)
    }

    /// `cargo COMMAND` for the Windows target.
    pub fn cargo(&self, command: &str) -> Command {
        // The settings follow the command, as Cargo does not hand earlier ones on to clippy.
        let mut cargo = host::cargo(command);
        cargo.args(&self.args).args(["--target", TARGET]).envs(self.env.iter().cloned());
        cargo
    }
}

/// The flags that ours would otherwise displace.
fn users_rustflags() -> Vec<String> {
    let (flags, separator) = match env::var("CARGO_ENCODED_RUSTFLAGS") {
        Ok(flags) => (flags, '\x1f'),
        Err(_) => (env::var("RUSTFLAGS").unwrap_or_default(), ' '),
    };
    flags.split(separator).filter(|flag| !flag.is_empty()).map(Into::into).collect()
}

/// Returns the folder of a part of the kit, which `make` fills unless an earlier run has.
///
/// The folder is named after `recipe`, which must cover all that `make` depends on. A new recipe
/// thus gives a new path, and that makes Cargo rebuild what used the old one.
fn part(name: &str, recipe: impl Hash, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    part_in(&host::target().join("kit"), name, recipe, make)
}

fn part_in(
    kit: &Path,
    name: &str,
    recipe: impl Hash,
    make: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let _lock = host::lock(kit)?;
    let mut hasher = DefaultHasher::new();
    recipe.hash(&mut hasher);
    let kit = if cfg!(windows) { kit.into() } else { kit.canonicalize()? };
    let folder = kit.join(format!("{name}-{:016x}", hasher.finish()));
    if !folder.exists() {
        let draft = kit.join("draft");
        if draft.exists() {
            fs::remove_dir_all(&draft)?;
        }
        fs::create_dir(&draft)?;
        make(&draft).with_context(|| format!("cannot make {}", folder.display()))?;
        fs::rename(&draft, &folder)?;
    }
    Ok(folder)
}

fn utf8(path: &Path) -> Result<&str> {
    path.to_str().with_context(|| format!("{} is not valid Unicode", path.display()))
}

fn rustc(args: &[&str]) -> Result<String> {
    let rustc = env::var_os("RUSTC").unwrap_or("rustc".into());
    Command::new(rustc).current_dir(host::root()).args(args).text()
}

/// The folder of clang's own headers.
fn clang_resources() -> Result<String> {
    Command::new("clang").arg("-print-resource-dir").text()
}

/// The folder of the libclang that bindgen is to load: the user's choice, or else clang's own.
pub fn libclang() -> Option<PathBuf> {
    if let Some(chosen) = env::var_os("LIBCLANG_PATH") {
        return Some(chosen.into());
    }
    let beside_clang = clang_resources().ok().and_then(|resources| {
        let prefix = Path::new(&resources).ancestors().nth(3)?;
        Some(["lib", "lib64", "bin"].map(|folder| prefix.join(folder)))
    });
    let installer = env::var_os("ProgramFiles").map(|folder| Path::new(&folder).join(r"LLVM\bin"));
    let library = format!("libclang{}", env::consts::DLL_SUFFIX);
    beside_clang.into_iter().flatten().chain(installer).find(|dir| dir.join(&library).exists())
}

/// mingw-w64's include folder, as Debian, Fedora or Arch lay it out.
pub fn mingw_headers() -> Option<PathBuf> {
    ["/usr/x86_64-w64-mingw32/include", "/usr/x86_64-w64-mingw32/sys-root/mingw/include"]
        .into_iter()
        .map(PathBuf::from)
        .find(|folder| folder.join("ddk/ntifs.h").exists())
}

/// Microsoft's WDK, as an enterprise WDK's prompt names it or where its installer puts it.
pub fn real_wdk() -> Option<PathBuf> {
    let named = env::var_os("WDKContentRoot").map(PathBuf::from);
    let installed =
        env::var_os("ProgramFiles(x86)").map(|dir| Path::new(&dir).join(r"Windows Kits\10"));
    named.into_iter().chain(installed).find(|root| {
        let mut versions = fs::read_dir(root.join("Include")).into_iter().flatten().flatten();
        versions.any(|version| version.path().join("km").exists())
    })
}

#[cfg(test)]
mod tests {
    use std::{
        sync::atomic::{AtomicU32, Ordering},
        thread,
    };

    use anyhow::bail;

    use super::*;

    #[test]
    fn a_part_is_made_once_for_each_recipe() {
        let kit = tempfile::tempdir().unwrap();
        let made = AtomicU32::new(0);
        let get = |recipe: u8| {
            let make = |folder: &Path| {
                made.fetch_add(1, Ordering::Relaxed);
                host::write(&folder.join("file"), [recipe])
            };
            let folder = part_in(kit.path(), "part", recipe, make).unwrap();
            assert_eq!(fs::read(folder.join("file")).unwrap(), [recipe]);
        };
        thread::scope(|scope| {
            for recipe in [1, 1, 2, 1, 2, 2] {
                scope.spawn(move || get(recipe));
            }
        });
        assert_eq!(made.into_inner(), 2);
    }

    #[test]
    fn a_half_made_part_is_never_used() {
        let kit = tempfile::tempdir().unwrap();
        let interrupted = part_in(kit.path(), "part", (), |folder| {
            host::write(&folder.join("half"), "")?;
            bail!("interrupted")
        });
        assert!(interrupted.is_err());
        let folder = part_in(kit.path(), "part", (), |dir| host::write(&dir.join("whole"), ""));
        assert_eq!(host::files(&folder.unwrap()).unwrap(), [Path::new("whole")]);
    }
}
