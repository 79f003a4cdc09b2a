//! Finds the one disk in a tar or an OVA. Nothing is extracted by name.

use std::cell::Cell;
use std::collections::{BTreeSet, VecDeque};
use std::io::{self, BufRead, BufReader, Read};

use super::disk;
use super::flaw::{Flaw, Other};
use super::unpack::{Layer, Unpacker};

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
    bytes: u64,
}

impl Member {
    /// Raw data has no magic, and archives also hold kernels and firmware settings.
    pub fn is_raw_disk(&self, head: &[u8]) -> bool {
        let whole_sectors = self.bytes >= 1 << 20 && self.bytes.is_multiple_of(512);
        disk::is_partitioned(head)
            || self.is_named_as_disk()
            || (whole_sectors && self.root_folder().is_none())
    }

    fn is_named_as_disk(&self) -> bool {
        let file = self.name.rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
        // macOS keeps a file's attributes in a twin whose name begins `._`.
        let is_companion = file.starts_with("._") || file.contains("initr");
        !is_companion && file.split('.').skip(1).any(|suffix| DISK_SUFFIXES.contains(&suffix))
    }

    /// The folder of a Linux root file system that it lies in.
    fn root_folder(&self) -> Option<&'static str> {
        let first = self.name.split('/').find(|part| !matches!(*part, "" | "."))?;
        ROOT_FOLDERS.into_iter().find(|folder| *folder == first)
    }
}

/// What an archive has shown of itself, other than a disk.
#[derive(Default)]
struct Signs {
    root_folders: BTreeSet<&'static str>,
    entries_in_root_folders: u64,
    /// Why the likeliest member is no disk.
    near_miss: Option<Flaw>,
}

impl Signs {
    /// One such folder alone may only be the path that a disk was archived by.
    fn of_container(&self) -> bool {
        self.root_folders.len() >= 3 || self.entries_in_root_folders >= 16
    }
}

pub fn search(unpacker: &mut Unpacker, input: &mut dyn Read, depth: u8) -> Result<(), Flaw> {
    let mut signs = Signs::default();
    let walked = walk(unpacker, input, depth, &mut signs);
    match walked {
        _ if unpacker.has_disk() => walked,
        Ok(()) | Err(Flaw::Unseen | Flaw::TooLarge(_)) if !signs.root_folders.is_empty() => {
            Err(Flaw::Other(Other::Container))
        }
        Ok(()) => Err(signs.near_miss.unwrap_or(Flaw::Other(Other::NoDisk))),
        Err(_) => walked,
    }
}

fn walk(
    unpacker: &mut Unpacker,
    input: &mut dyn Read,
    depth: u8,
    signs: &mut Signs,
) -> Result<(), Flaw> {
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let mut archive = tar::Archive::new(Metered { input, allowance: &allowance });
    for entry in archive.entries()? {
        let mut entry = entry?;
        allowance.set(u64::MAX);
        let kind = entry.header().entry_type();
        let is_file = kind.is_file() || kind.is_gnu_sparse() || kind.is_contiguous();
        let mut member = Member {
            name: String::from_utf8_lossy(&entry.path_bytes()).into_owned(),
            bytes: entry.size(),
        };
        let is_pax_sparse = is_file && read_pax_sparse(&mut entry, &mut member)?;
        if let Some(folder) = member.root_folder().filter(|_| !member.is_named_as_disk()) {
            signs.root_folders.insert(folder);
            signs.entries_in_root_folders += 1;
        }
        if signs.of_container() && !unpacker.has_disk() {
            return Err(Flaw::Other(Other::Container));
        }
        let mut stored = Exact { left: entry.size(), inner: &mut entry };
        if is_file {
            let layer = Layer { depth, length: Some(member.bytes), member: Some(&member) };
            let opened = if is_pax_sparse {
                unpacker.open(&mut Expanded::new(&mut stored, member.bytes)?, layer)
            } else {
                unpacker.open(&mut stored, layer)
            };
            match opened {
                Err(
                    flaw @ (Flaw::Other(Other::Iso | Other::Container | Other::VmdkDescriptor)
                    | Flaw::Unsupported(_)),
                ) if !unpacker.has_disk() => {
                    signs.near_miss = Some(flaw);
                }
                Err(Flaw::Other(_)) => {}
                Err(Flaw::Unsupported(_)) if !unpacker.is_taken(&member) => {}
                opened => opened?,
            }
        }
        io::copy(&mut unpacker.limited(stored), &mut io::sink())?;
        allowance.set(MAX_HEADER_BYTES);
    }
    Ok(())
}

