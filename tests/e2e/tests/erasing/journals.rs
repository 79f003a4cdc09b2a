//! A journal that cannot be read is an error; only an empty or missing one is a lost one.

use std::fs;
use std::path::Path;

use crate::lab::*;

fn assert_fails_untouched(damage: impl Fn(&Path)) {
    let bed = built("count: 2");
    fingerprint(&bed, VM, "scsi0");
    let (file, before) = (journal(&bed, VM), (bed.guest(VM), bed.process_of(VM)));
    bed.sandbox("kill", &["pve1"]).ok();
    damage(&file);
    let damaged = fs::read(&file).ok();
    revive(&bed);

    let assert_says_so = |after: &str| {
        assert_intact(&bed, VM, "scsi0");
        assert_eq!((bed.guest(VM), bed.process_of(VM)), before, "after {after}");
        let vm = at_rest(&bed);
        let ended = (vm.phase.as_str(), vm.reason.as_deref());
        assert_eq!(ended, ("Failed", Some("AgentError")), "after {after}");
        let name = file.file_name().unwrap().to_str().unwrap();
        assert!(vm.message.as_ref().unwrap().contains(name), "after {after}: {vm:#?}");
        assert_eq!(fs::read(&file).ok(), damaged, "{after} has overwritten the journal");
    };
    bed.apply(&fleet("count: 2, tags: [a]"), &[]);
    assert_says_so("apply");
    assert_eq!(bed.guest(101).get("tags"), Some("a;drover"), "its neighbour is held up");
    drover(&bed, "destroy f/web-1 --yes");
    assert_says_so("destroy");
}

#[test]
fn a_vm_whose_journal_cannot_be_opened_fails_untouched() {
    assert_fails_untouched(|file| {
        fs::remove_file(file).unwrap();
        fs::create_dir(file).unwrap();
    });
}

#[test]
fn a_vm_whose_journal_is_garbage_fails_untouched() {
    assert_fails_untouched(|file| fs::write(file, b"\x00\xffno journal\nat all\n").unwrap());
}

#[test]
fn a_vm_whose_journal_is_empty_goes_on_as_with_a_lost_one() {
    let bed = built(KEPT_DISK);
    let key = fingerprint_data_disk(&bed, VM);
    bed.sandbox("kill", &["pve1"]).ok();
    fs::write(journal(&bed, VM), "").unwrap();
    revive(&bed);

    bed.apply(&fleet(&format!("{KEPT_DISK}, tags: [a]")), &[]).ok();
    drover(&bed, "replace f --yes").ok();
    assert_intact(&bed, VM, &key);
    assert!(boots(&bed, VM, OLD));
    assert_eq!(bed.guest(VM).get("tags"), Some("a;drover"));
}
