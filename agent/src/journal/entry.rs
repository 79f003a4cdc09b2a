//! What the journal stores of one guest. Every field's name is a stored key.

use std::collections::BTreeMap;

use drover_proto::{Vmid, pb};
use serde::{Deserialize, Serialize};

use super::step::Step;
use crate::pve::ProcessId;
use crate::pve::drive::{file_name, is_among, owner, storage_of};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Entry {
    pub report: pb::Report,
    /// The failure that ended the work on this revision. One in `report` alone is only what can be seen now.
    pub failure: Option<pb::Failure>,
    /// The operator asked for this revision knowing that the guest is not there.
    pub may_build: bool,
    /// It was running when drover shut it down for a change, and is to be started again.
    pub resume: bool,
    /// The last revision in which it was seen shut down, so that a restart that is resumed is not made twice.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stopped_in: Option<u64>,
    /// A baking VM's one boot has been begun.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub booted: bool,
    pub open: Option<OpenStep>,
    /// The last step, if its command was killed before its worker could be seen, which may have gone on for a while.
    pub cut_short: Option<OpenStep>,
}

/// A step whose command may have left something half made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OpenStep {
    pub step: Step,
    pub vmid: Vmid,
    pub footprint: Footprint,
    pub call: CallRecord,
    /// The latest command of the rollback of `call`, if any.
    pub undo: Option<CallRecord>,
    /// A rollback has found that the guest under the VMID is ours, and has begun to remove it.
    #[serde(default)]
    pub scrapping: bool,
}

/// What a command may leave behind.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Footprint {
    /// Where it makes volumes.
    pub storages: Vec<String>,
    /// The VMID's volumes there beforehand, which it therefore did not make.
    pub volumes_before: Vec<String>,
    /// Volumes it is to erase.
    pub erases: Vec<String>,
    /// Their stamps, so that a later volume of the same name is not taken for one that was left behind.
    pub stamps: BTreeMap<String, pb::Stamp>,
    /// Proxmox leaves some of them behind even when it succeeds.
    pub leaves_some: bool,
    /// Config keys it sets.
    pub keys: Vec<String>,
    /// Where a migration makes its copies.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<Target>,
    /// The VM's process, for a move that is live.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process: Option<ProcessId>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Target {
    pub node: String,
    pub storages: Vec<String>,
    pub volumes_before: Vec<String>,
    /// The volume that each slot held, since the copies may have the same names in another order.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub slots: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CallRecord {
    /// Names its output files.
    pub id: String,
    pub command: String,
    pub since_ms: i64,
    /// The type and id of the task it starts.
    pub expects: Option<(String, Vmid)>,
    pub process: Option<ProcessId>,
    pub task: Option<String>,
    /// It has had its one SIGTERM; another could interrupt its rollback.
    pub signalled: bool,
}

impl Entry {
    /// The record of the command to follow: that of the rollback, if one is under way.
    pub(crate) fn current_call(&mut self) -> Option<&mut CallRecord> {
        let open = self.open.as_mut()?;
        Some(open.undo.as_mut().unwrap_or(&mut open.call))
    }
}

impl OpenStep {
    pub(crate) fn new(step: Step, vmid: Vmid, footprint: Footprint, call: CallRecord) -> Self {
        Self { step, vmid, footprint, call, undo: None, scrapping: false }
    }

    /// The step made this volume, or was approved to erase it.
    pub(crate) fn covers(&self, volume: &str) -> bool {
        self.has_made(volume) || is_among(&self.footprint.erases, volume)
    }

    /// The volume is named as Proxmox names new disks, lies where the command makes them, and was not there before.
    pub(crate) fn has_made(&self, volume: &str) -> bool {
        self.is_new(volume, &self.footprint.storages, &self.footprint.volumes_before)
    }

    /// The same, on the node that the command sends volumes to.
    pub(crate) fn has_sent(&self, volume: &str) -> bool {
        let target = self.footprint.target.as_ref();
        target.is_some_and(|it| self.is_new(volume, &it.storages, &it.volumes_before))
    }

    fn is_new(&self, volume: &str, storages: &[String], volumes_before: &[String]) -> bool {
        let usual = ["vm-{}-disk-", "vm-{}-cloudinit", "base-{}-disk-"]
            .map(|start| start.replace("{}", &self.vmid.to_string()));
        // A plugin may have names of its own, such as LINSTOR's `pm-1a2b3c4d_100`.
        let named_by_plugin = owner(volume).is_none() && volume.contains(&self.vmid.to_string());
        storages.iter().any(|storage| Some(storage.as_str()) == storage_of(volume))
            && (named_by_plugin || usual.iter().any(|start| file_name(volume).starts_with(start)))
            && !is_among(volumes_before, volume)
    }
}
