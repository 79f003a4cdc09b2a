//! `expires` and `extend`.

use crate::*;

const DELETE: &[&str] = &["--allow", "delete"];

fn hours_left(bed: &Bed, name: &str) -> u64 {
    let vm = bed.status().into_iter().find(|vm| vm.name == name).unwrap();
    vm.more["expires"]["seconds_left"].as_u64().unwrap().div_ceil(3600)
}

#[test]
fn a_vm_goes_when_its_time_is_up_and_the_next_apply_makes_it_again() {
    let bed = Bed::with_template(&["--nodes", "1"]);
    bed.apply(&fleet("old: {vmid: 200}"), &[]).ok();
    let file = fleet(
        "old: {vmid: 200, expires: 2d}\n  new: {expires: 4h, data_disks: [{name: tmp, size: 8M}]}",
    );
    let plan = bed.plan(&file, &[]).ok().json();
    let old = plan["actions"].as_array().unwrap().iter().find(|it| it["name"] == "old-1").unwrap();
    assert_eq!(
        (&old["erases"][0]["volume"], &old["expires"]["seconds"]),
        (&bed.guest(200).volume("scsi0").into(), &172_800.into())
    );
    drover(&bed, "apply fleet.yaml --yes").exits(5).says("! EXPIRES").says("--allow delete");
    bed.apply(&file, DELETE).ok();
    drover(&bed, "status").says("in 4h").says("in 2d");
    drover(&bed, "extend lab/new 2h --yes").ok();
    drover(&bed, "plan fleet.yaml --check").ok();

    bed.let_hours_pass(5);
    assert_eq!([hours_left(&bed, "new-1"), hours_left(&bed, "old-1")], [1, 43]);
    bed.let_hours_pass(1);
    assert_eq!(
        (names(&bed).as_str(), bed.guests().len(), bed.leftovers()),
        ("old-1", 2, Vec::new())
    );
    drover(&bed, "history").says("(expiry)");
    bed.apply(&file, &[]).exits(5);
    bed.apply(&file, DELETE).ok();
    assert_eq!([hours_left(&bed, "new-1"), hours_left(&bed, "old-1")], [4, 42]);

    bed.apply(&file.replace(", expires: 2d", ""), &[]).ok().says("no longer expires");
    bed.let_hours_pass(100);
    assert_eq!(names(&bed), "old-1");
}

#[test]
fn it_takes_nothing_protected_or_kept_and_no_volume_that_its_plan_has_not_named_or_made() {
    let bed = Bed::with_template(&["--nodes", "1"]);
    let groups = |protect| {
        format!(
            "added: {{vmid: 200, expires: 1h}}\n  flagged: {{vmid: 201, expires: 1h}}\n  replaced: {{expires: 1h}}\n  \
         kept: {{expires: 1h, data_disks: [{{name: db, size: 8M, keep: true}}]}}\n  safe: {{expires: 1h, protect: {protect}}}"
        )
    };
    bed.apply(&fleet(&groups(true)), DELETE)
        .ok()
        .says("kept-1 does not expire")
        .says("safe-1 does not expire");
    bed.qm("pve1", &["set", "200", "--scsi3", "nfs:1"]).ok();
    bed.qm("pve1", &["set", "201", "--protection", "1"]).ok();
    drover(&bed, "replace lab/replaced --yes").ok();
    let volumes = bed.volumes();
    bed.let_hours_pass(2);
    assert_eq!(bed.volumes(), volumes);
    drover(&bed, "status")
        .says("no plan with `expires` has named nfs:200/vm-200-disk-1")
        .says("protection flag");

    bed.apply(&fleet(&groups(false)), &[]).exits(5);
    bed.apply(&fleet(&groups(false)), DELETE).ok().says("vm-200-disk-1");
    assert_eq!(["added-1", "replaced-1", "safe-1"].map(|name| hours_left(&bed, name)), [1; 3]);
    bed.let_hours_pass(2);
    assert_eq!(names(&bed), "flagged-1 kept-1");
}

#[test]
fn neither_a_jump_of_the_date_nor_an_older_store_deletes_early() {
    let bed = Bed::with_template(&["--nodes", "1"]);
    let file = fleet("web: {expires: 1h}");
    bed.apply(&file, DELETE).ok();
    let (state, copy) = (bed.dir().join("coordinator"), bed.path("copy"));
    // To the coordinator, the date and the uptime are then years ahead of its last reading, which was in another boot.
    bed.without_coordinator(|| {
        bed.edit_clock(|clock| {
            (clock["date_ms"], clock["uptime_ms"], clock["boot"]) =
                (0.into(), (-1_i64 << 40).into(), "earlier".into())
        });
        Ran::of(std::process::Command::new("cp").arg("-a").args([&state, &copy])).ok();
    });
    assert_eq!(hours_left(&bed, "web-1"), 1);
    drover(&bed, "backup saved --dir sandbox/coordinator").ok();
    drover(&bed, "extend lab 30d --yes").ok();
    drover(&bed, "watch lab").ok();

    for (is_backup, why) in [(true, "from a backup"), (false, "newer orders")] {
        bed.without_coordinator(|| {
            fs::remove_dir_all(&state).unwrap();
            match is_backup {
                true => _ = drover(&bed, "restore saved --dir sandbox/coordinator").ok(),
                false => fs::rename(&copy, &state).unwrap(),
            }
        });
        bed.let_hours_pass(2);
        drover(&bed, "status").says("its expiry is suspended").says(why);
    }
    bed.apply(&file, DELETE).ok();
    bed.let_hours_pass(2);
    assert_eq!(names(&bed), "");
}

#[test]
fn a_failed_build_expires_too_a_failed_hook_puts_it_off_and_a_cancel_ends_it() {
    let bed = with_recorder(&["--nodes", "1"], "");
    bed.fault(&["fail", "start", "no memory"]);
    bed.apply(&fleet("bad: {expires: 1s}"), DELETE);
    eventually("its expiry", || (bed.guests().len() == 1 && bed.status().is_empty()).then_some(()));
    bed.fault(&["clear"]);

    bed.write("fail", "before_delete");
    bed.apply(&fleet("web: {expires: 1s, hooks: {before_delete: note}}"), DELETE);
    bed.await_vm("web-1", |vm| vm.more["expires"]["seconds_left"].as_u64() > Some(500));
    drover(&bed, "status").says("the budget forbids it");
    bed.write("hold", "before_delete");
    bed.without_coordinator(|| bed.edit_clock(|clock| clock["elapsed_ms"] = 7_200_000.into()));
    waiting_hook(&bed);
    drover(&bed, "extend lab 1h --yes").exits(1).says("is being deleted");
    drover(&bed, "cancel lab --yes").ok();
    bed.write("hold", "");
    bed.write("fail", "");
    bed.let_hours_pass(1);
    drover(&bed, "status").says("its deletion was cancelled");
}
