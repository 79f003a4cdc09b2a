//! Moving `[PENDING]` changes into a config: all on a stopped VM, some on a running one.

use anyhow::{Result, bail};

use super::drives::CLOUDINIT_BYTES;
use super::hotplug;
use crate::guest::held::{self, Held};
use crate::node::{Node, Vmid};
use crate::pve::args::Args;
use crate::pve::config::{self, Config};
use crate::pve::props::{Props, split_list};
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

/// Lists the volume of a drive that is leaving the config as unused, if the VM owns it.
pub fn detach(node: &Node, vmid: Vmid, config: &mut Config, drive: &Props) -> Result<()> {
    match owned(node, vmid, drive)? {
        Some(volume) if drive.is_cloudinit() => {
            volume.free_or_warn();
            config.cloudinit.clear();
        }
        Some(_) => drop(config.add_unused(&drive.head)?),
        None => {}
    }
    Ok(())
}

/// Frees the volume of drive `key`, if the VM owns it.
pub fn erase(node: &Node, vmid: Vmid, config: &Config, key: &str, drive: &Props) -> Result<()> {
    let Some(volume) = owned(node, vmid, drive)? else { return Ok(()) };
    if config.uses_elsewhere(key, &drive.head) {
        bail!("unable to delete '{}' - volume is still in use (snapshot?)", drive.head);
    }
    volume.free()
}

fn owned<'a>(node: &'a Node, vmid: Vmid, drive: &Props) -> Result<Option<Volume<'a>>> {
    if !drive.is_volume() || drive.is_removable() {
        return Ok(None);
    }
    Ok(Some(Volume::parse(node, &drive.head)?).filter(|volume| volume.owner == Some(vmid)))
}

/// The keys whose change failed and is still pending, and why.
pub type Failures = Vec<(String, String)>;

/// Applies the changes that `accept` allows. It is given the key and the new value, if any.
/// One that fails stays pending, and the rest go on.
fn apply(
    node: &Node,
    vmid: Vmid,
    config: &mut Config,
    accept: impl Fn(&str, Option<&str>) -> Result<bool>,
) -> Failures {
    let deleted = deletions(config).into_iter().map(|(key, force)| (key, None, force));
    let mut changed = config.pending.clone();
    changed.remove("delete");
    let changed = changed.into_iter().map(|(key, value)| (key, Some(value), false));
    let mut failures = Failures::new();
    for (key, value, force) in deleted.chain(changed) {
        let outcome = accept(&key, value.as_deref()).and_then(|accepted| {
            if accepted { apply_one(node, vmid, config, &key, value, force) } else { Ok(()) }
        });
        failures.extend(outcome.err().map(|error| (key, format!("{error:#}"))));
    }
    failures
}

fn apply_one(
    node: &Node,
    vmid: Vmid,
    config: &mut Config,
    key: &str,
    value: Option<String>,
    force: bool,
) -> Result<()> {
    match replaced_drive(config, key, value.as_deref()) {
        Some(old) if force => erase(node, vmid, config, key, &old)?,
        Some(old) => detach(node, vmid, config, &old)?,
        None => {}
    }
    if let Some(value) = value {
        config.pending.remove(key);
        config.set(key, value);
    } else {
        set_deletion(config, key, None);
        config.main.remove(key);
    }
    Ok(())
}

/// The drive that leaves the config when `key` is deleted or given `new`.
pub fn replaced_drive(config: &Config, key: &str, new: Option<&str>) -> Option<Props> {
    let old = Props::drive(config.get(key).filter(|_| options::is_drive(key))?);
    new.is_none_or(|new| Props::drive(new).head != old.head).then_some(old)
}

/// Only `qm set` fails for the changes that are left; a start or stop goes on.
pub fn apply_all(node: &Node, vmid: Vmid, config: &mut Config) -> Result<Failures> {
    let adds_cloudinit =
        config::drives(&config.pending).iter().any(|(_, drive)| drive.is_cloudinit());
    let mut failures = apply(node, vmid, config, |_, _| Ok(true));
    for (key, message) in &mut failures {
        *message = format!("unable to apply pending change {key} : {message}");
        warn!("{message}");
    }
    if adds_cloudinit {
        generate_cloudinit(node, config)?;
    }
    Ok(failures)
}

pub fn hot_plug(node: &Node, vmid: Vmid, config: &mut Config, touched: &[&str]) -> Failures {
    // Proxmox reads `hotplug` once, so a new value counts from the next call.
    let before = config.clone();
    let failures = apply(node, vmid, config, |key, value| {
        if IMMEDIATE.split(' ').any(|known| known == key) {
            return Ok(true);
        }
        if !touched.contains(&key) {
            return Ok(false);
        }
        hotplug::check(node, &before, key, value)
    });
    if has_cloudinit_drive(config) {
        for key in touched.iter().filter(|key| options::is_cloudinit(key) || **key == "name") {
            remember_unseen(config, key, before.main.get(*key));
        }
    }
    let worded = |(key, message)| (key, format!("hotplug problem - {message}"));
    failures.into_iter().map(worded).collect()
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

fn has_cloudinit_drive(config: &Config) -> bool {
    config::drives(&config.main).iter().any(|(_, drive)| drive.is_cloudinit())
}

/// Stands for rebuilding the cloud-init ISO, which reads every snippet and makes a missing volume.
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
    for (_, drive) in config::drives(&config.main).iter().filter(|(_, drive)| drive.is_cloudinit())
    {
        let volume = Volume::parse(node, &drive.head)?;
        if let Some(vmid) = volume.owner.filter(|_| volume.size().is_none()) {
            volume.storage.allocate(vmid, &volume.format, Some(&volume.name), CLOUDINIT_BYTES)?;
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
    // A running guest's medium is changed, which closes a volume that was moved away.
    held::release(
        node,
        vmid,
        |it| matches!(it, Held::Volume(id) if Props::drive(id).is_cloudinit()),
    )?;
    cfs::store(node, vmid, &config)
}
