//! Moving `[PENDING]` changes into a config: all on a stopped VM, some on a running one.

use anyhow::{Result, bail};

use crate::node::{Node, Vmid};
use crate::pve::args::{self, Args};
use crate::pve::config::{self, Config};
use crate::pve::props::{Nic, Props, split_list};
use crate::pve::volume::Volume;
use crate::pve::{cfs, lock, options};
use crate::units::MIB;

/// Options that change on a running VM whether or not the call named them.
const IMMEDIATE: &str = "description hookscript lock migrate_downtime migrate_speed name onboot protection shares \
    startup tags vmstatestorage";

/// The keys in `delete: a,!b`, and whether each is forced.
pub fn deletions(config: &Config) -> Vec<(String, bool)> {
    let list = split_list(config.pending.get("delete").map_or("", String::as_str));
    list.map(|key| (key.trim_start_matches('!').to_owned(), key.starts_with('!'))).collect()
}

/// Adds `key` to the pending deletions, forced or not, or takes it off them.
pub fn set_deletion(config: &mut Config, key: &str, force: Option<bool>) {
    let mut all = deletions(config);
    all.retain(|(other, _)| other != key);
    all.extend(force.map(|force| (key.to_owned(), force)));
    all.sort();
    let list: Vec<String> =
        all.iter().map(|(key, force)| format!("{}{key}", if *force { "!" } else { "" })).collect();
    match list.is_empty() {
        true => config.pending.remove("delete"),
        false => config.pending.insert("delete".to_owned(), list.join(",")),
    };
}

/// Deals with the volume of a drive that has left the config, if the VM owns it.
pub fn detach(
    node: &Node,
    vmid: Vmid,
    config: &mut Config,
    drive: &Props,
    erase: bool,
) -> Result<()> {
    if !drive.is_volume() || drive.is_removable() {
        return Ok(());
    }
    let volume = Volume::parse(node, &drive.head)?;
    match volume.owner == Some(vmid) {
        true if erase || drive.is_cloudinit() => volume.free(),
        true => config.add_unused(&drive.head).map(drop),
        false => Ok(()),
    }
}

/// Applies the changes that `accept` allows. It is given the key and the new value, if any.
fn apply(
    node: &Node,
    vmid: Vmid,
    config: &mut Config,
    accept: impl Fn(&Config, &str, Option<&str>) -> bool,
) -> Result<()> {
    for (key, force) in deletions(config) {
        if accept(config, &key, None) {
            if let Some(old) =
                config.get(&key).filter(|_| options::is_drive(&key)).map(Props::drive)
            {
                detach(node, vmid, config, &old, force)?;
            }
            config.main.remove(&key);
            set_deletion(config, &key, None);
        }
    }
    for (key, value) in config.pending.clone() {
        if key != "delete" && accept(config, &key, Some(&value)) {
            let old = config.get(&key).filter(|_| options::is_drive(&key)).map(Props::drive);
            if let Some(old) = old.filter(|old| old.head != Props::drive(&value).head) {
                detach(node, vmid, config, &old, false)?;
            }
            config.pending.remove(&key);
            config.main.insert(key, value);
        }
    }
    Ok(())
}

pub fn apply_all(node: &Node, vmid: Vmid, config: &mut Config) -> Result<()> {
    let adds_cloudinit =
        config::drives(&config.pending).iter().any(|(_, drive)| drive.is_cloudinit());
    apply(node, vmid, config, |_, _, _| true)?;
    if adds_cloudinit { generate_cloudinit(node, config) } else { Ok(()) }
}

pub fn hot_plug(node: &Node, vmid: Vmid, config: &mut Config, touched: &[&str]) -> Result<()> {
    let before = config.main.clone();
    apply(node, vmid, config, |config, key, value| {
        IMMEDIATE.split(' ').any(|known| known == key)
            || touched.contains(&key) && changes_live(config, key, value)
    })?;
    if has_cloudinit_drive(config) {
        for key in touched.iter().filter(|key| options::is_cloudinit(key) || **key == "name") {
            remember_unseen(config, key, before.get(*key));
        }
    }
    if config.pending.contains_key("memory")
        && touched.contains(&"memory")
        && is_hot(config, "memory")
    {
        return Err(args::invalid(
            "memory",
            "hotplug problem - NUMA needs to be enabled for memory hotplug\n",
        ));
    }
    Ok(())
}

