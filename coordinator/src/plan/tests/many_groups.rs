//! Groups that share candidates and a ranking of the nodes are planned as if each had its own.

use std::collections::BTreeMap;

use super::testbed::*;

#[test]
fn each_vm_of_many_small_groups_gets_the_best_node_there_is() {
    // Name to memory in GiB, and the VMs on it as (group, GiB).
    type Nodes = BTreeMap<String, (u64, Vec<(u64, u64)>)>;
    let size = |group: u64| [8, 4, 2][usize::try_from(group % 3).unwrap()];
    // The last is a group that has to put several VMs on a node.
    let count = |group: u64| if group == 59 { 50 } else { 1 + group % 4 };
    for storage in ["local-lvm", "nfs"] {
        let mut bed = Testbed::new(30);
        let mut nodes: Nodes =
            (1..=30).map(|n| (format!("pve{n}"), (6 + n * 37 % 90, Vec::new()))).collect();
        nodes.iter().for_each(|(name, (gib, _))| bed.memory(name, *gib));
        let line = |g| format!("g{g:02}: {{ count: {}, memory: {}G }}\n", count(g), size(g));
        let lines: String = (0..60).map(line).collect();
        let plan =
            bed.plan(&format!("defaults: {{ {IMAGE}, storage: {storage} }}\n{}", groups(&lines)));

        let mut largest_first = Vec::from_iter(0..60);
        largest_first.sort_by_key(|group| std::cmp::Reverse(size(*group)));
        for (group, n) in
            largest_first.into_iter().flat_map(|g| (1..=count(g)).map(move |n| (g, n)))
        {
            let ranked = nodes.iter().filter_map(|(name, (gib, vms))| {
                let held = size(group) + vms.iter().map(|(_, gib)| gib).sum::<u64>();
                let peers = vms.iter().filter(|(other, _)| *other == group).count();
                let (load, needs_base) =
                    (held * 1_000_000 / gib, storage != "nfs" && vms.is_empty());
                (held <= *gib).then(|| (peers, load / 100_000, needs_base, load, name.clone()))
            });
            let (.., best) = ranked.min().unwrap();
            let name = format!("g{group:02}");
            let placed = plan.vms().find(|record| {
                record.vm().is_some_and(|vm| *vm.group == *name && u64::from(vm.index) + 1 == n)
            });
            assert_eq!(placed.unwrap().node(), best, "{name}-{n} on {storage}");
            nodes.get_mut(&best).unwrap().1.push((group, size(group)));
        }
    }
}

#[test]
fn a_group_is_not_given_the_candidates_of_one_that_differs() {
    let bed = Testbed::new(1).with("pve1", template("local-lvm"));
    let outcome = |lines: &str| {
        let text = format!("networks: {{ far: {{ bridge: vmbr9 }} }}\n{}", groups(lines));
        let plan = bed.try_plan(&text).map_err(|errors| {
            Vec::from_iter(errors.into_iter().map(|error| (error.path, error.message)))
        })?;
        let vm = plan.vms().last().unwrap();
        let full = vm.recipe.from_template().unwrap().full;
        Ok::<_, Vec<(String, String)>>((vm.promise.clone(), vm.recipe.settings.clone(), full))
    };
    let plain = format!("a: {{ {IMAGE} }}");
    for keys in [
        "clone: full",
        "cores: 3",
        "sockets: 2",
        "memory: 3G",
        "disk: 9G",
        "storage: thick",
        "data_disks: [{ name: data, size: 1G }]",
        "networks: [far]",
        "pci: [{ mapping: gpu }]",
        "nodes: [pve9]",
        "cloud_init: { packages: [vim] }",
        "ha: true",
        "options: { scsi3: 'thick:5' }",
    ] {
        let other = format!("b: {{ {IMAGE}, {keys} }}");
        assert_ne!(outcome(&other), outcome(&plain), "{keys}");
        assert_eq!(outcome(&format!("{plain}\n{other}")), outcome(&other), "{keys}");
    }
    let other = "b: { template: gold }";
    assert_eq!(outcome(&format!("{plain}\n{other}")), outcome(other));
}

#[test]
fn groups_with_the_same_obstacle_are_each_blamed_on_their_own_line() {
    let line = |name| format!("{name}: {{ {IMAGE}, storage: nowhere }}\n");
    let errors = Testbed::new(2).try_plan(&groups(&(line("a") + &line("b")))).unwrap_err();
    let paths = Vec::from_iter(errors.iter().map(|error| error.path.as_str()));
    assert_eq!(paths, ["groups.a.storage", "groups.b.storage"]);
}
