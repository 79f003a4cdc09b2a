//! Accepted work needs neither the coordinator nor the command that asked for it.

use std::process::{Child, Stdio};

use drover_e2e::{Ran, Site, eventually};

const FLEET: &str = "version: 1\nfleet: f\nvmids: 701-799\ngroups:\n  \
    web: {count: 2, image: ./a.qcow2, storage: local-lvm, disk: 2G}\n";

/// An `apply` whose import is paused halfway.
fn half_applied() -> (Site, Child) {
    let site = Site::up(1, true);
    site.write("fleet.yaml", FLEET);
    site.fault(&["pause", "create", "copying"]);
    let mut apply = site.drover_command(&["apply", "fleet.yaml", "--yes"]);
    let apply = apply.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    site.fault(&["wait", "create", "copying", "--timeout", "120s"]);
    (site, apply.unwrap())
}

fn assert_built_once(site: &Site) {
    let phases: Vec<String> = site.settle().into_iter().map(|vm| vm.phase).collect();
    assert_eq!(phases, ["Ready", "Ready"]);
    site.assert_looks_like(&site.picture_at_rest());
    // The bystander's creation and the import; the bystander, the base and two VMs.
    assert_eq!((site.tasks("qmcreate").len(), site.tasks("qmclone").len()), (2, 2));
    assert_eq!(site.guests().len(), 4);
    site.plan(FLEET, &["--check"]).ok();
}

#[test]
fn agents_finish_without_the_coordinator_and_report_when_it_is_back() {
    let (site, apply) = half_applied();
    site.sandbox("kill", &["coordinator"]).ok();
    site.fault(&["resume", "create", "copying"]);
    eventually("both VMs running", || site.process_of(701).and(site.process_of(702)));
    site.revive(None);
    Ran::from(apply.wait_with_output().unwrap()).ok();
    assert_built_once(&site);
}

#[test]
fn an_agent_that_restarts_with_the_coordinator_away_goes_on() {
    let (mut site, mut apply) = half_applied();
    apply.kill().unwrap();
    apply.wait().unwrap();
    site.sandbox("kill", &["coordinator"]).ok();
    site.cut_power("pve1");
    site.fault(&["resume", "create", "copying"]);
    site.sandbox("start", &["pve1"]).ok();
    eventually("both VMs running", || site.process_of(701).and(site.process_of(702)));
    site.revive(None);
    assert!(site.settle().iter().all(|vm| vm.phase == "Ready"));
    assert_eq!((site.leftovers(), site.guests().len()), (vec![], 4));
}

#[test]
fn an_apply_that_was_killed_and_run_again_makes_nothing_twice() {
    let (site, mut apply) = half_applied();
    apply.kill().unwrap();
    apply.wait().unwrap();
    site.apply(FLEET, &["--detach"]).ok();
    site.fault(&["resume", "create", "copying"]);
    assert_built_once(&site);
}
