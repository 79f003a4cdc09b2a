//! Sends a local image to the coordinator.

use std::path::Path;
use std::time::Duration;

use drover_proto::pb;
use tokio::io::AsyncReadExt;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;

use crate::{Client, Error, Result};

const CHUNK_BYTES: u64 = 1 << 20;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

/// Uploads a file under the `key` that a plan's `uploads` gives it. `on_progress` is called five
/// times a second, and at the end. Applying a plan does this by itself.
pub async fn upload(
    client: &Client,
    path: &Path,
    key: &str,
    mut on_progress: impl FnMut(pb::Progress),
) -> Result<()> {
    let unreadable = |error| Error::ImageUnreadable(path.to_owned(), error);
    let mut file = tokio::fs::File::open(path).await.map_err(unreadable)?;
    let total_bytes = file.metadata().await.map_err(unreadable)?.len();
    let (chunks, stream) = mpsc::channel(2);
    let sent_bytes = &watch::Sender::new(0_u64);
    let read = async move {
        loop {
            let mut data = Vec::new();
            let length = (&mut file).take(CHUNK_BYTES).read_to_end(&mut data).await? as u64;
            let chunk = pb::UploadChunk { key: key.to_owned(), total_bytes, data };
            // A closed channel means the call has ended, and its reply says why.
            if length == 0 || chunks.send(chunk).await.is_err() {
                return Ok(());
            }
            sent_bytes.send_modify(|sent| *sent = sent.saturating_add(length));
        }
    };
    let mut operators = client.operators();
    let call = operators.upload(ReceiverStream::new(stream));
    tokio::pin!(read, call);

    let (mut ticks, mut reading) = (tokio::time::interval(PROGRESS_INTERVAL), true);
    loop {
        tokio::select! {
            result = &mut read, if reading => {
                result.map_err(unreadable)?;
                reading = false;
            }
            reply = &mut call => {
                reply?;
                on_progress(pb::Progress { done_bytes: total_bytes, total_bytes });
                return Ok(());
            }
            _ = ticks.tick() => on_progress(pb::Progress { done_bytes: *sent_bytes.borrow(), total_bytes }),
        }
    }
}
