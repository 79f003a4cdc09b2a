//! No volume goes that Terraform's plan did not show, and no kept disk or protected VM without a word.

use crate::{Workspace, lab};

#[test]
#[cfg_attr(not(tofu), ignore = "needs tofu on the path")]
fn a_disk_added_after_the_plan_stops_its_apply() {
    let tf = Workspace::with(&lab("web = { count = 2 }", "\"delete\""));
    tf.apply().ok();
    let add_disk = |vmid, slot| {
        tf.bed.qm("pve1", &["set", vmid, slot, "local-lvm:1"]).ok();
        tf.bed.volumes()
    };

    tf.write(&lab("web = { count = 1 }", "\"delete\""))
        .run(&["plan", "-out=saved"])
        .ok()
        .says(r#""web-2" = "delete""#);
    let volumes = add_disk("701", "--scsi5");
    let added = tf.bed.guest(701).volume("scsi5").to_owned();
    tf.run(&["apply", "saved"]).exits(1).says(&added);
    assert_eq!(tf.bed.volumes(), volumes);
    tf.apply().ok().says(&added).says("not made by drover");
    assert_eq!(tf.bed.status().len(), 1);

    tf.run(&["plan", "-destroy", "-out=saved"]).ok();
    let volumes = add_disk("700", "--scsi5");
    let refused = tf.run(&["apply", "saved"]).exits(1).says("volumes that the plan did not show");
    refused.says(tf.bed.guest(700).volume("scsi5"));
    assert_eq!((tf.bed.volumes(), tf.instances().len()), (volumes, 1));
}

#[test]
#[cfg_attr(not(tofu), ignore = "needs tofu on the path")]
fn a_value_known_only_at_apply_may_make_vms_but_erases_nothing() {
    let sized = |count: u32| {
        let fleet = lab("web = { count = terraform_data.size.output }", "\"delete\"");
        // No `for_each` can go by a definition that is unknown.
        let fleet = fleet.split("resource \"terraform_data\"").next().unwrap().to_owned();
        format!("{fleet}resource \"terraform_data\" \"size\" {{ input = {count} }}")
    };
    let tf = Workspace::with(&sized(1));
    tf.apply().ok();
    tf.write(&sized(2)).apply().ok().says("is known only at apply");
    let volumes = tf.bed.volumes();
    assert_eq!(tf.bed.status().len(), 2);

    tf.write(&sized(1)).apply().exits(1).says("inconsistent final plan").says("web-2: local-lvm:");
    assert_eq!(tf.bed.volumes(), volumes);
    tf.apply().ok().says(r#""web-2" = "delete""#);
    assert_eq!(tf.bed.status().len(), 1);
}

#[test]
#[cfg_attr(not(tofu), ignore = "needs tofu on the path")]
fn a_kept_disk_needs_its_consent_and_a_protected_vm_has_none() {
    let db = |protect: bool, allow| {
        let disks = r#"data_disks = [{ name = "data", size = "1G", keep = true }]"#;
        lab(&format!("db = {{ protect = {protect}, {disks} }}"), allow)
    };
    let tf = Workspace::with(&db(true, r#""delete", "delete-data""#));
    tf.apply().ok();
    let volumes = tf.bed.volumes();
    tf.destroy().exits(1).says("protect");

    tf.write(&db(false, r#""delete""#)).apply().ok();
    tf.destroy().exits(1).says("needs consent to delete-data");
    tf.write("").apply().exits(1).says("needs consent to delete-data");
    tf.write(&lab("web = {}", r#""delete""#)).apply().exits(1).says("ERASES KEPT DISK");
    assert_eq!(tf.bed.volumes(), volumes);

    tf.write(&db(false, r#""delete-data""#)).apply().ok();
    tf.destroy().ok().says("marked `keep`");
    assert_eq!(tf.bed.status().len(), 0);
}

#[test]
#[cfg_attr(not(tofu), ignore = "needs tofu on the path")]
fn a_fleet_is_never_destroyed_to_be_made_again() {
    let fleet = lab("web = {}", r#""delete", "replace""#);
    let tf = Workspace::with(&fleet);
    tf.apply().ok();
    let (uids, refusal) = (tf.uids(), "would be destroyed and made again");

    tf.run(&["apply", "-auto-approve", "-replace=drover_fleet.lab"]).exits(1).says(refusal);
    let renamed = fleet.replace("\"drover_fleet\" \"lab\"", "\"drover_fleet\" \"new\"");
    tf.write(&renamed.replace("drover_fleet.lab", "drover_fleet.new"))
        .apply()
        .exits(1)
        .says(refusal);
    let hidden = renamed
        .replace("drover_fleet.lab.vms", "{}")
        .replace("web = {}", "web = { count = terraform_data.size.output }");
    let size = r#"resource "terraform_data" "size" { input = 1 }"#;
    tf.write(&(hidden + size)).apply().exits(1).says("might be destroyed and made again");
    let other = fleet.replace("= \"lab\"", "= \"other\"");
    tf.write(&other).apply().exits(1).says("A fleet cannot be renamed");

    tf.write(&fleet).run(&["taint", "drover_fleet.lab"]).ok();
    tf.apply().exits(1).says(refusal);
    // Without a refresh, the plan cannot tell a tainted fleet from a new one.
    tf.run(&["apply", "-auto-approve", "-refresh=false"]).exits(1).says("run `untaint`");
    assert_eq!((tf.uids(), tf.bed.boots(700)), (uids, 1));
}

#[test]
#[cfg_attr(not(tofu), ignore = "needs tofu on the path")]
fn a_snapshot_taken_after_the_plan_stops_a_replace() {
    let on = |storage| {
        lab(&format!("web = {{ storage = \"{storage}\" }}"), r#""replace", "delete-snapshots""#)
    };
    let tf = Workspace::with(&on("local-lvm"));
    tf.apply().ok();
    tf.write(&on("local-zfs")).run(&["plan", "-out=saved"]).ok();
    tf.bed.qm("pve1", &["snapshot", "700", "before"]).ok();
    tf.run(&["apply", "saved"]).exits(1).says("web-1: snapshot before");
    assert!(tf.bed.guest(700).text.contains("[before]"));
    tf.apply().ok().says(r#""web-1: snapshot before" = "deleted""#);
    assert!(!tf.bed.guest(700).text.contains("[before]"));
}
