//! `qm migrate`: local volumes are copied, the config moves, then the originals are freed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use anyhow::{Result, anyhow, bail};

use super::power;
use crate::faults::{self, Point};
use crate::node::{Node, Vmid};
use crate::pve::args::{self, Args};
use crate::pve::config::{self, Config};
use crate::pve::copier::Image;
use crate::pve::props::{Props, split_list};
use crate::pve::storage::{Family, Storage};
use crate::pve::volume::Volume;
use crate::pve::{cfs, copy, ha, lock, options, task};
use crate::{files, guest, units};

struct Migration<'a> {
    node: &'a Node,
    target: &'a Node,
    args: &'a Args,
    vmid: Vmid,
    running: bool,
}

/// A volume that has to be sent.
struct Local<'a> {
    volume: Volume<'a>,
    /// A running VM's disks are mirrored, which works between any two storages.
    mirrored: bool,
}

fn log(message: impl std::fmt::Display) {
    let now = time::OffsetDateTime::now_utc();
    say!("{} {:02}:{:02}:{:02} {message}", now.date(), now.hour(), now.minute(), now.second());
}

fn transfer_failure(volume: &Volume, how: &str) -> String {
    format!("command 'set -o pipefail && pvesm export {}' failed: {how}", volume.id())
}

pub fn run(node: &Node, args: &Args) -> Result<()> {
    let (vmid, name) = (args.vmid()?, args.required("target")?);
    if name == node.spec.name {
        return Err(args::invalid("target", "target is local node."));
    }
    cfs::check_quorum(node)?;
    let target = node.member(name)?;
    cfs::load(node, vmid)?.check_lock()?;
    let running = guest::pid(node, vmid).is_some();
    match (running, args.flag("online")) {
        (true, false) => bail!("can't migrate running VM without --online"),
        (false, true) => warn!("VM isn't running. Doing offline migration instead."),
        _ => {}
    }
    for entry in
        split_list(args.get("targetstorage").unwrap_or_default()).filter(|entry| *entry != "1")
    {
        let storage = Storage::find(&target, entry.rsplit(':').next().unwrap_or(entry))?;
        storage.check_enabled()?;
        if !storage.holds("images") {
            bail!("storage '{}' does not support vm images", storage.id());
        }
    }
    if ha::intercepts(node, vmid) {
        return task::run(node, "hamigrate", vmid, || {
            say!("Requesting HA migration for VM {vmid} to node {name}");
            files::replace(&ha::migration_request(node, vmid), name)
        });
    }
    task::run(node, "qmigrate", vmid, || {
        let start = Instant::now();
        let outcome = Migration { node, target: &target, args, vmid, running }.work();
        let seconds = start.elapsed().as_secs();
        let duration = format!(
            "(duration {:02}:{:02}:{:02})",
            seconds / 3600,
            seconds / 60 % 60,
            seconds % 60
        );
        if let Err(error) = outcome {
            log(format!("ERROR: migration aborted {duration}: {error:#}"));
            bail!("migration aborted");
        }
        log(format!("migration finished successfully {duration}"));
        Ok(())
    })
}

impl<'a> Migration<'a> {
    fn work(&self) -> Result<()> {
        let Self { node, target, vmid, .. } = *self;
        let _lock = lock::vm(node, vmid)?;
        let mut config = cfs::load(node, vmid)?;
        config.check_lock()?;
        self.check_devices(&config)?;
        log(format!("starting migration of VM {vmid} to node '{}' (127.0.0.1)", target.spec.name));
        let mut locked = config.clone();
        locked.set("lock", "migrate");
        cfs::store(node, vmid, &locked)?;

        node.interrupt_message.set("interrupted by signal");
        let mut sent = Vec::new();
        if let Err(error) = self.send_all(&mut locked, &mut sent) {
            log(format!("ERROR: {error:#}"));
            log("aborting phase 1 - cleanup resources");
            sent.iter().for_each(|(_, copy)| copy.free_or_warn());
            cfs::store(node, vmid, &config)?;
            return Err(error);
        }
        config = locked;
        cfs::store(node, vmid, &config)?;
        cfs::hand_over(node, vmid, target)?;
        guest::end(node, vmid)?;
        sent.iter().for_each(|(original, _)| original.free_or_warn());
        faults::reach(node, Point::Freed)?;
        config.main.remove("lock");
        cfs::store(target, vmid, &config)
    }

