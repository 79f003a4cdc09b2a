//! `backup` while the coordinator runs, and `restore` when the world has moved on.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use drover_e2e::{Bed, Database, Ran, eventually};

use crate::scene::*;

const FOLDER: &str = "sandbox/coordinator";

fn in_folder(bed: &Bed, line: &str) -> Ran {
    drover(bed, &format!("{line} --dir {FOLDER}"))
}

fn lose_all_and_restore(bed: &Bed) {
    bed.sandbox("kill", &["coordinator"]).ok();
    fs::remove_dir_all(bed.path(FOLDER)).unwrap();
    in_folder(bed, "restore saved").ok();
    bed.sandbox("start", &["coordinator"]).ok();
    bed.await_agents();
}

fn files_in(dir: &Path) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.clone(), fs::read(path).ok())).collect()
}

#[test]
fn a_backup_from_the_middle_of_an_apply_finishes_it_on_a_bare_machine() {
    let bed = one_node(&[]);
    let text = fleet("count: 2, cloud_init: { password: hunter2 }")
        + "  late: { template: tpl, after: [web], cloud_init: { password: hunter3 } }\n";
    fault(&bed, "pause clone begin");
    bed.apply(&text, &["--detach"]).ok();
    fault(&bed, "wait clone begin");
    let made = in_folder(&bed, "backup saved --json").ok();
    assert_eq!(made.json()["counts"]["vms"], 3);
    assert_eq!(fs::metadata(bed.path("saved")).unwrap().permissions().mode() & 0o777, 0o600);

    // So that the passwords can only come from the backup.
    bed.sandbox("kill", &["pve1"]).ok();
    fs::remove_dir_all(bed.on("pve1", "var/lib/drover-agent/secrets")).unwrap();
    bed.sandbox("kill", &["coordinator"]).ok();
    fs::remove_dir_all(bed.path(FOLDER)).unwrap();
    in_folder(&bed, "restore saved").ok();
    bed.sandbox("up", &[]).ok();
    fault(&bed, "resume clone begin");

    drover(&bed, "watch f").ok();
    assert_eq!(vmids(&bed), [700, 701, 702, TEMPLATE]);
    assert!((700..=702).all(|vmid| bed.guest(vmid).get("cipassword").is_some()));
    drover(&bed, "plan fleet.yaml --check").ok();
    drover(&bed, "history f").says("apply");
}

#[test]
fn an_old_backup_undoes_nothing_and_the_vms_made_since_are_recovered() {
    let bed = one_node(&[]);
    bed.apply(&fleet("count: 2"), &[]).ok();
    in_folder(&bed, "backup saved").ok();
    bed.apply(&fleet("count: 3"), &[]).ok();
    // Another web-1 takes the place and the VMID of the one in the backup.
    drover(&bed, "destroy f/web-1 --yes").ok();
    bed.apply(&fleet("count: 3"), &[]).ok();
    let kept = [700, 701, 702].map(|vmid| Likeness::of(&bed, vmid));
    lose_all_and_restore(&bed);

    eventually("the old web-1 forgotten", || (bed.status().len() == 1).then_some(()));
    bed.apply(&fleet("count: 3"), &[]).exits(2).says("`drover recover FILE`");
    let doctor = drover(&bed, "doctor").says("drover recover");
    doctor.says("guest 700 on pve1 is marked as f/web-1").says("guest 702 on pve1");
    assert_eq!(drover(&bed, "recover fleet.yaml --yes --json").ok().vms().len(), 3);
    drover(&bed, "plan fleet.yaml --check").ok();
    kept.iter().for_each(|vm| vm.assert_untouched(&bed));
    assert_eq!(vmids(&bed), [700, 701, 702, TEMPLATE]);
}

