//! A head start on an image that the coordinator is still downloading and unpacking.
//!
//! None of it is trusted: the pull that carries on from it checks the digest of the whole.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use drover_proto::pb::agents_client::AgentsClient;
use drover_proto::{ImageKey, Size, pb, sparse};
use tokio::sync::mpsc;
use tonic::transport::Channel;

use super::ImageCache;
use super::pull::{QUEUE, write_queued};

/// Its length is not known yet, so it stops well before the disk is full.
const ROOM: Size = Size::from_mib(2048);

/// The coordinator checks and stores an image before it orders the import.
pub(super) const ORDER_TIME: Duration = Duration::from_secs(30);

pub(super) struct Head {
    writer: sparse::Writer,
    pub(super) since: Instant,
}

impl ImageCache {
    fn head_path(&self, key: &ImageKey) -> PathBuf {
        self.dir.join(format!("{key}-arriving.part"))
    }

    /// Copies the image for as long as it is arriving.
    pub async fn follow(&self, channel: Channel, key: &ImageKey) -> anyhow::Result<()> {
        let _turn = self.turn(key).lock_owned().await;
        // An earlier head's digest says nothing of this file, and its writer may still be at work.
        crate::lock(&self.heads).remove(key);
        super::remove_if_present(&self.head_path(key))?;
        let writer = sparse::Writer::resume(File::create_new(self.head_path(key))?)?;
        let (queue, chunks) = mpsc::channel(QUEUE);
        let writing = tokio::task::spawn_blocking(move || write_queued(writer, chunks));
        let request = pb::PullImageRequest { key: key.to_string(), offset: 0, arriving: true };
        let mut stream = AgentsClient::new(channel).pull_image(request).await?.into_inner();
        while let Ok(Some(chunk)) = stream.message().await {
            if self.check_space(ROOM.0).is_err() || queue.send(chunk).await.is_err() {
                break;
            }
        }
        drop((queue, stream));
        let writer = writing.await??;
        crate::lock(&self.heads).insert(key.clone(), Head { writer, since: Instant::now() });
        Ok(())
    }

    /// Makes the head start, if there is one, the file `partial`. Its digest so far comes along.
    pub(super) fn take_head(
        &self,
        key: &ImageKey,
        partial: &Path,
    ) -> io::Result<Option<sparse::Writer>> {
        let head = crate::lock(&self.heads).remove(key).filter(|_| !partial.exists());
        head.map(|head| fs::rename(self.head_path(key), partial).map(|()| head.writer)).transpose()
    }

    /// Gives up the head start, unless its order may still be on its way.
    pub(super) fn spares_head(&self, key: &ImageKey) -> bool {
        let mut heads = crate::lock(&self.heads);
        heads.retain(|held, head| held != key || head.since.elapsed() < ORDER_TIME);
        heads.contains_key(key)
    }
}
