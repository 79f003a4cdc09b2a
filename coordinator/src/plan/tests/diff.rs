//! Planning against VMs that are already on record.

use drover_proto::pb::action::Kind;
use drover_proto::pb::report::State;
use drover_proto::{Size, pb};

use super::testbed::*;
use crate::plan::delete_action;

fn addressed(keys: &str) -> String {
    let network =
        "networks:\n  lan: { bridge: vmbr0, subnet: 10.0.0.0/24, range: 10.0.0.5-10.0.0.9 }\n";
    format!("{network}{}", cloud(&format!("networks: [lan], {keys}")))
}

#[test]
fn another_spelling_is_no_change() {
    let bed =
        built(1, "count: 2, disk: 1024G, memory: 4096, tags: [web, DB], description: \"hi\\n\"");
    let plan = bed.plan(&cloud(
        "count: 2, disk: 1T, memory: 4GiB, tags: [db, web], description: hi, clone: auto",
    ));
    assert_eq!((plan.actions.len(), plan.guests.len(), plan.unchanged), (0, 0, 2));
}

#[test]
fn vms_that_exist_need_their_source_no_more() {
    let mut bed = Testbed::new(1).with("pve1", template("local-lvm"));
    bed.apply(&web("template: gold, clone: full"));
    bed.remove(9000);
    assert_eq!(bed.plan(&web("template: gold, clone: full")).unchanged, 1);
    assert_eq!(bed.plan(&web("template: gold, clone: full, count: 0")).kinds(), [Kind::Delete]);
}

#[test]
fn a_removed_vm_is_deleted_and_the_plan_lists_its_disks() {
    let disks = "disk: 20G, data_disks: [{ name: pg, size: 5G, keep: true }]";
    let mut bed = built(1, &format!("count: 2, {disks}"));
    let volumes = ["local-lvm:vm-101-disk-7", "nfs:9999/vm-9999-pvc-1.raw", "local:iso/x.iso"];
    (bed.guest(101).volumes, bed.guest(101).holdings) = (volumes.map(String::from).into(), None);
    let plan = bed.plan(&cloud(&format!("count: 1, {disks}")));
    assert_eq!(
        plan.actions[0].why,
        "count 2 -> 1; spares nfs:9999/vm-9999-pvc-1.raw (of VMID 9999); loses data disk pg, marked `keep`; \
         erases local-lvm:vm-101-disk-0 (20G), system disk; \
         erases local-lvm:vm-101-disk-1 (5G), data disk pg, marked `keep`; \
         erases local-lvm:vm-101-disk-7, not made by drover"
    );
    assert_eq!(plan.actions[0].needs, ["delete", "delete-data"]);
    assert_eq!((plan.vm("web-2").goal, plan.vm("web-2").revision), (pb::Goal::Absent, 2));
    assert_eq!((plan.loads[0].guests_before, plan.loads[0].guests_after), (2, 1));
}

#[test]
fn a_deletion_under_way_is_neither_repeated_nor_overtaken() {
    let mut bed = built(1, "count: 2");
    assert_eq!(bed.store(&cloud("count: 1")).actions[0].needs, ["delete"]);
    assert_eq!(bed.plan(&cloud("count: 1")).kinds(), []);
    says(&bed.error(&cloud("count: 2")).message, "web-2 is still being deleted");
    bed.report("web-2", State::Failed, Some(pb::Reason::Locked));
    assert_eq!(bed.plan(&cloud("count: 1")).kinds(), [Kind::Delete]);
    assert_eq!(bed.plan(&cloud("count: 2")).vm("web-2").goal, pb::Goal::Present);
}

#[test]
fn protection_of_either_kind_refuses_deletion() {
    let bed = built(1, "protect: true");
    assert_eq!(bed.error(&cloud("count: 0")).reason(), pb::Reason::Protected);
    let mut bed = built(1, "count: 1");
    bed.guest(100).protected = true;
    let record = bed.record("web-1").clone();
    says(
        &delete_action(&record, "destroy", &bed.inventories).unwrap_err().hint,
        "qm set 100 --protection 0",
    );
}

