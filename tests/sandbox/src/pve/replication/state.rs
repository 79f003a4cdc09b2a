//! What a node remembers of the jobs that it has run.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Job;
use crate::files;
use crate::node::{Node, Vmid};
use crate::pve::lock::{self, Mode};

const FILE: &str = "/var/lib/pve-manager/pve-replication-state.json";
const LOCK: &str = "/var/lib/pve-manager/pve-replication-state.lck";

/// Times are seconds since the epoch, and 0 is never.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct State {
    pub last_node: String,
    pub last_iteration: u64,
    pub last_try: u64,
    pub last_sync: u64,
    pub fail_count: u64,
    pub storeid_list: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The process that is running the job, and when it started, in ticks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ptime: Option<u64>,
}

/// By VMID, then by [`key`].
type States = BTreeMap<Vmid, BTreeMap<String, State>>;

pub fn key(target: &str) -> String {
    format!("local/{target}")
}

fn all(node: &Node) -> States {
    serde_json::from_str(&files::text(&node.path(FILE))).unwrap_or_default()
}

fn edit(node: &Node, change: impl FnOnce(&mut States)) -> Result<()> {
    let _lock = lock::file(node, LOCK, Mode::Exclusive, node.patience(10))?;
    let mut states = all(node);
    change(&mut states);
    states.retain(|_, of_guest| !of_guest.is_empty());
    files::replace(&node.path(FILE), serde_json::to_string(&states)?)
}

pub fn read(node: &Node, job: &Job) -> Option<State> {
    all(node).remove(&job.guest())?.remove(&key(job.target()))
}

pub fn write(node: &Node, job: &Job, state: Option<&State>) -> Result<()> {
    edit(node, |states| {
        let of_guest = states.entry(job.guest()).or_default();
        of_guest.remove(&key(job.target()));
        of_guest.extend(state.map(|state| (key(job.target()), state.clone())));
    })
}

pub fn forget(node: &Node, vmid: Vmid) -> Result<()> {
    if !all(node).contains_key(&vmid) {
        return Ok(());
    }
    edit(node, |states| drop(states.remove(&vmid)))
}

pub fn keep_only(node: &Node, jobs: &[Job]) -> Result<()> {
    edit(node, |states| {
        for (vmid, of_guest) in states {
            let is_for = |job: &Job, name: &str| job.guest() == *vmid && key(job.target()) == name;
            of_guest.retain(|name, _| jobs.iter().any(|job| is_for(job, name)));
        }
    })
}

/// Gives a migration's target the guest's states, as they read from there. The source keeps its own.
pub fn transfer(node: &Node, vmid: Vmid, target: &Node) -> Result<()> {
    let mut of_guest = all(node).remove(&vmid).unwrap_or_default();
    if let Some(state) = of_guest.remove(&key(&target.spec.name)) {
        of_guest.insert(key(&node.spec.name), state);
    }
    edit(target, |states| drop(states.insert(vmid, of_guest)))
}
