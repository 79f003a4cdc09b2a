//! What a guest's process keeps open that this node's config does not name. It ends with the process.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{pid, run_file};
use crate::files;
use crate::node::{Node, Vmid};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Held {
    /// By its id.
    Volume(String),
    /// A drive's mirror job, and the id of its target if that is on this node.
    Job(String, Option<String>),
    /// A drive's connection to the target of a migration.
    Export(String),
}

pub fn all(node: &Node, vmid: Vmid) -> Vec<Held> {
    let held = serde_json::from_str(&files::text(&run_file(node, vmid, "held"))).ok();
    held.filter(|_| pid(node, vmid).is_some()).unwrap_or_default()
}

pub fn has_volume(node: &Node, vmid: Vmid, volid: &str) -> bool {
    let is_it =
        |held: &Held| matches!(held, Held::Volume(it) | Held::Job(_, Some(it)) if it == volid);
    all(node, vmid).iter().any(is_it)
}

fn write(node: &Node, vmid: Vmid, held: &[Held]) -> Result<()> {
    let file = run_file(node, vmid, "held");
    if held.is_empty() {
        files::remove(&file)
    } else {
        files::replace(&file, serde_json::to_string(held)?)
    }
}

pub fn add(node: &Node, vmid: Vmid, more: impl IntoIterator<Item = Held>) -> Result<()> {
    write(node, vmid, &Vec::from_iter(all(node, vmid).into_iter().chain(more)))
}

pub fn release(node: &Node, vmid: Vmid, is_closed: impl Fn(&Held) -> bool) -> Result<()> {
    write(node, vmid, &Vec::from_iter(all(node, vmid).into_iter().filter(|held| !is_closed(held))))
}
