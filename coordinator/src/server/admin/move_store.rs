//! `drover store move`: the records go from one store to another, and the first is retired.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use drover_proto::files::{read_text, write_private};

use crate::server::data_dir::{
    self, Location, RETIRED_FILE, STORE_FILE, give_to_owner, settings, stores, with_setting,
};
use crate::store::{Dump, Sqlite, Store};

pub struct Moved {
    pub from: Location,
    pub records: usize,
    pub events: usize,
    pub history: usize,
}

pub fn move_store(dir: &Path, to: &Location) -> Result<Moved> {
    let settings = settings::read(dir)?;
    let moved = data_dir::lock(dir).context("stop the coordinator first").and_then(|_lock| {
        // The settings may name the new store already.
        let from = match (dir.join(STORE_FILE).exists(), to) {
            (true, Location::Sqlite) => bail!(
                "{} is there already, and only an empty store can be filled",
                dir.join(STORE_FILE).display()
            ),
            (true, Location::Postgres(_)) => Location::Sqlite,
            (false, _) => Location::chosen(None, &settings)?,
        };
        let file = dir.join(settings::FILE);
        let text = with_setting(&read_text(&file)?, "store", to.expose().into())?;
        let moved = move_records(dir, &from, to)?;
        write_private(&file, text.as_bytes()).with_context(|| {
            format!("the records have moved, but `store` could not be set in {}", file.display())
        })?;
        Ok(moved)
    });
    give_to_owner(dir)?;
    moved
}

/// The caller holds the folder's lock.
pub fn move_records(dir: &Path, from: &Location, to: &Location) -> Result<Moved> {
    let dump = match from {
        Location::Sqlite => {
            let mut source = stores::with_sealed_secrets(dir, Box::new(stores::open_sqlite(dir)?))?;
            // Seals the secrets that an earlier release kept only in files.
            source.load()?;
            let dump = source.export()?;
            drop(source);
            fill(dir, to, &dump)?;
            for ending in ["", "-wal", "-shm"] {
                let part = dir.join(format!("{STORE_FILE}{ending}"));
                if part.exists() {
                    fs::rename(part, dir.join(format!("{RETIRED_FILE}{ending}")))?;
                }
            }
            fs::File::open(dir)?.sync_all()?;
            dump
        }
        Location::Postgres(url) => {
            let mut source = stores::open_postgres(dir, url)?;
            ensure!(
                source.try_lock()?,
                "a coordinator leads on {url}; stop every coordinator first, the standby too"
            );
            let dump = source.export()?;
            fill(dir, to, &dump)?;
            source.retire().with_context(|| {
                format!("the records were copied, but {url} could not be marked as stale; serve only one of the two")
            })?;
            dump
        }
    };
    let (records, events, history) = (dump.rows.len(), dump.events.len(), dump.history.len());
    Ok(Moved { from: from.clone(), records, events, history })
}

fn fill(dir: &Path, to: &Location, dump: &Dump) -> Result<()> {
    const DIFFERS: &str = "what was read back differs from what was written";
    let filled = || match to {
        Location::Sqlite => stores::create_sqlite(dir, dump, |draft| {
            ensure!(Sqlite::open(draft)?.export()? == *dump, DIFFERS);
            Ok(())
        }),
        Location::Postgres(url) => {
            let mut target = stores::connect_postgres(&data_dir::secret_key(dir)?, url)?;
            target.import(dump)?;
            if target.export()? != *dump {
                target.retire()?;
                bail!(DIFFERS);
            }
            Ok(())
        }
    };
    filled()
        .with_context(|| format!("cannot move the records to {to}, so they stay where they are"))
}
