//! Which nodes hold the replicas of an existing VM after a change.

use drover_proto::pb;
use drover_proto::vm_settings::Key;

use super::vm_diff::VmDiff;
use crate::plan::cluster::{Cluster, Node};
use crate::plan::diff::{ConfigChange, ExistingVm, value_of};
use crate::plan::model::{Problems, is_settled, list, settings_of};
use crate::plan::placement::Capacity;
use crate::plan::replication::{ReplicaChooser, describe, suffice};

fn current<'a>(existing: &ExistingVm<'a>) -> &'a [String] {
    settings_of(&existing.record.recipe).replication.as_ref().map_or(&[], |it| &it.nodes)
}

/// The file may be unchanged, and yet a node have left the cluster, or someone have moved the VM.
pub fn add_change(cluster: &Cluster, diff: &mut VmDiff) {
    let existing = diff.existing;
    let Some((wanted, guest)) = existing.vm.spec.replicate.as_ref().zip(existing.guest) else {
        return;
    };
    let is_at_rest = is_settled(existing.record) && !existing.is_unreachable();
    if is_at_rest
        && !diff.changed(Key::Replicate)
        && !suffice(cluster, wanted, current(existing), &guest.node)
    {
        let new = value_of(&existing.desired, Key::Replicate);
        diff.keys.push(ConfigChange {
            field: Key::Replicate.into(),
            old: Some("to other nodes"),
            new,
        });
    }
}

/// `home` is unset while the VM is unreachable.
pub fn next_nodes<'a>(
    diff: &mut VmDiff<'a, '_>,
    home: Option<&'a Node<'a>>,
    capacity: &mut Capacity<'a>,
) -> Result<Vec<String>, pb::Problem> {
    let existing = diff.existing;
    let (spec, before) = (&*existing.vm.spec, current(existing));
    let Some(home) = home.filter(|_| diff.changed(Key::Replicate)) else {
        return Ok(before.to_vec());
    };
    let mut nodes = Vec::new();
    let targets =
        |config| value_of(config, Key::Replicate).and_then(|text| text.split(" at ").next());
    let has_same_targets = targets(&existing.role.asked) == targets(&existing.desired);
    if let Some(wanted) = &spec.replicate {
        // After a migration the VM's former node holds a replica, whether or not `to` names it.
        if has_same_targets && suffice(capacity.cluster, wanted, before, home.name()) {
            return Ok(before.to_vec());
        }
        let held = existing.guest.iter().flat_map(|it| &it.mobility).flat_map(|it| &it.replicas);
        let earlier = &Vec::from_iter(before.iter().chain(held).cloned());
        let disks =
            existing.record.promise.disks.iter().map(|(id, size)| (id.as_str(), size.0)).collect();
        nodes = ReplicaChooser { spec, wanted, home, disks, earlier }.choose(capacity)?;
        diff.changes.notes.push(describe(&nodes, home.name()));
    }
    let dropped =
        Vec::from_iter(before.iter().filter(|name| !nodes.contains(name) && *name != home.name()));
    if !dropped.is_empty() {
        let when = if nodes.iter().all(|name| before.contains(name)) {
            ""
        } else {
            " at the first apply after the new ones have been sent"
        };
        diff.changes.notes.push(format!("Proxmox erases its replica on {}{when}", list(dropped)));
    }
    Ok(nodes)
}

pub fn warn_of_failing_jobs(existing: &ExistingVm, problems: &mut Problems) {
    let ExistingVm { group, vm, guest, .. } = existing;
    let (Some(wanted), Some(guest)) = (&vm.spec.replicate, guest) else { return };
    for failure in guest.mobility.iter().flat_map(|it| &it.replication_failures) {
        problems.warnings.of_vm(group, vm, failure, || {
            let problem =
                wanted.place.problem(format!("the replication of {} {failure}", *vm.name));
            problem.hint(format!("see `pvesr status` on {}", guest.node))
        });
    }
}
