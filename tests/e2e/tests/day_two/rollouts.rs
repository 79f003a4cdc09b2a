use drover_e2e::Bed;

use crate::{actions, boots, downtime, image, is_scribbled, scribble};

/// The sandbox's guests do not come up on a disk that begins with this.
const BROKEN: u8 = 0xdd;

/// VMs 100 and up. Each test has a loopback subnet of its own.
fn fleet(net: u8, count: u32, image: &str, storage: &str, timeout: &str) -> String {
    format!(
        "version: 1\nfleet: f\nnetworks:\n  lo: {{ bridge: vmbr0, subnet: 127.61.{net}.0/24, range: 127.61.{net}.2-127.61.{net}.9 }}\n\
         groups:\n  web:\n    count: {count}\n    image: ./{image}.qcow2\n    storage: {storage}\n    disk: 2G\n    networks: [lo]\n    \
         data_disks: [{{ name: db, size: 1G, keep: true }}, {{ name: tmp, size: 1G }}]\n    \
         ready: {{ tcp: 2222, timeout: {timeout} }}\n    rollout: {{ canary: 1, max_unavailable: 2 }}\n"
    )
}

fn bed(nodes: &str) -> Bed {
    let bed = Bed::up(&["--nodes", nodes]);
    for (name, byte) in [("old", 1), ("new", 2), ("broken", BROKEN)] {
        image(&bed, &format!("{name}.qcow2"), byte);
    }
    bed
}

/// All of a config but its system and scratch disks, and the line that lists them.
fn identity(bed: &Bed, vmid: u32) -> (String, Vec<String>) {
    let guest = bed.guest(vmid);
    let lines = guest
        .text
        .lines()
        .filter(|line| !line.starts_with("scsi0") && !line.contains("serial=tmp"))
        .filter(|line| !line.starts_with("#drover%3Av1 disks "));
    (guest.node.clone(), lines.map(str::to_owned).collect())
}

#[test]
fn a_new_image_changes_only_the_disks_that_are_not_kept() {
    let bed = bed("2");
    for (net, storage, count) in
        [(1, "local-lvm", 4), (2, "nfs", 2), (3, "local-zfs", 1), (4, "thick", 1)]
    {
        bed.apply(&fleet(net, count, "old", storage, "2m"), &[]).ok();
        let vmids = 100..100 + count;
        for (vmid, key) in
            vmids.clone().flat_map(|vmid| ["scsi0", "scsi1", "scsi2"].map(|key| (vmid, key)))
        {
            scribble(&bed, vmid, key, 7);
        }
        let before: Vec<_> = vmids.clone().map(|vmid| identity(&bed, vmid)).collect();
        let changed = fleet(net, count, "new", storage, "2m");
        bed.apply(&changed, &["--allow", "restart"]).exits(5);
        assert_eq!(actions(&bed.apply(&changed, &["--allow", "replace"]).ok())[0], "replace web-1");

        assert_eq!(
            vmids.clone().map(|vmid| identity(&bed, vmid)).collect::<Vec<_>>(),
            before,
            "{storage}"
        );
        for vmid in vmids {
            assert!(
                boots(&bed, vmid, 2) && bed.guest(vmid).get("scsi0").unwrap().contains("size=2G")
            );
            assert_eq!(
                ["scsi0", "scsi1", "scsi2"].map(|key| is_scribbled(&bed, vmid, key, 7)),
                [false, true, false]
            );
        }
        if count == 4 {
            let (most, with_canary) = downtime(&bed);
            assert!(
                most <= 2 && with_canary == 1,
                "{most} were down at once, {with_canary} with the canary"
            );
        }
        assert!(
            bed.guests().iter().all(|(vmid, guest)| *vmid < 200 || guest.get("template").is_some()),
            "a scratch VM is left"
        );
        bed.plan(&changed, &["--check"]).ok();
        bed.drover(&["destroy", "f", "--yes", "--allow", "delete-data"]).ok();
    }
    assert_eq!(bed.leftovers(), [""; 0]);
}

