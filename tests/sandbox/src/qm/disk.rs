//! `qm disk resize`, `move` to another VM, `import` and `rescan`.

use std::path::Path;

use anyhow::{Context, Result, bail};

use super::drives::Maker;
use super::set::{Update, boot_value};
use crate::faults::{self, Point};
use crate::guest;
use crate::node::{Node, Vmid};
use crate::pve::args::{self, Args};
use crate::pve::config::{self, Config, Section};
use crate::pve::props::Props;
use crate::pve::storage::Storage;
use crate::pve::volume::Volume;
use crate::pve::{cfs, image, lock, options, replication, task};
use crate::units::parse_size;

/// Every check is inside the task, and the exit status ignores the task.
pub fn resize(node: &Node, args: &Args) -> Result<()> {
    let (vmid, key, size) = (args.vmid()?, args.required("disk")?, args.required("size")?);
    task::run_unchecked(node, "resize", vmid, || {
        let _lock = lock::vm(node, vmid)?;
        let mut config = cfs::load(node, vmid)?;
        if args.get("digest").is_some_and(|digest| digest != config.digest) {
            bail!("checksum mismatch (file change by other user?)");
        }
        if !args.flag("skiplock") {
            config.check_lock()?;
        }
        let mut drive =
            Props::drive(config.get(key).with_context(|| format!("disk '{key}' does not exist"))?);
        if drive.is_cdrom() {
            bail!("you can't resize a cdrom");
        }
        let volume = Volume::parse(node, &drive.head)?;
        let old = volume.existing_size()?;
        let new = match size.strip_prefix('+') {
            Some(more) => parse_size(more).and_then(|more| more.checked_add(old)),
            None => parse_size(size),
        };
        let new = new.context("size is too large")?;
        if new < old {
            bail!("shrinking disks is not supported");
        }
        if new == old {
            return Ok(());
        }
        volume.grow(new, guest::pid(node, vmid).is_some())?;
        faults::reach(node, Point::Stub)?;
        drive.set_size(new);
        config.set(key, drive);
        cfs::store(node, vmid, &config)
    })
}

/// Hands a disk to another VM: rename, the source's config, then the target's, with no rollback.
pub fn reassign(node: &Node, args: &Args) -> Result<()> {
    let (from, key) = (args.vmid()?, args.required("disk")?);
    let to: Vmid = args.required("target-vmid")?.parse()?;
    let new_key = args.get("target-disk").unwrap_or(key);
    if from == to {
        return Err(args::invalid(
            "target-vmid",
            "must be different than source VMID to reassign disk",
        ));
    }
    check_reassign(node, args, (from, key), (to, new_key))?;
    task::run(node, "qmmove", format!("{from}-{key}>{to}-{new_key}"), || {
        let _locks = (lock::vm(node, from)?, lock::vm(node, to)?);
        let (mut source, target, mut drive) =
            check_reassign(node, args, (from, key), (to, new_key))?;
        say!("moving disk '{key}' from VM '{from}' to '{to}'");
        let volume = Volume::parse(node, &drive.head)?.give_to(to)?;
        drive.head = volume.id();
        faults::reach(node, Point::Stub)?;

        say!("removing disk '{key}' from VM '{from}' config");
        source.main.remove(key);
        let mut order = source.boot_order();
        if order.iter().any(|device| device == key) {
            say!("removing disk '{key}' from VM '{from}' boot order");
            order.retain(|device| device != key);
            source.set("boot", boot_value(&order));
        }
        cfs::store(node, from, &source)?;
        faults::reach(node, Point::Freed)?;

        if options::is_unused(new_key) {
            let mut target = target;
            target.set(new_key, drive.head);
            cfs::store(node, to, &target)?;
        } else {
            say!("update VM {to}: -{new_key} {drive}");
            let wanted = Section::from([(new_key.to_owned(), drive.to_string())]);
            Update { node, vmid: to, config: target, force: false }.apply(&wanted, &[], &[])?;
        }
        replication::volumes::prune(&volume, replication::SNAPSHOT_PREFIX, None, &|line| {
            warn!("{line}")
        })
    })
}

