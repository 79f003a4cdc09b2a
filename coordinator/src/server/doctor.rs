//! `doctor`: what is wrong on the nodes, whoever caused it, and the command that would clear it.

use std::collections::{BTreeMap, BTreeSet};

use drover_proto::pb::finding::Level;
use drover_proto::pb::{Goal, Reason};
use drover_proto::{NodeId, Size, Uid, now_ms, pb};
use tonic::Status;

use super::hub::{Hub, State};
use super::orphans;
use crate::plan::{Inventories, Unseen};
use crate::store::GuestRecord;

const CLOCK_SLACK_MS: i64 = 5000;
const FULL_PERCENT: u64 = 90;

/// A finding, and the failed guest of ours whose driver could clear it.
type Diagnosis = (pb::Finding, Option<Uid>);

pub async fn doctor(hub: &Hub, fix: bool) -> Result<pb::DoctorReply, Status> {
    let mut found = examine(hub).await;
    let ours: BTreeSet<Uid> =
        found.iter().filter_map(|(_, uid)| uid.clone()).filter(|_| fix).collect();
    if !ours.is_empty() {
        // Nothing is removed from here: each guest's own driver looks again, under its usual checks of ownership.
        hub.change(|state| {
            let again = |record: &GuestRecord| match (record.goal, record.failure()) {
                (Goal::Absent, _) | (_, None) => record.revised(record.goal),
                (_, Some(failure)) => record.given_up(failure.clone()),
            };
            let changes =
                ours.iter().filter_map(|uid| state.records.guests.get(uid)).map(again).collect();
            state.commit(changes)
        })?;
        let busy = |state: &State, uid| {
            state.records.guests.get(uid).is_some_and(|record: &GuestRecord| {
                record.is_underway() && state.is_expected(&record.driver_id())
            })
        };
        hub.until(|state| !ours.iter().any(|uid| busy(state, uid))).await;
        let after = examine(hub).await;
        for (finding, _) in found.iter_mut().filter(|(finding, _)| finding.ours) {
            finding.fixed = !after.iter().any(|(left, _)| left == finding);
        }
    }
    Ok(pb::DoctorReply { findings: found.into_iter().map(|(finding, _)| finding).collect() })
}

async fn examine(hub: &Hub) -> Vec<Diagnosis> {
    let began = now_ms();
    let inventories = hub.survey(None).await;
    let state = hub.state();
    let certificates = super::renewal::findings(hub, &state.records);
    let mut found = Vec::from_iter(certificates.into_iter().map(|finding| (finding, None)));
    let (mut seen_shared, mut seen_guests) = (BTreeSet::new(), BTreeSet::new());
    let mut clusters = BTreeMap::new();
    for node in state.records.nodes.values() {
        let cluster = &node.id.cluster;
        let unseen = &*clusters.entry(cluster).or_insert_with(|| Unseen::of(cluster, &inventories));
        let mut checkup = Checkup {
            state: &state,
            inventories: &inventories,
            unseen,
            node: &node.id,
            found: &mut found,
        };
        if let Some(agent) =
            super::versions::of_agent(&state, &node.id).filter(|it| !it.remark.is_empty())
        {
            let level = if agent.refused { Level::Error } else { Level::Warning };
            checkup.report(level, "version", agent.remark, "");
            if agent.refused {
                continue;
            }
        }
        let Some(inventory) = inventories.get(&node.id) else {
            let why = state.links.get(&node.id).and_then(|link| link.unsurveyed.clone());
            let why = why.unwrap_or_else(|| "its agent is not connected".to_owned());
            checkup.report(Level::Error, "agent", why, "systemctl status drover-agent");
            continue;
        };
        if !inventory.trouble.is_empty() {
            checkup.report(Level::Error, "agent", &inventory.trouble, "df -h");
        }
        checkup.node_health(inventory, began..=now_ms());
        for storage in inventory.storages.iter().filter(|storage| {
            !storage.trouble.is_empty()
                || !storage.shared
                || (inventory.quorate && seen_shared.insert((cluster, &storage.id)))
        }) {
            checkup.storage(storage, inventory);
        }
        for guest in &inventory.guests {
            checkup.lock(guest);
            // Two nodes describe the guests of one that has no quorum.
            if seen_guests.insert((cluster, guest.vmid)) {
                checkup.marker(guest);
                checkup.scratch(guest);
            }
        }
    }
    found
}

