//! vmdk in one file: monolithicSparse and streamOptimized.

use super::{ImageError, SECTOR, View, checked_size, le, used_of_block};

const COMPRESSED: u64 = 1 << 16;
const DIRECTORY_IN_FOOTER: u64 = u64::MAX;
/// A compressed grain begins with its place on the disk and its length.
const GRAIN_MARKER: u64 = 12;

pub fn inspect(view: &View) -> Result<u64, ImageError> {
    let header = view.read(0, SECTOR)?;
    let sectors = |at| le(&header, at, 8).saturating_mul(SECTOR);
    check_descriptor(&view.read(sectors(28), sectors(36).min(32 * SECTOR))?)?;
    let (disk_bytes, grain_bytes, grains_per_table) =
        (sectors(12), sectors(20), le(&header, 44, 4));
    let compressed = le(&header, 8, 4) & COMPRESSED != 0;
    if !(SECTOR..=1 << 30).contains(&grain_bytes) || !(1..=512).contains(&grains_per_table) {
        return Err(ImageError::damaged("its header gives an impossible grain size"));
    }
    checked_size(disk_bytes, || {
        let directory = directory_sector(view, &header)?.saturating_mul(SECTOR);
        let tables = disk_bytes.div_ceil(grain_bytes * grains_per_table);
        let mut last_grain = 0;
        view.table(directory, tables, 4, |table, entry| {
            view.table(le(entry, 0, 4) * SECTOR, grains_per_table, 4, |index, entry| {
                let offset = le(entry, 0, 4) * SECTOR;
                // Sector 1 stands for a grain of zeros.
                if offset == SECTOR {
                    return Ok(());
                }
                last_grain = last_grain.max(offset);
                let grain = table * grains_per_table + index;
                let plain = used_of_block(grain, grain_bytes, disk_bytes);
                view.require(offset, if compressed { GRAIN_MARKER } else { plain })
            })
        })?;
        if compressed && last_grain != 0 {
            let marker = view.read(last_grain, GRAIN_MARKER)?;
            view.require(last_grain + GRAIN_MARKER, le(&marker, 8, 4))?;
        }
        Ok(())
    })
}

fn directory_sector(view: &View, header: &[u8]) -> Result<u64, ImageError> {
    if le(header, 56, 8) != DIRECTORY_IN_FOOTER {
        return Ok(le(header, 56, 8));
    }
    // The footer is a second header, followed by a sector that ends the stream.
    let footer = view.last(2 * SECTOR)?;
    if !footer.starts_with(b"KDMV") {
        return Err(ImageError::Truncated("its vmdk footer is missing".into()));
    }
    Ok(le(&footer, 56, 8))
}

fn check_descriptor(descriptor: &[u8]) -> Result<(), ImageError> {
    let text = String::from_utf8_lossy(descriptor).to_ascii_lowercase();
    let value = |key: &str| {
        let mut pairs = text.lines().filter_map(|line| line.split_once('='));
        Some(pairs.find(|(name, _)| name.trim() == key)?.1.trim().trim_matches('"'))
    };
    if value("parentfilenamehint").is_some()
        || value("parentcid").is_some_and(|id| id != "ffffffff")
    {
        Err(ImageError::Dependent("a parent disk"))
    } else if value("encryption.keysafe").is_some() {
        Err(ImageError::Encrypted)
    } else if !matches!(value("createtype"), Some("monolithicsparse" | "streamoptimized")) {
        Err(ImageError::Dependent("the other files of a split vmdk"))
    } else {
        Ok(())
    }
}