#[test]
fn a_foreign_vm_at_our_vmid_is_no_part_of_a_deletion() {
    let mut bed = built(1, "data_disks: [{ name: pg, size: 5G, keep: true }]");
    bed.report("web-1", State::Missing, None);
    bed.guest(100).mark = None;
    let record = bed.record("web-1").clone();
    let action = delete_action(&record, "destroy", &bed.inventories).unwrap();
    assert_eq!(
        (action.why.as_str(), action.needs),
        ("destroy; it is already gone", vec!["delete".to_owned()])
    );
}

#[test]
fn a_broken_group_keeps_its_vms() {
    let fleet = parse(&web("count: 2")).fleet.unwrap();
    assert!(fleet.broken_groups.contains("web"));
    assert_eq!(built(1, "count: 2").plan_fleet(&fleet).unwrap().kinds(), []);
}

#[test]
fn a_key_that_only_the_record_holds_is_amended_without_a_revision() {
    let mut bed = built(2, "count: 1");
    let file = cloud(
        "protect: true, ready: { timeout: 1m }, stop_timeout: 10s, nodes: [pve2], spread: node, vmid: 100",
    );
    let plan = bed.store(&file);
    let vm = plan.vm("web-1");
    assert_eq!((plan.kinds(), vm.revision, vm.node()), (vec![Kind::Amend], 1, "pve1"));
    assert!(vm.vm().unwrap().protect);
    assert_eq!(
        (vm.recipe.stop_timeout_seconds, vm.recipe.ready.as_ref().unwrap().timeout_seconds),
        (10, 60)
    );
    says(&plan.actions[0].why, "protect unset -> true");
    says(&plan.warning().message, "web-1 stays on pve1");
    assert_eq!(bed.plan(&file).kinds(), []);
}

#[test]
fn a_vm_that_failed_or_was_cancelled_is_retried_as_it_is() {
    let mishaps: [fn(&mut Testbed); 2] = [
        |bed| bed.report("web-1", State::Failed, Some(pb::Reason::GuestTimeout)),
        |bed| bed.record("web-1").goal = pb::Goal::Cancelled,
    ];
    for mishap in mishaps {
        let mut bed = built(1, "count: 1");
        mishap(&mut bed);
        let plan = bed.plan(&cloud("count: 1"));
        let vm = plan.vm("web-1");
        assert_eq!((plan.kinds(), vm.revision, vm.goal), (vec![Kind::Retry], 2, pb::Goal::Present));
        assert!(vm.was_made());
    }
}

#[test]
fn a_vm_that_was_never_made_is_planned_afresh() {
    let mut bed = Testbed::new(2);
    bed.memory("pve2", 8);
    let before = bed.store(&addressed("count: 2, memory: 6G")).vm("web-2").clone();
    bed.report("web-2", State::Failed, Some(pb::Reason::TaskFailed));
    let replan = |memory| {
        bed.plan(&addressed(&format!(
            "count: 2, memory: 6G, overrides: {{ web-2: {{ memory: {memory} }} }}"
        )))
    };

    let plan = replan("8G");
    let vm = plan.vm("web-2");
    assert_eq!((plan.kinds(), &vm.uid, vm.revision), (vec![Kind::Retry], &before.uid, 2));
    assert_eq!((vm.vmid, vm.node(), plan.ips()), (before.vmid, "pve2", vec!["10.0.0.6"]));
    assert_eq!(vm.promise.memory, Size::from_gib(8));
    assert_eq!(replan("9G").vm("web-2").node(), "pve1");
}

