//! Fills a folder that has no store. A restore that was cut short can be run again.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;

use anyhow::Context;
use drover_proto::files::{read_text, write_private};

use super::{Error, IDENTITY, Summary, expect_access, own_files, read, refuse};
use crate::server::folder::{hand_over, with_setting};
use crate::server::hub::{SECRET_KEY_FILE, STORE_FILE};
use crate::server::settings;
use crate::server::storage::{self, Location};
use crate::store::{Contents, Dump, Sqlite, Store};

/// What a PostgreSQL database that holds this coordinator's store is to mean.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Survivor {
    Refuse,
    /// Only the folder is restored.
    Keep,
}

/// `dir` is empty, absent, or this very coordinator's without its store.
pub fn restore(
    dir: &Path,
    file: &Path,
    store: Option<&str>,
    survivor: Survivor,
) -> Result<Summary, Error> {
    let (archive, summary) = read(file)?;
    expect_access(dir)?;
    fill(dir, archive.files, &archive.store, store, survivor).map(|()| summary)
}

/// For a coordinator that has kept its CA, but has neither store nor backup.
pub fn start_empty(dir: &Path, store: Option<&str>) -> Result<(), Error> {
    expect_access(dir)?;
    storage::settings(dir)?;
    fill(dir, own_files(dir)?, &Dump::default(), store, Survivor::Refuse)
}

fn fill(
    dir: &Path,
    mut files: BTreeMap<String, Vec<u8>>,
    dump: &Dump,
    flag: Option<&str>,
    survivor: Survivor,
) -> Result<(), Error> {
    let _lock = claim(dir, &files)?;
    let (location, settings) = settle(dir, &files, flag)?;
    let keep = survivor == Survivor::Keep;
    let nothing_to_keep = || {
        refuse(
            "Usage",
            format!("there is no store at {location} to keep"),
            "leave out --keep-store",
        )
    };
    let database = match &location {
        Location::Sqlite if keep => return nothing_to_keep(),
        Location::Sqlite => None,
        Location::Postgres(url) => {
            let key = files.get(SECRET_KEY_FILE).map(Vec::as_slice).unwrap_or_default();
            let database = storage::postgres(key, url)?;
            match database.contents()? {
                Contents::Nothing if keep => return nothing_to_keep(),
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
    let write = || {
        files.iter().try_for_each(|(name, bytes)| write_private(&dir.join(name), bytes))?;
        match database {
            Some(_) if keep => {}
            Some(mut database) => database.import(dump)?,
            None => fill_sqlite(dir, dump)?,
        }
        anyhow::Ok(hand_over(dir)?)
    };
    Ok(write().with_context(|| format!("cannot restore to {}", dir.display()))?)
}

/// Refuses a folder that is in use, has a store or is another coordinator's, without writing to it.
fn claim(dir: &Path, files: &BTreeMap<String, Vec<u8>>) -> Result<Option<File>, Error> {
    let lock = File::open(dir.join("serve.lock")).ok();
    if lock.as_ref().is_some_and(|lock| lock.try_lock().is_err()) {
        let message = format!("a coordinator is serving {}", dir.display());
        return refuse("Running", message, "stop it first: `systemctl stop drover`");
    }
    let differs =
        |name: &&str| fs::read(dir.join(name)).is_ok_and(|it| Some(&it) != files.get(*name));
    if let Some(name) = IDENTITY.into_iter().find(differs) {
        let message = format!("{} holds another coordinator's {name}", dir.display());
        return refuse("NotEmpty", message, "move that folder away, or pass another --dir");
    }
    let store = dir.join(STORE_FILE);
    if store.symlink_metadata().is_ok() {
        let hint = format!("if it is to be replaced, first move {STORE_FILE}* out of that folder");
        return refuse("NotEmpty", format!("there is a store at {}", store.display()), hint);
    }
    Ok(lock)
}

/// Where the store goes, and the settings that say so. The folder's own may be newer than the backup's.
fn settle(
    dir: &Path,
    files: &BTreeMap<String, Vec<u8>>,
    flag: Option<&str>,
) -> Result<(Location, String), Error> {
    let scratch = tempfile::tempdir().context("cannot make a temporary folder")?;
    let mut home = dir;
    if !dir.join(settings::FILE).exists() {
        home = scratch.path();
        let saved = files.get(settings::FILE).map(Vec::as_slice).unwrap_or_default();
        write_private(&home.join(settings::FILE), saved)
            .context("cannot write a temporary file")?;
    }
    let location = Location::chosen(flag, &storage::settings(home)?)
        .or_else(|error| refuse("Usage", format!("{error:#}"), ""))?;
    let mut text = read_text(&home.join(settings::FILE)).context(settings::FILE)?;
    if flag.is_some() {
        text = with_setting(&text, "store", location.expose().into())?;
    }
    Ok((location, text))
}

fn fill_sqlite(dir: &Path, dump: &Dump) -> anyhow::Result<()> {
    let draft = tempfile::NamedTempFile::new_in(dir)?.into_temp_path();
    Sqlite::open(&draft)?.import(dump)?;
    // SQLite would replay the lost store's log into the new one.
    let log = dir.join(format!("{STORE_FILE}-wal"));
    if log.exists() {
        fs::rename(&log, log.with_added_extension("lost"))?;
    }
    draft.persist_noclobber(dir.join(STORE_FILE))?;
    Ok(File::open(dir)?.sync_all()?)
}
