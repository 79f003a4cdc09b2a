//! `qm disk move` to another storage: a copy, the config, then the source.

use anyhow::{Context, Result, anyhow, bail};

use super::disk;
use super::drives::{Destination, Maker};
use crate::faults::{self, Point};
use crate::guest;
use crate::guest::held::{self, Held};
use crate::node::Node;
use crate::pve::args::{self, Args};
use crate::pve::config::Config;
use crate::pve::props::Props;
use crate::pve::storage::Storage;
use crate::pve::volume::Volume;
use crate::pve::{cfs, lock, options, task};

struct Move<'a> {
    config: Config,
    drive: Props,
    source: Volume<'a>,
    target: Storage<'a>,
}

pub fn run(node: &Node, args: &Args) -> Result<()> {
    let complaint = match (args.get("storage"), args.get("target-vmid")) {
        (None, Some(_)) => return disk::reassign(node, args),
        (Some(_), None) => return to_storage(node, args),
        (Some(_), Some(_)) => "either set 'storage' or 'target-vmid', but not both",
        (None, None) => "both 'storage' and 'target-vmid' missing, either needs to be set",
    };
    Err(args::invalid_all(
        ["storage", "target-vmid"].map(|name| format!("{name}: {complaint}")).into(),
    ))
}

fn to_storage(node: &Node, args: &Args) -> Result<()> {
    let vmid = args.vmid()?;
    check(node, args)?;
    task::run(node, "qmmove", vmid, || {
        let _lock = lock::vm(node, vmid)?;
        let planned = check(node, args)?;
        let source = planned.source.clone();
        if node.is_pve9() {
            let (volid, from, to) = (source.id(), source.storage.id(), planned.target.id());
            say!("copying volume '{volid}' from current storage '{from}' to target storage '{to}'");
        }
        node.interrupt_message.set("interrupted by signal");
        let mut maker = Maker::new(node, vmid);
        if let Err(error) = copy(node, args, planned, &mut maker) {
            maker.roll_back();
            return Err(anyhow!("storage migration failed: {error:#}"));
        }
        if args.flag("delete") {
            faults::reach(node, Point::Freed)?;
            if node.is_pve9() {
                say!("removing source volume '{}' after successful copy", source.id());
            }
            source.free_or_warn();
        }
        Ok(())
    })
}

fn check<'a>(node: &'a Node, args: &Args) -> Result<Move<'a>> {
    let (key, id) = (args.required("disk")?, args.required("storage")?);
    let config = cfs::load(node, args.vmid()?)?;
    config.check_lock()?;
    if args.get("digest").is_some_and(|digest| digest != config.digest) {
        bail!("detected modified configuration - file changed by other user? Try again.");
    }
    let drive =
        Props::drive(config.get(key).with_context(|| format!("disk '{key}' does not exist"))?);
    if drive.is_removable() {
        bail!("you can't move a cdrom");
    }
    let source = Volume::parse(node, &drive.head)?;
    if source.storage.id() == id && args.get("format").is_none_or(|new| new == source.format) {
        bail!("you can't move to the same storage with same format");
    }
    Storage::find(node, id)?.check_enabled()?;
    let target = Storage::for_images(node, id)?;
    if args.flag("delete") && config.uses_elsewhere(key, &drive.head) {
        bail!("you can't move a disk with snapshots and delete the source");
    }
    Ok(Move { config, drive, source, target })
}

fn copy<'a>(node: &'a Node, args: &Args, planned: Move<'a>, maker: &mut Maker<'a>) -> Result<()> {
    let (vmid, key) = (args.vmid()?, args.required("disk")?);
    let Move { mut config, drive, source, target } = planned;
    if config.uses_elsewhere(key, &drive.head) {
        warn!("moving disk with snapshots, snapshots will not be moved!");
    }
    maker.mirrors = guest::pid(node, vmid).is_some() && !options::is_unused(key);
    if key == "tpmstate0" && maker.mirrors {
        bail!("cannot move TPM state while VM is running");
    }
    let limits = [&source.storage, &target].map(|storage| storage.bandwidth_limit("move"));
    // 0 is no limit, and keeps that for clones from applying.
    let limit = args.number("bwlimit").or(limits.into_iter().flatten().min()).unwrap_or(0);
    let to = Destination { storage: target, format: args.get("format"), limit_kib: Some(limit) };
    let mut moved = maker.clone_drive(key, &drive, Some(to))?;
    if maker.mirrors && drive.is_cloudinit() {
        // The new volume is empty, and QEMU stays on the old one.
        held::add(node, vmid, [Held::Volume(drive.head.clone())])?;
    }
    faults::reach(node, Point::Stub)?;
    if options::is_unused(key) {
        moved.rest.clear();
    } else if config.flag("template") && !moved.is_cdrom() {
        moved.head = Volume::parse(node, &moved.head)?.into_base()?.id();
    }
    config.set(key, moved);
    if !args.flag("delete") && drive.is_cloudinit() {
        say!("found unused cloudinit disk '{}', removing it", drive.head);
        source.free()?;
    } else if !args.flag("delete") {
        let unused = config.add_unused(&drive.head)?;
        if node.is_pve9() {
            say!("adding source volume '{}' as '{unused}' to config", drive.head);
        }
    }
    cfs::store(node, vmid, &config)
}
