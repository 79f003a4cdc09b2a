//! Volumes that are attached to one VM and belong to another.

use crate::scene::*;

#[test]
fn a_foreign_disk_on_our_vm_is_listed_and_spared() {
    let bed = built(&[]);
    let (volume, bytes) = loose_volume(&bed, 9999, "pvc-1");
    admin(&bed, &format!("qm set 700 --scsi1 {volume}"));
    bed.apply(&fleet("count: 1"), &[]).ok();
    assert_eq!(bed.guest(700).volume("scsi1"), volume);

    let destroy = drover(&bed, "destroy f --yes").ok();
    destroy.says("erases local-lvm:vm-700-disk-0").says(&format!("spares {volume}"));
    assert!(bytes_of(&bed, &volume) == bytes);
    assert_eq!(calls(&bed, "shutdown").len(), 1, "a disk that lives on is left clean");
    assert_eq!(vmids(&bed), [TEMPLATE]);
}

#[test]
fn our_vm_is_not_even_stopped_while_a_stranger_uses_its_disk() {
    let bed = built(&[]);
    stranger(&bed, 800);
    admin(&bed, "qm set 800 --scsi1 local-lvm:vm-700-disk-0");
    let (ours, theirs) = (Likeness::of(&bed, 700), Likeness::of(&bed, 800));

    let vms = drover(&bed, "destroy f --yes --json").exits(1).vms();
    assert_failed(&vms[0], "NotOurs", "guest 800 uses local-lvm:vm-700-disk-0");
    theirs.assert_untouched(&bed);
    ours.assert_untouched(&bed);

    admin(&bed, "qm stop 800 && qm destroy 800");
    drover(&bed, "retry f --yes").ok();
    assert_eq!(vmids(&bed), [TEMPLATE]);
}

#[test]
fn a_volume_named_for_a_vmid_takes_it() {
    let bed = one_node(&[]);
    let (volume, bytes) = loose_volume(&bed, 700, "disk-0");
    bed.plan(&fleet("vmid: 700"), &[]).exits(2).says("VmidTaken").says(&volume);
    assert_eq!(bed.apply(&fleet("count: 1"), &[]).ok().vms()[0].vmid, 701);
    drover(&bed, "destroy f --yes").ok();
    assert!(bytes_of(&bed, &volume) == bytes);
}

#[test]
fn a_volume_named_for_our_vm_and_not_attached_to_it_outlives_it() {
    let bed = built(&[]);
    let (volume, bytes) = loose_volume(&bed, 700, "disk-7");
    drover(&bed, "destroy f --yes").ok();
    drover(&bed, "doctor --fix")
        .says(&format!("pvesh delete /nodes/pve1/storage/local-lvm/content/{volume}"));
    assert!(bytes_of(&bed, &volume) == bytes);
}

#[test]
fn a_rollback_spares_a_volume_that_a_stranger_has_attached_meanwhile() {
    let bed = one_node(&["retries = 0"]);
    stranger(&bed, 800);
    fault(&bed, "pause clone allocated");
    let apply = Background::apply(&bed, "apply", &fleet("clone: full"));
    let arrival = fault(&bed, "wait clone allocated").json();
    let (volume, _) = loose_volume(&bed, 700, "disk-7");
    admin(&bed, &format!("qm set 800 --scsi1 {volume}"));
    let theirs = Likeness::of(&bed, 800);
    kill_call(&arrival);

    apply.end().exits(1);
    theirs.assert_untouched(&bed);
    assert_eq!(vmids(&bed), [800, TEMPLATE]);
    assert_eq!(bed.leftovers(), NOTHING);
}
