//! Raw data, where only a partition table or a VHD footer can tell that some is missing.

use super::{ImageError, SECTOR, View, checked_size, le, vhd};

const GPT_PROTECTIVE: u64 = 0xee;

pub fn is_partitioned(head: &[u8]) -> bool {
    mbr_partitions(head).next().is_some()
}

fn mbr_partitions(head: &[u8]) -> impl Iterator<Item = &[u8]> {
    // A file system's boot sector has the same signature, with code or text in the table's place.
    let is_table = |table: &&[u8]| {
        le(head, 510, 2) == 0xaa55 && table.chunks(16).all(|entry| matches!(entry, [0 | 0x80, ..]))
    };
    let table = head.get(446..510).filter(is_table).unwrap_or_default();
    table.chunks(16).filter(|entry| le(entry, 4, 1) != 0)
}

pub fn inspect(view: &View) -> Result<u64, ImageError> {
    let length = view.length()?;
    // A footer adds one sector to a round size, so with any other length the end need not be read.
    let may_have_footer = length.is_multiple_of(SECTOR) && !length.is_multiple_of(4096);
    let footer = match view.last(SECTOR) {
        Err(ImageError::Unread) if !may_have_footer => None,
        last => vhd::fixed_size(&last?),
    };
    if let Some(disk_bytes) = footer {
        view.require(disk_bytes, SECTOR)?;
    }
    checked_size(footer.unwrap_or(length), || {
        for entry in mbr_partitions(&view.read(0, SECTOR)?) {
            match le(entry, 4, 1) {
                GPT_PROTECTIVE => check_gpt(view)?,
                _ => view.require(le(entry, 8, 4) * SECTOR, le(entry, 12, 4) * SECTOR)?,
            }
        }
        Ok(())
    })
}

/// Asks only for the partitions: images are often trimmed of the table's copy at the disk's end.
fn check_gpt(view: &View) -> Result<(), ImageError> {
    let header = view.read(SECTOR, SECTOR)?;
    if !header.starts_with(b"EFI PART") || le(&header, 84, 4) != 128 {
        return Ok(());
    }
    let table = le(&header, 72, 8).saturating_mul(SECTOR);
    view.table(table, le(&header, 80, 4).min(1024), 128, |_, entry| match le(entry, 0, 8) {
        0 => Ok(()),
        _ => view.require(le(entry, 40, 8).saturating_mul(SECTOR), SECTOR),
    })
}
