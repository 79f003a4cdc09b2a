//! Nodes that drop out of their cluster, and come back.

use anyhow::Result;

use super::services::{self, Service};
use crate::faults::Switch;
use crate::node::{Node, UNLOGGED_VARIABLE};
use crate::pve::{cfs, ha, rrd};
use crate::{files, process};

pub fn power_off(node: &Node) -> Result<()> {
    Switch::Down.set(node, Some("1"))?;
    process::kill_all(&node.sandbox, Some(&node.spec.id))?;
    // A tmpfs on a real node.
    super::build::empty(&node.path("var/run/qemu-server"))?;
    cfs::publish_members(node)
}

pub fn power_on(node: &Node) -> Result<()> {
    Switch::Booting.set(node, Some("1"))?;
    Switch::Down.set(node, None)?;
    come_back(node)
}

pub fn isolate(node: &Node) -> Result<()> {
    Switch::Isolated.set(node, Some("1"))?;
    let agent = Service::named(&node.sandbox, &node.spec.id)?;
    if agent.running().is_some() {
        agent.kill()?;
    }
    cfs::publish_members(node)
}

pub fn rejoin(node: &Node) -> Result<()> {
    if !Switch::Isolated.is_on(node) {
        return Ok(());
    }
    Switch::Isolated.set(node, None)?;
    if Switch::Down.is_on(node) {
        return Ok(());
    }
    come_back(node)?;
    restart_agent(node)
}

/// Does nothing on a node that never had an agent.
pub fn restart_agent(node: &Node) -> Result<()> {
    let agent = Service::named(&node.sandbox, &node.spec.id)?;
    if agent.has_joined() { agent.start() } else { Ok(()) }
}

fn come_back(node: &Node) -> Result<()> {
    cfs::publish_members(node)?;
    rrd::request_refresh(node);
    finish_boots(node)
}

/// A node waits for quorum before it starts its `onboot` VMs, and leaves those under HA alone.
pub fn finish_boots(cluster: &Node) -> Result<()> {
    for node in cluster.members() {
        if !Switch::Booting.is_on(&node) || Switch::Down.is_on(&node) || !cfs::is_quorate(&node) {
            continue;
        }
        Switch::Booting.set(&node, None)?;
        let log = files::append(&node.sandbox.dir.join("logs/onboot.log"))?;
        for vmid in cfs::local_vmids(&node) {
            let wanted = cfs::peek(&node, vmid)
                .is_some_and(|config| config.flag("onboot") && !config.flag("template"));
            if wanted && !ha::intercepts(&node, vmid) {
                let mut qm = services::on_node(&node, node.path("usr/sbin/qm"))?;
                qm.args(["start", &vmid.to_string()]).env(UNLOGGED_VARIABLE, "1");
                qm.stdout(log.try_clone()?).stderr(log.try_clone()?).status()?;
            }
        }
    }
    Ok(())
}
