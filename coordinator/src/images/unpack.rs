//! Unpacks layers of compression and archives until it reaches the one disk in a stream.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, Read};

use drover_proto::Size;
use tokio_util::sync::CancellationToken;

use super::archive::{self, Member, SparseReader};
use super::disk::Format;
use super::error::{FileKind, ImageError};
use super::sniff::{Compression, HEAD, Kind, sniff};

/// Enough for a compressed OVA whose disk is compressed again, with one to spare.
const MAX_LAYERS: u8 = 4;

/// The disk's file, as found inside its layers.
pub struct Found<'a> {
    pub format: Format,
    pub length: Option<u64>,
    pub head: &'a [u8],
    /// The whole file, `head` included.
    pub data: &'a mut dyn Read,
}

pub struct Limits {
    /// The most that any one layer may unpack to.
    pub size: Size,
    pub window: Size,
    pub cancel: CancellationToken,
}

/// Where among the layers a stream lies.
#[derive(Clone, Copy)]
struct Layer<'a> {
    depth: u8,
    length: Option<u64>,
    member: Option<&'a Member>,
}

struct Unpacker<'a> {
    limits: &'a Limits,
    take: &'a mut dyn FnMut(Found) -> Result<(), ImageError>,
    /// The name in its archive of the disk that was taken.
    taken: Option<String>,
}

/// Hands the one disk in `input` to `take`, and reads on to the end so that every check is made.
pub fn unpack(
    input: &mut dyn Read,
    length: Option<u64>,
    limits: &Limits,
    take: &mut dyn FnMut(Found) -> Result<(), ImageError>,
) -> Result<(), ImageError> {
    Unpacker { limits, take, taken: None }.open(input, Layer { depth: 0, length, member: None })
}

impl<'a> Unpacker<'a> {
    fn limited<R: Read>(&self, inner: R) -> SizeLimit<'a, R> {
        SizeLimit { inner, limits: self.limits, bytes_read: 0 }
    }

    fn open(&mut self, input: &mut dyn Read, layer: Layer) -> Result<(), ImageError> {
        if layer.depth > MAX_LAYERS {
            return Err(ImageError::Unsupported("packed in more than four layers"));
        }
        let (mut input, depth) = (self.limited(input), layer.depth + 1);
        let mut head = Vec::with_capacity(HEAD);
        match input.by_ref().take(HEAD as u64).read_to_end(&mut head).map_err(ImageError::from) {
            // An archive's first names may already tell what it is.
            Err(ImageError::Unread) if matches!(sniff(&head), Ok(Kind::Tar)) => {
                return self.search_archive(&mut head.as_slice().chain(UnreadRest), depth);
            }
            read => read?,
        };
        let mut data = head.as_slice().chain(input);
        match sniff(&head)? {
            Kind::Compressed(compression) => {
                let mut plain = decoder(compression, &mut data, self.limits.window)?;
                self.open(&mut plain, Layer { depth, length: None, ..layer })?;
            }
            Kind::Tar => self.search_archive(&mut data, depth)?,
            Kind::Disk(format) => {
                if format == Format::Raw
                    && layer.member.is_some_and(|member| !member.is_raw_disk(&head))
                {
                    return Err(ImageError::NotADisk(FileKind::NoDisk));
                }
                let name = layer.member.map(|member| member.name.clone()).unwrap_or_default();
                if let Some(first) = self.taken.replace(name.clone()) {
                    return Err(ImageError::SeveralDisks(first, name));
                }
                let length = layer.length;
                (self.take)(Found { format, length, head: &head, data: &mut data })?;
            }
        }
        io::copy(&mut data, &mut io::sink())?;
        Ok(())
    }

    /// Takes the archive's one disk, or else tells what the archive is instead.
    fn search_archive(&mut self, input: &mut dyn Read, depth: u8) -> Result<(), ImageError> {
        use FileKind::{Container, Iso, NoDisk, VmdkDescriptor};
        use ImageError::{NotADisk, TooLarge, Unread, Unsupported};
        let (mut root_folders, mut entries_in_root_folders) = (BTreeSet::new(), 0_u64);
        // Why the likeliest member is no disk.
        let mut near_miss = NotADisk(NoDisk);
        let walked = archive::walk(input, |member, stored| {
            if let Some(folder) = member.root_folder().filter(|_| !member.is_named_as_disk()) {
                root_folders.insert(folder);
                entries_in_root_folders += 1;
            }
            // One such folder alone may only be the path that a disk was archived by.
            if self.taken.is_none() && (root_folders.len() >= 3 || entries_in_root_folders >= 16) {
                return Err(NotADisk(Container));
            }
            let layer = Layer { depth, length: Some(member.bytes), member: Some(member) };
            let opened = match member {
                Member { is_file: false, .. } => Ok(()),
                Member { is_pax_sparse: false, .. } => self.open(stored, layer),
                _ => self.open(&mut SparseReader::new(&mut *stored, member.bytes)?, layer),
            };
            match opened {
                Err(error @ (NotADisk(Iso | Container | VmdkDescriptor) | Unsupported(_)))
                    if self.taken.is_none() =>
                {
                    near_miss = error
                }
                Err(NotADisk(_)) => {}
                Err(Unsupported(_)) if self.taken.as_ref() != Some(&member.name) => {}
                opened => opened?,
            }
            Ok(io::copy(&mut self.limited(stored), &mut io::sink()).map(drop)?)
        });
        match walked {
            _ if self.taken.is_some() => walked,
            Ok(()) | Err(Unread | TooLarge(_)) if !root_folders.is_empty() => {
                Err(NotADisk(Container))
            }
            Ok(()) => Err(near_miss),
            Err(_) => walked,
        }
    }
}

