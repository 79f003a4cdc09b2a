//! Failures and warnings, with those that are alike reported once.

use drover_client::Health;
use drover_proto::pb;

use super::text::{self, counted, grouped, printable, some_of};

/// Masks `names` and numbers, so that messages which differ only in those compare equal.
pub fn pattern(message: &str, names: &[&str]) -> String {
    let words = message.split(|c: char| !c.is_alphanumeric() && !"-_.".contains(c));
    let varies = |word: &str| names.contains(&word) || word.contains(|c: char| c.is_ascii_digit());
    let words = words.map(|word| word.trim_end_matches('.'));
    Vec::from_iter(words.map(|word| if varies(word) { "#" } else { word })).join(" ")
}

pub fn message(vm: &pb::VmStatus) -> &str {
    vm.failure.as_ref().map_or(&vm.detail, |failure| &failure.message)
}

pub fn hint(alike: &[&pb::VmStatus]) -> Option<String> {
    shared_hint(alike).map(|hint| format!("hint: {}", printable(&hint)))
}

/// The hint of the first of some VMs that have failed alike, with a `retry` that takes them all if
/// they are of one fleet.
pub fn shared_hint(alike: &[&pb::VmStatus]) -> Option<String> {
    let (first, others) = alike.split_first()?;
    let hint = first.failure.as_ref().map(|it| &it.hint).filter(|hint| !hint.is_empty())?;
    let pb::VmStatus { fleet, group, name, .. } = first;
    let target = match others {
        [] => return Some(hint.clone()),
        _ if others.iter().any(|vm| vm.fleet != *fleet) => return Some(hint.clone()),
        _ if others.iter().any(|vm| vm.group != *group) => fleet.clone(),
        _ => format!("{fleet}/{group}"),
    };
    Some(
        hint.replace(
            &format!("`drover retry {fleet}/{name}`"),
            &format!("`drover retry {target}`"),
        ),
    )
}

/// What a guest has printed, set off from drover's own words.
pub fn output(failure: &pb::Failure) -> String {
    failure.output.iter().map(|line| format!("  | {}\n", printable(line))).collect()
}

/// Such as `Failed (TaskFailed)`.
pub fn label(vm: &pb::VmStatus) -> String {
    match &vm.failure {
        Some(failure) => format!("{} ({})", vm.phase(), failure.reason()),
        None => vm.phase().to_string(),
    }
}

/// A VM's phase, and what it does or what went wrong.
pub fn describe(vm: &pb::VmStatus) -> String {
    match message(vm) {
        "" => label(vm),
        message => format!("{}: {}", label(vm), printable(message)),
    }
}

/// A key that is equal for VMs in the same state for the same cause.
pub fn group_key(vm: &pb::VmStatus) -> String {
    format!("{} {}", label(vm), pattern(message(vm), &[&vm.name, &vm.node, &vm.group]))
}

/// One paragraph per kind of failure, then per kind of warning.
pub fn report(vms: &[pb::VmStatus]) -> String {
    let mut text = String::new();
    let unhealthy = vms.iter().filter(|vm| Health::of(vm) == Health::Unhealthy);
    for (_, alike) in grouped(unhealthy, |vm| group_key(vm)) {
        text += &format!("\n{}\n  {}\n", heading(&alike), describe(alike[0]));
        text.extend(alike[0].failure.as_ref().map(output));
        text.extend(hint(&alike).map(|hint| format!("  {hint}\n")));
    }
    let warnings = vms.iter().flat_map(|vm| vm.warnings.iter().map(move |warning| (vm, warning)));
    for (_, alike) in grouped(warnings, |(vm, warning)| pattern(warning, &[&vm.name, &vm.node])) {
        let (_, warning) = alike[0];
        let mut vms: Vec<_> = alike.iter().map(|(vm, _)| *vm).collect();
        vms.dedup_by_key(|vm| vm.uid.clone());
        text += &format!("\n{}\n  warning: {}\n", heading(&vms), printable(warning));
    }
    text
}

pub fn heading(vms: &[&pb::VmStatus]) -> String {
    let names = some_of(vms.iter().map(|vm| &vm.name));
    printable(&match vms {
        [vm] => format!("{}/{} on {}:", vm.fleet, vm.name, vm.node),
        _ => format!("{} alike ({names}):", counted(vms.len(), "VM")),
    })
}

pub fn refusals(refusals: &[pb::Failure]) -> String {
    let mut text = String::new();
    for (_, alike) in grouped(refusals, |it| (it.reason, pattern(&it.message, &[]))) {
        let mut message = printable(&alike[0].message);
        if alike.len() > 1 {
            message += &format!(" (and {} more alike)", alike.len() - 1);
        }
        text += &text::error(&message, &printable(&alike[0].hint));
    }
    text + "Nothing was changed.\n"
}
