//! Evidence that Proxmox has copied a disk. The copy has another stamp, as someone else's disk in that slot would.

use std::fs;

use drover_proto::{Vmid, unix_ms};

use super::ledger::LedgerEntry;
use super::volume::Volume;
use crate::pve::runner::read_tail;
use crate::pve::storage::{Storage, find};
use crate::pve::{Node, Upid, storage_of};

/// Tasks and LVM count whole seconds.
const SLACK_MS: i64 = 1000;

/// Whether the VM still has the disk that a volume may be a copy of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Original {
    Gone,
    Remains,
}

pub struct CopyEvidence<'a> {
    pub node: &'a Node,
    pub storages: &'a [Storage],
    pub vmid: Vmid,
    /// The ledger was written on another node.
    pub migrated: bool,
}

impl CopyEvidence<'_> {
    pub fn shows_copy(&self, original: &LedgerEntry, copy: &Volume, state: Original) -> bool {
        let home = storage_of(&original.volume);
        let storage = find(self.storages, home);
        let is_local = !storage.is_some_and(Storage::is_shared);
        let suffix = |volume: &str| volume.rsplit_once('.').map(|(_, it)| it.to_owned());
        let elsewhere =
            home != copy.drive.storage() || suffix(&original.volume) != suffix(copy.id());
        let made_it = |task: &Upid| match task.kind.as_str() {
            "qmmove" => elsewhere && self.ran_at(task, copy),
            // No other task leaves the original behind.
            _ if state == Original::Remains => false,
            // It left this node, so it has come back.
            "qmigrate" => (is_local || elsewhere) && self.succeeded(task),
            // LVM-thin rolls back by making the volume anew.
            "qmrestore" | "qmrollback" => self.ran_at(task, copy),
            "qmsnapshot" | "qmdelsnapshot" => {
                storage.is_some_and(Storage::has_volume_chains) && self.ran_at(task, copy)
            }
            _ => false,
        };
        let since = original.stamp.as_ref().map_or(0, |stamp| stamp.born_ms / 1000);
        (self.migrated && state == Original::Gone && (is_local || elsewhere))
            || (self.node.tasks_since(since).iter())
                .any(|task| task.id == self.vmid.to_string() && made_it(task))
    }

    fn succeeded(&self, task: &Upid) -> bool {
        read_tail(&self.node.task_log(task), 256)
            .is_ok_and(|end| end.contains("TASK OK") || end.contains("TASK WARNINGS"))
    }

    /// The volume was made while the task ran, or nothing says when it was.
    fn ran_at(&self, task: &Upid, copy: &Volume) -> bool {
        let ended = fs::metadata(self.node.task_log(task)).and_then(|log| log.modified());
        ended.is_ok_and(|ended| {
            let span = task.started * 1000 - SLACK_MS..=unix_ms(ended) + SLACK_MS;
            task.worker().is_alive() || copy.born_ms().is_none_or(|born| span.contains(&born))
        })
    }
}
