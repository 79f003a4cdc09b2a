//! A VM's firewall file, which follows the VM. Nothing here reads its rules.

use std::path::PathBuf;

use anyhow::Result;

use super::cfs;
use crate::files;
use crate::node::{Node, Vmid};

fn path(node: &Node, vmid: Vmid) -> PathBuf {
    cfs::path(node, &format!("firewall/{vmid}.fw"))
}

/// A file that an earlier VM left under the clone's VMID goes, even if the source has none.
pub fn copy(node: &Node, source: Vmid, clone: Vmid) -> Result<()> {
    remove(node, clone);
    match std::fs::read(path(node, source)) {
        Ok(rules) => files::replace(&path(node, clone), rules),
        Err(_) => Ok(()),
    }
}

/// Proxmox does not look whether this worked.
pub fn remove(node: &Node, vmid: Vmid) {
    if cfs::is_quorate(node) {
        let _ = files::remove(&path(node, vmid));
    }
}
