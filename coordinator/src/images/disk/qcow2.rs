//! qcow2, versions 2 and 3.

use super::{ImageError, SECTOR, View, be, checked_size, used_of_block};

const CORRUPT: u64 = 1 << 1;
const EXTERNAL_DATA: u64 = 1 << 2;
const SUBCLUSTERS: u64 = 1 << 4;

const OFFSET: u64 = 0x00ff_ffff_ffff_fe00;
const COMPRESSED: u64 = 1 << 62;
const READS_AS_ZERO: u64 = 1;

pub fn inspect(view: &View) -> Result<u64, ImageError> {
    let header = view.read(0, 104)?;
    let features = match be(&header, 4, 4) {
        2 => 0,
        3 => be(&header, 72, 8),
        _ => return Err(ImageError::Unsupported("a qcow image of a version other than 2 or 3")),
    };
    let (cluster_bits, disk_bytes) = (be(&header, 20, 4), be(&header, 24, 8));
    if be(&header, 8, 8) != 0 {
        return Err(ImageError::Dependent("a backing file"));
    } else if features & EXTERNAL_DATA != 0 {
        return Err(ImageError::Dependent("an external data file"));
    } else if be(&header, 32, 4) != 0 {
        return Err(ImageError::Encrypted);
    } else if features & CORRUPT != 0 {
        return Err(ImageError::damaged("QEMU has marked it corrupt"));
    } else if !(9..=21).contains(&cluster_bits) {
        let why = format!("its header gives clusters of 2^{cluster_bits} bytes");
        return Err(ImageError::damaged(why));
    }
    let (cluster, subclusters) = (1_u64 << cluster_bits, features & SUBCLUSTERS != 0);
    let (l1_entries, l1_offset) = (be(&header, 36, 4), be(&header, 40, 8));
    let (refcounts_offset, refcounts_clusters) = (be(&header, 48, 8), be(&header, 56, 4));

    let require_table = |_, entry: &[u8]| view.require(be(entry, 0, 8) & OFFSET, cluster);
    let require_cluster = |index, entry: &[u8]| {
        let word = be(entry, 0, 8);
        if word & COMPRESSED != 0 {
            // Its length is given in sectors, of which the last may be short.
            let offset_bits = 70 - cluster_bits;
            let offset = word & ((1 << offset_bits) - 1);
            let further_sectors = (word & (COMPRESSED - 1)) >> offset_bits;
            return view.require(offset.max((offset / SECTOR + further_sectors) * SECTOR), 1);
        }
        let stored = if subclusters {
            u64::from(u64::BITS - be(entry, 12, 4).leading_zeros()) * (cluster / 32)
        } else if word & READS_AS_ZERO != 0 {
            0
        } else {
            cluster
        };
        view.require(word & OFFSET, stored.min(used_of_block(index, cluster, disk_bytes)))
    };
    checked_size(disk_bytes, || {
        view.table(refcounts_offset, refcounts_clusters * cluster / 8, 8, require_table)?;
        // All of the first level before any of the second, which a file's head seldom holds.
        view.table(l1_offset, l1_entries, 8, require_table)?;
        let width = if subclusters { 16 } else { 8 };
        let per_table = cluster / width as u64;
        view.table(l1_offset, l1_entries, 8, |table, entry| match be(entry, 0, 8) & OFFSET {
            0 => Ok(()),
            offset => view.table(offset, per_table, width, |index, entry| {
                require_cluster(table * per_table + index, entry)
            }),
        })
    })
}
