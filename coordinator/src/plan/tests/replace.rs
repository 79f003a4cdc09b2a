//! New system disks, and the way back to the old ones.

use drover_proto::pb;
use drover_proto::pb::action::Kind;
use drover_proto::pb::errand::{Kind as OpKind, Power};
use drover_proto::pb::report::State;

use super::testbed::*;
use crate::plan::{replace_now, users_of};
use crate::store::{GuestRecord, Role};

fn image(name: &str, keys: &str) -> String {
    cloud(keys).replace("cloud.img", name)
}

#[test]
fn a_new_image_gives_each_vm_a_scratch_on_its_own_node() {
    let keys =
        "count: 2, data_disks: [{ name: tmp, size: 1G }, { name: pg, size: 5G, keep: true }]";
    let mut bed = built(2, keys);
    let before = bed.record("web-2").clone();
    let plan = bed.store(&image("new.img", keys));
    assert_eq!(plan.kinds(), [Kind::Import, Kind::Replace, Kind::Import, Kind::Replace]);
    assert_eq!(plan.actions[3].needs, ["replace"]);
    says(&plan.actions[3].why, "data disk tmp is recreated empty");

    let vm = plan.vm("web-2");
    let queued = vm.queued.as_ref().unwrap();
    assert_eq!(GuestRecord { queued: None, ..vm.clone() }, before);
    let scratch = &bed.records.guests[queued.errand.donor_uid.as_str()];
    assert_eq!((&scratch.role, scratch.node()), (&Role::Scratch { vm: before.uid }, "pve2"));
    assert!(scratch.recipe.scratch && !scratch.recipe.start && scratch.recipe.settings.is_none());
    assert!(bed.policy.base_vmids.contains(scratch.vmid));
    assert_eq!(queued.version.recipe.origin, scratch.recipe.origin);
    let base = &bed.records.guests[scratch.source_uid().unwrap()];
    assert!(users_of(base, &bed.records, &bed.inventories).contains(&"lab/web-2".to_owned()));

    assert_eq!(bed.plan(&image("new.img", keys)).guests, []);
    bed.settle();
    assert_eq!(bed.plan(&image("new.img", keys)).guests, []);
}

#[test]
fn replace_on_says_what_replaces_and_the_rest_is_outdated() {
    let mut bed = built(1, "cloud_init: { password: first-one }");
    let old = bed.record("web-1").recipe.cloud_init().cloned();
    let plan = bed.plan(&cloud("tags: [a], cloud_init: { password: second-one }"));
    assert_eq!((plan.kinds(), &plan.settings().cloud_init), (vec![Kind::Change], &old));
    says(&plan.warning().message, "web-1 is outdated: `cloud_init` has changed");

    let plan = bed.plan(&cloud("replace_on: cloud_init, cloud_init: { password: second-one }"));
    assert_eq!(
        plan.action().why,
        "cloud_init (secret) -> (changed); its system disks are erased; \
         erases local-lvm:vm-100-disk-0 (3G), system disk"
    );
    let digest = plan.queued().version.recipe.secrets().next().unwrap();
    assert_eq!(plan.secrets[digest].expose(), "second-one");

    bed.image_version = 1;
    let file = |keys| cloud(&format!("cloud_init: {{ password: first-one }}, {keys}"));
    assert_eq!(bed.plan(&file("")).kinds(), [Kind::Import, Kind::Replace]);
    for (keys, kinds) in [("replace_on: []", vec![]), ("protect: true", vec![Kind::Amend])] {
        let plan = bed.plan(&file(keys));
        assert_eq!(plan.kinds(), kinds);
        says(&plan.warning().message, "the image's content has changed");
    }
}

#[test]
fn a_template_is_known_by_its_config_and_not_by_how_it_is_named() {
    let mut bed = Testbed::new(1).with("pve1", template("local-lvm"));
    let file = |name: &str| web(&format!("template: {name}, replace_on: [template]"));
    bed.apply(&file("gold"));
    assert_eq!(bed.apply(&file("9000")).kinds(), [Kind::Amend]);
    bed.guest(9000).digest = "edited".into();
    bed.guest(9000).lock = "backup".into();
    assert_eq!(bed.plan(&file("9000")).kinds(), []);
    bed.guest(9000).lock.clear();
    says(&bed.plan(&web("template: 9000")).warning().hint, "add `template` to `replace_on`");
    assert_eq!(bed.apply(&file("9000")).kinds(), [Kind::Replace]);
    assert_eq!(bed.plan(&file("9000")).kinds(), []);
}

