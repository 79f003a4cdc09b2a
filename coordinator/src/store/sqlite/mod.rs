//! The default store: one SQLite file.

mod damage;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use drover_proto::{Uid, pb};
use rusqlite::{Connection, ToSql, TransactionBehavior, params};
use rusqlite_migration::{M, Migrations};

pub use self::damage::SqliteDamage;
use crate::store::backend::{EVENTS_PER_GUEST, HISTORY_IN_ALL, HISTORY_PER_FLEET, refuse_newer};
use crate::store::rows::{Batch, UNDERWAY, history_entry};
use crate::store::{Change, Dump, Row, Store};

const NOT_EMPTY: &str = "it already holds records, and only an empty store can be filled";

/// Numbered by position: only ever add to the end. A release that adds a kind of record adds one
/// too, so that the release before it refuses the store.
const MIGRATIONS: &[M] = &[
    M::up(
        "CREATE TABLE records (kind TEXT NOT NULL, key TEXT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (kind, key));
         CREATE TABLE events (id INTEGER PRIMARY KEY, guest TEXT NOT NULL, at_ms INTEGER NOT NULL, text TEXT NOT NULL);
         CREATE INDEX events_by_guest ON events (guest, id);
         CREATE TABLE history (id INTEGER PRIMARY KEY, fleet TEXT NOT NULL, body TEXT NOT NULL);
         CREATE INDEX history_by_fleet ON history (fleet, id);",
    ),
    M::up(
        "ALTER TABLE history ADD COLUMN at_ms INTEGER NOT NULL DEFAULT 0;
         UPDATE history SET at_ms = coalesce(json_extract(body, '$.at_ms'), 0) WHERE json_valid(body);",
    ),
];

pub struct Sqlite(Connection);

impl Sqlite {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let mut connection = Connection::open(path)?;
            let version: u32 =
                connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
            refuse_newer(version as usize, MIGRATIONS.len())?;
            connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")?;
            Migrations::from_slice(MIGRATIONS).to_latest(&mut connection)?;
            anyhow::Ok(Self(connection))
        };
        open().with_context(|| format!("cannot open the store {}", path.display()))
    }
}

fn write(connection: &Connection, batch: &Batch) -> Result<()> {
    let run = |sql: &str, values: &[&dyn ToSql]| connection.prepare_cached(sql)?.execute(values);
    for ((kind, key), body) in &batch.rows {
        match body {
            Some(body) => run("REPLACE INTO records VALUES (?1, ?2, ?3)", params![kind, key, body]),
            None => run("DELETE FROM records WHERE kind = ?1 AND key = ?2", params![kind, key]),
        }?;
    }
    for guest in &batch.dropped_guests {
        run("DELETE FROM events WHERE guest = ?1", params![guest])?;
    }
    for (guest, event) in &batch.events {
        let insert = "INSERT INTO events (guest, at_ms, text) VALUES (?1, ?2, ?3)";
        run(insert, params![guest, event.at_ms, event.text])?;
    }
    for guest in batch.logged_guests() {
        let trim = "DELETE FROM events WHERE guest = ?1
                    AND id <= (SELECT id FROM events WHERE guest = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2)";
        run(trim, params![guest, EVENTS_PER_GUEST])?;
    }
    for entry in &batch.history {
        let insert = "INSERT INTO history (fleet, at_ms, body) VALUES (?1, ?2, ?3)";
        run(insert, params![entry.fleet, entry.at_ms, serde_json::to_string(entry)?])?;
    }
    for ((fleet, at_ms), entry) in &batch.outcomes {
        let update = "UPDATE history SET body = ?3
                      WHERE id = (SELECT id FROM history WHERE fleet = ?1 AND at_ms = ?2 ORDER BY id DESC LIMIT 1)";
        run(update, params![fleet, at_ms, serde_json::to_string(entry)?])?;
    }
    for fleet in batch.logged_fleets() {
        let trim = "DELETE FROM history WHERE fleet = ?1
                    AND id <= (SELECT id FROM history WHERE fleet = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2)";
        run(trim, params![fleet, HISTORY_PER_FLEET])?;
    }
    if !batch.history.is_empty() {
        let trim = "DELETE FROM history
                    WHERE id <= (SELECT id FROM history ORDER BY id DESC LIMIT 1 OFFSET ?1)";
        run(trim, params![HISTORY_IN_ALL])?;
    }
    if let Some(before) = batch.expired_ms {
        run("DELETE FROM events WHERE at_ms < ?1", params![before])?;
        run("DELETE FROM history WHERE at_ms < ?1", params![before])?;
    }
    Ok(())
}

