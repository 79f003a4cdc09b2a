//! Warnings about what a plan will not do to a VM that exists.

use drover_proto::pb;

use super::diff::{Kept, Standing};
use super::origin::Shift;
use super::problems::Problems;
use super::view::Cluster;
use super::{asked, checks};
use crate::fleet::Source;

pub fn nodes<'a>(kept: &Kept<'a>, cluster: &Cluster<'a>, problems: &mut Problems) {
    let Kept { group, vm, record, .. } = kept;
    let Some(nodes) = &vm.spec.nodes else { return };
    checks::node_names(cluster, nodes.iter(), problems);
    let home = cluster.home_of(record);
    if !nodes.iter().any(|node| node.as_str() == home) {
        problems.warnings.of_vm(&group.name, &vm.name, "nodes", || {
            let message = format!("{} stays on {home}, which `nodes` leaves out", *vm.name);
            let hint = "drover moves no VM; migrate it in Proxmox and drover follows";
            nodes.place.problem(message).hint(hint)
        });
    }
}

pub fn outdated(kept: &Kept, shift: &Shift, problems: &mut Problems) {
    let (Kept { group, vm, .. }, field) = (kept, shift.field);
    problems.warnings.of_vm(&group.name, &vm.name, field, || {
        let what =
            if shift.moved_on { format!("the {field}'s content") } else { format!("`{field}`") };
        let message = format!("{} is outdated: {what} has changed since it was built", *vm.name);
        let hint = match () {
            () if vm.spec.source.value == Source::None => {
                "cloud-init runs once; change the guest itself".to_owned()
            }
            () if kept.is_protected() => {
                format!("to replace it, apply `protect: false` and have `{field}` in `replace_on`")
            }
            () => {
                format!("that reaches new VMs only; to replace it, add `{field}` to `replace_on`")
            }
        };
        asked::place(field, group, vm).problem(message).hint(hint)
    });
}

pub fn standing(kept: &Kept, problems: &mut Problems) {
    let Kept { group, vm, record, .. } = kept;
    let place = &group.name.place;
    let (cause, problem) = match &kept.standing {
        Standing::Unknown(node) => {
            let message = format!("{} is left alone while {node} is silent", record.name);
            ("silent", place.problem(message).hint("see `drover nodes`"))
        }
        Standing::MarkerLost => {
            let message = format!(
                "{} (VM {}) has lost drover's marker, so it is neither changed nor built again",
                record.name, record.vmid
            );
            let hint = record.failure().map(|it| it.hint.as_str()).unwrap_or_default();
            ("marker", place.problem(message).because(pb::Reason::MarkerLost).hint(hint))
        }
        Standing::Absent(..) | Standing::Stuck(_) | Standing::Fine => return,
    };
    problems.warnings.of_vm(&group.name, &vm.name, cause, || problem);
}
