//! Turns a stream of bytes into a checked, unpacked, sparse file.
//!
//! Receiving, hashing, unpacking and writing each have a thread and a short queue, so the whole
//! goes at the pace of the slowest and memory does not grow with the image.

use std::fs::File;
use std::io::{self, Read};
use std::pin::pin;

use drover_proto::{Size, pb, sparse};
use futures_util::{Stream, TryStreamExt};
use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio_util::bytes::{Buf, Bytes};
use tokio_util::sync::CancellationToken;

use super::checksum::{Checksum, Hasher, Sums};
use super::disk::{self, Format, View};
use super::error::ImageError;
use super::http::TransferError;
use super::unpack::{Limits, unpack};
use super::{Result, Settings};

const QUEUE: usize = 4;
const SPACE_CHECK_EVERY: u64 = 32 << 20;

pub struct Ingest<'a> {
    pub name: &'a str,
    pub length: Option<u64>,
    pub checksum: Option<&'a Checksum>,
    pub settings: &'a Settings,
    pub progress: &'a watch::Sender<pb::Progress>,
}

pub struct Written {
    pub summary: sparse::Summary,
    pub virtual_size: Size,
}

impl Ingest<'_> {
    /// Fills the empty `file`, telling `grown` as it goes. Dropping the future stops every stage.
    pub async fn run(
        &self,
        source: impl Stream<Item = Result<Bytes, TransferError>>,
        file: File,
        grown: watch::Sender<()>,
    ) -> Result<(Written, Sums), TransferError> {
        let cancel = CancellationToken::new();
        let _stop_stages = cancel.clone().drop_guard();
        let limits =
            Limits { size: self.settings.max_size, window: self.settings.max_window, cancel };
        if self.length.is_some_and(|length| length > limits.size.0) {
            return Err(ImageError::TooLarge(limits.size).failure(self.name).into());
        }
        let (to_hash, received) = mpsc::channel(QUEUE);
        let (to_unpack, hashed) = mpsc::channel(QUEUE);
        let hasher = Hasher::new(matches!(self.checksum, Some(Checksum::Sha512(_))));
        let hashing = spawn_blocking(move || hash(hasher, received, &to_unpack));
        let output =
            Output { file, grown, keep_free: self.settings.keep_free, received: self.length };
        let verifying = self.checksum.is_some();
        let mut unpacking = spawn_blocking(move || {
            let mut input = QueueReader { queue: hashed, chunk: Bytes::new() };
            let written = output.fill(&mut input, &limits);
            if verifying && written.as_ref().is_err_and(ImageError::is_corruption) {
                // The checksum will tell whether the file was published like this.
                io::copy(&mut input, &mut io::sink())?;
            }
            written
        });
        let written = tokio::select! {
            biased;
            received_all = self.receive(source, to_hash) => { received_all?; unpacking.await }
            written = &mut unpacking => written,
        };
        let panicked = |error| ImageError::Io(io::Error::other(error)).failure(self.name);
        let (written, sums) = (written.map_err(panicked)?, hashing.await.map_err(panicked)?);
        if written.as_ref().err().is_none_or(ImageError::is_corruption) {
            sums.verify(self.checksum, self.name)?;
        }
        Ok((written.map_err(|error| error.failure(self.name))?, sums))
    }

    async fn receive(
        &self,
        source: impl Stream<Item = Result<Bytes, TransferError>>,
        queue: Sender<Bytes>,
    ) -> Result<(), TransferError> {
        let mut source = pin!(source);
        let mut progress = pb::Progress { done_bytes: 0, total_bytes: self.length.unwrap_or(0) };
        self.progress.send_replace(progress);
        while let Some(chunk) = source.try_next().await? {
            progress.done_bytes += chunk.len() as u64;
            if queue.send(chunk).await.is_err() {
                break;
            }
            self.progress.send_replace(progress);
        }
        Ok(())
    }
}

fn hash(mut hasher: Hasher, mut input: Receiver<Bytes>, output: &Sender<Bytes>) -> Sums {
    while let Some(chunk) = input.blocking_recv() {
        hasher.update(&chunk);
        if output.blocking_send(chunk).is_err() {
            break;
        }
    }
    hasher.finish()
}

struct QueueReader {
    queue: Receiver<Bytes>,
    chunk: Bytes,
}

impl Read for QueueReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            let Some(chunk) = self.queue.blocking_recv() else { return Ok(0) };
            self.chunk = chunk;
        }
        (&mut self.chunk).reader().read(buffer)
    }
}

struct Output {
    file: File,
    grown: watch::Sender<()>,
    keep_free: Size,
    /// The length of the file as it arrives.
    received: Option<u64>,
}

impl Output {
    fn fill(&self, input: &mut dyn Read, limits: &Limits) -> Result<Written, ImageError> {
        let mut disk = None;
        unpack(input, self.received, limits, &mut |found| {
            if found.length.is_some_and(|length| length > limits.size.0) {
                return Err(ImageError::TooLarge(limits.size));
            }
            disk::inspect(found.format, &View::of_ends(found.head, &[], found.length))?;
            // Plain raw data may be mostly zeros; anything else takes about its own length or more.
            let may_be_holes = found.format == Format::Raw && found.length.is_some();
            self.check_space(if may_be_holes { 0 } else { self.received.unwrap_or(0) })?;
            disk = Some((found.format, self.write(found.data)?));
            Ok(())
        })?;
        let (format, mut writer) = disk.ok_or(ImageError::Unread)?;
        let mut length = writer.position();
        self.file.set_len(length)?;
        let virtual_size =
            disk::inspect(format, &View::of_file(&self.file, length))?.ok_or(ImageError::Unread)?;
        if format == Format::Raw && virtual_size.0 < length {
            // Proxmox would import a fixed VHD's footer as one more sector of the disk.
            length = virtual_size.0;
            writer = sparse::Writer::after(self.file.try_clone()?, length)?;
        }
        Ok(Written { summary: writer.finish(length)?, virtual_size })
    }

    fn write(&self, data: &mut dyn Read) -> Result<sparse::Writer, ImageError> {
        let (queue, chunks) = std::sync::mpsc::sync_channel::<Vec<u8>>(QUEUE);
        std::thread::scope(|scope| {
            let writing = scope.spawn(move || {
                let mut writer = sparse::Writer::resume(self.file.try_clone()?)?;
                for chunk in chunks {
                    writer.write_at(writer.position(), &chunk)?;
                    self.grown.send_replace(());
                    if writer.position().is_multiple_of(SPACE_CHECK_EVERY) {
                        self.check_space(0)?;
                    }
                }
                Ok(writer)
            });
            loop {
                let mut chunk = Vec::with_capacity(sparse::CHUNK);
                if data.take(sparse::CHUNK as u64).read_to_end(&mut chunk)? == 0
                    || queue.send(chunk).is_err()
                {
                    break;
                }
            }
            drop(queue);
            writing.join().unwrap_or(Err(ImageError::Unread))
        })
    }

    fn check_space(&self, needed: u64) -> Result<(), ImageError> {
        let (free, kept) = (Size(sparse::free_bytes(&self.file)?), self.keep_free);
        if free.0 >= needed.saturating_add(kept.0) {
            return Ok(());
        }
        let needs = if needed > 0 { format!("it needs {}; ", Size(needed)) } else { String::new() };
        Err(ImageError::NoSpace(format!("{needs}{free} of space is left, and {kept} is kept free")))
    }
}
