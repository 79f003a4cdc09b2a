//! An unfinished replace keeps its way back, and its VM is never left without a disk to boot.

use std::fs;

use drover_e2e::Bed;

use crate::lab::*;

/// `web-1` after a replace with an image that does not boot. Its old system disk has the fingerprint.
fn failed_canary(net: u8) -> Bed {
    let bed = one_node();
    bed.apply(&probed_fleet(net, "old", ""), &[]).ok();
    fingerprint(&bed, VM, "scsi0");
    bed.apply(&probed_fleet(net, "broken", ""), &["--allow", "replace"]).exits(1);
    assert!(boots(&bed, VM, BROKEN) && fingerprinted(&bed).len() == 1);
    bed
}

#[track_caller]
fn assert_goes_back(bed: &Bed, old_file: &str) {
    bed.apply(old_file, &["--allow", "replace"]).ok();
    assert_intact(bed, VM, "scsi0");
    assert!(boots(bed, VM, OLD) && bed.process_of(VM).is_some());
}

#[test]
fn stopping_a_failed_canary_keeps_its_old_system_disk() {
    let bed = failed_canary(1);
    let stop = bed.apply(&probed_fleet(1, "broken", "start: false"), &["--allow", "restart"]);
    assert_eq!(fingerprinted(&bed).len(), 1, "the old system disk is erased:\n{}", stop.stdout);
    assert!(matches!(stop.code, Some(0 | 5)), "{stop:#?}");
    assert_goes_back(&bed, &probed_fleet(1, "old", ""));
}

#[test]
fn a_failed_canary_is_not_released() {
    let bed = failed_canary(2);
    let release = drover(&bed, "release f --yes");
    assert!(bed.guest(VM).text.contains(" id="), "it is let go on a disk that does not boot");
    release.exits(1).says("replace");
    assert_goes_back(&bed, &probed_fleet(2, "old", ""));
}

#[test]
fn a_vm_between_its_old_and_new_disks_is_not_released() {
    let bed = built("");
    fingerprint(&bed, VM, "scsi0");
    fault(&bed, "fail move refused");
    bed.apply(&fleet("").replace("old.", "new."), &["--allow", "replace"]).exits(1);
    assert_eq!(bed.guest(VM).get("scsi0"), None);

    let release = drover(&bed, "release f --yes");
    assert!(bed.guest(VM).text.contains(" id="), "it is let go without a boot disk");
    release.exits(1).says("replace");
    assert_goes_back(&bed, &fleet(""));
}

/// Cuts the power at this point of `qm disk move`, empties the VM's journal, and applies the old file.
fn lose_the_journal_in_a_move(point: &str) {
    let bed = built("");
    fingerprint(&bed, VM, "scsi0");
    fault(&bed, &format!("pause move {point}"));
    bed.apply(&fleet("").replace("old.", "new."), &["--allow", "replace", "--detach"]).ok();
    fault(&bed, &format!("wait move {point}"));
    fault(&bed, "power-cut");
    fault(&bed, "clear");
    fs::write(journal(&bed, VM), "").unwrap();
    revive(&bed);
    at_rest(&bed);
    // The replace had consent, so an agent that finished it has rightly erased the old disk.
    let finished = boots(&bed, VM, NEW);

    bed.apply(&fleet(""), &["--allow", "replace"]);
    let (vm, old) = (at_rest(&bed), fingerprinted(&bed));
    assert!(finished || old.len() == 1, "the old system disk is erased");
    if vm.phase == "Failed" {
        let said = format!("{} {}", vm.message.unwrap(), vm.more["hint"]);
        assert!(!old.is_empty() && said.contains(&old[0]), "no word of {old:?} in: {said}");
    } else {
        let config = bed.guest(VM).text;
        assert!(boots(&bed, VM, OLD), "it is {} without its system disk:\n{config}", vm.phase);
        assert_eq!(vm.phase, "Ready");
    }
}

#[test]
fn a_journal_lost_before_the_new_disk_moves_leaves_no_ready_vm_without_a_disk() {
    lose_the_journal_in_a_move("begin");
}

#[test]
fn a_journal_lost_once_the_new_disk_is_renamed_leaves_no_ready_vm_without_a_disk() {
    lose_the_journal_in_a_move("stub");
}

#[test]
fn a_journal_lost_while_the_new_disk_is_in_no_config_leaves_no_ready_vm_without_a_disk() {
    lose_the_journal_in_a_move("freed");
}
