//! `cancel` ends the consent to erase, and hides nothing that was erased before it.

use drover_e2e::Bed;

use crate::lab::*;

const ALL_CONSENT: [&str; 3] = ["--allow", "restart,delete,delete-data", "--detach"];

#[test]
fn a_cancelled_removal_that_proxmox_holds_as_pending_erases_nothing_at_the_next_restart() {
    let file = |disks: &str| fleet(&format!("options: {{ hotplug: 'network,usb' }}, {disks}"));
    let bed = one_node();
    bed.apply(&file(&KEPT_DISK.replace('[', "[{ name: gap, size: 1G }, ")), &[]).ok();
    // The slot that this frees lies below that of `data`.
    bed.apply(&file(KEPT_DISK), &["--allow", "restart,delete"]).ok();
    let key = fingerprint_data_disk(&bed, VM);

    fault(&bed, "pause set end");
    bed.apply(&file("data_disks: []"), &ALL_CONSENT).ok();
    fault(&bed, "wait set end");
    while !bed.guest(VM).text.contains("\ndelete: ") {
        // A new pause lets the paused call go on.
        fault(&bed, "pause set end");
        fault(&bed, "wait set end");
    }
    drover(&bed, "cancel f --yes --detach").ok();
    await_cancel_on_node(&bed);
    fault(&bed, "resume set end");
    at_rest(&bed);

    let apply = bed.apply(&file(KEPT_DISK), &["--allow", "restart"]);
    let restart = [drover(&bed, "stop f --yes"), drover(&bed, "start f --yes")];
    assert_intact(&bed, VM, &key);
    let config = bed.guest(VM).text;
    assert_eq!(config.matches("serial=data").count(), 1, "{config}");
    assert!(!config.contains("[PENDING]"), "{config}");
    apply.ok();
    assert_eq!(restart.map(|ran| ran.code), [Some(0); 2]);
    bed.plan(&file(KEPT_DISK), &["--check"]).ok();
}

/// The removal of the `keep` disk, whose key is returned, was cancelled while a backup held the VM.
fn cancelled_removal() -> (Bed, String) {
    let bed = built(KEPT_DISK);
    let key = fingerprint_data_disk(&bed, VM);
    qm(&bed, "set 100 --lock backup");
    bed.apply(&fleet(""), &ALL_CONSENT).ok();
    bed.await_vm("web-1", |vm| vm.more["detail"].as_str().is_some_and(|it| it.contains("backup")));
    drover(&bed, "cancel f --yes").ok();
    qm(&bed, "unlock 100");
    assert_intact(&bed, VM, &key);
    (bed, key)
}

#[test]
fn retry_asks_again_before_it_goes_on_with_a_cancelled_removal() {
    let (bed, key) = cancelled_removal();
    let retry = drover(&bed, "retry f --yes");
    assert_intact(&bed, VM, &key);
    retry.exits(5).says("delete-data");

    bed.apply(&fleet(""), &[]).exits(5).says("delete-data");
    bed.apply(&fleet(""), &["--allow", "delete,delete-data"]).ok();
    assert_eq!(fingerprinted(&bed), [""; 0]);
}

#[test]
fn destroy_asks_for_a_kept_disk_whose_removal_was_cancelled() {
    let (bed, key) = cancelled_removal();
    let destroy = drover(&bed, "destroy f --yes");
    assert_intact(&bed, VM, &key);
    destroy.exits(5).says("delete-data");

    let kept = format!("{} kept", bed.guest(VM).volume(&key));
    let destroy = drover(&bed, "destroy f --yes --json --allow delete-data").ok();
    assert_eq!(fingerprinted(&bed), [""; 0]);
    assert!(erases(&destroy).contains(&kept), "{}", destroy.stdout);
}

#[test]
fn a_destroy_cancelled_after_it_freed_the_disks_leaves_a_failed_vm_that_says_so() {
    let bed = built("");
    let system = bed.guest(VM).volume("scsi0").to_owned();
    fault(&bed, "pause destroy freed");
    drover(&bed, "destroy f --yes --detach").ok();
    fault(&bed, "wait destroy freed");
    fault(&bed, "power-cut");
    fault(&bed, "clear");
    drover(&bed, "cancel f --yes --detach").ok();
    // The agent would else finish the destroy before it hears of the cancel.
    fault(&bed, "hold vm 100");
    revive(&bed);
    await_cancel_on_node(&bed);
    fault(&bed, "release vm 100");
    assert!(!bed.volume_path("pve1", &system).exists());

    let assert_says_so = |after: &str| {
        let vm = at_rest(&bed);
        let message = vm.message.unwrap_or_default();
        let names_disk = message.contains(&system) || message.contains("scsi0");
        assert!(vm.phase == "Failed" && names_disk, "after {after}: {}, `{message}`", vm.phase);
    };
    // Its disks are not looked at while the lock is held.
    bed.await_vm("web-1", |vm| vm.message.as_ref().is_some_and(|it| it != "cancelled"));
    assert_says_so("cancel");
    for line in ["retry f --yes", "apply fleet.yaml --yes", "start f --yes"] {
        drover(&bed, line);
        assert_says_so(line);
    }
    drover(&bed, "destroy f --yes").ok();
    assert!(!bed.guests().contains_key(&VM));
    assert_eq!(bed.leftovers(), [""; 0]);
}
