//! Small helpers for files, time and randomness.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};

/// Writes a line in one call, so that lines of several processes do not mix.
pub fn print_line(mut out: impl Write, mut line: String) {
    line.push('\n');
    let _ = out.write_all(line.as_bytes());
}

/// A name beside `path` that only this process uses.
fn scratch_name(path: &Path) -> PathBuf {
    path.with_file_name(format!(".tmp.{}", std::process::id()))
}

/// Replaces a file so that readers see the old or the new content, never a part.
pub fn replace(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    let scratch = scratch_name(path);
    fs::write(&scratch, content)
        .and_then(|()| fs::rename(&scratch, path))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Makes or replaces a symbolic link.
pub fn link(target: impl AsRef<Path>, path: &Path) -> Result<()> {
    let scratch = scratch_name(path);
    std::os::unix::fs::symlink(target, &scratch)
        .and_then(|()| fs::rename(&scratch, path))
        .with_context(|| format!("cannot link {}", path.display()))
}

pub fn make_dir(path: &Path) -> Result<()> {
    fs::create_dir_all(path).with_context(|| format!("cannot create {}", path.display()))
}

pub fn append(path: &Path) -> Result<File> {
    let file = File::options().create(true).append(true).open(path);
    file.with_context(|| format!("cannot open {}", path.display()))
}

/// Removes a file that may already be gone.
pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(error).with_context(|| format!("cannot remove {}", path.display()))
        }
        _ => Ok(()),
    }
}

/// A file's text; empty if it is missing.
pub fn text(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// The sorted names in a directory, without hidden ones; none if it is missing.
pub fn names(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(|name| !name.starts_with('.'))
        .collect();
    names.sort();
    names
}

/// An I/O error as C's `strerror` words it.
pub fn reason(error: &io::Error) -> String {
    let text = error.to_string();
    text.split(" (os error").next().unwrap_or_default().to_owned()
}

/// Seconds since the epoch.
pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(bytes)
}

pub fn uuid() -> Result<String> {
    let mut bytes = random::<16>()?;
    bytes[6] = bytes[6] & 0x0f | 0x40;
    bytes[8] = bytes[8] & 0x3f | 0x80;
    Ok([0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex::encode(&bytes[part])).join("-"))
}
