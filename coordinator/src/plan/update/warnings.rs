//! Warnings about what a plan will not do to an existing VM.

use drover_proto::pb;

use super::source_changes::SourceChange;
use crate::fleet::Source;
use crate::plan::diff::{ExistingVm, Field, VmStatus};
use crate::plan::guest_spec::AllGateways;
use crate::plan::model::Problems;

pub fn warn_of_outdated(existing: &ExistingVm, change: &SourceChange, problems: &mut Problems) {
    let (ExistingVm { group, vm, .. }, key) = (existing, change.key);
    problems.warnings.of_vm(group, vm, key.name(), || {
        let what = match change.content_changed {
            true => format!("the {key}'s content"),
            false => format!("`{key}`"),
        };
        let message = format!("{} is outdated: {what} has changed since it was built", *vm.name);
        let hint = if vm.spec.source.value == Source::None {
            "cloud-init runs once; change the guest itself".to_owned()
        } else if existing.is_protected() {
            format!("to replace it, apply `protect: false` and have `{key}` in `replace_on`")
        } else {
            format!("that reaches new VMs only; to replace it, add `{key}` to `replace_on`")
        };
        Field::Key(key).span(group, vm).problem(message).hint(hint)
    });
}

pub fn warn_if_unreachable(existing: &ExistingVm, problems: &mut Problems) {
    let ExistingVm { group, vm, record, .. } = existing;
    let place = &group.name.place;
    let (cause, problem) = match &existing.status {
        VmStatus::Disconnected(node) => {
            let message = format!("{} is left alone while {node} is disconnected", record.name);
            ("disconnected", place.problem(message).hint(format!("see `drover nodes`; if it is gone for good, run `drover node lost {node} --powered-off`")))
        }
        VmStatus::MarkerLost => {
            let message = format!(
                "{} (VM {}) has lost drover's marker, so it is neither changed nor built again",
                record.name, record.vmid
            );
            let hint = record.failure().map(|it| it.hint.as_str()).unwrap_or_default();
            ("marker", place.problem(message).because(pb::Reason::MarkerLost).hint(hint))
        }
        VmStatus::Absent(..) | VmStatus::Stuck(_) | VmStatus::Normal => return,
    };
    problems.warnings.of_vm(group, vm, cause, || problem);
}

/// Taking a gateway away would repeat the VM's first boot, so that waits for the file to say which.
pub fn warn_of_gateways(existing: &ExistingVm, problems: &mut Problems) {
    let ExistingVm { group, vm, record, .. } = existing;
    let routed = vm
        .spec
        .networks
        .iter()
        .flatten()
        .filter(|it| it.pools.iter().any(|pool| pool.gateway.is_some()));
    let has_several = AllGateways::of_nics(record.recipe.nics()).unless_settled(&vm.spec)
        != AllGateways::default();
    if has_several && let [first, second, ..] = Vec::from_iter(routed)[..] {
        problems.warnings.of_vm(group, vm, "gateways", || {
            let message = format!(
                "{} keeps a default route on both {} and {}; a new VM gets only the first",
                record.name, first.name, second.name
            );
            second
                .place
                .problem(message)
                .hint("give one network `default_route: true`; the plan then shows what that takes")
        });
    }
}
