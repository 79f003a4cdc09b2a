//! A replace that is planned from a VM's record, with no fleet file at hand: `drover replace`.

use std::collections::{BTreeMap, BTreeSet};

use drover_proto::pb::action::Kind;
use drover_proto::pb::errand::{Kind as OpKind, Power};
use drover_proto::{Allow, pb};

use super::checks::{blocked_by_protection_flag, check_slots, describe_losses};
use super::recorded_source::{RecordedSource, resources_for_replace, to_failure};
use crate::fleet::Rollout;
use crate::plan::cluster::Cluster;
use crate::plan::context::Resources;
use crate::plan::erasure::{ObservedGuest, PlannedOperation, Refusal, Snapshots};
use crate::plan::erasure::{protected, protection_of};
use crate::plan::model::{Inventories, Plan, Policy};
use crate::plan::model::{action, is_working, no_quorum, settings_of, target_of};
use crate::plan::sources::CloneStrategy;
use crate::store::{GuestRecord, Records, VmRole, VmVersion};

/// A `replacement` that deletes no snapshot.
pub fn replace_now(
    record: &GuestRecord,
    records: &Records,
    inventories: &Inventories,
    policy: &Policy,
    nonce: [u8; 16],
) -> Result<(pb::Action, Vec<GuestRecord>), pb::Failure> {
    replacement(record, records, inventories, policy, nonce, Snapshots::SkipVm)
        .map_err(Refusal::into_failure)
}

/// Gives a VM fresh disks from the source that it has, without waiting for a rollout.
///
/// Returns the records of the base or replica if its node has none, the scratch VM, and last the VM.
pub fn replacement(
    record: &GuestRecord,
    records: &Records,
    inventories: &Inventories,
    policy: &Policy,
    nonce: [u8; 16],
    snapshots: Snapshots,
) -> Result<(pb::Action, Vec<GuestRecord>), Refusal> {
    let (cluster, source) =
        (Cluster::new(&record.cluster, records, inventories), RecordedSource::of(record, records));
    Replacer::new(&cluster, policy, nonce).replace(record, &source, snapshots)
}

type Replacement = Result<(pb::Action, Vec<GuestRecord>), Refusal>;

/// The `replacement` of each VM, which leaves the VMIDs and the space that those before it have taken.
pub(crate) fn replacements(
    vms: &[&GuestRecord],
    records: &Records,
    inventories: &Inventories,
    policy: &Policy,
    nonce: [u8; 16],
    snapshots: Snapshots,
) -> Vec<Replacement> {
    let names = BTreeSet::from_iter(vms.iter().map(|vm| &vm.cluster));
    let clusters = BTreeMap::from_iter(
        names.into_iter().map(|name| (name, Cluster::new(name, records, inventories))),
    );
    let sources = Vec::from_iter(vms.iter().map(|vm| RecordedSource::of(vm, records)));
    let mut replacers = BTreeMap::new();
    let replace = |(vm, source): (&&GuestRecord, _)| {
        let cluster = &clusters[&vm.cluster];
        replacers
            .entry(cluster.name)
            .or_insert_with(|| Replacer::new(cluster, policy, nonce))
            .replace(vm, source, snapshots)
    };
    vms.iter().zip(&sources).map(replace).collect()
}

/// Another scratch VM for a queued replace, after the VM has left the node of the first.
///
/// Returns records as `replacement` does. What the replace may erase stays as it was agreed.
pub fn follow_vm(
    record: &GuestRecord,
    records: &Records,
    inventories: &Inventories,
    policy: &Policy,
    nonce: [u8; 16],
) -> Result<Vec<GuestRecord>, pb::Failure> {
    let cluster = Cluster::new(&record.cluster, records, inventories);
    let Some((guest, mut queued)) = cluster.marked_guest(record).zip(record.queued.clone()) else {
        return Err(pb::Failure::new(pb::Reason::NotOurs, "it is no longer there", "apply again"));
    };
    let source = RecordedSource::of_config(&queued.version.role.asked, &target_of(record), records);
    let mut replacer = Replacer::new(&cluster, policy, nonce);
    let planned =
        replacer.new_disks((record, guest), &source, &mut queued.version, |_, scratch| {
            queued.errand.donor_uid = scratch.uid.to_string();
            Ok(())
        });
    let (mut guests, ()) = planned.map_err(Refusal::into_failure)?;
    guests.push(GuestRecord { queued: Some(queued), ..record.clone() });
    Ok(guests)
}

/// Plans the replaces of one cluster.
struct Replacer<'a> {
    resources: Resources<'a>,
    /// The bases and replicas that were planned for a VM which was then refused. The next may need them.
    unclaimed: Vec<GuestRecord>,
}

type Source = Result<RecordedSource, pb::Failure>;

impl<'a> Replacer<'a> {
    fn new(cluster: &'a Cluster<'a>, policy: &Policy, nonce: [u8; 16]) -> Self {
        Self { resources: resources_for_replace(cluster, policy, nonce), unclaimed: Vec::new() }
    }

