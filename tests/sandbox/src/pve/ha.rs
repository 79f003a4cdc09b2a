//! High availability: the resource list, and requests for the manager in the daemon.

use std::path::PathBuf;

use anyhow::Result;

use super::sections::{self, Entry};
use super::{cfs, lock};
use crate::files;
use crate::node::{Node, Vmid};

const FILE: &str = "ha/resources.cfg";

/// Set for the commands that the manager runs, which act and do not queue.
pub const MANAGER_VARIABLE: &str = "DROVER_SANDBOX_HA_MANAGER";

pub fn resources(node: &Node) -> Vec<Entry> {
    sections::parse(&files::text(&cfs::path(node, FILE)))
}

pub fn find(node: &Node, vmid: Vmid) -> Option<Entry> {
    resources(node).into_iter().find(|entry| entry.id == vmid.to_string())
}

pub fn wanted_state(entry: &Entry) -> &str {
    match entry.get("state") {
        None | Some("enabled") => "started",
        Some(state) => state,
    }
}

/// Whether a start, stop or migration of this VM only queues a request.
pub fn intercepts(node: &Node, vmid: Vmid) -> bool {
    std::env::var_os(MANAGER_VARIABLE).is_none()
        && find(node, vmid).is_some_and(|entry| wanted_state(&entry) != "ignored")
}

pub fn edit(node: &Node, change: impl FnOnce(&mut Vec<Entry>) -> Result<()>) -> Result<()> {
    let _lock = lock::cluster(node, "domain-ha")?;
    let mut entries = resources(node);
    change(&mut entries)?;
    cfs::write(node, FILE, &sections::print(&entries))
}

pub fn remove(node: &Node, vmid: Vmid) -> Result<()> {
    edit(node, |entries| {
        entries.retain(|entry| entry.id != vmid.to_string());
        Ok(())
    })
}

pub fn request_state(node: &Node, vmid: Vmid, state: &str) -> Result<()> {
    edit(node, |entries| {
        for entry in entries.iter_mut().filter(|entry| entry.id == vmid.to_string()) {
            entry.values.insert("state".to_owned(), state.to_owned());
        }
        Ok(())
    })
}

/// Holds the target node of a queued migration.
pub fn migration_request(node: &Node, vmid: Vmid) -> PathBuf {
    cfs::path(node, &format!("ha/.migrate-{vmid}"))
}
