//! The coordinator's unpacked images: for each key, the file `KEY` and its record `KEY.json`.
//!
//! The record is written last and removed first, so a file without one is a leftover.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use drover_proto::{ImageKey, Size, files, pb, sparse};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tempfile::TempPath;
use tokio::sync::{OwnedMutexGuard, watch};
use tokio::task::spawn_blocking;
use tokio_util::bytes::Bytes;
use tonic::Status;

use super::checksum::{Checksum, Sums};
use super::download::{Download, Retries};
use super::error::{ImageError, unavailable};
use super::http::{Http, ImageUrl, TransferError};
use super::ingest::{Ingest, Written};
use super::partial::{BATCH, PartialImages};
use super::{Result, Settings};

const TEMP_PREFIX: &str = ".tmp";

#[derive(Clone, Debug, PartialEq)]
pub struct StoredImage {
    pub blob: pb::Blob,
    pub virtual_size: Size,
    /// The hash of the bytes as received, in hex.
    pub sha256: String,
}

#[derive(Serialize, Deserialize)]
struct Record {
    blob: pb::Blob,
    virtual_size: Size,
    sums: Sums,
    /// The length of the file before unpacking. Release 0.2 did not note it.
    received_bytes: Option<u64>,
}

/// A whole and checked image that has yet to be given its key. Its file is removed when it is dropped.
pub struct Staged {
    file: TempPath,
    written: Written,
    sums: Sums,
    received_bytes: Option<u64>,
}

impl From<Record> for StoredImage {
    fn from(record: Record) -> Self {
        Self { blob: record.blob, virtual_size: record.virtual_size, sha256: record.sums.sha256 }
    }
}

pub struct ImageStore {
    dir: PathBuf,
    settings: Settings,
    partial: PartialImages,
    write_locks: Mutex<BTreeMap<ImageKey, Weak<tokio::sync::Mutex<()>>>>,
}

// Released as unwind safe, which its kind of lock does not derive.
impl std::panic::UnwindSafe for ImageStore {}
impl std::panic::RefUnwindSafe for ImageStore {}

impl ImageStore {
    /// Creates the folder, and clears it of what an earlier run left unfinished.
    pub fn open(dir: &Path, settings: &Settings) -> Result<Self> {
        let store = Self {
            dir: std::path::absolute(dir).unwrap_or_else(|_| dir.to_owned()),
            settings: settings.clone(),
            partial: PartialImages::default(),
            write_locks: Mutex::default(),
        };
        files::create_private_dir(dir)
            .and_then(|()| store.remove_leftovers())
            .map_err(|error| store.store_error(&error))?;
        Ok(store)
    }

    pub fn get(&self, key: &ImageKey) -> Option<StoredImage> {
        self.record(key).map(Into::into)
    }

    /// The time since the image was stored; zero for one that is absent.
    pub fn age(&self, key: &ImageKey) -> std::time::Duration {
        let arrived = self.record_path(key).metadata().and_then(|file| file.modified());
        arrived.ok().and_then(|at| at.elapsed().ok()).unwrap_or_default()
    }

    /// Every stored image, in order of their keys.
    pub fn list(&self) -> Vec<StoredImage> {
        let entries = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        let mut keys: Vec<ImageKey> =
            entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        keys.sort();
        keys.iter().filter_map(|key| self.get(key)).collect()
    }

    /// An absent image is no error. Streams that are reading it run to their end.
    pub fn remove(&self, key: &ImageKey) -> Result<()> {
        remove_if_present(&self.record_path(key))
            .and_then(|()| remove_if_present(&self.path(key)))
            .map_err(|error| self.store_error(&error))
    }

    /// Downloads an image, unless `key` already holds one that passes `checksum`.
    pub async fn download(
        &self,
        http: &Http,
        key: &ImageKey,
        url: &str,
        checksum: Option<&Checksum>,
        progress: &watch::Sender<pb::Progress>,
    ) -> Result<StoredImage> {
        let address = ImageUrl::parse(url)?;
        let _lock = self.lock_for_writing(key).await;
        if let Some(image) = self.verified(key, checksum) {
            return Ok(image);
        }
        let mut restarts = Retries::new(http);
        loop {
            let download = Download::start(http, &address).await?;
            let (name, length) = (address.redacted.as_str(), download.length);
            let ingest = Ingest { name, length, checksum, settings: &self.settings, progress };
            match self.add(key, &ingest, download.into_stream()).await {
                Ok(image) => return Ok(image),
                Err(error) => restarts.after(error).await?,
            }
        }
    }

