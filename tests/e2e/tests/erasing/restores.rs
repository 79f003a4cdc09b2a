//! A coordinator restored from an old backup erases nothing on the strength of what it remembers.

use drover_e2e::Bed;

use crate::lab::*;

#[test]
fn a_removal_from_before_the_backup_does_not_run_again_on_a_new_disk_of_that_name() {
    let bed = built(PLAIN_DISK);
    bed.apply(&fleet(""), &["--allow", "delete"]).ok();
    back_up(&bed);
    bed.apply(&fleet(KEPT_DISK), &[]).ok();
    let key = fingerprint_data_disk(&bed, VM);
    fault(&bed, "fail set refused");
    bed.apply(&fleet(&format!("{KEPT_DISK}, tags: [a]")), &[]).exits(1);
    restore(&bed);
    bed.await_vm("web-1", |vm| vm.phase == "Failed");

    drover(&bed, "retry f --yes");
    at_rest(&bed);
    assert_intact(&bed, VM, &key);
}

/// The backup is from before `keys` were applied. Gives the key of the data disk.
fn restored_to_before(keys: &str) -> (Bed, String) {
    let bed = built(PLAIN_DISK);
    let key = fingerprint_data_disk(&bed, VM);
    back_up(&bed);
    bed.apply(&fleet(keys), &[]).ok();
    restore(&bed);
    at_rest(&bed);
    (bed, key)
}

#[test]
fn protect_outlasts_a_backup_from_before_it() {
    let (bed, key) = restored_to_before(&format!("{KEPT_DISK}, protect: true"));
    for line in ["destroy f --yes --json", "destroy f --yes --json --allow delete-data"] {
        let destroy = drover(&bed, line);
        assert_intact(&bed, VM, &key);
        destroy.exits(1).says("Protected");
    }
    assert!(bed.process_of(VM).is_some());
}

#[test]
fn keep_outlasts_a_backup_from_before_it() {
    let (bed, key) = restored_to_before(KEPT_DISK);
    let destroy = drover(&bed, "destroy f --yes");
    assert_intact(&bed, VM, &key);
    destroy.exits(5).says("delete-data");

    drover(&bed, "destroy f --yes --allow delete-data").ok();
    assert_eq!(fingerprinted(&bed), [""; 0]);
}
