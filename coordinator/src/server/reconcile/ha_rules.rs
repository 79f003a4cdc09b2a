//! The rules of Proxmox's HA that each VM with `ha: {rules: true}` belongs in, from its placement rules.

use std::collections::{BTreeSet, HashMap};

use sha2::{Digest, Sha256};

use crate::plan::rules::{Layout, PlacedVm};
use crate::server::prelude::*;

/// For the fleets of `guests`.
pub fn by_vm<'a>(
    records: &'a Records,
    guests: &[&GuestRecord],
) -> HashMap<&'a Uid, Vec<pb::HaRule>> {
    let asks =
        |record: &&GuestRecord| record.recipe.settings.as_ref().is_some_and(|it| it.ha_rules);
    let fleets =
        BTreeSet::from_iter(guests.iter().copied().filter(asks).map(GuestRecord::fleet_name));
    let members = fleets.into_iter().flat_map(|fleet| records.of_fleet(fleet));
    let vms = Vec::from_iter(members.filter(asks).filter_map(PlacedVm::of));
    let layout = Layout::new(vms.iter().copied());
    vms.iter().map(|vm| (&vm.record.uid, rules_of(vm, &layout))).collect()
}

fn rules_of<'a>(vm: &PlacedVm<'a>, layout: &Layout<'a>) -> Vec<pb::HaRule> {
    let (PlacedVm { record, group: (fleet, group_name), .. }, own) = (vm, vm.record.vmid.get());
    let Some(group) = layout.group(vm.group) else { return Vec::new() };
    let members = |group: usize| {
        let mut vmids = Vec::from_iter(
            layout
                .members(group)
                .filter(|(it, _)| it.cluster == record.cluster)
                .map(|(it, _)| it.vmid.get()),
        );
        vmids.sort_unstable();
        vmids
    };
    let rule = |name: String, key: &str, vmids| pb::HaRule {
        name,
        comment: format!("drover, for {key} in fleet {fleet}"),
        nodes: Vec::new(),
        vmids,
    };
    let (mut rules, mut nodes) =
        (Vec::new(), Vec::from_iter(vm.rules.allowed_nodes().map(str::to_owned)));
    // HA knows nothing of replicas, and a VM does not start where it has none.
    if let Some(replication) =
        record.recipe.settings.as_ref().and_then(|it| it.replication.as_ref())
    {
        let allowed =
            Vec::from_iter(replication.nodes.iter().filter(|it| nodes.contains(it)).cloned());
        nodes = if allowed.is_empty() { replication.nodes.clone() } else { allowed };
    }
    if !nodes.is_empty() {
        rules.push(pb::HaRule {
            nodes,
            ..rule(format!("nodes-{own}"), &format!("the nodes of {}", record.name), vec![own])
        });
    }
    if layout.spread[group].one_per_node {
        let id = hex::encode(&Sha256::digest(format!("{fleet}/{group_name}"))[..4]);
        rules.push(rule(
            format!("spread-{id}"),
            &format!("the spread of {group_name}"),
            members(group),
        ));
    }
    // A rule keeps all of its VMs apart, those of one group too, so two groups take a rule for each pair.
    for other in layout.spread[group].apart.iter().flat_map(|other| members(*other)) {
        let (first, second) = (own.min(other), own.max(other));
        rules.push(rule(format!("apart-{first}-{second}"), "apart_from", vec![first, second]));
    }
    rules
}