#[test]
fn a_missing_vm_is_created_again_by_the_node_that_has_its_source() {
    let mut bed = Testbed::new(2).with("pve1", template("nfs"));
    let file =
        addressed("count: 2").replace(&format!("{IMAGE}, storage: local-lvm"), "template: gold");
    let before = bed.apply(&file).vm("web-2").clone();
    bed.remove(101);
    bed.report("web-2", State::Missing, None);
    let plan = bed.plan(&file);
    let vm = plan.vm("web-2");
    assert_eq!(
        (plan.kinds(), &vm.uid, vm.revision, vm.vmid),
        (vec![Kind::Create], &before.uid, 2, before.vmid)
    );
    assert_eq!((vm.driver.as_str(), vm.node(), plan.ips()), ("pve1", "pve2", vec!["10.0.0.6"]));
    assert!(!vm.was_made() && vm.report.as_ref().unwrap().settled_revision == 0);

    bed.add("pve1", pb::Guest { addresses: vec!["10.0.0.6".into()], ..foreign_vm(101, 1) });
    let plan = bed.plan(&file);
    assert_eq!((plan.vmids(), plan.ips()), (vec![102], vec!["10.0.0.7"]));
}

#[test]
fn a_vm_that_lost_its_marker_is_never_built_again() {
    let mut bed = built(1, "count: 1");
    bed.guest(100).mark = None;
    bed.report("web-1", State::Failed, Some(pb::Reason::MarkerLost));
    let plan = bed.plan(&cloud("count: 1"));
    assert_eq!((plan.kinds(), plan.warning().reason()), (vec![], pb::Reason::MarkerLost));
    assert_eq!(plan.loads[0].guests_before, 1);
}

#[test]
fn a_vm_on_a_disconnected_node_is_left_alone_and_still_counted() {
    let mut bed = Testbed::new(3);
    bed.apply(&addressed("count: 2"));
    bed.report("web-2", State::Failed, Some(pb::Reason::GuestTimeout));
    bed.disconnect("pve2");
    for count in ["count: 1", "count: 2"] {
        let plan = bed.plan(&addressed(count));
        assert_eq!(plan.kinds(), []);
        says(&plan.warning().message, "pve2 is disconnected");
    }
    let plan = bed.plan(&addressed("count: 3"));
    assert_eq!(
        (plan.vmids(), plan.ips(), plan.nodes()),
        (vec![102], vec!["10.0.0.7"], vec!["pve3"])
    );
}

#[test]
fn a_vm_moved_by_hand_is_no_drift_and_counts_where_it_is() {
    let pin = "overrides: { web-1: { node: pve1 } }";
    let mut bed = built(2, pin);
    let guest = bed.remove(100);
    bed.add("pve2", guest);
    for driver in ["pve1", "pve2"] {
        bed.record("web-1").driver = driver.parse().unwrap();
        assert_eq!(bed.plan(&cloud(pin)).kinds(), []);
        assert_eq!(bed.plan(&cloud(&format!("count: 2, {pin}"))).nodes(), ["pve1"]);
    }
}

#[test]
fn a_marked_guest_without_a_record_is_never_duplicated() {
    let mut bed = built(1, "count: 1");
    // A store from before the VM was built again under another VMID.
    let mut older = bed.clone();
    older.record("web-1").vmid = 150.try_into().unwrap();
    older.report("web-1", State::Missing, None);
    says(&older.error(&cloud("count: 1")).message, "VM 100 (web-1) on pve1 is marked");

    bed.records.guests.clear();
    says(&bed.error(&cloud("count: 1")).message, "VM 100 (web-1) on pve1 is marked as lab/web-1");
}

#[test]
fn a_foreign_vm_with_the_same_name_is_only_a_warning() {
    let bed =
        Testbed::new(1).with("pve1", pb::Guest { name: "web-1".into(), ..foreign_vm(100, 1) });
    let plan = bed.plan(&cloud("count: 1"));
    assert_eq!(plan.vmids(), [101]);
    says(&plan.warning().message, "has the same name");
}

#[test]
fn a_failed_vm_takes_a_change_without_queueing() {
    let mut bed = built(1, "count: 1");
    bed.report("web-1", State::Failed, Some(pb::Reason::GuestTimeout));
    let plan = bed.plan(&cloud("memory: 8G"));
    let vm = plan.vm("web-1");
    assert_eq!(plan.action().needs, ["restart"]);
    assert_eq!((vm.errand.kind(), vm.revision, &vm.queued), (pb::errand::Kind::Update, 2, &None));

    bed.record("web-1").report.as_mut().unwrap().settled_revision = 0;
    bed.guest(100).running = false;
    let plan = bed.plan(&cloud("memory: 8G"));
    assert_eq!(plan.vm("web-1").errand.kind(), pb::errand::Kind::Build);
    assert_eq!((plan.kinds(), plan.settings().memory_mib), (vec![Kind::Change], Some(8192)));
}

