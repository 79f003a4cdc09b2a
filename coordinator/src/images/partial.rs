//! Images that are still being written, which nodes may begin to copy.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use drover_proto::{ImageKey, pb, sparse};
use futures_util::{Stream, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::watch::Receiver;
use tokio::task::spawn_blocking;

/// How many chunks are read at a time. No thread waits on a slow reader: each takes a batch and returns.
pub const BATCH: usize = 4;

pub struct PartialImage {
    file: File,
    path: PathBuf,
    /// Signals each write, and closes once nothing more is written.
    grown: Receiver<()>,
}

#[derive(Default)]
pub struct PartialImages(Mutex<BTreeMap<ImageKey, Weak<PartialImage>>>);

impl PartialImages {
    /// The image can be followed for as long as the result is kept.
    pub fn publish(
        &self,
        key: &ImageKey,
        (file, path): (File, PathBuf),
        grown: Receiver<()>,
    ) -> Arc<PartialImage> {
        let (image, mut all) = (Arc::new(PartialImage { file, path, grown }), self.0.lock());
        all.retain(|_, image| image.strong_count() > 0);
        all.insert(key.clone(), Arc::downgrade(&image));
        image
    }

    pub fn path_of(&self, key: &ImageKey) -> Option<PathBuf> {
        Some(self.0.lock().get(key)?.upgrade()?.path.clone())
    }

    /// The data so far and as it comes, until the writing ends or fails. Empty if it has ended already.
    pub fn follow(
        &self,
        key: &ImageKey,
    ) -> impl Stream<Item = io::Result<pb::Chunk>> + Send + use<> {
        let image = self.0.lock().get(key).cloned().unwrap_or_default();
        let batches = stream::try_unfold(0, move |offset| next_batch(image.clone(), offset));
        batches.map_ok(|batch| stream::iter(batch.into_iter().map(Ok))).try_flatten()
    }
}

/// Waits for the next chunks, and gives them with the offset after them.
async fn next_batch(
    image: Weak<PartialImage>,
    offset: u64,
) -> io::Result<Option<(Vec<pb::Chunk>, u64)>> {
    let Some(mut grown) = image.upgrade().map(|image| image.grown.clone()) else {
        return Ok(None);
    };
    loop {
        grown.mark_unchanged();
        let Some(image) = image.upgrade() else { return Ok(None) };
        let read = move || -> io::Result<Vec<_>> {
            sparse::Chunks::new(image.file.try_clone()?, offset)?.take(BATCH).collect()
        };
        let batch = spawn_blocking(read).await??;
        if let Some(end) = batch.last().map(|last| last.offset + last.data.len() as u64) {
            return Ok(Some((batch, end)));
        }
        if grown.changed().await.is_err() {
            return Ok(None);
        }
    }
}
