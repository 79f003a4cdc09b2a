//! The leader fails in the middle of an apply of 100 VMs.

use std::collections::BTreeSet;

use drover_e2e::{Database, Vm, eventually};
use nix::sys::signal::Signal;

use crate::pair::{Pair, Running, log, spawn};

/// No VM of `front` starts until a coordinator has seen all of `back` ready.
const FLEET: &str = "
version: 1
fleet: shop
vmids: 300-499
networks:
  lan: { bridge: vmbr0, subnet: 198.51.100.0/24, gateway: 198.51.100.1, range: 198.51.100.10-198.51.100.200 }
defaults: { image: ./a.qcow2, storage: local-lvm, memory: 512M, networks: [lan] }
groups:
  back: { count: 49 }
  last: { vmid: 600, cloud_init: { user: ops, password: hunter2 } }
  front: { count: 50, after: [back, last] }
";

const AUDIT: &str = "
    CREATE TABLE drover.audit (id serial, writer text);
    CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN INSERT INTO drover.audit (writer) VALUES (current_setting('application_name')); RETURN NULL; END $$;
    CREATE TRIGGER audit AFTER INSERT OR UPDATE OR DELETE ON drover.records EXECUTE FUNCTION audit();
    CREATE TRIGGER audit AFTER INSERT OR UPDATE OR DELETE ON drover.events EXECUTE FUNCTION audit();";

fn ready(vms: &[Vm]) -> usize {
    vms.iter().filter(|vm| vm.phase == "Ready").count()
}

/// Some VMs are ready, others under way, and the clone of the one that needs a password is paused.
fn half_applied() -> (Pair, Running, Vec<Vm>) {
    let pair = Pair::up("3");
    let bed = &pair.bed;
    pair.database.sql(AUDIT);
    bed.image("a.qcow2", 64);
    bed.write("fleet.yaml", FLEET);
    bed.fault(&["pause", "clone", "begin", "--vmid", "600"]);
    let apply = spawn(bed, "apply", &mut bed.drover_command(&["apply", "fleet.yaml", "--yes"]));
    eventually("the plan", || (bed.status().len() == 100).then_some(()));
    let planned = eventually("ten ready VMs", || Some(bed.status()).filter(|vms| ready(vms) >= 10));
    assert!(ready(&planned) < 50);
    (pair, apply, planned)
}

fn finish(pair: &Pair, mut apply: Running, planned: &[Vm]) {
    let bed = &pair.bed;
    pair.bed.await_agents();
    assert!(ready(&bed.status()) < 50);
    bed.fault(&["resume", "clone", "begin"]);
    let ended = eventually("the end of the apply", || apply.0.try_wait().unwrap());
    assert!(ended.success() && log(bed, "apply").contains("The coordinator is back"));

    let (vms, guests) = (bed.status(), bed.guests());
    let places = |vms: &[Vm]| Vec::from_iter(vms.iter().map(|vm| (vm.name.clone(), vm.vmid)));
    assert_eq!((ready(&vms), places(&vms)), (100, places(planned)));
    assert_eq!(BTreeSet::from_iter(vms.iter().map(|vm| &vm.ips[0])).len(), 100);
    for vm in &vms {
        let guest = &guests[&vm.vmid];
        assert_eq!((&guest.node, guest.get("name")), (&vm.node, Some(&*vm.name)));
        assert!(guest.get("ipconfig0").unwrap().contains(&format!("ip={}/24", vm.ips[0])));
    }
    assert!(guests[&600].get("cipassword").unwrap().starts_with("$6$"));
    // Beside the VMs, one base on each node.
    assert_eq!((guests.len(), bed.tasks("qmcreate").len()), (103, 3));
    assert_eq!((bed.tasks("qmclone").len(), bed.tasks("qmstart").len()), (100, 100));
    assert_eq!(bed.leftovers(), [""; 0]);
    bed.plan(FLEET, &["--check"]).ok();

    let turns =
        "SELECT writer FROM (SELECT *, lag(writer) OVER (ORDER BY id) FROM drover.audit) writes
                 WHERE writer IS DISTINCT FROM lag ORDER BY id";
    assert_eq!(pair.database.sql(turns), "first\nsecond");
    assert_eq!(
        pair.database.sql("SELECT count(*) FROM drover.records WHERE body ~ 'hunter2'"),
        "0"
    );
    assert!(!(log(bed, "coordinator") + &log(bed, "second")).contains(Database::PASSWORD));
}

#[test]
fn the_standby_finishes_the_apply_of_a_killed_leader() {
    let (pair, apply, planned) = half_applied();
    pair.bed.sandbox("kill", &["coordinator"]).ok();
    pair.await_second_leading();
    finish(&pair, apply, &planned);
}

#[test]
fn the_standby_finishes_the_apply_of_a_frozen_leader_which_thaws_into_a_standby() {
    let (pair, apply, planned) = half_applied();
    pair.signal_first(Signal::SIGSTOP);
    pair.await_second_leading();
    // Agents and the command move on while the old leader still holds their connections.
    pair.bed.await_agents();
    eventually("the apply at the new leader", || {
        log(&pair.bed, "apply").contains("The coordinator is back").then_some(())
    });
    pair.signal_first(Signal::SIGCONT);
    pair.await_roles("standby", "leader");
    finish(&pair, apply, &planned);
}

#[test]
fn the_standby_repeats_a_hook_under_its_id_before_the_vm_stops() {
    // Only its first run hangs.
    let script = r#"cat >>"$0"; [ "$(wc -l <"$0")" -gt 1 ] || sleep 600"#;
    let pair = Pair::with_settings("1", |bed| {
        let command = serde_json::json!(["/bin/sh", "-c", script, bed.path("calls")]);
        format!("[hooks.drain]\ncommand = {command}\nfleets = ['f']")
    });
    let bed = &pair.bed;
    bed.image("a.qcow2", 64);
    let group = "web: {image: ./a.qcow2, vmid: 200, hooks: {before_stop: drain}}";
    bed.apply(&format!("version: 1\nfleet: f\ngroups: {{{group}}}"), &[]).ok();
    bed.drover(&["restart", "f", "--yes", "--detach"]).ok();
    let ids = || {
        let text = std::fs::read_to_string(bed.path("calls")).unwrap_or_default();
        let calls =
            text.lines().filter_map(|it| serde_json::from_str::<serde_json::Value>(it).ok());
        Vec::from_iter(calls.map(|it| it["id"].clone()))
    };
    let first = eventually("the hook", || ids().pop());
    bed.sandbox("kill", &["coordinator"]).ok();
    assert_eq!(bed.boots(200), 1);
    pair.await_second_leading();
    bed.await_agents();
    bed.drover(&["watch", "f"]).ok();
    assert_eq!((ids(), bed.boots(200)), (vec![first.clone(), first], 2));
}
