//! `qm create`: a stub under `lock: create`, then a worker that makes the disks.

use anyhow::{Result, anyhow, bail};

use super::drives::Maker;
use super::{power, settings};
use crate::faults::{self, Point};
use crate::node::{Node, Vmid};
use crate::pve::args::Args;
use crate::pve::config::{self, Config, Section};
use crate::pve::lock::{self, Mode};
use crate::pve::props::Props;
use crate::pve::{cfs, options, pools, qemu, replication, schema, task};
use crate::{files, guest};

pub fn run(node: &Node, args: &Args) -> Result<()> {
    let vmid = args.vmid()?;
    let args = settings::read_key_file(args)?;
    let pool = args.get("pool");
    pool.map_or(Ok(()), |pool| pools::check_exists(node, pool))?;
    cfs::check_quorum(node)?;
    let wanted = settings::from_args(node, &args)?;
    let prefixed = |error| anyhow!("unable to create VM {vmid} - {error:#}");

    reserve(node, vmid).map_err(prefixed)?;
    faults::reach(node, Point::Stub).map_err(prefixed)?;
    task::run_from_begin(node, "qmcreate", vmid, || {
        build(node, vmid, wanted, pool).map_err(prefixed).inspect_err(|_| {
            if let Err(error) = cfs::delete(node, vmid) {
                warn!("{error:#}");
            }
        })?;
        if args.flag("start") {
            say!("Execute autostart");
            if let Err(error) = power::boot(node, vmid, false) {
                warn!("{error:#}");
            }
        }
        Ok(())
    })
}

fn reserve(node: &Node, vmid: Vmid) -> Result<()> {
    let _lock = lock::vm_within(node, vmid, Mode::Exclusive, 5)?;
    if let Some((holder, kind)) = cfs::locate(node, vmid) {
        bail!(
            "{} {vmid} already exists on node '{holder}'",
            if kind == "lxc" { "CT" } else { "VM" }
        );
    }
    cfs::store(node, vmid, &Config::locked("create"))?;
    guest::record_agent(node, vmid, false)
}

fn build(node: &Node, vmid: Vmid, wanted: Section, pool: Option<&str>) -> Result<()> {
    let _lock = lock::vm_within(node, vmid, Mode::Exclusive, 1)?;
    faults::reach(node, Point::Begin)?;
    replication::state::forget(node, vmid)?;
    let mut maker = Maker::new(node, vmid);
    fill(node, wanted, &mut maker)
        .and_then(|config| cfs::store(node, vmid, &config))
        .inspect_err(|_| maker.roll_back())?;
    // A failure here leaks the disks, as it does on a real node.
    pool.map_or(Ok(()), |pool| pools::add_vm(node, pool, vmid))
}

fn fill(node: &Node, wanted: Section, maker: &mut Maker) -> Result<Config> {
    let (drives, main): (Section, Section) =
        wanted.into_iter().partition(|(key, _)| options::is_drive(key));
    let mut config = Config { main, ..Config::default() };
    for (key, value) in drives {
        let stored = maker.realise(&config, &key, &value)?;
        config.set(&key, stored);
    }
    if config.get("boot").is_none() {
        config.set("boot", default_boot(&config));
    }
    if config.get("smbios1").is_none() {
        config.set("smbios1", format!("uuid={}", files::uuid()?));
    }
    if config.get("vmgenid").is_none() {
        config.set("vmgenid", files::uuid()?);
    }
    if let Some(tags) = config.get("tags").filter(|_| node.is_pve9()) {
        config.set("tags", settings::sorted_tags(tags));
    }
    config.get("vga").map_or(Ok(()), qemu::check_clipboard)?;
    config.get("machine").map_or(Ok(()), qemu::check_iommu)?;
    if let Some(machine) = settings::pinned_machine(node, &config) {
        config.set("machine", machine);
    }
    config.set("meta", format!("creation-qemu={}.0,ctime={}", qemu::release(node), files::now()));
    node.check_interrupt()?;
    Ok(config)
}

/// The first disk, the first CD drive and the first NIC.
fn default_boot(config: &Config) -> String {
    let position = |key: &str| {
        let (family, index) = schema::indexed(key)?;
        Some((
            ["ide", "scsi", "virtio", "sata", "net"].iter().position(|bus| *bus == family)?,
            index,
        ))
    };
    let first = |keys: Vec<String>| {
        keys.into_iter().filter(|key| position(key).is_some()).min_by_key(|key| position(key))
    };
    let (cds, disks): (Vec<_>, Vec<_>) =
        config::drives(&config.main).into_iter().partition(|(_, drive)| drive.is_cdrom());
    let keys = |drives: Vec<(String, Props)>| drives.into_iter().map(|(key, _)| key).collect();
    let nics = config.main.keys().filter(|key| options::family(key) == "net").cloned().collect();
    let order: Vec<String> = [keys(disks), keys(cds), nics].into_iter().filter_map(first).collect();
    super::set::boot_value(&order)
}
