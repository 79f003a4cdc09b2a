//! What the coordinator remembers: whole records and an event log, behind one narrow interface.

mod asked;
mod damage;
mod lease;
mod operators;
mod postgres;
mod records;
mod rows;
mod sealed;
mod sqlite;

pub use asked::UrlKey;
pub use damage::Damage;
use drover_proto::{FleetName, ImageKey, NodeId, Uid, pb};
pub use lease::Lease;
pub use operators::{OperatorRecord, Scope};
pub use postgres::{Candidate, Contents, Member, Postgres, PostgresUrl, is_passing};
pub use records::*;
pub use rows::{Dump, Row};
pub use sealed::{SealedSecret, Sealing};
pub use sqlite::Sqlite;

/// A commit drops the oldest of whatever it takes past these limits.
const EVENTS_PER_GUEST: u32 = 100;
const HISTORY_PER_FLEET: u32 = 1000;
const HISTORY_IN_ALL: u32 = 100_000;

const NOT_EMPTY: &str = "it already holds records, and only an empty store can be filled";

/// `rows` says how each is stored.
#[derive(Clone, Debug)]
pub enum Change {
    PutGuest(Box<GuestRecord>),
    /// Its events go with it.
    DropGuest(Uid),
    PutNode(NodeRecord),
    DropNode(NodeId),
    PutFleet(FleetRecord),
    DropFleet(FleetName),
    PutImage(ImageRecord),
    DropImage(ImageKey),
    PutToken(TokenRecord),
    DropToken(String),
    PutOperator(OperatorRecord),
    /// Only [`Sealing`] makes these two.
    PutSecret(SealedSecret),
    DropSecret(String),
    SetEpoch(u64),
    Log(Uid, pb::Event),
    /// Outlives its fleet.
    History(pb::HistoryEntry),
    /// Drops the events and history from before this time, in ms.
    Expire(i64),
}

pub trait Store: Send {
    /// Every record, by kind and key.
    fn rows(&mut self) -> anyhow::Result<Vec<Row>>;

    fn load(&mut self) -> anyhow::Result<Records> {
        Records::from_rows(&self.rows()?)
    }

    fn has_records(&mut self) -> anyhow::Result<bool> {
        Ok(!self.rows()?.is_empty())
    }

    /// All or nothing, and durable once it returns.
    fn commit(&mut self, changes: &[Change]) -> anyhow::Result<()>;

    /// A guest's latest events, oldest first.
    fn events(&mut self, guest: &Uid) -> anyhow::Result<Vec<pb::Event>>;

    /// The latest commands on one fleet or on all, oldest first.
    fn history(&mut self, fleet: Option<&str>, limit: u32)
    -> anyhow::Result<Vec<pb::HistoryEntry>>;

    /// The fleets of which it has any history.
    fn history_fleets(&mut self) -> anyhow::Result<Vec<String>> {
        let fleets = self.history(None, u32::MAX)?.into_iter().map(|entry| entry.fleet);
        Ok(std::collections::BTreeSet::from_iter(fleets).into_iter().collect())
    }

    /// Consistent even while a coordinator writes.
    fn export(&mut self) -> anyhow::Result<Dump>;

    /// All or nothing, and only into a store that is empty.
    fn import(&mut self, dump: &Dump) -> anyhow::Result<()>;
}

impl From<GuestRecord> for Change {
    fn from(record: GuestRecord) -> Self {
        Self::PutGuest(Box::new(record))
    }
}

fn refuse_newer(format: usize, known: usize) -> anyhow::Result<()> {
    anyhow::ensure!(
        format <= known,
        "it is from a newer release of drover (format {format}); run that release"
    );
    Ok(())
}

impl Change {
    pub fn log(guest: &Uid, text: impl Into<String>) -> Self {
        Self::Log(guest.clone(), pb::Event { at_ms: drover_proto::now_ms(), text: text.into() })
    }
}

impl Records {
    pub fn apply(&mut self, change: Change) {
        match change {
            Change::PutGuest(record) => _ = self.guests.insert(record.uid.clone(), *record),
            Change::DropGuest(uid) => _ = self.guests.remove(&uid),
            Change::PutNode(record) => _ = self.nodes.insert(record.id.clone(), record),
            Change::DropNode(id) => _ = self.nodes.remove(&id),
            Change::PutFleet(record) => _ = self.fleets.insert(record.name.clone(), record),
            Change::DropFleet(name) => _ = self.fleets.remove(&name),
            Change::PutImage(record) => _ = self.images.insert(record.key.clone(), record),
            Change::DropImage(key) => _ = self.images.remove(&key),
            Change::PutToken(record) => _ = self.tokens.insert(record.id.clone(), record),
            Change::DropToken(id) => _ = self.tokens.remove(&id),
            Change::PutOperator(record) => _ = self.operators.insert(record.name.clone(), record),
            Change::SetEpoch(epoch) => self.epoch = epoch,
            Change::PutSecret(_) | Change::DropSecret(_) => {}
            Change::Log(..) | Change::History(_) | Change::Expire(_) => {}
        }
    }
}
