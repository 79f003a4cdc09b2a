//! Which nodes hold the replicas of an existing VM after a change.

use drover_proto::pb;
use drover_proto::vm_settings::Key;

use super::vm_diff::VmDiff;
use crate::plan::cluster::{Cluster, Node};
use crate::plan::diff::{ConfigChange, ExistingVm, value_of};
use crate::plan::model::{is_settled, list, settings_of};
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
    if let Some(wanted) = &spec.replicate {
        let held = existing.guest.iter().flat_map(|it| &it.mobility).flat_map(|it| &it.replicas);
        let earlier = &Vec::from_iter(held.chain(before).cloned());
        let disks =
            existing.record.promise.disks.iter().map(|(id, size)| (id.as_str(), size.0)).collect();
        nodes = ReplicaChooser { spec, wanted, home, disks, earlier }.choose(capacity)?;
        diff.changes.notes.push(describe(&nodes, home.name()));
    }
    let dropped =
        Vec::from_iter(before.iter().filter(|name| !nodes.contains(name) && *name != home.name()));
    if !dropped.is_empty() {
        diff.changes.notes.push(format!("Proxmox erases its replica on {}", list(dropped)));
    }
    Ok(nodes)
}
