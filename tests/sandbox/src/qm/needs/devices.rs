//! The display, and the node's devices that a VM is given.

use anyhow::{Result, bail};

use super::machine::MachineType;
use super::{attached, numbered};
use crate::files;
use crate::node::Node;
use crate::pve::config::Config;
use crate::pve::props::Props;
use crate::pve::{mapping, options, qemu, schema, task};

/// The ports of the older USB controller.
const OLD_USB_PORTS: u32 = 5;

/// A device that is named by its address is taken to exist.
pub fn check_host_devices(node: &Node, config: &Config) -> Result<()> {
    for (_, value) in numbered(config, "hostpci") {
        check_pci(node, config, &Props::parse(value, &["host"]))?;
    }
    for (key, value) in numbered(config, "usb") {
        let is_high = schema::indexed(key).is_some_and(|(_, index)| index >= OLD_USB_PORTS);
        if is_high && !config.has_modern_usb() {
            bail!(
                "using {key} is only possible with machine type >= 7.1 and ostype l26 or windows > 7"
            );
        }
        let device = Props::parse(value, &["host"]);
        if let Some(name) = device.get("mapping").filter(|it| !mapping::is_on(node, "usb", it)) {
            bail!("USB device mapping not found for '{name}'");
        }
    }
    for family in ["serial", "parallel"] {
        if numbered(config, family).any(|(_, path)| path != "socket" && !node.path(path).exists()) {
            bail!("no such {family} device");
        }
    }
    Ok(())
}

fn check_pci(node: &Node, config: &Config, device: &Props) -> Result<()> {
    match (device.head.is_empty(), device.get("mapping")) {
        (false, Some(_)) => bail!("Cannot set both 'host' and 'mapping'."),
        (true, None) => bail!("Either 'host' or 'mapping' must be set."),
        (true, Some(name)) if !mapping::is_on(node, "pci", name) => {
            bail!("PCI device mapping not found for '{name}'")
        }
        _ => {}
    }
    let is_q35 = MachineType::of(config).is_q35();
    if device.flag("pcie") && !is_q35 {
        bail!("q35 machine model is not enabled");
    }
    let conflicts = [
        (config.get("vga") != Some("none"), "requires VGA mode to be 'none'"),
        (device.get("rombar").is_some() && !device.flag("rombar"), "requires rombar to be enabled"),
        (device.flag("x-vga"), "is not compatible with x-vga"),
        (device.get("mdev").is_some(), "is not compatible with mdev"),
        (is_q35, "is not compatible with q35"),
    ];
    match conflicts.iter().find(|(applies, _)| *applies && device.flag("legacy-igd")) {
        Some((_, conflict)) => bail!("legacy IGD assignment {conflict}"),
        None => Ok(()),
    }
}

/// Proxmox starts a VM with `vga: serial0` and no such port. It then has no console.
pub fn check_display(node: &Node, config: &Config) -> Result<()> {
    let display = Props::parse(config.get("vga").unwrap_or_default(), &["type"]);
    let kind = display.head.as_str();
    let has_gpu = || files::names(&node.path("dev/dri")).iter().any(|it| it.starts_with("renderD"));
    if kind == "virtio-gl" && !has_gpu() {
        bail!(
            "no DRM render node detected (/dev/dri/renderD*), no GPU? - needed for '{kind}' display"
        );
    }
    config.get("vga").map_or(Ok(()), qemu::check_clipboard)
}

pub fn warn_of_ignored_threads(config: &Config) {
    for (key, drive) in attached(config) {
        let has_own_controller =
            options::family(&key) == "virtio" || config.get("scsihw") == Some("virtio-scsi-single");
        if drive.flag("iothread") && !has_own_controller {
            task::log_warning(
                "iothread is only valid with virtio disk or virtio-scsi-single controller, ignoring",
            );
        }
    }
}
