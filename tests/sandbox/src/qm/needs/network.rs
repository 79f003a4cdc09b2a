//! What a NIC needs of its bridge or SDN VNet.

use anyhow::{Result, bail};
use serde_json::Value;

use crate::files;
use crate::node::Node;
use crate::pve::props::{Nic, Props};
use crate::pve::{cfs, task};

/// A bridge whose `mtu` or `vlan_filtering` was left out has the kernel's default.
fn setting(node: &Node, bridge: &str, file: &str) -> Option<u32> {
    files::text(&node.path(&format!("sys/class/net/{bridge}/{file}"))).trim().parse().ok()
}

fn check_exists(node: &Node, bridge: &str) -> Result<()> {
    if !node.path(&format!("sys/class/net/{bridge}")).exists() {
        bail!("bridge '{bridge}' does not exist");
    }
    Ok(())
}

/// Only VirtIO has an MTU. VE 9 reads the bridge's even if the NIC sets none.
pub fn check_mtu(node: &Node, key: &str, value: &str) -> Result<()> {
    let nic = Nic::parse(value).props;
    let mtu: Option<u32> = nic.get("mtu").and_then(|mtu| mtu.parse().ok());
    let bridge = match (nic.get("bridge"), mtu) {
        (Some(bridge), _) if nic.head == "virtio" && (mtu.is_some() || node.is_pve9()) => bridge,
        (_, None) => return Ok(()),
        (bridge, Some(mtu)) => {
            let why = if bridge.is_some() { "not using VirtIO" } else { "no bridge configured" };
            task::log_warning(&format!("netdev {key}: ignoring MTU '{mtu}', {why}"));
            return Ok(());
        }
    };
    check_exists(node, bridge)?;
    let most = setting(node, bridge, "mtu").unwrap_or(1500);
    match mtu {
        Some(mtu @ 2..576) => {
            bail!("netdev {key}: MTU '{mtu}' is smaller than the IP minimum MTU '576'")
        }
        Some(mtu) if mtu > most => bail!(
            "netdev {key}: MTU '{mtu}' is bigger than the bridge MTU '{most}' - adjust the MTU for the network \
             device in the VM configuration, while ensuring that the bridge is configured as desired."
        ),
        _ => Ok(()),
    }
}

/// The checks of the script that puts a NIC on its bridge.
pub fn check_plug(node: &Node, nic: &Props) -> Result<()> {
    let Some(bridge) = nic.get("bridge") else { return Ok(()) };
    check_exists(node, bridge)?;
    let has_vlans = setting(node, bridge, "bridge/vlan_filtering").is_some_and(|on| on != 0);
    let has_trunks = nic.get("trunks").is_some();
    let applied = files::text(&cfs::path(node, "sdn/.running-config"));
    let applied: Value = serde_json::from_str(&applied).unwrap_or_default();
    if let Some(vnet) = applied["vnets"]["ids"].get(bridge) {
        let zone = &applied["zones"]["ids"][vnet["zone"].as_str().unwrap_or_default()];
        if zone["nodes"].as_object().is_some_and(|nodes| !nodes.contains_key(&node.spec.name)) {
            bail!("vnet {bridge} is not allowed on this node");
        }
        if !has_vlans && (has_trunks || nic.get("tag").is_some()) {
            bail!("vm vlans are not allowed on vnet {bridge}");
        }
    }
    // Open vSwitch's bridges have no such folder, and always take trunks.
    let is_linux = node.path(&format!("sys/class/net/{bridge}/bridge")).exists();
    if is_linux && has_trunks && !has_vlans {
        bail!("vlan aware feature need to be enabled to use trunks");
    }
    Ok(())
}

/// QEMU's words when that script fails. It exits with the last error number that it met.
pub fn script_failure(node: &Node, nic: &Props, script: &str) -> String {
    let is_missing = nic.get("bridge").is_some_and(|bridge| check_exists(node, bridge).is_err());
    format!("network script {script} failed with status {}", if is_missing { 512 } else { 6400 })
}
