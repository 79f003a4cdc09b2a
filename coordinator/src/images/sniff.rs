//! Tells what a file is from its first bytes.

use super::disk::Format;
use super::error::{FileKind, ImageError};

/// Enough to reach an ISO's volume descriptor.
pub const HEAD: usize = 64 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Disk(Format),
    Compressed(Compression),
    Tar,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    Gzip,
    Xz,
    Zstd,
    Bzip2,
}

/// `head` is the first `HEAD` bytes, or all of a shorter file.
pub fn sniff(head: &[u8]) -> Result<Kind, ImageError> {
    let at = |offset: usize, magic: &[u8]| {
        head.get(offset..).is_some_and(|rest| rest.starts_with(magic))
    };
    let not_a_disk = |kind| Err(ImageError::NotADisk(kind));
    let unsupported = |what| Err(ImageError::Unsupported(what));
    let text_before_zeros = || head.split(|byte| *byte == 0).next().and_then(text_kind);
    match head {
        [] => not_a_disk(FileKind::Empty),
        // First, because a tar begins with a file name, which can spell any magic.
        _ if at(257, b"ustar\0") || at(257, b"ustar  \0") => Ok(Kind::Tar),
        [0x1f, 0x8b, 8, ..] => Ok(Kind::Compressed(Compression::Gzip)),
        _ if at(0, b"\xfd7zXZ\0") => Ok(Kind::Compressed(Compression::Xz)),
        // The second is the skippable frame that `pzstd` begins with.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Ok(Kind::Compressed(Compression::Zstd))
        }
        [b'B', b'Z', b'h', b'1'..=b'9', ..] => Ok(Kind::Compressed(Compression::Bzip2)),
        _ if at(0, b"QFI\xfb") => Ok(Kind::Disk(Format::Qcow2)),
        _ if at(0, b"KDMV") => Ok(Kind::Disk(Format::Vmdk)),
        _ if at(0, b"conectix") => Ok(Kind::Disk(Format::Vhd)),
        _ if at(0, b"vhdxfile") => Ok(Kind::Disk(Format::Vhdx)),
        _ if at(64, b"\x7f\x10\xda\xbe") => Ok(Kind::Disk(Format::Vdi)),
        _ if at(0, b"COWD") => Err(ImageError::Dependent("a parent disk")),
        _ if at(0, b"LUKS\xba\xbe") => Err(ImageError::Encrypted),
        _ if at(0, b"PK\x03\x04") || at(0, b"PK\x05\x06") => unsupported("a zip archive"),
        _ if at(0, b"7z\xbc\xaf\x27\x1c") => unsupported("a 7z archive"),
        _ if at(0, b"Rar!\x1a\x07") => unsupported("a rar archive"),
        _ if at(0, b"\x04\x22\x4d\x18") => unsupported("an lz4 file"),
        _ if at(0, b"\x89LZO\0") => unsupported("an lzo file"),
        _ if at(0, b"LZIP\x01") => unsupported("an lzip file"),
        _ if at(0, b"\x5d\0\0") && at(5, &[0xff; 8]) => unsupported("an lzma file"),
        _ if at(0, b"QED\0") => unsupported("a QED image"),
        _ if at(0, b"WithoutFreeSpace") || at(0, b"WithouFreSpacExt") => {
            unsupported("a Parallels image")
        }
        _ if at(0, b"VMA\0") => not_a_disk(FileKind::Backup),
        _ if at(0, b"hsqs") => not_a_disk(FileKind::Container),
        _ if at(0, b"\x7fELF") => not_a_disk(FileKind::Program),
        // A hybrid ISO also has a partition table, so this comes before raw.
        _ if at(0x8001, b"CD001\x01") || at(0x8001, b"BEA01\x01") => not_a_disk(FileKind::Iso),
        // A descriptor is often padded with zeros to a whole sector.
        _ if text_before_zeros() == Some(FileKind::VmdkDescriptor) => {
            not_a_disk(FileKind::VmdkDescriptor)
        }
        _ => match text_kind(head) {
            Some(kind) => not_a_disk(kind),
            None if head.len() < 512 => not_a_disk(FileKind::TooShort),
            None => Ok(Kind::Disk(Format::Raw)),
        },
    }
}

/// Reads UTF-8, or the UTF-16 that PowerShell writes, without its byte-order mark.
pub fn decode_text(bytes: &[u8]) -> String {
    match bytes {
        [0xff, 0xfe, rest @ ..] if rest.get(1) == Some(&0) => {
            let units = rest.as_chunks().0.iter().copied().map(u16::from_le_bytes);
            String::from_utf16_lossy(&Vec::from_iter(units))
        }
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}

/// What kind of text this begins, if it is text.
pub fn text_kind(head: &[u8]) -> Option<FileKind> {
    let text = decode_text(head.get(..4096).unwrap_or(head)).to_ascii_lowercase();
    // A few stray bytes pass, for Latin-1 pages and a character cut in two.
    let stray = text.matches(char::REPLACEMENT_CHARACTER).count();
    let is_binary = |c: char| c.is_ascii_control() && !c.is_ascii_whitespace();
    if text.contains(is_binary) || stray * 10 > head.len().min(4096) {
        return None;
    }
    Some(match text.trim_start() {
        text if text.contains("<html") || text.starts_with("<!doctype html") => FileKind::Html,
        text if text.starts_with('<') => FileKind::Xml,
        text if text.starts_with(['{', '[']) => FileKind::Json,
        text if text.starts_with("version https://git-lfs") => FileKind::LfsPointer,
        text if text.contains("createtype") => FileKind::VmdkDescriptor,
        _ => FileKind::Text,
    })
}
