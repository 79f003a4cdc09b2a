//! Checks the file's placement rules and storage against where its existing VMs are, or are to move.

use drover_proto::vm_settings::Key;

use super::moves::{wanted_node, wanted_storage};
use crate::fleet::{Group, OnStorageChange, Replicas, Replicate, Span, Spread};
use crate::plan::cluster::Cluster;
use crate::plan::context::Context;
use crate::plan::diff::ExistingVm;
use crate::plan::firewall::check_firewalls;
use crate::plan::model::{Problems, is_missing_or_gone, list, target_of};
use crate::plan::rules::{BrokenRule, Layout, PlacedVm, Rules};

/// `apart_from` takes one HA rule for each pair of VMs.
const MAX_APART_RULES: usize = 1000;

/// A broken rule is a warning, unless a move in this very plan would break it.
pub fn check_rules<'a>(cx: &mut Context<'a, '_>, cluster: &'a Cluster<'a>) {
    let existing = cx.diff.existing.iter().filter(|it| it.record.cluster == *cluster.name);
    let existing = existing.filter(|it| !it.group.flawed && !is_missing_or_gone(it.record));
    let vms = Vec::from_iter(existing.map(|it| {
        let (host, group) =
            (cluster.host_of(it.record), (it.role.fleet.as_str(), it.group.name.as_str()));
        let wanted = wanted_node(it, host).filter(|_| it.is_covered);
        let node = wanted.or(it.record.pending_move().map(|to| to.node.as_str())).unwrap_or(host);
        (
            it,
            wanted.is_some(),
            PlacedVm { record: it.record, group, rules: Rules::of(&it.desired), node },
        )
    }));
    let layout = Layout::new(vms.iter().map(|(.., placed)| *placed));
    for (existing @ ExistingVm { group, vm, .. }, moves, placed) in
        vms.iter().filter(|(it, ..)| it.is_covered)
    {
        check_storage(existing, &mut cx.problems);
        for BrokenRule { key, clause } in layout.broken_by(placed) {
            let name = &vm.name.value;
            match vm.node.as_ref().filter(|_| *moves) {
                Some(pin) => cx.problems.errors.of_vm(group, vm, key.name(), || {
                    pin.place
                        .problem(format!("{name} would be {clause}"))
                        .hint(format!("choose another `node`, or change `{key}`"))
                }),
                None => cx.problems.warnings.of_vm(group, vm, key.name(), || {
                    let hint = "`drover rebalance` mends that, going by the file as last applied";
                    place_of(existing, key).problem(format!("{name} stays {clause}")).hint(hint)
                }),
            }
        }
    }
    let groups = Vec::from_iter(
        cx.diff.groups.iter().filter(|(_, name)| *name == cluster.name).map(|(group, _)| *group),
    );
    for group in &groups {
        check_firewalls(cluster, group, &mut cx.problems);
        if group.spec.ha_rules {
            check_ha_rules(cluster, group, &groups, &mut cx.problems);
        } else {
            warn_of_untold_ha(cluster, group, &mut cx.problems);
        }
    }
}

/// Warns of a boot disk that no move in this plan takes to the file's `storage`, as after one that was given up.
fn check_storage(existing: &ExistingVm, problems: &mut Problems) {
    let ExistingVm { group, vm, record, guest, .. } = existing;
    let moves = vm.spec.on_storage_change == OnStorageChange::Move;
    let boot = guest.and_then(|it| it.disks.iter().find(|disk| disk.key == it.boot_disk));
    let Some((wanted, boot)) = vm.spec.storage.as_ref().zip(boot).filter(|_| moves) else { return };
    if boot.storage != wanted.as_str()
        && wanted_storage(existing, None).is_none()
        && record.pending_move().is_none()
    {
        problems.warnings.of_vm(group, vm, Key::Storage.name(), || {
            let message = format!(
                "{} stays on {}, although `storage` says {}",
                vm.name.value, boot.storage, wanted.value
            );
            wanted.place.problem(message).hint(format!(
                "`drover move {} --storage {}` moves it",
                target_of(record),
                wanted.value
            ))
        });
    }
}

fn place_of<'a>(ExistingVm { group, vm, .. }: &ExistingVm<'a>, key: Key) -> &'a Span {
    let place = match key {
        Key::Node => vm.node.as_ref().map(|it| &it.place),
        Key::Nodes => vm.spec.nodes.as_ref().map(|it| &it.place),
        Key::Spread => Some(&group.spread.place),
        _ => group.apart_from.first().map(|it| &it.place),
    };
    place.unwrap_or(&group.name.place)
}

/// Left to itself, HA recovers a VM on any node.
fn warn_of_untold_ha(cluster: &Cluster, group: &Group, problems: &mut Problems) {
    let (spec, nodes) = (&group.spec, cluster.node_names().count());
    let Some(ha) = spec.ha.as_ref().filter(|ha| ha.value && nodes > 1 && !group.flawed) else {
        return;
    };
    let leaves_nodes_out = |it: &Replicate| match &*it.to {
        Replicas::Count(count) => (*count as usize) + 1 < nodes,
        Replicas::Nodes(named) => named.len() < nodes,
    };
    let rules = [
        ("`nodes`", spec.nodes.as_ref().is_some_and(|named| named.len() < nodes)),
        ("`node`", group.vms.iter().any(|vm| vm.node.is_some())),
        ("`spread`", *group.spread == Spread::Node),
        ("`apart_from`", !group.apart_from.is_empty()),
        ("which nodes have a replica", spec.replicate.as_deref().is_some_and(leaves_nodes_out)),
    ];
    let untold =
        Vec::from_iter(rules.into_iter().filter_map(|(rule, applies)| applies.then_some(rule)));
    if !untold.is_empty() {
        let message = format!(
            "HA may recover a VM of group {} on any node, as it is not told {}",
            group.name.value,
            list(untold)
        );
        problems.warnings.add(ha.place.problem(message).hint("write `ha: {rules: true}`"));
    }
}

/// Says which of a group's rules Proxmox's HA cannot be told.
fn check_ha_rules(cluster: &Cluster, group: &Group, all: &[&Group], problems: &mut Problems) {
    let (name, place) = (&group.name.value, group.spec.place_of(group.spec.ha.as_ref()));
    let names = |a: &Group, b: &Group| a.apart_from.iter().any(|it| it.value == b.name.value);
    let rivals =
        Vec::from_iter(all.iter().filter(|other| names(group, other) || names(other, group)));
    let is_ve_8 = cluster.nodes.iter().any(|node| node.inventory.pve_version.starts_with("8."));
    if is_ve_8 && (*group.spread == Spread::Node || !rivals.is_empty()) {
        let message = format!(
            "HA may put VMs of group {name} together: on Proxmox VE 8 it knows `nodes`, but not `spread` or `apart_from`"
        );
        return problems.warnings.add(
            place.problem(message).hint("`drover rebalance` mends that when it has happened"),
        );
    }
    for other in rivals {
        let (pairs, other_name) = (group.vms.len() * other.vms.len(), &other.name.value);
        if !other.spec.ha_rules {
            let message = format!(
                "HA may put a VM of group {name} beside one of {other_name}, of which it is told nothing"
            );
            problems.warnings.add(
                place.problem(message).hint(format!("give {other_name} `ha: {{rules: true}}` too")),
            );
        } else if pairs > MAX_APART_RULES && name < other_name {
            let message = format!(
                "keeping {name} apart from {other_name} would take {pairs} HA rules, and the limit is {MAX_APART_RULES}"
            );
            problems.errors.add(
                place.problem(message).hint("give the groups `nodes` that do not overlap instead"),
            );
        }
    }
}
