//! High availability: its config files, and the manager in the daemon.

pub mod feasibility;
pub mod manager;
pub mod placement;
pub mod rules;

use anyhow::Result;

use super::sections::{self, Entry};
use super::{cfs, lock};
use crate::files;
use crate::node::{Node, Vmid};

pub const RESOURCES: &str = "ha/resources.cfg";
pub const GROUPS: &str = "ha/groups.cfg";
pub const RULES: &str = "ha/rules.cfg";

/// Set for the commands that the manager runs, which act and do not queue.
pub const MANAGER_VARIABLE: &str = "DROVER_SANDBOX_HA_MANAGER";

pub fn read(node: &Node, file: &str) -> Vec<Entry> {
    sections::parse(&files::text(&cfs::path(node, file)))
}

pub fn resources(node: &Node) -> Vec<Entry> {
    read(node, RESOURCES)
}

/// `vm:100`.
pub fn sid(resource: &Entry) -> String {
    format!("{}:{}", resource.kind, resource.id)
}

/// VE 9 has groups only until the manager has turned them into rules.
pub fn has_groups(node: &Node) -> bool {
    !node.is_pve9() || !read(node, GROUPS).is_empty()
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

pub fn edit(
    node: &Node,
    file: &str,
    change: impl FnOnce(&mut Vec<Entry>) -> Result<()>,
) -> Result<()> {
    let _lock = lock::cluster(node, "domain-ha")?;
    let mut entries = read(node, file);
    change(&mut entries)?;
    cfs::write(node, file, &sections::print(&entries))
}

/// With `purge`, VE 9 also takes the VM out of every rule, and deletes the rules left empty.
pub fn remove(node: &Node, vmid: Vmid, purge: bool) -> Result<()> {
    edit(node, RESOURCES, |entries| {
        entries.retain(|entry| entry.id != vmid.to_string());
        Ok(())
    })?;
    if !purge || !node.is_pve9() {
        return Ok(());
    }
    edit(node, RULES, |entries| {
        entries.retain_mut(|entry| {
            let mut left = rules::Rule::of(entry).resources;
            left.remove(&format!("vm:{vmid}"));
            entry.values.insert("resources".to_owned(), rules::join(&left));
            !left.is_empty()
        });
        Ok(())
    })
}

pub fn request_state(node: &Node, vmid: Vmid, state: &str) -> Result<()> {
    edit(node, RESOURCES, |entries| {
        for entry in entries.iter_mut().filter(|entry| entry.id == vmid.to_string()) {
            entry.values.insert("state".to_owned(), state.to_owned());
        }
        Ok(())
    })
}