#[test]
fn a_vm_whose_destroy_or_release_failed_is_started_again_if_the_file_wants_it() {
    for (goal, word) in [(pb::Goal::Absent, "deleted"), (pb::Goal::Released, "released")] {
        let mut bed = built(1, "count: 1");
        bed.record("web-1").revise(goal);
        says(&bed.error(&cloud("count: 1")).message, &format!("still being {word}"));
        assert_eq!(bed.plan(&cloud("count: 0")).kinds(), []);

        bed.guest(100).running = false;
        bed.report("web-1", State::Failed, Some(pb::Reason::Locked));
        let plan = bed.plan(&cloud("count: 1"));
        let errand = &plan.vm("web-1").errand;
        assert_eq!((plan.kinds(), plan.vm("web-1").goal), (vec![Kind::Retry], pb::Goal::Present));
        assert_eq!(
            (errand.kind(), errand.power()),
            (pb::errand::Kind::Update, pb::errand::Power::On)
        );
        assert_eq!(bed.plan(&cloud("count: 0")).actions.is_empty(), goal == pb::Goal::Released);
    }
}

#[test]
fn a_key_with_an_error_leads_to_no_other_error_and_no_action() {
    let quiet = |bed: &Testbed, text: &str| {
        let parsed = parse(text);
        assert_eq!(parsed.errors.len(), 1, "{text}: {:#?}", parsed.errors);
        assert_eq!(bed.plan_fleet(&parsed.fleet.unwrap()).unwrap().actions, [], "{text}");
    };
    let bed = built(1, "protect: true, data_disks: [{ name: d, size: 1G }]");
    quiet(&bed, &cloud("protect: true, data_disks: [{ name: d, size: big }]"));
    quiet(&bed, &cloud("protect: true, data_dikss: [{ name: d, size: 1G }]"));

    let mut bed = Testbed::new(1);
    bed.node("pve1").bridges = vec!["vmbr1".into()];
    quiet(&bed, &cloud("networks: [nope]"));
    bed.memory("pve1", 1);
    quiet(&bed, &cloud("networks: [], memory: 512X"));
    let lan = "networks:\n  lan: { bridge: vmbr1, subnet: 10.0.0.0/24 }\n";
    let keys = "memory: 1G, networks: [lan], overrides: { web-1: { ip: 10.0.0.999 } }";
    quiet(&bed, &format!("{lan}{}", cloud(keys)));
}

#[test]
fn user_data_that_names_the_vmid_is_never_renumbered() {
    let init =
        |data: &str| cloud(&format!("cloud_init: {{ render: true, user_data: '#!{data}' }}"));
    assert_eq!(Testbed::new(1).plan(&init("/bin/echo {{ vmid }}")).vm("web-1").vmids, None);
    assert!(Testbed::new(1).plan(&init("/bin/echo {{name}}")).vm("web-1").vmids.is_some());
}

#[test]
fn vendor_data_is_refused_where_the_drive_cannot_carry_it() {
    let file =
        |keys: &str| web(&format!("template: gold, cloud_init: {{ packages: [git] }}, {keys}"));
    let windows = pb::Guest { windows: true, ..template("nfs") };
    says(&Testbed::new(1).with("pve1", windows).error(&file("count: 1")).hint, "in a script");
    let bed = Testbed::new(1)
        .with("pve1", pb::Guest { citype: "configdrive2".into(), ..template("nfs") });
    says(&bed.error(&file("count: 1")).message, "citype: configdrive2");
    assert_eq!(bed.plan(&file("options: { citype: nocloud }")).kinds(), [Kind::Create]);
}
