//! Decides whether a VM that drover did not make can be adopted.

use drover_proto::pb::errand::Kind as OpKind;
use drover_proto::{ClusterName, Vmid, pb};

use super::applied_config::AppliedConfig;
use crate::fleet::{Group, Spanned, Vm};
use crate::plan::cluster::{Cluster, Node};
use crate::plan::model::{is_settled, no_quorum, stop_reason};
use crate::store::GuestRecord;

pub struct Adoption<'a> {
    pub cluster: &'a ClusterName,
    pub group: &'a Group,
    pub vm: &'a Vm,
    pub vmid: Vmid,
    pub guest: &'a pb::Guest,
    pub node: &'a Node<'a>,
    pub desired: AppliedConfig,
    /// The record of an earlier attempt that failed.
    pub previous: Option<&'a GuestRecord>,
}

/// The adoption ended before the marker was set, so the VM is still not drover's.
pub fn adoption_failed(cluster: &Cluster, record: &GuestRecord) -> bool {
    record.errand.kind() == OpKind::Adopt
        && stop_reason(record).is_some()
        && !is_settled(record)
        && cluster.marked_guest(record).is_none()
}

/// The VM at `vmid`, if it can be adopted.
pub fn adoptable_guest<'a>(
    cluster: &'a Cluster<'a>,
    vm: &Vm,
    vmid: &Spanned<Vmid>,
    previous: Option<&GuestRecord>,
) -> Result<(&'a pb::Guest, &'a Node<'a>), pb::Problem> {
    let refuse = |why: String, hint: &str| {
        vmid.place.problem(format!("{} cannot be adopted: {why}", vm.name.value)).hint(hint)
    };
    let Some(home) = cluster.node_of(vmid.get()) else {
        let why = format!("cluster {} has no VM {}", cluster.name, vmid.value);
        return Err(refuse(why, "correct `vmid`; to have a VM made, leave `adopted` out"));
    };
    let (Some(guest), Some(node)) = (cluster.guests.get(&vmid.get()), cluster.node(home)) else {
        let why = format!("guest {} is on {home}, which has no connected agent", vmid.value);
        return Err(refuse(why, "start or join drover-agent there"));
    };
    let it = cluster.describe(guest);
    let holder = cluster
        .records_at(vmid.get())
        .find(|record| previous.is_none_or(|previous| previous.uid != record.uid));
    if guest.container || guest.template {
        Err(refuse(format!("{it} is not a plain VM"), "correct `vmid`"))
    } else if let Some(record) = holder {
        let target = cluster.target_of(record);
        let hint = format!("to manage it under another name, first run `drover release {target}`");
        Err(refuse(format!("{it} is on record as {target}"), &hint).because(pb::Reason::VmidTaken))
    } else if let Some(mark) = &guest.mark {
        let why = format!("{it} is marked as {}", cluster.target(&mark.fleet, &mark.name));
        let hint = "`drover recover` with that fleet's file recovers it; or remove drover's line from the VM's notes";
        Err(refuse(why, hint).because(pb::Reason::VmidTaken))
    } else if !guest.lock.is_empty() {
        let why = format!("{it} is locked ({})", guest.lock);
        Err(refuse(why, "apply again when that work has ended").because(pb::Reason::Locked))
    } else if let Some(pin) = vm.node.as_ref().filter(|pin| pin.as_str() != home) {
        Err(refuse(format!("{it} is not on {}", pin.value), "correct `node`, or leave it out"))
    } else if cluster.is_cut_off(node) {
        Err(no_quorum(home))
    } else {
        Ok((guest, node))
    }
}
