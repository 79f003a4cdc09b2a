//! Warns of a new fleet whose VMs are named like those of another, as after a typo in `fleet`.

use std::collections::{BTreeMap, BTreeSet};

use drover_proto::pb;

use super::model::{Input, list};
use crate::store::Scope;

/// Only until the fleet has VMs: environments of one definition share their names on purpose.
/// A fleet outside `scope` counts for nothing, since even its VMs' names are not the operator's to know.
pub fn warning(input: &Input, scope: &Scope) -> Option<pb::Problem> {
    let fleet = &input.fleet.name;
    if input.records.of_fleet(fleet).next().is_some() {
        return None;
    }
    let vms = input.fleet.groups.iter().flat_map(|group| &group.vms);
    // Host names ignore case.
    let names: BTreeSet<_> = vms.map(|vm| vm.name.to_ascii_lowercase()).collect();
    let mut shared: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for (record, vm) in input.records.vms() {
        if names.contains(&record.name.to_ascii_lowercase()) && scope.covers(&vm.fleet) {
            shared.entry(&vm.fleet).or_default().insert(&record.name);
        }
    }
    let (other, names) = shared.into_iter().min_by_key(|(other, names)| {
        (std::cmp::Reverse(names.len()), strsim::osa_distance(other, fleet))
    })?;
    let message = format!(
        "fleet `{}` is new, and fleet `{other}` has VMs of the same names: {}",
        fleet.value,
        list(names)
    );
    let hint =
        format!("if you meant `{other}`, correct `fleet`; as it is, new VMs are made beside those");
    Some(fleet.place.problem(message).hint(hint))
}
