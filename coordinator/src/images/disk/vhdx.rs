//! VHDX.

use super::{ImageError, View, checked_size, le, used_of_block};

const REGION_TABLE: u64 = 192 * 1024;
const TABLE_BYTES: u64 = 64 * 1024;
const MIB: u64 = 1 << 20;

// Regions and metadata items, by the first field of their GUIDs.
const BLOCK_TABLE: u64 = 0x2dc2_7766;
const METADATA: u64 = 0x8b7c_a206;
const FILE_PARAMETERS: u64 = 0xcaa1_6737;
const DISK_SIZE: u64 = 0x2fa5_4224;
const SECTOR_SIZE: u64 = 0x8141_bf1d;

const HAS_PARENT: u64 = 1 << 1;
const FULLY_PRESENT: u64 = 6;

/// Both of the format's directories list entries of 32 bytes that begin with a GUID.
fn find(directory: &[u8], first: usize, id: u64) -> Result<&[u8], ImageError> {
    let mut entries = directory.get(first..).unwrap_or_default().chunks(32);
    let entry = entries.find(|entry| le(entry, 0, 4) == id);
    entry.ok_or_else(|| ImageError::damaged("its VHDX metadata is incomplete"))
}

pub fn inspect(view: &View) -> Result<u64, ImageError> {
    let regions = view.read(REGION_TABLE, TABLE_BYTES)?;
    let table = find(&regions, 16, BLOCK_TABLE)?;
    let region = find(&regions, 16, METADATA)?;
    let metadata = le(region, 16, 8);
    view.require(metadata, le(region, 24, 4))?;
    let items = view.read(metadata, TABLE_BYTES)?;
    let item =
        |id, bytes| view.read(metadata.saturating_add(le(find(&items, 32, id)?, 16, 4)), bytes);
    let parameters = item(FILE_PARAMETERS, 8)?;
    if le(&parameters, 4, 4) & HAS_PARENT != 0 {
        return Err(ImageError::Dependent("a parent disk"));
    }
    let (disk_bytes, block_bytes) = (le(&item(DISK_SIZE, 8)?, 0, 8), le(&parameters, 0, 4));
    let sector_bytes = le(&item(SECTOR_SIZE, 4)?, 0, 4);
    if !(MIB..=256 * MIB).contains(&block_bytes) {
        return Err(ImageError::damaged("its header gives an impossible block size"));
    }
    if sector_bytes != 512 {
        return Err(ImageError::Unsupported("a VHDX whose sectors are not 512 bytes"));
    }
    checked_size(disk_bytes, || {
        // After every so many blocks comes an entry for a bitmap, which only a child disk fills.
        let period = (sector_bytes << 23) / block_bytes + 1;
        view.table(le(table, 16, 8), le(table, 24, 4) / 8, 8, |index, entry| {
            let entry = le(entry, 0, 8);
            if entry & 7 != FULLY_PRESENT {
                return Ok(());
            }
            let used = used_of_block(index - index / period, block_bytes, disk_bytes);
            view.require(entry - entry % MIB, used)
        })
    })
}