fn decoder<'a>(
    compression: Compression,
    input: &'a mut dyn Read,
    window: Size,
) -> io::Result<Box<dyn Read + 'a>> {
    let input = BufReader::with_capacity(HEAD, input);
    Ok(match compression {
        Compression::Gzip => Box::new(Gzip(Some(flate2::bufread::GzDecoder::new(input)))),
        Compression::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(input)),
        Compression::Xz => {
            use liblzma::stream::{CONCATENATED, Stream};
            // The limit also counts the decoder's own tables.
            let stream =
                Stream::new_stream_decoder(window.0.saturating_add(Size::MIB.0), CONCATENATED)?;
            Box::new(WindowLimit(liblzma::bufread::XzDecoder::new_stream(input, stream), window))
        }
        Compression::Zstd => {
            let mut decoder = zstd::Decoder::with_buffer(input)?;
            decoder.window_log_max(window.0.clamp(1 << 10, 1 << 31).ilog2())?;
            Box::new(WindowLimit(decoder, window))
        }
    })
}

/// Reads member after member, and like `gzip` ignores what follows them: OpenWrt signs there.
struct Gzip<R>(Option<flate2::bufread::GzDecoder<R>>);

impl<R: BufRead> Read for Gzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let read = member.read(buffer)?;
            if read > 0 || buffer.is_empty() {
                return Ok(read);
            }
            let more = matches!(member.get_mut().fill_buf()?, [0x1f] | [0x1f, 0x8b, ..]);
            let ended = self.0.take().filter(|_| more);
            self.0 = ended.map(|ended| flate2::bufread::GzDecoder::new(ended.into_inner()));
        }
        Ok(0)
    }
}

/// Tells a decoder's refusal of a large window from damage.
struct WindowLimit<R>(R, Size);

impl<R: Read> Read for WindowLimit<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| {
            let xz =
                error.get_ref().and_then(|inner| inner.downcast_ref::<liblzma::stream::Error>());
            // zstd gives its errors only as text.
            let too_wide = matches!(xz, Some(liblzma::stream::Error::MemLimit))
                || error.to_string().contains("too much memory");
            if too_wide { ImageError::Window(self.1).into() } else { error }
        })
    }
}

/// Fails past the size limit, and as soon as nobody waits for the result.
struct SizeLimit<'a, R> {
    inner: R,
    limits: &'a Limits,
    bytes_read: u64,
}

impl<R: Read> Read for SizeLimit<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.limits.cancel.is_cancelled() {
            return Err(ImageError::Unread.into());
        }
        let read = self.inner.read(buffer)?;
        self.bytes_read = self.bytes_read.saturating_add(read as u64);
        if self.bytes_read > self.limits.size.0 {
            return Err(ImageError::TooLarge(self.limits.size).into());
        }
        Ok(read)
    }
}

/// Stands for the unread rest of a file, so that the end of its head is not taken for truncation.
pub struct UnreadRest;

impl Read for UnreadRest {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(ImageError::Unread.into())
    }
}
