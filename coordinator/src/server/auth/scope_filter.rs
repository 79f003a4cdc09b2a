//! Keeps other fleets out of the requests and replies of an operator who is limited to some fleets.
//!
//! Such an operator still sees what fleets share: nodes, their load, storages, templates, and which VMIDs are taken.

use std::collections::BTreeSet;

use drover_proto::pb::{FleetSource, image_entry::Kind};

use super::Caller;
use crate::fleet;
use crate::server::prelude::*;
use crate::server::target::visible;

/// What `doctor` checks of nodes alone. The other checks name guests, volumes and operators.
const NODE_CHECKS: [&str; 5] = ["certificate", "agent", "clock", "quorum", "storage"];

/// Runs before anything is looked up or fetched for the file. A file too broken to name its fleet gets only its errors.
pub fn check_file(coordinator: &Coordinator, caller: &Caller, source: &FleetSource) -> Result<()> {
    let Caller { name, scope, quota, .. } = caller;
    if scope.is_unlimited() && quota.is_none() {
        return Ok(());
    }
    let Some(fleet) = tokio::task::block_in_place(|| fleet::parse(source)).fleet else {
        return Ok(());
    };
    // The refusal is the same whether or not there is such a fleet.
    if !scope.covers(&fleet.name) {
        return Err(Status::permission_denied(format!(
            "{name} is limited to the fleets {scope}, and `{}` is not one of them",
            fleet.name.value
        )));
    }
    // Whoever may adopt a VM may then destroy it, whoever it belonged to.
    let state = coordinator.lock();
    let held: BTreeSet<_> = (state.records.guests.values())
        .filter(|record| record.fleet() == Some(&fleet.name.value) && record.was_made())
        .map(|record| (&record.name, record.vmid))
        .collect();
    let mut adopted =
        fleet.groups.iter().flat_map(|group| group.possible_vms()).filter(|vm| vm.spec.adopted);
    let is_new = |vm: &fleet::Vm| {
        vm.vmid.as_ref().is_some_and(|vmid| !held.contains(&(&vm.name.value, vmid.value)))
    };
    match adopted.find(|vm| is_new(vm)) {
        None => Ok(()),
        Some(vm) if scope.is_unlimited() => {
            caller.expect_no_quota(&format!("adopting {}", vm.name.value))
        }
        Some(vm) => Err(Status::permission_denied(format!(
            "adopting {} needs access to all fleets, and {name} is limited to {scope}",
            vm.name.value
        ))),
    }
}

pub fn nodes(coordinator: &Coordinator, scope: &Scope, reply: &mut pb::NodesReply) {
    if scope.is_unlimited() {
        return;
    }
    let is_shown = |guest: &pb::Guest| match &guest.mark {
        Some(mark) => !mark.fleet.is_empty() && scope.covers(&mark.fleet),
        None => guest.template,
    };
    let state = coordinator.lock();
    for node in &mut reply.nodes {
        let here = visible(&state.records, scope)
            .filter(|record| *record.cluster == *node.cluster && record.node() == node.name);
        node.vms = here.count().try_into().unwrap_or(u32::MAX);
        if let Some(inventory) = &mut node.inventory {
            inventory.guests.retain(is_shown);
            inventory.storages.iter_mut().for_each(|storage| storage.volumes.clear());
        }
    }
}

/// Keeps only what the operator's own VMs were made from.
pub fn images(coordinator: &Coordinator, scope: &Scope, reply: &mut pb::ImagesReply) {
    if scope.is_unlimited() {
        return;
    }
    let state = coordinator.lock();
    let mut ids = BTreeSet::new();
    for source in visible(&state.records, scope).filter_map(|vm| state.records.source_of(vm)) {
        ids.insert(source.uid.as_str());
        ids.extend(source.base_image().map(|image| image.as_str()));
    }
    reply.entries.retain(|entry| ids.contains(entry.id.as_str()));
    for entry in &mut reply.entries {
        let (users, is_stored) = (entry.used_by.len(), entry.kind() == Kind::Stored);
        // The users of a stored image that are no group are bases.
        entry.used_by.retain(|user| {
            user.split_once('/').map_or(is_stored, |(fleet, _)| scope.covers(fleet))
        });
        if entry.used_by.len() < users {
            entry.used_by.push("others".to_owned());
        }
    }
}

pub fn findings(scope: &Scope, reply: &mut pb::DoctorReply) {
    reply.findings.retain(|finding| {
        scope.is_unlimited()
            || (!finding.node.is_empty() && NODE_CHECKS.contains(&finding.check.as_str()))
    });
}
