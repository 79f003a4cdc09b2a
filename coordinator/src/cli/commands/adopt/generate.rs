//! The fleet file that describes existing VMs as they are.
//!
//! Each group is complete, without `defaults`, so that it can be copied into another file.

use std::collections::{BTreeMap, BTreeSet};

use drover_proto::pb;

use super::networks::Networks;
use super::settings::settings;
use super::yaml::yaml;
use crate::cli::render::text::{grouped, joined};

/// Leaves room for a suffix within the limit on a group's name.
const GROUP_NAME_CHARS: usize = 56;

struct Group<'a> {
    /// The name that the group gets if it is free.
    stem: &'a str,
    /// The `name` pattern that gives each VM's name.
    pattern: String,
    vms: Vec<&'a pb::Guest>,
}

/// The text of the fleet file. `vms` must have valid and distinct names.
pub fn fleet_file(fleet: &str, cluster: &str, vms: &[&pb::Guest]) -> String {
    let (mut text, mut networks) = (String::new(), Networks::of(vms));
    // A group must not share its name with another group's VM, or a target would mean both.
    let mut taken = BTreeSet::from_iter(vms.iter().map(|vm| vm.name.clone()));
    for group in groups(vms) {
        let stem = String::from_iter(group.stem.chars().take(GROUP_NAME_CHARS));
        let others = (2_u32..).map(|number| format!("{stem}-g{number}"));
        let mut names = std::iter::once(stem.clone()).chain(others);
        let name = names.find(|name| *name == group.pattern || taken.insert(name.clone()));
        text += &format!("  {}:\n{}", yaml(&name.unwrap_or_default()), keys(&group, &mut networks));
    }
    format!(
        "version: 1\nfleet: {}\ncluster: {}\n\n{}groups:\n{text}",
        yaml(fleet),
        yaml(cluster),
        networks.section()
    )
}

/// VMs that are numbered in a row from 0 or 1 are one group, and any other is a group of its own.
fn groups<'a>(vms: &[&'a pb::Guest]) -> Vec<Group<'a>> {
    let prefix = |vm: &&'a pb::Guest| vm.name.trim_end_matches(|c: char| c.is_ascii_digit());
    let mut groups = Vec::new();
    for (prefix, alike) in grouped(vms.iter().copied(), prefix) {
        let mut rest = BTreeMap::from_iter(alike.into_iter().map(|vm| (vm.name.as_str(), vm)));
        let stem = prefix.trim_end_matches(['-', '.']);
        let numberings = (1..=4).flat_map(|width| [("index", 0_usize, width), ("n", 1, width)]);
        let runs = numberings.map(|(counter, first, width)| {
            let names = (first..).map(|number| format!("{prefix}{number:0width$}"));
            let padding = if width > 1 { format!(":0{width}") } else { String::new() };
            let vms = names.map_while(|name| rest.get(name.as_str()).copied()).collect();
            Group { stem, pattern: format!("{prefix}{{{counter}{padding}}}"), vms }
        });
        let longest = runs.max_by_key(|run| run.vms.len());
        if let Some(run) = longest.filter(|run| !run.vms.is_empty() && !stem.is_empty()) {
            run.vms.iter().for_each(|vm| _ = rest.remove(vm.name.as_str()));
            groups.push(run);
        }
        let alone = |(stem, vm): (&'a str, _)| Group { stem, pattern: stem.into(), vms: vec![vm] };
        groups.extend(rest.into_iter().map(alone));
    }
    groups
}

/// The settings that all its VMs share are written once, and the rest under `overrides`.
fn keys(group: &Group<'_>, networks: &mut Networks) -> String {
    let mut text = "    adopted: true\n    protect: true\n".to_owned();
    if group.vms.len() > 1 {
        text += &format!("    count: {}\n", group.vms.len());
    }
    text += &format!("    name: {}\n", yaml(&group.pattern));
    let mut own = Vec::from_iter(group.vms.iter().map(|vm| settings(vm)));
    let nics = Vec::from_iter(group.vms.iter().map(|vm| networks.add(vm)));
    own.iter_mut().zip(&nics).for_each(|(own, nics)| own.extend(nics.networks.clone()));
    let vmids = Vec::from_iter(group.vms.iter().map(|vm| vm.vmid));
    match vmids.first() {
        Some(first) if vmids.is_sorted_by(|a, b| a.checked_add(1) == Some(*b)) => {
            text += &format!("    vmid: {first}\n");
        }
        _ => own.iter_mut().zip(vmids).for_each(|(own, id)| own.insert(0, format!("vmid: {id}"))),
    }
    let mut shared = own.first().cloned().unwrap_or_default();
    shared.retain(|setting| own.iter().all(|own| own.contains(setting)));
    text.extend(shared.iter().map(|setting| format!("    {setting}\n")));
    // An enabled guest agent need not be installed, so nothing more is waited for.
    text += "    ready: started\n";
    own.iter_mut().for_each(|own| own.retain(|setting| !shared.contains(setting)));
    own.iter_mut().zip(nics).for_each(|(own, nics)| own.extend(nics.own));
    if own.iter().any(|own| !own.is_empty()) {
        text += "    overrides:\n";
    }
    for (vm, own) in group.vms.iter().zip(own).filter(|(_, own)| !own.is_empty()) {
        text += &format!("      {}: {{ {} }}\n", yaml(&vm.name), joined(own));
    }
    text
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::fleet;

    fn guest(name: &str, vmid: u32, cores: u32) -> pb::Guest {
        let name = name.into();
        pb::Guest { vmid, name, cores, sockets: 1, memory_mib: 1536, ..Default::default() }
    }

    #[test]
    fn numbered_vms_become_a_group() {
        let vms = [
            pb::Guest { tags: vec!["no".into(), "db".into()], ..guest("web", 100, 1) },
            guest("web-01", 200, 2),
            guest("web-02", 205, 4),
            guest("web-07", 206, 2),
            guest("ci0", 300, 2),
            guest("ci1", 301, 2),
            guest("1e3", 400, 1),
        ];
        insta::assert_snapshot!(fleet_file("on", "main", &Vec::from_iter(&vms)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_file_reads_back_as_the_same_vms(
            drawn in prop::collection::btree_map(
                "(web|web-|web\\.|no|null|0x|1e|a{60}\\.b)?0?[0-3]|web|no|null|true",
                (0_u32..2, 1_u32..3, any::<bool>()),
                1..25,
            )
        ) {
            let mut vmid = 100;
            let vms = Vec::from_iter(drawn.iter().map(|(name, &(gap, cores, running))| {
                vmid += 1 + gap;
                pb::Guest { running, ..guest(name, vmid, cores) }
            }));
            let text = fleet_file("007", "main", &Vec::from_iter(&vms));
            let parsed = fleet::parse(&pb::FleetSource { text: text.clone(), ..Default::default() });
            prop_assert_eq!(&parsed.errors, &[], "{}", text);
            let fleet = parsed.fleet.unwrap();
            let read = fleet.groups.iter().flat_map(|group| &group.vms).map(|vm| {
                let (vmid, cores) = (vm.vmid.as_ref().unwrap(), vm.spec.cores.as_ref().unwrap());
                (vm.name.to_string(), vmid.get(), cores.value, vm.spec.start, vm.spec.protect)
            });
            let real = vms.iter().map(|vm| (vm.name.clone(), vm.vmid, vm.cores, vm.running, true));
            prop_assert_eq!(BTreeSet::from_iter(read), BTreeSet::from_iter(real));
        }
    }
}
