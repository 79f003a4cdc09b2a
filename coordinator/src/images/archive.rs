//! Reads the members of a tar or an OVA. Nothing is extracted by name.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read};

use super::disk;
use super::error::ImageError;

/// The tar reader holds an entry's long names and sparse map in memory.
const MAX_HEADER_BYTES: u64 = 4 << 20;
const MAX_SPARSE_EXTENTS: u64 = 1 << 18;

const ROOT_FOLDERS: [&str; 21] = [
    "bin", "blobs", "boot", "dev", "etc", "home", "lib", "lib64", "media", "mnt", "opt", "proc",
    "root", "rootfs", "run", "sbin", "srv", "sys", "tmp", "usr", "var",
];
const DISK_SUFFIXES: [&str; 7] = ["raw", "img", "qcow2", "vmdk", "vhd", "vhdx", "vdi"];

pub struct Member {
    pub name: String,
    pub bytes: u64,
    pub is_file: bool,
    /// Its stored bytes must be read through [`SparseReader`].
    pub is_pax_sparse: bool,
}

impl Member {
    /// Raw data has no magic, and archives also hold kernels and firmware settings.
    pub fn is_raw_disk(&self, head: &[u8]) -> bool {
        let whole_sectors = self.bytes >= 1 << 20 && self.bytes.is_multiple_of(512);
        disk::is_partitioned(head)
            || self.is_named_as_disk()
            || (whole_sectors && self.root_folder().is_none())
    }

    pub fn is_named_as_disk(&self) -> bool {
        let file = self.name.rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
        // macOS keeps a file's attributes in a second file whose name begins `._`.
        let is_companion = file.starts_with("._") || file.contains("initr");
        !is_companion && file.split('.').skip(1).any(|suffix| DISK_SUFFIXES.contains(&suffix))
    }

    /// The folder of a Linux root file system that it lies in.
    pub fn root_folder(&self) -> Option<&'static str> {
        let first = self.name.split('/').find(|part| !matches!(*part, "" | "."))?;
        ROOT_FOLDERS.into_iter().find(|folder| *folder == first)
    }
}

/// Calls `visit` with each member and its bytes as they are stored, all of which it must read.
pub fn walk(
    input: &mut dyn Read,
    mut visit: impl FnMut(&Member, &mut dyn Read) -> Result<(), ImageError>,
) -> Result<(), ImageError> {
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let mut archive = tar::Archive::new(HeaderLimit { input, allowance: &allowance });
    for entry in archive.entries()? {
        let mut entry = entry?;
        allowance.set(u64::MAX);
        let kind = entry.header().entry_type();
        let is_file = kind.is_file() || kind.is_gnu_sparse() || kind.is_contiguous();
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let mut member = Member { name, bytes: entry.size(), is_file, is_pax_sparse: false };
        if is_file {
            read_pax_sparse(&mut entry, &mut member)?;
        }
        visit(&member, &mut ExactLength { left: entry.size(), inner: &mut entry })?;
        allowance.set(MAX_HEADER_BYTES);
    }
    Ok(())
}

/// Gives `member` its real name and length if it is sparse in the way of `bsdtar` and
/// `tar --posix`, which the tar reader leaves to its caller.
fn read_pax_sparse<R: Read>(
    entry: &mut tar::Entry<R>,
    member: &mut Member,
) -> Result<(), ImageError> {
    // Attributes that hold binary data may not parse, and are of no interest.
    for record in entry.pax_extensions()?.into_iter().flatten().flatten() {
        let value = String::from_utf8_lossy(record.value_bytes());
        match record.key_bytes() {
            b"GNU.sparse.name" => member.name = value.into_owned(),
            b"GNU.sparse.realsize" => {
                member.bytes = value.parse().map_err(|_| bad_map())?;
                member.is_pax_sparse = true;
            }
            b"GNU.sparse.size" => {
                return Err(ImageError::Unsupported("a tar in sparse format 0.0 or 0.1"));
            }
            _ => {}
        }
    }
    Ok(())
}

fn bad_map() -> ImageError {
    ImageError::damaged("the map of a sparse file in it cannot be read")
}

/// A sparse member with its holes filled in. It is stored as a map in decimal lines, then the data.
pub struct SparseReader<R> {
    stored: BufReader<R>,
    /// Bytes of hole, then bytes of data.
    extents_left: VecDeque<(u64, u64)>,
}

impl<R: Read> SparseReader<R> {
    pub fn new(stored: R, length: u64) -> Result<Self, ImageError> {
        let mut stored = BufReader::new(stored);
        let mut map_bytes = 0_u64;
        let mut number = || -> Result<u64, ImageError> {
            let mut line = String::new();
            map_bytes += stored.by_ref().take(21).read_line(&mut line)? as u64;
            line.trim_end().parse().map_err(|_| bad_map())
        };
        let extents = number()?;
        if extents > MAX_SPARSE_EXTENTS {
            return Err(bad_map());
        }
        let (mut extents_left, mut end) = (VecDeque::new(), 0);
        for _ in 0..extents {
            let (offset, bytes) = (number()?, number()?);
            extents_left.push_back((offset.checked_sub(end).ok_or_else(bad_map)?, bytes));
            end = offset.checked_add(bytes).ok_or_else(bad_map)?;
        }
        extents_left.push_back((length.checked_sub(end).ok_or_else(bad_map)?, 0));
        let padding = map_bytes.next_multiple_of(512) - map_bytes;
        io::copy(&mut stored.by_ref().take(padding), &mut io::sink())?;
        Ok(Self { stored, extents_left })
    }
}

impl<R: Read> Read for SparseReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some((hole, data)) = self.extents_left.front_mut() {
            let (source, left): (&mut dyn Read, _) = match (*hole, *data) {
                (0, 0) => {
                    self.extents_left.pop_front();
                    continue;
                }
                (0, _) => (&mut self.stored, data),
                _ => (&mut io::repeat(0), hole),
            };
            let read = ExactLength { inner: source, left: *left }.read(buffer)?;
            *left -= read as u64;
            return Ok(read);
        }
        Ok(0)
    }
}

/// Reads exactly `left` bytes or fails; the tar reader would end a truncated member silently.
struct ExactLength<R> {
    inner: R,
    left: u64,
}

impl<R: Read> Read for ExactLength<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // The tar reader takes an empty read for the end of an extent.
        if buffer.is_empty() || self.left == 0 {
            return Ok(0);
        }
        let read = self.inner.by_ref().take(self.left).read(buffer)?;
        if read == 0 {
            Err(ImageError::Truncated("the archive ends in the middle of a file".into()))?;
        }
        self.left -= read as u64;
        Ok(read)
    }
}

/// Fails when more than `allowance` is read.
struct HeaderLimit<'a> {
    input: &'a mut dyn Read,
    allowance: &'a Cell<u64>,
}

impl Read for HeaderLimit<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.input.read(buffer)?;
        let left = self.allowance.get().checked_sub(read as u64);
        self.allowance.set(left.ok_or(ImageError::Unsupported("a tar with a header of over 4M"))?);
        Ok(read)
    }
}
