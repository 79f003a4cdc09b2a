//! What is stored about a fleet apart from its VMs.

use std::collections::{BTreeMap, BTreeSet};

use drover_proto::{FleetName, GroupName, Uid, now_ms, pb};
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
    /// As last applied, for the commands that have no file. A group with the default is left out.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub rollouts: BTreeMap<GroupName, Rollout>,
    /// The VMs that `node remove --force` dropped, whose markers no longer keep them from being made again.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub forgotten: BTreeSet<Uid>,
}

impl FleetRecord {
    /// The record after a command given now, which clears earlier halts.
    pub fn commanded_by(name: &FleetName, operator: &str) -> Self {
        let (name, operator) = (name.clone(), operator.to_owned());
        let (halts, rollouts, forgotten) = Default::default();
        Self { name, operator, since_ms: now_ms(), halts, rollouts, forgotten }
    }
}
