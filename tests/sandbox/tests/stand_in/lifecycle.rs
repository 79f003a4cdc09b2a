//! `up`, `env`, `kill`, `start` and `down`.

use std::fs;
use std::process::Command;

use crate::bed::{BINARY, Bed, Ran, eventually, finish, is_alive, sandbox};

#[test]
fn up_refuses_bad_flags_and_a_directory_in_use() {
    let temp = tempfile::tempdir().unwrap();
    for (flags, message) in [
        ("--node pve9:cores=2", "no node `pve9`"),
        ("--node pve1:colour=red", "cannot read `colour=red`"),
        ("--cluster main:2", "already is a cluster `main`"),
        ("--memory lots", "`lots` is not a size"),
    ] {
        sandbox("up", temp.path(), &format!("--nodes-only {flags}")).fails_with(message);
    }
    fs::write(temp.path().join("notes"), "mine").unwrap();
    sandbox("up", temp.path(), "--nodes-only").fails_with("is not empty and is not a sandbox");
    sandbox("down", temp.path(), "").fails_with("is not a sandbox");
    assert_eq!(fs::read_dir(temp.path()).unwrap().count(), 1);
}

#[test]
fn down_ends_its_own_processes_only_and_up_starts_again() {
    let (bed, other) =
        (Bed::up("--nodes 1 --plain-qm --agent-config 'a = 1'"), Bed::up("--nodes 1"));
    assert_eq!(bed.read("pve1/etc/drover/agent.toml"), "preload = false\na = 1\n");
    assert_eq!(
        sandbox("env", &bed.dir, "").succeeds(),
        format!("export DROVER_CONFIG={}\n", bed.path("drover.toml").display())
    );
    for bed in [&bed, &other] {
        bed.ok("qm create 100 --start");
    }
    bed.fault("pause create begin");
    let qm = bed.spawn("qm create 101");
    let worker = bed.paused("create begin")["worker"].to_string();
    let pids = [
        worker,
        bed.fault("hold vm 102"),
        bed.read("run/daemon.pid"),
        bed.read("pve1/var/run/qemu-server/100.pid"),
    ];
    assert!(pids.iter().all(|pid| is_alive(pid.trim())));

    sandbox("down", &bed.dir, "").succeeds();
    assert!(!finish(qm).ok && !pids.iter().any(|pid| is_alive(pid.trim())));
    assert_eq!(other.ok("qm status 100"), "status: running\n");

    sandbox("up", &bed.dir, "--nodes-only --nodes 2").fails_with("was made with other options");
    sandbox("up", &bed.dir, "--nodes-only").succeeds();
    assert!(is_alive(bed.read("run/daemon.pid").trim()));
    assert_eq!(bed.ok("qm status 100"), "status: stopped\n");
}

#[test]
fn services_are_enrolled_once_and_killed_one_at_a_time() {
    let bed = Bed::up("--nodes 2 --no-agent pve2");
    let programs = bed.path("programs");
    let mocks = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stand_in/mocks");
    Ran::from(Command::new("cp").arg("-r").arg(mocks).arg(&programs).output().unwrap()).succeeds();
    Ran::from(Command::new("cp").arg(BINARY).arg(&programs).output().unwrap()).succeeds();
    let act = |action: &str, who: &[&str]| {
        let mut command = Command::new(programs.join("drover-sandbox"));
        Ran::from(command.arg(action).arg(&bed.dir).args(who).env("MARK", action).output().unwrap())
    };
    let pid = |who: &str| bed.read(&format!("run/{who}.pid")).trim().to_owned();

    act("up", &[]).succeeds();
    assert_eq!(
        bed.read("logs/pve1.log"),
        format!("up {}\n", bed.path("pve1/usr/sbin/qm").display())
    );
    assert!(is_alive(pid("coordinator")) && pid("pve2").is_empty());

    let (agent, child) = (pid("pve1"), bed.read("pve1/child"));
    act("kill", &["pve1"]).succeeds();
    assert!(!is_alive(agent) && is_alive(child.trim()) && is_alive(pid("coordinator")));
    act("kill", &["pve1"]).fails_with("pve1 is not running");
    act("start", &["pve7"]).fails_with("no node `pve7`");
    act("start", &["pve1"]).succeeds();
    eventually("the agent ran again", || bed.read("logs/pve1.log").contains("\nstart "));
    assert_eq!(bed.read("pve1/tokens"), "secret\n");

    let pids = [pid("pve1"), pid("coordinator"), child];
    act("down", &[]).succeeds();
    assert!(!pids.iter().any(|pid| is_alive(pid.trim())));
}
