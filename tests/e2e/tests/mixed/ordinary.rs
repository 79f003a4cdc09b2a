//! Apply, replace and destroy work in every mix, and free what they should.

use drover_e2e::Release::{Old, Today};
use drover_e2e::{Bed, Mix};

use crate::scene::*;

const VMS: [u32; 3] = [PLAIN, DB, UEFI];
const SYSTEM_DISKS: [(u32, &str); 6] = [
    (PLAIN, "scsi0"),
    (DB, "scsi0"),
    (UEFI, "scsi0"),
    (UEFI, "scsi1"),
    (UEFI, "efidisk0"),
    (UEFI, "tpmstate0"),
];

fn change(bed: &Bed) {
    drover(bed, "plan fleet.yaml --check").ok();
    let processes = VMS.map(|vmid| bed.process_of(vmid).unwrap());
    bed.apply(&FLEET.replace("defaults:", "defaults:\n  tags: [changed]"), &[]).ok();
    assert!(VMS.iter().all(|vmid| bed.guest(*vmid).get("tags").unwrap().contains("changed")));
    assert_eq!(VMS.map(|vmid| bed.process_of(vmid).unwrap()), processes);
}

fn replace(bed: &Bed) {
    let system = || SYSTEM_DISKS.map(|(vmid, key)| bed.guest(vmid).volume(key).to_owned());
    let counts = || VMS.map(|vmid| volumes_of(bed, vmid).len());
    let (old_system, old_counts) = (system(), counts());
    for vmid in [DB, UEFI] {
        for name in ["data", "cache"] {
            bed.label("pve1", &data_disk(bed, vmid, name), &format!("{name} of {vmid}"));
        }
    }

    drover(bed, "replace f --yes").ok();

    assert!(bed.status().iter().all(|vm| vm.phase == "Ready"));
    for (old, new) in old_system.iter().zip(system()) {
        assert_ne!(*old, new);
    }
    for vmid in [DB, UEFI] {
        let label = |name| bed.label_of("pve1", &data_disk(bed, vmid, name));
        assert_eq!([label("data"), label("cache")], [format!("data of {vmid}"), String::new()]);
    }
    assert_eq!(counts(), old_counts);
    assert!(bed.guests().values().all(|guest| !guest.text.contains("unused")));
    assert_eq!(bed.leftovers(), [""; 0]);
}

fn destroy(bed: &Bed) {
    drover(bed, "destroy f/plain --yes").ok();
    assert_eq!(volumes_of(bed, PLAIN), [""; 0]);
    drover(bed, "destroy f --yes").exits(5).says("delete-data");
    drover(bed, "destroy f --yes --allow delete-data").ok();
    assert!(bed.guests().values().all(|guest| guest.get("template") == Some("1")));
    let volumes = bed.volumes();
    assert!(volumes.iter().all(|(_, volume)| !volume.contains("vm-")), "{volumes:?}");
    assert_eq!(bed.leftovers(), [""; 0]);
}

fn all_verbs(bed: &Bed) {
    change(bed);
    replace(bed);
    destroy(bed);
}

/// Made wholly by 0.2.0, and not restarted since.
fn upgraded() -> Bed {
    let bed = built(Mix::OLD);
    let processes = VMS.map(|vmid| bed.process_of(vmid).unwrap());
    bed.switch_to(Mix::TODAY);
    assert_runs(&bed, Mix::TODAY);
    assert_eq!(VMS.map(|vmid| bed.process_of(vmid).unwrap()), processes);
    bed
}

#[test]
#[ignore = "needs the binaries of 0.2.0; see releases/README.md"]
fn an_old_agent_serves_todays_coordinator() {
    all_verbs(&built(Mix { agent: Old, ..Mix::TODAY }));
}

#[test]
#[ignore = "needs the binaries of 0.2.0; see releases/README.md"]
fn an_old_command_drives_todays_coordinator() {
    all_verbs(&built(Mix { command: Old, ..Mix::TODAY }));
}

#[test]
#[ignore = "needs the binaries of 0.2.0; see releases/README.md"]
fn todays_agent_serves_an_old_coordinator() {
    all_verbs(&built(Mix { agent: Today, ..Mix::OLD }));
}

#[test]
#[ignore = "needs the binaries of 0.2.0; see releases/README.md"]
fn todays_command_drives_an_old_coordinator() {
    all_verbs(&built(Mix { command: Today, ..Mix::OLD }));
}

#[test]
#[ignore = "needs the binaries of 0.2.0; see releases/README.md"]
fn old_vms_are_changed_after_an_upgrade() {
    all_verbs(&upgraded());
}

#[test]
#[ignore = "needs the binaries of 0.2.0; see releases/README.md"]
fn old_vms_are_replaced_straight_after_an_upgrade() {
    replace(&upgraded());
}

#[test]
#[ignore = "needs the binaries of 0.2.0; see releases/README.md"]
fn old_vms_are_destroyed_straight_after_an_upgrade() {
    destroy(&upgraded());
}
