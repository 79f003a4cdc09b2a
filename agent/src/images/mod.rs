//! The node's copies of images, and the files on its storages that serve as images.

mod follow;
mod import;
mod pull;
#[cfg(test)]
mod tests;
mod volume;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::{fs, io};

use drover_proto::{ImageKey, files, pb, sparse};

pub use pull::FetchError;
pub use volume::{peek, push};

type Turn = tokio::sync::Mutex<()>;

/// A folder in which every name begins with an image's key. No finished file has an extension,
/// because Proxmox would take it for the format.
pub struct ImageCache {
    dir: PathBuf,
    turns: Mutex<BTreeMap<ImageKey, Weak<Turn>>>,
    /// What `follow` has written, until a fetch carries on from it.
    heads: Mutex<BTreeMap<ImageKey, follow::Head>>,
}

impl ImageCache {
    pub fn open(dir: &Path) -> io::Result<Self> {
        files::create_private_dir(dir)?;
        let dir = dir.canonicalize()?;
        if !import::fits_in_option(&dir) {
            let message = format!(
                "`qm` cannot import from {}; use a folder with no comma in its path",
                dir.display()
            );
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        // A partial download is resumed, but a partial conversion is of no use.
        for entry in fs::read_dir(&dir)? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == import::CONVERTING) {
                fs::remove_file(path)?;
            }
        }
        Ok(Self { dir, turns: Mutex::default(), heads: Mutex::default() })
    }

    /// The blob's file, if all of it has arrived and passed its digest.
    pub fn cached(&self, blob: &pb::Blob) -> Option<PathBuf> {
        let (_, path) = self.place(blob).ok()?;
        path.metadata().is_ok_and(|file| file.len() == blob.bytes).then_some(path)
    }

    /// Removes the files of every other image, except one that is being fetched or converted.
    pub fn keep_only(&self, keys: &BTreeSet<String>) -> io::Result<()> {
        for entry in fs::read_dir(&self.dir)? {
            let entry = entry?;
            let name = entry.file_name();
            let key =
                name.to_str().and_then(|name| name.split_once('-')?.0.parse::<ImageKey>().ok());
            if let Some(key) = key.filter(|key| !keys.contains(key.as_str()))
                && let Ok(_turn) = self.turn(&key).try_lock_owned()
                && !self.spares_head(&key)
            {
                remove_if_present(&entry.path())?;
            }
        }
        Ok(())
    }

    /// The digest is part of the name, so other bytes under the same key are never mistaken for these.
    fn place(&self, blob: &pb::Blob) -> Result<(ImageKey, PathBuf), drover_proto::BadName> {
        let (key, digest): (ImageKey, ImageKey) = (blob.key.parse()?, blob.digest.parse()?);
        let path = self.dir.join(format!("{key}-{digest:.16}"));
        Ok((key, path))
    }

    /// Held by whoever writes the files of `key`.
    fn turn(&self, key: &ImageKey) -> Arc<Turn> {
        let mut turns = crate::lock(&self.turns);
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(key).and_then(Weak::upgrade).unwrap_or_default();
        turns.insert(key.clone(), Arc::downgrade(&turn));
        turn
    }

    fn unwritable(&self, error: &io::Error) -> pb::Failure {
        let dir = self.dir.display();
        if sparse::is_full(error) {
            let message = format!("no space for the image in {dir} on the node: {error}");
            return unavailable(message, "free space there, then run `drover retry`");
        }
        unavailable(
            format!("cannot write the image to {dir} on the node: {error}"),
            "check that folder and its disk",
        )
    }

    /// Leaves a margin, since this is usually the node's root file system.
    fn check_space(&self, needed: u64) -> io::Result<()> {
        use drover_proto::Size;
        const KEEP_FREE: Size = Size::from_mib(256);
        let free = Size(sparse::free_bytes(&fs::File::open(&self.dir)?)?);
        if free.0 >= needed.saturating_add(KEEP_FREE.0) {
            return Ok(());
        }
        let message =
            format!("it needs {}; {free} is left, and {KEEP_FREE} is kept free", Size(needed));
        Err(io::Error::new(io::ErrorKind::StorageFull, message))
    }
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