/// Whether the entry is sparse in the way of `bsdtar` and `tar --posix`, which the tar reader
/// leaves to its caller. If so, gives `member` its real name and length.
fn read_pax_sparse<R: Read>(entry: &mut tar::Entry<R>, member: &mut Member) -> Result<bool, Flaw> {
    let mut sparse = false;
    // Attributes that hold binary data may not parse, and are of no interest.
    for record in entry.pax_extensions()?.into_iter().flatten().flatten() {
        let value = String::from_utf8_lossy(record.value_bytes());
        match record.key_bytes() {
            b"GNU.sparse.name" => member.name = value.into_owned(),
            b"GNU.sparse.realsize" => {
                member.bytes = value.parse().map_err(|_| bad_map())?;
                sparse = true;
            }
            b"GNU.sparse.size" => {
                return Err(Flaw::Unsupported("a tar in sparse format 0.0 or 0.1"));
            }
            _ => {}
        }
    }
    Ok(sparse)
}

fn bad_map() -> Flaw {
    Flaw::damaged("the map of a sparse file in it cannot be read")
}

/// A sparse member with its holes filled in. It is stored as a map in decimal lines, then the data.
struct Expanded<R> {
    stored: BufReader<R>,
    /// Bytes of hole, then bytes of data.
    stretches: VecDeque<(u64, u64)>,
}

impl<R: Read> Expanded<R> {
    fn new(stored: R, length: u64) -> Result<Self, Flaw> {
        let mut stored = BufReader::new(stored);
        let mut map_bytes = 0_u64;
        let mut number = || -> Result<u64, Flaw> {
            let mut line = String::new();
            map_bytes += stored.by_ref().take(21).read_line(&mut line)? as u64;
            line.trim_end().parse().map_err(|_| bad_map())
        };
        let extents = number()?;
        if extents > MAX_SPARSE_EXTENTS {
            return Err(bad_map());
        }
        let (mut stretches, mut end) = (VecDeque::new(), 0);
        for _ in 0..extents {
            let (offset, bytes) = (number()?, number()?);
            stretches.push_back((offset.checked_sub(end).ok_or_else(bad_map)?, bytes));
            end = offset.checked_add(bytes).ok_or_else(bad_map)?;
        }
        stretches.push_back((length.checked_sub(end).ok_or_else(bad_map)?, 0));
        let padding = map_bytes.next_multiple_of(512) - map_bytes;
        io::copy(&mut stored.by_ref().take(padding), &mut io::sink())?;
        Ok(Self { stored, stretches })
    }
}

impl<R: Read> Read for Expanded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some((hole, data)) = self.stretches.front_mut() {
            let (source, left): (&mut dyn Read, _) = match (*hole, *data) {
                (0, 0) => {
                    self.stretches.pop_front();
                    continue;
                }
                (0, _) => (&mut self.stored, data),
                _ => (&mut io::repeat(0), hole),
            };
            let read = Exact { inner: source, left: *left }.read(buffer)?;
            *left -= read as u64;
            return Ok(read);
        }
        Ok(0)
    }
}

/// Gives so many bytes or fails; the tar reader would end a cut-off member silently.
struct Exact<R> {
    inner: R,
    left: u64,
}

impl<R: Read> Read for Exact<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // The tar reader takes an empty read for the end of a stretch.
        if buffer.is_empty() || self.left == 0 {
            return Ok(0);
        }
        match self.inner.by_ref().take(self.left).read(buffer)? {
            0 => Err(Flaw::Truncated("the archive ends in the middle of a file".into()).into()),
            read => {
                self.left -= read as u64;
                Ok(read)
            }
        }
    }
}

struct Metered<'a> {
    input: &'a mut dyn Read,
    allowance: &'a Cell<u64>,
}

impl Read for Metered<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.input.read(buffer)?;
        let left = self.allowance.get().checked_sub(read as u64);
        self.allowance.set(left.ok_or(Flaw::Unsupported("a tar with a header of over 4M"))?);
        Ok(read)
    }
}
