//! Image files whose holes cost nothing to write, send or check.
//!
//! A file's digest is the SHA-256 of each block that is not all zero, led by its offset, and then
//! of the file's length. It is the same however the file is cut into chunks or laid out on disk.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::thread::{self, JoinHandle};

use nix::errno::Errno;
use nix::unistd::{Whence, lseek};
use ring::digest::{Context, SHA256};

use crate::pb;

const BLOCK: usize = 4096;
const BLOCK_BYTES: u64 = BLOCK as u64;

/// A good size for one read or write: whole blocks, and small enough to queue a few.
pub const CHUNK: usize = 64 * BLOCK;

/// So much may be written before a flush is begun, so that little is left for the last one.
const FLUSH_EVERY: u64 = 64 << 20;

/// What a finished file holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    pub digest: String,
    pub bytes: u64,
    /// In blocks that are not all zero.
    pub data_bytes: u64,
}

/// Takes a file's digest from front to back.
pub struct Digest {
    context: Context,
    position: u64,
    data_bytes: u64,
}

impl Default for Digest {
    fn default() -> Self {
        Self { context: Context::new(&SHA256), position: 0, data_bytes: 0 }
    }
}

impl Digest {
    /// Takes in the whole blocks that a growing file has gained. False if there were none.
    pub fn catch_up(&mut self, file: &File) -> io::Result<bool> {
        let (length, before) = (file.metadata()?.len(), self.position);
        self.read_to(file, length - length % BLOCK_BYTES).map(|()| self.position > before)
    }

    /// Takes in the rest of a file that is complete.
    pub fn read_rest(mut self, file: &File) -> io::Result<Summary> {
        let length = file.metadata()?.len();
        self.read_to(file, length).map(|()| self.finish(length))
    }

    fn read_to(&mut self, file: &File, end: u64) -> io::Result<()> {
        let mut buffer = vec![0; CHUNK];
        while self.position < end {
            let start = next_data(file, self.position..end);
            let data = &mut buffer[..chunk_size(end - start)];
            file.read_exact_at(data, start)?;
            runs(data).into_iter().for_each(|run| self.count(start + run.start as u64, &data[run]));
            self.position = start + data.len() as u64;
        }
        Ok(())
    }

    fn count(&mut self, offset: u64, run: &[u8]) {
        for (start, block) in (offset..).step_by(BLOCK).zip(run.chunks(BLOCK)) {
            self.context.update(&start.to_le_bytes());
            self.context.update(block);
        }
        self.data_bytes += run.len() as u64;
    }

    fn finish(mut self, bytes: u64) -> Summary {
        self.context.update(&bytes.to_le_bytes());
        Summary { digest: hex::encode(self.context.finish()), bytes, data_bytes: self.data_bytes }
    }
}

/// Writes a file from front to back, leaving holes for zeros and taking its digest on the way.
pub struct Writer {
    file: File,
    digest: Digest,
    /// The flush under way, and `data_bytes` when it began.
    flush: Option<JoinHandle<io::Result<()>>>,
    flushed: u64,
}

impl Writer {
    /// Carries on after the first `keep` bytes of `file`, and drops the rest.
    pub fn after(file: File, keep: u64) -> io::Result<Self> {
        file.set_len(keep)?;
        let mut digest = Digest::default();
        digest.read_to(&file, keep)?;
        Ok(Self { file, digest, flush: None, flushed: 0 })
    }

    /// Carries on after the last whole block of `file`, which may be empty.
    pub fn resume(file: File) -> io::Result<Self> {
        let length = file.metadata()?.len();
        Self::after(file, length - length % BLOCK_BYTES)
    }

    /// Where the last write ended.
    pub fn position(&self) -> u64 {
        self.digest.position
    }

    pub fn data_bytes(&self) -> u64 {
        self.digest.data_bytes
    }

    /// `offset` must be the start of a block, and not before the end of the last write.
    pub fn write_at(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        let in_order = offset >= self.position() && offset.is_multiple_of(BLOCK_BYTES);
        let Some(end) = offset.checked_add(data.len() as u64).filter(|_| in_order) else {
            let message = format!("a chunk at {offset} cannot follow byte {}", self.position());
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        };
        for run in runs(data) {
            let start = offset + run.start as u64;
            self.file.write_all_at(&data[run.clone()], start)?;
            self.digest.count(start, &data[run]);
        }
        self.digest.position = end;
        if self.data_bytes() - self.flushed >= FLUSH_EVERY
            && self.flush.as_ref().is_none_or(JoinHandle::is_finished)
        {
            self.await_flush()?;
            let file = self.file.try_clone()?;
            self.flush = Some(thread::Builder::new().spawn(move || file.sync_data())?);
            self.flushed = self.data_bytes();
        }
        Ok(())
    }

    /// The kernel tells of a failed write only once, so every flush's result counts.
    fn await_flush(&mut self) -> io::Result<()> {
        let ended = self.flush.take().map(JoinHandle::join).transpose();
        ended.map_err(|_| io::Error::other("a flush was cut short"))?.unwrap_or(Ok(()))
    }

    /// Gives the file its full length and returns once it is on disk.
    pub fn finish(mut self, bytes: u64) -> io::Result<Summary> {
        self.await_flush()?;
        self.file.set_len(bytes)?;
        self.file.sync_all()?;
        Ok(self.digest.finish(bytes))
    }
}

