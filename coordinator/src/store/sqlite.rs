//! The store as one SQLite file.

use std::path::Path;

use anyhow::{Context, bail};
use drover_proto::{Uid, pb};
use rusqlite::{Connection, params};
use rusqlite_migration::{M, Migrations};
use serde_json::{from_str, to_string};

use super::{Change, Records, Store};

/// Numbered by position: only ever add to the end.
const MIGRATIONS: &[M] = &[M::up(
    "CREATE TABLE records (kind TEXT NOT NULL, key TEXT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (kind, key));
     CREATE TABLE events (id INTEGER PRIMARY KEY, guest TEXT NOT NULL, at_ms INTEGER NOT NULL, text TEXT NOT NULL);
     CREATE INDEX events_by_guest ON events (guest, id);
     CREATE TABLE history (id INTEGER PRIMARY KEY, fleet TEXT NOT NULL, body TEXT NOT NULL);
     CREATE INDEX history_by_fleet ON history (fleet, id);",
)];

const EVENTS_PER_GUEST: u32 = 100;
const HISTORY_PER_FLEET: u32 = 1000;

pub struct Sqlite(Connection);

impl Sqlite {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let open = || {
            let mut connection = Connection::open(path)?;
            let version: u32 =
                connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
            if version as usize > MIGRATIONS.len() {
                bail!("it is from a newer release of drover (format {version}); run that release");
            }
            connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")?;
            Migrations::from_slice(MIGRATIONS).to_latest(&mut connection)?;
            Ok(Self(connection))
        };
        open().with_context(|| format!("cannot open the store {}", path.display()))
    }
}

impl Store for Sqlite {
    fn load(&mut self) -> anyhow::Result<Records> {
        let mut records = Records::default();
        let mut select = self.0.prepare("SELECT kind, key, body FROM records")?;
        for row in select.query_map([], |row| <(String, String, String)>::try_from(row))? {
            let (kind, key, body) = row?;
            let change = match kind.as_str() {
                "guest" => from_str(&body).map(Change::PutGuest),
                "node" => from_str(&body).map(Change::PutNode),
                "fleet" => from_str(&body).map(Change::PutFleet),
                "image" => from_str(&body).map(Change::PutImage),
                "token" => from_str(&body).map(Change::PutToken),
                "epoch" => from_str(&body).map(Change::SetEpoch),
                _ => bail!("the store holds a record of unknown kind `{kind}`"),
            };
            records.apply(
                change.with_context(|| format!("the store's record of {kind} {key} is damaged"))?,
            );
        }
        Ok(records)
    }

    fn commit(&mut self, changes: &[Change]) -> anyhow::Result<()> {
        let transaction = self.0.transaction()?;
        let run = |sql: &str, values: &[&dyn rusqlite::ToSql]| {
            transaction.prepare_cached(sql)?.execute(values)
        };
        let put = |kind: &str, key: &str, body: String| {
            run("REPLACE INTO records VALUES (?1, ?2, ?3)", params![kind, key, body])
        };
        let remove = |kind: &str, key: &str| {
            run("DELETE FROM records WHERE kind = ?1 AND key = ?2", params![kind, key])
        };
        for change in changes {
            match change {
                Change::PutGuest(record) => put("guest", &record.uid, to_string(record)?),
                Change::PutNode(record) => put("node", &record.id.to_string(), to_string(record)?),
                Change::PutFleet(record) => put("fleet", &record.name, to_string(record)?),
                Change::PutImage(record) => put("image", &record.key, to_string(record)?),
                Change::PutToken(record) => put("token", &record.id, to_string(record)?),
                Change::SetEpoch(epoch) => put("epoch", "", to_string(epoch)?),
                Change::DropGuest(uid) => {
                    run("DELETE FROM events WHERE guest = ?1", params![uid.as_str()])?;
                    remove("guest", uid)
                }
                Change::DropNode(id) => remove("node", &id.to_string()),
                Change::DropFleet(name) => remove("fleet", name),
                Change::DropImage(key) => remove("image", key),
                Change::DropToken(id) => remove("token", id),
                Change::Log(uid, event) => {
                    run(
                        "INSERT INTO events (guest, at_ms, text) VALUES (?1, ?2, ?3)",
                        params![uid.as_str(), event.at_ms, event.text],
                    )?;
                    let trim = "DELETE FROM events WHERE guest = ?1
                                AND id <= (SELECT id FROM events WHERE guest = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2)";
                    run(trim, params![uid.as_str(), EVENTS_PER_GUEST])
                }
                Change::History(entry) => {
                    run(
                        "INSERT INTO history (fleet, body) VALUES (?1, ?2)",
                        params![entry.fleet, to_string(entry)?],
                    )?;
                    let trim = "DELETE FROM history WHERE fleet = ?1
                                AND id <= (SELECT id FROM history WHERE fleet = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2)";
                    run(trim, params![entry.fleet, HISTORY_PER_FLEET])
                }
            }?;
        }
        Ok(transaction.commit()?)
    }

