//! Reading what a user points us at.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use crate::{Error, error::Fault};

/// The largest file that is read, in bytes.
const MAX_SIZE: u64 = 64 << 20;

pub fn read(path: &Path) -> Result<Vec<u8>, Error> {
    let contents = || {
        let metadata = fs::metadata(path).map_err(unreadable)?;
        if !metadata.is_file() {
            return Err("it is not a regular file".into());
        }
        if metadata.len() > MAX_SIZE {
            return Err(format!("it is larger than {} MiB", MAX_SIZE >> 20).into());
        }
        fs::read(path).map_err(unreadable)
    };
    contents().map_err(|fault| fault.of(path))
}

/// What `folder` holds, in order.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let paths = fs::read_dir(folder).and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<_> = paths.map_err(|error| unreadable(error).of(folder))?;
    paths.sort();
    Ok(paths)
}

fn unreadable(error: io::Error) -> Fault {
    match error.kind() {
        io::ErrorKind::NotFound => "it is missing".into(),
        _ => format!("it cannot be read: {error}").into(),
    }
}
