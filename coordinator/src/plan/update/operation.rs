//! Chooses the action for a changed VM, and the operation (`pb::Errand`) that its agent is given.

use drover_proto::pb;
use drover_proto::pb::action::Kind;
use drover_proto::pb::errand::{Kind as OpKind, Power};

use super::drift;
use super::source_changes::DiskAction;
use super::vm_diff::VmDiff;

/// This change's removals, and those of an unfinished operation that the file has not taken back.
pub fn all_removals(VmDiff { existing, changes, .. }: &VmDiff) -> pb::Removals {
    let (spec, mut all) = (&*existing.vm.spec, changes.remove.clone());
    let outstanding = existing.unfinished_operation().and_then(|it| it.remove.as_ref());
    let Some(outstanding) = outstanding else { return all };
    let has_tag = |tag: &String| spec.tags.iter().any(|it| it.eq_ignore_ascii_case(tag));
    // Where the VM's volumes are known, `changes` has every disk that is still to go.
    let are_volumes_known = existing.guest.is_some_and(|guest| guest.holdings.is_some());
    let has_disk = |name: &String| {
        (are_volumes_known && existing.is_stuck())
            || changes.remove.disks.contains(name)
            || spec.data_disks.iter().any(|disk| disk.name == *name)
    };
    let has_device = |id: &String| spec.pci.iter().any(|device| device.mapping == *id);
    all.tags.extend(outstanding.tags.iter().filter(|tag| !has_tag(tag)).cloned());
    all.disks.extend(outstanding.disks.iter().filter(|name| !has_disk(name)).cloned());
    all.pci_mappings.extend(outstanding.pci_mappings.iter().filter(|id| !has_device(id)).cloned());
    all.ha |= outstanding.ha && spec.ha.as_deref() != Some(&true);
    all.ha_rules |= outstanding.ha_rules && !spec.ha_rules;
    all.firewall |= outstanding.firewall && spec.firewall.is_none();
    let has_option =
        |name: &str| spec.firewall.as_ref().is_some_and(|it| it.options.contains_key(name));
    all.firewall_options
        .extend(outstanding.firewall_options.iter().filter(|name| !has_option(name)).cloned());
    all.replication |= outstanding.replication && spec.replicate.is_none();
    all
}

pub fn action_kind(VmDiff { existing, disk_action, changes, .. }: &VmDiff) -> Kind {
    match disk_action {
        DiskAction::Replace => Kind::Replace,
        DiskAction::Revert => Kind::Revert,
        DiskAction::Keep if changes.stop => Kind::Stop,
        DiskAction::Keep if changes.destination.is_some() => Kind::Move,
        DiskAction::Keep if changes.restart => Kind::Restart,
        DiskAction::Keep if changes.touches_vm() => Kind::Change,
        DiskAction::Keep if existing.is_stuck() => Kind::Retry,
        DiskAction::Keep if drift::is_down(existing) => Kind::Start,
        DiskAction::Keep => Kind::Amend,
    }
}

/// Unset when only the record changes.
pub fn next_operation(diff: &VmDiff) -> Option<pb::Errand> {
    let (existing, kind) = (diff.existing, action_kind(diff));
    if kind == Kind::Amend {
        return None;
    }
    let disruptive = matches!(kind, Kind::Restart | Kind::Stop | Kind::Replace | Kind::Revert)
        || (kind == Kind::Move && diff.changes.restart);
    let unfinished = existing.unfinished_operation();
    let mut operation = pb::Errand::default();
    operation.set_kind(match (kind, unfinished.map(pb::Errand::kind)) {
        (Kind::Replace, _) => OpKind::Replace,
        (Kind::Revert, _) => OpKind::Revert,
        (Kind::Start, _) => OpKind::Power,
        // A move that no file asked for is given up.
        (Kind::Retry, Some(OpKind::Move)) => OpKind::Update,
        (Kind::Retry, Some(same)) => same,
        (_, Some(OpKind::Build)) if !existing.was_configured() => OpKind::Build,
        (_, Some(same @ (OpKind::Replace | OpKind::Revert))) => same,
        _ => OpKind::Update,
    });
    if let Some(old) = unfinished.filter(|old| old.kind == operation.kind && kind != Kind::Replace)
    {
        operation = old.clone();
    }
    operation.destination.clone_from(&diff.changes.destination);
    if operation.kind() == OpKind::Build {
        return Some(operation);
    }
    // Consent to a restart lasts until the restart is made, unless `protect` has been set since.
    operation.may_restart &= !existing.is_protected() || operation.kind() == OpKind::Revert;
    operation.may_restart |= disruptive;
    operation.remove = Some(all_removals(diff)).filter(|it| *it != pb::Removals::default());
    operation.set_power(match existing.should_run() {
        true if disruptive
            || kind == Kind::Move
            || unfinished.is_some()
            || !existing.is_running() =>
        {
            Power::On
        }
        false if diff.changes.stop || operation.power() == Power::Off => Power::Off,
        _ => Power::Keep,
    });
    Some(operation)
}
