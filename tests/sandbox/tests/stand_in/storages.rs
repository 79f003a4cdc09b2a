//! Each storage type's names, clones and migrations.

use crate::bed::Bed;

#[test]
fn linked_clones_follow_each_storage_type() {
    for (storage, base, clone, blocks_removal) in [
        ("local-lvm", "base-9000-disk-0", "vm-100-disk-0", false),
        ("local-zfs", "base-9000-disk-0", "base-9000-disk-0/vm-100-disk-0", true),
        (
            "nfs",
            "9000/base-9000-disk-0.raw",
            "9000/base-9000-disk-0.raw/100/vm-100-disk-0.qcow2",
            true,
        ),
    ] {
        let bed = Bed::up("--nodes 1");
        bed.template(storage, "");
        assert!(bed.config(9000).contains(&format!("scsi0: {storage}:{base},size=1G")));
        bed.ok("qm clone 9000 100");
        bed.ok("qm disk resize 100 scsi0 +1G");
        let volid = format!("{storage}:{clone}");
        assert!(
            bed.config(100).contains(&format!("scsi0: {volid},size=2G")),
            "{}",
            bed.config(100)
        );
        assert!(bed.volumes("pve1", storage).contains(&volid));
        match blocks_removal {
            true => bed.run("qm destroy 9000").fails_with("is still in use by linked cloned"),
            false => drop(bed.ok("qm destroy 9000")),
        }
        bed.assert_holds_image("pve1", &volid);
        bed.ok("qm destroy 100");
        assert!(bed.volumes("pve1", storage).iter().all(|volid| !volid.contains("vm-100-")));
    }
}

#[test]
fn thick_lvm_clones_only_in_full_and_runs_out_of_room() {
    let bed = Bed::up("--nodes 1 --node pve1:storage=2560M --lock-timeout 50ms");
    bed.template("thick", "");
    bed.run("qm clone 9000 100")
        .fails_with("Linked clone feature is not supported for 'thick:vm-9000-disk-0' (scsi0)");
    bed.ok("qm clone 9000 100 --full");
    bed.assert_holds_image("pve1", "thick:vm-100-disk-0");
    bed.run("qm clone 9000 101 --full").fails_with("insufficient free space");
    assert_eq!((bed.config(101), bed.volumes("pve1", "thick").len()), (String::new(), 4));
}

#[test]
fn a_throttled_copy_reports_rising_progress_and_is_exact() {
    let bed = Bed::up("--nodes 1 --copy-rate 8M");
    let output =
        bed.ok(&format!("qm create 100 --scsi0 local:0,format=qcow2,import-from={}", bed.image()));
    let percent = |line: &str| line.strip_suffix("%)")?.rsplit_once('(')?.1.parse::<f64>().ok();
    let steps: Vec<f64> = output.lines().filter_map(percent).collect();
    assert!(steps.len() >= 6 && steps.is_sorted() && steps.last() == Some(&100.0), "{output}");
    bed.assert_holds_image("pve1", "local:100/vm-100-disk-0.qcow2");
}

#[test]
fn a_clone_goes_to_another_node_only_from_shared_storage() {
    let bed = Bed::up("--nodes 2");
    bed.template("nfs", "");
    bed.run("qm clone 9000 100 --target pve2 --full --storage local")
        .fails_with("non-shared storage 'local'");
    bed.ok("qm clone 9000 100 --target pve2");
    bed.on("pve2", "qm start 100").succeeds();
    bed.run("qm clone 9000 100").fails_with(
        "close (rename) atomic file '/etc/pve/nodes/pve1/qemu-server/100.conf' failed: File exists",
    );
    bed.ok("qm clone 9000 101 --full --storage local-lvm");
    bed.run("qm clone 101 102 --target pve2").fails_with("(VM uses local storage)");
}

#[test]
fn migration_moves_volumes_between_matching_storages_only() {
    let bed = Bed::up("--nodes 2");
    bed.template("local-zfs", "");
    bed.ok("qm clone 9000 100");
    bed.ok("qm clone 9000 101 --full --storage local --format qcow2");
    bed.ok("qm clone 9000 102 --full --storage local-lvm");
    for (vmid, options, message) in [
        (100, "", "as it's a clone of 'base-9000-disk-0'"),
        (9000, "", "referenced by linked clone(s)"),
        (101, "--targetstorage local-lvm", "unsupported format 'qcow2' for storage type lvmthin"),
        (
            102,
            "--targetstorage local-zfs",
            "cannot migrate from storage type 'lvmthin' to 'zfspool'",
        ),
    ] {
        let (before, ran) =
            (bed.config(vmid), bed.run(&format!("qm migrate {vmid} pve2 {options}")));
        assert_eq!(ran.stderr, "migration aborted\n");
        ran.fails_with(message);
        assert_eq!(bed.config(vmid), before);
    }
    bed.ok("qm migrate 102 pve2 --targetstorage local");
    bed.assert_holds_image("pve2", "local:102/vm-102-disk-0.raw");
    let moved = bed.on("pve2", "qm config 102").succeeds();
    assert!(
        moved.contains("scsi0: local:102/vm-102-disk-0.raw,size=1G") && !moved.contains("lock"),
        "{moved}"
    );
    assert!(bed.volumes("pve1", "local-lvm").is_empty());
}

#[test]
fn a_reassigned_disk_keeps_its_data_and_a_lost_one_is_found_by_rescan() {
    let bed = Bed::up("--nodes 1");
    bed.template("local-zfs", "");
    bed.ok("qm clone 9000 100");
    bed.ok("qm create 101");
    bed.fault("fail move 'power is low' --at freed");
    bed.run("qm disk move 100 scsi0 --target-vmid 101").fails_with("power is low");
    assert!(!(bed.config(100) + &bed.config(101)).contains("disk-0"));
    bed.ok("qm disk rescan --vmid 101");
    let volid = "local-zfs:base-9000-disk-0/vm-101-disk-0";
    assert!(bed.config(101).contains(&format!("unused0: {volid}\n")));
    bed.assert_holds_image("pve1", volid);
}

#[test]
fn an_import_trusts_the_extension_over_the_content() {
    let bed = Bed::up("--nodes 1");
    let (image, misnamed) = (bed.image(), bed.path("misnamed.raw"));
    std::fs::copy(&image, &misnamed).unwrap();
    bed.ok(&format!("qm create 100 --scsi0 local:0,import-from={}", misnamed.display()));
    let mut start = [0; 3];
    let disk = std::fs::File::open(bed.path("pve1/var/lib/vz/images/100/vm-100-disk-0.raw"));
    std::io::Read::read_exact(&mut disk.unwrap(), &mut start).unwrap();
    assert_eq!(&start, b"QFI", "the qcow2 file itself is the disk");
}
