//! Debian's packages, unpacked into the user's cache folder. It needs no privileges.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

/// The cache's folder of this name. If it is not there, `build` makes it within a scratch folder.
pub(crate) fn cached(name: &str, build: impl FnOnce(&Path) -> Result<PathBuf>) -> Result<PathBuf> {
    let home = || env::home_dir().map(|home| home.join(".cache"));
    let cache = env::var_os("XDG_CACHE_HOME")
        .filter(|path| !path.is_empty())
        .map(PathBuf::from)
        .or_else(home);
    let cache = cache.context("there is no home folder to keep the Linux guest in")?.join("ribs");
    let lock = fs::create_dir_all(&cache).and_then(|()| File::create(cache.join("guest.lock")));
    let lock = lock.with_context(|| format!("cannot write to {}", cache.display()))?;
    lock.lock()?;
    let folder = cache.join(name);
    if !folder.exists() {
        let work = tempfile::tempdir_in(&cache)?;
        fs::rename(build(work.path())?, &folder)?;
    }
    Ok(folder)
}

/// A package, and those that installing it would add.
pub(crate) fn missing_for(package: &str) -> Result<Vec<String>> {
    let simulate = ["install", "--simulate", "--reinstall", "--no-install-recommends", package];
    let plan = run(Command::new("apt-get").args(simulate))?;
    // Such a line reads `Inst NAME [OLD] (VERSION SOURCE)`.
    let added = |line: &str| {
        let (name, rest) = line.strip_prefix("Inst ")?.split_once(' ')?;
        Some(format!("{name}={}", rest.split_once('(')?.1.split_once(' ')?.0))
    };
    Ok(plan.lines().filter_map(added).collect())
}

/// Downloads packages into `work`, and gives the folder there that holds their files.
pub(crate) fn unpack(work: &Path, packages: &[impl AsRef<OsStr>]) -> Result<PathBuf> {
    let unpacked = work.join("unpacked");
    run(Command::new("apt-get").arg("download").args(packages).current_dir(work))?;
    for entry in fs::read_dir(work)?.collect::<Result<Vec<_>, _>>()? {
        if entry.path().extension().is_some_and(|extension| extension == "deb") {
            run(Command::new("dpkg-deb").arg("-x").args([&entry.path(), &unpacked]))?;
        }
    }
    Ok(unpacked)
}

pub(crate) fn run(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.env("LC_ALL", "C").stderr(Stdio::piped()).output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    ensure!(
        output.status.success(),
        "{program} failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
