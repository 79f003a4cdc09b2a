//! A quick look at an image, so that a plan can refuse it before anything is fetched.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;
use std::time::Duration;

use drover_proto::{Size, pb, sparse};
use reqwest::StatusCode;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use super::checksum::{Hasher, Sums};
use super::disk::{self, View};
use super::error::{FileKind, ImageError, unavailable};
use super::http::{self, Http, ImageUrl};
use super::sniff::{HEAD, Kind, sniff};
use super::unpack::{Found, Limits, UnreadRest, unpack};
use super::{Result, Settings};

/// Most images tell their size at once; bzip2 and VHDX need the longer head.
const SHORT_HEAD: usize = 2 * HEAD;
const LONG_HEAD: usize = 4 << 20;
const MAX_UNPACKED: Size = Size::from_mib(16);
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Probe {
    /// It is compressed or in an archive, so Proxmox cannot import it as it is.
    pub packed: bool,
    /// Unset when only the whole file would tell.
    pub virtual_size: Option<Size>,
    pub download_size: Option<Size>,
}

/// Looks at a local file and hashes all of it. Blocking.
pub fn probe_file(path: &Path) -> pb::LocalImage {
    probe_file_with_sha512(path, false)
}

/// The second hash doubles the time, so it is taken only where a checksum may need it.
pub fn probe_file_with_sha512(path: &Path, sha512: bool) -> pb::LocalImage {
    let name = path.display().to_string();
    let image = open_regular(path)
        .map_err(|error| {
            let hint = "check the path; a relative one starts at the fleet file's folder";
            unavailable(format!("cannot read {name}: {error}"), hint)
        })
        .and_then(|file| read_local(&file, sha512).map_err(|error| error.failure(&name)));
    image.unwrap_or_else(|failure| pb::LocalImage { failure: Some(failure), ..Default::default() })
}

fn open_regular(path: &Path) -> io::Result<File> {
    // Checked first, because opening a pipe would wait for ever.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    File::open(path)
}

fn read_local(mut file: &File, sha512: bool) -> Result<pb::LocalImage, ImageError> {
    let bytes = file.metadata()?.len();
    let mut head = Vec::new();
    file.take(HEAD as u64).read_to_end(&mut head)?;
    file.rewind()?;
    let size = match sniff(&head)? {
        Kind::Disk(format) => disk::inspect(format, &View::of_file(file, bytes))?,
        _ => size_inside(&mut file, Some(bytes))?,
    };
    file.rewind()?;
    let mut hasher = Hasher::new(sha512);
    let mut buffer = vec![0; sparse::CHUNK];
    while let read @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..read]);
    }
    let virtual_bytes = size.map(|size| size.0);
    let Sums { sha256, sha512 } = hasher.finish();
    Ok(pb::LocalImage { sha256, sha512, bytes, virtual_bytes, failure: None })
}

/// Looks at the two ends of a file on a node.
pub fn probe_peek(peek: &pb::Peek) -> Result<Probe> {
    let file = peek.file.as_ref();
    probe_ends(&peek.head, &peek.tail, file.map(|file| file.bytes))
        .map_err(|error| error.failure(file.map_or("the volume", |file| &file.volume)))
}

/// Looks at the head of a download, and abandons the rest.
pub async fn probe_url(http: &Http, url: &str) -> Result<Probe> {
    let address = ImageUrl::parse(url)?;
    let deadline = Instant::now() + TIMEOUT;
    let request = http.get(&address.url).header("range", format!("bytes=0-{}", LONG_HEAD - 1));
    let sent =
        timeout_at(deadline, request.send()).await.map_err(|_| address.timed_out(TIMEOUT))?;
    let response = sent.map_err(|error| address.request_error(error).failure)?;
    if response.status() == StatusCode::RANGE_NOT_SATISFIABLE {
        return Err(ImageError::NotADisk(FileKind::Empty).failure(&address.redacted));
    }
    let mut response = address.accept(response).map_err(|error| error.failure)?;
    let ranged = response.status() == StatusCode::PARTIAL_CONTENT;
    let mut length = if ranged {
        http::content_range(&response).and_then(|(_, total)| total)
    } else {
        response.content_length()
    };

    let (mut head, mut is_open, mut probe) = (Vec::new(), true, Probe::default());
    for wanted in [SHORT_HEAD, LONG_HEAD] {
        while is_open && head.len() < wanted {
            match timeout_at(deadline, response.chunk()).await {
                Ok(Ok(Some(chunk))) => head.extend_from_slice(&chunk),
                Ok(Ok(None)) if !ranged => (length, is_open) = (Some(head.len() as u64), false),
                // A slow or broken connection is for the download to deal with.
                _ => is_open = false,
            }
        }
        let seen = head.clone();
        let probed = tokio::task::spawn_blocking(move || probe_ends(&seen, &[], length)).await;
        let probed = probed.unwrap_or(Err(ImageError::Unread));
        probe = probed.map_err(|error| error.failure(&address.redacted))?;
        if probe.virtual_size.is_some() || !is_open {
            break;
        }
    }
    Ok(probe)
}

fn probe_ends(mut head: &[u8], tail: &[u8], length: Option<u64>) -> Result<Probe, ImageError> {
    let whole = length.is_some_and(|length| head.len() as u64 >= length);
    let (packed, virtual_size) = match sniff(head) {
        Ok(Kind::Disk(format)) => {
            (false, disk::inspect(format, &View::of_ends(head, tail, length))?)
        }
        Ok(_) if whole => (true, size_inside(&mut head, length)?),
        Ok(_) => (true, size_inside(&mut head.chain(UnreadRest), length)?),
        Err(_) if !whole && head.len() < 512 => (false, None),
        Err(error) => return Err(error),
    };
    Ok(Probe { packed, virtual_size, download_size: length.map(Size) })
}

/// Unpacks the beginning of a stream to find the size of the disk in it.
fn size_inside(input: &mut dyn Read, length: Option<u64>) -> Result<Option<Size>, ImageError> {
    let mut size = None;
    let mut look = |found: Found| {
        let mut head = Vec::new();
        let read = found.data.take(LONG_HEAD as u64).read_to_end(&mut head);
        let ended = read.as_ref().is_ok_and(|read| *read < LONG_HEAD);
        let length = found.length.or(ended.then_some(head.len() as u64));
        size = disk::inspect(found.format, &View::of_ends(&head, &[], length))?;
        Ok(read.map(drop)?)
    };
    let window = Settings::default().max_window;
    let limits = Limits { size: MAX_UNPACKED, window, cancel: CancellationToken::new() };
    match unpack(input, length, &limits, &mut look) {
        // These limits are the probe's own; the store applies the operator's.
        Err(ImageError::Unread | ImageError::TooLarge(_) | ImageError::Window(_)) => Ok(size),
        unpacked => unpacked.map(|()| size),
    }
}
