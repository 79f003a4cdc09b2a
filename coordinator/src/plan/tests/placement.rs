//! Capacity, constraints and their explanations.

use drover_proto::{Size, pb};

use super::testbed::*;
use crate::plan::{Policy, promised_memory};

fn fleet(lines: &str) -> String {
    format!("defaults: {{ {IMAGE}, storage: local-lvm }}\n{}", groups(lines))
}

#[test]
fn memory_is_held_by_guests_that_run_or_start_on_boot() {
    let stopped = |vmid, gib| pb::Guest { running: false, ..foreign_vm(vmid, gib) };
    let bed = Testbed::new(1)
        .with("pve1", foreign_vm(200, 1))
        .with("pve1", pb::Guest { container: true, ..foreign_vm(201, 2) })
        .with("pve1", pb::Guest { onboot: true, ..stopped(202, 4) })
        .with("pve1", stopped(203, 8))
        .with("pve1", pb::Guest { template: true, onboot: true, ..stopped(204, 64) });
    let load = &bed.plan(&cloud("memory: 16G")).loads[0];
    assert_eq!((load.memory_before, load.memory_after), (7 * GIB, 23 * GIB));
    assert_eq!((load.guests_before, load.guests_after, load.vcpus_after), (3, 4, 5));
    assert_eq!(
        promised_memory(
            &id("pve1"),
            &Vec::from_iter(bed.records.guests.values()),
            &bed.inventories
        ),
        Size::from_gib(7)
    );
}

#[test]
fn a_vm_counts_once_at_every_stage_of_being_built() {
    let mut planned = Testbed::new(1);
    planned.memory("pve1", 16);
    let thick = planned.storage("pve1", "thick");
    thick.total_bytes = 103 * GIB;
    let file =
        |name, keys| format!("fleet: {name}\n{}", web(&format!("{IMAGE}, storage: thick, {keys}")));
    planned.store(&file("first", "memory: 10G, disk: 60G"));

    let mut done = planned.clone();
    done.settle();
    done.storage("pve1", "thick").used_bytes = 63 * GIB;
    // Cloned, but still the size of its base.
    let mut cloned = done.clone();
    cloned.record("web-1").report = None;
    let guest = cloned.guest(100);
    (guest.running, guest.memory_mib, guest.disks[0].bytes) = (false, 2048, 3 * GIB);
    cloned.storage("pve1", "thick").used_bytes = 6 * GIB;

    for bed in [planned, cloned, done] {
        assert_eq!(
            promised_memory(
                &id("pve1"),
                &Vec::from_iter(bed.records.guests.values()),
                &bed.inventories
            ),
            Size::from_gib(10)
        );
        assert_eq!(bed.plan(&file("second", "memory: 6G, disk: 40G")).vmids(), [101]);
        says(
            &bed.error(&file("second", "memory: 7G, disk: 40G")).notes[1],
            "has 6G unreserved of 16G",
        );
        says(
            &bed.error(&file("second", "memory: 6G, disk: 41G")).notes[1],
            "needs 41G on thick and has 40G",
        );
    }
}

#[test]
fn shared_storage_counts_once_and_thin_storage_is_overcommitted() {
    let mut bed = Testbed::new(3);
    bed.storages("nfs").for_each(|storage| storage.total_bytes = 100 * GIB);
    let file = |count| web(&format!("{IMAGE}, storage: nfs, disk: 49G, count: {count}"));
    assert_eq!(bed.plan(&file(4)).vmids().len(), 4);
    says(&bed.error(&file(5)).message, "4 of 5");
    // Filled by something other than disks.
    bed.storages("nfs").for_each(|storage| storage.used_bytes = 70 * GIB);
    says(&bed.error(&file(2)).message, "1 of 2");
}

#[test]
fn the_policy_can_differ_by_node() {
    let mut bed = Testbed::new(2);
    bed.policy = toml::from_str(
        r#"memory_reserve = "248G"
           nodes.pve2 = { memory_overcommit = 2.5, cpu_overcommit = 0.1 }
           nodes."main/pve2" = { cpu_overcommit = 1 }"#,
    )
    .unwrap();
    says(&bed.error(&cloud("count: 8, memory: 4G")).message, "7 of 8");
    says(&bed.error(&cloud("count: 2, cores: 32, nodes: [pve2]")).hint, "cpu_overcommit");
    for bad in
        ["cpu_overcommit = 0", "cpu_overcommit = nan", "memory_reserve = \"lots\"", "reserve = 1"]
    {
        assert!(toml::from_str::<Policy>(bad).is_err(), "{bad}");
    }
}

#[test]
fn the_defaults_suit_a_home_lab() {
    let mut bed = Testbed::new(1);
    (bed.node("pve1").cores, bed.node("pve1").memory_bytes) = (2, 24 * GIB);
    bed.storage("pve1", "local-lvm").total_bytes = 140 * GIB;
    let plan = bed.plan(&cloud("count: 5, memory: 4G, disk: 32G"));
    assert_eq!((plan.vmids().len(), plan.warnings), (5, vec![]));
}

#[test]
#[ignore = "needs ../shared"]
fn shared_data_fleets_fit_three_nodes() {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/fleets");
    for (name, vms) in [("production-29.yaml", 29), ("kubernetes.yaml", 8)] {
        let text = std::fs::read_to_string(folder.join(name)).unwrap();
        let plan = Testbed::new(3).plan(&text);
        assert_eq!(
            (plan.vmids().len(), plan.copies().len(), plan.warnings),
            (vms, 3, vec![]),
            "{name}"
        );
    }
}

