//! Which changes a running VM takes at once.

use anyhow::{Result, bail};

use super::needs::network;
use super::pending::replaced_drive;
use crate::node::Node;
use crate::pve::config::{self, Config};
use crate::pve::options;
use crate::pve::props::{Nic, Props};

/// A change of one of these waits for a restart. Any other is taken at once, though QEMU hears
/// only of the limits.
const FIXED_DRIVE_OPTIONS: [&str; 9] =
    ["aio", "cache", "discard", "iothread", "product", "queues", "ro", "ssd", "vendor"];

/// Whether a change takes effect at once. An error if Proxmox would try, and fail.
pub fn check(node: &Node, config: &Config, key: &str, new: Option<&str>) -> Result<bool> {
    let old = config.get(key);
    Ok(match (key, options::family(key)) {
        ("cpulimit" | "cpuunits", _) => true,
        ("agent", _) => old.zip(new).is_some_and(|(old, new)| agent(old) == agent(new)),
        ("balloon", _) => (old == Some("0")) == (new == Some("0")),
        ("hotplug", _) => {
            !old.into_iter().chain(new).any(|it| it.contains("cpu") || it.contains("memory"))
        }
        ("memory", _) if config.hot_plugs("memory") => {
            if new.and_then(config::memory_mib).unwrap_or(512) < 1024 {
                bail!("memory can't be lower than 1024 MB");
            }
            true
        }
        ("vcpus", _) if config.hot_plugs("cpu") => {
            if new.and_then(|count| count.parse().ok()).is_some_and(|it: u64| it > config.cpus()) {
                bail!("you can't add more vcpus than maxcpus");
            }
            true
        }
        ("tablet", _) => config.hot_plugs("usb"),
        (_, "usb") => config.hot_plugs("usb") && config.has_modern_usb(),
        (_, "net") => check_nic(node, config, key, new)?,
        _ if options::is_disk(key) => check_drive(config, key, new)?,
        _ => options::is_cloudinit(key),
    })
}

/// The `agent` option without what may change while the VM runs.
fn agent(value: &str) -> Props {
    let mut agent = Props::parse(value, &["enabled"]);
    agent.rest.remove("fstrim_cloned_disks");
    agent
}

/// Whether the guest keeps its NIC. If not, the NIC is unplugged and a new one plugged in.
fn stays_plugged(old: Option<&str>, new: Option<&str>) -> bool {
    let identity = |value: Option<&str>| {
        let Nic { mac, props } = Nic::parse(value?);
        props.get("bridge")?;
        Some((mac, ["mtu", "queues"].map(|key| props.rest.get(key).cloned()), props.head))
    };
    identity(old).is_some() && identity(old) == identity(new)
}

fn check_nic(node: &Node, config: &Config, key: &str, new: Option<&str>) -> Result<bool> {
    let (old, plugs) = (config.get(key), config.hot_plugs("network"));
    let Some(value) = new else { return Ok(plugs) };
    let nic = Nic::parse(value).props;
    if stays_plugged(old, new) {
        let old = Nic::parse(old.unwrap_or_default()).props;
        if ["bridge", "firewall", "tag", "trunks"].iter().any(|key| old.get(key) != nic.get(key)) {
            network::check_plug(node, &nic)?;
        }
        return Ok(true);
    }
    if plugs {
        if network::check_plug(node, &nic).is_err() {
            let script = "/usr/libexec/qemu-server/pve-bridge-hotplug";
            bail!("netdev_add failed - {}", network::script_failure(node, &nic, script));
        }
        network::check_mtu(node, key, value)?;
    }
    Ok(plugs)
}

fn check_drive(config: &Config, key: &str, new: Option<&str>) -> Result<bool> {
    match (config.get(key).map(Props::drive), new.map(Props::drive)) {
        (Some(old), Some(new)) if old.is_cdrom() != new.is_cdrom() => {
            bail!("unable to change media type")
        }
        (Some(old), Some(_)) if old.is_cdrom() => return Ok(true),
        (Some(old), Some(new)) if old.head == new.head => {
            return Ok(FIXED_DRIVE_OPTIONS.iter().all(|key| old.get(key) == new.get(key)));
        }
        _ => {}
    }
    let live = config.hot_plugs("disk") && matches!(options::family(key), "scsi" | "virtio");
    let unplugs = live && replaced_drive(config, key, new).is_some();
    if unplugs && config.boot_order().iter().any(|device| device == key) {
        bail!("can't unplug bootdisk '{key}'");
    }
    Ok(live)
}
