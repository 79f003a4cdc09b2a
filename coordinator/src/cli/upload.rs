//! Sends a local image to the coordinator.

use std::path::Path;

use drover_proto::pb;
use tokio::io::AsyncReadExt;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;

use super::display::{Display, REDRAW};
use super::outcome::{Error, Exit};
use super::session::Client;

const CHUNK_BYTES: u64 = 1 << 20;

pub async fn send(client: &mut Client, path: &Path, name: &str, key: &str) -> Result<(), Error> {
    let unreadable = |error: std::io::Error| {
        let message = format!("cannot read {}: {error}; nothing was changed", path.display());
        Error::new(Exit::Failed, "ImageUnavailable", message, "")
    };
    let mut file = tokio::fs::File::open(path).await.map_err(unreadable)?;
    let total_bytes = file.metadata().await.map_err(unreadable)?.len();
    let (chunks, stream) = mpsc::channel(2);
    let (count, counted) = watch::channel(0_u64);
    let read = async move {
        loop {
            let mut data = Vec::new();
            let length = (&mut file).take(CHUNK_BYTES).read_to_end(&mut data).await? as u64;
            let chunk = pb::UploadChunk { key: key.to_owned(), total_bytes, data };
            // A closed channel means the call has ended, and its answer says why.
            if length == 0 || chunks.send(chunk).await.is_err() {
                return Ok(());
            }
            count.send_modify(|sent| *sent = sent.saturating_add(length));
        }
    };
    let call = client.upload(ReceiverStream::new(stream));
    tokio::pin!(read, call);

    let mut display = Display::new("Uploading", name);
    let mut redraw = tokio::time::interval(REDRAW);
    let mut reading = true;
    loop {
        tokio::select! {
            result = &mut read, if reading => {
                result.map_err(unreadable)?;
                reading = false;
            }
            answer = &mut call => {
                answer?;
                display.update(progress(name, total_bytes, total_bytes), true);
                return Ok(());
            }
            _ = redraw.tick() => {
                let sent = *counted.borrow();
                display.update(progress(name, sent, total_bytes), true);
                display.draw();
            }
        }
    }
}

fn progress(name: &str, done_bytes: u64, total_bytes: u64) -> pb::StatusReply {
    let transfer = pb::Transfer {
        id: name.to_owned(),
        name: name.to_owned(),
        activity: "uploading".into(),
        progress: Some(pb::Progress { done_bytes, total_bytes }),
        ..Default::default()
    };
    pb::StatusReply { transfers: vec![transfer], ..Default::default() }
}
