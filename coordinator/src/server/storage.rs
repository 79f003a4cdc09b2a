//! From a coordinator's folder to its store.

use std::path::Path;

use anyhow::{Context, ensure};
use drover_proto::SecretFiles;
use drover_proto::files::read_settings;

use super::hub::{SECRET_KEY_FILE, STORE_FILE};
use super::settings::{self, Settings};
use crate::store::{Sealing, Sqlite, Store};

pub fn settings(dir: &Path) -> anyhow::Result<Settings> {
    ensure!(
        dir.join(settings::FILE).exists(),
        "{} holds no coordinator; run `drover init` first, or pass --dir",
        dir.display()
    );
    read_settings(&dir.join(settings::FILE))
}

/// Whichever store the folder names. It can be read while a coordinator runs.
pub fn open_store(dir: &Path) -> anyhow::Result<Box<dyn Store>> {
    let path = dir.join(STORE_FILE);
    // A new, empty store would hand out VMIDs and addresses that are in use.
    ensure!(path.exists(), "the store {} is missing; restore it from a backup", path.display());
    Ok(Box::new(Sqlite::open(&path)?))
}

fn secret_key(dir: &Path) -> anyhow::Result<Vec<u8>> {
    std::fs::read(dir.join(SECRET_KEY_FILE))
        .with_context(|| format!("cannot read {SECRET_KEY_FILE} in {}", dir.display()))
}

pub fn sealing(dir: &Path, store: Box<dyn Store>) -> anyhow::Result<Box<dyn Store>> {
    Ok(Box::new(Sealing::new(store, SecretFiles::open(dir.join("secrets"))?, &secret_key(dir)?)?))
}
