//! A replace leaves the disks that an administrator added.

use drover_e2e::Bed;

use crate::lab::*;

const ADD_TPM: &str = "set 100 --tpmstate0 local-lvm:1,version=v2.0";

fn clone_of(template: &str) -> String {
    format!(
        "version: 1\nfleet: f\ngroups:\n  web: {{ template: {template}, replace_on: [template] }}\n"
    )
}

/// `web-1` as a stopped clone of one of the templates `plain`, `two-disks` and `with-tpm`.
fn cloned_from(template: &str) -> Bed {
    let bed = one_node();
    for (vmid, name, more) in [
        (900, "plain", ""),
        (901, "two-disks", "scsi1: local-lvm:base-901-disk-1,size=1G\n"),
        (902, "with-tpm", "tpmstate0: local-lvm:base-902-disk-1,size=4M,version=v2.0\n"),
    ] {
        let boot = format!("boot: order=scsi0\nscsi0: local-lvm:base-{vmid}-disk-0,size=1G");
        bed.place("pve1", vmid, format!("name: {name}\n{boot}\n{more}template: 1\n"));
    }
    bed.apply(&clone_of(template), &[]).ok();
    by_hand(&bed, "stop 100", "Stopped");
    bed
}

/// Waits for the coordinator to hear of it, or a later look could still find the phase before.
fn by_hand(bed: &Bed, line: &str, phase: &str) {
    qm(bed, line);
    bed.await_vm("web-1", |vm| vm.phase == phase);
}

/// Proxmox gives the administrator's disk the name that the template's had.
fn with_own_disk_for_the_templates() -> Bed {
    let bed = cloned_from("two-disks");
    qm(&bed, "set 100 --delete scsi1 --force 1");
    qm(&bed, "set 100 --scsi1 local-lvm:2");
    by_hand(&bed, "start 100", "Ready");
    fingerprint(&bed, VM, "scsi1");
    bed
}

fn with_added_tpm() -> Bed {
    let bed = cloned_from("plain");
    qm(&bed, ADD_TPM);
    by_hand(&bed, "start 100", "Ready");
    fingerprint(&bed, VM, "tpmstate0");
    bed
}

#[test]
fn an_added_tpm_outlasts_a_replace() {
    let bed = with_added_tpm();
    let system = bed.guest(VM).volume("scsi0").to_owned();
    let replace = drover(&bed, "replace f --yes --json").ok();
    assert_intact(&bed, VM, "tpmstate0");
    assert_ne!(bed.guest(VM).volume("scsi0"), system);
    assert_eq!(bed.leftovers(), [""; 0]);
    assert_eq!(erases(&replace), [format!("{system} system")]);
}

#[test]
fn a_source_with_a_tpm_is_refused_for_a_vm_with_an_added_one() {
    let bed = with_added_tpm();
    let (before, process) = (bed.guest(VM), bed.process_of(VM));
    let apply = bed.apply(&clone_of("with-tpm"), &["--allow", "replace"]);
    assert_intact(&bed, VM, "tpmstate0");
    apply.exits(2).says("tpmstate0");
    assert_eq!((bed.guest(VM).values(), bed.process_of(VM)), (before.values(), process));
}

#[test]
fn an_added_disk_in_a_slot_of_the_old_template_outlasts_a_replace() {
    let bed = with_own_disk_for_the_templates();
    let system = bed.guest(VM).volume("scsi0").to_owned();
    let apply = bed.apply(&clone_of("plain"), &["--allow", "replace"]).ok();
    assert_intact(&bed, VM, "scsi1");
    assert_ne!(bed.guest(VM).volume("scsi0"), system);
    assert_eq!(erases(&apply), [format!("{system} system")]);
}

#[test]
fn a_replace_whose_source_needs_the_slot_of_an_added_disk_is_refused() {
    let bed = with_own_disk_for_the_templates();
    let (before, process) = (bed.guest(VM), bed.process_of(VM));
    let replace = drover(&bed, "replace f --yes");
    assert_intact(&bed, VM, "scsi1");
    replace.exits(1).says("scsi1");
    assert_eq!((bed.guest(VM).values(), bed.process_of(VM)), (before.values(), process));
    assert_eq!(at_rest(&bed).phase, "Ready");
}
