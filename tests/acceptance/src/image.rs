//! A fleet made from an image.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::config::{Config, has_part};
use crate::drover::{Applied, Vm};
use crate::samples::{make_image, random_hex, ssh_key};
use crate::site::Site;
use crate::tally::{Tally, interrupted};
use crate::teardown::Made;

const COUNT: usize = 3;

struct Fleet {
    file: PathBuf,
    disk: &'static str,
    key: String,
}

pub fn run(site: &Site, tally: &mut Tally, made: &mut Made) {
    if interrupted() {
        return;
    }
    let applied = write(site, made).and_then(|fleet| {
        Ok((site.apply(made, &fleet.file, COUNT, &site.vmids.from_image)?, fleet))
    });
    let Some((applied, fleet)) = tally.check("apply makes 3 VMs from an image", applied) else {
        return;
    };
    let mut configs = Vec::new();
    for vm in applied.vms.iter().take_while(|_| !interrupted()) {
        let config = site.proxmox.config(&vm.node, vm.vmid);
        if let Some(config) = tally.check(&format!("{} exists", site.label(vm)), config) {
            inspect(site, tally, &fleet, vm, &config);
            configs.push((vm, config));
        }
    }
    if interrupted() {
        return;
    }
    let addresses = BTreeSet::from_iter(applied.vms.iter().filter_map(|vm| vm.ips.first()));
    let distinct =
        (addresses.len() == COUNT).then_some(()).with_context(|| format!("{addresses:?}"));
    tally.check("each VM has an address of its own", distinct);
    tally.check("the image is imported once per storage", imported_once(site, &applied));
    tally.check("a second apply changes nothing", changes_nothing(site, &fleet.file, &configs));
}

/// The `images` of a fleet file. Its one image has the name of the run.
pub fn images(site: &Site) -> Result<Value> {
    let made = ["disk.qcow2", "disk.raw"].map(|name| site.folder.path().join(name));
    let known = site.args.image.clone().or(made.into_iter().find(|path| path.exists()));
    let image = known.map_or_else(|| make_image(site.folder.path(), 1), Ok)?;
    Ok(json!({&site.run: {"file": image.to_str().context("the image's path is not UTF-8")?}}))
}

/// Larger than the image.
pub fn disk_size(site: &Site) -> &'static str {
    if site.args.image.is_some() { "16G" } else { "2G" }
}

/// Its addresses are reserved for examples, and so are nobody's.
pub fn documentation_network(site: &Site) -> Value {
    json!({
        "bridge": site.args.bridge, "subnet": "192.0.2.0/24", "gateway": "192.0.2.1",
        "range": "192.0.2.10-192.0.2.250",
    })
}

fn write(site: &Site, made: &mut Made) -> Result<Fleet> {
    let (key, disk) = (ssh_key()?, disk_size(site));
    let body = json!({
        "images": images(site)?,
        "networks": {"documentation": documentation_network(site)},
        "groups": {"image": {
            "count": COUNT, "image": site.run, "storage": site.args.storage,
            "cores": 1, "memory": "640M", "disk": disk, "data_disks": [{"name": "scratch", "size": "1G"}],
            "vga": "qxl,memory=32", "tags": ["acceptance"], "networks": ["documentation"],
            "cloud_init": {"user": "tester", "password": format!("x{}", random_hex(16)?), "ssh_keys": [key]},
        }},
    });
    Ok(Fleet { file: site.write_fleet(made, "image", &site.vmids.from_image, body)?, disk, key })
}

fn inspect(site: &Site, tally: &mut Tally, fleet: &Fleet, vm: &Vm, config: &Config) {
    let mut check = |claim: &str, test: &dyn Fn() -> Result<()>| {
        tally.check(&format!("{} {claim}", site.label(vm)), test());
    };
    check("has drover's marker and no lock", &|| config.expect_marker_and_no_lock());
    check("has its name, cores, memory, display and tag", &|| {
        config.expect("name", &vm.name)?;
        config.expect("cores", "1")?;
        config.expect("memory", "640")?;
        config.expect("vga", "qxl,memory=32")?;
        config.expect_part("tags", "acceptance")
    });
    check(&format!("boots from its disk, grown to {}", fleet.disk), &|| {
        let order = config.get("boot")?.strip_prefix("order=").context("`boot` has no order")?;
        let first = order.split(';').next().unwrap_or_default();
        config.expect_on(first, &site.args.storage)?;
        config.expect_part(first, &format!("size={}", fleet.disk))
    });
    check("has a 1G data disk with its serial", &|| {
        let key = config.only_drive(|drive| has_part(drive, "serial=scratch"))?;
        config.expect_on(key, &site.args.storage)?;
        config.expect_part(key, "size=1G")
    });
    check("has a cloud image's controller, console and CPU", &|| {
        let controller = config.get("scsihw")?;
        ensure!(controller.starts_with("virtio-scsi"), "`scsihw` is `{controller}`");
        config.expect("serial0", "socket")?;
        config.expect("cpu", "x86-64-v2-AES")
    });
    check("has one cloud-init drive, with user, password and key", &|| {
        config.only_drive(|drive| drive.contains("cloudinit"))?;
        config.expect("ciuser", "tester")?;
        config.get("cipassword")?;
        let keys = config.decoded("sshkeys")?;
        ensure!(keys.trim() == fleet.key, "`sshkeys` is `{keys}`");
        Ok(())
    });
    check("has its bridge and address", &|| {
        let address = vm.ips.first().context("drover reports no address")?;
        config.expect_part("net0", &format!("bridge={}", site.args.bridge))?;
        config.expect_part("ipconfig0", &format!("ip={address}/24"))?;
        config.expect_part("ipconfig0", "gw=192.0.2.1")
    });
    check(&format!("is {}", site.power()), &|| {
        site.proxmox.expect_status(&vm.node, vm.vmid, site.power())
    });
}

fn imported_once(site: &Site, applied: &Applied) -> Result<()> {
    // An image that the user gave may have a base from before.
    let fewest = usize::from(site.args.image.is_none());
    let mut all = BTreeSet::new();
    for node in BTreeSet::from_iter(applied.vms.iter().map(|vm| &vm.node)) {
        let owners =
            site.proxmox.volumes(node, &site.args.storage)?.into_iter().map(|(vmid, _)| vmid);
        let bases: BTreeSet<u32> = owners.filter(|vmid| site.vmids.bases.contains(vmid)).collect();
        ensure!((fewest..=1).contains(&bases.len()), "{node} sees the bases {bases:?}");
        all.extend(bases);
    }
    let planned = applied.actions.iter().filter(|action| action.kind == "import").count();
    ensure!(planned == all.len(), "{planned} imports were planned, and the bases are {all:?}");
    Ok(())
}

pub fn changes_nothing(site: &Site, file: &Path, configs: &[(&Vm, Config)]) -> Result<()> {
    let again = site.drover.apply(file)?;
    let actions: Vec<_> =
        again.actions.iter().map(|it| format!("{} {}", it.kind, it.name)).collect();
    ensure!(actions.is_empty(), "it did: {}", actions.join(", "));
    configs.iter().try_for_each(|(vm, before)| {
        site.proxmox.config(&vm.node, vm.vmid)?.expect_same(before).with_context(|| site.label(vm))
    })
}