/// The start of the first block in the range that is no hole, or its end.
fn next_data(file: &File, within: Range<u64>) -> u64 {
    let from = i64::try_from(within.start).unwrap_or(i64::MAX);
    match lseek(file, from, Whence::SeekData).map(u64::try_from) {
        Ok(Ok(found)) => (found - found % BLOCK_BYTES).clamp(within.start, within.end),
        Err(Errno::ENXIO) => within.end,
        // The file system cannot tell, so its holes are read as zeros.
        _ => within.start,
    }
}

fn chunk_size(left: u64) -> usize {
    usize::try_from(left).map_or(CHUNK, |left| left.min(CHUNK))
}

/// The stretches of `data` made of blocks that are not all zero.
fn runs(data: &[u8]) -> Vec<Range<usize>> {
    static ZEROS: [u8; BLOCK] = [0; BLOCK];
    let mut runs: Vec<Range<usize>> = Vec::new();
    for (start, block) in (0..).step_by(BLOCK).zip(data.chunks(BLOCK)) {
        if ZEROS.starts_with(block) {
            continue;
        }
        match runs.last_mut() {
            Some(run) if run.end == start => run.end += block.len(),
            _ => runs.push(start..start + block.len()),
        }
    }
    runs
}

/// The data of a file from some offset on, in order and without its zero blocks. Blocking.
pub struct Chunks {
    file: File,
    position: u64,
    length: u64,
    ready: std::vec::IntoIter<pb::Chunk>,
}

impl Chunks {
    pub fn new(file: File, offset: u64) -> io::Result<Self> {
        let length = file.metadata()?.len();
        Ok(Self { file, position: offset, length, ready: Vec::new().into_iter() })
    }

    fn refill(&mut self) -> io::Result<()> {
        let start = next_data(&self.file, self.position..self.length);
        let size = chunk_size(self.length - start);
        let mut buffer = vec![0; size];
        self.file.read_exact_at(&mut buffer, start)?;
        self.position = start + size as u64;
        let chunk = |run: Range<usize>| pb::Chunk {
            offset: start + run.start as u64,
            data: buffer[run].to_vec(),
        };
        self.ready = runs(&buffer).into_iter().map(chunk).collect::<Vec<_>>().into_iter();
        Ok(())
    }
}

impl Iterator for Chunks {
    type Item = io::Result<pb::Chunk>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.ready.len() == 0 && self.position < self.length {
            if let Err(error) = self.refill() {
                self.position = self.length;
                return Some(Err(error));
            }
        }
        self.ready.next().map(Ok)
    }
}

/// The room left on the file system that holds `file`.
pub fn free_bytes(file: &File) -> io::Result<u64> {
    let stats = nix::sys::statvfs::fstatvfs(file)?;
    Ok(stats.blocks_available().saturating_mul(stats.fragment_size()))
}

/// Whether a write failed for want of room.
pub fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn written(data: &[u8], step: usize) -> (File, Summary) {
        let file = tempfile::tempfile().unwrap();
        let mut writer = Writer::resume(file.try_clone().unwrap()).unwrap();
        for piece in data.chunks(step) {
            writer.write_at(writer.position(), piece).unwrap();
        }
        (file, writer.finish(data.len() as u64).unwrap())
    }

    #[test]
    fn zeros_take_no_room() {
        let mut data = vec![0; 8 << 20];
        data[5 << 20] = 1;
        let (file, summary) = written(&data, CHUNK);
        assert_eq!((summary.bytes, summary.data_bytes), (8 << 20, 4096));
        assert!(file.metadata().unwrap().blocks() * 512 < 1 << 20);
    }

    #[test]
    fn the_digest_covers_content_place_and_length() {
        let digest = |at: usize, value: u8, length: usize| {
            let mut data = vec![0; length];
            data[at] = value;
            written(&data, CHUNK).1.digest
        };
        let first = digest(0, 1, 2 * BLOCK);
        assert_ne!(first, digest(0, 2, 2 * BLOCK));
        assert_ne!(first, digest(BLOCK, 1, 2 * BLOCK));
        assert_ne!(first, digest(0, 1, 3 * BLOCK));
    }

    #[test]
    fn a_chunk_out_of_place_is_refused() {
        let mut writer = Writer::resume(tempfile::tempfile().unwrap()).unwrap();
        writer.write_at(BLOCK_BYTES, &[1; BLOCK]).unwrap();
        for offset in [0, BLOCK_BYTES, 2 * BLOCK_BYTES + 1, u64::MAX - 4095] {
            let error = writer.write_at(offset, &[1; BLOCK]).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::InvalidInput, "{offset}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_copy_resumed_anywhere_equals_its_source(
            length in 1_usize..3 * CHUNK,
            marks in prop::collection::vec(any::<prop::sample::Index>(), 0..40),
            cut in any::<prop::sample::Index>(),
            blocks in 1_usize..80,
        ) {
            let mut data = vec![0; length];
            marks.iter().for_each(|mark| data[mark.index(length)] = 7);
            let (source, summary) = written(&data, blocks * BLOCK);

            let copy = tempfile::tempfile().unwrap();
            copy.write_all_at(&data[..cut.index(length)], 0).unwrap();
            let mut writer = Writer::resume(copy.try_clone().unwrap()).unwrap();
            for chunk in Chunks::new(source, writer.position()).unwrap() {
                let chunk = chunk.unwrap();
                writer.write_at(chunk.offset, &chunk.data).unwrap();
            }
            prop_assert_eq!(writer.finish(length as u64).unwrap(), summary);
            let mut copied = vec![0; length];
            copy.read_exact_at(&mut copied, 0).unwrap();
            prop_assert!(copied == data);
        }
    }
}
