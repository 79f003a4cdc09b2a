//! The names of the folder's files, its lock and its owner.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::Path;

use anyhow::Context;
use drover_proto::SecretFiles;

pub const STORE_FILE: &str = "drover.db";
/// What `STORE_FILE` is renamed to once its records have moved to PostgreSQL.
pub const RETIRED_FILE: &str = "drover.db.moved";
pub const SECRET_KEY_FILE: &str = "secrets.key";
pub const SECRETS_DIR: &str = "secrets";
pub const LOCK_FILE: &str = "serve.lock";

/// Keeps every other coordinator out of the folder until it is dropped.
pub fn lock(dir: &Path) -> anyhow::Result<File> {
    let lock = File::create(dir.join(LOCK_FILE))
        .with_context(|| format!("cannot write in {}", dir.display()))?;
    lock.try_lock()
        .with_context(|| format!("another coordinator is already serving {}", dir.display()))?;
    Ok(lock)
}

pub fn secret_key(dir: &Path) -> anyhow::Result<Vec<u8>> {
    fs::read(dir.join(SECRET_KEY_FILE))
        .with_context(|| format!("cannot read {SECRET_KEY_FILE} in {}", dir.display()))
}

pub fn secret_files(dir: &Path) -> io::Result<SecretFiles> {
    SecretFiles::open(dir.join(SECRETS_DIR))
}

/// Gives what root has made in the folder to the folder's owner, as whom the service runs.
pub fn give_to_owner(dir: &Path) -> io::Result<()> {
    let owner = fs::metadata(dir)?;
    if !nix::unistd::geteuid().is_root() || owner.uid() == 0 {
        return Ok(());
    }
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        lchown(entry.path(), Some(owner.uid()), Some(owner.gid()))?;
        // The type is the entry's own, so a link is not followed.
        if entry.file_type()?.is_dir() {
            give_to_owner(&entry.path())?;
        }
    }
    Ok(())
}