#[test]
fn an_image_that_never_gets_ready_stops_at_the_canary_and_the_old_file_restores_it() {
    let bed = bed("2");
    let old = fleet(5, 3, "old", "local-lvm", "2m");
    bed.apply(&old, &[]).ok();
    ["scsi0", "scsi1", "scsi2"].iter().for_each(|key| scribble(&bed, 100, key, 7));
    let (canary, others) =
        (bed.guest(100), [101, 102].map(|vmid| (bed.guest(vmid), bed.process_of(vmid))));

    let ran = bed
        .apply(&fleet(5, 3, "broken", "local-lvm", "1s"), &["--allow", "replace"])
        .exits(1)
        .says("halted at web-1");
    let ended: Vec<_> = ran.vms().into_iter().map(|vm| (vm.phase, vm.reason)).collect();
    assert_eq!(
        ended,
        [
            ("Failed".into(), Some("GuestTimeout".into())),
            ("Ready".into(), None),
            ("Ready".into(), None)
        ]
    );
    assert!(boots(&bed, 100, BROKEN));
    assert_eq!([101, 102].map(|vmid| (bed.guest(vmid), bed.process_of(vmid))), others);

    assert_eq!(actions(&bed.apply(&old, &["--allow", "replace"]).ok()), ["revert web-1"]);
    assert_eq!(bed.guest(100), canary);
    assert!(["scsi0", "scsi1", "scsi2"].iter().all(|key| is_scribbled(&bed, 100, key, 7)));
    assert_eq!([101, 102].map(|vmid| (bed.guest(vmid), bed.process_of(vmid))), others);
    assert_eq!(bed.leftovers(), [""; 0]);
    bed.plan(&old, &["--check"]).ok();
}

#[test]
fn a_mended_image_goes_on_from_a_failed_canary() {
    let bed = bed("1");
    bed.apply(&fleet(6, 2, "old", "local", "2m"), &[]).ok();
    scribble(&bed, 100, "scsi1", 7);
    bed.apply(&fleet(6, 2, "broken", "local", "1s"), &["--allow", "replace"]).exits(1);
    bed.apply(&fleet(6, 2, "new", "local", "2m"), &["--allow", "replace"]).ok();
    assert!(boots(&bed, 100, 2) && boots(&bed, 101, 2) && is_scribbled(&bed, 100, "scsi1", 7));
    assert!(!bed.guest(100).text.contains("unused"));
    assert_eq!(bed.leftovers(), [""; 0]);
}

#[test]
fn no_vm_stops_when_the_new_base_cannot_be_made() {
    let bed = bed("1");
    let old = fleet(7, 2, "old", "local-lvm", "2m");
    bed.apply(&old, &[]).ok();
    let before = bed.guests();
    bed.fault(&["fail", "create", "No space left on device"]);
    let ran = bed.apply(&fleet(7, 2, "new", "local-lvm", "2m"), &["--allow", "replace"]).exits(1);
    assert_eq!(ran.json()["halts"][0]["reason"], "StorageFull");
    assert!(ran.vms().iter().all(|vm| vm.phase == "Ready") && bed.tasks("qmshutdown").is_empty());
    assert_eq!(bed.guests(), before);

    assert_eq!(actions(&bed.apply(&old, &[]).ok()), [""; 0]);
    bed.drover(&["watch", "f"]).ok();
}

#[test]
fn a_rollout_goes_on_after_the_coordinator_is_killed() {
    let bed = bed("1");
    bed.apply(&fleet(8, 3, "old", "local-lvm", "2m"), &[]).ok();
    bed.fault(&["pause", "move", "begin"]);
    bed.apply(&fleet(8, 3, "new", "local-lvm", "2m"), &["--allow", "replace", "--detach"]).ok();
    bed.fault(&["wait", "move", "begin"]);
    bed.sandbox("kill", &["coordinator"]).ok();
    bed.fault(&["resume", "move", "begin"]);
    bed.sandbox("start", &["coordinator"]).ok();
    bed.drover(&["watch", "f"]).ok();
    assert!((100..103).all(|vmid| boots(&bed, vmid, 2)));
    assert_eq!((bed.tasks("qmshutdown").len(), bed.leftovers()), (3, Vec::new()));
}

#[test]
fn a_replace_leaves_disks_that_drover_did_not_make_and_takes_the_new_template_s_hardware() {
    let bed = bed("1");
    bed.place(
        "pve1",
        900,
        "name: bios\nboot: order=scsi0\nscsi0: local-lvm:base-900-disk-0,size=1G\ntemplate: 1\n",
    );
    let uefi = "name: uefi\nbios: ovmf\nboot: order=sata0\nefidisk0: local-lvm:base-901-disk-1,size=4M\n\
                sata0: local-lvm:base-901-disk-0,size=1G\ntemplate: 1\n";
    bed.place("pve1", 901, uefi);
    let fleet = |template| {
        format!(
            "version: 1\nfleet: f\ngroups:\n  a: {{ template: {template}, replace_on: [template] }}\n"
        )
    };
    bed.apply(&fleet("bios"), &[]).ok();
    bed.qm("pve1", &["set", "100", "--scsi5", "local-lvm:1"]).ok();
    scribble(&bed, 100, "scsi5", 7);

    bed.apply(&fleet("uefi"), &["--allow", "replace"]).ok();
    let guest = bed.guest(100);
    assert_eq!(
        (guest.get("bios"), guest.get("boot"), guest.get("scsi0")),
        (Some("ovmf"), Some("order=sata0"), None)
    );
    assert!(guest.get("efidisk0").is_some() && is_scribbled(&bed, 100, "scsi5", 7));
    assert_eq!(bed.leftovers(), [""; 0]);
}

