//! From a coordinator's folder to its store.

use std::fmt;
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use drover_proto::SecretFiles;
use drover_proto::files::{read_settings, write_private};
use ring::hmac;

use super::hub::{SECRET_KEY_FILE, STORE_FILE};
use super::settings::{self, Settings};
use crate::store::{
    Change, DatabaseContents, Postgres, PostgresUrl, SealingStore, Sqlite, SqliteDamage, Store,
};

pub const STORE_VARIABLE: &str = "DROVER_STORE";
/// An empty file, which says that the store has had records.
const SERVED_FILE: &str = "store.served";
const WAYS_BACK: &str = "`drover restore FILE` brings back a backup. Without one, run \
    `drover restore --empty`, join the nodes again, and `drover recover FLEET_FILE` for each fleet";

#[derive(Clone)]
pub enum Location {
    /// The file in the coordinator's folder.
    Sqlite,
    Postgres(PostgresUrl),
}

impl Location {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        Ok(if text.trim() == "sqlite" { Self::Sqlite } else { Self::Postgres(text.parse()?) })
    }

    /// From the flag, else the environment, else the settings.
    pub(super) fn chosen(flag: Option<&str>, settings: &Settings) -> anyhow::Result<Self> {
        let variable = std::env::var(STORE_VARIABLE).ok().filter(|text| !text.is_empty());
        let named = [("--store", flag), (STORE_VARIABLE, variable.as_deref())];
        let mut named = named.into_iter().chain([(settings::FILE, settings.store.as_deref())]);
        match named.find_map(|(source, text)| text.map(|text| (source, text))) {
            Some((source, text)) => Self::parse(text).context(source),
            None => Ok(Self::Sqlite),
        }
    }

    /// As a setting, with any password.
    pub(super) fn expose(&self) -> &str {
        match self {
            Self::Sqlite => "sqlite",
            Self::Postgres(url) => url.expose(),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sqlite => f.write_str("sqlite"),
            Self::Postgres(url) => url.fmt(f),
        }
    }
}

pub fn settings(dir: &Path) -> anyhow::Result<Settings> {
    ensure!(
        dir.join(settings::FILE).exists(),
        "{} holds no coordinator; run `drover init` first, or pass --dir",
        dir.display()
    );
    read_settings(&dir.join(settings::FILE)).map_err(|error| {
        // The parser quotes the line that it stumbled on, which may hold the database's password.
        let text = error.to_string();
        anyhow!(Vec::from_iter(text.lines().filter(|line| !line.contains("://"))).join("\n"))
    })
}

/// Whichever store the folder names. It can be read while a coordinator runs.
pub fn open_store(dir: &Path) -> anyhow::Result<Box<dyn Store>> {
    Ok(match Location::chosen(None, &settings(dir)?)? {
        Location::Sqlite => Box::new(sqlite(dir)?),
        Location::Postgres(url) => Box::new(filled(dir, &url)?),
    })
}

pub fn sqlite(dir: &Path) -> anyhow::Result<Sqlite> {
    let path = dir.join(STORE_FILE);
    // A new, empty store would hand out VMIDs and addresses that are in use, and let in the revoked.
    if path.exists() {
        expect_whole(&path)?;
        let mut store = Sqlite::open(&path)?;
        expect_records(dir, &mut store, path.display())?;
        Ok(store)
    } else if dir.join(super::relocate::RETIRED_FILE).exists() {
        bail!(
            "the store {} was moved to PostgreSQL; name that with --store, {STORE_VARIABLE} or `store` in {}",
            path.display(),
            settings::FILE
        )
    } else {
        bail!("the store {} is missing; {WAYS_BACK}", path.display())
    }
}

pub fn expect_whole(file: &Path) -> anyhow::Result<()> {
    match SqliteDamage::of(file)? {
        Some(damage) => bail!("the store {} {damage}; {WAYS_BACK}", file.display()),
        None => Ok(()),
    }
}

/// Whether a store with all its tables has lost the records that this folder has seen in it.
pub fn is_emptied(dir: &Path, store: &mut dyn Store) -> anyhow::Result<bool> {
    Ok(dir.join(SERVED_FILE).exists() && !store.has_records()?)
}

pub fn expect_records(
    dir: &Path,
    store: &mut dyn Store,
    name: impl fmt::Display,
) -> anyhow::Result<()> {
    ensure!(!is_emptied(dir, store)?, "the store {name} has lost all its records; {WAYS_BACK}");
    Ok(())
}

/// Gives a new store a record, so that from here on one without any is known to have been emptied.
pub fn begin_serving(dir: &Path, store: &mut dyn Store) -> anyhow::Result<()> {
    expect_records(dir, store, "of this coordinator")?;
    if !store.has_records()? {
        store.commit(&[Change::SetEpoch(0)])?;
    }
    note_served(dir)
}

fn note_served(dir: &Path) -> anyhow::Result<()> {
    let file = dir.join(SERVED_FILE);
    if !file.exists() {
        write_private(&file, b"").with_context(|| format!("cannot write {}", file.display()))?;
    }
    Ok(())
}

pub fn postgres(secret_key: &[u8], url: &PostgresUrl) -> anyhow::Result<Postgres> {
    let owner = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret_key), b"\0owner of the store");
    Postgres::connect(url, &hex::encode(owner))
}

pub fn expect_store(store: Postgres, url: &PostgresUrl) -> anyhow::Result<Postgres> {
    ensure!(
        matches!(store.contents()?, DatabaseContents::Store { .. }),
        "{url} holds no store; fill it with `drover store move`, run where the records are. \
         If they are lost, {WAYS_BACK}"
    );
    Ok(store)
}

/// A database that has this coordinator's store.
pub fn filled(dir: &Path, url: &PostgresUrl) -> anyhow::Result<Postgres> {
    let mut store = expect_store(postgres(&secret_key(dir)?, url)?, url)?;
    expect_records(dir, &mut store, url)?;
    Ok(store)
}

/// The store to lead or stand by for. What `drover init` has just made moves there unasked.
pub fn shared(dir: &Path, url: &PostgresUrl) -> anyhow::Result<Postgres> {
    let (store, file) = (postgres(&secret_key(dir)?, url)?, dir.join(STORE_FILE));
    if file.exists() {
        ensure!(
            store.contents()? == DatabaseContents::Nothing,
            "both {url} and {} hold a store of this coordinator; remove the file if it is the stale one, \
             or else run `DROP SCHEMA drover CASCADE` in the database and then `drover store move`",
            file.display()
        );
        let records = sqlite(dir)?.load()?;
        if records.nodes.is_empty() && records.guests.is_empty() {
            super::relocate::relocate(dir, &Location::Sqlite, &Location::Postgres(url.clone()))?;
        }
    }
    let mut store = expect_store(store, url)?;
    expect_records(dir, &mut store, url)?;
    // A standby must know as much, should it be the first to start after a loss.
    if store.has_records()? {
        note_served(dir)?;
    }
    Ok(store)
}

pub fn secret_key(dir: &Path) -> anyhow::Result<Vec<u8>> {
    std::fs::read(dir.join(SECRET_KEY_FILE))
        .with_context(|| format!("cannot read {SECRET_KEY_FILE} in {}", dir.display()))
}

pub fn secret_files(dir: &Path) -> std::io::Result<SecretFiles> {
    SecretFiles::open(dir.join("secrets"))
}

pub fn sealing(dir: &Path, store: Box<dyn Store>) -> anyhow::Result<Box<dyn Store>> {
    Ok(Box::new(SealingStore::new(store, secret_files(dir)?, &secret_key(dir)?)?))
}
