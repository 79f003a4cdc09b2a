//! A timeout measures silence, not duration.

use crate::scene::*;

#[test]
fn a_stalled_copy_is_ended_and_rolled_back() {
    let bed = one_node(&["stall_timeout = \"2s\""]);
    fault(&bed, "copy-rate 0");
    let apply = bed.apply(&fleet("clone: full"), &[]).exits(1);
    assert_failed(&apply.vms()[0], "Stalled", "made no progress for 2s");
    assert_eq!(vmids(&bed), [TEMPLATE]);
    assert_eq!(bed.leftovers(), NOTHING);
}

#[test]
fn a_slow_copy_is_followed_to_its_end() {
    let bed = one_node(&["stall_timeout = \"2s\""]);
    // The template's 2 MiB take four times the timeout.
    fault(&bed, "copy-rate 256K");
    bed.apply(&fleet("clone: full"), &[]).ok();
    assert_eq!(calls(&bed, "clone").len(), 1);
    assert!(
        bytes_of(&bed, "local-lvm:vm-700-disk-0") == bytes_of(&bed, "local-lvm:base-9000-disk-0")
    );
}

#[test]
fn a_hung_storage_holds_up_only_its_own_vms() {
    let bed = one_node(&["storage_timeout = \"2s\""]);
    let on_zfs = fleet("clone: full, storage: local-zfs");
    fault(&bed, "pause clone begin");
    let stuck = Background::apply(&bed, "stuck", &on_zfs);
    fault(&bed, "wait clone begin");
    fault(&bed, "storage local-zfs hung");
    fault(&bed, "resume clone begin");

    let other = |text: &str| text.replace("fleet: f", "fleet: g").replace("web:", "db:");
    bed.plan(&other(&on_zfs), &[]).exits(2).says("local-zfs");
    bed.apply(&other(&fleet("clone: full")), &[]).ok();
    bed.await_vm("web-1", |vm| vm.phase == "Provisioning");
    let log = std::fs::read_to_string(bed.dir().join("logs/coordinator.log")).unwrap();
    assert!(log.contains("is connected") && !log.contains("no longer connected"), "{log}");

    fault(&bed, "storage local-zfs ok");
    stuck.end().ok();
    assert_eq!(bed.leftovers(), NOTHING);
}
