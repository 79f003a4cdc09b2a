//! The `lvs` and `zfs` stand-ins: the one listing of each that says which volume has a name now.
//!
//! A volume's identity comes from its file's inode and birth time. So it outlives a rename and a
//! resize, and a later volume of the same name has another.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, bail};
use sha1::{Digest, Sha1};

use crate::faults::{self, Health};
use crate::node::Node;
use crate::pve::cfs;
use crate::pve::storage::{Family, Storage};

#[rustfmt::skip]
const LVS_OPTIONS: &[&str] = &[
    "--noheadings", "--separator", ",", "--config", "report/time_format=\"%s\"", "-o", "lv_name,lv_uuid,lv_time",
];
const ZFS_OPTIONS: &[&str] =
    &["list", "-Hp", "-t", "volume", "-d", "1", "-o", "name,guid,creation"];

struct Identity {
    digest: [u8; 20],
    /// Seconds since the epoch.
    created: u64,
}

impl Identity {
    /// `None` if the file is gone.
    fn of(path: &Path) -> Result<Option<Self>> {
        let Ok(meta) = path.metadata() else { return Ok(None) };
        let born = meta.created().with_context(|| {
            format!("{} has no birth time; put the sandbox on ext4, XFS or tmpfs", path.display())
        })?;
        let born = born.duration_since(UNIX_EPOCH)?;
        let digest = Sha1::digest(format!("{} {}", meta.ino(), born.as_nanos())).into();
        Ok(Some(Self { digest, created: born.as_secs() }))
    }

    fn lv_uuid(&self) -> String {
        let digits = hex::encode(self.digest);
        [0..6, 6..10, 10..14, 14..18, 18..22, 22..26, 26..32].map(|part| &digits[part]).join("-")
    }

    fn guid(&self) -> u64 {
        self.digest.iter().take(8).fold(0, |number, &byte| number << 8 | u64::from(byte))
    }
}

pub fn lvs(node: &Node, words: &[String]) -> Result<()> {
    let group = operand("lvs", LVS_OPTIONS, "VGNAME", words)?;
    let Some(storage) = reachable(node, &[Family::Lvm, Family::LvmThin], group)? else {
        bail!("  Volume group \"{group}\" not found\n  Cannot process volume group {group}");
    };
    let mut rows = volumes(&storage)?;
    if storage.family == Family::LvmThin {
        let pool = Identity::of(&storage.dir())?;
        rows.extend(pool.map(|identity| (storage.thin_pool().to_owned(), identity)));
        rows.sort_by(|a, b| a.0.cmp(&b.0));
    }
    for (name, identity) in rows {
        say!("  {name},{},{}", identity.lv_uuid(), identity.created);
    }
    Ok(())
}

pub fn zfs(node: &Node, words: &[String]) -> Result<()> {
    let pool = operand("zfs", ZFS_OPTIONS, "POOL", words)?;
    let Some(storage) = reachable(node, &[Family::Zfs], pool)? else {
        bail!("cannot open '{pool}': dataset does not exist");
    };
    for (name, identity) in volumes(&storage)? {
        say!("{pool}/{name}\t{}\t{}", identity.guid(), identity.created);
    }
    Ok(())
}

/// The last word, if the others are exactly `options`.
fn operand<'w>(tool: &str, options: &[&str], name: &str, words: &'w [String]) -> Result<&'w str> {
    match words.split_last() {
        Some((last, given)) if given == options => Ok(last),
        _ => bail!(
            "unknown command '{tool} {}'\nThe sandbox has: {tool} {} {name}",
            words.join(" "),
            options.join(" ")
        ),
    }
}

/// The storage on a volume group or pool, unless it is offline. Blocks while it hangs.
fn reachable<'a>(node: &'a Node, families: &[Family], group: &str) -> Result<Option<Storage<'a>>> {
    let mut storages = Storage::all(node);
    storages.retain(|storage| families.contains(&storage.family) && storage.group() == group);
    for storage in &storages {
        if faults::health_when_responsive(node, storage.id())? == Health::Offline {
            return Ok(None);
        }
    }
    // A config written by hand gets its volumes here.
    cfs::rescan(node)?;
    Ok(storages.into_iter().next())
}

fn volumes(storage: &Storage) -> Result<Vec<(String, Identity)>> {
    let mut rows = Vec::new();
    for volume in storage.images(None) {
        rows.extend(Identity::of(&volume.path())?.map(|identity| (volume.name, identity)));
    }
    rows.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(rows)
}