fn check_reassign(
    node: &Node,
    args: &Args,
    (from, key): (Vmid, &str),
    (to, new_key): (Vmid, &str),
) -> Result<(Config, Config, Props)> {
    let holder = |vmid| {
        cfs::locate(node, vmid)
            .map(|(name, _)| name)
            .with_context(|| format!("could not find VM ID '{vmid}'"))
    };
    let (here, there) = (holder(from)?, holder(to)?);
    if here != there {
        bail!("Both VMs need to be on the same node ({here} != {there})");
    }
    let (source, target) = (cfs::load(node, from)?, cfs::load(node, to)?);
    for (vmid, config, digest) in [(from, &source, "digest"), (to, &target, "target-digest")] {
        config.check_lock()?;
        if config.flag("template") {
            bail!("Can't move disks from or to template VMs");
        }
        if args.get(digest).is_some_and(|digest| digest != config.digest) {
            bail!(
                "VM {vmid}: detected modified configuration - file changed by other user? Try again."
            );
        }
    }
    let drive = Props::drive(
        source.get(key).with_context(|| format!("Disk '{key}' for VM '{from}' does not exist"))?,
    );
    if target.get(new_key).is_some() {
        bail!("Target disk key '{new_key}' is already in use for VM '{to}'");
    }
    if drive.is_cdrom() {
        bail!("CD drive contents can't be moved to another VM");
    }
    if source.uses_elsewhere(key, &drive.head) {
        bail!("Can't move disk used by a snapshot to another VM");
    }
    if drive.is_volume() && Volume::parse(node, &drive.head)?.storage.entry.kind == "zfs" {
        bail!("Storage does not support moving of this disk to another VM");
    }
    if guest::pid(node, from).is_some() && !options::is_unused(key) {
        bail!("Cannot move disk to another VM while the source VM is running - detach first");
    }
    if let Some(kind) = options::kind(new_key).filter(|_| !options::is_unused(new_key))
        && let Err(complaint) = kind.check(node, new_key, &drive.to_string())
    {
        bail!("Cannot move to target key - {complaint}");
    }
    if !replication::jobs_of(node, to).is_empty()
        && !Volume::parse(node, &drive.head)?.storage.can_replicate()
    {
        bail!("Cannot move disk to a replicated VM. Storage does not support replication!");
    }
    Ok((source, target, drive))
}

pub fn import(node: &Node, args: &Args) -> Result<()> {
    let (vmid, path) = (args.vmid()?, args.required("source")?);
    cfs::load(node, vmid)?.check_lock()?;
    if !Path::new(path).is_file() {
        bail!("{path}: non-existent or non-regular file");
    }
    let storage = Storage::for_images(node, args.required("storage")?)?;
    say!("importing disk '{path}' to VM {vmid} ...");
    let mut maker = Maker::new(node, vmid);
    let info = image::probe(Path::new(path), None)?;
    let volid = maker
        .copy_file(path, &info, &storage, args.get("format"))
        .inspect_err(|_| maker.roll_back())?
        .id();
    let _lock = lock::vm(node, vmid)?;
    let mut config = cfs::load(node, vmid)?;
    let key = config.add_unused(&volid)?;
    cfs::store(node, vmid, &config)?;
    say!("{key}: successfully imported disk '{volid}'");
    Ok(())
}

/// Lists as unused each volume that is named for a VM and missing from its config.
pub fn rescan(node: &Node, args: &Args) -> Result<()> {
    say!("rescan volumes...");
    let mut storages = Storage::enabled(node);
    storages.retain(|storage| storage.holds("images"));
    storages.iter().try_for_each(Storage::activate)?;
    for vmid in args.number("vmid").map_or_else(|| cfs::local_vmids(node), |vmid| vec![vmid]) {
        let _lock = lock::vm(node, vmid)?;
        let mut config = cfs::load(node, vmid)?;
        config.check_lock()?;
        let sections = [&config.main, &config.pending]
            .into_iter()
            .chain(config.snapshots().map(|(_, section)| section));
        let named: Vec<String> =
            sections.flat_map(config::volumes).map(|(_, drive)| drive.head).collect();
        let found = storages
            .iter()
            .flat_map(|storage| storage.images(Some(vmid)))
            .map(|volume| volume.id());
        for volid in found.filter(|volid| !named.contains(volid)) {
            say!(
                "VM {vmid} add unreferenced volume '{volid}' as '{}' to config",
                config.add_unused(&volid)?
            );
            cfs::store(node, vmid, &config)?;
        }
    }
    Ok(())
}
