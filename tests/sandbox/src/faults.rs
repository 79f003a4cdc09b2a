//! Injected faults, kept as files under `DIR/faults` so that every stand-in sees them.
//!
//! Waiting on a fault uses only `stat` and `readlink`. Neither counts in `/proc/PID/io`, so a
//! stalled process shows no sign of life.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::files;
use crate::layout::Sandbox;
use crate::node::{Node, Vmid};
use crate::pve::task;

/// A lasting state of one node.
pub enum Switch<'a> {
    QuorumLost,
    /// Without power.
    Down,
    /// Without a network.
    Isolated,
    /// Powered on again, with its `onboot` VMs yet to start.
    Booting,
    HaStalled,
    HaRecovers,
    CopyRate,
    Storage(&'a str),
    IgnoresShutdown(Vmid),
}

impl Switch<'_> {
    fn path(&self, node: &Node) -> PathBuf {
        let name = match self {
            Self::QuorumLost => "quorum-lost".to_owned(),
            Self::Down => "down".to_owned(),
            Self::Isolated => "isolated".to_owned(),
            Self::Booting => "booting".to_owned(),
            Self::HaStalled => "ha-stalled".to_owned(),
            Self::HaRecovers => "ha-recovers".to_owned(),
            Self::CopyRate => "copy-rate".to_owned(),
            Self::Storage(id) => format!("storage-{id}"),
            Self::IgnoresShutdown(vmid) => format!("ignores-shutdown-{vmid}"),
        };
        node.sandbox.dir.join("faults/nodes").join(&node.spec.id).join(name)
    }

    pub fn get(&self, node: &Node) -> Option<String> {
        Some(fs::read_link(self.path(node)).ok()?.to_string_lossy().into_owned())
    }

    pub fn is_on(&self, node: &Node) -> bool {
        self.get(node).is_some()
    }

    pub fn set(&self, node: &Node, value: Option<&str>) -> Result<()> {
        match value {
            Some(value) => files::link(value, &self.path(node)),
            None => files::remove(&self.path(node)),
        }
    }
}

/// Bytes of data per second; `None` is unlimited.
pub fn copy_rate(node: &Node) -> Option<u64> {
    Switch::CopyRate.get(node)?.parse().ok()
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Health {
    Ok,
    Offline,
    Hung,
    Full,
}

pub fn health(node: &Node, storage: &str) -> Health {
    let state = Switch::Storage(storage).get(node);
    state.and_then(|state| Health::from_str(&state, false).ok()).unwrap_or(Health::Ok)
}

/// A storage's health, once it no longer hangs.
pub fn health_when_responsive(node: &Node, storage: &str) -> Result<Health> {
    node.wait_for(None, || health(node, storage) != Health::Hung)?;
    Ok(health(node, storage))
}

/// The name of a value on the command line.
pub fn name_of(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// A place inside a command.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Point {
    /// Before the work; inside the worker, if the verb has one
    Begin,
    /// create: stub written, no worker yet. clone: temporary config written. template: flag set.
    /// migrate, snapshot, delsnapshot, rollback: locked. move, resize: volume changed, config not
    Stub,
    /// A disk is allocated and in no config
    Allocated,
    /// Part of a disk is copied
    Copying,
    /// migrate, live: the target's guest waits, and its disks are empty
    Started,
    /// migrate, live: the disks are mirrored, and part of the memory is sent
    Memory,
    /// migrate, live: the memory is sent, and both guests are paused
    Switched,
    /// migrate: the config names the target's volumes, and is still on the source
    Rewritten,
    /// migrate: the config is on the target
    Moved,
    /// migrate, live: the target's guest runs, and the source's is not yet stopped
    Resumed,
    /// destroy: disks freed, config untouched. migrate: moved, still locked. move: the disk, or
    /// with --delete its source, is in no config
    Freed,
    /// destroy: the config is only `lock: destroyed`
    Emptied,
    /// The work is done and not yet reported
    End,
}

#[derive(Serialize, Deserialize)]
pub enum Effect {
    Pause,
    Fail(String),
    Warn(String),
}

/// Springs once, on the first matching call to reach its point.
#[derive(Serialize, Deserialize)]
pub struct Trap {
    pub nodes: Vec<String>,
    pub vmid: Option<Vmid>,
    pub effect: Effect,
}

pub fn trap_dir(sandbox: &Sandbox, verb: &str, point: Point) -> PathBuf {
    sandbox.dir.join(format!("faults/traps/{verb}.{}", name_of(&point)))
}

/// Exists while a call is paused at the point.
pub fn arrival_file(sandbox: &Sandbox, verb: &str, point: Point) -> PathBuf {
    sandbox.dir.join(format!("faults/arrived/{verb}.{}", name_of(&point)))
}

pub fn is_trapped(node: &Node, point: Point) -> bool {
    !files::names(&trap_dir(&node.sandbox, node.call.get().0, point)).is_empty()
}

/// Marks that the running call has reached `point`, and springs a trap set there.
pub fn reach(node: &Node, point: Point) -> Result<()> {
    let (verb, vmid) = node.call.get();
    let passed = files::append(&node.sandbox.dir.join("logs/points.log"))?;
    files::print_line(passed, format!("{verb} {} {}", name_of(&point), node.spec.id));
    let dir = trap_dir(&node.sandbox, verb, point);
    let claim = |name: String| {
        let trap: Trap = serde_json::from_str(&files::text(&dir.join(&name))).ok()?;
        let ours = trap.nodes.contains(&node.spec.id) && (trap.vmid.is_none() || trap.vmid == vmid);
        // Of several racing calls, only one can remove the file.
        (ours && fs::remove_file(dir.join(name)).is_ok()).then_some(trap.effect)
    };
    match files::names(&dir).into_iter().find_map(claim) {
        None => {}
        Some(Effect::Fail(message)) => bail!(message),
        Some(Effect::Warn(message)) => task::log_warning(&message),
        Some(Effect::Pause) => {
            let (qm, worker) = task::pids();
            let arrival = serde_json::json!({
                "node": node.spec.id, "vmid": vmid, "qm": qm, "worker": worker,
                "pid": std::process::id(),
            });
            let file = arrival_file(&node.sandbox, verb, point);
            files::replace(&file, format!("{arrival}\n"))?;
            node.wait_for(None, || !file.exists())?;
        }
    }
    Ok(())
}
