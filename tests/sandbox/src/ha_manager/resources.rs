//! `ha-manager config`, `add`, `set`, `remove` and `migrate`.

use anyhow::{Context, Result, bail};

use crate::node::{Node, Vmid};
use crate::pve::args::Args;
use crate::pve::ha::placement::Placement;
use crate::pve::ha::{GROUPS, RESOURCES, manager};
use crate::pve::sections::Entry;
use crate::pve::{cfs, ha};

/// The VMID of the resource named, and its options.
fn resource(node: &Node, args: &Args) -> Result<(Vmid, Entry)> {
    if args.get("group").is_some() && !ha::has_groups(node) {
        bail!("invalid parameter 'group': ha groups have been migrated to rules");
    }
    if args.get("comment").is_some_and(|comment| comment.contains(['\n', '\r'])) {
        bail!("property 'comment' contains a line feed");
    }
    let mut entry = super::section("vm", "sid", args)?;
    entry.id = entry.id.trim_start_matches("vm:").to_owned();
    Ok((entry.id.parse()?, entry))
}

pub fn list(node: &Node, _: &Args) -> Result<()> {
    for Entry { kind, id, values } in ha::resources(node) {
        let lines =
            String::from_iter(values.iter().map(|(key, value)| format!("\t{key} {value}\n")));
        say!("{kind}:{id}\n{lines}");
    }
    Ok(())
}

pub fn add(node: &Node, args: &Args) -> Result<()> {
    cfs::check_quorum(node)?;
    let (vmid, entry) = resource(node, args)?;
    cfs::locate(node, vmid)
        .with_context(|| format!("resource 'vm:{vmid}' does not exist in cluster"))?;
    let add = |entries: &mut Vec<Entry>| {
        if entries.iter().any(|other| other.id == entry.id) {
            bail!("resource ID 'vm:{vmid}' already defined");
        }
        entries.push(entry);
        Ok(())
    };
    ha::edit(node, RESOURCES, add).context("create resource failed")
}

/// Unlike `add`, this checks that the group exists.
pub fn set(node: &Node, args: &Args) -> Result<()> {
    let (vmid, changes) = resource(node, args)?;
    if let Some(group) = args.get("group")
        && ha::read(node, GROUPS).iter().all(|known| known.id != group)
    {
        bail!("HA group '{group}' does not exist");
    }
    let update = |entries: &mut Vec<Entry>| {
        let entry = entries.iter_mut().find(|entry| entry.id == changes.id);
        let entry = entry.with_context(|| format!("no such resource 'vm:{vmid}'"))?;
        let optional = "comment failback group max_relocate max_restart state";
        super::update(entry, changes, args, ["", optional])
    };
    let failure =
        if node.is_pve9() { "update resources config failed" } else { "update resource failed" };
    ha::edit(node, RESOURCES, update).context(failure)
}

pub fn remove(node: &Node, args: &Args) -> Result<()> {
    let (vmid, _) = resource(node, args)?;
    ha::find(node, vmid)
        .with_context(|| format!("cannot delete service 'vm:{vmid}', not HA managed!"))?;
    ha::remove(node, vmid, args.get("purge") != Some("0")).context("delete resource failed")
}

pub fn migrate(node: &Node, args: &Args) -> Result<()> {
    request_migration(node, resource(node, args)?.0, args.required("node")?)
}

/// Queues even a request that it reports as blocked. Node affinity blocks none.
pub fn request_migration(node: &Node, vmid: Vmid, target: &str) -> Result<()> {
    let sid = format!("vm:{vmid}");
    if !ha::intercepts(node, vmid) {
        bail!("resource '{sid}' is not HA managed");
    }
    cfs::check_quorum(node)?;
    let placement = Placement::read(node);
    manager::queue_migration(node, &sid, target)?;
    let blocker = |other: &String| {
        format!(
            "\n- resource '{other}' on target node '{target}' in negative affinity with resource '{sid}'"
        )
    };
    let blockers: String = placement.blockers(&sid, target).iter().map(blocker).collect();
    if !blockers.is_empty() {
        bail!("cannot migrate resource '{sid}' to node '{target}':\n{blockers}");
    }
    for other in placement.partners(&sid) {
        say!(
            "also migrate resource '{other}' in positive affinity with resource '{sid}' to target node '{target}'"
        );
    }
    Ok(())
}
