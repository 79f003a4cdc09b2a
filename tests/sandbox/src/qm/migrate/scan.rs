//! Which volumes a migration has to send, and which it refuses.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};

use super::{Migration, log};
use crate::pve::config::{self, Config};
use crate::pve::options;
use crate::pve::props::Props;
use crate::pve::storage::Family;
use crate::pve::volume::Volume;
use crate::units;

/// A volume that has to be sent.
pub struct Local<'a> {
    pub volume: Volume<'a>,
    /// A running VM's disks are mirrored, which works between any two storages.
    pub mirrored: bool,
    /// A job keeps a replica on the target, and after the migration the source's volume is one.
    pub replicated: bool,
}

/// The local volumes by id.
pub type Locals<'a> = BTreeMap<String, Local<'a>>;

impl<'a> Migration<'a> {
    pub(super) fn scan(&self, config: &Config) -> Result<Locals<'a>> {
        let (mut locals, mut found, mut refusals) =
            (Locals::new(), BTreeMap::new(), BTreeMap::new());
        let sections = [(&config.main, "attached"), (&config.pending, "pending change")];
        let snapshots =
            config.snapshots().map(|(_, section)| (section, "referenced by snapshot(s)"));
        let named = sections.into_iter().chain(snapshots).flat_map(|(section, role)| {
            config::volumes(section).into_iter().map(move |(key, drive)| (key, drive, role))
        });
        let (mut seen, replicas) = (BTreeSet::new(), self.replicated_volumes(config));
        for (key, drive, role) in named.filter(|(_, drive, _)| seen.insert(drive.head.clone())) {
            let volid = &drive.head;
            if volid.starts_with('/') && drive.get("shared") != Some("1") {
                refusals.insert(volid.clone(), "local file/device".to_owned());
            }
            if !drive.is_volume() {
                continue;
            }
            let volume = Volume::parse(self.node, volid)?;
            if volume.storage.is_shared() {
                continue;
            }
            let generated = drive.is_cloudinit() || key == "tpmstate0";
            let replicated = replicas.contains(volid);
            let kind = if replicated { "local, replicated" } else { "local" };
            let line = match key {
                _ if generated => format!("found generated disk '{volid}' (in current VM config)"),
                _ if options::is_unused(&key) => format!("found {kind} disk '{volid}' (unused)"),
                _ => format!("found {kind} disk '{volid}' ({role})"),
            };
            found.insert(volid.clone(), line);
            let mirrored =
                self.running && !generated && options::is_drive(&key) && role == "attached";
            let local = Local { volume, mirrored, replicated };
            let refusal = self.refusal(config, &drive, &local);
            refusals.extend(refusal.map(|reason| (volid.clone(), reason)));
            locals.insert(volid.clone(), local);
        }
        found.values().for_each(log);
        for (volid, reason) in &refusals {
            log(format!("can't migrate local disk '{volid}': {reason}"));
        }
        if seen.contains("cdrom") {
            log("can't migrate local cdrom drive");
        }
        if !refusals.is_empty() || seen.contains("cdrom") {
            bail!("can't migrate VM - check log");
        }
        for (volid, local) in &locals {
            if let Some(base) = &local.volume.base {
                bail!(
                    "can't migrate '{volid}' as it's a clone of '{}' at /usr/share/perl5/PVE/QemuMigrate.pm line 586.",
                    base.rsplit('/').next().unwrap_or(base)
                );
            }
        }
        Ok(locals)
    }

    fn refusal(&self, config: &Config, drive: &Props, local: &Local) -> Option<String> {
        let Local { ref volume, mirrored, replicated } = *local;
        let keeps_snapshots = volume.storage.family == Family::Zfs || volume.format == "qcow2";
        let in_snapshot = !drive.is_cloudinit()
            && config.snapshots().any(|(_, section)| config::attaches(section, &drive.head));
        Some(match volume.owner {
            _ if mirrored && !self.args.flag("with-local-disks") => {
                "can't live migrate attached local disks without with-local-disks option".to_owned()
            }
            _ if drive.is_removable() => "local cdrom image".to_owned(),
            Some(owner) if owner != self.vmid => format!("owned by other VM (owner = VM {owner})"),
            _ if in_snapshot && self.running && !replicated => {
                "online storage migration not possible if non-replicated snapshot exists".to_owned()
            }
            _ if in_snapshot && !keeps_snapshots => "non-migratable snapshot exists".to_owned(),
            _ if volume.has_linked_clones() => "referenced by linked clone(s)".to_owned(),
            _ => return None,
        })
    }
}

pub fn update_sizes(config: &mut Config, locals: &Locals) -> Result<()> {
    for (key, mut drive) in config::drives(&config.main) {
        let Some(local) = locals.get(&drive.head).filter(|_| options::is_disk(&key)) else {
            continue;
        };
        let (old, new) = (drive.size().unwrap_or(0), local.volume.existing_size()?);
        if old != new {
            let [volid, from, to] =
                [drive.head.clone(), units::format_size(old), units::format_size(new)];
            log(format!("drive '{key}': size of disk '{volid}' updated from {from} to {to}"));
            drive.set_size(new);
            config.set(&key, drive);
        }
    }
    Ok(())
}
