//! `qm start`, `stop`, `shutdown` and `reboot`. Under HA the first three only queue a request.

use std::time::Duration;

use anyhow::{Result, bail};

use super::{incoming, needs, pending};
use crate::faults::Switch;
use crate::guest;
use crate::node::{Node, Vmid};
use crate::pve::args::Args;
use crate::pve::config::Config;
use crate::pve::{cfs, ha, lock, task};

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
    needs::check(node, vmid, &config, "")?;
    guest::spawn(node, vmid, &config)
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
