//! `expires`: the plan that agrees to a VM's later deletion, and that deletion when it is due.

use drover_proto::pb::action::Kind;
use drover_proto::vm_settings::Key;
use drover_proto::{Allow, Version, pb};

use super::amendments::{Amendments, add_clause};
use super::cluster::{Cluster, Clusters};
use super::diff::{Diff, ExistingVm};
use super::erasure::{ObservedGuest, plan_delete, protection_of};
use super::model::{Inventories, Problems, is_settled};
use crate::fleet::{Group, Spanned, Vm};
use crate::period::Period;
use crate::store::{Expiry, GuestRecord};

/// The first release whose agent tells a VM's volumes apart.
const MIN_AGENT: Version = Version::new(0, 3, 0);

pub(super) fn plan(
    diff: &Diff,
    clusters: &Clusters,
    plan: &mut Amendments,
    problems: &mut Problems,
) {
    for new in &diff.new_vms {
        if let Some(expires) = wanted(new.group, new.vm, problems)
            && let Some((action, record)) = plan.get(&new.vm.name)
        {
            check_agent(clusters.get(new.cluster), record, expires, problems);
            let expiry = Expiry { covers_new_disks: true, ..Expiry::default() };
            agree(action, record, expiry, expires.value, Vec::new());
            let after = Period(expires.value);
            add_clause(
                action,
                &format!("expires {after} after it is built, with the disks made for it"),
            );
        }
    }
    for it in diff.adoptions.iter().filter(|it| it.vm.spec.expires.is_some()) {
        warn(
            it.group,
            it.vm,
            "its disks cannot be named before it is adopted",
            "apply again then",
            problems,
        );
    }
    for existing in diff.existing.iter().filter(|it| it.is_covered && !it.group.flawed) {
        let is_concerned = existing.record.expiry.is_some() || existing.vm.spec.expires.is_some();
        if let Some(cluster) = clusters.get(&existing.record.cluster).filter(|_| is_concerned) {
            update(existing, cluster, plan, problems);
        }
    }
}

fn warn(group: &Group, vm: &Vm, why: &str, hint: &str, problems: &mut Problems) {
    let place = vm.spec.place_of(vm.spec.expires.as_ref());
    problems.warnings.of_vm(group, vm, why, || {
        place.problem(format!("{} does not expire: {why}", *vm.name)).hint(hint)
    });
}

/// A protected VM has no expiry at all, so that lifting its protection never deletes it at once.
fn wanted<'a>(group: &Group, vm: &'a Vm, problems: &mut Problems) -> Option<&'a Spanned<u32>> {
    let expires = vm.spec.expires.as_ref()?;
    let why = match vm.spec.data_disks.iter().find(|disk| disk.keep) {
        _ if vm.spec.protect => "it has `protect: true`".to_owned(),
        Some(disk) => format!("its data disk {} is marked `keep`", disk.name),
        None => return Some(expires),
    };
    warn(group, vm, &why, "if that is meant, give it `expires: null`", problems);
    None
}

fn check_agent(
    cluster: Option<&Cluster>,
    record: &GuestRecord,
    expires: &Spanned<u32>,
    problems: &mut Problems,
) {
    let node = cluster.and_then(|it| it.node(it.host_of(record)));
    if let Some(node) = node.filter(|it| !it.inventory.agent_is_at_least(MIN_AGENT)) {
        let problem =
            expires.place.problem(format!("the agent on {} is too old for `expires`", node.name()));
        problems.errors.add(problem.because(pb::Reason::NotSupported).hint("upgrade it"));
    }
}

fn update(
    existing: &ExistingVm,
    cluster: &Cluster,
    plan: &mut Amendments,
    problems: &mut Problems,
) {
    let ExistingVm { group, vm, record, guest, .. } = *existing;
    let (held, mut wanted) = (record.expiry.as_deref(), wanted(group, vm, problems));
    let seen = guest.filter(|_| !existing.is_unreachable());
    let holdings = seen.and_then(|it| it.holdings.as_ref()).filter(|it| it.trouble.is_empty());
    let volumes = holdings.map(|it| &it.volumes[..]).or((!is_settled(record)).then_some(&[]));
    let makes_disks =
        plan.get(&vm.name).is_some_and(|(action, _)| makes_disks(action)) || !is_settled(record);

    if let Some(expires) = wanted {
        check_agent(Some(cluster), record, expires, problems);
        let is_in_force = |held: &Expiry| {
            held.seconds == expires.value
                && (held.covers_new_disks || !makes_disks)
                && volumes.is_none_or(|it| held.obstacle(it, &existing.protection()).is_none())
        };
        if held.is_some_and(is_in_force) {
            return;
        }
        if volumes.is_none() {
            warn(
                group,
                vm,
                "its disks cannot be seen and named",
                "apply again when `drover status` shows it in order",
                problems,
            );
            wanted = None;
        }
    }
    if held.is_none() && wanted.is_none() {
        return;
    }
    let Some((action, next)) = plan.get_or_add(existing, Kind::Amend) else { return };
    let [old, new] = [held.map(|it| it.seconds), wanted.map(|it| it.value)];
    if old != new {
        let [old, new] =
            [old, new].map(|it| it.map(|seconds| Period(seconds).to_string()).unwrap_or_default());
        action.changes.push(pb::FieldChange {
            field: Key::Expires.to_string(),
            old,
            new,
            takes: Kind::Amend.into(),
            drift: false,
        });
    }
    let serial = note_on_node(next, seen);
    let Some(seconds) = new else {
        next.expiry = None;
        return add_clause(action, "no longer expires");
    };
    let due_ms = held.filter(|_| old == new).and_then(|it| it.due_ms);
    let expiry = Expiry { due_ms, serial, covers_new_disks: makes_disks, ..Expiry::default() };
    let or_later = if due_ms.is_some() { ", or as it was extended if that is later" } else { "" };
    add_clause(action, &format!("expires in {}{or_later}", Period(seconds)));
    agree(action, next, expiry, seconds, volumes.unwrap_or_default().to_vec());
}