    fn events(&mut self, guest: &Uid) -> anyhow::Result<Vec<pb::Event>> {
        let mut select =
            self.0.prepare_cached("SELECT at_ms, text FROM events WHERE guest = ?1 ORDER BY id")?;
        let events = select.query_map([guest.as_str()], |row| {
            Ok(pb::Event { at_ms: row.get(0)?, text: row.get(1)? })
        })?;
        Ok(events.collect::<Result<_, _>>()?)
    }

    fn history(
        &mut self,
        fleet: Option<&str>,
        limit: u32,
    ) -> anyhow::Result<Vec<pb::HistoryEntry>> {
        let mut select = self.0.prepare_cached(
            "SELECT body FROM (SELECT id, body FROM history WHERE ?1 IS NULL OR fleet = ?1 ORDER BY id DESC LIMIT ?2)
             ORDER BY id",
        )?;
        let bodies = select.query_map(params![fleet, limit], |row| row.get::<_, String>(0))?;
        bodies.map(|body| from_str(&body?).context("an entry of the history is damaged")).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::TokenRecord;

    #[test]
    fn what_was_committed_is_there_after_reopening() {
        let dir = tempfile::tempdir().unwrap();
        let token =
            |id: &str| Change::PutToken(TokenRecord { id: id.into(), uses_left: 1, expires_ms: 2 });
        let uid = Uid::from([1; 16]);
        let mut changes = vec![
            token("a'; DROP TABLE records; --"),
            token("b"),
            Change::DropToken("b".into()),
            Change::SetEpoch(7),
        ];
        changes.extend((0..=EVENTS_PER_GUEST).map(|number| Change::log(&uid, number.to_string())));
        Sqlite::open(&dir.path().join("db")).unwrap().commit(&changes).unwrap();

        let mut store = Sqlite::open(&dir.path().join("db")).unwrap();
        let records = store.load().unwrap();
        assert_eq!(
            (records.epoch, Vec::from_iter(records.tokens.into_keys())),
            (7, vec!["a'; DROP TABLE records; --".into()])
        );
        let events: Vec<String> =
            store.events(&uid).unwrap().into_iter().map(|event| event.text).collect();
        assert_eq!(
            events,
            (1..=EVENTS_PER_GUEST).map(|number| number.to_string()).collect::<Vec<_>>()
        );
    }

    #[test]
    fn a_busy_fleet_loses_only_its_own_oldest_history() {
        let dir = tempfile::tempdir().unwrap();
        let entry = |fleet: &str, at_ms| {
            Change::History(pb::HistoryEntry { fleet: fleet.into(), at_ms, ..Default::default() })
        };
        let last = i64::from(HISTORY_PER_FLEET) + 2;
        let mut changes = vec![entry("quiet", 0), Change::DropFleet("quiet".parse().unwrap())];
        changes.extend((1..=last).map(|at_ms| entry("busy", at_ms)));
        let mut store = Sqlite::open(&dir.path().join("db")).unwrap();
        store.commit(&changes).unwrap();

        let mut times = |fleet, limit| {
            Vec::from_iter(store.history(fleet, limit).unwrap().iter().map(|entry| entry.at_ms))
        };
        assert_eq!(times(Some("quiet"), u32::MAX), [0]);
        assert_eq!(times(Some("busy"), u32::MAX), Vec::from_iter(3..=last));
        assert_eq!(times(None, 2), [last - 1, last]);
    }

    #[test]
    fn a_store_from_a_newer_release_is_refused_untouched() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("db");
        Connection::open(&path).unwrap().pragma_update(None, "user_version", 999).unwrap();
        let before = std::fs::read(&path).unwrap();
        assert!(format!("{:#}", Sqlite::open(&path).err().unwrap()).contains("newer release"));
        assert_eq!(std::fs::read(&path).unwrap(), before);
    }
}
