//! `doctor`: what is wrong on the nodes, whoever caused it, and the command that would clear it.

mod certificates;
mod node_checks;
mod unused_volumes;

use std::collections::{BTreeMap, BTreeSet};

use drover_proto::pb::finding::Level;

use self::node_checks::{Diagnosis, NodeChecks};
use crate::plan::Unseen;
use crate::plan::rules::broken_rules;
use crate::server::agents;
use crate::server::prelude::*;
use crate::server::target::full_name;

pub async fn run(coordinator: &Coordinator, fix: bool) -> Result<pb::DoctorReply> {
    let found = examine(coordinator).await;
    let ours: BTreeSet<Uid> = found.iter().filter_map(|it| it.fixable_by.clone()).collect();
    let mut findings = Vec::from_iter(found.into_iter().map(|it| it.finding));
    if fix && !ours.is_empty() {
        // Nothing is removed from here: each guest's own driver looks again, under its usual checks of ownership.
        coordinator.edit(|state| {
            let again = |record: &GuestRecord| match (record.goal, record.failure()) {
                (pb::Goal::Absent, _) | (_, None) => record.revised(record.goal),
                (_, Some(failure)) => record.given_up(failure.clone()),
            };
            let failed = ours.iter().filter_map(|uid| state.records.guest(uid));
            state.commit(failed.map(again).collect())
        })?;
        coordinator.wait_until(|state| !ours.iter().any(|uid| state.is_worked_on(uid))).await;
        let left = examine(coordinator).await;
        for finding in findings.iter_mut().filter(|finding| finding.ours) {
            finding.fixed = !left.iter().any(|left| left.finding == *finding);
        }
    }
    Ok(pb::DoctorReply { findings })
}

async fn examine(coordinator: &Coordinator) -> Vec<Diagnosis> {
    let began = now_ms();
    let inventories = &agents::inventories(coordinator).await;
    let state = coordinator.lock();
    let records = &state.records;
    let certificates = certificates::findings(coordinator, records).into_iter();
    let mut found =
        Vec::from_iter(certificates.map(|finding| Diagnosis { finding, fixable_by: None }));
    let (mut seen_shared, mut seen_guests) = (BTreeSet::new(), BTreeSet::new());
    let mut clusters = BTreeMap::new();
    let mut misplaced: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (uid, rules) in broken_rules(records.guests.values()) {
        records.guest(uid).into_iter().for_each(|vm| {
            misplaced
                .entry(vm.driver_id())
                .or_default()
                .extend(rules.iter().map(|it| format!("{} is {}", full_name(vm), it.clause)))
        });
    }
    for (node, record) in &records.nodes {
        let cluster = &node.cluster;
        let unseen = &*clusters.entry(cluster).or_insert_with(|| Unseen::of(cluster, inventories));
        let mut checks = NodeChecks { records, inventories, unseen, node, found: &mut found };
        let mut messages = misplaced.remove(node).unwrap_or_default();
        messages.sort();
        messages
            .into_iter()
            .for_each(|it| checks.report(Level::Warning, "placement", it, "drover rebalance"));
        if record.lost && !state.is_connected(node) {
            let command = format!("drover node remove {}, unless it is coming back", node.name);
            checks.report(Level::Warning, "agent", "it has been declared lost", &command);
            continue;
        }
        if let Some(agent) = agents::version_of(&state, node).filter(|it| !it.remark.is_empty()) {
            let level = if agent.refused { Level::Error } else { Level::Warning };
            checks.report(level, "version", agent.remark, "");
            if agent.refused {
                continue;
            }
        }
        let Some(inventory) = inventories.get(node) else {
            let why = state.links.get(node).and_then(|link| link.inventory_error.as_deref());
            let why = why.unwrap_or("its agent is not connected");
            checks.report(Level::Error, "agent", why, "systemctl status drover-agent");
            continue;
        };
        if !inventory.trouble.is_empty() {
            checks.report(Level::Error, "agent", &inventory.trouble, "df -h");
        }
        checks.clock_and_quorum(inventory, began..=now_ms());
        for storage in &inventory.storages {
            // A shared storage that works is checked once, from a node with quorum.
            let is_per_node = !storage.shared || !storage.trouble.is_empty();
            if is_per_node || (inventory.quorate && seen_shared.insert((cluster, &storage.id))) {
                checks.storage(storage, inventory);
            }
        }
        for guest in &inventory.guests {
            checks.lock(guest);
            // Two nodes describe the guests of one that has no quorum.
            if seen_guests.insert((cluster, guest.vmid)) {
                checks.marker(guest);
                checks.scratch(guest);
            }
        }
    }
    found
}