struct Checkup<'a> {
    state: &'a State,
    inventories: &'a Inventories,
    unseen: &'a Unseen<'a>,
    node: &'a NodeId,
    found: &'a mut Vec<Diagnosis>,
}

impl Checkup<'_> {
    fn report(&mut self, level: Level, check: &str, message: impl Into<String>, command: &str) {
        let finding = pb::Finding {
            level: level.into(),
            check: check.to_owned(),
            cluster: self.node.cluster.to_string(),
            node: self.node.name.to_string(),
            message: message.into(),
            command: if level == Level::Ok { String::new() } else { command.to_owned() },
            ..Default::default()
        };
        self.found.push((finding, None));
    }

    fn record_at(&self, vmid: u32) -> Option<&GuestRecord> {
        self.state
            .records
            .guests
            .values()
            .find(|record| record.cluster == self.node.cluster && record.vmid.get() == vmid)
    }

    /// Marks the last finding as drover's own, if its VMID is that of a guest which failed half made or half deleted.
    fn attribute(&mut self, vmid: u32) {
        let beaten = |record: &GuestRecord| {
            record.failure().is_some_and(|failure| failure.reason() == Reason::VmidTaken)
        };
        let ours = self.record_at(vmid).filter(|record| {
            record.is_lost_cause()
                && !beaten(record)
                && (!record.was_made() || record.goal == Goal::Absent)
        });
        if let (Some(uid), Some((finding, owner))) =
            (ours.map(|record| record.uid.clone()), self.found.last_mut())
        {
            (finding.ours, *owner) = (true, Some(uid));
        }
    }

    /// The node read its clock at some moment of `asked`.
    fn node_health(&mut self, inventory: &pb::Inventory, asked: std::ops::RangeInclusive<i64>) {
        let off = inventory.clock_ms.saturating_sub(
            inventory.clock_ms.clamp(*asked.start(), *asked.end().max(asked.start())),
        );
        if off.saturating_abs() > CLOCK_SLACK_MS {
            self.report(
                Level::Warning,
                "clock",
                format!("its clock is {:+} s from the coordinator's", off / 1000),
                "chronyc tracking",
            );
        } else {
            self.report(Level::Ok, "clock", "its clock agrees with the coordinator's", "");
        }
        let (level, message) = if inventory.quorate {
            (Level::Ok, "it has quorum")
        } else {
            (Level::Error, "it has no quorum, so its storages were not checked for orphans")
        };
        self.report(level, "quorum", message, "pvecm status");
    }

    fn storage(&mut self, storage: &pb::Storage, inventory: &pb::Inventory) {
        if !storage.trouble.is_empty() {
            let message = format!("{}; it was not checked for orphans here", storage.trouble);
            return self.report(Level::Error, "storage", message, "pvesm status");
        }
        let full = u128::from(storage.total_bytes - storage.free_bytes()) * 100
            >= u128::from(storage.total_bytes) * u128::from(FULL_PERCENT);
        let message = format!(
            "storage {} has {} free of {}",
            storage.id,
            Size(storage.free_bytes()),
            Size(storage.total_bytes)
        );
        self.report(
            if full { Level::Warning } else { Level::Ok },
            "storage",
            message,
            &format!("pvesm list {}", storage.id),
        );
        if inventory.quorate {
            self.orphans(storage, inventory);
        }
    }

    fn orphans(&mut self, storage: &pb::Storage, inventory: &pb::Inventory) {
        let mut inventories = Vec::from_iter(self.inventories);
        inventories.retain(|(node, _)| node.cluster == self.node.cluster);
        let guests = Vec::from_iter(inventories.iter().flat_map(|(_, it)| &it.guests));
        // Only a guest's own node can tell that nobody is at work behind its lock.
        let is_busy = |guest: &&pb::Guest| {
            let checked = inventories.iter().any(|(node, _)| *node.name == *guest.node);
            !guest.lock_holder.is_empty() || (!guest.lock.is_empty() && !checked)
        };
        let busy = BTreeSet::from_iter(guests.iter().copied().filter(is_busy).map(|it| it.vmid));
        let unused = orphans::unused(storage, &guests);

        // A guest on another node may have replicas of its disks here.
        let doubted = self.unseen.with_access_to(storage, &self.node.name);
        let owners = || self.unseen.describe(|vmid, _| unused.iter().any(|it| it.vmid == vmid));
        if let Some(who) = doubted.clone().or_else(owners).filter(|_| !unused.is_empty()) {
            let message = format!(
                "storage {} was not fully checked for orphans: no node could describe {who}",
                storage.id
            );
            self.report(Level::Warning, "unseen", message, "systemctl status pve-cluster");
        }
        for volume in unused.into_iter().filter(|_| doubted.is_none()) {
            if self.record_at(volume.vmid).is_some_and(GuestRecord::is_underway)
                || busy.contains(&volume.vmid)
                || self.unseen.includes(volume.vmid)
            {
                continue;
            }
            let whose = if inventory.vmids.contains_key(&volume.vmid) {
                format!("guest {} does not name it", volume.vmid)
            } else {
                format!("there is no guest {}", volume.vmid)
            };
            let quoted = shlex::try_quote(&volume.id).unwrap_or_default();
            let message = format!(
                "no config uses {}, and {whose}; be sure nothing else keeps data in it",
                volume.id
            );
            self.report(Level::Warning, "orphan", message, &format!("pvesm free {quoted}"));
            self.attribute(volume.vmid);
            if let Some((finding, _)) = self.found.last_mut().filter(|(it, _)| it.ours) {
                let (volume, bytes) = (volume.id.clone(), volume.bytes);
                let role = pb::owned_volume::Role::System.into();
                finding.erases =
                    vec![pb::OwnedVolume { volume, bytes, role, ..Default::default() }];
            }
        }
    }

    fn lock(&mut self, guest: &pb::Guest) {
        let (vmid, tool) = (guest.vmid, if guest.container { "pct" } else { "qm" });
        let record = self.record_at(vmid);
        // Only a guest's own node can see whether anyone is at work on it; a hibernated one is meant to be locked.
        let stale = !guest.lock.is_empty()
            && guest.lock != "suspended"
            && guest.lock_holder.is_empty()
            && guest.node == *self.node.name;
        if stale && !record.is_some_and(|record| record.is_underway() && !record.was_made()) {
            let half_made = matches!(guest.lock.as_str(), "create" | "clone" | "destroyed");
            let command = if half_made {
                format!("{tool} unlock {vmid} && {tool} destroy {vmid}")
            } else {
                format!("{tool} unlock {vmid}")
            };
            self.report(
                Level::Warning,
                "lock",
                format!(
                    "guest {vmid} has `lock: {}`, and no task on its node holds it",
                    guest.lock
                ),
                &command,
            );
            if half_made {
                self.attribute(vmid);
            }
        }
    }

    /// No `status` lists a scratch VM, so one that could not be removed would go unnoticed.
    fn scratch(&mut self, guest: &pb::Guest) {
        let record =
            guest.mark.as_ref().and_then(|it| self.state.records.guests.get(it.uid.as_str()));
        let stuck = record.filter(|it| it.recipe.scratch && it.goal == Goal::Absent);
        if let Some(failure) = stuck.and_then(GuestRecord::failure) {
            let message = format!(
                "scratch VM {} could not be removed: {failure}; {}",
                guest.vmid, failure.hint
            );
            self.report(Level::Warning, "orphan", message, "drover doctor --fix");
            self.attribute(guest.vmid);
        }
    }

    fn marker(&mut self, guest: &pb::Guest) {
        let vmid = guest.vmid;
        if let Some(mark) = guest
            .mark
            .as_ref()
            .filter(|mark| !self.state.records.guests.contains_key(mark.uid.as_str()))
        {
            let what = if mark.fleet.is_empty() {
                mark.name.clone()
            } else {
                format!("{}/{}", mark.fleet, mark.name)
            };
            let message = format!(
                "guest {vmid} on {} is marked as {what}, of which the store has no record; drover leaves it alone",
                guest.node
            );
            self.report(Level::Warning, "marker", message, "drover recover FILE");
        }
    }
}
