//! What the agent has done and is in the middle of, one file per guest.
//!
//! Each line is the guest's whole entry, and the last one that parses counts, so a line torn by a power
//! cut costs only itself. Whatever a recovery cannot do without is on disk before its effect begins.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::Duration;

use drover_proto::files::{create_private_dir, write_private};
use drover_proto::{Uid, Vmid, pb};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::Step;
use crate::pve::file_names;
use crate::pve::process::ProcessId;

/// A deleted guest is remembered this long, so that a store restored from a backup cannot bring it back.
const TOMBSTONE_LIFE: Duration = Duration::from_secs(90 * 86_400);
/// A guest that never comes to rest has its file begun anew at this size.
const LONGEST_FILE: u64 = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Entry {
    pub report: pb::Report,
    /// Ended the work on this revision. A failure in `report` alone is only what can be seen now.
    pub failure: Option<pb::Failure>,
    /// The operator asked for this revision knowing that the guest is not there.
    pub may_build: bool,
    /// It was running when drover shut it down for a change, and is to be started again.
    pub resume: bool,
    pub open: Option<OpenStep>,
    /// The last step, if its command was killed before its worker could be seen, which may have gone on for a while.
    pub cut_short: Option<OpenStep>,
}

/// A step whose command may have left something half made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OpenStep {
    pub step: Step,
    pub vmid: Vmid,
    pub footprint: Footprint,
    pub call: CallRecord,
    /// The latest command that cleared up after `call`, if any.
    pub undo: Option<CallRecord>,
    /// What stands under the VMID has been judged ours, and its removal begun.
    #[serde(default)]
    pub scrapping: bool,
}

/// What a command may leave behind.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Footprint {
    /// Where it makes volumes.
    pub storages: Vec<String>,
    /// The VMID's volumes there beforehand, which are not its doing.
    pub volumes_before: Vec<String>,
    /// Volumes it is to erase.
    pub erases: Vec<String>,
    /// Their stamps, so that a later volume of the same name is not taken for one that was left behind.
    pub stamps: BTreeMap<String, pb::Stamp>,
    /// Proxmox leaves some of them behind even when it succeeds.
    pub leaves_some: bool,
    /// Config keys it sets.
    pub keys: Vec<String>,
    /// Where a migration makes its copies.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<Target>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Target {
    pub node: String,
    pub storages: Vec<String>,
    pub volumes_before: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CallRecord {
    /// Names its output files.
    pub id: String,
    pub command: String,
    pub since_ms: i64,
    /// The type and id of the task it starts.
    pub expects: Option<(String, Vmid)>,
    pub process: Option<ProcessId>,
    pub task: Option<String>,
    /// It has had its one SIGTERM; another could interrupt its rollback.
    pub signalled: bool,
}

/// A line of a journal file.
#[derive(Serialize, Deserialize)]
pub struct Line<E> {
    /// Known to have reached the disk before the agent went on.
    pub synced: bool,
    pub entry: E,
}

pub struct Journal {
    dir: PathBuf,
}

impl Journal {
    pub fn open(dir: PathBuf) -> io::Result<Self> {
        create_private_dir(&dir)?;
        Ok(Self { dir })
    }

    fn path(&self, uid: &Uid) -> PathBuf {
        self.dir.join(format!("{uid}.jsonl"))
    }

    /// `None` also for a file that cannot be read; `load` tells the two apart.
    pub fn read(&self, uid: &Uid) -> Option<Entry> {
        self.load(uid).ok().flatten()
    }

