//! Images that are still being written, which nodes may begin to copy.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use drover_proto::{ImageKey, pb, sparse};
use futures_util::{Stream, TryStreamExt, stream};
use tokio::sync::watch;
use tokio::task::spawn_blocking;

/// How many chunks are read at a time. No thread waits on a slow reader: each takes a batch and returns.
pub const BATCH: usize = 4;

pub struct Arrival {
    file: File,
    /// Closed once nothing more is written.
    grown: watch::Receiver<()>,
}

#[derive(Default)]
pub struct Arrivals(Mutex<BTreeMap<ImageKey, Weak<Arrival>>>);

impl Arrivals {
    fn all(&self) -> MutexGuard<'_, BTreeMap<ImageKey, Weak<Arrival>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The image is on offer for as long as the result is kept.
    pub fn begin(&self, key: &ImageKey, file: File, grown: watch::Receiver<()>) -> Arc<Arrival> {
        let (arrival, mut all) = (Arc::new(Arrival { file, grown }), self.all());
        all.retain(|_, arrival| arrival.strong_count() > 0);
        all.insert(key.clone(), Arc::downgrade(&arrival));
        arrival
    }

    /// The data so far and as it comes, until the writing ends, well or not. Empty if it has ended already.
    pub fn follow(
        &self,
        key: &ImageKey,
    ) -> impl Stream<Item = io::Result<pb::Chunk>> + Send + use<> {
        let arrival = self.all().get(key).cloned().unwrap_or_default();
        let batches = stream::try_unfold(0, move |offset| next_batch(arrival.clone(), offset));
        batches.map_ok(|batch| stream::iter(batch.into_iter().map(Ok))).try_flatten()
    }
}

/// With the offset that follows it.
async fn next_batch(
    arrival: Weak<Arrival>,
    offset: u64,
) -> io::Result<Option<(Vec<pb::Chunk>, u64)>> {
    let Some(mut grown) = arrival.upgrade().map(|arrival| arrival.grown.clone()) else {
        return Ok(None);
    };
    loop {
        grown.mark_unchanged();
        let Some(arrival) = arrival.upgrade() else { return Ok(None) };
        let read = move || -> io::Result<Vec<_>> {
            sparse::Chunks::new(arrival.file.try_clone()?, offset)?.take(BATCH).collect()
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
