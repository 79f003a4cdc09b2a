//! How VMs differ from their file: by a hand edit, or by a change that waits for a restart.

use drover_proto::pb;

use super::failures;
use super::text::{grouped, joined, printable, setting_value, some_of};
pub use crate::vm_document::{has_drifted, owes_restart};

/// The keys that differ, for a table's cell: `drift: cores; restart owed: memory`.
pub fn label(vm: &pb::VmStatus) -> String {
    let parts = grouped(&vm.drift, |it| category(it)).into_iter();
    let parts =
        parts.map(|(what, all)| format!("{what}: {}", some_of(all.iter().map(|it| &it.key))));
    Vec::from_iter(parts).join("; ")
}

fn category(difference: &pb::Difference) -> &'static str {
    if difference.pending { "restart owed" } else { "drift" }
}

/// Follows the counts by phase: `; 2 drifted, 1 owing a restart`.
pub fn counts<'a>(vms: impl IntoIterator<Item = &'a pb::VmStatus> + Clone) -> String {
    let count = |test: fn(&pb::VmStatus) -> bool, words: &str| {
        let count = vms.clone().into_iter().filter(|vm| test(vm)).count();
        (count > 0).then(|| format!("{count} {words}"))
    };
    let counts = [count(has_drifted, "drifted"), count(owes_restart, "owing a restart")];
    let counts = joined(counts.into_iter().flatten());
    if counts.is_empty() { counts } else { format!("; {counts}") }
}

pub fn describe(it: &pb::Difference) -> String {
    let (key, held, wanted) =
        (printable(&it.key), setting_value(&it.held), setting_value(&it.wanted));
    match (it.pending, it.held == it.wanted) {
        (true, true) => format!("{key} is pending until a restart"),
        (true, false) => format!("{key} {held} -> {wanted} is pending until a restart"),
        (false, true) => format!("{key} is not what the file says"),
        (false, false) => format!("{key} is {held}, and the file says {wanted}"),
    }
}

/// One paragraph for the VMs that differ in the same keys; with `all`, in the same values.
pub fn report(vms: &[pb::VmStatus], all: bool) -> String {
    let group_key = |vm: &&pb::VmStatus| {
        let part =
            |it: &pb::Difference| (it.pending, if all { describe(it) } else { it.key.clone() });
        Vec::from_iter(vm.drift.iter().map(part))
    };
    let mut text = String::new();
    for (_, alike) in grouped(vms.iter().filter(|vm| !vm.drift.is_empty()), group_key) {
        let first = alike[0];
        text += &format!("\n{}\n", failures::heading(&alike));
        for it in &first.drift {
            text += &format!("  {}: {}", category(it), describe(it));
            if !alike.iter().all(|vm| vm.drift.contains(it)) {
                text +=
                    &format!(" (on {}; --all shows the others' values)", printable(&first.name));
            }
            text += "\n";
        }
    }
    text
}
