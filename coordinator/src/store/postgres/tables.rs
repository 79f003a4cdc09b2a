//! The tables: whether this coordinator may use them, and reading and writing them. Rows travel as
//! arrays, so that a large commit takes few round trips.

use anyhow::{Result, ensure};
use drover_proto::pb;
use tokio_postgres::types::ToSql;
use tokio_postgres::{GenericClient, Transaction};

use crate::store::backend::{EVENTS_PER_GUEST, HISTORY_IN_ALL, HISTORY_PER_FLEET, refuse_newer};
use crate::store::rows::{Batch, Row, UNDERWAY, history_entry};

/// Numbered by position, in step with the kinds of record: only ever add to the end.
/// Events are bytes because a task's log may hold a NUL, which `text` cannot.
pub const MIGRATIONS: &[&str] = &[r#"
    CREATE SCHEMA IF NOT EXISTS drover;
    CREATE TABLE drover.state (
        format integer NOT NULL, owner text NOT NULL, moved boolean NOT NULL DEFAULT false,
        term bigint NOT NULL DEFAULT 0, leader text[] NOT NULL DEFAULT '{}', pid integer, beat timestamptz);
    CREATE TABLE drover.coordinators (addresses text[] PRIMARY KEY, seen timestamptz NOT NULL);
    CREATE TABLE drover.records (
        kind text COLLATE "C", key text COLLATE "C", body text NOT NULL, PRIMARY KEY (kind, key));
    CREATE TABLE drover.events (
        id bigint GENERATED ALWAYS AS IDENTITY, guest text COLLATE "C", at_ms bigint NOT NULL, text bytea NOT NULL,
        PRIMARY KEY (guest, id));
    CREATE TABLE drover.history (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, fleet text NOT NULL, at_ms bigint NOT NULL, body text NOT NULL);
    CREATE INDEX ON drover.history (fleet, id);
"#];

/// The tables that every format has.
pub const TABLES: [&str; 5] =
    ["drover.state", "drover.coordinators", "drover.records", "drover.events", "drover.history"];

const ROWS_PER_STATEMENT: usize = 2000;

const PUT: &str =
    "INSERT INTO drover.records SELECT * FROM unnest($1::text[], $2::text[], $3::text[])
    ON CONFLICT (kind, key) DO UPDATE SET body = excluded.body";
const REMOVE: &str = "DELETE FROM drover.records WHERE (kind, key) IN (SELECT * FROM unnest($1::text[], $2::text[]))";
const ADD_EVENTS: &str = "INSERT INTO drover.events (guest, at_ms, text) SELECT guest, at_ms, text
    FROM unnest($1::text[], $2::bigint[], $3::bytea[]) WITH ORDINALITY new(guest, at_ms, text, place) ORDER BY place";
const TRIM_EVENTS: &str = "DELETE FROM drover.events old USING unnest($1::text[]) logged(guest),
    LATERAL (SELECT id FROM drover.events WHERE guest = logged.guest ORDER BY id DESC LIMIT 1 OFFSET $2) last
    WHERE old.guest = logged.guest AND old.id <= last.id";
const ADD_HISTORY: &str = "INSERT INTO drover.history (fleet, at_ms, body) SELECT fleet, at_ms, body
    FROM unnest($1::text[], $2::bigint[], $3::text[]) WITH ORDINALITY new(fleet, at_ms, body, place) ORDER BY place";
const PUT_OUTCOMES: &str = "UPDATE drover.history old SET body = new.body
    FROM unnest($1::text[], $2::bigint[], $3::text[]) new(fleet, at_ms, body),
    LATERAL (SELECT id FROM drover.history WHERE fleet = new.fleet AND at_ms = new.at_ms ORDER BY id DESC LIMIT 1) last
    WHERE old.id = last.id";
const TRIM_FLEETS: &str = "DELETE FROM drover.history old USING unnest($1::text[]) logged(fleet),
    LATERAL (SELECT id FROM drover.history WHERE fleet = logged.fleet ORDER BY id DESC LIMIT 1 OFFSET $2) last
    WHERE old.fleet = logged.fleet AND old.id <= last.id";
const TRIM_HISTORY: &str = "DELETE FROM drover.history
    WHERE id <= (SELECT id FROM drover.history ORDER BY id DESC LIMIT 1 OFFSET $1)";

fn column<'a, T, U>(rows: &'a [T], value: impl Fn(&'a T) -> U) -> Vec<U> {
    rows.iter().map(value).collect()
}

/// Sends each statement of one transaction.
pub struct Writer<'a> {
    pub transaction: &'a Transaction<'a>,
    /// Called after each statement that succeeds, with the time when it was sent.
    pub confirmed: &'a (dyn Fn(std::time::Instant) + Sync),
}

