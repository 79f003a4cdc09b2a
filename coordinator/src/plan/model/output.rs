//! What the planner returns: actions to show, and records to store.

use std::collections::BTreeMap;

use drover_proto::pb;

use crate::fleet::Secret;
use crate::store::GuestRecord;

#[derive(Debug, Default)]
pub struct Plan {
    pub actions: Vec<pb::Action>,
    pub unchanged: u32,
    pub warnings: Vec<pb::Problem>,
    /// VMs that are refused while the rest of the plan goes ahead.
    pub skipped: Vec<pb::Failure>,
    pub loads: Vec<pb::NodeLoad>,
    /// New and changed records, to be stored together.
    pub guests: Vec<GuestRecord>,
    /// The values behind the digests in `guests`.
    pub secrets: BTreeMap<String, Secret>,
}

impl Plan {
    pub(crate) fn add(&mut self, action: pb::Action, record: GuestRecord) {
        self.actions.push(action);
        self.guests.push(record);
    }
}

pub fn action(kind: pb::action::Kind, record: &GuestRecord, why: String) -> pb::Action {
    pb::Action {
        kind: kind.into(),
        name: record.name.to_string(),
        group: record.vm().map(|vm| vm.group.to_string()).unwrap_or_default(),
        cluster: record.cluster.to_string(),
        node: record.node().to_owned(),
        vmid: record.vmid.get(),
        ips: record.recipe.addresses().map(str::to_owned).collect(),
        why,
        ..Default::default()
    }
}
