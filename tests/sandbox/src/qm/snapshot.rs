//! `qm snapshot`, `delsnapshot`, `rollback` and `listsnapshot`. Each that changes something writes
//! a `lock:` line and lets go of the flock while it works on the volumes.
//!
//! A snapshot is its config section and its state volume. It keeps no disk data.

use anyhow::{Context, Result, bail};

use super::power;
use crate::faults::{self, Point};
use crate::node::{Node, Vmid};
use crate::pve::args::Args;
use crate::pve::config::{self, Config, Section};
use crate::pve::props::Props;
use crate::pve::storage::{Family, Storage};
use crate::pve::volume::Volume;
use crate::pve::{cfs, lock, options, qemu, replication, task};
use crate::units::MIB;
use crate::{files, guest};

/// The keys that pass neither from a VM to a snapshot nor back.
fn stays_behind(key: &str) -> bool {
    options::is_unused(key)
        || matches!(key, "description" | "lock" | "snapstate" | "snaptime" | "vmstate")
}

fn copied(section: &Section) -> Section {
    let mut copy = section.clone();
    copy.retain(|key, _| !stays_behind(key));
    copy
}

/// The drives that a snapshot covers.
fn disks(section: &Section) -> Vec<(String, Props)> {
    let mut drives = config::drives(section);
    drives.retain(|(key, drive)| options::is_drive(key) && !drive.is_cdrom());
    drives
}

/// Changes the config under the flock.
fn edit<T>(node: &Node, vmid: Vmid, change: impl FnOnce(&mut Config) -> Result<T>) -> Result<T> {
    let _lock = lock::vm(node, vmid)?;
    let mut config = cfs::load(node, vmid)?;
    let outcome = change(&mut config)?;
    cfs::store(node, vmid, &config)?;
    Ok(outcome)
}

fn unlock(config: &mut Config, expected: &str, refusal: &str) -> Result<()> {
    if config.main.remove("lock").as_deref() != Some(expected) {
        bail!("{refusal}");
    }
    Ok(())
}

pub fn create(node: &Node, args: &Args) -> Result<()> {
    let (vmid, name) = (args.vmid()?, args.required("snapname")?);
    if name == "current" || name.eq_ignore_ascii_case("pending") {
        bail!("unable to use snapshot name '{}' (reserved name)", name.to_lowercase());
    }
    cfs::load(node, vmid)?;
    task::run(node, "qmsnapshot", vmid, || {
        let snapshot = edit(node, vmid, |config| prepare(node, vmid, args, config))?;
        let taken = faults::reach(node, Point::Stub).and_then(|()| {
            disks(&snapshot).iter().try_for_each(|(key, drive)| {
                say!("snapshotting 'drive-{key}' ({})", drive.head);
                let volume = Volume::parse(node, &drive.head)?;
                volume.existing_size()?;
                volume.take_snapshot(name, files::now())
            })
        });
        if taken.is_err() {
            warn!("snapshot create failed: starting cleanup");
            if let Some(volid) = snapshot.get("vmstate") {
                Volume::parse(node, volid)?.free_or_warn();
            }
        }
        edit(node, vmid, |config| {
            unlock(config, "snapshot", "missing snapshot lock")?;
            config.snapshot_mut(name)?.remove("snapstate");
            match taken {
                Ok(()) => config.set("parent", name),
                Err(_) => config.others.retain(|(other, _)| other != name),
            }
            Ok(())
        })?;
        taken
    })
}

fn prepare(node: &Node, vmid: Vmid, args: &Args, config: &mut Config) -> Result<Section> {
    let name = args.required("snapname")?;
    if config.flag("template") {
        bail!("you can't take a snapshot if it's a template");
    }
    config.check_lock()?;
    if config.snapshot(name).is_ok() {
        bail!("snapshot name '{name}' already used");
    }
    for (_, drive) in disks(&config.main) {
        if !drive.is_volume() || !Volume::parse(node, &drive.head)?.can_snapshot() {
            bail!("snapshot feature is not available");
        }
    }
    let mut snapshot = Config { main: copied(&config.main), ..Config::default() };
    if args.flag("vmstate") && guest::pid(node, vmid).is_some() {
        let storage = state_storage(node, config)?;
        let file = storage.file_name(&format!("vm-{vmid}-state-{name}"), "raw");
        let bytes = config.memory_mib().saturating_mul(2).saturating_add(500).saturating_mul(MIB);
        snapshot.set("vmstate", storage.allocate(vmid, "raw", Some(&file), bytes)?.id());
        let is_q35 = config.get("machine").is_some_and(|machine| machine.contains("q35"));
        let family = if is_q35 { "q35" } else { "i440fx" };
        snapshot.set("runningmachine", format!("pc-{family}-{}+pve0", qemu::release(node)));
        snapshot.set(
            "runningcpu",
            Props::parse(config.get("cpu").unwrap_or("kvm64"), &["cputype"]).head,
        );
    }
    snapshot.set("snapstate", "prepare");
    snapshot.set("snaptime", files::now());
    if let Some(text) = args.get("description").filter(|text| !text.is_empty()) {
        snapshot.set("description", text);
    }
    config.set("lock", "snapshot");
    config.others.push((name.to_owned(), snapshot.main.clone()));
    config.others.sort_by_key(|(name, _)| (!name.starts_with("special:"), name.clone()));
    Ok(snapshot.main)
}

