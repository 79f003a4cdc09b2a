//! The target's side of a live migration: `qm start` and `stop` with `--migratedfrom`, and `resume`.

use anyhow::{Result, bail};

use super::migrate::StorageMap;
use super::needs;
use crate::guest;
use crate::guest::held::{self, Held};
use crate::guest::state::{self, State};
use crate::node::{Node, UNLOGGED_VARIABLE, Vmid};
use crate::pve::args::Args;
use crate::pve::config::{self, Config};
use crate::pve::props::Props;
use crate::pve::volume::Volume;
use crate::pve::{cfs, lock, options, task};

/// Starts a guest that waits. It writes no config and reads no snippet.
pub fn start(node: &Node, args: &Args, source: &Node) -> Result<()> {
    let vmid = args.vmid()?;
    if std::env::var_os(UNLOGGED_VARIABLE).is_none() {
        bail!("in the sandbox, only `qm migrate` starts a VM with --migratedfrom");
    }
    let input = std::io::read_to_string(std::io::stdin())?;
    task::run(node, "qmstart", vmid, || {
        let _lock = lock::vm(node, vmid)?;
        let mut config = cfs::load(source, vmid)?;
        if guest::pid(node, vmid).is_some() {
            bail!("VM {vmid} already running");
        }
        let replicas = input.lines().filter_map(|line| line.strip_prefix("replicated_volume: "));
        let (replicas, map) = (Vec::from_iter(replicas), StorageMap::of(args)?);
        let exported = allocate(node, source, vmid, &map, &replicas, &mut config)?;
        let sent = input.lines().filter_map(|line| line.strip_prefix("offline_volume: "));
        for (key, volid) in sent.filter_map(|line| line.split_once(": ")) {
            let drive = Props::drive(config.get(key).unwrap_or_default());
            config.set(key, Props { head: volid.to_owned(), ..drive });
        }
        needs::check(node, vmid, &config, "QEMU: ")?;
        guest::spawn_incoming(node, vmid, source)?;
        let attached =
            config::drives(&config.main).into_iter().filter(|(key, _)| options::is_drive(key));
        held::add(node, vmid, attached.map(|(_, drive)| Held::Volume(drive.head)))?;
        say!("migration listens on unix:/run/qemu-server/{vmid}.migrate");
        for (key, drive) in exported {
            say!(
                "storage migration listens on nbd:unix:/run/qemu-server/{vmid}_nbd.migrate:exportname=drive-{key} volume:{drive}"
            );
        }
        Ok(())
    })
}

/// Makes a volume for each local disk that has no replica here. It takes the first free name, so
/// numbers can change or swap.
fn allocate(
    node: &Node,
    source: &Node,
    vmid: Vmid,
    map: &StorageMap,
    replicas: &[&str],
    config: &mut Config,
) -> Result<Vec<(String, Props)>> {
    let mut made = Vec::new();
    for (key, mut drive) in config::drives(&config.main) {
        if !options::is_drive(&key) || key == "tpmstate0" || drive.is_cdrom() || !drive.is_volume()
        {
            continue;
        }
        let old = Volume::parse(source, &drive.head)?;
        if old.storage.is_shared() {
            continue;
        }
        if replicas.contains(&drive.head.as_str()) {
            made.push((key, drive));
            continue;
        }
        let storage = map.target(node, &old.storage)?;
        let format = if storage.supports(&old.format) { &old.format } else { "raw" };
        drive.head = storage.allocate(vmid, format, None, old.existing_size()?)?.id();
        drive.set("format", format);
        config.set(&key, &drive);
        made.push((key, drive));
    }
    Ok(made)
}

/// Ends the guest here, whose config `holder` has. It takes no lock and frees nothing.
pub fn stop(node: &Node, vmid: Vmid, holder: &str) -> Result<()> {
    task::run(node, "qmstop", vmid, || {
        if !cfs::path(node, &format!("nodes/{holder}/qemu-server/{vmid}.conf")).exists() {
            bail!("unable to find configuration file for VM {vmid} on node '{holder}'");
        }
        guest::end(node, vmid)
    })
}

pub fn resume(node: &Node, args: &Args) -> Result<()> {
    let (vmid, checked) = (args.vmid()?, !args.flag("nocheck"));
    if checked {
        guest::check_config_is_here(node, vmid)?;
    }
    if guest::pid(node, vmid).is_none() {
        bail!("VM {vmid} not running");
    }
    task::run(node, "qmresume", vmid, || {
        let _lock = lock::vm(node, vmid)?;
        let now = state::of(node, vmid);
        if now != Some(State::Running) && checked && !args.flag("skiplock") {
            cfs::load(node, vmid)?.check_lock()?;
        }
        match now {
            Some(State::Paused | State::PostMigrate) => state::set(node, vmid, State::Running),
            _ => Ok(()),
        }
    })
}

/// The sandbox's guests serve no NBD, so `resume` does not need this first as a real one does.
pub fn stop_nbd(node: &Node, args: &Args) -> Result<()> {
    let vmid = args.vmid()?;
    if guest::pid(node, vmid).is_none() {
        warn!("VM {vmid} not running");
    }
    Ok(())
}
