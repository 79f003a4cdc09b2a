//! `restart`, `rollout.pause`, `apply --target`, and patterns as targets.

use crate::*;

#[test]
fn a_restart_takes_running_vms_in_turn_and_a_vm_that_goes_down_in_the_pause_halts_it() {
    let bed = Bed::with_template(&["--nodes", "1"]);
    let file = |rollout: &str| fleet(&format!("web: {{count: 3, vmid: 200, rollout: {rollout}}}"));
    let boots = || [200, 201, 202].map(|vmid| bed.boots(vmid));
    bed.apply(&file("{pause: 1s}"), &[]).ok();
    drover(&bed, "stop lab/web-3 --yes").ok();
    drover(&bed, "restart lab").exits(5);
    drover(&bed, "restart lab --yes").ok().says("2 to restart");
    assert_eq!((boots(), bed.process_of(202)), ([2, 2, 1], None));

    // No VM changes, and yet the next restart goes by it.
    bed.apply(&file("{pause: 1h}"), &[]).ok().says("Nothing changed");
    let pause = || {
        drover(&bed, "restart lab --yes --detach").ok();
        bed.await_vm("web-2", |vm| vm.more["detail"] == "untouched during the pause after web-1");
    };
    pause();
    drover(&bed, "cancel lab --yes").ok();
    pause();
    bed.qm("pve1", &["stop", "200"]).ok();
    drover(&bed, "watch lab").exits(1).says("halted at web-1").says("went down again");
    assert_eq!(boots(), [4, 2, 1]);

    bed.apply(&file("all, protect: true"), &[]).ok();
    drover(&bed, "restart lab --yes").exits(1).says("protect: true");
    drover(&bed, "plan fleet.yaml --check").ok();
}

#[test]
fn a_vm_whose_restart_has_failed_goes_first_so_that_no_second_one_is_down_beside_it() {
    let bed = Bed::with_template(&["--nodes", "1"]);
    let boots = || [200, 201].map(|vmid| bed.boots(vmid));
    bed.apply(&fleet("web: {count: 2, vmid: 200}"), &[]).ok();
    bed.fault(&["fail", "start", "no memory", "--count", "2", "--vmid", "200"]);
    for _ in 0..2 {
        drover(&bed, "restart lab --yes").exits(1).says("halted at web-1");
        assert_eq!(boots(), [1, 1]);
    }
    drover(&bed, "restart lab --yes").ok();
    assert_eq!(boots(), [2, 2]);
}

#[test]
fn a_restart_that_is_cancelled_after_the_shutdown_starts_the_vm_again() {
    let bed = Bed::with_template(&["--nodes", "1"]);
    bed.apply(&fleet("web: {count: 2, vmid: 200}"), &[]).ok();
    bed.fault(&["pause", "shutdown", "end"]);
    drover(&bed, "restart lab --yes --detach").ok();
    bed.fault(&["wait", "shutdown", "end"]);
    drover(&bed, "cancel lab --yes --detach").ok();
    bed.await_agents();
    bed.fault(&["resume", "shutdown", "end"]);
    drover(&bed, "watch lab").says("started again");
    assert!(bed.process_of(200).is_some() && bed.boots(201) == 1);
    drover(&bed, "apply fleet.yaml --yes --allow restart").ok();
    drover(&bed, "replace lab").exits(5).says("--rolling takes them in turn");
}

#[test]
fn a_target_limits_the_apply_whatever_the_rest_would_need_and_says_what_is_left() {
    let bed = Bed::with_template(&["--nodes", "1"]);
    bed.apply(&fleet("web: {count: 2, vmid: 200}\n  db: {protect: true}\n  old: {}"), &[]).ok();
    let next = |db: &str| {
        fleet(&format!(
            "web: {{count: 2, vmid: 200, tags: [new]}}\n  db: {{protect: true{db}}}\n  cache: {{}}"
        ))
    };
    let ran = bed
        .apply(&next(""), &["--target", "web-2"])
        .ok()
        .says("Left by --target: 1 to create, 1 to change, 1 to delete");
    assert_eq!(ran.json()["left"].as_array().unwrap().len(), 3);
    assert_eq!([200, 201].map(|vmid| bed.guest(vmid).text.contains("new")), [false, true]);
    bed.apply(&next(""), &["--target", "wbe"]).exits(2).says("is no group or VM");

    bed.plan(&next(", cores: 4"), &[]).exits(2);
    drover(&bed, "plan fleet.yaml --target lab/cache,old --out saved.json")
        .ok()
        .says("outside --target");
    drover(&bed, "apply --plan saved.json --yes --allow delete").ok();
    assert_eq!(
        (names(&bed).as_str(), bed.guest(200).text.contains("new")),
        ("cache-1 db-1 web-1 web-2", false)
    );
}

#[test]
fn a_pattern_names_fleets_or_their_parts_and_only_those_of_the_operator() {
    let bed = Bed::with_template(&["--nodes", "1"]);
    for name in ["ci-1", "ci-2", "ci-x", "prod"] {
        bed.apply(&named_fleet(name, "web: {start: false}\n  db: {start: false}"), &[]).ok();
    }
    assert_eq!(drover(&bed, "status */d? --json").vms().len(), 4);
    drover(&bed, "operator add ci --fleets ci-1,ci-2").ok();
    drover(&bed, "destroy pro* --yes --config ci.toml").exits(2).says("no fleet matches `pro*`");
    drover(&bed, "destroy ci-* --config ci.toml").exits(5).says("ci-2/web-1");
    drover(&bed, "destroy * --yes --config ci.toml").ok().says("Destroyed 4 VMs");
    assert_eq!(
        Vec::from_iter(bed.status().into_iter().map(|vm| vm.fleet)),
        ["ci-x", "ci-x", "prod", "prod"]
    );
    drover(&bed, "history ci-2").ok().says("delete db-1, web-1");
}
