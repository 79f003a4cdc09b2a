use drover_e2e::Bed;

use crate::{actions, downtime, image, is_scribbled, scribble};

/// VMs 100 and up on one node, with `keys` added to their group.
fn fleet(count: u32, keys: &str) -> String {
    format!(
        "version: 1\nfleet: f\nnetworks:\n  a: {{ bridge: vmbr0 }}\n  b: {{ bridge: vmbr1, vlan: 7 }}\n  \
         s: {{ bridge: vmbr0, subnet: 192.0.2.0/24, range: 192.0.2.10-192.0.2.20 }}\n\
         groups:\n  web: {{ count: {count}, image: ./a.qcow2, storage: local-lvm, {keys} }}\n"
    )
}

fn bed_with(count: u32, keys: &str) -> Bed {
    let bed = Bed::up(&["--nodes", "1"]);
    image(&bed, "a.qcow2", 1);
    bed.apply(&fleet(count, keys), &[]).ok();
    bed
}

#[test]
fn what_proxmox_can_do_live_needs_no_consent_and_no_restart() {
    let bed = bed_with(
        1,
        "networks: [a], tags: [old, Web], disk: 2G, data_disks: [{ name: d, size: 1G }]",
    );
    let (before, process) = (bed.guest(100), bed.process_of(100));
    bed.sandbox("run", &["pve1", "pvesh", "create", "/pools", "--poolid", "p"]).ok();
    let changed = fleet(
        1,
        "networks: [b], tags: [new, Web], disk: 3G, onboot: true, description: 'a: b', pool: p, \
         data_disks: [{ name: d, size: 2G }, { name: e, size: 1G }]",
    );
    assert_eq!(actions(&bed.apply(&changed, &[]).ok()), ["change web-1"]);

    let after = bed.guest(100);
    assert_eq!(bed.process_of(100), process);
    let mac =
        before.get("net0").unwrap().split(',').find(|part| part.starts_with("virtio=")).unwrap();
    assert!(
        [mac, "bridge=vmbr1", "tag=7"].iter().all(|part| after.get("net0").unwrap().contains(part)),
        "{}",
        after.text
    );
    assert_eq!((after.get("tags"), after.get("onboot")), (Some("drover;new;web"), Some("1")));
    for (key, size) in [("scsi0", "size=3G"), ("scsi1", "size=2G"), ("scsi3", "size=1G")] {
        assert!(after.get(key).unwrap().contains(size), "{}", after.text);
    }
    assert!(after.text.starts_with("#a%3A b\n"));
    bed.plan(&changed, &["--check"]).ok();
    bed.plan(&changed.replace("3G", "3072M").replace("[new, Web]", "[web, NEW]"), &["--check"])
        .ok();
}

#[test]
fn a_restart_needs_consent_and_goes_in_turn() {
    let bed = bed_with(4, "memory: 2G, networks: [a], rollout: { canary: 1, max_unavailable: 2 }");
    let changed = fleet(4, "memory: 4G, networks: [s], rollout: { canary: 1, max_unavailable: 2 }");
    let (before, process) = (bed.guests(), bed.process_of(100));
    bed.apply(&changed, &[]).exits(5);
    assert_eq!((bed.guests(), bed.process_of(100)), (before, process));

    let vms = bed.apply(&changed, &["--allow", "restart"]).ok().vms();
    assert_eq!(vms[0].ips, ["192.0.2.10"]);
    assert!((100..104).all(|vmid| bed.guest(vmid).get("memory") == Some("4096")
        && !bed.guest(vmid).text.contains("PENDING")));
    assert_ne!(bed.process_of(100), process);
    let (most, with_canary) = downtime(&bed);
    assert!(
        most <= 2 && with_canary == 1,
        "{most} were down at once, {with_canary} with the canary"
    );
    bed.plan(&changed, &["--check"]).ok();
}

#[test]
fn a_plain_setting_is_built_changed_and_watched_for_drift() {
    let bed = bed_with(1, "vga: 'QXL,memory=32'");
    assert_eq!(bed.guest(100).get("vga"), Some("qxl,memory=32"));

    let changed = fleet(1, "vga: virtio");
    bed.apply(&changed, &[]).exits(5);
    bed.apply(&changed, &["--allow", "restart"]).ok();
    assert_eq!(bed.guest(100).get("vga"), Some("virtio,memory=32"));
    bed.plan(&changed, &["--check"]).ok();

    bed.qm("pve1", &["set", "100", "--vga", "std"]).ok();
    assert_eq!(actions(&bed.apply(&changed, &[]).ok()), ["change web-1"]);
    assert!(!bed.guest(100).text.contains("vga: std"), "{}", bed.guest(100).text);
    bed.plan(&changed, &["--check"]).ok();
}

#[test]
fn protect_beats_consent() {
    let bed = bed_with(1, "cores: 2, protect: true");
    let before = bed.guests();
    bed.apply(&fleet(1, "cores: 4, protect: true"), &["--allow", "restart"])
        .exits(2)
        .says("protect");
    bed.apply(&fleet(0, "cores: 2, protect: true"), &["--allow", "delete"])
        .exits(2)
        .says("protect");
    for verb in ["replace", "destroy"] {
        bed.drover(&[verb, "f", "--yes"]).exits(1).says("protect");
    }
    assert_eq!(bed.guests(), before);
}

