//! A template reaches each node once, and is never changed.

use std::fs;
use std::process::Command;

use drover_e2e::{Bed, Ran, Vm};

use crate::{fleet, named, spread, template, template_config};

fn disks_sent(bed: &Bed) -> usize {
    bed.tasks("qmigrate").iter().map(|(_, log)| log.matches("successfully imported").count()).sum()
}

/// Gives a drive of template 900 the bytes of `os.qcow2`.
fn fill(bed: &Bed, drive: &str) {
    let disk = bed.volume_path("pve1", bed.guest(900).volume(drive));
    let mut convert = Command::new("qemu-img");
    let format = if disk.extension().is_some_and(|it| it == "qcow2") { "qcow2" } else { "raw" };
    Ran::of(convert.args(["convert", "-O", format]).arg(bed.image("os.qcow2", 64)).arg(disk)).ok();
}

#[track_caller]
fn assert_filled(bed: &Bed, node: &str, vmid: u32, drive: &str) {
    let disk = bed.volume_path(node, bed.guest(vmid).volume(drive));
    Ran::of(Command::new("qemu-img").args(["compare", "-U"]).arg(bed.path("os.qcow2")).arg(disk))
        .ok();
}

#[test]
fn thirty_clones_land_ten_per_node_and_the_disk_is_sent_twice() {
    let bed = Bed::up(&[]);
    template(&bed, 900, "local-lvm");
    fill(&bed, "scsi0");
    let before = bed.guest(900);
    let file = fleet("web: {count: 30}");
    let vms = bed.apply(&file, &[]).ok().vms();
    assert_eq!(spread(&vms), [("pve1", 10), ("pve2", 10), ("pve3", 10)]);
    assert_eq!((bed.tasks("qmigrate").len(), disks_sent(&bed)), (2, 2));
    assert_eq!(bed.guest(900), before);
    assert_filled(&bed, "pve1", 900, "scsi0");
    let guests = bed.guests();
    for vm in &vms {
        let guest = &guests[&vm.vmid];
        assert_eq!(guest.node, vm.node);
        assert!(guest.text.starts_with("#Kept by the platform team\n"), "{}", guest.text);
        assert_eq!(guest.text.matches("drover%3Av1 ca=").count(), 1, "{}", guest.text);
    }
    vms.iter().take(3).for_each(|vm| assert_filled(&bed, &vm.node, vm.vmid, "scsi0"));
    bed.plan(&file, &["--check"]).ok();
    assert_eq!(bed.leftovers(), [""; 0]);
}

#[test]
fn a_replica_goes_onto_every_kind_of_storage() {
    let bed = Bed::up(&["--nodes", "2"]);
    template(&bed, 900, "local");
    fill(&bed, "scsi0");
    let groups = ["local", "local-zfs", "local-lvm", "thick"]
        .map(|id| format!("{id}: {{storage: {id}, nodes: [pve2]}}"));
    let vms = bed.apply(&fleet(&groups.join("\n  ")), &[]).ok().vms();
    assert_eq!((spread(&vms), disks_sent(&bed)), (vec![("pve2", 4)], 4));
    for vm in &vms {
        assert!(bed.guest(vm.vmid).volume("scsi0").starts_with(&format!("{}:", vm.group)));
        assert_filled(&bed, "pve2", vm.vmid, "scsi0");
    }
    // As raw, it could take no snapshots, unlike its siblings on the template's node.
    assert!(bed.guest(named(&vms, "local-1").vmid).volume("scsi0").ends_with(".qcow2"));
    assert_eq!(bed.leftovers(), [""; 0]);
}

