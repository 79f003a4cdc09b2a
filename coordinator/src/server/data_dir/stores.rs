//! Opens the store that a coordinator's folder names, and refuses one that has been lost or wiped.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use drover_proto::files::write_private;
use ring::hmac;

use super::files::{RETIRED_FILE, STORE_FILE, secret_files, secret_key};
use super::settings::{self, Settings};
use crate::store::{
    Change, Contents, Dump, Postgres, PostgresUrl, SealingStore, Sqlite, SqliteDamage, Store,
};

pub const STORE_VARIABLE: &str = "DROVER_STORE";
/// An empty file whose presence says that the store has had records.
const SERVED_FILE: &str = "store.served";
const RESTORE_HINT: &str = "`drover restore FILE` brings back a backup. Without one, run \
    `drover restore --empty`, join the nodes again, and `drover recover FLEET_FILE` for each fleet";

#[derive(Clone)]
pub enum Location {
    /// The file in the coordinator's folder.
    Sqlite,
    Postgres(PostgresUrl),
}

impl Location {
    pub fn parse(text: &str) -> Result<Self> {
        Ok(if text.trim() == "sqlite" { Self::Sqlite } else { Self::Postgres(text.parse()?) })
    }

    /// From the flag, else the environment, else the settings.
    pub(crate) fn chosen(flag: Option<&str>, settings: &Settings) -> Result<Self> {
        let variable = std::env::var(STORE_VARIABLE).ok().filter(|text| !text.is_empty());
        let named = [("--store", flag), (STORE_VARIABLE, variable.as_deref())];
        let mut named = named.into_iter().chain([(settings::FILE, settings.store.as_deref())]);
        match named.find_map(|(source, text)| text.map(|text| (source, text))) {
            Some((source, text)) => Self::parse(text).context(source),
            None => Ok(Self::Sqlite),
        }
    }

    /// The value for the `store` setting, with any password.
    pub(crate) fn expose(&self) -> &str {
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

/// Whichever store the folder names. It can be read while a coordinator runs.
pub fn open_store(dir: &Path) -> Result<Box<dyn Store>> {
    Ok(match Location::chosen(None, &settings::read(dir)?)? {
        Location::Sqlite => Box::new(open_sqlite(dir)?),
        Location::Postgres(url) => Box::new(open_postgres(dir, &url)?),
    })
}

pub fn open_sqlite(dir: &Path) -> Result<Sqlite> {
    let path = dir.join(STORE_FILE);
    // A new, empty store would hand out VMIDs and addresses that are in use, and let in the revoked.
    if path.exists() {
        expect_undamaged(&path)?;
        let mut store = Sqlite::open(&path)?;
        expect_records(dir, &mut store, path.display())?;
        Ok(store)
    } else if dir.join(RETIRED_FILE).exists() {
        bail!(
            "the store {} was moved to PostgreSQL; name that with --store, {STORE_VARIABLE} or `store` in {}",
            path.display(),
            settings::FILE
        )
    } else {
        bail!("the store {} is missing; {RESTORE_HINT}", path.display())
    }
}

pub fn expect_undamaged(file: &Path) -> Result<()> {
    match SqliteDamage::of(file)? {
        Some(damage) => bail!("the store {} {damage}; {RESTORE_HINT}", file.display()),
        None => Ok(()),
    }
}

/// Whether a store with all its tables has lost the records that this folder has seen in it.
pub fn is_wiped(dir: &Path, store: &mut dyn Store) -> Result<bool> {
    Ok(dir.join(SERVED_FILE).exists() && !store.has_records()?)
}

pub fn expect_records(dir: &Path, store: &mut dyn Store, name: impl fmt::Display) -> Result<()> {
    ensure!(!is_wiped(dir, store)?, "the store {name} has lost all its records; {RESTORE_HINT}");
    Ok(())
}

/// Gives a new store a record, so that from here on a store without any is known to have been wiped.
pub fn begin_serving(dir: &Path, store: &mut dyn Store) -> Result<()> {
    expect_records(dir, store, "of this coordinator")?;
    if !store.has_records()? {
        store.commit(&[Change::SetEpoch(0)])?;
    }
    note_served(dir)
}

pub fn note_served(dir: &Path) -> Result<()> {
    let file = dir.join(SERVED_FILE);
    if !file.exists() {
        write_private(&file, b"").with_context(|| format!("cannot write {}", file.display()))?;
    }
    Ok(())
}

pub fn connect_postgres(secret_key: &[u8], url: &PostgresUrl) -> Result<Postgres> {
    let owner = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret_key), b"\0owner of the store");
    Postgres::connect(url, &hex::encode(owner))
}

pub fn expect_store(store: Postgres, url: &PostgresUrl) -> Result<Postgres> {
    ensure!(
        matches!(store.contents()?, Contents::Store { .. }),
        "{url} holds no store; fill it with `drover store move`, run where the records are. \
         If they are lost, {RESTORE_HINT}"
    );
    Ok(store)
}

/// Refuses a database that does not hold this coordinator's store.
pub fn open_postgres(dir: &Path, url: &PostgresUrl) -> Result<Postgres> {
    let mut store = expect_store(connect_postgres(&secret_key(dir)?, url)?, url)?;
    expect_records(dir, &mut store, url)?;
    Ok(store)
}

pub fn with_sealed_secrets(dir: &Path, store: Box<dyn Store>) -> Result<Box<dyn Store>> {
    Ok(Box::new(SealingStore::new(store, secret_files(dir)?, &secret_key(dir)?)?))
}

/// Writes the SQLite file under a temporary name, so that it appears whole and only if `verify` passes.
pub fn create_sqlite(
    dir: &Path,
    dump: &Dump,
    verify: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let draft = tempfile::NamedTempFile::new_in(dir)?.into_temp_path();
    Sqlite::open(&draft)?.import(dump)?;
    verify(&draft)?;
    draft.persist_noclobber(dir.join(STORE_FILE))?;
    Ok(std::fs::File::open(dir)?.sync_all()?)
}
