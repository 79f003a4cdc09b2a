//! Prefetches an image that the coordinator is still downloading and unpacking.
//!
//! None of it is trusted: the pull that carries on from it checks the digest of the whole.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Instant;

use drover_proto::pb::agents_client::AgentsClient;
use drover_proto::{ImageKey, Size, pb, sparse};
use tokio::sync::mpsc;
use tonic::transport::Channel;

use super::{ImageCache, Prefetch, QUEUE, write_queued};

/// Its length is not known yet, so it stops well before the disk is full.
const MIN_FREE: Size = Size::from_mib(2048);

impl ImageCache {
    fn prefetch_path(&self, key: &ImageKey) -> PathBuf {
        self.dir.join(format!("{key}-arriving.part"))
    }

    /// Copies the image for as long as it is arriving.
    pub async fn follow(&self, channel: Channel, key: &ImageKey) -> anyhow::Result<()> {
        let _guard = self.writer_lock(key).lock_owned().await;
        // An earlier prefetch's digest says nothing of this file, and its writer may still be running.
        self.prefetches.lock().remove(key);
        super::remove_if_present(&self.prefetch_path(key))?;
        let writer = sparse::Writer::resume(File::create_new(self.prefetch_path(key))?)?;
        let (queue, chunks) = mpsc::channel(QUEUE);
        let writing = tokio::task::spawn_blocking(move || write_queued(writer, chunks));
        let request = pb::PullImageRequest { key: key.to_string(), offset: 0, arriving: true };
        let mut stream = AgentsClient::new(channel).pull_image(request).await?.into_inner();
        while let Ok(Some(chunk)) = stream.message().await {
            if self.check_space(MIN_FREE.0).is_err() || queue.send(chunk).await.is_err() {
                break;
            }
        }
        drop((queue, stream));
        let writer = writing.await??;
        self.prefetches.lock().insert(key.clone(), Prefetch { writer, since: Instant::now() });
        Ok(())
    }

    /// Makes the prefetch, if there is one, the file `partial`. Its digest so far comes along.
    pub(super) fn take_prefetch(
        &self,
        key: &ImageKey,
        partial: &Path,
    ) -> io::Result<Option<sparse::Writer>> {
        let prefetch = self.prefetches.lock().remove(key).filter(|_| !partial.exists());
        let Some(Prefetch { writer, .. }) = prefetch else { return Ok(None) };
        fs::rename(self.prefetch_path(key), partial).map(|()| Some(writer))
    }
}