#[test]
fn a_change_that_proxmox_leaves_pending_is_owed_until_a_restart() {
    let bed = bed_with(1, "networks: [a]");
    let (changed, process) = (fleet(1, "networks: [a, b]"), bed.process_of(100));
    bed.apply(&changed, &["--allow", "restart"]).ok();
    // Cloud-init sets up the added NIC only at a boot, so one of the two must be true.
    let owed = bed.status()[0].more["drift"]
        .as_array()
        .unwrap()
        .iter()
        .any(|drift| drift["pending"] == true);
    assert_eq!(owed, bed.process_of(100) == process);

    bed.apply(&changed, &["--allow", "restart"]).ok();
    assert_ne!(bed.process_of(100), process);
    bed.plan(&changed, &["--check"]).ok();
}

#[test]
fn hand_edits_show_and_only_apply_mends_them() {
    let keys = "cores: 2, tags: [web]";
    let bed = bed_with(3, keys);
    bed.qm(
        "pve1",
        &["set", "100", "--tags", "mine", "--memory", "1024", "--net1", "virtio,bridge=vmbr1"],
    )
    .ok();
    bed.qm("pve1", &["stop", "101"]).ok();
    bed.qm("pve1", &["set", "101", "--cores", "8"]).ok();
    bed.qm("pve1", &["stop", "102"]).ok();
    bed.qm("pve1", &["destroy", "102"]).ok();
    bed.await_vm("web-1", |vm| vm.more["drift"][0]["key"] == "tags");
    bed.await_vm("web-2", |vm| vm.phase == "Stopped" && vm.more["drift"][0]["held"] == "8");
    bed.await_vm("web-3", |vm| vm.phase == "Missing");
    bed.drover(&["start", "f/web-2", "--yes"]).ok();
    assert_eq!(bed.guest(101).get("cores"), Some("8"));

    let mut planned = actions(&bed.plan(&fleet(3, keys), &[]).ok());
    planned.sort();
    assert_eq!(planned, ["change web-1", "create web-3", "restart web-2"]);
    bed.apply(&fleet(3, keys), &["--allow", "restart"]).ok();
    let mended = bed.guest(100);
    assert_eq!(
        (mended.get("tags"), bed.guest(101).get("cores")),
        (Some("drover;mine;web"), Some("2"))
    );
    assert!(
        mended.get("net1").is_some() && mended.text.contains("memory: 1024"),
        "what the file does not name is not managed"
    );
    bed.plan(&fleet(3, keys), &["--check"]).ok();
}

#[test]
fn a_hand_edit_between_look_and_write_is_not_lost() {
    let bed = bed_with(1, "tags: [a]");
    bed.fault(&["pause", "set", "begin"]);
    bed.apply(&fleet(1, "tags: [a, b]"), &["--detach"]).ok();
    bed.fault(&["wait", "set", "begin"]);
    bed.place("pve1", 100, bed.guest(100).text.replace("tags: a;drover", "tags: a;drover;hand"));
    bed.fault(&["resume", "set", "begin"]);
    bed.drover(&["watch", "f"]).ok();
    assert_eq!(bed.guest(100).get("tags"), Some("a;b;drover;hand"));
}

#[test]
fn a_stop_holds_until_start_and_is_forced_only_after_its_time() {
    let bed = bed_with(2, "stop_timeout: 1s");
    bed.fault(&["ignore-shutdown", "101"]);
    bed.drover(&["stop", "f", "--yes"]).ok();
    let calls = bed.calls("pve1").iter().map(|call| call["argv"].to_string()).collect::<String>();
    assert!(
        calls.contains(r#""shutdown","101","--timeout","1","--forceStop","1""#)
            && bed.tasks("qmstop").is_empty()
    );

    let changed = fleet(2, "stop_timeout: 1s, cores: 4");
    assert_eq!(actions(&bed.apply(&changed, &[]).ok()), ["change web-1", "change web-2"]);
    assert_eq!((bed.process_of(100), bed.process_of(101)), (None, None));
    bed.plan(&changed, &["--check"]).ok();
    assert!(
        bed.drover(&["start", "f", "--yes", "--json"])
            .ok()
            .vms()
            .iter()
            .all(|vm| vm.phase == "Ready")
    );
    bed.plan(&changed, &["--check"]).ok();
}

#[test]
fn a_disk_dropped_from_the_file_goes_only_with_consent() {
    let both = "data_disks: [{ name: db, size: 1G, keep: true }, { name: tmp, size: 1G }]";
    let bed = bed_with(1, both);
    scribble(&bed, 100, "scsi1", 9);
    let without_tmp = fleet(1, "data_disks: [{ name: db, size: 1G, keep: true }]");
    bed.apply(&without_tmp, &[]).exits(5);
    bed.apply(&without_tmp, &["--allow", "delete"]).ok();
    assert!(!bed.guest(100).text.contains("serial=tmp") && is_scribbled(&bed, 100, "scsi1", 9));

    bed.apply(&fleet(1, "cores: 2"), &["--allow", "delete,restart"]).exits(5).says("delete-data");
    bed.drover(&["destroy", "f", "--yes"]).exits(5).says("delete-data");
    bed.apply(&fleet(1, "tags: []"), &["--allow", "delete,delete-data"]).ok();
    assert!(!bed.guest(100).text.contains("serial=db") && !bed.guest(100).text.contains("unused"));
    assert_eq!(bed.leftovers(), [""; 0]);
}

#[test]
fn vms_whose_live_change_failed_still_restart_in_turn() {
    let bed = bed_with(3, "cores: 2");
    bed.fault(&["fail", "set", "refused", "--count", "3"]);
    bed.apply(&fleet(3, "cores: 2, tags: [a]"), &[]).exits(1);
    bed.apply(&fleet(3, "cores: 4, tags: [a]"), &["--allow", "restart"]).ok();
    assert_eq!(downtime(&bed), (1, 1));
}
