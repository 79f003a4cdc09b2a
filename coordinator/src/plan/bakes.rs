//! A missing image is baked by a group of one VM, which is added to the fleet and planned like any other.

use std::collections::{BTreeMap, BTreeSet};

use drover_proto::pb::action::Kind;
use drover_proto::{ImageKey, pb};

use super::diff::Diff;
use super::model::{Plan, Problems, list};
use super::sources::copy_name;
use crate::fleet::bake::Bake;
use crate::fleet::{Group, Source};

/// From so many VMs that install the same packages, a bake is suggested.
const MANY_VMS: usize = 10;

/// The key in its name keeps it apart from the file's own groups and VMs.
pub fn baking_group(bake: &Bake, key: &ImageKey) -> Option<Group> {
    bake.group_for(key, &copy_name("bake", &bake.image.name, key))
}

/// Turns the creation of a baking VM into the action that users see.
pub fn announce(plan: &mut Plan, group: &Group, bake: &Bake) {
    for action in plan.actions.iter_mut().filter(|it| it.group == group.name.as_str()) {
        let why =
            format!("image {}: {}, in a VM that is then deleted", bake.image.name, bake.summary());
        *action = pb::Action { kind: Kind::Bake.into(), why, ..action.clone() };
    }
}

pub(super) fn suggest(diff: &Diff, problems: &mut Problems) {
    let mut alike = BTreeMap::new();
    for spec in diff.new_vms.iter().map(|new| &new.vm.spec).filter(|spec| spec.start) {
        if let (Source::Image(image), Some(init)) = (&*spec.source, &spec.cloud_init)
            && !init.packages.is_empty()
        {
            let key = (&image.origin.value, BTreeSet::from_iter(&init.packages));
            alike.entry(key).or_insert((image, &init.place, 0)).2 += 1;
        }
    }
    for ((_, packages), (image, place, vms)) in alike.into_iter().filter(|(_, it)| it.2 >= MANY_VMS)
    {
        let message =
            format!("each of {vms} new VMs installs {} at its first boot", list(packages));
        let hint = format!(
            "to install them once, move `packages` into a new image's `bake`, with {} as its `from`",
            image.name
        );
        problems.warnings.add(place.problem(message).hint(hint));
    }
}
