//! VHD. A dynamic one begins with a copy of its footer; a fixed one has only the footer.

use super::{Flaw, Header, SECTOR, View, be, used_of_block};

const MAGIC: &[u8] = b"conectix";
const FIXED: u64 = 2;
const DYNAMIC: u64 = 3;
const DIFFERENCING: u64 = 4;
const UNALLOCATED: u64 = 0xffff_ffff;
const LARGEST_GEOMETRY: u64 = 65535 * 16 * 255 * SECTOR;

pub struct Vhd {
    disk_bytes: u64,
    header_offset: u64,
}

/// The disk's size, if `sector` is the footer of a fixed VHD.
pub fn fixed_size(sector: &[u8]) -> Option<u64> {
    (sector.starts_with(MAGIC) && be(sector, 60, 4) == FIXED).then(|| be(sector, 48, 8))
}

impl Header for Vhd {
    fn read(view: &View) -> Result<Self, Flaw> {
        let footer = view.read(0, SECTOR)?;
        match be(&footer, 60, 4) {
            DYNAMIC => {}
            DIFFERENCING => return Err(Flaw::Dependent("a parent disk")),
            other => return Err(Flaw::damaged(format!("its header gives VHD type {other}"))),
        }
        // Virtual PC, and QEMU in imitation, size a disk by its geometry.
        let geometry = be(&footer, 56, 2) * be(&footer, 58, 1) * be(&footer, 59, 1) * SECTOR;
        let by_geometry =
            matches!(footer.get(28..32), Some(b"vpc " | b"qemu")) && geometry != LARGEST_GEOMETRY;
        let disk_bytes = if by_geometry { geometry } else { be(&footer, 48, 8) };
        Ok(Self { disk_bytes, header_offset: be(&footer, 16, 8) })
    }

    fn disk_bytes(&self) -> u64 {
        self.disk_bytes
    }

    fn check_whole(&self, view: &View) -> Result<(), Flaw> {
        let header = view.read(self.header_offset, 2 * SECTOR)?;
        if !header.starts_with(b"cxsparse") {
            return Err(Flaw::damaged("its VHD block table is missing"));
        }
        let block = be(&header, 32, 4);
        let bitmap = (block / SECTOR).div_ceil(8).next_multiple_of(SECTOR);
        view.table(be(&header, 16, 8), be(&header, 28, 4), 4, |index, entry| {
            match be(entry, 0, 4) {
                UNALLOCATED => Ok(()),
                sector => view
                    .holds(sector * SECTOR + bitmap, used_of_block(index, block, self.disk_bytes)),
            }
        })?;
        if !view.last(SECTOR)?.starts_with(MAGIC) {
            return Err(Flaw::Truncated("its VHD footer is missing".into()));
        }
        Ok(())
    }
}