#[test]
fn a_protected_windows_template_is_replicated_whole() {
    let bed = Bed::up(&["--nodes", "2"]);
    let config = "agent: 1\nbios: ovmf\nboot: order=sata0\ncores: 2\n\
        efidisk0: local-lvm:base-900-disk-0,efitype=4m,pre-enrolled-keys=1,size=4M\n\
        ide0: local-lvm:vm-900-cloudinit,media=cdrom\nide2: nfs:iso/drivers.iso,media=cdrom\n\
        machine: pc-q35-8.1\nmemory: 4096\nname: win\nnet0: e1000=BC:24:11:00:00:01,bridge=vmbr0\n\
        ostype: win11\nprotection: 1\nsata0: local-lvm:base-900-disk-1,size=1G\n\
        smbios1: uuid=00000000-0000-4000-8000-000000000900\ntemplate: 1\n\
        tpmstate0: local-lvm:base-900-disk-2,size=4M,version=v2.0\n";
    fs::write(bed.on("pve1", "mnt/pve/nfs/template/iso/drivers.iso"), [0; 2048]).unwrap();
    bed.place("pve1", 900, config);
    fill(&bed, "sata0");
    let vms = bed.apply(&fleet("win: {count: 2}"), &[]).ok().vms();
    assert_eq!(spread(&vms), [("pve1", 1), ("pve2", 1)]);
    let [near, far] = [0, 1].map(|n| bed.guest(vms[n].vmid));
    assert!(near.values().keys().eq(far.values().keys()), "{}\n{}", near.text, far.text);
    for vm in &vms {
        let guest = bed.guest(vm.vmid);
        assert_eq!(
            (guest.get("protection"), guest.get("machine")),
            (Some("1"), Some("pc-q35-8.1"))
        );
        assert!(guest.get("tpmstate0").unwrap().contains("version=v2.0"));
        assert_filled(&bed, &vm.node, vm.vmid, "sata0");
        bed.qm(&vm.node, &["set", &vm.vmid.to_string(), "--protection", "0"]).ok();
    }
    bed.drover(&["destroy", "lab", "--yes"]).ok();
    bed.drover(&["image", "prune", "--yes"]).ok();
    assert_eq!(Vec::from_iter(bed.guests().into_values().map(|guest| guest.text)), [config]);
    assert_eq!(bed.leftovers(), [""; 0]);
}

#[test]
fn a_changed_template_is_replicated_anew_for_new_vms_only() {
    let bed = Bed::up(&["--nodes", "2"]);
    template(&bed, 900, "local-lvm");
    let apply =
        |count: u32| bed.apply(&fleet(&format!("a: {{count: {count}, nodes: [pve2]}}")), &[]);
    apply(1).ok();
    apply(2).ok();
    assert_eq!(disks_sent(&bed), 1);
    bed.qm("pve1", &["set", "900", "--cores", "3"]).ok();
    let vms = apply(3).ok().vms();
    let cores = |vm: &Vm| bed.guest(vm.vmid).get("cores").unwrap().to_owned();
    assert_eq!(Vec::from_iter(vms.iter().map(cores)), ["1", "1", "3"]);
    assert_eq!(disks_sent(&bed), 2);
}

#[test]
fn from_shared_storage_nothing_is_copied() {
    let bed = Bed::up(&[]);
    template(&bed, 900, "nfs");
    bed.image("os.qcow2", 4);
    let file = fleet("a: {count: 3}\n  b: {count: 3, image: ./os.qcow2, storage: nfs}");
    let vms = bed.apply(&file, &[]).ok().vms();
    assert_eq!(spread(&vms), [("pve1", 2), ("pve2", 2), ("pve3", 2)]);
    for vm in &vms {
        let guest = bed.guest(vm.vmid);
        assert!(
            guest.node == vm.node && guest.volume("scsi0").contains("/base-"),
            "{}",
            guest.text
        );
        assert!(bed.process_of(vm.vmid).is_some());
    }
    assert_eq!(["qmigrate", "qmcreate"].map(|kind| bed.tasks(kind).len()), [0, 1]);
    assert!(bed.tasks("qmclone").iter().all(|(_, log)| !log.contains("transferred")));
}

#[test]
fn namesakes_and_templates_that_cannot_leave_serve_their_own_node() {
    let bed = Bed::up(&["--nodes", "2"]);
    template(&bed, 900, "local-lvm");
    let twin =
        template_config(901, "local-lvm").replace("t901", "t900").replace("cores: 1", "cores: 2");
    bed.place("pve2", 901, twin);
    bed.place(
        "pve1",
        902,
        template_config(902, "local-lvm") + "ide2: local:iso/a.iso,media=cdrom\n",
    );
    let stuck = fleet("a: {template: 902, nodes: [pve2]}");
    bed.plan(&stuck, &[]).exits(2).says("ide2 holds the local CD");
    let vms = bed.apply(&fleet("a: {template: t900, count: 2}"), &[]).ok().vms();
    assert_eq!((spread(&vms), disks_sent(&bed)), (vec![("pve1", 1), ("pve2", 1)], 0));
    for vm in vms {
        assert_eq!(bed.guest(vm.vmid).get("cores"), vm.node.strip_prefix("pve"));
    }
}
