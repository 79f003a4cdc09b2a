//! What is stored about a fleet apart from its VMs.

use drover_proto::{FleetName, now_ms, pb};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FleetRecord {
    pub name: FleetName,
    /// Who gave the last command, at `since_ms`.
    pub operator: String,
    pub since_ms: i64,
    /// Why rollouts have halted since that command.
    #[serde(default)]
    pub halts: Vec<pb::Failure>,
}

impl FleetRecord {
    /// The record after a command given now, which clears earlier halts.
    pub fn commanded_by(name: &FleetName, operator: &str) -> Self {
        let (name, operator) = (name.clone(), operator.to_owned());
        Self { name, operator, since_ms: now_ms(), halts: Vec::new() }
    }
}
