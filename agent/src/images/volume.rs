//! Shows or sends the coordinator a file that only this node has.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use drover_proto::pb::agents_client::AgentsClient;
use drover_proto::{pb, sparse, unix_ms};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;
use tonic::transport::Channel;

/// Reaches a VHDX's metadata and the end of a first bzip2 block.
const HEAD: u64 = 4 << 20;
/// Holds the footer of a VHD or a vmdk.
const TAIL: u64 = 4096;

/// Opens a file or a block device, and gives its length.
fn open(path: &Path) -> io::Result<(File, u64)> {
    use std::os::unix::fs::FileTypeExt;
    // Asked first, because opening a pipe would wait for ever.
    let kind = path.metadata()?.file_type();
    if !kind.is_file() && !kind.is_block_device() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut file = File::open(path)?;
    let bytes = file.seek(SeekFrom::End(0))?;
    file.rewind()?;
    Ok((file, bytes))
}

fn read_up_to(file: &File, bytes: u64) -> io::Result<Vec<u8>> {
    let mut data = Vec::with_capacity(usize::try_from(bytes).unwrap_or(0));
    file.take(bytes).read_to_end(&mut data)?;
    Ok(data)
}

/// Enough of a file for the coordinator to tell what it is. Blocking.
pub fn peek(path: &Path, volume: &str) -> io::Result<pb::Peek> {
    let (mut file, bytes) = open(path)?;
    let modified_ms = unix_ms(file.metadata()?.modified()?);
    let head = read_up_to(&file, HEAD.min(bytes))?;
    file.seek(SeekFrom::Start(bytes.saturating_sub(TAIL)))?;
    let tail = read_up_to(&file, TAIL)?;
    let file = Some(pb::VolumeFile { volume: volume.to_owned(), bytes, modified_ms });
    Ok(pb::Peek { file, head, tail })
}

/// Uploads a file to the coordinator's store.
pub async fn push(channel: Channel, key: &str, path: &Path) -> Result<(), Status> {
    let unreadable = |error: io::Error| {
        Status::failed_precondition(format!("cannot read {}: {error}", path.display()))
    };
    let (queue, chunks) = mpsc::channel(4);
    let (file, total_bytes) = open(path).map_err(unreadable)?;
    let mut key = key.to_owned();
    let reading = tokio::task::spawn_blocking(move || {
        loop {
            let data = read_up_to(&file, sparse::CHUNK as u64)?;
            let is_last = data.len() < sparse::CHUNK;
            let chunk = pb::UploadChunk { key: std::mem::take(&mut key), total_bytes, data };
            if queue.blocking_send(chunk).is_err() || is_last {
                return Ok(());
            }
        }
    });
    // Ends the upload, and with it the reading, if the answer comes early or this future is dropped.
    let ended = tokio_util::sync::CancellationToken::new();
    let guard = ended.clone().drop_guard();
    let chunks =
        futures_util::StreamExt::take_until(ReceiverStream::new(chunks), ended.cancelled_owned());
    let answer = AgentsClient::new(channel).push_image(chunks).await;
    drop(guard);
    // A read error cuts the upload short, and explains that better than the coordinator can.
    if answer.is_err() && reading.is_finished() {
        reading.await.unwrap_or(Ok(())).map_err(unreadable)?;
    }
    answer.map(drop)
}