/// `vmstatestorage`, else a storage of the VM's disks: shared ones first, then those with files.
fn state_storage<'a>(node: &'a Node, config: &Config) -> Result<Storage<'a>> {
    if let Some(id) = config.get("vmstatestorage") {
        return Storage::find(node, id);
    }
    let volumes = disks(&config.main).into_iter().map(|(_, disk)| Volume::parse(node, &disk.head));
    let storages = volumes.flatten().map(|volume| volume.storage);
    let best =
        storages.min_by_key(|storage| (!storage.is_shared(), storage.family != Family::Files));
    best.map_or_else(|| Storage::find(node, "local"), Ok)
}

/// A failure leaves `lock: snapshot-delete`. The disks that only this snapshot had become unused.
pub fn delete(node: &Node, args: &Args) -> Result<()> {
    let (vmid, name) = (args.vmid()?, args.required("snapname")?);
    let forgive = |error: anyhow::Error| {
        if !args.flag("force") {
            return Err(error);
        }
        warn!("{error:#}");
        Ok(())
    };
    task::run(node, "qmdelsnapshot", vmid, || {
        let snapshot = edit(node, vmid, |config| {
            activate_storages(node, config.snapshot(name)?)?;
            if !args.flag("force") {
                replication::volumes::check_not_a_base(node, vmid, config, name)?;
            }
            config.check_lock()?;
            config.set("lock", "snapshot-delete");
            let snapshot = config.snapshot_mut(name)?;
            snapshot.insert("snapstate".to_owned(), "delete".to_owned());
            Ok(snapshot.clone())
        })?;
        faults::reach(node, Point::Stub)?;
        if let Some(volid) = snapshot.get("vmstate") {
            Volume::parse(node, volid)?.free().or_else(forgive)?;
        }
        let mut released = Vec::new();
        for (_, drive) in disks(&snapshot) {
            let volume = Volume::parse(node, &drive.head)?;
            match volume.existing_size().and_then(|_| volume.delete_snapshot(name)) {
                Ok(()) => released.push(drive.head),
                Err(error) => forgive(error)?,
            }
        }
        edit(node, vmid, |config| {
            let refusal = "encountered invalid lock, expected 'snapshot-delete'";
            unlock(config, "snapshot-delete", refusal)?;
            config.others.retain(|(other, _)| other != name);
            let others = config.others.iter_mut().map(|(_, section)| section);
            for child in others.chain([&mut config.main]) {
                if child.get("parent").is_some_and(|parent| parent == name) {
                    child.remove("parent");
                    child.extend(snapshot.get("parent").map(|up| ("parent".into(), up.clone())));
                }
            }
            released.iter().try_for_each(|volid| config.add_unused(volid).map(drop))
        })
    })
}

fn activate_storages(node: &Node, snapshot: &Section) -> Result<()> {
    let volumes = config::volumes(snapshot);
    let mut disks = volumes.iter().filter(|(_, drive)| drive.is_volume() && !drive.is_cdrom());
    disks.try_for_each(|(_, drive)| Volume::parse(node, &drive.head)?.storage.activate())
}

