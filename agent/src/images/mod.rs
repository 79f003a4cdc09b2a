//! The node's copies of images, and the files on its storages that serve as images.

mod export;
mod import;
mod prefetch;
mod pull;
mod shared;
#[cfg(test)]
mod tests;
mod volume;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{fs, io};

use drover_proto::{ImageKey, files, pb, sparse};
use parking_lot::Mutex;

pub use pull::FetchError;
pub use volume::{peek, push};

/// The extension of a conversion that has not finished.
const CONVERTING: &str = "converting";
/// How many chunks may wait to be written.
const QUEUE: usize = 8;

/// The coordinator checks and stores an image before it orders the import.
const ORDER_TIME: Duration = Duration::from_secs(30);

struct Prefetch {
    writer: sparse::Writer,
    since: Instant,
}

type WriterLock = tokio::sync::Mutex<()>;

/// A folder in which every name begins with an image's key. No finished file has an extension,
/// because Proxmox would take it for the format.
pub struct ImageCache {
    dir: PathBuf,
    locks: Mutex<BTreeMap<ImageKey, Weak<WriterLock>>>,
    /// What `follow` has written, until a fetch carries on from it.
    prefetches: Mutex<BTreeMap<ImageKey, Prefetch>>,
    followed: Mutex<BTreeMap<ImageKey, shared::Followed>>,
}

impl ImageCache {
    pub fn open(dir: &Path) -> io::Result<Self> {
        files::create_private_dir(dir)?;
        let dir = dir.canonicalize()?;
        if !fits_in_option(&dir) {
            let hint = "use a folder with no comma in its path";
            let message = format!("`qm` cannot import from {}; {hint}", dir.display());
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        // A partial download is resumed, but a partial conversion is of no use.
        for entry in fs::read_dir(&dir)? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == CONVERTING) {
                fs::remove_file(path)?;
            }
        }
        let (locks, prefetches, followed) = Default::default();
        Ok(Self { dir, locks, prefetches, followed })
    }

    /// The blob's file, if all of it has arrived and passed its digest.
    pub fn cached(&self, blob: &pb::Blob) -> Option<PathBuf> {
        let (_, path) = self.path_of(blob).ok()?;
        path.metadata().is_ok_and(|file| file.len() == blob.bytes).then_some(path)
    }

    /// Removes the files of every other image, except one that is being fetched or converted.
    pub fn keep_only(&self, keys: &BTreeSet<String>) -> io::Result<()> {
        self.forget_followed();
        for entry in fs::read_dir(&self.dir)? {
            let entry = entry?;
            let name = entry.file_name();
            let key =
                name.to_str().and_then(|name| name.split_once('-')?.0.parse::<ImageKey>().ok());
            if let Some(key) = key.filter(|key| !keys.contains(key.as_str()))
                && let Ok(_guard) = self.writer_lock(&key).try_lock_owned()
                && !self.keeps_prefetch(&key)
            {
                remove_if_present(&entry.path())?;
            }
        }
        Ok(())
    }

    /// Forgets the prefetch, unless its order may still be on its way.
    fn keeps_prefetch(&self, key: &ImageKey) -> bool {
        let mut prefetches = self.prefetches.lock();
        prefetches.retain(|held, it| held != key || it.since.elapsed() < ORDER_TIME);
        prefetches.contains_key(key)
    }

    /// The digest is part of the name, so other bytes under the same key are never mistaken for these.
    fn path_of(&self, blob: &pb::Blob) -> Result<(ImageKey, PathBuf), drover_proto::BadName> {
        let (key, digest): (ImageKey, ImageKey) = (blob.key.parse()?, blob.digest.parse()?);
        let path = self.dir.join(format!("{key}-{digest:.16}"));
        Ok((key, path))
    }

    /// Held by whoever writes the files of `key`.
    fn writer_lock(&self, key: &ImageKey) -> Arc<WriterLock> {
        let mut locks = self.locks.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(key).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(key.clone(), Arc::downgrade(&lock));
        lock
    }

    fn unwritable(&self, error: &io::Error) -> pb::Failure {
        let dir = self.dir.display();
        if sparse::is_full(error) {
            let message = format!("no space for the image in {dir} on the node: {error}");
            return unavailable(message, "free space there, then run `drover retry`");
        }
        let message = format!("cannot write the image to {dir} on the node: {error}");
        unavailable(message, "check that folder and its disk")
    }

    /// Leaves a margin, since this is usually the node's root file system.
    fn check_space(&self, needed: u64) -> io::Result<()> {
        use drover_proto::Size;
        const KEEP_FREE: Size = Size::from_mib(256);
        let free = Size(sparse::free_bytes(&fs::File::open(&self.dir)?)?);
        if free.0 >= needed.saturating_add(KEEP_FREE.0) {
            return Ok(());
        }
        let needs = if needed > 0 { format!("it needs {}; ", Size(needed)) } else { String::new() };
        let message = format!("{needs}{free} is left, and {KEEP_FREE} is kept free");
        Err(io::Error::new(io::ErrorKind::StorageFull, message))
    }
}

/// Whether a path survives as one value in a comma-separated option.
fn fits_in_option(path: &Path) -> bool {
    path.to_str().is_some_and(|text| {
        !text.contains(|c: char| c == ',' || c.is_control()) && text.trim() == text
    })
}

/// Blocks until the queue is closed.
fn write_queued(
    mut writer: sparse::Writer,
    mut chunks: tokio::sync::mpsc::Receiver<pb::Chunk>,
) -> io::Result<sparse::Writer> {
    while let Some(chunk) = chunks.blocking_recv() {
        writer.write_at(chunk.offset, &chunk.data)?;
    }
    Ok(writer)
}

fn unavailable(message: String, hint: &str) -> pb::Failure {
    pb::Failure::new(pb::Reason::ImageUnavailable, message, hint)
}

fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}
