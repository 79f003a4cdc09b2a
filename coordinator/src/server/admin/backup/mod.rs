//! `backup` and `restore`. They work on the coordinator's folder and have no RPC: a backup holds the
//! CA's key, which no operator's certificate should be enough to obtain, since it cannot be revoked.

mod archive;
mod restore;

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::Path;

use anyhow::Context;
use rusqlite::{Connection, OpenFlags};

use self::archive::{Archive, Files, Unreadable};
pub use self::restore::{ExistingStore, restore, start_empty};
use crate::server::data_dir::{
    Location, SECRET_KEY_FILE, SECRETS_DIR, STORE_FILE, settings, stores,
};
use crate::server::pki::{CA_FILE, KEY_FILE};
use crate::store::{Dump, Records, Sqlite, Store};

/// The files that make a folder this coordinator and no other.
const IDENTITY_FILES: [&str; 3] = [CA_FILE, KEY_FILE, SECRET_KEY_FILE];

// The name under which earlier releases exported this.
pub use self::ExistingStore as Survivor;

#[derive(Debug)]
pub enum Error {
    /// Nothing was changed. `reason` is the name that scripts match on.
    Refused {
        reason: &'static str,
        message: String,
        hint: String,
    },
    Failed(anyhow::Error),
}

type Result<T> = std::result::Result<T, Error>;

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        Self::Failed(error)
    }
}

fn refuse<T>(reason: &'static str, message: String, hint: impl Into<String>) -> Result<T> {
    Err(Error::Refused { reason, message, hint: hint.into() })
}

pub struct Summary {
    pub version: String,
    pub made_ms: i64,
    pub fleets: usize,
    pub vms: usize,
    pub nodes: usize,
}

/// Consistent while the coordinator runs. `file` appears whole, and only once it has been read back.
pub fn backup(dir: &Path, file: &Path, replace: bool, store: Option<&str>) -> Result<Summary> {
    let exists = || {
        let hint = "give another name, or pass --force to replace it";
        refuse("FileExists", format!("{} exists", file.display()), hint)
    };
    match file.symlink_metadata() {
        Ok(there) if !there.is_file() => {
            let message = format!("{} is not a plain file", file.display());
            return refuse("FileExists", message, "give the name of the file to write");
        }
        Ok(_) if !replace => return exists(),
        _ => {}
    }
    expect_access(dir)?;
    let parent = file.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    if parent.canonicalize().is_ok_and(|it| dir.canonicalize().is_ok_and(|dir| it.starts_with(dir)))
    {
        let message = format!("{} would be lost with the folder that it saves", file.display());
        return refuse("Usage", message, "write it somewhere else");
    }
    let dump = match Location::chosen(store, &settings::read(dir)?)? {
        Location::Sqlite => export_sqlite(dir)?,
        Location::Postgres(url) => stores::open_postgres(dir, &url)?.export()?,
    };
    let archive = Archive::new(dump, read_folder(dir)?);

    let unwritable = || format!("cannot write {}", file.display());
    let draft = tempfile::NamedTempFile::new_in(parent).with_context(unwritable)?;
    let written = archive.write(draft.as_file()).and_then(|()| draft.as_file().sync_all());
    written.with_context(unwritable)?;
    let summary = check(draft.path())?;
    match if replace { draft.persist(file) } else { draft.persist_noclobber(file) } {
        Err(error) if error.error.kind() == io::ErrorKind::AlreadyExists => return exists(),
        placed => placed.with_context(unwritable)?,
    };
    File::open(parent).and_then(|parent| parent.sync_all()).with_context(unwritable)?;
    Ok(summary)
}

fn expect_access(dir: &Path) -> Result<()> {
    if fs::read_dir(dir).is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied) {
        let message = format!("you have no access to {}", dir.display());
        let hint = "run this as root or as the coordinator's user";
        return refuse("PermissionDenied", message, hint);
    }
    Ok(())
}

