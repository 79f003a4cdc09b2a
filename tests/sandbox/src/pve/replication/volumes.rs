//! Which of a guest's volumes a job sends, and what that forbids.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail};

use super::{SNAPSHOT_PREFIX, jobs_of};
use crate::node::{Node, Vmid};
use crate::pve::config::{self, Config, Section};
use crate::pve::options;
use crate::pve::storage::Storage;
use crate::pve::volume::Volume;

/// The guest's own local volumes, sorted, or for each the reason why it cannot be sent. Unused
/// volumes and those of snapshots count; CD drives and the cloud-init drive do not.
fn scan<'a>(node: &'a Node, vmid: Vmid, config: &Config, all: bool) -> Vec<Result<Volume<'a>>> {
    let snapshots = config.snapshots().map(|(_, section)| section);
    let named = [&config.main, &config.pending].into_iter().chain(snapshots);
    let drives: BTreeMap<_, _> = named
        .flat_map(config::volumes)
        .filter(|(_, drive)| !drive.is_cdrom() && (all || drive.get("replicate") != Some("0")))
        .map(|(_, drive)| (drive.head.clone(), drive))
        .collect();
    let judge = |volid: &String| match Volume::parse(node, volid) {
        _ if volid.starts_with('/') => {
            Some(Err(anyhow!("unable to replicate local file/device '{volid}'")))
        }
        Ok(volume) if volume.storage.is_shared() || volume.owner != Some(vmid) => None,
        Ok(volume) if !volume.storage.can_replicate() => {
            Some(Err(anyhow!("missing replicate feature on volume '{volid}'")))
        }
        other => Some(other),
    };
    drives.keys().filter_map(judge).collect()
}

/// What a job has to send. One volume that cannot be sent fails it.
pub fn wanted<'a>(node: &'a Node, vmid: Vmid, config: &Config) -> Result<Vec<Volume<'a>>> {
    scan(node, vmid, config, false).into_iter().collect()
}

/// As [`wanted`], leaving out those that cannot be sent.
pub fn sendable<'a>(node: &'a Node, vmid: Vmid, config: &Config) -> Vec<Volume<'a>> {
    scan(node, vmid, config, false).into_iter().flatten().collect()
}

/// As [`sendable`], with those that have `replicate=0`.
pub fn on_zfs<'a>(node: &'a Node, vmid: Vmid, config: &Config) -> Vec<Volume<'a>> {
    scan(node, vmid, config, true).into_iter().flatten().collect()
}

/// Deletes the snapshots whose names start with `prefix`, other than `kept`.
pub fn prune(volume: &Volume, prefix: &str, kept: Option<&str>, log: &dyn Fn(&str)) -> Result<()> {
    for snapshot in volume.snapshots() {
        if snapshot.name.starts_with(prefix) && Some(snapshot.name.as_str()) != kept {
            log(&format!(
                "delete stale replication snapshot '{}' on {}",
                snapshot.name,
                volume.id()
            ));
            volume.delete_snapshot(&snapshot.name)?;
        }
    }
    Ok(())
}

/// Checks the drives of a `qm set`, whether they are new or only get other options.
pub fn check_additions(node: &Node, vmid: Vmid, wanted: &Section) -> Result<()> {
    if jobs_of(node, vmid).is_empty() {
        return Ok(());
    }
    for (key, drive) in config::drives(wanted) {
        let is_exempt = drive.is_cdrom()
            || drive.get("replicate") == Some("0")
            || drive.head.ends_with(":cloudinit");
        if !options::is_drive(&key) || is_exempt {
            continue;
        }
        let Some((id, _)) = drive.head.split_once(':').filter(|_| drive.is_volume()) else {
            bail!("cannot add non-managed/pass-through volume to a replicated VM");
        };
        let storage = Storage::find(node, id)?;
        if !storage.can_replicate() && !storage.is_shared() {
            bail!("cannot add non-replicatable volume to a replicated VM");
        }
    }
    Ok(())
}

/// A job with no snapshot of its own on a volume may need the guest's to go on from.
pub fn check_not_a_base(node: &Node, vmid: Vmid, config: &Config, name: &str) -> Result<()> {
    let (snapshot, mut volumes) = (config.snapshot(name)?, sendable(node, vmid, config));
    volumes.retain(|volume| config::attaches(snapshot, &volume.id()));
    for job in jobs_of(node, vmid) {
        let has_own = |volume: &Volume| {
            volume.snapshots().iter().any(|it| it.name.starts_with(&job.snapshot_prefix()))
        };
        if !volumes.iter().all(has_own) {
            let id = job.id();
            bail!("snapshot '{name}' needed by replication job '{id}' - run replication first");
        }
    }
    Ok(())
}

/// Deletes the jobs' snapshots that are younger than the one to go back to.
pub fn clear_for_rollback(node: &Node, vmid: Vmid, config: &Config, name: &str) -> Result<()> {
    let mut removed = false;
    for volume in on_zfs(node, vmid, config) {
        let younger = volume.snapshots().into_iter().skip_while(|it| it.name != name);
        for snapshot in younger.filter(|it| it.name.starts_with(SNAPSHOT_PREFIX)) {
            warn!("WARN: removing replication snapshot '{}@{}'", volume.id(), snapshot.name);
            volume.delete_snapshot(&snapshot.name)?;
            removed = true;
        }
    }
    if removed {
        warn!("WARN: you shouldn't remove '{name}' before running the next replication!");
    }
    Ok(())
}
