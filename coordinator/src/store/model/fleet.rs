//! What is stored about a fleet apart from its VMs.

use std::collections::{BTreeMap, BTreeSet};

use drover_proto::{FleetName, GroupName, ImageKey, Uid, now_ms, pb};
use serde::{Deserialize, Serialize};

use crate::fleet::Rollout;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FleetRecord {
    pub name: FleetName,
    /// Who gave the last command, at `since_ms`.
    pub operator: String,
    pub since_ms: i64,
    /// Why rollouts have halted since that command.
    #[serde(default)]
    pub halts: Vec<pb::Failure>,
    /// Since that command too, and only those that no VM waited for, which would show them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failed_bakes: Vec<pb::Failure>,
    /// As last applied, for the commands that have no file. A group with the default is left out.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub rollouts: BTreeMap<GroupName, Rollout>,
    /// The VMs that `node remove --force` dropped, whose markers no longer keep them from being made again.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub forgotten: BTreeSet<Uid>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub scaled: BTreeMap<GroupName, ScaledGroup>,
}

/// A group with `count: {min, max}`, and all that `scale` needs to add a VM to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ScaledGroup {
    pub min: u32,
    pub max: u32,
    pub size: u32,
    /// The digest of a secret: the fleet's source as last applied to this group.
    pub definition: String,
    /// Its local and baked images, which `scale` could not get again.
    pub images: BTreeSet<ImageKey>,
    /// The `expires` that was agreed to for the VMs to come, in seconds.
    pub expires: BTreeSet<u32>,
}

impl FleetRecord {
    /// The record after a command given now, which clears earlier halts.
    pub fn commanded_by(name: &FleetName, operator: &str) -> Self {
        let (name, operator) = (name.clone(), operator.to_owned());
        let (halts, failed_bakes, rollouts, forgotten, scaled) = Default::default();
        Self {
            name,
            operator,
            since_ms: now_ms(),
            halts,
            failed_bakes,
            rollouts,
            forgotten,
            scaled,
        }
    }

    /// What has gone wrong since the last command, beside its VMs' own failures.
    pub fn troubles(&self) -> impl Iterator<Item = &pb::Failure> {
        self.halts.iter().chain(&self.failed_bakes)
    }

    /// The digests of the secrets that it names.
    pub fn secrets(&self) -> impl Iterator<Item = &str> {
        self.scaled.values().map(|group| group.definition.as_str())
    }
}
