//! Windows keeps only the start of a hostname, so VMs with long names can end up with the same one.

use std::collections::BTreeMap;

use super::cluster::Cluster;
use super::diff::NewVm;
use super::model::Problems;

const NETBIOS_LENGTH: usize = 15;

fn computer_name(name: &str) -> String {
    let host = name.chars().take_while(|c| *c != '.');
    host.take(NETBIOS_LENGTH).flat_map(char::to_uppercase).collect()
}

/// Warns of each new Windows VM whose computer name another has, new or on the cluster.
pub fn check_windows_names(cluster: &Cluster, new_vms: &[&NewVm], problems: &mut Problems) {
    if new_vms.is_empty() {
        return;
    }
    let existing = cluster
        .guests
        .values()
        .filter(|guest| guest.windows && !guest.template && !cluster.hides_name_of(guest));
    let mut taken: BTreeMap<_, _> =
        existing.map(|it| (computer_name(&it.name), (it.name.as_str(), Some(*it)))).collect();
    for NewVm { group, vm, .. } in new_vms {
        let (name, short) = (vm.name.as_str(), computer_name(&vm.name));
        let (other, guest) = *taken.entry(short.clone()).or_insert((name, None));
        if other == name {
            continue;
        }
        problems.warnings.of_vm(group, vm, "computer name", || {
            let other = guest.map_or_else(|| other.to_owned(), |guest| cluster.describe(guest));
            let message = format!(
                "{name} and {other} both get the computer name {short}, as Windows keeps only \
                 {NETBIOS_LENGTH} characters"
            );
            vm.name.place.problem(message).hint("set a `name` that differs within those")
        });
    }
}