#[test]
fn a_cancelled_replace_leaves_the_vm_running_on_its_disks_and_halts_the_rest() {
    let bed = bed("1");
    let old = fleet(10, 2, "old", "local-lvm", "2m");
    bed.apply(&old, &[]).ok();
    let before = [100, 101].map(|vmid| bed.guest(vmid));
    bed.fault(&["pause", "shutdown", "end"]);
    bed.apply(&fleet(10, 2, "new", "local-lvm", "2m"), &["--allow", "replace", "--detach"]).ok();
    bed.fault(&["wait", "shutdown", "end"]);
    bed.drover(&["cancel", "f/web-1", "--yes", "--detach"]).ok();
    let orders = bed.on("pve1", "var/lib/drover-agent/journal/assignment.json");
    let cancelled = || std::fs::read_to_string(&orders).ok()?.contains(r#""goal":3"#).then_some(());
    drover_e2e::eventually("the cancel on the node", cancelled);
    bed.fault(&["resume", "shutdown", "end"]);

    bed.drover(&["watch", "f"]).exits(1).says("halted at web-1");
    assert_eq!([100, 101].map(|vmid| bed.guest(vmid)), before);
    assert!(bed.process_of(100).is_some() && bed.tasks("qmshutdown").len() == 1);
    bed.plan(&old, &["--check"]).ok();
}

#[test]
fn a_replace_cancelled_halfway_goes_on_only_with_new_consent() {
    let bed = bed("1");
    bed.apply(&fleet(11, 1, "old", "local-lvm", "2m"), &[]).ok();
    let broken = fleet(11, 1, "broken", "local-lvm", "10m");
    bed.apply(&broken, &["--allow", "replace", "--detach"]).ok();
    bed.await_vm("web-1", |vm| vm.more["step"] == "ready");
    bed.drover(&["cancel", "f", "--yes"]).ok();
    bed.apply(&broken, &[]).exits(5).says("replace");
}

#[test]
fn old_disks_go_only_once_the_vm_has_been_seen_ready_and_a_rescue_disk_never() {
    let bed = bed("1");
    let (old, broken) =
        (fleet(12, 1, "old", "local-lvm", "2m"), fleet(12, 1, "broken", "local-lvm", "1s"));
    bed.apply(&old, &[]).ok();
    bed.apply(&broken, &["--allow", "replace"]).exits(1);
    bed.drover(&["stop", "f", "--yes"]).ok();
    bed.qm("pve1", &["start", "100"]).ok();
    bed.await_vm("web-1", |vm| vm.phase == "Ready");
    bed.apply(&broken.replace("    disk: 2G\n", "    disk: 2G\n    tags: [x]\n"), &[])
        .exits(1)
        .says("GuestTimeout");
    assert!(bed.guest(100).get("unused1").is_some());

    bed.qm("pve1", &["set", "100", "--delete", "scsi2", "--force", "1"]).ok();
    bed.qm("pve1", &["set", "100", "--scsi2", "local-lvm:1"]).ok();
    scribble(&bed, 100, "scsi2", 7);
    bed.apply(&old, &["--allow", "replace"])
        .exits(1)
        .says("the disk at scsi2 is not drover's to erase");
    assert!(is_scribbled(&bed, 100, "scsi2", 7) && boots(&bed, 100, BROKEN));
}

#[test]
fn a_replace_that_waits_for_a_silent_node_is_called_off_with_the_file() {
    let bed = bed("2");
    let old = fleet(13, 2, "old", "local-lvm", "2m");
    bed.apply(&old, &[]).ok();
    let before = bed.guest(101);
    bed.fault(&["pause", "shutdown", "begin"]);
    bed.apply(&fleet(13, 2, "new", "local-lvm", "2m"), &["--allow", "replace", "--detach"]).ok();
    bed.fault(&["wait", "shutdown", "begin"]);
    bed.sandbox("kill", &[&before.node]).ok();
    bed.await_vm("web-2", |vm| vm.phase == "Unknown");
    assert!(actions(&bed.plan(&old, &[]).ok()).contains(&"amend web-2".to_owned()));
}
