//! `ha-manager groupadd`, `groupset` and `groupremove`. None checks that a node exists.

use anyhow::{Context, Result, bail};

use crate::node::Node;
use crate::pve::args::Args;
use crate::pve::ha::{GROUPS, rules};
use crate::pve::props::split_list;
use crate::pve::sections::Entry;
use crate::pve::{cfs, ha};

fn group(node: &Node, args: &Args, action: &str) -> Result<Entry> {
    if !ha::has_groups(node) {
        bail!("cannot {action} group: ha groups have been migrated to rules");
    }
    let mut entry = super::section("group", "group", args)?;
    if let Some(nodes) = entry.values.get_mut("nodes") {
        // Proxmox writes them in no fixed order, so a reader must not find its own again.
        *nodes = rules::join(split_list(nodes).collect::<Vec<_>>().iter().rev());
    }
    Ok(entry)
}

pub fn add(node: &Node, args: &Args) -> Result<()> {
    args.required("nodes")?;
    let entry = group(node, args, "create")?;
    cfs::check_quorum(node)?;
    let add = |entries: &mut Vec<Entry>| {
        if entries.iter().any(|other| other.id == entry.id) {
            bail!("ha group ID '{}' already defined", entry.id);
        }
        entries.push(entry);
        Ok(())
    };
    ha::edit(node, GROUPS, add).context("create ha group failed")
}

pub fn set(node: &Node, args: &Args) -> Result<()> {
    let changes = group(node, args, "update")?;
    let update = |entries: &mut Vec<Entry>| {
        let entry = entries.iter_mut().find(|entry| entry.id == changes.id);
        let entry = entry.with_context(|| format!("no such ha group '{}'", changes.id))?;
        super::update(entry, changes, args, ["nodes", "comment nofailback restricted"])
    };
    ha::edit(node, GROUPS, update).context("update ha group failed")
}

pub fn remove(node: &Node, args: &Args) -> Result<()> {
    let id = group(node, args, "delete")?.id;
    let remove = |entries: &mut Vec<Entry>| {
        if let Some(user) = ha::resources(node).iter().find(|it| it.get("group") == Some(&id)) {
            bail!("ha group is used by service '{}'", ha::sid(user));
        }
        entries.retain(|entry| entry.id != id);
        Ok(())
    };
    ha::edit(node, GROUPS, remove).context("delete ha group failed")
}