/// A failure after the VM has stopped leaves `lock: rollback`.
pub fn roll_back(node: &Node, args: &Args) -> Result<()> {
    let (vmid, name) = (args.vmid()?, args.required("snapname")?);
    task::run(node, "qmrollback", vmid, || {
        let snapshot = edit(node, vmid, |config| {
            let snapshot = check_rollback(node, config, name)?;
            replication::volumes::clear_for_rollback(node, vmid, config, name)?;
            // The stop applies what is pending. The config that it writes is then overwritten.
            if guest::pid(node, vmid).is_some() {
                power::power_off(node, vmid, config.clone())?;
            }
            config.set("lock", "rollback");
            Ok(snapshot)
        })?;
        faults::reach(node, Point::Stub)?;
        for (_, drive) in disks(&snapshot) {
            Volume::parse(node, &drive.head)?.roll_back(drive.size())?;
        }
        edit(node, vmid, |config| restore(config, name, &snapshot))?;
        if snapshot.contains_key("vmstate") || args.flag("start") {
            power::boot(node, vmid, false)?;
        }
        Ok(())
    })
}

fn check_rollback(node: &Node, config: &Config, name: &str) -> Result<Section> {
    if config.flag("template") {
        bail!("you can't rollback if vm is a template");
    }
    let snapshot = config.snapshot(name)?;
    activate_storages(node, snapshot)?;
    for (_, drive) in disks(snapshot) {
        // On ZFS a rollback is only ever to the latest, so each later one descends from this.
        let later = config.snapshots().any(|(other, section)| {
            descends(config, other, name) && config::attaches(section, &drive.head)
        });
        if later && Volume::parse(node, &drive.head)?.storage.family == Family::Zfs {
            bail!("can't rollback, '{name}' is not most recent snapshot on '{}'", drive.head);
        }
    }
    if let Some(state) = snapshot.get("snapstate") {
        bail!("unable to rollback to incomplete snapshot (snapstate = {state})");
    }
    config.check_lock()?;
    Ok(snapshot.clone())
}

fn descends(config: &Config, name: &str, ancestor: &str) -> bool {
    let parent = |name: &str| config.snapshot(name).ok()?.get("parent").map(String::as_str);
    // The bound ends a cycle written by hand.
    let mut line =
        std::iter::successors(parent(name), |name| parent(name)).take(config.others.len());
    line.any(|name| name == ancestor)
}

/// The description and the unused disks stay, and disks added since join those. Pending changes go.
fn restore(config: &mut Config, name: &str, snapshot: &Section) -> Result<()> {
    unlock(config, "rollback", "got wrong lock")?;
    for (key, drive) in config::drives(&config.main) {
        if options::is_drive(&key)
            && !drive.is_removable()
            && !config::attaches(snapshot, &drive.head)
        {
            config.add_unused(&drive.head)?;
        }
    }
    config.main.retain(|key, _| options::is_unused(key) || key == "description");
    config.main.extend(copied(snapshot));
    config.main.retain(|key, _| !key.starts_with("running"));
    config.pending.clear();
    config.cloudinit.clear();
    config.set("parent", name);
    if config.get("vmgenid").is_some_and(|id| id != "0") {
        config.set("vmgenid", files::uuid()?);
    }
    Ok(())
}

pub fn list(node: &Node, args: &Args) -> Result<()> {
    let config = cfs::load(node, args.vmid()?)?;
    let mut current = config.main.clone();
    current.insert("description".to_owned(), "You are here!".to_owned());
    let mut rows: Vec<_> = config.snapshots().map(|(name, rest)| (name.as_str(), rest)).collect();
    rows.sort_by_key(|(_, section)| taken_at(section));
    rows.push(("current", &current));
    print_children(&config, &rows, None, "`->")
}

fn taken_at(section: &Section) -> Option<i64> {
    section.get("snaptime")?.parse().ok()
}

fn print_children(
    config: &Config,
    rows: &[(&str, &Section)],
    parent: Option<&str>,
    prefix: &str,
) -> Result<()> {
    for (name, section) in rows {
        let own_parent = section.get("parent").filter(|name| config.snapshot(name).is_ok());
        if own_parent.map(String::as_str) != parent {
            continue;
        }
        let time = taken_at(section).map(time::OffsetDateTime::from_unix_timestamp).transpose();
        let time = time.context("invalid snaptime")?.map_or(String::new(), |time| {
            format!("{} {:02}:{:02}:{:02}", time.date(), time.hour(), time.minute(), time.second())
        });
        let description = section.get("description").and_then(|text| text.lines().next());
        let width = 30usize.saturating_sub(prefix.len());
        say!("{prefix} {name:width$} {time:23} {}", description.unwrap_or("no-description"));
        if *name != "current" {
            print_children(config, rows, Some(name), &format!(" {prefix}"))?;
        }
    }
    Ok(())
}
