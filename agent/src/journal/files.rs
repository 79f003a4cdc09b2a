//! The journal's files, one per guest.
//!
//! Each line is the guest's whole entry, and the last one that parses counts, so a line torn by a power
//! cut costs only itself.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::Duration;

use drover_proto::files::{create_private_dir, write_private};
use drover_proto::{Uid, pb};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::entry::{Entry, OpenStep};
use crate::pve::file_names;

/// A deleted guest is remembered this long, so that a store restored from a backup cannot bring it back.
const TOMBSTONE_LIFE: Duration = Duration::from_secs(90 * 86_400);
/// A guest that never comes to rest has its file compacted at this size.
const MAX_FILE_BYTES: u64 = 1 << 20;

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

    fn uids(&self) -> io::Result<Vec<Uid>> {
        let names = file_names(&self.dir)?;
        Ok(names.iter().filter_map(|name| name.strip_suffix(".jsonl")?.parse().ok()).collect())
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
        for uid in self.uids()? {
            let entry = self.read(&uid).unwrap_or_default();
            let age = fs::metadata(self.path(&uid))?.modified()?.elapsed().unwrap_or_default();
            let is_expired =
                entry.report.state() == pb::report::State::Gone && age > TOMBSTONE_LIFE;
            match entry.open {
                Some(step) => open.push((uid, step)),
                None if is_expired => self.forget(&uid),
                None => {}
            }
        }
        Ok(open)
    }

    /// Removes the files that have not been written for a tombstone's life, and that nothing needs.
    pub fn expire(&self, is_driven: impl Fn(&Uid) -> bool) -> io::Result<()> {
        for uid in self.uids()? {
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
            if fs::metadata(&path).is_ok_and(|file| file.len() > MAX_FILE_BYTES) {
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
        assert!(fs::metadata(journal.path(&recent)).unwrap().len() < MAX_FILE_BYTES);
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
