//! Which consents (`--allow`) a change to an existing VM needs, and what `protect` forbids outright.

use drover_proto::pb::action::Kind;
use drover_proto::pb::errand::Kind as OpKind;
use drover_proto::{Allow, pb};

use super::operation::{action_kind, all_removals};
use super::source_changes::DiskAction;
use super::vm_diff::VmDiff;
use crate::plan::erasure::{Consent, protected};

/// Adds what the change needs beyond the consents for the volumes that it erases.
pub fn add_needs(diff: &mut VmDiff, operation: Option<&pb::Errand>, consent: &mut Consent) {
    let (kind, changes) = (action_kind(diff), &mut diff.changes);
    // A cancelled operation is not resumed on the strength of its old consent.
    let resumed = operation.filter(|_| diff.existing.record.goal == pb::Goal::Cancelled);
    let swaps = resumed.is_some_and(|it| matches!(it.kind(), OpKind::Replace | OpKind::Revert));
    let restarts = !swaps && resumed.is_some_and(|it| it.may_restart);
    if swaps || restarts {
        let what = if swaps { "replace" } else { "restart" };
        changes.notes.push(format!("goes on with the cancelled {what}"));
    }
    let stops =
        matches!(kind, Kind::Restart | Kind::Stop) || (kind == Kind::Move && changes.restart);
    consent.require_if(restarts || stops, Allow::Restart);
    consent.require_if(swaps || matches!(kind, Kind::Replace | Kind::Revert), Allow::Replace);
    consent.require_if(!changes.remove.disks.is_empty(), Allow::Delete);
    consent.require_if(changes.risks_kept_data, Allow::DeleteData);
}

/// Why `protect` rules the change out, if it does.
pub fn forbidden_by_protect(diff: &VmDiff) -> Option<pb::Failure> {
    let VmDiff { existing, disk_action, ref changes, .. } = *diff;
    let resumes = disk_action == DiskAction::Keep && (existing.is_stuck() || changes.touches_vm());
    let resumed = existing.unfinished_operation().filter(|_| resumes);
    let what = match disk_action {
        _ if !existing.is_protected() => return None,
        DiskAction::Replace => "be replaced",
        DiskAction::Revert if !existing.is_stuck() => "be replaced",
        _ if resumed.is_some_and(|it| it.kind() == OpKind::Replace) => "be replaced",
        _ if !all_removals(diff).disks.is_empty() => "lose a data disk",
        _ if changes.risks_kept_data => "have `keep` turned off",
        DiskAction::Keep if changes.stop => "be stopped",
        DiskAction::Keep if changes.restart => "be restarted",
        DiskAction::Keep | DiskAction::Revert => return None,
    };
    Some(protected(existing.record, what))
}
