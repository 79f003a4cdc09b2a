//! The narrow interface that SQLite and PostgreSQL both implement.

use anyhow::Result;
use drover_proto::{Uid, pb};

use super::{Change, Dump, Records, Row};

/// A commit drops the oldest of whatever it takes past these limits.
pub const EVENTS_PER_GUEST: u32 = 100;
pub const HISTORY_PER_FLEET: u32 = 1000;
pub const HISTORY_IN_ALL: u32 = 100_000;

pub trait Store: Send {
    /// Every record, by kind and key.
    fn rows(&mut self) -> Result<Vec<Row>>;

    fn load(&mut self) -> Result<Records> {
        Records::from_rows(&self.rows()?)
    }

    fn has_records(&mut self) -> Result<bool> {
        Ok(!self.rows()?.is_empty())
    }

    /// All or nothing, and durable once it returns.
    fn commit(&mut self, changes: &[Change]) -> Result<()>;

    /// A guest's latest events, oldest first.
    fn events(&mut self, guest: &Uid) -> Result<Vec<pb::Event>>;

    /// The latest commands on one fleet or on all, oldest first.
    fn history(&mut self, fleet: Option<&str>, limit: u32) -> Result<Vec<pb::HistoryEntry>>;

    /// The fleets that have any history.
    fn history_fleets(&mut self) -> Result<Vec<String>> {
        let fleets = self.history(None, u32::MAX)?.into_iter().map(|entry| entry.fleet);
        Ok(std::collections::BTreeSet::from_iter(fleets).into_iter().collect())
    }

    /// The commands whose outcome is not final, oldest first.
    fn open_commands(&mut self) -> Result<Vec<pb::HistoryEntry>> {
        let mut entries = self.history(None, u32::MAX)?;
        entries.retain(|entry| entry.outcome.as_ref().is_some_and(|outcome| outcome.underway));
        Ok(entries)
    }

    /// Consistent even while a coordinator writes.
    fn export(&mut self) -> Result<Dump>;

    /// All or nothing, and only into a store that is empty.
    fn import(&mut self, dump: &Dump) -> Result<()>;
}

pub fn refuse_newer(format: usize, known: usize) -> Result<()> {
    anyhow::ensure!(
        format <= known,
        "it is from a newer release of drover (format {format}); run that release"
    );
    Ok(())
}