    fn replace(
        &mut self,
        record: &GuestRecord,
        source: &'a Source,
        snapshots: Snapshots,
    ) -> Replacement {
        let cluster = self.resources.capacity.cluster;
        let (role, guest) = replaceable(record, cluster)?;
        let mut version = record.version(role);
        let inventory = cluster.node(&guest.node).map(|node| node.inventory);
        let template = cluster.template_of(record);
        let observed = ObservedGuest { record, guest: Some(guest), inventory, template };
        let protection = &observed.protection();
        // A halted rollout leaves `keep` out of the guest spec, where an agent of release 0.2 reads it.
        for disk in version.recipe.settings.iter_mut().flat_map(|it| &mut it.data_disks) {
            disk.keep = protection.keeps(&disk.name);
        }
        let runs = record.held_running.unwrap_or(record.recipe.start);
        let mut operation = pb::Errand {
            kind: OpKind::Replace.into(),
            power: if runs { Power::On } else { Power::Keep }.into(),
            may_restart: true,
            ..Default::default()
        };
        let (mut guests, mut consent) =
            self.new_disks((record, guest), source, &mut version, |strategy, scratch| {
                operation.donor_uid = scratch.uid.to_string();
                let planned =
                    PlannedOperation { observed, operation: &operation, protection, snapshots };
                Ok(check_slots(record, guest, strategy, planned.consent()?)?)
            })?;
        let settings = settings_of(&version.recipe);
        let why = format!("from the same source again; {}", describe_losses(settings, settings));
        let mut action = action(Kind::Replace, record, why);
        consent.needs.insert(Allow::Replace);
        consent.announce(&mut action);
        let queued = Some(consent.queue(version, operation, Rollout::ALL));
        guests.push(GuestRecord { queued, ..record.clone() });
        Ok((action, guests))
    }

    /// Plans the scratch VM for `version` on the VM's node, and passes it to `check`.
    ///
    /// Returns the records of the base or replica if that node has none, and last the scratch VM.
    fn new_disks<T>(
        &mut self,
        (record, guest): (&GuestRecord, &pb::Guest),
        source: &'a Source,
        version: &mut VmVersion,
        check: impl FnOnce(&CloneStrategy, &GuestRecord) -> Result<T, Refusal>,
    ) -> Result<(Vec<GuestRecord>, T), Refusal> {
        let node = self.resources.capacity.cluster.node(&guest.node);
        let node = node.ok_or_else(|| disconnected(&target_of(record), &guest.node))?;
        if !node.inventory.quorate {
            return Err(to_failure(no_quorum(node.name())).into());
        }
        let (source, mut plan) = (source.as_ref().map_err(Clone::clone)?, Plan::default());
        let planned =
            source.scratch_vm(node, (record, guest), version, &mut self.resources, &mut plan);
        self.unclaimed.append(&mut plan.guests);
        let (scratch, strategy) = planned?;
        let checked = check(&strategy, &scratch)?;
        let copies = self.unclaimed.extract_if(.., |copy| scratch.source_uid() == Some(&copy.uid));
        let mut guests = Vec::from_iter(copies);
        guests.push(scratch);
        Ok((guests, checked))
    }
}

fn replaceable<'a, 'r>(
    record: &'r GuestRecord,
    cluster: &Cluster<'a>,
) -> Result<(&'r VmRole, &'a pb::Guest), pb::Failure> {
    let target = target_of(record);
    let refuse = |reason, what: &str, hint: &str| {
        Err(pb::Failure::new(reason, format!("{target} {what}, so it cannot be replaced"), hint))
    };
    let Some(role) = record.vm() else {
        return refuse(pb::Reason::NotSupported, "is not a VM of a fleet", "name a VM");
    };
    if protection_of(record, cluster.guest_of(record)).protect {
        return Err(protected(record, "be replaced"));
    }
    if record.is_leaving() {
        return refuse(pb::Reason::Locked, "is leaving its fleet", "apply the file to get it back");
    }
    if record.queued.is_some() || is_working(record) {
        let hint =
            format!("try again when `drover watch` ends, or run `drover cancel {target}` first");
        return refuse(pb::Reason::Locked, "has work under way", &hint);
    }
    if cluster.node(record.node()).is_none() {
        return Err(disconnected(&target, record.node()));
    }
    let Some(guest) = cluster.marked_guest(record) else {
        let hint = "see `drover status`; applying the file builds a missing VM again";
        return refuse(pb::Reason::NotOurs, "is missing or has lost drover's marker", hint);
    };
    blocked_by_protection_flag(record, guest).map_or(Ok((role, guest)), Err)
}

fn disconnected(target: &str, node: &str) -> pb::Failure {
    let message = format!("{target} cannot be replaced while {node} is disconnected");
    pb::Failure::new(pb::Reason::Unschedulable, message, "see `drover nodes`")
}
