//! What must outlive `cargo clean` and the checkout: the test key, and the last version stamped.

use std::{
    env,
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use ribs_package::{Signer, inf::DriverVer};
use tempfile::NamedTempFile;

use crate::host::{self, step};

/// The user's own folder for these.
pub fn folder() -> Result<PathBuf> {
    let named = env::var_os(if cfg!(windows) { "LOCALAPPDATA" } else { "XDG_DATA_HOME" });
    let named = named.map(PathBuf::from).filter(|path| path.is_absolute());
    let data = named.or_else(|| Some(env::home_dir()?.join(".local/share")));
    Ok(data.context("there is no home folder to keep the test key in")?.join("ribs"))
}

/// The test key in `folder`, which is made on first use.
pub fn test_signer(folder: &Path) -> Result<Signer> {
    let _lock = host::lock(folder)?;
    let path = folder.join("test-key.pem");
    if !path.exists() {
        step("Making", format_args!("a test key in {}", path.display()));
        replace(&path, &Signer::generate_pem())?;
    }
    Signer::load(&path, &path).context("the test key is unusable; remove it to have a new one made")
}

/// The version for a build at `now`, since 1970. It is above every one stamped before, even if the
/// clock has stood still or gone back.
pub fn next_version(folder: &Path, now: Duration) -> Result<DriverVer> {
    let _lock = host::lock(folder)?;
    let path = folder.join("last-stamp");
    let unusable = || format!("{} does not hold a time in seconds; remove it", path.display());
    let last =
        if path.exists() { host::read(&path)?.trim().parse().with_context(unusable)? } else { 0 };
    let moment = now.max(Duration::from_secs(last).saturating_add(DriverVer::RESOLUTION));
    let release =
        [env!("CARGO_PKG_VERSION_MAJOR").parse()?, env!("CARGO_PKG_VERSION_MINOR").parse()?];
    let version = DriverVer::at(release, moment).with_context(unusable)?;
    replace(&path, &moment.as_secs().to_string())?;
    Ok(version)
}

/// Writes a file whole or not at all, for its owner alone to read.
fn replace(path: &Path, text: &str) -> Result<()> {
    let write = || {
        let mut file = NamedTempFile::new_in(path.with_file_name(""))?;
        file.write_all(text.as_bytes())?;
        file.persist(path).map(drop).map_err(std::io::Error::from)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_rise_whatever_the_clock_does() {
        let folder = tempfile::tempdir().unwrap();
        let leap_days_end = 1_709_251_197;
        let versions = [0, 0, 0, -86_400, 3600].map(|offset: i64| {
            let now = Duration::from_secs((leap_days_end + offset).cast_unsigned());
            let DriverVer { year, month, day, version: [.., days, time] } =
                next_version(folder.path(), now).unwrap();
            (year, month, day, days, time)
        });
        let expected = [
            (2024, 2, 29, 19782, 43198),
            (2024, 2, 29, 19782, 43199),
            (2024, 3, 1, 19783, 0),
            (2024, 3, 1, 19783, 1),
            (2024, 3, 1, 19783, 1798),
        ];
        assert_eq!(versions, expected);
    }

    #[test]
    fn the_key_is_made_once_and_kept_private() {
        let folder = tempfile::tempdir().unwrap();
        let certificate = || test_signer(folder.path()).unwrap().certificate().to_der();
        assert_eq!(certificate(), certificate());
        let path = folder.path().join("test-key.pem");
        #[cfg(unix)]
        assert_eq!(std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o777, 0o600);

        host::write(&path, "damaged").unwrap();
        let error = format!("{:#}", test_signer(folder.path()).err().unwrap());
        assert!(error.contains("test-key.pem: it is not a certificate"), "{error}");
    }
}
