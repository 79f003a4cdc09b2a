//! Receives an image from a node's volume or an operator's file.

use futures_util::stream::{self, Stream, StreamExt};
use tokio::sync::watch;
use tonic::{Code, Streaming};

use crate::images::Checksum;
use crate::server::prelude::*;

type Chunks = Streaming<pb::UploadChunk>;

pub async fn from_node(
    coordinator: &Coordinator,
    node: &NodeId,
    chunks: Chunks,
) -> Result<pb::UploadReply> {
    let (key, total, bytes) = open(chunks).await?;
    let (progress, image) = {
        let state = coordinator.lock();
        let fetch = state.image_fetches.get(&key).filter(|it| it.from.as_ref() == Some(node));
        let asked =
            fetch.map(|it| it.progress.clone()).zip(state.records.images.get(&key).cloned());
        let unasked = || Status::permission_denied(format!("{node} was not asked for that image"));
        asked.ok_or_else(unasked)?
    };
    let (name, checksum) = match image.source {
        ImageSource::Volume { file, checksum, .. } => (file.volume, checksum),
        _ => (image.name, None),
    };
    let checksum = checksum.and_then(|checksum| checksum.parse::<Checksum>().ok());
    let received =
        coordinator.images.receive(&key, &name, total, bytes, checksum.as_ref(), &progress);
    let Err(failure) = received.await else { return Ok(pb::UploadReply {}) };
    let status = Status::failed_precondition(failure.message.clone());
    coordinator.lock().image_fetches.entry(key).and_modify(|it| it.refusal = Some(failure));
    Err(status)
}

/// An operator's file is stored under its SHA-256, which is checked here.
pub async fn from_operator(coordinator: &Coordinator, chunks: Chunks) -> Result<pb::UploadReply> {
    let (key, total, bytes) = open(chunks).await?;
    let (name, checksum) = ("the uploaded image", Checksum::Sha256(key.to_string()));
    let progress = watch::Sender::default();
    let received = coordinator.images.receive(&key, name, total, bytes, Some(&checksum), &progress);
    let Err(failure) = received.await else { return Ok(pb::UploadReply {}) };
    let is_invalid = failure.reason() == pb::Reason::InvalidConfiguration;
    let code = if is_invalid { Code::InvalidArgument } else { Code::FailedPrecondition };
    Err(Status::new(code, format!("{failure}; {}", failure.hint)))
}

/// Gives the image's key, its length and its bytes.
async fn open(mut chunks: Chunks) -> Result<(ImageKey, u64, impl Stream<Item = Result<Vec<u8>>>)> {
    let first = chunks.message().await?;
    let first = first.ok_or_else(|| Status::invalid_argument("the upload is empty"))?;
    let bytes = stream::iter([Ok(first.data)]).chain(chunks.map(|chunk| Ok(chunk?.data)));
    Ok((parse_key(&first.key)?, first.total_bytes, bytes))
}

pub fn parse_key(key: &str) -> Result<ImageKey> {
    key.parse().map_err(|_| Status::invalid_argument("that is not an image key"))
}
