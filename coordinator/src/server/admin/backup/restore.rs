//! Fills a folder whose store is lost. A restore that was cut short can be run again.

use std::fs::{self, File};
use std::path::Path;

use anyhow::Context;
use drover_proto::files::{read_text, write_private};

use super::{Files, IDENTITY_FILES, Result, Summary, expect_access, read, read_folder, refuse};
use crate::server::data_dir::{
    LOCK_FILE, Location, SECRET_KEY_FILE, STORE_FILE, give_to_owner, settings, stores, with_setting,
};
use crate::store::{Contents, Dump, Sqlite, SqliteDamage, Store};

/// What to do if PostgreSQL still holds this coordinator's store.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExistingStore {
    Refuse,
    /// Only the folder is restored.
    Keep,
}

/// `dir` is empty, absent, or this very coordinator's without its store.
pub fn restore(
    dir: &Path,
    file: &Path,
    store: Option<&str>,
    existing: ExistingStore,
) -> Result<Summary> {
    let (archive, summary) = read(file)?;
    expect_access(dir)?;
    fill(dir, archive.files, &archive.store.without_consents()?, store, existing).map(|()| summary)
}

/// For a coordinator that has kept its CA, but has neither store nor backup.
pub fn start_empty(dir: &Path, store: Option<&str>) -> Result<()> {
    expect_access(dir)?;
    settings::read(dir)?;
    fill(dir, read_folder(dir)?, &Dump::default(), store, ExistingStore::Refuse)
}

fn fill(
    dir: &Path,
    mut files: Files,
    dump: &Dump,
    flag: Option<&str>,
    existing: ExistingStore,
) -> Result<()> {
    let _lock = lock_if_restorable(dir, &files)?;
    let (location, settings) = choose_store(dir, &files, flag)?;
    let keep = existing == ExistingStore::Keep;
    let nothing_to_keep = || {
        let message = format!("there is no store at {location} to keep");
        refuse("Usage", message, "leave out --keep-store")
    };
    let database = match &location {
        Location::Sqlite if keep => return nothing_to_keep(),
        Location::Sqlite => None,
        Location::Postgres(url) => {
            let key = files.get(SECRET_KEY_FILE).map(Vec::as_slice).unwrap_or_default();
            let mut database = stores::connect_postgres(key, url)?;
            let contents = match database.contents()? {
                Contents::Store { .. } if stores::is_wiped(dir, &mut database)? => {
                    Contents::Remains
                }
                contents => contents,
            };
            match contents {
                Contents::Nothing | Contents::Remains if keep => return nothing_to_keep(),
                Contents::Remains if !database.try_lock()? => {
                    let message = format!("a coordinator leads on {url}");
                    return refuse("Running", message, "stop every coordinator first");
                }
                Contents::Store { .. } if !keep => {
                    let hint = "if it is sound, --keep-store restores only the keys and settings; if it is to be \
                            replaced, stop every coordinator and run `DROP SCHEMA drover CASCADE` there";
                    return refuse("NotEmpty", format!("there is a store at {url}"), hint);
                }
                _ => Some(database),
            }
        }
    };
    files.retain(|name, _| !dir.join(name).exists());
    files.insert(settings::FILE.to_owned(), settings.into_bytes());
    let dump = &dump.never_blank();
    let write = || {
        set_aside(dir)?;
        files.iter().try_for_each(|(name, bytes)| write_private(&dir.join(name), bytes))?;
        match database {
            Some(_) if keep => {}
            Some(mut database) => {
                if database.contents()? != Contents::Nothing {
                    database.clear_remains()?;
                }
                database.import(dump)?;
            }
            None => stores::create_sqlite(dir, dump, |_| Ok(()))?,
        }
        anyhow::Ok(give_to_owner(dir)?)
    };
    Ok(write().with_context(|| format!("cannot restore to {}", dir.display()))?)
}

/// Refuses a folder that is in use, has a store or is another coordinator's, without writing to it.
fn lock_if_restorable(dir: &Path, files: &Files) -> Result<Option<File>> {
    let lock = File::open(dir.join(LOCK_FILE)).ok();
    if lock.as_ref().is_some_and(|lock| lock.try_lock().is_err()) {
        let message = format!("a coordinator is serving {}", dir.display());
        return refuse("Running", message, "stop it first: `systemctl stop drover`");
    }
    let differs =
        |name: &&str| fs::read(dir.join(name)).is_ok_and(|it| Some(&it) != files.get(*name));
    if let Some(name) = IDENTITY_FILES.into_iter().find(differs) {
        let message = format!("{} holds another coordinator's {name}", dir.display());
        return refuse("NotEmpty", message, "move that folder away, or pass another --dir");
    }
    let store = dir.join(STORE_FILE);
    if store.symlink_metadata().is_ok() && !is_lost(dir) {
        let hint = format!("if it is to be replaced, first move {STORE_FILE}* out of that folder");
        return refuse("NotEmpty", format!("there is a store at {}", store.display()), hint);
    }
    Ok(lock)
}

/// Whether `serve` refuses the folder's SQLite file for holding no store. A file that cannot be checked may be sound.
fn is_lost(dir: &Path) -> bool {
    let check = || {
        // On a copy, since even reading a store rewrites the files beside it.
        let scratch = tempfile::tempdir()?;
        for name in [STORE_FILE.to_owned(), format!("{STORE_FILE}-wal")] {
            if dir.join(&name).exists() {
                fs::copy(dir.join(&name), scratch.path().join(&name))?;
            }
        }
        let copy = scratch.path().join(STORE_FILE);
        let is_damaged = SqliteDamage::of(&copy)?.is_some();
        anyhow::Ok(is_damaged || stores::is_wiped(dir, &mut Sqlite::open(&copy)?)?)
    };
    check().unwrap_or(false)
}

/// Keeps what is left of a lost store under another name. SQLite would replay its log into the new one.
fn set_aside(dir: &Path) -> std::io::Result<()> {
    let parts = ["-wal", ""].map(|ending| dir.join(format!("{STORE_FILE}{ending}")));
    let renamed = |part: &Path, number: u32| match number {
        1 => part.with_added_extension("lost"),
        _ => part.with_added_extension(format!("lost{number}")),
    };
    let is_free = |number: &u32| parts.iter().all(|part| !renamed(part, *number).exists());
    let number = (1..u32::MAX).find(is_free).unwrap_or(u32::MAX);
    let mut left = parts.iter().filter(|part| part.exists());
    left.try_for_each(|part| fs::rename(part, renamed(part, number)))
}

/// Where the store goes, and the settings that say so. The folder's own may be newer than the backup's.
fn choose_store(dir: &Path, files: &Files, flag: Option<&str>) -> Result<(Location, String)> {
    let scratch = tempfile::tempdir().context("cannot make a temporary folder")?;
    let mut home = dir;
    if !dir.join(settings::FILE).exists() {
        home = scratch.path();
        let saved = files.get(settings::FILE).map(Vec::as_slice).unwrap_or_default();
        write_private(&home.join(settings::FILE), saved)
            .context("cannot write a temporary file")?;
    }
    let location = Location::chosen(flag, &settings::read(home)?)
        .or_else(|error| refuse("Usage", format!("{error:#}"), ""))?;
    let mut text = read_text(&home.join(settings::FILE)).context(settings::FILE)?;
    if flag.is_some() {
        text = with_setting(&text, "store", location.expose().into())?;
    }
    Ok((location, text))
}
