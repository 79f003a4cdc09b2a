//! `qm start`, `stop`, `shutdown` and `reboot`. Under HA the first three only queue a request.

use std::time::Duration;

use anyhow::{Result, bail};

use super::{incoming, pending};
use crate::faults::Switch;
use crate::guest;
use crate::node::{Node, Vmid};
use crate::pve::args::Args;
use crate::pve::config::{self, Config};
use crate::pve::props::{Nic, Props};
use crate::pve::volume::Volume;
use crate::pve::{cfs, ha, lock, mapping, options, task};

fn ask_ha(node: &Node, vmid: Vmid, action: &str, state: &str) -> Result<()> {
    task::run(node, &format!("ha{action}"), vmid, || {
        say!("Requesting HA {action} for VM {vmid}");
        ha::request_state(node, vmid, state)
    })
}

pub fn start(node: &Node, args: &Args) -> Result<()> {
    let vmid = args.vmid()?;
    cfs::check_quorum(node)?;
    if let Some(source) = args.get("migratedfrom") {
        return incoming::start(node, args, &node.member(source)?);
    }
    if ha::intercepts(node, vmid) {
        return ask_ha(node, vmid, "start", "started");
    }
    task::run(node, "qmstart", vmid, || boot(node, vmid, args.flag("skiplock")))
}

pub fn boot(node: &Node, vmid: Vmid, skiplock: bool) -> Result<()> {
    let _lock = lock::vm(node, vmid)?;
    let mut config = cfs::load(node, vmid)?;
    let before = config.print();
    if config.flag("template") {
        bail!("you can't start a vm if it's a template");
    }
    if config.get("lock") == Some("suspended") {
        config.main.retain(|key, _| {
            !matches!(key.as_str(), "lock" | "vmstate" | "runningcpu" | "runningmachine")
        });
    }
    if !skiplock {
        config.check_lock()?;
    }
    if guest::pid(node, vmid).is_some() {
        bail!("VM {vmid} already running");
    }
    let prepared = pending::apply_all(node, vmid, &mut config)
        .and_then(|_left| pending::generate_cloudinit(node, &mut config));
    if config.print() != before {
        cfs::store(node, vmid, &config)?;
    }
    prepared?;
    check_needs(node, vmid, &config, "")?;
    guest::spawn(node, vmid, &config)
}

/// Checks what QEMU needs of the node. QEMU's own output is printed after `prefix`.
pub fn check_needs(node: &Node, vmid: Vmid, config: &Config, prefix: &str) -> Result<()> {
    if config.cpus() > node.spec.cores.into() {
        bail!("MAX {} vcpus allowed per VM on this node", node.spec.cores);
    }
    if config.get("bios") == Some("ovmf") && config.get("efidisk0").is_none() {
        task::log_warning("no efidisk configured! Using temporary efivars disk.");
    }
    for (key, drive) in
        config::drives(&config.main).iter().filter(|(key, _)| options::is_drive(key))
    {
        if drive.is_volume() && !drive.is_cloudinit() {
            Volume::parse(node, &drive.head)?.existing_size()?;
        }
        let has_own_controller =
            options::family(key) == "virtio" || config.get("scsihw") == Some("virtio-scsi-single");
        if drive.get("iothread") == Some("1") && !has_own_controller {
            task::log_warning(
                "iothread is only valid with virtio disk or virtio-scsi-single controller, ignoring",
            );
        }
    }
    for (key, value) in &config.main {
        match options::family(key) {
            "net" => check_bridge(node, vmid, key, &Nic::parse(value), prefix)?,
            "hostpci" => check_mapping(node, &Props::parse(value, &["host"]))?,
            _ => {}
        }
    }
    Ok(())
}

fn check_bridge(node: &Node, vmid: Vmid, key: &str, nic: &Nic, prefix: &str) -> Result<()> {
    let missing = |bridge: &&str| !node.path(&format!("sys/class/net/{bridge}")).exists();
    let Some(bridge) = nic.props.get("bridge").filter(missing) else { return Ok(()) };
    if node.is_pve9() {
        bail!("bridge '{bridge}' does not exist");
    }
    let (script, index) = ("/usr/libexec/qemu-server/pve-bridge", key.trim_start_matches("net"));
    say!("{prefix}bridge '{bridge}' does not exist");
    say!(
        "{prefix}kvm: -netdev type=tap,id={key},ifname=tap{vmid}i{index},script={script},downscript={script}down: network script {script} failed with status 512"
    );
    bail!("start failed: QEMU exited with code 1")
}

fn check_mapping(node: &Node, device: &Props) -> Result<()> {
    let Some(name) = device.get("mapping") else { return Ok(()) };
    if !mapping::is_on(node, "pci", name) {
        bail!("PCI device mapping not found for '{name}'");
    }
    Ok(())
}

pub fn stop(node: &Node, args: &Args) -> Result<()> {
    let vmid = args.vmid()?;
    if let Some(holder) = args.get("migratedfrom") {
        return incoming::stop(node, vmid, holder);
    }
    if ha::intercepts(node, vmid) {
        return ask_ha(node, vmid, "stop", "stopped");
    }
    task::run(node, "qmstop", vmid, || halt(node, vmid, args, false))
}

pub fn shutdown(node: &Node, args: &Args) -> Result<()> {
    let vmid = args.vmid()?;
    guest::check_config_is_here(node, vmid)?;
    if guest::pid(node, vmid).is_none() {
        warn!("VM {vmid} not running");
    }
    if ha::intercepts(node, vmid) {
        return ask_ha(node, vmid, "stop", "stopped");
    }
    task::run(node, "qmshutdown", vmid, || halt(node, vmid, args, true))
}

pub fn reboot(node: &Node, args: &Args) -> Result<()> {
    let vmid = args.vmid()?;
    guest::check_config_is_here(node, vmid)?;
    if guest::pid(node, vmid).is_none() {
        bail!("VM {vmid} not running");
    }
    task::run(node, "qmreboot", vmid, || {
        halt(node, vmid, args, true).and_then(|()| boot(node, vmid, false))
    })
}

fn halt(node: &Node, vmid: Vmid, args: &Args, ask_guest: bool) -> Result<()> {
    let _lock = lock::vm(node, vmid)?;
    guest::check_config_is_here(node, vmid)?;
    if guest::pid(node, vmid).is_none() {
        return Ok(());
    }
    let config = cfs::load(node, vmid)?;
    if !args.flag("skiplock") {
        config.check_lock()?;
    }
    let timeout = Duration::from_secs(args.number("timeout").unwrap_or(60));
    let heeded = || !Switch::IgnoresShutdown(vmid).is_on(node) || guest::pid(node, vmid).is_none();
    if ask_guest && !node.wait_for(Some(timeout), heeded)? {
        if !args.flag("forceStop") {
            bail!("VM quit/powerdown failed - got timeout");
        }
        warn!("VM still running - terminating now with SIGTERM");
    }
    power_off(node, vmid, config)
}

/// Ends the guest and applies what is pending. The caller holds the lock.
pub fn power_off(node: &Node, vmid: Vmid, mut config: Config) -> Result<()> {
    guest::end(node, vmid)?;
    if !config.pending.is_empty()
        && let Err(error) = pending::apply_all(node, vmid, &mut config)
            .and_then(|_left| cfs::store(node, vmid, &config))
    {
        warn!("{error:#}");
    }
    Ok(())
}
