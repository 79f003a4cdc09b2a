//! File helpers that tell an absent file from one that cannot be read.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

/// Any other error is given the path.
pub fn absent_is_none<T>(result: io::Result<T>, path: &Path) -> io::Result<Option<T>> {
    match result {
        Ok(found) => Ok(Some(found)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => {
            Err(io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display())))
        }
    }
}

/// Sorted; none when the folder is absent.
pub fn file_names(dir: &Path) -> io::Result<Vec<String>> {
    Ok(names_in(dir)?.unwrap_or_default())
}

/// Sorted, and without those that are not UTF-8. `None` when the folder is absent.
pub fn names_in(dir: &Path) -> io::Result<Option<Vec<String>>> {
    let list = || {
        let mut names = Vec::new();
        for entry in fs::read_dir(dir)? {
            names.extend(entry?.file_name().into_string());
        }
        names.sort();
        Ok(names)
    };
    absent_is_none(list(), dir)
}

/// The last `max_bytes` of a file.
pub fn read_tail(path: &Path, max_bytes: u64) -> io::Result<String> {
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(max_bytes)))?;
    let mut bytes = Vec::new();
    file.take(max_bytes).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// The error for a file that pmxcfs always has.
pub fn pmxcfs_error(path: &Path, error: &dyn std::error::Error) -> io::Error {
    io::Error::other(format!("cannot read {}: {error}; is pve-cluster running?", path.display()))
}