/// Reads a backup as `restore` would, and changes nothing.
pub fn check(file: &Path) -> Result<Summary> {
    read(file).map(|(_, summary)| summary)
}

fn read(file: &Path) -> Result<(Archive, Summary)> {
    let opened = File::open(file)
        .or_else(|error| refuse("Usage", format!("cannot read {}: {error}", file.display()), ""))?;
    let whole = Archive::read(BufReader::new(opened)).and_then(|archive| {
        let summary = summarise(&archive).map_err(Unreadable::Damaged)?;
        Ok((archive, summary))
    });
    whole.or_else(|why| {
        let (reason, hint) = match why {
            Unreadable::Foreign => ("BadBackup", "give a whole file that `drover backup` wrote"),
            Unreadable::Damaged(_) => ("BadBackup", "use another copy, or an earlier backup"),
            Unreadable::Newer(_) => ("NewerBackup", "install that release first"),
        };
        refuse(reason, format!("cannot use {}: {why}", file.display()), hint)
    })
}

fn summarise(archive: &Archive) -> anyhow::Result<Summary> {
    let names = || IDENTITY_FILES.into_iter().chain([settings::FILE]);
    if let Some(name) = names().find(|name| !archive.files.contains_key(*name)) {
        anyhow::bail!("it lacks {name}");
    }
    // Nothing else is ever written, so no name can lead out of the folder.
    let is_known = |name: &str| match name.split_once('/') {
        Some((SECRETS_DIR, digest)) => is_digest(digest),
        _ => names().any(|known| known == name),
    };
    if let Some(name) = archive.files.keys().find(|name| !is_known(name)) {
        anyhow::bail!("`{}` is not one of a coordinator's files", name.escape_debug());
    }
    let records = Records::from_rows(&archive.store.rows)?;
    Ok(Summary {
        version: archive.version.clone(),
        made_ms: archive.made_ms,
        fleets: records.fleets.len(),
        vms: records.vms().count(),
        nodes: records.nodes.len(),
    })
}

fn is_digest(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn export_sqlite(dir: &Path) -> anyhow::Result<Dump> {
    let path = dir.join(STORE_FILE);
    if !path.exists() {
        return stores::open_sqlite(dir)?.export();
    }
    stores::expect_undamaged(&path)?;
    // Opening it would migrate it, perhaps under a coordinator of the release before.
    let scratch = tempfile::tempdir_in(dir).context("cannot make a temporary folder")?;
    let copy = scratch.path().join(STORE_FILE);
    Connection::open_with_flags(&path, OpenFlags::SQLITE_OPEN_READ_WRITE)
        .and_then(|store| store.execute("VACUUM INTO ?1", [copy.to_string_lossy()]))
        .with_context(|| format!("cannot read the store {}", path.display()))?;
    let unreadable = |error: anyhow::Error| {
        anyhow::anyhow!("cannot read the store {}: {}", path.display(), error.root_cause())
    };
    let mut store = Sqlite::open(&copy).map_err(unreadable)?;
    stores::expect_records(dir, &mut store, path.display())?;
    store.export().map_err(unreadable)
}

fn read_folder(dir: &Path) -> anyhow::Result<Files> {
    let unreadable = |name: &str| format!("cannot read {}", dir.join(name).display());
    let mut files = Files::new();
    for name in IDENTITY_FILES.into_iter().chain([settings::FILE]) {
        files.insert(name.to_owned(), fs::read(dir.join(name)).with_context(|| unreadable(name))?);
    }
    let listed = fs::read_dir(dir.join(SECRETS_DIR)).into_iter().flatten().flatten();
    for digest in listed.flat_map(|it| it.file_name().into_string()).filter(|it| is_digest(it)) {
        let name = format!("{SECRETS_DIR}/{digest}");
        match fs::read(dir.join(&name)) {
            // No record names it any more; if one of the export does, that holds a sealed copy.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            read => _ = files.insert(name.clone(), read.with_context(|| unreadable(&name))?),
        }
    }
    Ok(files)
}
