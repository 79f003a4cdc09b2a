//! Changes as the rows that every store holds. A new kind of record is named here, and in no store.

use std::collections::{BTreeMap, BTreeSet, btree_map};

use anyhow::{Context, Result, bail};
use drover_proto::pb;
use serde::{Deserialize, Serialize};
use serde_json::{from_str, to_string};

use super::Change;

/// One record; `body` is JSON.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Row {
    pub kind: String,
    pub key: String,
    pub body: String,
}

impl Row {
    pub fn decode(&self) -> Result<Change> {
        let Self { kind, key, body } = self;
        let change = match kind.as_str() {
            "guest" => from_str(body).map(Change::PutGuest),
            "node" => from_str(body).map(Change::PutNode),
            "fleet" => from_str(body).map(Change::PutFleet),
            "image" => from_str(body).map(Change::PutImage),
            "token" => from_str(body).map(Change::PutToken),
            "operator" => from_str(body).map(Change::PutOperator),
            "secret" => from_str(body).map(Change::PutSecret),
            "epoch" => from_str(body).map(Change::SetEpoch),
            "clock" => from_str(body).map(Change::SetClock),
            _ => bail!("the store holds a record of unknown kind `{kind}`"),
        };
        change.with_context(|| format!("the store's record of {kind} {key} is damaged"))
    }
}

/// All that a store holds, as of one moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Dump {
    /// By kind and key.
    pub rows: Vec<Row>,
    /// Oldest first, each with its guest's unique id.
    pub events: Vec<(String, pb::Event)>,
    /// Oldest first.
    pub history: Vec<pb::HistoryEntry>,
}

impl Dump {
    /// A copy with at least one record, so that a store filled from it does not look wiped.
    pub fn never_blank(&self) -> Self {
        let mut dump = self.clone();
        if dump.rows.is_empty() {
            dump.rows.push(Row { kind: "epoch".into(), key: String::new(), body: "0".into() });
        }
        dump
    }

    /// A restore voids every consent: since the backup it may have been withdrawn, or its disks made anew.
    pub fn without_consents(mut self) -> Result<Self> {
        for row in &mut self.rows {
            if let Change::PutGuest(mut record) = row.decode()? {
                record.void_consent();
                row.body = to_string(&record)?;
            }
        }
        Ok(self)
    }
}

/// The net effect of some changes. A store carries out the fields in this order.
#[derive(Default)]
pub struct Batch<'a> {
    /// By kind and key; no body means that the row goes.
    pub rows: BTreeMap<(&'a str, String), Option<String>>,
    /// Guests whose earlier events go.
    pub dropped_guests: BTreeSet<&'a str>,
    pub events: Vec<(&'a str, &'a pb::Event)>,
    pub history: Vec<&'a pb::HistoryEntry>,
    /// Entries that take the place of the latest with their fleet and time.
    pub outcomes: BTreeMap<(&'a str, i64), &'a pb::HistoryEntry>,
    /// Events and history from before this time go.
    pub expired_ms: Option<i64>,
}

impl<'a> Batch<'a> {
    pub fn of(changes: &'a [Change]) -> Result<Self> {
        let mut batch = Self::default();
        // Backwards, so that a record is encoded only as it ends up.
        for change in changes.iter().rev() {
            match change {
                Change::PutGuest(record) => batch.put("guest", &record.uid, record)?,
                Change::DropGuest(uid) => {
                    batch.remove("guest", uid);
                    batch.dropped_guests.insert(uid.as_str());
                }
                Change::PutNode(record) => batch.put("node", &record.id, record)?,
                Change::DropNode(id) => batch.remove("node", id),
                Change::PutFleet(record) => batch.put("fleet", &record.name, record)?,
                Change::DropFleet(name) => batch.remove("fleet", name),
                Change::PutImage(record) => batch.put("image", &record.key, record)?,
                Change::DropImage(key) => batch.remove("image", key),
                Change::PutToken(record) => batch.put("token", &record.id, record)?,
                Change::DropToken(id) => batch.remove("token", id),
                Change::PutOperator(record) => batch.put("operator", &record.name, record)?,
                Change::PutSecret(record) => batch.put("secret", &record.digest, record)?,
                Change::DropSecret(digest) => batch.remove("secret", digest),
                Change::SetEpoch(epoch) => batch.put("epoch", &"", epoch)?,
                Change::SetClock(clock) => batch.put("clock", &"", clock)?,
                Change::Log(uid, _) if batch.dropped_guests.contains(uid.as_str()) => {}
                Change::Log(uid, event) => batch.events.push((uid.as_str(), event)),
                Change::History(entry) => batch.history.push(entry),
                Change::Outcome(entry) => {
                    batch.outcomes.entry((&entry.fleet, entry.at_ms)).or_insert(entry);
                }
                Change::Expire(ms) => batch.expired_ms = batch.expired_ms.max(Some(*ms)),
            }
        }
        batch.events.reverse();
        batch.history.reverse();
        Ok(batch)
    }

    /// Refuses a dump that could not be loaded afterwards.
    pub fn of_dump(dump: &'a Dump) -> Result<Self> {
        dump.rows.iter().try_for_each(|row| row.decode().map(drop))?;
        let entry = |row: &'a Row| ((row.kind.as_str(), row.key.clone()), Some(row.body.clone()));
        Ok(Self {
            rows: dump.rows.iter().map(entry).collect(),
            events: dump.events.iter().map(|(guest, event)| (guest.as_str(), event)).collect(),
            history: dump.history.iter().collect(),
            ..Self::default()
        })
    }

    pub fn logged_guests(&self) -> BTreeSet<&'a str> {
        self.events.iter().map(|(guest, _)| *guest).collect()
    }

    pub fn logged_fleets(&self) -> BTreeSet<&'a str> {
        self.history.iter().map(|entry| entry.fleet.as_str()).collect()
    }

    fn put(&mut self, kind: &'a str, key: &impl ToString, record: &impl Serialize) -> Result<()> {
        if let btree_map::Entry::Vacant(row) = self.rows.entry((kind, key.to_string())) {
            row.insert(Some(to_string(record)?));
        }
        Ok(())
    }

    fn remove(&mut self, kind: &'a str, key: &impl ToString) {
        self.rows.entry((kind, key.to_string())).or_insert(None);
    }
}

/// Picks, with `LIKE`, the bodies of the entries whose command is under way. No text can hold this,
/// since JSON escapes its quotes.
pub const UNDERWAY: &str = r#"%"underway":true%"#;

pub fn history_entry(body: &str) -> Result<pb::HistoryEntry> {
    from_str(body).context("an entry of the history is damaged")
}