    /// Takes an upload, unless `key` already holds an image that passes `checksum`.
    pub async fn receive(
        &self,
        key: &ImageKey,
        name: &str,
        total_bytes: u64,
        chunks: impl Stream<Item = Result<Vec<u8>, Status>>,
        checksum: Option<&Checksum>,
        progress: &watch::Sender<pb::Progress>,
    ) -> Result<StoredImage> {
        let _lock = self.lock_for_writing(key).await;
        if let Some(image) = self.verified(key, checksum) {
            return Ok(image);
        }
        let (length, settings) = (Some(total_bytes), &self.settings);
        let ingest = Ingest { name, length, checksum, settings, progress };
        let source = upload(name, total_bytes, chunks);
        self.add(key, &ingest, source).await.map_err(|error| error.failure)
    }

    /// Whether an operator's file of this length may be one that is stored.
    pub fn may_have_upload_of(&self, bytes: u64) -> bool {
        let keys = self.list().into_iter().filter(|it| it.sha256 == it.blob.key);
        let mut records = keys.filter_map(|it| self.record(&it.blob.key.parse().ok()?));
        records.any(|it| it.received_bytes.is_none_or(|length| length == bytes))
    }

    /// Takes an upload whose sender has yet to say what its checksum is.
    pub async fn stage(
        &self,
        name: &str,
        total_bytes: u64,
        chunks: impl Stream<Item = Result<Vec<u8>, Status>>,
    ) -> Result<Staged> {
        let (length, settings, progress) =
            (Some(total_bytes), &self.settings, &watch::Sender::default());
        let ingest = Ingest { name, length, checksum: None, settings, progress };
        self.fill(None, &ingest, upload(name, total_bytes, chunks))
            .await
            .map_err(|error| error.failure)
    }

    /// Stores it under `key`, which must be its SHA-256.
    pub async fn keep(&self, staged: Staged, key: &ImageKey) -> Result<StoredImage> {
        let (name, checksum) = ("the uploaded image", Checksum::Sha256(key.to_string()));
        staged.sums.verify(Some(&checksum), name)?;
        let _lock = self.lock_for_writing(key).await;
        self.verified(key, Some(&checksum)).map_or_else(|| self.commit(staged, key, name), Ok)
    }

    /// The file that is being written for an image.
    pub fn arriving_at(&self, key: &ImageKey) -> Option<PathBuf> {
        self.partial.path_of(key)
    }

    /// The image's data from `offset` on, without its zero blocks.
    pub fn read(
        &self,
        key: &ImageKey,
        offset: u64,
    ) -> Result<impl Stream<Item = Result<pb::Chunk, Status>> + Send + use<>> {
        if self.record(key).is_none() {
            let message = format!("the coordinator does not hold image {key}");
            return Err(unavailable(message, "run `drover apply` again"));
        }
        let chunks = File::open(self.path(key)).and_then(|file| sparse::Chunks::new(file, offset));
        let chunks = chunks.map_err(|error| self.store_error(&error))?;
        let batches = stream::unfold(chunks, |mut chunks| async move {
            let read = move || (chunks.by_ref().take(BATCH).collect::<Vec<_>>(), chunks);
            let (batch, chunks) = spawn_blocking(read).await.ok()?;
            (!batch.is_empty()).then(|| (stream::iter(batch), chunks))
        });
        Ok(batches.flatten().map_err(unreadable).boxed())
    }

    /// What is written of an image while it arrives, before any check of the whole.
    pub fn follow(
        &self,
        key: &ImageKey,
    ) -> impl Stream<Item = Result<pb::Chunk, Status>> + Send + use<> {
        self.partial.follow(key).map_err(unreadable)
    }

    async fn add(
        &self,
        key: &ImageKey,
        ingest: &Ingest<'_>,
        source: impl Stream<Item = Result<Bytes, TransferError>>,
    ) -> Result<StoredImage, TransferError> {
        Ok(self.commit(self.fill(Some(key), ingest, source).await?, key, ingest.name)?)
    }

