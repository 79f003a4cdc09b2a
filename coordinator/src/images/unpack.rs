//! Peels compression and archives off a stream until it reaches the disk.

use std::io::{self, BufRead, BufReader, Read};

use drover_proto::Size;
use tokio_util::sync::CancellationToken;

use super::archive::{self, Member};
use super::disk::Format;
use super::flaw::{Flaw, Other};
use super::sniff::{Compression, HEAD, Kind, sniff};

/// As in a compressed OVA whose disk is compressed again, and one to spare.
const MAX_LAYERS: u8 = 4;

/// The disk's file, as found inside its wrappings.
pub struct Found<'a> {
    pub format: Format,
    pub length: Option<u64>,
    pub head: &'a [u8],
    /// All of it, `head` included.
    pub data: &'a mut dyn Read,
}

pub struct Limits {
    /// For what any one layer gives.
    pub size: Size,
    pub window: Size,
    pub cancel: CancellationToken,
}

/// Where in the wrappings a stream lies.
#[derive(Clone, Copy)]
pub struct Layer<'a> {
    pub depth: u8,
    pub length: Option<u64>,
    pub member: Option<&'a Member>,
}

pub struct Unpacker<'a> {
    limits: &'a Limits,
    take: &'a mut dyn FnMut(Found) -> Result<(), Flaw>,
    /// The name in its archive of the disk that was taken.
    taken: Option<String>,
}

/// Hands the one disk in `input` to `take`, and reads on to the end so that every check is made.
pub fn unpack(
    input: &mut dyn Read,
    length: Option<u64>,
    limits: &Limits,
    take: &mut dyn FnMut(Found) -> Result<(), Flaw>,
) -> Result<(), Flaw> {
    Unpacker { limits, take, taken: None }.open(input, Layer { depth: 0, length, member: None })
}

impl<'a> Unpacker<'a> {
    pub fn has_disk(&self) -> bool {
        self.taken.is_some()
    }

    pub fn is_taken(&self, member: &Member) -> bool {
        self.taken.as_ref() == Some(&member.name)
    }

    pub fn limited<R: Read>(&self, inner: R) -> Limited<'a, R> {
        Limited { inner, limits: self.limits, given: 0 }
    }

    pub fn open(&mut self, input: &mut dyn Read, layer: Layer) -> Result<(), Flaw> {
        if layer.depth > MAX_LAYERS {
            return Err(Flaw::Unsupported("packed in more than four layers"));
        }
        let mut input = self.limited(input);
        let mut head = Vec::with_capacity(HEAD);
        match input.by_ref().take(HEAD as u64).read_to_end(&mut head).map_err(Flaw::from) {
            // An archive's first names may already tell what it is.
            Err(Flaw::Unseen) if matches!(sniff(&head), Ok(Kind::Tar)) => {
                return archive::search(self, &mut head.as_slice().chain(Unseen), layer.depth + 1);
            }
            read => read?,
        };
        let mut data = head.as_slice().chain(input);
        match sniff(&head)? {
            Kind::Compressed(compression) => {
                let mut plain = decoder(compression, &mut data, self.limits.window)?;
                self.open(&mut plain, Layer { depth: layer.depth + 1, length: None, ..layer })?;
            }
            Kind::Tar => archive::search(self, &mut data, layer.depth + 1)?,
            Kind::Disk(format) => {
                if format == Format::Raw
                    && layer.member.is_some_and(|member| !member.is_raw_disk(&head))
                {
                    return Err(Flaw::Other(Other::NoDisk));
                }
                let name = layer.member.map(|member| member.name.clone()).unwrap_or_default();
                if let Some(first) = self.taken.replace(name.clone()) {
                    return Err(Flaw::SeveralDisks(first, name));
                }
                let length = layer.length;
                (self.take)(Found { format, length, head: &head, data: &mut data })?;
            }
        }
        io::copy(&mut data, &mut io::sink())?;
        Ok(())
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
            Box::new(Windowed(liblzma::bufread::XzDecoder::new_stream(input, stream), window))
        }
        Compression::Zstd => {
            let mut decoder = zstd::Decoder::with_buffer(input)?;
            decoder.window_log_max(window.0.clamp(1 << 10, 1 << 31).ilog2())?;
            Box::new(Windowed(decoder, window))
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
struct Windowed<R>(R, Size);

impl<R: Read> Read for Windowed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| {
            let xz =
                error.get_ref().and_then(|inner| inner.downcast_ref::<liblzma::stream::Error>());
            // zstd gives its errors only as text.
            let too_wide = matches!(xz, Some(liblzma::stream::Error::MemLimit))
                || error.to_string().contains("too much memory");
            if too_wide { Flaw::Window(self.1).into() } else { error }
        })
    }
}

/// Fails past the size limit, and as soon as nobody waits for the result.
pub struct Limited<'a, R> {
    inner: R,
    limits: &'a Limits,
    given: u64,
}

impl<R: Read> Read for Limited<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.limits.cancel.is_cancelled() {
            return Err(Flaw::Unseen.into());
        }
        let read = self.inner.read(buffer)?;
        self.given = self.given.saturating_add(read as u64);
        if self.given > self.limits.size.0 {
            return Err(Flaw::TooLarge(self.limits.size).into());
        }
        Ok(read)
    }
}

/// Stands for the rest of a file, so that the end of its head is not taken for truncation.
pub struct Unseen;

impl Read for Unseen {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(Flaw::Unseen.into())
    }
}
