//! A VM as Terraform holds it, and the data source `drover_vms`.

use std::collections::BTreeMap;

use drover_proto::pb;
use serde::{Deserialize, Serialize};

use crate::plugin::{Diagnostics, Result, Value};
use crate::provider::Provider;

pub type Vms = BTreeMap<String, Vm>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Vm {
    pub fleet: String,
    pub group: Value<String>,
    pub name: String,
    pub index: Value<u32>,
    pub cluster: Value<String>,
    pub node: Value<String>,
    pub vmid: Value<u32>,
    pub ips: Value<Vec<String>>,
    pub phase: Value<String>,
}

impl From<&pb::VmStatus> for Vm {
    fn from(vm: &pb::VmStatus) -> Self {
        Self {
            fleet: vm.fleet.clone(),
            group: vm.group.clone().into(),
            name: vm.name.clone(),
            index: vm.index.into(),
            cluster: vm.cluster.clone().into(),
            node: vm.node.clone().into(),
            vmid: vm.vmid.into(),
            ips: vm.ips.clone().into(),
            phase: vm.phase().name().to_owned().into(),
        }
    }
}

/// Leaves out the VMs that are on their way out, and those that only bake an image.
pub fn lasting(vms: &[pb::VmStatus]) -> impl Iterator<Item = &pb::VmStatus> {
    vms.iter().filter(|vm| !vm.bakes && vm.phase() != pb::Phase::Deleting)
}

pub fn by_name(vms: &[pb::VmStatus]) -> Vms {
    lasting(vms).map(|vm| (vm.name.clone(), vm.into())).collect()
}

#[derive(Serialize, Deserialize)]
pub struct DataSource {
    target: String,
    vms: Value<Vms>,
}

pub async fn read(
    provider: &Provider,
    DataSource { target, .. }: DataSource,
    notes: &mut Diagnostics,
) -> Result<DataSource> {
    let found = provider.connect(notes).await?.status(&target).await?.vms;
    // By the target alone, so that no key changes when another fleet comes or goes.
    let fleet = target.split('/').next().unwrap_or_default();
    let vms = if fleet.is_empty() || fleet.contains(['*', '?']) {
        lasting(&found).map(|vm| (format!("{}/{}", vm.fleet, vm.name), vm.into())).collect()
    } else {
        by_name(&found)
    };
    Ok(DataSource { target, vms: Value::Known(vms) })
}