/// Records in `[special:cloudinit]` what the running guest still sees of an option.
fn remember_unseen(config: &mut Config, key: &str, old: Option<&String>) {
    let added = config.cloudinit.get("added").cloned().unwrap_or_default();
    let mut added: Vec<&str> = split_list(&added).collect();
    if config.main.get(key) == old || added.contains(&key) {
        return;
    }
    match (config.cloudinit.get(key), old) {
        (Some(seen), _) if config.main.get(key) == Some(seen) => drop(config.cloudinit.remove(key)),
        (Some(_), _) => {}
        (None, Some(old)) => drop(config.cloudinit.insert(key.to_owned(), old.clone())),
        (None, None) => {
            added.push(key);
            config.cloudinit.insert("added".to_owned(), added.join(","));
        }
    }
}

fn is_hot(config: &Config, feature: &str) -> bool {
    let features = config.get("hotplug").filter(|features| *features != "1");
    split_list(features.unwrap_or("network,disk,usb")).any(|enabled| enabled == feature)
}

fn changes_live(config: &Config, key: &str, new: Option<&str>) -> bool {
    let old = config.get(key);
    match (key, options::family(key)) {
        ("cpulimit" | "cpuunits", _) | (_, "unused") => true,
        ("balloon", _) => (old == Some("0")) == (new == Some("0")),
        ("memory", _) => is_hot(config, "memory") && config.flag("numa"),
        ("vcpus", _) => is_hot(config, "cpu"),
        ("tablet", _) | (_, "usb") => is_hot(config, "usb"),
        (_, "net") => {
            let identity = |value: &str| {
                let Nic { mac, props } = Nic::parse(value);
                (mac, ["mtu", "queues"].map(|key| props.rest.get(key).cloned()), props.head)
            };
            is_hot(config, "network") || old.map(identity) == new.map(identity)
        }
        (_, bus) if options::is_disk(key) => match (old.map(Props::drive), new.map(Props::drive)) {
            (Some(old), Some(new)) if old.is_cdrom() && new.is_cdrom() => true,
            (Some(old), Some(new)) if old.head == new.head => {
                ["aio", "cache", "discard", "iothread", "queues", "ro", "ssd"]
                    .iter()
                    .all(|key| old.get(key) == new.get(key))
            }
            _ => is_hot(config, "disk") && matches!(bus, "scsi" | "virtio"),
        },
        _ => options::is_cloudinit(key),
    }
}

fn has_cloudinit_drive(config: &Config) -> bool {
    config::drives(&config.main).iter().any(|(_, drive)| drive.is_cloudinit())
}

/// Stands for rebuilding the cloud-init ISO, which reads every snippet.
pub fn generate_cloudinit(node: &Node, config: &mut Config) -> Result<()> {
    if !has_cloudinit_drive(config) {
        return Ok(());
    }
    for volid in config.snippets() {
        let snippet = Volume::parse(node, &volid)?;
        if snippet.content != "snippets" {
            bail!("{volid} is not in the snippets directory");
        }
        if snippet.existing_size()? > MIB {
            bail!("file '{}' too long - aborting", snippet.shown_path());
        }
    }
    for (_, value) in config.main.iter().filter(|(key, _)| options::family(key) == "ipconfig") {
        let addresses = Props::parse(value, &[]);
        if addresses.get("ip") == Some("dhcp") && addresses.get("gw").is_some() {
            warn!(
                "gateway specified together with DHCP at /usr/share/perl5/PVE/QemuServer.pm line 1906."
            );
        }
    }
    say!("generating cloud-init ISO");
    config.cloudinit.clear();
    Ok(())
}

pub fn update_cloudinit(node: &Node, args: &Args) -> Result<()> {
    let vmid = args.vmid()?;
    let _lock = lock::vm(node, vmid)?;
    let mut config = cfs::load(node, vmid)?;
    config.check_lock()?;
    generate_cloudinit(node, &mut config)?;
    cfs::store(node, vmid, &config)
}