#[test]
fn what_would_lose_something_is_refused_with_nothing_touched() {
    let bed = built(&[]);
    let reason = |ran: Ran| ran.exits(2).json()["errors"][0]["reason"].as_str().unwrap().to_owned();
    let refusal = |line: &str| reason(in_folder(&bed, &format!("{line} --json")));
    in_folder(&bed, "backup saved").ok();
    let whole = fs::read(bed.path("saved")).unwrap();
    assert_eq!(refusal("backup saved"), "FileExists");
    assert_eq!(refusal("backup sandbox --force"), "FileExists");
    assert_eq!(refusal(&format!("backup {FOLDER}/ca.key --force")), "Usage");
    assert_eq!(fs::read(bed.path("saved")).unwrap(), whole);
    in_folder(&bed, "backup saved --force").ok();
    drover(&bed, "restore saved --check").ok().says("1 VM in 1 fleet on 1 node");
    assert_eq!(refusal("restore saved"), "Running");

    bed.sandbox("kill", &["coordinator"]).ok();
    let before = files_in(&bed.path(FOLDER));
    assert_eq!([refusal("restore saved"), refusal("restore --empty")], ["NotEmpty"; 2]);
    assert!(files_in(&bed.path(FOLDER)) == before);

    bed.write("cut", &whole[..whole.len() - 1]);
    bed.write("nothing", "");
    for file in ["cut", "nothing", "fleet.yaml"] {
        assert_eq!(reason(drover(&bed, &format!("restore {file} --dir new --json"))), "BadBackup");
    }
    assert!(!bed.path("new").exists());
    drover(&bed, "init --dir other --config other.toml --listen 127.0.0.1:1").ok();
    fs::remove_file(bed.path("other/drover.db")).unwrap();
    assert_eq!(reason(drover(&bed, "restore saved --dir other --json")), "NotEmpty");

    // Its own folder will do, even with the lost store's log still in it.
    fs::remove_file(bed.path(FOLDER).join("drover.db")).unwrap();
    in_folder(&bed, "restore saved").ok();
    bed.sandbox("up", &[]).ok();
    bed.await_vm("web-1", |vm| vm.phase == "Ready");
}

#[test]
fn a_backup_of_either_store_fills_the_other() {
    let (bed, database) = (one_node(&[]), Database::up());
    bed.apply(&fleet("cloud_init: { password: hunter2 }"), &[]).ok();
    let story = |bed: &Bed| ["history", "explain web-1"].map(|line| drover(bed, line).ok().stdout);
    let (before, ours) = (story(&bed), Likeness::of(&bed, 700));
    let move_by_backup = |options: &str| {
        in_folder(&bed, "backup saved --force").ok();
        bed.sandbox("kill", &["coordinator"]).ok();
        fs::remove_dir_all(bed.path(FOLDER)).unwrap();
        if options.ends_with("sqlite") {
            let refused = in_folder(&bed, "restore saved").exits(2).says("there is a store at");
            assert!(!refused.stderr.contains(Database::PASSWORD) && !bed.path(FOLDER).exists());
        }
        in_folder(&bed, &format!("restore saved {options}")).ok();
        bed.sandbox("up", &[]).ok();
        assert_eq!(story(&bed), before);
        drover(&bed, "plan fleet.yaml --check").ok();
        bed.path(FOLDER).join("drover.db").exists()
    };
    assert!(!move_by_backup(&format!("--store {}", database.url())));
    assert!(move_by_backup("--store sqlite"));
    ours.assert_untouched(&bed);
}

#[test]
fn an_old_image_is_kept_only_while_it_has_a_base() {
    let bed = one_node(&[]);
    bed.apply(&image_fleet(&bed), &[]).ok();
    drover(&bed, "destroy f --yes").ok();
    let listed = || drover(&bed, "image list --json").json()["images"].as_array().unwrap().clone();
    let age_and_restart = || {
        bed.sandbox("kill", &["coordinator"]).ok();
        for path in files_in(&bed.path(FOLDER).join("images")).into_keys() {
            fs::File::open(path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        }
        bed.sandbox("up", &[]).ok();
    };
    age_and_restart();
    drover(&bed, &format!("image prune --yes {}", listed()[1]["id"].as_str().unwrap())).ok();
    assert_eq!(listed()[0]["kind"], "stored");
    age_and_restart();
    eventually("no image", || listed().is_empty().then_some(()));
}
