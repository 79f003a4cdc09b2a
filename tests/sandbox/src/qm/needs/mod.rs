//! What a VM needs in order to start, in the order that a start finds out.
//!
//! Proxmox refuses some configs while it builds QEMU's command line, which is as far as
//! `qm showcmd` goes. QEMU and the bridge script refuse others later.

mod devices;
mod machine;
mod memory;
pub mod network;
mod qemu;

use anyhow::{Result, anyhow, bail};

use super::settings;
use crate::guest;
use crate::node::{Node, Vmid};
use crate::pve::args::Args;
use crate::pve::cfs;
use crate::pve::config::{self, Config};
use crate::pve::options;
use crate::pve::props::Props;
use crate::pve::volume::Volume;

/// QEMU's own output is printed after `prefix`.
pub fn check(node: &Node, vmid: Vmid, config: &Config, prefix: &str) -> Result<()> {
    if let Some(script) = config.get("hookscript") {
        settings::check_hookscript(node, script)
            .map_err(|error| anyhow!("hookscript error for {vmid} on pre-start: {error:#}\n"))?;
    }
    check_volumes(node, config, |drive| !drive.is_cloudinit())?;
    check_command(node, config)?;
    let Some(output) = qemu::refusal(node, vmid, config) else { return Ok(()) };
    output.lines().for_each(|line| say!("{prefix}{line}"));
    bail!("start failed: QEMU exited with code 1")
}

/// Prints only the start of the command line: the VM's name, CPUs and memory.
pub fn show_command(node: &Node, args: &Args) -> Result<()> {
    let vmid = args.vmid()?;
    let config = cfs::load(node, vmid)?;
    let activates = node.is_pve9() && guest::pid(node, vmid).is_none();
    check_volumes(node, &config, |_| activates)?;
    if !config.flag("template") {
        check_command(node, &config)?;
    }
    let name = config.get("name").map_or(format!("vm{vmid}"), str::to_owned);
    let [sockets, cores] = ["sockets", "cores"].map(|key| config.number(key).unwrap_or(1));
    let (most, memory) = (config.cpus(), config.memory_mib());
    let vcpus = config.number("vcpus").unwrap_or(most);
    say!(
        "/usr/bin/kvm -id {vmid} -name '{name},debug-threads=on' -smp '{vcpus},sockets={sockets},cores={cores},maxcpus={most}' -m {memory}"
    );
    Ok(())
}

fn attached(config: &Config) -> impl Iterator<Item = (String, Props)> {
    config::drives(&config.main).into_iter().filter(|(key, _)| options::is_drive(key))
}

/// The options of one family, such as `net`.
fn numbered<'c>(
    config: &'c Config,
    family: &'c str,
) -> impl Iterator<Item = (&'c String, &'c String)> {
    config.main.iter().filter(move |(key, _)| options::family(key) == family)
}

fn check_volumes(node: &Node, config: &Config, must_exist: impl Fn(&Props) -> bool) -> Result<()> {
    for (_, drive) in attached(config).filter(|(_, drive)| drive.is_volume()) {
        let volume = Volume::parse(node, &drive.head)?;
        if !volume.storage.holds(volume.content) {
            let (id, content) = (volume.storage.id(), volume.content);
            bail!("storage '{id}' does not support content-type '{content}'");
        }
        if must_exist(&drive) {
            volume.existing_size()?;
        }
    }
    Ok(())
}

fn check_command(node: &Node, config: &Config) -> Result<()> {
    machine::check_version(node, config)?;
    machine::check_firmware(node, config)?;
    devices::check_host_devices(node, config)?;
    if config.cpus() > node.spec.cores.into() {
        bail!("MAX {} vcpus allowed per VM on this node", node.spec.cores);
    }
    devices::check_display(node, config)?;
    memory::check(node, config)?;
    devices::warn_of_ignored_threads(config);
    numbered(config, "net").try_for_each(|(key, nic)| network::check_mtu(node, key, nic))?;
    config.get("machine").map_or(Ok(()), crate::pve::qemu::check_iommu)
}