    fn check_devices(&self, config: &Config) -> Result<()> {
        let is_local = |(key, value): &(&String, &String)| match options::family(key) {
            "hostpci" | "usb" => !value.contains("mapping=") && !value.contains("spice"),
            "serial" => *value != "socket",
            family => family == "parallel",
        };
        let local: Vec<&str> =
            config.main.iter().filter(is_local).map(|(key, _)| key.as_str()).collect();
        if !local.is_empty() && !self.args.flag("force") {
            bail!("can't migrate VM which uses local devices: {}", local.join(", "));
        }
        Ok(())
    }

    /// Sends the volumes, and points `config` at the copies.
    fn send_all(
        &self,
        config: &mut Config,
        sent: &mut Vec<(Volume<'a>, Volume<'a>)>,
    ) -> Result<()> {
        faults::reach(self.node, Point::Stub)?;
        let locals = self
            .scan(config)
            .map_err(|error| anyhow!("Problem found while scanning volumes - {error:#}"))?;
        self.update_sizes(config, &locals)?;
        if locals.values().any(|local| !local.mirrored) {
            log("copying local disk images");
        }
        for (volid, local) in locals {
            let storage = self.target_storage(&local.volume.storage)?;
            let copy = self.send(&local, &storage).map_err(|error| {
                anyhow!(
                    "storage migration for '{volid}' to storage '{}' failed - {error:#}",
                    storage.id()
                )
            })?;
            log(format!("volume '{volid}' is '{}' on the target", copy.id()));
            let snapshots = config.others.iter_mut().map(|(_, section)| section);
            for section in [&mut config.main, &mut config.pending].into_iter().chain(snapshots) {
                for (key, drive) in
                    config::volumes(section).into_iter().filter(|(_, drive)| drive.head == volid)
                {
                    section.insert(key, Props { head: copy.id(), ..drive }.to_string());
                }
            }
            sent.push((local.volume, copy));
        }
        if self.running {
            log(format!("starting VM {} on remote node '{}'", self.vmid, self.target.spec.name));
            guest::end(self.node, self.vmid)?;
            power::launch(self.target, self.vmid, config).inspect_err(|_| {
                let original = cfs::load(self.node, self.vmid);
                let _ = original.and_then(|config| guest::spawn(self.node, self.vmid, &config));
            })?;
            log("migration status: completed");
        }
        Ok(())
    }

    fn update_sizes(&self, config: &mut Config, locals: &BTreeMap<String, Local>) -> Result<()> {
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

    fn target_storage(&self, source: &Storage) -> Result<Storage<'a>> {
        let entries = || split_list(self.args.get("targetstorage").unwrap_or_default());
        let paired = entries().find_map(|entry| entry.strip_prefix(source.id())?.strip_prefix(':'));
        let mapped =
            paired.or_else(|| entries().find(|entry| !entry.contains(':') && *entry != "1"));
        let storage = Storage::find(
            self.target,
            mapped.filter(|_| !source.is_shared()).unwrap_or(source.id()),
        )?;
        storage.check_enabled()?;
        Ok(storage)
    }