    /// With a `key`, nodes can follow it meanwhile.
    async fn fill(
        &self,
        key: Option<&ImageKey>,
        ingest: &Ingest<'_>,
        source: impl Stream<Item = Result<Bytes, TransferError>>,
    ) -> Result<Staged, TransferError> {
        let failed = |error: io::Error| ImageError::from(error).failure(ingest.name);
        // `temp_path` removes the file when dropped, whatever ends this future.
        let temp = tempfile::NamedTempFile::with_prefix_in(TEMP_PREFIX, &self.dir);
        let (file, temp_path) = temp.map_err(failed)?.into_parts();
        let (grown, growth) = watch::channel(());
        // Not open for writing, or an agent on this machine could not take the finished file.
        let reader = (File::open(&temp_path).map_err(failed)?, temp_path.to_path_buf());
        let _published = key.map(|key| self.partial.publish(key, reader, growth));
        let (written, sums) = ingest.run(source, file, grown).await?;
        Ok(Staged { file: temp_path, written, sums, received_bytes: ingest.length })
    }

    fn commit(&self, staged: Staged, key: &ImageKey, name: &str) -> Result<StoredImage> {
        let Staged { file, written: Written { summary, virtual_size }, sums, received_bytes } =
            staged;
        let sparse::Summary { digest, bytes, data_bytes } = summary;
        let blob = pb::Blob { key: key.to_string(), digest, bytes, data_bytes };
        let record = Record { blob, virtual_size, sums, received_bytes };
        let commit = || {
            remove_if_present(&self.record_path(key))?;
            file.persist(self.path(key))?;
            files::write_private(&self.record_path(key), &serde_json::to_vec(&record)?)
        };
        if let Err(error) = commit() {
            self.remove(key)?;
            return Err(ImageError::from(error).failure(name));
        }
        Ok(record.into())
    }

    /// Waits until no other call is filling `key`.
    async fn lock_for_writing(&self, key: &ImageKey) -> OwnedMutexGuard<()> {
        let lock = {
            let mut write_locks = self.write_locks.lock();
            write_locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = write_locks.get(key).and_then(Weak::upgrade).unwrap_or_default();
            write_locks.insert(key.clone(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }

    fn verified(&self, key: &ImageKey, checksum: Option<&Checksum>) -> Option<StoredImage> {
        self.record(key).filter(|record| record.sums.verify(checksum, key).is_ok()).map(Into::into)
    }

    fn record(&self, key: &ImageKey) -> Option<Record> {
        let record: Record = serde_json::from_slice(&fs::read(self.record_path(key)).ok()?).ok()?;
        (self.path(key).metadata().ok()?.len() == record.blob.bytes).then_some(record)
    }

    fn remove_leftovers(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.dir)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            let key = name.trim_end_matches(".json").parse::<ImageKey>();
            if name.starts_with(TEMP_PREFIX) || key.is_ok_and(|key| self.record(&key).is_none()) {
                remove_if_present(&entry.path())?;
            }
        }
        Ok(())
    }

    pub(crate) fn path(&self, key: &ImageKey) -> PathBuf {
        self.dir.join(key.as_str())
    }

    fn record_path(&self, key: &ImageKey) -> PathBuf {
        self.dir.join(format!("{key}.json"))
    }

    fn store_error(&self, error: &io::Error) -> pb::Failure {
        let message = format!("cannot use the image store {}: {error}", self.dir.display());
        unavailable(message, "check that folder's owner and its disk")
    }
}

fn unreadable(error: io::Error) -> Status {
    Status::data_loss(format!("the coordinator cannot read its copy: {error}"))
}

fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

/// Passes an upload on, and fails unless it has exactly the length announced.
fn upload(
    name: &str,
    total: u64,
    chunks: impl Stream<Item = Result<Vec<u8>, Status>>,
) -> impl Stream<Item = Result<Bytes, TransferError>> {
    stream::try_unfold((Box::pin(chunks), 0_u64), move |(mut chunks, done)| async move {
        let why = match chunks.next().await {
            Some(Ok(data)) if data.len() as u64 <= total - done => {
                let done = done + data.len() as u64;
                return Ok(Some((Bytes::from(data), (chunks, done))));
            }
            None if done == total => return Ok(None),
            Some(Ok(_)) => format!("is longer than the {total} bytes announced"),
            None => format!("ended after {done} of {total} bytes"),
            Some(Err(status)) => {
                format!("broke after {done} of {total} bytes: {}", status.message())
            }
        };
        let hint = "try again, and leave the file unchanged meanwhile";
        Err(unavailable(format!("the upload of {name} {why}"), hint).into())
    })
}