    /// `None` when nothing was written, or a power cut has left no more than the start of a line.
    pub fn load(&self, uid: &Uid) -> io::Result<Option<Entry>> {
        let path = self.path(uid);
        let unreadable = |why: &dyn std::error::Error| {
            io::Error::other(format!("the agent cannot read its journal {}: {why}", path.display()))
        };
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes.map_err(|error| unreadable(&error))?,
        };
        let mut damage = None;
        for line in bytes.rsplit(|byte| matches!(byte, b'\n' | 0)) {
            match serde_json::from_slice::<Line<Entry>>(line) {
                Ok(line) => return Ok(Some(line.entry)),
                Err(error) if error.is_eof() => {}
                // A whole line, as from a later release: the one before it is out of date.
                Err(error) if serde_json::from_slice::<IgnoredAny>(line).is_ok() => {
                    return Err(unreadable(&error));
                }
                Err(error) => damage = Some(error),
            }
        }
        damage.map_or(Ok(None), |error| Err(unreadable(&error)))
    }

    /// Guests with an open step. Tombstones past their time are removed on the way.
    pub fn unfinished(&self) -> io::Result<Vec<(Uid, OpenStep)>> {
        let mut open = Vec::new();
        for uid in file_names(&self.dir)?
            .iter()
            .filter_map(|name| name.strip_suffix(".jsonl")?.parse().ok())
        {
            let entry = self.read(&uid).unwrap_or_default();
            let age = fs::metadata(self.path(&uid))?.modified()?.elapsed().unwrap_or_default();
            match entry.open {
                Some(step) => open.push((uid, step)),
                None if entry.report.state() == pb::report::State::Gone && age > TOMBSTONE_LIFE => {
                    self.forget(&uid)
                }
                None => {}
            }
        }
        Ok(open)
    }

    /// Removes the files that have not been written for a tombstone's life, and that nothing needs.
    pub fn expire(&self, is_driven: impl Fn(&Uid) -> bool) -> io::Result<()> {
        for name in file_names(&self.dir)? {
            let Some(Ok(uid)) = name.strip_suffix(".jsonl").map(str::parse) else { continue };
            let written = fs::metadata(self.path(&uid)).and_then(|file| file.modified());
            let old = written.is_ok_and(|at| at.elapsed().is_ok_and(|age| age > TOMBSTONE_LIFE));
            let is_closed = |entry: Option<Entry>| entry.is_none_or(|it| it.open.is_none());
            if old && !is_driven(&uid) && self.load(&uid).is_ok_and(is_closed) {
                self.forget(&uid);
            }
        }
        Ok(())
    }

    pub async fn append(&self, uid: &Uid, entry: &Entry, synced: bool) -> io::Result<()> {
        let (dir, path, line) = (self.dir.clone(), self.path(uid), line(entry, synced)?);
        let append = move || {
            if fs::metadata(&path).is_ok_and(|file| file.len() > LONGEST_FILE) {
                return write_private(&path, &line);
            }
            let mut file = OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
            let first = file.metadata()?.len() == 0;
            file.write_all(&line)?;
            if synced {
                file.sync_data()?;
            }
            if first { File::open(dir)?.sync_all() } else { Ok(()) }
        };
        // Handing over to a thread and back takes longer than a write that is not waited for.
        if synced { tokio::task::spawn_blocking(append).await? } else { append() }
    }

    /// Drops the history of a guest that has come to rest.
    pub async fn compact(&self, uid: &Uid, entry: &Entry) -> io::Result<()> {
        let (path, line) = (self.path(uid), line(entry, true)?);
        tokio::task::spawn_blocking(move || write_private(&path, &line)).await?
    }

    pub fn forget(&self, uid: &Uid) {
        _ = fs::remove_file(self.path(uid));
    }
}

/// The newline comes first, so that a torn line cannot swallow the next.
fn line(entry: &Entry, synced: bool) -> io::Result<Vec<u8>> {
    Ok([b"\n", &serde_json::to_vec(&Line { synced, entry })?[..]].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn files_are_limited_in_size_and_age() {
        let dir = tempfile::tempdir().unwrap();
        let journal = Journal::open(dir.path().into()).unwrap();
        let [gone, driven, recent] = [1, 2, 3].map(|byte| Uid::from([byte; 16]));
        let entry = Entry { may_build: true, ..Entry::default() };
        fs::write(journal.path(&recent), vec![b'x'; 2 << 20]).unwrap();
        for uid in [&gone, &driven, &recent] {
            journal.append(uid, &entry, false).await.unwrap();
        }
        assert!(fs::metadata(journal.path(&recent)).unwrap().len() < LONGEST_FILE);
        for uid in [&gone, &driven] {
            File::open(journal.path(uid)).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        }
        journal.expire(|uid| *uid == driven).unwrap();
        let kept = [gone, driven, recent].map(|uid| journal.read(&uid) == Some(entry.clone()));
        assert_eq!(kept, [false, true, true]);
    }

    #[test]
    fn a_file_that_cannot_be_read_is_not_taken_for_none() {
        let dir = tempfile::tempdir().unwrap();
        let (journal, uid) = (Journal::open(dir.path().into()).unwrap(), Uid::from([7; 16]));
        let load = |bytes: &[u8]| {
            fs::write(journal.path(&uid), bytes).unwrap();
            journal.load(&uid).map_err(drop)
        };
        let whole = line(&Entry::default(), true).unwrap();
        for lost in [&[][..], &[0; 9], &whole[..whole.len() / 2]] {
            assert_eq!(load(lost), Ok(None));
        }
        assert_eq!(load(b"garbage"), Err(()));
        let unknown = br#"{"synced":true,"entry":{"open":{"step":"teleport"}}}"#;
        assert_eq!(load(&[&whole[..], b"\n", unknown].concat()), Err(()));
    }

    #[tokio::test]
    async fn a_file_cut_anywhere_gives_its_last_whole_entry_and_takes_more() {
        let dir = tempfile::tempdir().unwrap();
        let (journal, uid) = (Journal::open(dir.path().into()).unwrap(), Uid::from([7; 16]));
        let entry = |revision| Entry {
            report: pb::Report { revision, ..Default::default() },
            ..Entry::default()
        };
        let (first, second) = (line(&entry(1), true).unwrap(), line(&entry(2), false).unwrap());
        for cut in 0..second.len() {
            fs::write(journal.path(&uid), [&first, &second[..cut]].concat()).unwrap();
            assert_eq!(journal.read(&uid), Some(entry(1)));
            journal.append(&uid, &entry(3), false).await.unwrap();
            assert_eq!(journal.read(&uid), Some(entry(3)));
        }
    }
}
