//! Faults that take two things going wrong at once.

use std::fs;

use drover_e2e::{Site, eventually};

fn begin(site: &Site, group: &str) {
    let fleet = format!("version: 1\nfleet: f\ngroups:\n  vm: {{{group}}}\n");
    site.apply(&fleet, &["--detach"]).ok();
}

fn await_pause(site: &Site, verb: &str, point: &str) -> serde_json::Value {
    site.fault(&["wait", verb, point, "--timeout", "120s"]).json()
}

fn kill_worker(site: &Site, verb: &str, point: &str) {
    let worker = await_pause(site, verb, point)["worker"].as_u64().unwrap();
    assert!(site.kill(worker.try_into().unwrap()));
}

#[track_caller]
fn assert_tidy(site: &Site) {
    assert_eq!(site.settle()[0].phase, "Ready");
    assert_eq!(site.leftovers(), [""; 0]);
}

const IMAGE: &str = "image: ./a.qcow2, storage: local-lvm";

#[test]
fn a_disk_that_the_rollback_s_destroy_could_not_free_is_freed_later() {
    let site = Site::up(1, true);
    site.fault(&["pause", "template", "stub"]);
    site.fault(&["pause", "destroy", "freed"]);
    begin(&site, IMAGE);
    await_pause(&site, "template", "stub");
    site.fault(&["hold", "storage", "local-lvm"]);
    kill_worker(&site, "template", "stub");
    await_pause(&site, "destroy", "freed");
    site.fault(&["clear"]);
    assert_tidy(&site);
}

#[test]
fn a_rollback_that_loses_quorum_after_its_destroy_still_frees_the_disk() {
    let site = Site::up(1, true);
    site.fault(&["pause", "template", "stub"]);
    site.fault(&["pause", "destroy", "end"]);
    begin(&site, IMAGE);
    await_pause(&site, "template", "stub");
    site.fault(&["hold", "storage", "local-lvm"]);
    kill_worker(&site, "template", "stub");
    await_pause(&site, "destroy", "end");
    site.fault(&["quorum", "lost"]);
    site.fault(&["resume", "destroy", "end"]);
    eventually("the agent to pause", || {
        let log = fs::read_to_string(site.dir().join("logs/pve1.log")).ok()?;
        (log.contains("will retry") || log.contains("quorum")).then_some(())
    });
    site.fault(&["clear"]);
    assert_tidy(&site);
}

#[test]
fn a_disk_added_to_half_a_template_outlasts_its_rollback() {
    let site = Site::up(1, true);
    site.fault(&["pause", "template", "stub"]);
    begin(&site, IMAGE);
    let vmid = await_pause(&site, "template", "stub")["vmid"].to_string().replace('"', "");
    site.fault(&["power-cut"]);
    site.fault(&["clear"]);
    site.qm("pve1", &["set", &vmid, "--scsi5", "local-lvm:1"]).ok();
    let added = site.guest(vmid.parse().unwrap()).volume("scsi5").to_owned();
    site.sandbox("start", &["pve1"]).ok();
    let message = site.await_vm("vm-1", |vm| vm.phase == "Failed").message.unwrap();
    assert!(message.contains(&format!("{added} (1G), not made by drover")), "{message}");
    assert!(site.volume_path("pve1", &added).exists());

    site.qm("pve1", &["set", &vmid, "--delete", "scsi5", "--force", "1"]).ok();
    site.drover(&["retry", "f", "--yes"]).ok();
    assert_tidy(&site);
}

#[test]
fn the_copy_of_a_killed_worker_is_ended() {
    let site = Site::up(1, true);
    site.fault(&["pause", "create", "copying"]);
    begin(&site, IMAGE);
    let copy = await_pause(&site, "create", "copying")["pid"].as_u64().unwrap();
    kill_worker(&site, "create", "copying");
    assert_tidy(&site);
    assert!(Site::stat(copy.try_into().unwrap(), 3).is_none_or(|state| state == "Z"));
}