#[test]
fn among_equal_nodes_the_one_with_the_source_wins() {
    let mut bed =
        Testbed::new(3).with("pve3", template("local-lvm")).with("pve3", foreign_vm(200, 4));
    let plan = bed.plan(&web("template: gold"));
    assert_eq!(
        plan.vm("web-1").placement,
        "Of 3 nodes that suit it, pve3 was as good as any and had its source. \
         It takes 4G of the 250G of memory that was unreserved there, out of 254G."
    );
    bed.guest(200).memory_mib = 100 * 1024;
    assert_eq!(bed.plan(&web("template: gold")).nodes(), ["pve1"]);
}

#[test]
fn groups_that_keep_apart_share_out_the_nodes() {
    let plan = Testbed::new(4).plan(&fleet("a: { count: 4 }\nb: { count: 4, apart_from: [a] }"));
    assert_eq!(plan.nodes(), ["pve1", "pve3", "pve1", "pve3", "pve2", "pve4", "pve2", "pve4"]);
}

#[test]
fn a_fleet_that_fits_only_when_packed_is_packed() {
    let mut bed = Testbed::new(2);
    bed.memory("pve1", 12);
    bed.memory("pve2", 12);
    let plan = bed.plan(&fleet("a: { count: 2, memory: 6G }\nb: { count: 3, memory: 4G }"));
    assert_eq!(plan.nodes(), ["pve1", "pve1", "pve2", "pve2", "pve2"]);
}

#[test]
fn two_vms_never_get_one_device() {
    let mut bed = Testbed::new(3);
    for node in ["pve2", "pve3"] {
        bed.node(node).pci.push(pb::PciMapping { id: "gpu".into(), devices: 1, mdev: true });
    }
    bed.add(
        "pve2",
        pb::Guest { running: false, pci_mappings: vec!["gpu".into()], ..foreign_vm(200, 1) },
    );
    let file = |count, device| cloud(&format!("count: {count}, pci: [{{ mapping: gpu{device} }}]"));

    let mut shared = bed.clone();
    shared.policy.mdevs_per_device = 2;
    says(&shared.error(&file(4, ", mdev: small")).message, "3 of 4");

    assert_eq!(bed.store(&file(1, "")).nodes(), ["pve3"]);
    says(&bed.error(&file(2, "")).notes[1], "pve3 has 0 of 1 `gpu` free");
    bed.settle();
    says(&bed.error(&file(2, "")).notes[1], "pve3 has 0 of 1 `gpu` free");
}

#[test]
fn a_refusal_counts_nodes_by_cause_and_says_what_would_fit() {
    let mut bed = Testbed::new(7);
    bed.memory("pve3", 48);
    bed.memory("pve4", 12);
    bed.cordon("pve5");
    bed.node("pve6").bridges.clear();
    bed.disconnect("pve7");
    let error = bed.error(&fleet("db: { count: 3, memory: 64G, spread: node }"));
    assert_eq!(error.message, "no node can take db-3 (64G memory); 2 of 3 in groups.db fit");
    assert_eq!(
        (error.path.as_str(), error.reason()),
        ("groups.db.count", pb::Reason::Unschedulable)
    );
    assert_eq!(
        error.notes,
        [
            "7 nodes ruled out:",
            "2  memory        pve3 has 48G unreserved of 48G, pve4 has 12G unreserved of 12G",
            "2  spread: node  pve1 would hold db-1, pve2 would hold db-2",
            "1  bridge        no bridge `vmbr0` on pve6",
            "1  cordoned      pve5 (which would fit)",
            "1  disconnected  pve7",
        ]
    );
    says(&error.hint, "`drover node uncordon pve5`, or lower groups.db.memory to 48G");
}

#[test]
fn a_pin_is_kept_or_refused_but_never_moved() {
    let mut bed = Testbed::new(3);
    let file = |keys| cloud(&format!("count: 2, overrides: {{ web-2: {{ node: pve1 }} }}{keys}"));
    assert_eq!(bed.plan(&file(", spread: node")).nodes(), ["pve2", "pve1"]);
    says(&bed.error(&file(", nodes: [pve2]")).notes[1], "not in `nodes`  pve1");
    bed.cordon("pve1");
    let error = bed.error(&file(""));
    assert_eq!(
        (error.path.as_str(), error.hint.as_str()),
        ("groups.web.overrides.web-2.node", "`drover node uncordon pve1`")
    );
}

#[test]
fn a_fleet_that_could_not_lose_a_node_is_warned_of() {
    let bed = Testbed::new(3);
    assert_eq!(bed.plan(&cloud("count: 6, memory: 80G")).warnings, []);
    says(
        &bed.plan(&cloud("count: 7, memory: 80G")).warning().message,
        "would not survive the loss of one node",
    );
}

#[test]
fn ten_thousand_vms_spread_over_a_thousand_nodes() {
    let mut bed = Testbed::new(1000);
    let lines: String =
        (0..10).map(|n| format!("g{n}: {{ count: 1000, networks: [lan] }}\n")).collect();
    let network =
        "networks:\n  lan: { bridge: vmbr0, subnet: 10.0.0.0/16, range: 10.0.0.1-10.0.99.1 }\n";
    let file = format!("{network}{}", fleet(&lines));
    let plan = bed.apply(&file);
    assert_eq!(bed.plan(&file).unchanged, 10_000);
    assert_eq!((plan.ips().len(), plan.copies().len()), (10_000, 1000));
    assert!(plan.loads.iter().all(|load| load.guests_after == 10));
}
