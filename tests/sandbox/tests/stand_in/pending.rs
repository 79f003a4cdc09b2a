//! Deleting and attaching drives, and what of it waits in `[PENDING]`.

use crate::bed::Bed;

const DATA: &str = "local-lvm:vm-100-disk-1";

/// VM 100, running with no hot-plug, with [`DATA`] at `scsi2`.
fn running() -> Bed {
    let bed = Bed::up("--nodes 1");
    bed.ok("qm create 100 --scsi0 local-lvm:1 --scsi2 local-lvm:1 --hotplug 0");
    bed.ok("qm start 100");
    bed
}

fn has_data(bed: &Bed) -> bool {
    bed.volumes("pve1", "local-lvm").iter().any(|volid| volid == DATA)
}

#[test]
fn a_pending_delete_detaches_and_a_forced_one_erases_at_the_next_stop_start_or_cold_set() {
    for calls in [
        &["qm stop 100"][..],
        &["qm shutdown 100"],
        &["qm reboot 100"],
        &["", "qm start 100"],
        &["", "qm set 100 --cores 2"],
    ] {
        for (force, line) in [("", "delete: scsi2\n"), ("--force", "delete: !scsi2\n")] {
            let bed = running();
            bed.ok(&format!("qm set 100 --delete scsi2 {force}"));
            bed.ok("qm set 100 --name unrelated");
            for call in calls {
                bed.assert_config(&[line, "scsi2: "], &["unused"]);
                drop(if call.is_empty() { bed.fault("power-cut") } else { bed.ok(call) });
            }
            bed.assert_config(&[], &["scsi2", "PENDING"]);
            assert_eq!(bed.config(100).contains(&format!("unused0: {DATA}\n")), force.is_empty());
            assert_eq!(has_data(&bed), force.is_empty());
        }
    }
}

#[test]
fn a_revert_or_a_plain_delete_disarms_a_forced_one() {
    let bed = running();
    let before = bed.config(100);
    bed.ok("qm set 100 --delete scsi2 --force");
    bed.run("qm set 100 --delete scsi2 --revert scsi2").fails_with("at the same time");
    bed.run("qm set 100 --revert scsi2 --force").fails_with("missing property required by 'force'");
    bed.ok("qm set 100 --revert scsi2");
    assert_eq!(bed.config(100), before);
    bed.ok("qm set 100 --delete scsi2 --force");
    bed.ok("qm set 100 --delete scsi2");
    bed.assert_config(&["delete: scsi2\n"], &[]);
}

#[test]
fn a_boot_disk_leaves_the_order_and_cannot_be_unplugged() {
    let bed = Bed::up("--nodes 1");
    bed.ok("qm create 100 --scsi0 local-lvm:1 --scsi2 local-lvm:1 --boot 'order=scsi0;scsi2'");
    bed.ok("qm start 100");
    bed.run("qm set 100 --delete scsi2")
        .fails_with("hotplug problem - can't unplug bootdisk 'scsi2'");
    bed.assert_config(&["[PENDING]\nboot: order=scsi0\ndelete: scsi2\n"], &[]);
    bed.ok("qm set 100 --revert scsi2");
    bed.assert_config(&["[PENDING]\nboot: order=scsi0\n"], &["delete"]);
    bed.ok("qm stop 100");
    bed.run("qm set 100 --delete scsi0 --boot order=scsi0").fails_with("invalid bootorder");
}

#[test]
fn hotplug_changes_for_the_next_call_unless_it_names_cpu_or_memory() {
    let bed = Bed::up("--nodes 1");
    bed.ok("qm create 100 --scsi0 local-lvm:1");
    bed.ok("qm start 100");
    bed.ok("qm set 100 --hotplug network --scsi1 local-lvm:1");
    bed.assert_config(&["hotplug: network\n", "scsi1: "], &["PENDING"]);
    bed.ok("qm set 100 --delete scsi1 --hotplug disk,cpu");
    bed.assert_config(&["[PENDING]\ndelete: scsi1\nhotplug: disk,cpu\n"], &[]);
}

#[test]
fn an_unused_disk_is_attached_again_or_erased_while_the_vm_runs() {
    let bed = running();
    let unused = format!("unused0: {DATA}\n");
    bed.ok("qm set 100 --delete scsi2");
    bed.ok("qm reboot 100");
    bed.ok(&format!("qm set 100 --sata1 {DATA}"));
    bed.assert_config(&[&format!("[PENDING]\nsata1: {DATA},size=1G\n")], &["unused"]);
    bed.ok("qm set 100 --revert sata1");
    bed.assert_config(&[&unused], &["PENDING"]);
    bed.ok("qm set 100 --delete unused0");
    bed.assert_config(&[], &["unused", "PENDING"]);
    assert!(!has_data(&bed));
}

#[test]
fn deleting_a_key_with_a_pending_replacement_strands_the_new_volume() {
    let bed = running();
    bed.ok("qm set 100 --scsi2 local-zfs:1");
    bed.ok("qm set 100 --delete scsi2");
    bed.assert_config(&["delete: scsi2\n"], &["local-zfs", "unused"]);
    assert_eq!(bed.volumes("pve1", "local-zfs").len(), 1);
}

#[test]
fn a_description_keeps_all_but_its_trailing_blanks() {
    let bed = running();
    bed.ok("qm set 100 --description 'a=b,c:d {\"k\":1} 9%\n\n  [PENDING]\nlast '");
    let stored = "#a=b,c%3Ad {\"k\"%3A1} 9%25\n#\n#  [PENDING]\n#last\nboot: ";
    assert!(bed.config(100).starts_with(stored), "{}", bed.config(100));
}

#[test]
fn firmware_disks_come_and_go_only_at_a_stop() {
    let bed = Bed::up("--nodes 1");
    bed.ok("qm create 100");
    bed.ok("qm start 100");
    bed.ok("qm set 100 --efidisk0 local-lvm:1 --tpmstate0 local-lvm:1,version=v2.0");
    bed.assert_config(&["[PENDING]\nefidisk0: local-lvm:vm-100-disk-0,size=4M\ntpmstate0: "], &[]);
    bed.ok("qm reboot 100");
    bed.run(&format!("qm set 100 --tpmstate0 {DATA}"))
        .fails_with("cannot change TPM state version");
    bed.ok("qm set 100 --delete efidisk0,tpmstate0");
    bed.assert_config(&["delete: efidisk0,tpmstate0\n"], &["unused"]);
    bed.ok("qm stop 100");
    bed.assert_config(&[&format!("unused1: {DATA}\n")], &["efidisk0", "tpmstate0"]);
}
