//! VHD. A dynamic one begins with a copy of its footer; a fixed one has only the footer.

use super::{ImageError, SECTOR, View, be, checked_size, used_of_block};

const MAGIC: &[u8] = b"conectix";
const FIXED: u64 = 2;
const DYNAMIC: u64 = 3;
const DIFFERENCING: u64 = 4;
const UNALLOCATED: u64 = 0xffff_ffff;
const LARGEST_GEOMETRY: u64 = 65535 * 16 * 255 * SECTOR;

/// The disk's size, if `sector` is the footer of a fixed VHD.
pub fn fixed_size(sector: &[u8]) -> Option<u64> {
    (sector.starts_with(MAGIC) && be(sector, 60, 4) == FIXED).then(|| be(sector, 48, 8))
}

pub fn inspect(view: &View) -> Result<u64, ImageError> {
    let footer = view.read(0, SECTOR)?;
    match be(&footer, 60, 4) {
        DYNAMIC => {}
        DIFFERENCING => return Err(ImageError::Dependent("a parent disk")),
        other => return Err(ImageError::damaged(format!("its header gives VHD type {other}"))),
    }
    // Virtual PC, and QEMU in imitation, size a disk by its geometry.
    let geometry = be(&footer, 56, 2) * be(&footer, 58, 1) * be(&footer, 59, 1) * SECTOR;
    let by_geometry =
        matches!(footer.get(28..32), Some(b"vpc " | b"qemu")) && geometry != LARGEST_GEOMETRY;
    let disk_bytes = if by_geometry { geometry } else { be(&footer, 48, 8) };
    checked_size(disk_bytes, || {
        let header = view.read(be(&footer, 16, 8), 2 * SECTOR)?;
        if !header.starts_with(b"cxsparse") {
            return Err(ImageError::damaged("its VHD block table is missing"));
        }
        let block = be(&header, 32, 4);
        let bitmap = (block / SECTOR).div_ceil(8).next_multiple_of(SECTOR);
        view.table(be(&header, 16, 8), be(&header, 28, 4), 4, |index, entry| {
            let used = used_of_block(index, block, disk_bytes);
            match be(entry, 0, 4) {
                UNALLOCATED => Ok(()),
                sector => view.require(sector * SECTOR + bitmap, used),
            }
        })?;
        if !view.last(SECTOR)?.starts_with(MAGIC) {
            return Err(ImageError::Truncated("its VHD footer is missing".into()));
        }
        Ok(())
    })
}
