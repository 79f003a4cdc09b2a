//! The suite that users run on their own cluster, and both ways of running `qm`.

use std::fs;
use std::process::Command;

use drover_e2e::{Bed, Ran, binary, eventually};

use crate::{commands, fleet, writes};

fn suite(bed: &Bed, storage: &str, vmids: &str) -> Ran {
    let run =
        format!("'{}' run '{}' {{node}}", binary("drover-sandbox").display(), bed.dir().display());
    let mut suite = Command::new(binary("drover-acceptance"));
    suite.args(["--storage", storage, "--vmids", vmids, "--run", &run]);
    suite.args(if storage == "nfs" {
        &["--ha", "--starts", "--other-storage", "local-lvm"][..]
    } else {
        &[]
    });
    Ran::of(suite.env("DROVER_CONFIG", bed.dir().join("drover.toml")))
}

fn passes(storage: &str, preloaded: bool) {
    let bed = Bed::up(if preloaded { &["--nodes", "2"] } else { &["--nodes", "2", "--plain-qm"] });
    // The fewest VMIDs that it takes, and enough for all of it.
    let vmids = if preloaded { "9900-9935" } else { "9900-9915" };
    let ran = suite(&bed, storage, vmids).ok();
    let ran = ran.says(" 0 failed").says("ok    qm can migrate it").says("ok    release and adopt");
    assert_eq!(
        ran.stdout.contains("ok    they come from a preset"),
        preloaded && storage != "thick"
    );
    let ran = ran.says("ok    move takes it to another node");
    assert_eq!(ran.stdout.contains("ok    a disk made by hand in the place"), storage != "nfs");
    let report = ran.stdout.split_once("For a bug report").unwrap().1;
    assert!(
        report.contains("8.4.1") && !report.contains("pve1") && !report.contains("acceptance-")
    );
    assert_eq!((bed.guests().len(), bed.volumes().len()), (0, 0));

    // The suite's own commands never clone.
    let clones = commands(&bed).into_iter().filter(|(argv, _)| argv.join(" ").contains("qm clone"));
    let ways: Vec<bool> = clones.map(|(_, preloaded)| preloaded).collect();
    assert!(ways.len() >= 5 && ways.iter().all(|way| *way == preloaded), "{ways:?}");
}

macro_rules! on_storages {
    ($($test:ident: $storage:literal, $preloaded:literal;)*) => {$(
        #[test]
        fn $test() {
            passes($storage, $preloaded);
        }
    )*};
}

on_storages! {
    directory_plain: "local", false;
    thin_preloaded: "local-lvm", true;
    zfs_plain: "local-zfs", false;
    thick_preloaded: "thick", true;
    shared_preloaded: "nfs", true;
}

#[test]
fn the_suite_needs_2g_of_memory_and_says_so_when_a_node_has_less() {
    // 2G of a node are reserved.
    let run =
        |memory| suite(&Bed::up(&["--nodes", "1", "--memory", memory]), "local-lvm", "9900-9915");
    run("4G").ok();
    run("3G")
        .exits(1)
        .says("unreserved")
        .says("memory_overcommit")
        .says("ok    VMIDs 9900-9915 are unused");
}

#[test]
fn a_qm_that_cannot_be_preloaded_runs_plain_until_the_packages_change_again() {
    let bed = Bed::up(&["--nodes", "1"]);
    bed.image("a.qcow2", 64);
    let module = bed.on("pve1", "usr/share/perl5/PVE/CLI/qm.pm");
    let working = fs::read(&module).unwrap();
    let upgrade = |code: &[u8], preloads: bool, count: usize| {
        fs::write(&module, code).unwrap();
        fs::create_dir_all(bed.on("pve1", "var/lib/dpkg")).unwrap();
        fs::write(bed.on("pve1", "var/lib/dpkg/status"), code).unwrap();
        let earlier = writes(&bed).len();
        bed.apply(&fleet(&format!("web: {{ image: ./a.qcow2, count: {count} }}")), &[]).ok();
        let ways: Vec<bool> = writes(&bed).into_iter().skip(earlier).map(|call| call.1).collect();
        assert!(!ways.is_empty() && ways.iter().all(|way| *way == preloads), "{ways:?}");
        eventually("the way in `nodes`", || {
            let nodes = bed.drover(&["nodes", "--json"]).ok().json();
            (nodes["nodes"][0]["preloaded"] == preloads).then_some(())
        });
    };
    upgrade(b"die 'half installed';", false, 1);
    upgrade(&working, true, 2);
}
