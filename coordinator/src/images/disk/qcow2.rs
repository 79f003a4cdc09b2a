//! qcow2, versions 2 and 3.

use super::{Flaw, Header, SECTOR, View, be, used_of_block};

const CORRUPT: u64 = 1 << 1;
const EXTERNAL_DATA: u64 = 1 << 2;
const SUBCLUSTERS: u64 = 1 << 4;

const OFFSET: u64 = 0x00ff_ffff_ffff_fe00;
const COMPRESSED: u64 = 1 << 62;
const READS_AS_ZERO: u64 = 1;

pub struct Qcow2 {
    disk_bytes: u64,
    cluster_bits: u64,
    subclusters: bool,
    l1_offset: u64,
    l1_entries: u64,
    refcounts_offset: u64,
    refcounts_clusters: u64,
}

impl Header for Qcow2 {
    fn read(view: &View) -> Result<Self, Flaw> {
        let header = view.read(0, 104)?;
        let features = match be(&header, 4, 4) {
            2 => 0,
            3 => be(&header, 72, 8),
            _ => return Err(Flaw::Unsupported("a qcow image of a version other than 2 or 3")),
        };
        let cluster_bits = be(&header, 20, 4);
        if be(&header, 8, 8) != 0 {
            Err(Flaw::Dependent("a backing file"))
        } else if features & EXTERNAL_DATA != 0 {
            Err(Flaw::Dependent("an external data file"))
        } else if be(&header, 32, 4) != 0 {
            Err(Flaw::Encrypted)
        } else if features & CORRUPT != 0 {
            Err(Flaw::damaged("QEMU has marked it corrupt"))
        } else if !(9..=21).contains(&cluster_bits) {
            Err(Flaw::damaged(format!("its header gives clusters of 2^{cluster_bits} bytes")))
        } else {
            Ok(Self {
                disk_bytes: be(&header, 24, 8),
                cluster_bits,
                subclusters: features & SUBCLUSTERS != 0,
                l1_entries: be(&header, 36, 4),
                l1_offset: be(&header, 40, 8),
                refcounts_offset: be(&header, 48, 8),
                refcounts_clusters: be(&header, 56, 4),
            })
        }
    }

    fn disk_bytes(&self) -> u64 {
        self.disk_bytes
    }

    fn check_whole(&self, view: &View) -> Result<(), Flaw> {
        let cluster = 1_u64 << self.cluster_bits;
        let refcount_blocks = self.refcounts_clusters * cluster / 8;
        view.table(self.refcounts_offset, refcount_blocks, 8, |_, entry| {
            view.holds(be(entry, 0, 8) & OFFSET, cluster)
        })?;
        // All of the first level before any of the second, which a file's head seldom holds.
        view.table(self.l1_offset, self.l1_entries, 8, |_, entry| {
            view.holds(be(entry, 0, 8) & OFFSET, cluster)
        })?;
        let width = if self.subclusters { 16 } else { 8 };
        let per_table = cluster / width as u64;
        view.table(self.l1_offset, self.l1_entries, 8, |table, entry| {
            match be(entry, 0, 8) & OFFSET {
                0 => Ok(()),
                offset => view.table(offset, per_table, width, |index, entry| {
                    let (offset, bytes) = self.extent(table * per_table + index, entry);
                    view.holds(offset, bytes)
                }),
            }
        })
    }
}

impl Qcow2 {
    /// The offset and length of what the file must hold for one cluster of the disk.
    fn extent(&self, index: u64, entry: &[u8]) -> (u64, u64) {
        let cluster = 1_u64 << self.cluster_bits;
        let word = be(entry, 0, 8);
        if word & COMPRESSED != 0 {
            // Its length is given in sectors, of which the last may be short.
            let offset_bits = 70 - self.cluster_bits;
            let offset = word & ((1 << offset_bits) - 1);
            let further_sectors = (word & (COMPRESSED - 1)) >> offset_bits;
            return (offset.max((offset / SECTOR + further_sectors) * SECTOR), 1);
        }
        let stored = if self.subclusters {
            u64::from(u64::BITS - be(entry, 12, 4).leading_zeros()) * (cluster / 32)
        } else if word & READS_AS_ZERO != 0 {
            0
        } else {
            cluster
        };
        (word & OFFSET, stored.min(used_of_block(index, cluster, self.disk_bytes)))
    }
}