fn rows(connection: &Connection) -> Result<Vec<Row>> {
    let mut select =
        connection.prepare("SELECT kind, key, body FROM records ORDER BY kind, key")?;
    let rows = select
        .query_map([], |row| Ok(Row { kind: row.get(0)?, key: row.get(1)?, body: row.get(2)? }))?;
    Ok(rows.collect::<Result<_, _>>()?)
}

fn history(
    connection: &Connection,
    fleet: Option<&str>,
    limit: u32,
) -> Result<Vec<pb::HistoryEntry>> {
    // One condition for both would keep SQLite from using the index.
    let wanted = if fleet.is_some() { "fleet = ?1" } else { "?1 IS NULL" };
    let mut select = connection.prepare_cached(&format!(
        "SELECT body FROM (SELECT id, body FROM history WHERE {wanted} ORDER BY id DESC LIMIT ?2)
         ORDER BY id"
    ))?;
    let bodies = select.query_map(params![fleet, limit], |row| row.get::<_, String>(0))?;
    bodies.map(|body| history_entry(&body?)).collect()
}

fn event(row: &rusqlite::Row) -> rusqlite::Result<pb::Event> {
    Ok(pb::Event { at_ms: row.get("at_ms")?, text: row.get("text")? })
}

impl Store for Sqlite {
    fn rows(&mut self) -> Result<Vec<Row>> {
        rows(&self.0)
    }

    fn has_records(&mut self) -> Result<bool> {
        Ok(self.0.query_row("SELECT EXISTS (SELECT 1 FROM records)", [], |row| row.get(0))?)
    }

    fn commit(&mut self, changes: &[Change]) -> Result<()> {
        let transaction = self.0.transaction()?;
        write(&transaction, &Batch::of(changes)?)?;
        Ok(transaction.commit()?)
    }

    fn events(&mut self, guest: &Uid) -> Result<Vec<pb::Event>> {
        let mut select =
            self.0.prepare_cached("SELECT at_ms, text FROM events WHERE guest = ?1 ORDER BY id")?;
        let events = select.query_map([guest.as_str()], event)?;
        Ok(events.collect::<Result<_, _>>()?)
    }

    fn history(&mut self, fleet: Option<&str>, limit: u32) -> Result<Vec<pb::HistoryEntry>> {
        history(&self.0, fleet, limit)
    }

    fn history_fleets(&mut self) -> Result<Vec<String>> {
        let mut select = self.0.prepare_cached("SELECT DISTINCT fleet FROM history ORDER BY 1")?;
        Ok(select.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?)
    }

    fn open_commands(&mut self) -> Result<Vec<pb::HistoryEntry>> {
        let mut select =
            self.0.prepare("SELECT body FROM history WHERE body LIKE ?1 ORDER BY id")?;
        let bodies = select.query_map([UNDERWAY], |row| row.get::<_, String>(0))?;
        bodies.map(|body| history_entry(&body?)).collect()
    }

    fn export(&mut self) -> Result<Dump> {
        let snapshot = self.0.transaction()?;
        let mut select = snapshot.prepare("SELECT guest, at_ms, text FROM events ORDER BY id")?;
        let events = select.query_map([], |row| Ok((row.get("guest")?, event(row)?)))?;
        let events = events.collect::<Result<_, _>>()?;
        Ok(Dump { rows: rows(&snapshot)?, events, history: history(&snapshot, None, u32::MAX)? })
    }

    fn import(&mut self, dump: &Dump) -> Result<()> {
        let transaction = self.0.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let used = "SELECT EXISTS (SELECT 1 FROM records UNION ALL SELECT 1 FROM events UNION ALL SELECT 1 FROM history)";
        ensure!(!transaction.query_row(used, [], |row| row.get::<_, bool>(0))?, NOT_EMPTY);
        write(&transaction, &Batch::of_dump(dump)?)?;
        Ok(transaction.commit()?)
    }
}
