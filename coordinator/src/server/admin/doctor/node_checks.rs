//! The checks of one node: its clock, quorum, storages and guests.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use drover_proto::pb::finding::Level;

use super::unused_volumes::unused;
use crate::plan::Unseen;
use crate::plan::moves::free_command;
use crate::server::prelude::*;

const CLOCK_SLACK_MS: i64 = 5000;
const FULL_PERCENT: u128 = 90;

pub struct Diagnosis {
    pub finding: pb::Finding,
    /// The failed guest of drover's whose driver could clear it.
    pub fixable_by: Option<Uid>,
}

pub struct NodeChecks<'a> {
    pub records: &'a Records,
    pub inventories: &'a Inventories,
    pub unseen: &'a Unseen<'a>,
    pub node: &'a NodeId,
    pub found: &'a mut Vec<Diagnosis>,
}

impl NodeChecks<'_> {
    pub fn report(&mut self, level: Level, check: &str, message: impl Into<String>, command: &str) {
        let finding = pb::Finding {
            level: level.into(),
            check: check.to_owned(),
            cluster: self.node.cluster.to_string(),
            node: self.node.name.to_string(),
            message: message.into(),
            command: if level == Level::Ok { String::new() } else { command.to_owned() },
            ..Default::default()
        };
        self.found.push(Diagnosis { finding, fixable_by: None });
    }

    fn record_at(&self, vmid: u32) -> Option<&GuestRecord> {
        let mut guests = self.records.guests.values();
        guests.find(|record| record.cluster == self.node.cluster && record.vmid.get() == vmid)
    }

    /// Marks the last finding as drover's own, if its VMID is that of a guest which failed half made or half deleted.
    fn claim_last(&mut self, vmid: u32) -> Option<&mut pb::Finding> {
        let record = self.record_at(vmid).filter(|record| {
            record.is_lost_cause()
                && record.failure().is_none_or(|failure| failure.reason() != Reason::VmidTaken)
                && (!record.was_made() || record.goal == Goal::Absent)
        });
        let (uid, last) = (record?.uid.clone(), self.found.last_mut()?);
        (last.finding.ours, last.fixable_by) = (true, Some(uid));
        Some(&mut last.finding)
    }

    /// The node read its clock at some moment of `asked`.
    pub fn clock_and_quorum(&mut self, inventory: &pb::Inventory, asked: RangeInclusive<i64>) {
        let nearest = inventory.clock_ms.clamp(*asked.start(), *asked.end().max(asked.start()));
        let off = inventory.clock_ms.saturating_sub(nearest);
        if off.saturating_abs() > CLOCK_SLACK_MS {
            let message = format!("its clock is {:+} s from the coordinator's", off / 1000);
            self.report(Level::Warning, "clock", message, "chronyc tracking");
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

    pub fn storage(&mut self, storage: &pb::Storage, inventory: &pb::Inventory) {
        if !storage.trouble.is_empty() {
            let message = format!("{}; it was not checked for orphans here", storage.trouble);
            return self.report(Level::Error, "storage", message, "pvesm status");
        }
        let (free, total) = (Size(storage.free_bytes()), Size(storage.total_bytes));
        let is_full = u128::from(total.0 - free.0) * 100 >= u128::from(total.0) * FULL_PERCENT;
        let level = if is_full { Level::Warning } else { Level::Ok };
        let message = format!("storage {} has {free} free of {total}", storage.id);
        self.report(level, "storage", message, &format!("pvesm list {}", storage.id));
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
        // On another node, a name on local storage is another volume. Only ZFS holds replicas under the same.
        let evictions = self.records.nodes.get(self.node).map_or(&[][..], |node| &node.evictions);
        let was_recovered = |vmid: u32| evictions.iter().any(|it| it.vmid == vmid);
        let is_replicated_here = |guest: &pb::Guest| {
            guest.mobility.iter().flat_map(|it| &it.replicas).any(|it| *it == *self.node.name)
        };
        let may_use = |guest: &&pb::Guest| {
            storage.shared
                || guest.node == *self.node.name
                || (storage.r#type == "zfspool"
                    && (!was_recovered(guest.vmid) || is_replicated_here(guest)))
        };
        let unused = unused(storage, &Vec::from_iter(guests.iter().copied().filter(may_use)));

        // A guest on another node may have replicas of its disks here.
        let undescribed = self.unseen.with_access_to(storage, &self.node.name);
        let owners = || self.unseen.describe(|vmid, _| unused.iter().any(|it| it.vmid == vmid));
        if let Some(who) = undescribed.clone().or_else(owners).filter(|_| !unused.is_empty()) {
            let message = format!(
                "storage {} was not fully checked for orphans: no node could describe {who}",
                storage.id
            );
            self.report(Level::Warning, "unseen", message, "systemctl status pve-cluster");
        }
        let certain = unused.into_iter().filter(|_| undescribed.is_none());
        for pb::Volume { id, vmid, bytes, .. } in certain {
            let is_worked_on = self.record_at(*vmid).is_some_and(GuestRecord::is_underway);
            if is_worked_on || busy.contains(vmid) || self.unseen.includes(*vmid) {
                continue;
            }
            let whose = match inventory.vmids.get(vmid) {
                Some(node) if *node != *self.node.name && !storage.shared => {
                    let how = if was_recovered(*vmid) { "was recovered" } else { "is" };
                    format!("guest {vmid} {how} on {node}")
                }
                Some(_) => format!("guest {vmid} does not name it"),
                None => format!("there is no guest {vmid}"),
            };
            let message =
                format!("no config uses {id}, and {whose}; be sure nothing else keeps data in it");
            let command = match storage.shared {
                true => format!("pvesm free {}", shlex::try_quote(id).unwrap_or_default()),
                false => free_command(&self.node.name, id),
            };
            self.report(Level::Warning, "orphan", message, &command);
            if let Some(finding) = self.claim_last(*vmid) {
                let (volume, bytes, role) =
                    (id.clone(), *bytes, pb::owned_volume::Role::System.into());
                finding.erases.push(pb::OwnedVolume { volume, bytes, role, ..Default::default() });
            }
        }
    }

    pub fn lock(&mut self, guest: &pb::Guest) {
        let (vmid, tool) = (guest.vmid, if guest.container { "pct" } else { "qm" });
        let record = self.record_at(vmid);
        // Only a guest's own node can see whether anyone is at work on it; a hibernated one is meant to be locked.
        let stale = !guest.lock.is_empty()
            && guest.lock != "suspended"
            && guest.lock_holder.is_empty()
            && guest.node == *self.node.name;
        if !stale || record.is_some_and(|record| record.is_underway() && !record.was_made()) {
            return;
        }
        let message =
            format!("guest {vmid} has `lock: {}`, and no task on its node holds it", guest.lock);
        let is_half_made = matches!(guest.lock.as_str(), "create" | "clone" | "destroyed");
        let destroy =
            if is_half_made { format!(" && {tool} destroy {vmid}") } else { String::new() };
        self.report(Level::Warning, "lock", message, &format!("{tool} unlock {vmid}{destroy}"));
        if is_half_made {
            self.claim_last(vmid);
        }
    }

    /// No `status` lists a scratch VM, so one that could not be removed would go unnoticed.
    pub fn scratch(&mut self, guest: &pb::Guest) {
        let record = guest.mark.as_ref().and_then(|mark| self.records.guest(&mark.uid));
        let stuck = record.filter(|it| it.recipe.scratch && it.goal == Goal::Absent);
        if let Some(failure) = stuck.and_then(GuestRecord::failure) {
            let (vmid, hint) = (guest.vmid, &failure.hint);
            let message = format!("scratch VM {vmid} could not be removed: {failure}; {hint}");
            self.report(Level::Warning, "orphan", message, "drover doctor --fix");
            self.claim_last(vmid);
        }
    }

    pub fn marker(&mut self, guest: &pb::Guest) {
        let unknown = guest.mark.as_ref().filter(|mark| self.records.guest(&mark.uid).is_none());
        let Some(pb::Mark { fleet, name, .. }) = unknown else { return };
        let what = if fleet.is_empty() { name.clone() } else { format!("{fleet}/{name}") };
        let message = format!(
            "guest {} on {} is marked as {what}, of which the store has no record; drover leaves it alone",
            guest.vmid, guest.node
        );
        self.report(Level::Warning, "marker", message, "drover recover FILE");
    }
}