    fn scan(&self, config: &Config) -> Result<BTreeMap<String, Local<'a>>> {
        let (mut locals, mut refusals) = (BTreeMap::new(), Vec::new());
        let sections = [(&config.main, "attached"), (&config.pending, "pending change")];
        let snapshots =
            config.snapshots().map(|(_, section)| (section, "referenced by snapshot(s)"));
        let named = sections.into_iter().chain(snapshots).flat_map(|(section, role)| {
            config::volumes(section).into_iter().map(move |(key, drive)| (key, drive, role))
        });
        let mut seen = BTreeSet::new();
        for (key, drive, role) in named.filter(|(_, drive, _)| seen.insert(drive.head.clone())) {
            let volid = &drive.head;
            if volid.starts_with('/') && drive.get("shared") != Some("1") {
                refusals.push((volid.clone(), "local file/device".to_owned()));
            }
            if !drive.is_volume() {
                continue;
            }
            let volume = Volume::parse(self.node, volid)?;
            self.target_storage(&volume.storage)?;
            if volume.storage.is_shared() {
                continue;
            }
            let generated = drive.is_cloudinit() || key == "tpmstate0";
            log(match key {
                _ if generated => format!("found generated disk '{volid}' (in current VM config)"),
                _ if options::is_unused(&key) => format!("found local disk '{volid}' (unused)"),
                _ => format!("found local disk '{volid}' ({role})"),
            });
            let mirrored =
                self.running && !generated && options::is_drive(&key) && role == "attached";
            refusals.extend(
                self.refusal(config, &drive, &volume, mirrored)
                    .map(|reason| (volid.clone(), reason)),
            );
            locals.insert(volid.clone(), Local { volume, mirrored });
        }
        for (volid, reason) in &refusals {
            log(format!("can't migrate local disk '{volid}': {reason}"));
        }
        if !refusals.is_empty() {
            bail!("can't migrate VM - check log");
        }
        for (volid, local) in &locals {
            if let Some(base) = &local.volume.base {
                bail!(
                    "can't migrate '{volid}' as it's a clone of '{}'",
                    base.rsplit('/').next().unwrap_or(base)
                );
            }
        }
        Ok(locals)
    }

    fn refusal(
        &self,
        config: &Config,
        drive: &Props,
        volume: &Volume,
        mirrored: bool,
    ) -> Option<String> {
        let keeps_snapshots = volume.storage.family == Family::Zfs || volume.format == "qcow2";
        let in_snapshot = !drive.is_cloudinit()
            && config.snapshots().any(|(_, section)| config::attaches(section, &drive.head));
        Some(match volume.owner {
            _ if drive.is_removable() => "local cdrom image".to_owned(),
            Some(owner) if owner != self.vmid => format!("owned by other VM (owner = VM {owner})"),
            _ if in_snapshot && self.running => {
                "online storage migration not possible if non-replicated snapshot exists".to_owned()
            }
            _ if in_snapshot && !keeps_snapshots => "non-migratable snapshot exists".to_owned(),
            _ if volume.has_linked_clones() => "referenced by linked clone(s)".to_owned(),
            _ if mirrored && !self.args.flag("with-local-disks") => {
                "can't live migrate attached local disks without with-local-disks option".to_owned()
            }
            _ => return None,
        })
    }

    fn send(
        &self,
        Local { volume, mirrored }: &Local,
        storage: &Storage<'a>,
    ) -> Result<Volume<'a>> {
        let (from, to, vmid) = (&volume.storage.entry.kind, &storage.entry.kind, self.vmid);
        let format = if storage.supports(&volume.format) { &volume.format } else { "raw" };
        if !mirrored && format != volume.format && from != "btrfs" {
            bail!("unsupported format '{}' for storage type {to}", volume.format);
        }
        let sends_qcow2 = !mirrored && volume.format == "qcow2";
        let crosses_zfs = (volume.storage.family == Family::Zfs) != (storage.family == Family::Zfs);
        if (!mirrored && crosses_zfs) || (sends_qcow2 && from == "btrfs") {
            bail!("cannot migrate from storage type '{from}' to '{to}'");
        }
        if sends_qcow2 && volume.storage.entry.flag("snapshot-as-volume-chain") {
            log("cannot export volumes together with their snapshots in PVE::Storage::DirPlugin");
            bail!(transfer_failure(volume, "exit code 255"));
        }
        if volume.is_base() && storage.family == Family::Lvm {
            bail!("illegal name '{}' - should be 'vm-{vmid}-*'", volume.name);
        }
        let bytes = volume.existing_size()?;
        let stem = volume.name.split('.').next().unwrap_or_default();
        let name = storage.file_name(&stem.replacen("base-", "vm-", 1), format);
        let same = |other: &Volume| other.name.replacen("base-", "vm-", 1) == name;
        let is_free = !storage.images(Some(vmid)).iter().any(same);
        if !is_free && stem.ends_with("-cloudinit") {
            log(format!("file '{}' already exists", storage.image(vmid, &name)?.shown_path()));
            bail!(transfer_failure(volume, "exit code 255"));
        }
        if !is_free && storage.family == Family::Files {
            let path = storage.image(vmid, &name)?.shown_path();
            log(format!("file '{path}' already exists - importing with a different name"));
        }
        // Where disks are files, a base arrives under its own name, and stays writable.
        let as_file = storage.family == Family::Files;
        let name = if as_file { storage.file_name(stem, format) } else { name };
        let copy = storage.allocate(vmid, format, is_free.then_some(&name), bytes)?;
        if as_file {
            copy.set_mode(0o644)?;
        }
        let limit = self.args.number("bwlimit").filter(|limit| *limit > 0);
        let report = |hundredths| {
            log(format!("{} bytes copied", u128::from(bytes) * u128::from(hundredths) / 10_000))
        };
        // The receiving end is cut off with its SSH session, and so frees nothing.
        copy::run(self.node, Image::of(volume), &copy, limit, report)
            .map_err(|error| anyhow!(transfer_failure(volume, &format!("{error:#}"))))?;
        let copy = if volume.is_base() { copy.into_base()? } else { copy };
        log(format!("successfully imported '{}'", copy.id()));
        Ok(copy)
    }
}