#[test]
fn another_storage_replaces_and_a_kept_disk_stays_where_it_is() {
    let keys = "data_disks: [{ name: tmp, size: 1G }, { name: pg, size: 5G, keep: true }]";
    let plan = built(1, keys).plan(&cloud(keys).replace("local-lvm", "nfs"));
    let disks = &plan.queued().version.recipe.settings.as_ref().unwrap().data_disks;
    assert_eq!([&disks[0].storage, &disks[1].storage], ["nfs", "local-lvm"]);
}

#[test]
fn proxmox_s_protection_refuses_a_replace() {
    let mut bed = built(1, "count: 1");
    bed.guest(100).protected = true;
    says(&bed.error(&image("new.img", "")).hint, "--protection 0");
    assert_eq!(bed.error(&image("absent.img", "")).reason(), pb::Reason::ImageUnavailable);
}

#[test]
fn after_a_failed_replace_the_file_can_revert_retry_or_replace_again() {
    let mut bed = built(1, "disk: 9G");
    let before = bed.record("web-1").clone();
    bed.store(&image("bad.img", "disk: 20G"));
    bed.begin();
    bed.guest(100).disks[0].bytes = 20 * GIB;
    bed.report("web-1", State::Failed, Some(pb::Reason::GuestTimeout));
    let errand = bed.record("web-1").errand.clone();

    let again = bed.plan(&image("bad.img", "disk: 20G"));
    assert_eq!((again.kinds(), &again.vm("web-1").errand), (vec![Kind::Retry], &errand));
    let guarded = bed.error(&image("bad.img", "disk: 20G, protect: true"));
    assert_eq!(guarded.reason(), pb::Reason::Protected);
    assert_eq!(bed.plan(&image("third.img", "disk: 9G")).action().kind(), Kind::Replace);
    assert_eq!(bed.plan(&cloud("disk: 9G, protect: true")).kinds(), [Kind::Revert]);

    let back = bed.store(&cloud("disk: 9G"));
    let vm = back.vm("web-1");
    assert_eq!(back.action().needs, ["replace"]);
    assert_eq!((vm.errand.kind(), vm.errand.power()), (OpKind::Revert, Power::On));
    assert_eq!((&vm.recipe, &vm.role), (&before.recipe, &before.role));
    assert!(vm.previous.is_some() && vm.queued.is_none());
    assert_eq!(bed.plan(&cloud("disk: 9G")).kinds(), []);
}

fn now(bed: &mut Testbed, name: &str) -> Result<Vec<GuestRecord>, pb::Failure> {
    let record = bed.record(name).clone();
    let (action, records) =
        replace_now(&record, &bed.records, &bed.inventories, &bed.policy, [9; 16])?;
    assert_eq!((action.kind(), action.needs), (Kind::Replace, vec!["replace".to_owned()]));
    bed.records.guests.extend(records.iter().map(|record| (record.uid.clone(), record.clone())));
    Ok(records)
}

#[test]
fn a_replace_on_command_uses_the_same_source_and_leaves_the_plan_empty() {
    let mut bed = built(1, "count: 2");
    let [first, second] = ["web-1", "web-2"].map(|name| now(&mut bed, name).unwrap());
    assert_eq!((first.len(), second.len()), (2, 2));
    assert_ne!(first[0].vmid, second[0].vmid);
    assert_eq!(first[0].recipe.origin, first[1].recipe.origin);
    assert_eq!(first[1].queued.as_ref().unwrap().max_unavailable, u32::MAX);
    says(&now(&mut bed, "web-1").unwrap_err().message, "has work under way");
    assert_eq!(bed.plan(&cloud("count: 2")).guests, []);

    assert_eq!(
        now(&mut built(1, "protect: true"), "web-1").unwrap_err().reason(),
        pb::Reason::Protected
    );
}

#[test]
fn a_replace_on_command_follows_a_vm_that_has_moved() {
    let mut bed = Testbed::new(2).with("pve1", template("local-lvm"));
    bed.apply(&web("template: gold"));
    let guest = bed.remove(100);
    bed.add("pve2", guest);
    bed.record("web-1").driver = "pve2".parse().unwrap();
    let records = now(&mut bed, "web-1").unwrap();
    assert!(matches!(records[0].role, Role::Replica { .. }));
    assert_eq!(records.iter().map(GuestRecord::node).collect::<Vec<_>>(), ["pve2"; 3]);
}

#[test]
fn a_replace_on_command_is_not_judged_by_defaults_that_the_vm_does_not_have() {
    let mut bed = Testbed::new(1);
    bed.node("pve1").cpu_flags = "sse2".into();
    bed.apply(&cloud("cpu: kvm64"));
    bed.vm("web-1").config = "cpu: kvm64\n".into();
    assert_eq!(now(&mut bed, "web-1").unwrap().len(), 2);
}
