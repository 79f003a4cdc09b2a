//! `scale`.

use std::process::Command;

use crate::*;

fn runners(bounds: &str) -> String {
    let network =
        "networks: {lan: {bridge: vmbr0, subnet: 192.0.2.0/24, range: 192.0.2.10-192.0.2.99}}\n";
    fleet(&format!(
        "run: {{count: {bounds}, networks: [lan], start: false}}\n  db: {{start: false}}"
    )) + network
}

#[test]
fn the_size_is_remembered_and_names_stay_around_a_gap() {
    let bed = Bed::with_template(&["--nodes", "1"]);
    let file = runners("{min: 2, max: 5}");
    bed.apply(&file, &[]).ok();
    // Neither drift nor a missing VM of another group is any of its business.
    let db = bed.status()[0].vmid.to_string();
    bed.qm("pve1", &["destroy", &db]).ok();
    bed.await_vm("db-1", |vm| vm.phase == "Missing");
    drover(&bed, "scale lab/run 4 --yes").ok();
    drover(&bed, "scale lab/run 3 --remove run-2 --yes").exits(5).says("--allow delete");
    drover(&bed, "scale lab/run 3 --remove run-9 --yes --allow delete")
        .exits(2)
        .says("no VM `run-9`");
    drover(&bed, "scale lab/run 6 --yes").exits(2).says("2 to 5 VMs");
    drover(&bed, "scale lab/db 2 --yes").exits(2).says("these can: lab/run");
    drover(&bed, "scale lab/run 3 --remove run-2 --yes --allow delete").ok();
    assert_eq!(bed.guests().len(), 4);
    assert_eq!(bed.apply(&file, &[]).ok().json()["actions"].as_array().unwrap().len(), 1);
    assert_eq!(names(&bed), "db-1 run-1 run-3 run-4");

    bed.plan(&runners("{min: 2, max: 6}"), &["--target", "run-*"])
        .ok()
        .says("as the group was last applied");

    // A lower `max` takes no VM away while the size fits.
    bed.apply(&runners("{min: 1, max: 3}"), &[]).ok().says("may give it 1 to 3");
    drover(&bed, "scale lab/run").ok().says("has 3 VMs; its size is 3, and may be 1 to 3");
    drover(&bed, "destroy lab/run-1 --yes").ok();
    drover(&bed, "apply fleet.yaml --yes").ok();
    assert_eq!(names(&bed), "db-1 run-1 run-3 run-4");

    let mut example = Command::new(env!("CARGO_BIN_EXE_drover-autoscale-example"));
    example
        .args(["lab", "run", "0", "run-1", "run-3"])
        .env("DROVER_CONFIG", bed.dir().join("drover.toml"));
    assert_eq!(Ran::of(&mut example).ok().stdout, "run-4 Stopped\n");
}

#[test]
fn it_needs_no_file_or_secret_from_zero_after_a_prune_and_a_restore_and_destroy_forgets_them() {
    let bed = Bed::up(&["--nodes", "1"]);
    bed.image("a.qcow2", 64);
    bed.write("token", "hunter2");
    let group = "image: ./a.qcow2, count: {min: 0, max: 3}, cloud_init: {render: true, user_data: \"#cloud-config\\nruncmd: ['join {{name}} {{vars.token}}']\"}";
    bed.apply(
        &format!(
            "version: 1\nfleet: lab\nvars: {{token: {{file: token}}}}\ngroups: {{run: {{{group}}}}}"
        ),
        &[],
    )
    .ok();
    for name in ["a.qcow2", "token", "fleet.yaml"] {
        fs::remove_file(bed.path(name)).unwrap();
    }
    drover(&bed, "image prune --yes").ok();
    drover(&bed, "operator add scaler --fleets lab").ok();
    drover(&bed, "backup saved --dir sandbox/coordinator").ok();
    let state = bed.dir().join("coordinator");
    bed.without_coordinator(|| {
        assert!(
            !String::from_utf8_lossy(&fs::read(state.join("drover.db-wal")).unwrap())
                .contains("hunter2")
        );
        fs::remove_file(state.join("drover.db")).unwrap();
        fs::remove_dir_all(state.join("secrets")).unwrap();
        drover(&bed, "restore saved --dir sandbox/coordinator").ok();
    });

    let vm = drover(&bed, "scale lab/run 1 --yes --json --config scaler.toml").ok().vms().remove(0);
    let snippet = bed.guest(vm.vmid).get("cicustom").unwrap().split_once('=').unwrap().1.to_owned();
    assert!(
        fs::read_to_string(bed.volume_path("pve1", &snippet))
            .unwrap()
            .contains("join run-1 hunter2")
    );
    drover(&bed, "scale lab/run 0 --yes --allow delete").ok();
    drover(&bed, "status lab").ok().says("No VMs");
    drover(&bed, "destroy lab --yes").ok().says("can no longer be scaled");
    drover(&bed, "scale lab/run 1 --yes").exits(2);
    eventually("no secret", || {
        fs::read_dir(state.join("secrets")).unwrap().next().is_none().then_some(())
    });
}

#[test]
fn callers_at_once_never_overshoot_not_even_while_a_vm_is_still_being_deleted() {
    let bed = Bed::with_template(&["--nodes", "2"]);
    bed.apply(&runners("{min: 0, max: 4}"), &[]).ok();
    std::thread::scope(|scope| {
        (0..6).for_each(|_| _ = scope.spawn(|| drover(&bed, "scale lab/run 4 --yes").ok()));
    });
    assert_eq!(
        (names(&bed).as_str(), bed.tasks("qmclone").len()),
        ("db-1 run-1 run-2 run-3 run-4", 5)
    );

    bed.fault(&["pause", "destroy", "begin"]);
    for _ in 0..2 {
        drover(&bed, "scale lab/run 3 --remove run-1 --yes --allow delete --detach").ok();
    }
    drover(&bed, "scale lab/run 4 --yes").exits(1).says("run-1 is still being deleted");
    bed.fault(&["wait", "destroy", "begin"]);
    bed.fault(&["resume", "destroy", "begin"]);
    drover(&bed, "watch lab").ok();
    assert_eq!(names(&bed), "db-1 run-2 run-3 run-4");
}
