//! Writes the action and the next record of a VM whose change has passed every check.

use drover_proto::pb;
use drover_proto::pb::action::Kind;
use drover_proto::pb::errand::Kind as OpKind;

use super::consent::add_needs;
use super::drift;
use super::operation::action_kind;
use super::protection::wanted_protection;
use super::vm_diff::VmDiff;
use crate::plan::diff::{ExistingVm, VmStatus};
use crate::plan::erasure::Consent;
use crate::plan::model::{Plan, action, join};
use crate::store::{GuestRecord, VmVersion};

pub struct CheckedChange {
    /// Unset when only the record changes.
    pub operation: Option<pb::Errand>,
    pub consent: Consent,
    pub version: VmVersion,
}

pub fn add_change(mut diff: VmDiff, change: CheckedChange, plan: &mut Plan) {
    let CheckedChange { operation, mut consent, version } = change;
    let (existing, kind) = (diff.existing, action_kind(&diff));
    let mut record = existing.record.clone();
    if record.queued.take().is_some() {
        diff.changes.notes.push("replaces the queued change".to_owned());
    }
    let protection = wanted_protection(existing);
    if protection != existing.record.protection() || record.consent.is_none() {
        record.applied_protection = Some(protection);
    }
    if existing.vm.vmid.is_some() {
        record.vmids = None;
    }
    // A VM that is down or failed to come up need not queue. One whose live change failed still serves.
    let unfinished = existing.unfinished_operation();
    let came_up_badly = unfinished.is_some_and(|it| it.may_restart || it.kind() == OpKind::Build);
    let takes_down =
        matches!(kind, Kind::Restart | Kind::Stop) && existing.is_running() && !came_up_badly;
    add_needs(&mut diff, operation.as_ref(), &mut consent);
    let ips = version.recipe.addresses().map(str::to_owned).collect();
    match operation {
        Some(operation) if kind == Kind::Replace || takes_down || operation.moving().is_some() => {
            record.queued = Some(consent.queue(version, operation, existing.vm.spec.rollout));
        }
        Some(operation) => {
            record.install(version);
            record.errand = operation;
            record.revise_with(pb::Goal::Present, consent.erases.clone());
        }
        None => record.install(version),
    }

    let (why, mut changes) = (why(&diff), diff.changes.fields);
    if drift::is_down(existing) && existing.record.recipe.start == existing.vm.spec.start {
        let [field, old, new] = ["status", "stopped", "running"].map(str::to_owned);
        changes.push(pb::FieldChange { field, old, new, takes: Kind::Change.into(), drift: true });
    }
    let group = existing.group.name.to_string();
    let mut action = pb::Action { changes, ips, group, ..action(kind, &record, why) };
    if let Some(to) = record.queued_move() {
        action.node.clone_from(&to.node);
    }
    consent.announce(&mut action);
    plan.add(action, record);
}

/// For a VM that cannot be changed now. A queued change that the file has taken back is still
/// dropped, and more protection still applies.
pub fn add_record_only_change(existing: &ExistingVm, plan: &mut Plan) {
    let dropped = existing.record.queued.as_ref().map(|_| "the queued change is cancelled");
    let (held, wanted) = (existing.protection(), wanted_protection(existing));
    let raised = held.updated_by(&pb::Protection { serial: held.serial, ..wanted });
    let protects = (raised != held).then_some("`protect` and `keep` hold from now on");
    let why = join(dropped.into_iter().chain(protects), "; ");
    if why.is_empty() {
        plan.unchanged += 1;
        return;
    }
    let group = existing.group.name.to_string();
    plan.add(
        pb::Action { group, ..action(Kind::Amend, existing.record, why) },
        GuestRecord { queued: None, applied_protection: Some(raised), ..existing.record.clone() },
    );
}

fn why(VmDiff { existing, changes, .. }: &VmDiff) -> String {
    let mut clauses = Vec::new();
    if let VmStatus::Stuck(reason) = &existing.status {
        clauses.push(match existing.record.goal {
            pb::Goal::Absent => format!("its deletion {reason}, and the file wants it"),
            pb::Goal::Released => format!("its release {reason}, and the file wants it"),
            _ => reason.clone(),
        });
    }
    clauses.extend(changes.fields.iter().map(|field| {
        let [old, new] =
            [&field.old, &field.new].map(|it| if it.is_empty() { "unset" } else { it });
        format!("{} {old} -> {new}{}", field.field, if field.drift { " (drift)" } else { "" })
    }));
    clauses.extend(changes.notes.iter().cloned());
    if drift::is_down(existing) {
        clauses.push("it is stopped, and should run".to_owned());
    }
    clauses.join("; ")
}
