//! `qm destroy`: disks first, with no check of quorum, then the config.

use std::collections::BTreeSet;

use anyhow::{Result, bail};

use crate::faults::{self, Point};
use crate::guest;
use crate::node::{Node, Vmid};
use crate::pve::args::Args;
use crate::pve::config::{self, Config};
use crate::pve::storage::Storage;
use crate::pve::volume::Volume;
use crate::pve::{cfs, firewall, ha, lock, pools, replication, task};

pub fn run(node: &Node, args: &Args) -> Result<()> {
    let (vmid, purge) = (args.vmid()?, args.flag("purge"));
    let load = || {
        let config = cfs::load(node, vmid)?;
        config.check_protection(&format!("can't remove VM {vmid}"))?;
        if !purge && ha::find(node, vmid).is_some() {
            bail!("unable to remove VM {vmid} - used in HA resources and purge parameter not set.");
        }
        if let Some(job) = replication::jobs_of(node, vmid).first().filter(|_| !purge) {
            let id = job.id();
            bail!(
                "There is a replication job '{id}' for guest '{vmid}' - Please remove that first."
            );
        }
        if guest::pid(node, vmid).is_some() {
            bail!("VM {vmid} is running - destroy failed");
        }
        Ok(config)
    };
    load()?;
    task::run(node, "qmdestroy", vmid, || {
        let _lock = lock::vm(node, vmid)?;
        let config = load()?;
        if !args.flag("skiplock") && config.get("lock") != Some("suspended") {
            config.check_lock()?;
        }
        free_owned(node, vmid, &config)?;
        if args.flag("destroy-unreferenced-disks") {
            let mut storages = Storage::enabled(node);
            storages.retain(|storage| storage.holds("images"));
            storages.iter().try_for_each(Storage::activate)?;
            storages
                .iter()
                .flat_map(|storage| storage.images(Some(vmid)))
                .for_each(|volume| volume.free_or_warn());
        }
        faults::reach(node, Point::Freed)?;
        cfs::store(node, vmid, &Config::locked("destroyed"))?;
        faults::reach(node, Point::Emptied)?;
        pools::remove_vm(node, vmid)?;
        firewall::remove(node, vmid);
        if purge {
            say!("purging VM {vmid} from related configurations..");
            replication::forget_jobs(node, vmid)?;
            if ha::find(node, vmid).is_some() {
                ha::remove(node, vmid, true)?;
                say!("NOTE: removed VM {vmid} from HA resource configuration.");
            }
        }
        guest::record_agent(node, vmid, false)?;
        cfs::delete(node, vmid)
    })
}

/// Of a snapshot only the saved memory is freed. A disk that only a snapshot names stays.
fn free_owned(node: &Node, vmid: Vmid, config: &Config) -> Result<()> {
    let drives = [&config.main, &config.pending].into_iter().flat_map(config::volumes);
    let states = config.snapshots().filter_map(|(_, section)| section.get("vmstate").cloned());
    let volids: BTreeSet<String> = drives
        .filter(|(_, drive)| drive.is_volume() && !drive.is_removable())
        .map(|(_, drive)| drive.head)
        .chain(states)
        .collect();
    let volumes =
        volids.iter().map(|volid| Volume::parse(node, volid)).collect::<Result<Vec<_>>>()?;
    if config.flag("template")
        && let Some(base) = volumes.iter().find(|volume| volume.has_linked_clones())
    {
        bail!("base volume '{}' is still in use by linked cloned", base.id());
    }
    for volume in volumes.iter().filter(|volume| volume.owner == Some(vmid)) {
        if let Err(error) = volume.free() {
            let message =
                format!("Could not remove disk '{}', check manually: {error:#}", volume.id());
            if node.is_pve9() { task::log_warning(&message) } else { warn!("{message}") }
        }
    }
    Ok(())
}
