//! Sends a local image to the coordinator.

use std::path::{Path, PathBuf};
use std::time::Duration;

use drover_proto::pb;
use tokio::io::AsyncReadExt;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio_stream::wrappers::ReceiverStream;

use crate::{Client, Error, Result};

const CHUNK_BYTES: u32 = 1 << 20;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

/// Uploads a file under the `key` that a plan's `uploads` gives it. `on_progress` is called five
/// times a second, and at the end. Applying a plan does this by itself.
pub async fn upload(
    client: &Client,
    path: &Path,
    key: &str,
    on_progress: impl FnMut(pb::Progress),
) -> Result<()> {
    let progress = watch::Sender::default();
    let sending = send(client, path, Key::First(key), &progress);
    showing(sending, progress.subscribe(), on_progress).await
}

/// An upload that begins while the file's checksum, which is its key, is still being taken.
/// Nothing is stored unless it is finished, and it ends when dropped.
pub struct EarlyUpload {
    key: oneshot::Sender<String>,
    progress: watch::Receiver<pb::Progress>,
    task: JoinSet<Result<()>>,
}

impl EarlyUpload {
    /// The coordinator declines at once if it may have the file already.
    pub fn begin(client: &Client, path: PathBuf) -> Self {
        let ((key, named), (sent, progress)) =
            (oneshot::channel(), watch::channel(Default::default()));
        let (client, mut task) = (client.clone(), JoinSet::new());
        task.spawn(async move { send(&client, &path, Key::Last(named), &sent).await });
        Self { key, progress, task }
    }

    /// Has it stored under `key`. False if it was declined or has failed; [`upload`] then does it, or tells why not.
    pub async fn finish(mut self, key: &str, on_progress: impl FnMut(pb::Progress)) -> bool {
        let ended = async {
            self.task.join_next().await.and_then(|it| it.ok()).unwrap_or(Err(Error::ImageMissing))
        };
        self.key.send(key.to_owned()).is_ok()
            && showing(ended, self.progress, on_progress).await.is_ok()
    }
}

/// Which of an upload's chunks names it.
enum Key<'a> {
    First(&'a str),
    Last(oneshot::Receiver<String>),
}

async fn showing(
    sending: impl Future<Output = Result<()>>,
    progress: watch::Receiver<pb::Progress>,
    mut on_progress: impl FnMut(pb::Progress),
) -> Result<()> {
    let (mut sending, mut ticks) =
        (std::pin::pin!(sending), tokio::time::interval(PROGRESS_INTERVAL));
    loop {
        let sent = tokio::select! { sent = &mut sending => Some(sent?), _ = ticks.tick() => None };
        let now = *progress.borrow();
        on_progress(now);
        if sent.is_some() {
            return Ok(());
        }
    }
}

async fn send(
    client: &Client,
    path: &Path,
    key: Key<'_>,
    progress: &watch::Sender<pb::Progress>,
) -> Result<()> {
    let unreadable = |error| Error::ImageUnreadable(path.to_owned(), error);
    // Opening a pipe would wait for ever.
    if !tokio::fs::metadata(path).await.map_err(unreadable)?.is_file() {
        return Err(unreadable(std::io::Error::other("it is not a regular file")));
    }
    let mut file = tokio::fs::File::open(path).await.map_err(unreadable)?;
    let total_bytes = file.metadata().await.map_err(unreadable)?.len();
    progress.send_replace(pb::Progress { done_bytes: 0, total_bytes });
    let (chunks, stream) = mpsc::channel(2);
    let read = async move {
        let first_key = if let Key::First(key) = key { key } else { "" };
        loop {
            let mut data = Vec::with_capacity(CHUNK_BYTES as usize);
            let length = (&mut file).take(CHUNK_BYTES.into()).read_buf(&mut data).await? as u64;
            let chunk = pb::UploadChunk { key: first_key.to_owned(), total_bytes, data };
            // A closed channel means the call has ended, and its reply says why.
            if length == 0 || chunks.send(chunk).await.is_err() {
                break;
            }
            progress.send_modify(|sent| sent.done_bytes = sent.done_bytes.saturating_add(length));
        }
        if let Key::Last(key) = key
            && let Ok(key) = key.await
        {
            _ = chunks.send(pb::UploadChunk { key, total_bytes, data: Vec::new() }).await;
        }
        Ok(())
    };
    let mut operators = client.operators();
    let mut call = std::pin::pin!(operators.upload(ReceiverStream::new(stream)));
    let reply = tokio::select! {
        read = read => {
            read.map_err(unreadable)?;
            call.await
        }
        reply = &mut call => reply,
    };
    Ok(reply.map(drop)?)
}
