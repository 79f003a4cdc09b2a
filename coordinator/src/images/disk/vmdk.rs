//! vmdk in one file: monolithicSparse and streamOptimized.

use super::{Flaw, Header, SECTOR, View, le, used_of_block};

const COMPRESSED: u64 = 1 << 16;
const DIRECTORY_IN_FOOTER: u64 = u64::MAX;
/// A compressed grain begins with its place on the disk and its length.
const GRAIN_MARKER: u64 = 12;

pub struct Vmdk {
    disk_bytes: u64,
    grain_bytes: u64,
    grains_per_table: u64,
    directory_sector: u64,
    compressed: bool,
}

impl Header for Vmdk {
    fn read(view: &View) -> Result<Self, Flaw> {
        let header = view.read(0, SECTOR)?;
        let sectors = |at| le(&header, at, 8).saturating_mul(SECTOR);
        check_descriptor(&view.read(sectors(28), sectors(36).min(32 * SECTOR))?)?;
        let vmdk = Self {
            disk_bytes: sectors(12),
            grain_bytes: sectors(20),
            grains_per_table: le(&header, 44, 4),
            directory_sector: le(&header, 56, 8),
            compressed: le(&header, 8, 4) & COMPRESSED != 0,
        };
        if !(SECTOR..=1 << 30).contains(&vmdk.grain_bytes)
            || !(1..=512).contains(&vmdk.grains_per_table)
        {
            return Err(Flaw::damaged("its header gives an impossible grain size"));
        }
        Ok(vmdk)
    }

    fn disk_bytes(&self) -> u64 {
        self.disk_bytes
    }

    fn check_whole(&self, view: &View) -> Result<(), Flaw> {
        let directory = self.directory(view)?.saturating_mul(SECTOR);
        let tables = self.disk_bytes.div_ceil(self.grain_bytes * self.grains_per_table);
        let mut last_grain = 0;
        view.table(directory, tables, 4, |table, entry| {
            view.table(le(entry, 0, 4) * SECTOR, self.grains_per_table, 4, |index, entry| {
                let offset = le(entry, 0, 4) * SECTOR;
                // Sector 1 stands for a grain of zeros.
                if offset == SECTOR {
                    return Ok(());
                }
                last_grain = last_grain.max(offset);
                let grain = table * self.grains_per_table + index;
                let plain = used_of_block(grain, self.grain_bytes, self.disk_bytes);
                view.holds(offset, if self.compressed { GRAIN_MARKER } else { plain })
            })
        })?;
        if self.compressed && last_grain != 0 {
            let marker = view.read(last_grain, GRAIN_MARKER)?;
            view.holds(last_grain + GRAIN_MARKER, le(&marker, 8, 4))?;
        }
        Ok(())
    }
}

impl Vmdk {
    fn directory(&self, view: &View) -> Result<u64, Flaw> {
        if self.directory_sector != DIRECTORY_IN_FOOTER {
            return Ok(self.directory_sector);
        }
        // The footer is a second header, followed by a sector that ends the stream.
        let footer = view.last(2 * SECTOR)?;
        if !footer.starts_with(b"KDMV") {
            return Err(Flaw::Truncated("its vmdk footer is missing".into()));
        }
        Ok(le(&footer, 56, 8))
    }
}

fn check_descriptor(descriptor: &[u8]) -> Result<(), Flaw> {
    let text = String::from_utf8_lossy(descriptor).to_ascii_lowercase();
    let value = |key: &str| {
        let (_, value) = text
            .lines()
            .filter_map(|line| line.split_once('='))
            .find(|(name, _)| name.trim() == key)?;
        Some(value.trim().trim_matches('"'))
    };
    if value("parentfilenamehint").is_some()
        || value("parentcid").is_some_and(|id| id != "ffffffff")
    {
        Err(Flaw::Dependent("a parent disk"))
    } else if value("encryption.keysafe").is_some() {
        Err(Flaw::Encrypted)
    } else if !matches!(value("createtype"), Some("monolithicsparse" | "streamoptimized")) {
        Err(Flaw::Dependent("the other files of a split vmdk"))
    } else {
        Ok(())
    }
}
