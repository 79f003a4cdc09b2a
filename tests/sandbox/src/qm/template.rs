//! `qm template`: the flag first, then one disk at a time. Exits 0 even if the task fails.

use anyhow::{Result, bail};

use crate::faults::{self, Point};
use crate::guest;
use crate::node::Node;
use crate::pve::args::Args;
use crate::pve::volume::Volume;
use crate::pve::{cfs, config, lock, options, task};

pub fn run(node: &Node, args: &Args) -> Result<()> {
    let (vmid, only) = (args.vmid()?, args.get("disk"));
    let load = || {
        let config = cfs::load(node, vmid)?;
        config.check_lock()?;
        if config.snapshots().next().is_some() {
            bail!("unable to create template, because VM contains snapshots");
        }
        if config.flag("template") && only.is_none() {
            bail!("you can't convert a template to a template");
        }
        if guest::pid(node, vmid).is_some() {
            bail!("you can't convert a VM to template if VM is running");
        }
        Ok(config)
    };
    load()?;
    task::run_unchecked(node, "qmtemplate", vmid, || {
        let _lock = lock::vm(node, vmid)?;
        let mut config = load()?;
        config.set("template", 1);
        cfs::store(node, vmid, &config)?;
        faults::reach(node, Point::Stub)?;
        for (key, mut drive) in config::drives(&config.main) {
            if options::is_drive(&key)
                && only.is_none_or(|only| only == key)
                && drive.is_volume()
                && !drive.is_cdrom()
            {
                drive.head = Volume::parse(node, &drive.head)?.into_base()?.id();
                config.set(&key, drive);
                cfs::store(node, vmid, &config)?;
            }
        }
        Ok(())
    })
}