#[test]
fn a_replica_made_twice_while_the_coordinator_was_away_is_taken_over() {
    let mut site = Site::up(2, true);
    site.template(9000, "local-lvm", &[]);
    site.fault(&["pause", "migrate", "stub"]);
    begin(&site, "template: golden, nodes: [pve2]");
    await_pause(&site, "migrate", "stub");
    // Stored, so that the coordinator remembers the first one.
    eventually("the migration in the log", || {
        site.drover(&["logs", "f/vm-1"]).stdout.contains("starting migration").then_some(())
    });
    site.sandbox("kill", &["coordinator"]).ok();
    kill_worker(&site, "migrate", "stub");
    eventually("the second replica on pve2", || {
        let config = fs::read_to_string(site.config_path("pve2", 90000)).ok()?;
        (!config.contains("lock:")).then_some(())
    });
    site.sandbox("kill", &["pve1"]).ok();
    site.sandbox("start", &["coordinator"]).ok();
    assert_eq!(
        site.await_vm("vm-1", |vm| vm.phase == "Ready" || vm.phase == "Failed").phase,
        "Ready"
    );
    assert_tidy(&site);
}

#[test]
fn an_original_that_a_migration_could_not_free_is_freed_later() {
    let mut site = Site::up(2, true);
    site.template(9000, "local-lvm", &[]);
    site.fault(&["pause", "migrate", "stub"]);
    site.fault(&["pause", "migrate", "freed"]);
    begin(&site, "template: golden, nodes: [pve2]");
    await_pause(&site, "migrate", "stub");
    site.fault(&["hold", "storage", "local-lvm", "--node", "pve1"]);
    site.fault(&["resume", "migrate", "stub"]);
    await_pause(&site, "migrate", "freed");
    site.fault(&["clear"]);
    assert_tidy(&site);
}

#[test]
fn a_stub_left_by_a_worker_that_was_never_seen_is_cleared_up() {
    use std::os::unix::fs::PermissionsExt;

    let bed = drover_e2e::Bed::up(&["--nodes", "1", "--plain-qm"]);
    bed.image("a.qcow2", 4);
    let fleet = "version: 1\nfleet: f\ngroups:\n  a: { image: ./a.qcow2, start: false }\n";
    bed.apply(fleet, &[]).ok();

    // This qm dies before any task is listed; the holder of the lock stands for its worker.
    let (qm, aside) = (bed.on("pve1", "usr/sbin/qm"), bed.path("qm"));
    let (sandbox, dir) = (drover_e2e::binary("drover-sandbox"), bed.dir());
    let script = format!(
        "#!/bin/sh\n'{}' fault '{}' hold vm 100 >/dev/null 2>&1\nkill -9 $$\n",
        sandbox.display(),
        dir.display()
    );
    std::fs::rename(&qm, &aside).unwrap();
    std::fs::write(&qm, script).unwrap();
    std::fs::set_permissions(&qm, std::fs::Permissions::from_mode(0o755)).unwrap();
    bed.drover(&["destroy", "f", "--yes", "--detach"]).ok();
    bed.await_vm("a-1", |vm| {
        vm.more["detail"].as_str().is_some_and(|it| it.starts_with("waiting: VM 100 is locked"))
    });

    std::fs::rename(&aside, &qm).unwrap();
    let stub = bed.config_path("pve1", 100).with_extension("new");
    std::fs::write(&stub, "lock: destroyed\n").unwrap();
    std::fs::rename(stub, bed.config_path("pve1", 100)).unwrap();
    bed.fault(&["release", "vm", "100"]);
    drover_e2e::eventually("the end of the destroy", || bed.status().is_empty().then_some(()));
    assert_eq!(bed.leftovers(), [""; 0]);
}

#[test]
fn a_create_that_begins_and_dies_while_the_agent_is_down_is_rolled_back() {
    let bed = drover_e2e::Bed::up(&["--nodes", "1"]);
    bed.image("a.qcow2", 4);
    bed.fault(&["pause", "create", "stub"]);
    bed.fault(&["pause", "create", "begin"]);
    bed.apply("version: 1\nfleet: f\ngroups:\n  a: { image: ./a.qcow2 }\n", &["--detach"]).ok();
    bed.fault(&["wait", "create", "stub"]);
    bed.sandbox("kill", &["pve1"]).ok();
    bed.fault(&["resume", "create", "stub"]);
    bed.fault(&["wait", "create", "begin"]);
    let active = bed.on("pve1", "var/log/pve/tasks/active");
    eventually("its task", || fs::read_to_string(&active).ok()?.contains("qmcreate").then_some(()));
    bed.fault(&["power-cut"]);

    bed.sandbox("start", &["pve1"]).ok();
    bed.await_vm("a-1", |vm| vm.phase == "Ready");
    assert_eq!(bed.leftovers(), [""; 0]);
}