impl Writer<'_> {
    async fn run(&self, sql: &str, values: &[&(dyn ToSql + Sync)]) -> Result<()> {
        let asked = std::time::Instant::now();
        self.transaction.execute(sql, values).await?;
        (self.confirmed)(asked);
        Ok(())
    }

    async fn write_entries(&self, sql: &str, entries: &[&pb::HistoryEntry]) -> Result<()> {
        for rows in entries.chunks(ROWS_PER_STATEMENT) {
            let (fleets, times) = (column(rows, |row| &row.fleet), column(rows, |row| row.at_ms));
            let bodies = rows.iter().map(serde_json::to_string).collect::<Result<Vec<_>, _>>()?;
            self.run(sql, &[&fleets, &times, &bodies]).await?;
        }
        Ok(())
    }

    pub async fn write(&self, batch: &Batch<'_>) -> Result<()> {
        let (put, removed): (Vec<_>, Vec<_>) = batch.rows.iter().partition(|row| row.1.is_some());
        for rows in put.chunks(ROWS_PER_STATEMENT) {
            let (kinds, keys) = (column(rows, |row| row.0.0), column(rows, |row| &row.0.1));
            self.run(PUT, &[&kinds, &keys, &column(rows, |row| row.1)]).await?;
        }
        for rows in removed.chunks(ROWS_PER_STATEMENT) {
            let (kinds, keys) = (column(rows, |row| row.0.0), column(rows, |row| &row.0.1));
            self.run(REMOVE, &[&kinds, &keys]).await?;
        }
        for guests in Vec::from_iter(&batch.dropped_guests).chunks(ROWS_PER_STATEMENT) {
            self.run("DELETE FROM drover.events WHERE guest = ANY($1)", &[&guests]).await?;
        }
        for rows in batch.events.chunks(ROWS_PER_STATEMENT) {
            let (guests, times) = (column(rows, |row| row.0), column(rows, |row| row.1.at_ms));
            self.run(ADD_EVENTS, &[&guests, &times, &column(rows, |row| row.1.text.as_bytes())])
                .await?;
        }
        for guests in Vec::from_iter(batch.logged_guests()).chunks(ROWS_PER_STATEMENT) {
            self.run(TRIM_EVENTS, &[&guests, &i64::from(EVENTS_PER_GUEST)]).await?;
        }
        self.write_entries(ADD_HISTORY, &batch.history).await?;
        self.write_entries(PUT_OUTCOMES, &Vec::from_iter(batch.outcomes.values().copied())).await?;
        if !batch.history.is_empty() {
            let fleets = Vec::from_iter(batch.logged_fleets());
            self.run(TRIM_FLEETS, &[&fleets, &i64::from(HISTORY_PER_FLEET)]).await?;
            self.run(TRIM_HISTORY, &[&i64::from(HISTORY_IN_ALL)]).await?;
        }
        if let Some(before) = batch.expired_ms {
            self.run("DELETE FROM drover.events WHERE at_ms < $1", &[&before]).await?;
            self.run("DELETE FROM drover.history WHERE at_ms < $1", &[&before]).await?;
        }
        Ok(())
    }
}

pub async fn rows(client: &impl GenericClient) -> Result<Vec<Row>> {
    let select = "SELECT kind, key, body FROM drover.records ORDER BY kind, key";
    let read = |row: &tokio_postgres::Row| {
        Ok(Row { kind: row.try_get(0)?, key: row.try_get(1)?, body: row.try_get(2)? })
    };
    client.query(select, &[]).await?.iter().map(read).collect()
}

