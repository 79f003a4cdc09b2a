//! The scratch VM: a bare clone of the source, whose disks are moved to the VM being replaced.

use drover_proto::pb;

use crate::plan::context::Resources;
use crate::plan::diff::applied_config;
use crate::plan::guest_spec::reserve_disks;
use crate::plan::model::{Plan, from_inventory, new_record};
use crate::plan::placement::Need;
use crate::plan::sources::{CloneStrategy, CopyKey, copy_name};
use crate::store::{GuestRecord, Role, VmVersion};

/// The space that the new disks take beside the old, and their base or replica if that is yet to be made.
pub fn scratch_needs<'a>(strategy: &CloneStrategy<'a>, resources: &Resources<'a>) -> Vec<Need> {
    let needs_copy =
        CopyKey::of_strategy(strategy).is_some_and(|key| !resources.copies.is_counted(&key));
    let space = || resources.capacity.space_for(strategy.node.index, &strategy.disks);
    space().chain(space().filter(|_| needs_copy)).collect()
}

/// The scratch VM that gives `version` of `vm` its disks, whose origin is noted in `version`.
/// Its base or replica is added to the plan if need be.
pub fn scratch_vm<'a>(
    vm: &GuestRecord,
    version: &mut VmVersion,
    strategy: &CloneStrategy<'a>,
    resources: &mut Resources<'a>,
    plan: &mut Plan,
) -> Result<GuestRecord, pb::Problem> {
    let (Resources { copies, ids, .. }, node) = (resources, strategy.node.name());
    let clone = copies.provide(strategy, ids, plan)?;
    let vmid = ids.base_vmid()?;
    let uid = ids.uid(vmid, &format!("scratch/{}/{}", vm.uid, vm.revision));
    let name = from_inventory(copy_name("scratch", &vm.name, "").parse())?;
    let origin = Some(clone.origin);
    version.recipe.origin.clone_from(&origin);
    version.source.clone_from(&clone.description);
    applied_config::set_template(&mut version.role.asked, strategy.template_guest());
    Ok(GuestRecord {
        vmids: Some(ids.base_vmids),
        recipe: pb::Recipe { origin, node: node.to_owned(), scratch: true, ..Default::default() },
        promise: reserve_disks(&strategy.disks)?,
        placement: format!("Its disks go to {} on {node}.", vm.name),
        source: clone.description,
        ..new_record(uid, &clone.driver, vmid, name, Role::Scratch { vm: vm.uid.clone() })
    })
}
