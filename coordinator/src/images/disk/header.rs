//! What the readers of all formats share.

use crate::images::error::ImageError;

pub const SECTOR: u64 = 512;

/// Checks a header's disk size and rounds it up to sectors. Tables that cannot be read yet pass.
pub fn checked_size(
    bytes: u64,
    check_tables: impl FnOnce() -> Result<(), ImageError>,
) -> Result<u64, ImageError> {
    if bytes == 0 || bytes > 1 << 62 {
        return Err(ImageError::damaged(format!("its header gives a disk of {bytes} bytes")));
    }
    match check_tables() {
        Ok(()) | Err(ImageError::Unread) => Ok(bytes.next_multiple_of(SECTOR)),
        Err(error) => Err(error),
    }
}

/// The big-endian number of `width` bytes at `at`; zero past the end.
pub fn be(bytes: &[u8], at: usize, width: usize) -> u64 {
    let field = bytes.get(at..at + width).unwrap_or_default();
    field.iter().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

/// The little-endian number of `width` bytes at `at`; zero past the end.
pub fn le(bytes: &[u8], at: usize, width: usize) -> u64 {
    let field = bytes.get(at..at + width).unwrap_or_default();
    field.iter().rfold(0, |number, byte| number << 8 | u64::from(*byte))
}

/// How much of block number `index` lies within a disk. Writers may leave the rest out.
pub fn used_of_block(index: u64, block_bytes: u64, disk_bytes: u64) -> u64 {
    disk_bytes.saturating_sub(index.saturating_mul(block_bytes)).min(block_bytes)
}