pub async fn events(
    client: &impl GenericClient,
    guest: Option<&str>,
) -> Result<Vec<(String, pb::Event)>> {
    let select = "SELECT guest, at_ms, text FROM drover.events WHERE $1::text IS NULL OR guest = $1 ORDER BY id";
    let read = |row: &tokio_postgres::Row| {
        let text = String::from_utf8_lossy(row.try_get(2)?).into_owned();
        Ok((row.try_get(0)?, pb::Event { at_ms: row.try_get(1)?, text }))
    };
    client.query(select, &[&guest]).await?.iter().map(read).collect()
}

pub async fn history(
    client: &impl GenericClient,
    fleet: Option<&str>,
    limit: u32,
) -> Result<Vec<pb::HistoryEntry>> {
    if fleet.is_some_and(|fleet| fleet.contains('\0')) {
        return Ok(Vec::new());
    }
    let select = "SELECT body FROM drover.history WHERE $1::text IS NULL OR fleet = $1 ORDER BY id DESC LIMIT $2";
    let rows = client.query(select, &[&fleet, &i64::from(limit)]).await?;
    rows.iter().rev().map(|row| history_entry(row.try_get(0)?)).collect()
}

pub async fn open_commands(client: &impl GenericClient) -> Result<Vec<pb::HistoryEntry>> {
    let select = "SELECT body FROM drover.history WHERE body LIKE $1 ORDER BY id";
    let rows = client.query(select, &[&UNDERWAY]).await?;
    rows.iter().map(|row| history_entry(row.try_get(0)?)).collect()
}

/// What a database holds of drover's.
#[derive(Debug, PartialEq)]
pub enum Contents {
    Nothing,
    /// Some of the tables, with no record in them.
    Remains,
    Store {
        format: usize,
    },
}

pub async fn has_tables(client: &impl GenericClient) -> Result<bool> {
    Ok(count_tables(client, &["drover.state"]).await? == 1)
}

/// How many of these exist.
async fn count_tables(client: &impl GenericClient, names: &[&str]) -> Result<usize> {
    let count = "SELECT count(to_regclass(name)) FROM unnest($1::text[]) name";
    Ok(client.query_one(count, &[&names]).await?.try_get::<_, i64>(0)?.try_into()?)
}

pub async fn has_records(client: &impl GenericClient) -> Result<bool> {
    let any = "SELECT EXISTS (SELECT 1 FROM drover.records)";
    Ok(count_tables(client, &["drover.records"]).await? == 1
        && client.query_one(any, &[]).await?.try_get(0)?)
}

/// For a store that lacks some of its tables.
async fn remains(client: &impl GenericClient) -> Result<Contents> {
    ensure!(
        !has_records(client).await?,
        "it has records, but has lost other tables or their rows; restore the database, or run \
         `DROP SCHEMA drover CASCADE` there and then `drover restore`"
    );
    Ok(Contents::Remains)
}

pub async fn contents(client: &impl GenericClient, owner: &str) -> Result<Contents> {
    let tables = count_tables(client, &TABLES).await?;
    if tables == 0 {
        return Ok(Contents::Nothing);
    }
    if !has_tables(client).await? {
        return remains(client).await;
    }
    let Some(state) = client.query_opt("SELECT * FROM drover.state", &[]).await? else {
        return remains(client).await;
    };
    let format = usize::try_from(state.try_get::<_, i32>("format")?)?;
    refuse_newer(format, MIGRATIONS.len())?;
    ensure!(
        state.try_get::<_, &str>("owner")? == owner,
        "it belongs to a coordinator with other keys; set this machine up with `drover standby join`, \
         or use another database"
    );
    ensure!(
        !state.try_get::<_, bool>("moved")?,
        "its records were moved to another store, and what is left is stale; \
         `DROP SCHEMA drover CASCADE` empties the database"
    );
    if tables < TABLES.len() { remains(client).await } else { Ok(Contents::Store { format }) }
}
