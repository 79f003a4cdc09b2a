//! Streams an image from the coordinator into the cache.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use drover_proto::pb::agents_client::AgentsClient;
use drover_proto::{pb, sparse};
use tokio::sync::{OwnedMutexGuard, mpsc};
use tokio::time::timeout;
use tonic::transport::Channel;
use tonic::{Code, Status};

use super::{ImageCache, QUEUE, remove_if_present, unavailable, write_queued};

const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    /// What has arrived is kept, and the next call carries on from there.
    #[error("the link to the coordinator broke: {}", .0.message())]
    Link(Status),
    #[error(transparent)]
    Failed(#[from] pb::Failure),
}

impl From<Status> for FetchError {
    fn from(status: Status) -> Self {
        match status.code() {
            Code::NotFound | Code::DataLoss | Code::InvalidArgument => {
                let message =
                    format!("the coordinator cannot send the image: {}", status.message());
                unavailable(message, "run `drover apply` again").into()
            }
            _ => Self::Link(status),
        }
    }
}

/// Shared with each blocking job, which outlives a dropped fetch and must still exclude the next.
type WriterGuard = Arc<OwnedMutexGuard<()>>;

impl ImageCache {
    /// Gives the blob's file, pulling whatever part of it the node lacks. Safe to drop.
    pub async fn fetch(
        &self,
        channel: Channel,
        blob: &pb::Blob,
        progress: &(dyn Fn(pb::Progress) + Send + Sync),
    ) -> Result<PathBuf, FetchError> {
        let hint = "run the same version of drover on the coordinator and the node";
        let (key, path) =
            self.path_of(blob).map_err(|error| unavailable(error.to_string(), hint))?;
        let guard = Arc::new(self.writer_lock(&key).lock_owned().await);
        if let Some(path) = self.cached(blob) {
            return Ok(path);
        }
        let partial = path.with_extension("part");
        let prefetched = self.take_prefetch(&key, &partial).unwrap_or_default();
        let pull = Pull { cache: self, channel, blob, progress, partial: &partial, guard };
        let rename = |()| Ok(fs::rename(&partial, &path).map_err(|it| self.unwritable(&it))?);
        let pulled = pull.verified(prefetched).await.and_then(rename);
        if let Err(FetchError::Failed(_)) = pulled {
            remove_if_present(&partial).map_err(|error| self.unwritable(&error))?;
        }
        pulled.map(|()| path)
    }
}

struct Pull<'a> {
    cache: &'a ImageCache,
    channel: Channel,
    blob: &'a pb::Blob,
    progress: &'a (dyn Fn(pb::Progress) + Send + Sync),
    partial: &'a Path,
    guard: WriterGuard,
}

impl Pull<'_> {
    async fn verified(&self, prefetched: Option<sparse::Writer>) -> Result<(), FetchError> {
        let pb::Blob { key, digest, .. } = self.blob;
        let mut found = self.complete(prefetched).await?;
        if found != *digest {
            // A power cut may have damaged the part that was kept, or it came from a download that began again.
            remove_if_present(self.partial).map_err(|error| self.cache.unwritable(&error))?;
            found = self.complete(None).await?;
        }
        if found == *digest {
            return Ok(());
        }
        let message =
            format!("the image arrived damaged twice: expected digest {digest}, found {found}");
        let hint = format!(
            "delete {key} from the coordinator's image folder, then run `drover apply` again"
        );
        Err(unavailable(message, &hint).into())
    }

    /// Completes the partial file and gives its digest.
    async fn complete(&self, prefetched: Option<sparse::Writer>) -> Result<String, FetchError> {
        let partial = self.partial.to_owned();
        let open = move || {
            File::options().read(true).write(true).create(true).truncate(false).open(partial)
        };
        let writer = match prefetched {
            Some(writer) => writer,
            None => self.blocking(move || sparse::Writer::resume(open()?)).await?,
        };
        let (offset, held) = (writer.position(), writer.data_bytes());
        let missing = self.blob.data_bytes.saturating_sub(held);
        self.cache.check_space(missing).map_err(|error| self.cache.unwritable(&error))?;

        let (queue, chunks) = mpsc::channel(QUEUE);
        let writing = self.blocking(move || write_queued(writer, chunks));
        let (received, writer) = tokio::join!(self.receive(offset, held, queue), writing);
        let (writer, bytes) = (writer?, self.blob.bytes);
        received?;
        Ok(self.blocking(move || writer.finish(bytes)).await?.digest)
    }

    async fn receive(
        &self,
        offset: u64,
        held: u64,
        queue: mpsc::Sender<pb::Chunk>,
    ) -> Result<(), Status> {
        let silent =
            |_| Status::deadline_exceeded(format!("no data for {}s", IDLE_TIMEOUT.as_secs()));
        let mut progress = pb::Progress { done_bytes: held, total_bytes: self.blob.data_bytes };
        (self.progress)(progress);
        let mut client = AgentsClient::new(self.channel.clone());
        let request = pb::PullImageRequest { key: self.blob.key.clone(), offset, arriving: false };
        let mut stream =
            timeout(IDLE_TIMEOUT, client.pull_image(request)).await.map_err(silent)??.into_inner();
        while let Some(chunk) = timeout(IDLE_TIMEOUT, stream.message()).await.map_err(silent)?? {
            let bytes = chunk.data.len() as u64;
            if chunk.offset.saturating_add(bytes) > self.blob.bytes {
                return Err(Status::data_loss("its copy is longer than it announced"));
            }
            if queue.send(chunk).await.is_err() {
                break;
            }
            progress.done_bytes = progress.done_bytes.saturating_add(bytes);
            (self.progress)(progress);
        }
        Ok(())
    }

    async fn blocking<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> Result<T, pb::Failure> {
        let guard = Arc::clone(&self.guard);
        let done = tokio::task::spawn_blocking(move || {
            let _guard = guard;
            job()
        });
        done.await.map_err(io::Error::from).flatten().map_err(|error| self.cache.unwritable(&error))
    }
}
