//! The `lvs` and `zfs` stand-ins: the listings that say which volume has a name now, and which
//! snapshots a ZFS volume has.

use anyhow::{Result, bail};

use crate::faults::{self, Health};
use crate::node::Node;
use crate::pve::cfs;
use crate::pve::identity::Identity;
use crate::pve::storage::{Family, Storage};

#[rustfmt::skip]
const LVS_OPTIONS: &[&str] = &[
    "--noheadings", "--separator", ",", "--config", "report/time_format=\"%s\"", "-o", "lv_name,lv_uuid,lv_time",
];
const ZFS_OPTIONS: &[&str] =
    &["list", "-Hp", "-t", "volume", "-d", "1", "-o", "name,guid,creation"];
const ZFS_SNAPSHOT_OPTIONS: &[&str] =
    &["list", "-Hp", "-t", "snapshot", "-d", "2", "-o", "name,guid,creation"];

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
        let uuid = identity.lv_uuid();
        // A volume that stands in for one of a recording has that one's UUID and time.
        let recorded = std::fs::read_to_string(node.path(&format!("var/lib/lvm-recorded/{uuid}")));
        say!("  {name},{}", recorded.unwrap_or_else(|_| format!("{uuid},{}", identity.created)));
    }
    Ok(())
}

pub fn zfs(node: &Node, words: &[String]) -> Result<()> {
    let wants_snapshots = words.iter().any(|word| word == "snapshot");
    let options = if wants_snapshots { ZFS_SNAPSHOT_OPTIONS } else { ZFS_OPTIONS };
    let pool = operand("zfs", options, "POOL", words)?;
    let Some(storage) = reachable(node, &[Family::Zfs], pool)? else {
        bail!("cannot open '{pool}': dataset does not exist");
    };
    if wants_snapshots {
        for volume in storage.images(None) {
            for snapshot in volume.snapshots() {
                say!(
                    "{pool}/{}@{}\t{}\t{}",
                    volume.name,
                    snapshot.name,
                    snapshot.guid,
                    snapshot.created
                );
            }
        }
        return Ok(());
    }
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
