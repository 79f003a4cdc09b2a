//! From nothing to nodes that have joined, with stand-ins for `systemctl` and `ssh`.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;

use drover_e2e::{Bed, Ran, binary};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::trust::joins;

/// Knows both units, and starts the coordinator's.
const SYSTEMCTL: &str = r#"
[ "$1" != show ] || exec echo loaded
echo "$* $(stat -c %u /var/lib/drover/ca.key)" >>systemctl.log
[ "$3" = drover.service ] && [ ! -e pid ] || exit 0
drover serve >serve.log 2>&1 &
echo $! >pid
"#;

/// Runs the command here, on the files of the node that it names.
const SSH: &str = r#"
echo "$*" >>ssh.log
while [ "$1" != drover-agent ]; do
  case $1 in HostKeyAlias=*) node=${1#*=} ;; esac
  shift
done
[ ! -e "$node.bare" ] || exit 127
exec "$@" --root "sandbox/$node"
"#;

/// A shell in the test's folder that finds drover's programs and the stand-ins.
fn shell(bed: &Bed, line: &str) -> Ran {
    fs::create_dir_all(bed.path("bin")).unwrap();
    for (name, script) in [("bin/systemctl", SYSTEMCTL), ("bin/ssh", SSH)] {
        let path = bed.write(name, format!("#!/bin/sh{script}"));
        fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
    }
    let programs = binary("drover").with_file_name("");
    let path = format!("{}:{}:/usr/bin:/bin", bed.path("bin").display(), programs.display());
    let mut command = Command::new("sh");
    command.args(["-c", line]).current_dir(bed.path("")).env("PATH", path);
    Ran::of(command.env("DROVER_CONFIG", "own.toml"))
}

fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

#[test]
fn one_pasted_line_enrols_a_cluster_and_no_other() {
    let bare = ["--no-agent", "pve1", "--no-agent", "pve2", "--no-agent", "pve3"];
    let bed = Bed::up(&[&["--nodes", "3"], &bare[..]].concat());
    let made = bed.drover(&["token", "--cluster", "--json"]).ok().json();
    let token = made["token"].as_str().unwrap();
    let line = format!("{} --root sandbox/pve1", made["command"].as_str().unwrap());

    bed.write("pve3.bare", "");
    shell(&bed, &line).exits(1).says("pve3: drover-agent is not installed").says("pve2: Joined as");
    fs::remove_file(bed.path("pve3.bare")).unwrap();
    shell(&bed, &line).ok().says("pve2: Already joined").says("pve3: Joined as");
    assert_eq!(bed.drover(&["nodes", "--json"]).json()["nodes"].as_array().unwrap().len(), 3);
    assert!(!fs::read_to_string(bed.path("ssh.log")).unwrap().contains(token));
    assert!(!bed.path("systemctl.log").exists());

    let elsewhere = format!("drover-agent join {token} --root sandbox/pve1 --cluster west");
    shell(&bed, &elsewhere).exits(1).says("this token is for cluster");
    bed.drover(&["node", "remove", "pve2"]).ok();
    joins(&bed, "pve2", token).exits(1).says("withdrawn");
}

#[test]
fn init_local_can_be_run_again_after_failing_half_way() {
    let bed = Bed::up(&["--nodes", "1", "--no-agent", "pve1"]);
    let init = format!("drover init --dir own --listen {}", free_address());
    let local = |root: &str| shell(&bed, &format!("{init} --local --root {root}"));
    local("nowhere").exits(1).says("does not look like a running Proxmox VE node");
    let ca = fs::read(bed.path("own/ca.pem")).unwrap();
    // As if it had been killed before its last write.
    fs::remove_file(bed.path("own/coordinator.toml")).unwrap();
    local("sandbox/pve1")
        .ok()
        .says("Joined as")
        .says("drover serve --dir own")
        .says("drover-agent run");
    local("sandbox/pve1").ok().says("Found a coordinator").says("Already joined");
    assert_eq!(fs::read(bed.path("own/ca.pem")).unwrap(), ca);
    assert!(!bed.path("systemctl.log").exists());

    shell(&bed, &init).exits(1).says("already holds a coordinator");
    let with_another = format!("{init} --local --root sandbox/pve1 --config sandbox/drover.toml");
    shell(&bed, &with_another).exits(1).says("already holds an operator's key");
}

/// Ends the coordinator that the stand-in has started.
struct Unit<'a>(&'a Bed);

impl Drop for Unit<'_> {
    fn drop(&mut self) {
        if let Ok(pid) = fs::read_to_string(self.0.path("pid")) {
            _ = kill(Pid::from_raw(pid.trim().parse().unwrap()), Signal::SIGKILL);
        }
    }
}

#[test]
#[ignore = "needs root and a mount namespace"]
fn as_root_with_the_usual_folders_init_local_starts_both_units() {
    let bed = Bed::up(&["--nodes", "1", "--no-agent", "pve1"]);
    let _unit = Unit(&bed);
    shell(&bed, "mkdir -p lib etc/pve && cp sandbox/pve1/etc/pve/.members etc/pve").ok();
    bed.write("etc/passwd", "drover:x:4242:4242::/var/lib/drover:/bin/false\n");
    let mounts = "mount --bind lib /var/lib && mount --bind etc /etc";
    let init = format!("drover init --local --listen {}", free_address());
    let run = |more: &str| shell(&bed, &format!("unshare -m sh -c '{mounts} && {init} {more}'"));

    run("--no-start").ok().says("systemctl enable --now drover\n").says("--now drover-agent");
    assert!(!bed.path("systemctl.log").exists());
    for entry in fs::read_dir(bed.path("lib/drover")).unwrap() {
        assert_eq!(entry.as_ref().unwrap().metadata().unwrap().uid(), 4242, "{entry:?}");
    }
    shell(&bed, "rm -r lib/* own.toml").ok();
    run("").ok().says("Joined as").says("1. drover apply");
    assert_eq!(
        fs::read_to_string(bed.path("systemctl.log")).unwrap(),
        "enable --now drover.service 4242\nenable --now drover-agent.service 4242\n"
    );
}