fn makes_disks(action: &pb::Action) -> bool {
    let adds_disk =
        |it: &pb::FieldChange| it.field.starts_with(Key::DataDisks.name()) && it.old.is_empty();
    action.kind() == Kind::Replace || action.changes.iter().any(adds_disk)
}

/// Puts the consent into the record, and what it covers into the action.
fn agree(
    action: &mut pb::Action,
    record: &mut GuestRecord,
    expiry: Expiry,
    seconds: u32,
    mut volumes: Vec<pb::OwnedVolume>,
) {
    let covered = volumes.iter().map(|it| it.id.clone()).collect();
    record.expiry =
        Some(Box::new(Expiry { seconds, waiting: Some(seconds), volumes: covered, ..expiry }));
    volumes.retain(|volume| action.erases.iter().all(|it| it.id != volume.id));
    volumes.iter().for_each(|volume| add_clause(action, &format!("then erases {volume}")));
    action.expiry = Some(pb::PlannedExpiry {
        seconds,
        volumes: volumes.iter().map(|it| it.id.clone()).collect(),
    });
    action.erases.extend(volumes);
    action.needs = Allow::names(Allow::granted(&action.needs).into_iter().chain([Allow::Delete]));
}

/// Raises the serial that the VM's node keeps with its protection, and gives it. A store that is
/// later put back from any kind of copy then finds that it has missed this change.
fn note_on_node(record: &mut GuestRecord, seen: Option<&pb::Guest>) -> u64 {
    let mut protection = protection_of(record, seen);
    // Only one who has seen the node's copy may supersede it.
    if seen.is_some() {
        protection.serial = protection.serial.saturating_add(1);
        record.applied_protection = Some(protection.clone());
    }
    protection.serial
}

/// The record with its expiry postponed. Unset if it has none.
pub fn extended(
    record: &GuestRecord,
    by: Period,
    now_ms: i64,
    inventories: &Inventories,
) -> Option<GuestRecord> {
    let (mut expiry, mut next) = (record.expiry.clone()?, record.clone());
    let observed = ObservedGuest::find(record, inventories);
    // An extension is no consent, and so does not hide that an earlier one may be missing.
    if observed.protection().serial <= expiry.serial {
        expiry.serial =
            note_on_node(&mut next, observed.guest.filter(|_| observed.inventory.is_some()));
    }
    expiry.extend(by, now_ms);
    expiry.refusal = None;
    Some(GuestRecord { expiry: Some(expiry), ..next })
}

/// The deletion of a VM whose time is up, or why its consent does not reach that far.
pub fn deletion(
    record: &GuestRecord,
    expiry: &Expiry,
    inventories: &Inventories,
) -> Result<(pb::Action, GuestRecord), String> {
    let observed = ObservedGuest::find(record, inventories);
    if !observed.inventory.is_some_and(|it| it.agent_is_at_least(MIN_AGENT)) {
        return Err(format!("{} cannot name its disks now", record.driver));
    }
    let (action, mut next) = plan_delete(observed, "expired").map_err(|failure| failure.message)?;
    expiry.obstacle(&action.erases, &observed.protection()).map_or(Ok(()), Err)?;
    // The consent is used up, so that a deletion which is cancelled stays so.
    let voided = Some("its deletion was cancelled".to_owned());
    next.expiry = Some(Box::new(Expiry { voided, refusal: None, ..expiry.clone() }));
    Ok((action, next))
}

/// What users are told of a VM's expiry, going by its last report.
pub fn obstacle(record: &GuestRecord) -> Option<String> {
    let expiry = record.expiry.as_ref().filter(|_| !record.is_to_leave())?;
    let holdings = record.report.as_ref().and_then(|report| report.holdings.as_ref());
    let volumes = holdings.map_or(&[][..], |it| &it.volumes);
    expiry.obstacle(volumes, &protection_of(record, None)).or_else(|| expiry.refusal.clone())
}
