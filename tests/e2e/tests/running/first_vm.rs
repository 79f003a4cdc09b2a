//! `run` and `ssh`, with a stand-in for OpenSSH that prints its arguments.

use std::process::Command;

use crate::*;

#[test]
fn run_makes_a_vm_with_the_user_s_key_and_logs_in_and_never_touches_a_fleet_that_exists() {
    let bed = Bed::up(&["--nodes", "1"]);
    bed.image("my disk: #1.qcow2", 64);
    script(&bed, "ssh", "#!/bin/sh\nprintf '[%s]' \"$@\"\nexit 7\n");
    let at_home = |args: &[&str]| {
        Ran::of(bed.drover_command(args).env("HOME", bed.path("")).env("PATH", bed.path("")))
    };
    let run = |more: &[&str]| at_home(&[&["run", "./my disk: #1.qcow2", "--yes"], more].concat());
    run(&[]).exits(2).says("ssh-keygen");
    fs::create_dir(bed.path(".ssh")).unwrap();
    Ran::of(
        Command::new("ssh-keygen")
            .args(["-qt", "ed25519", "-N", "", "-f"])
            .arg(bed.path(".ssh/id_ed25519")),
    )
    .ok();
    run(&["--memory", "lots"]).exits(2).says("lots");
    run(&["--ssh-key", ".ssh/id_ed25519"]).exits(2).says("private key");

    let ran = run(&["--name", "try", "--memory", "4G", "--expires", "4h", "--ssh"])
        .exits(7)
        .says("in 4h");
    let vm = bed.status().remove(0);
    assert!(ran.stdout.ends_with(&format!("[--][drover@{}]", vm.ips[0])), "{}", ran.stdout);
    let config = bed.guest(vm.vmid);
    assert_eq!([config.get("name"), config.get("memory")], [Some("try"), Some("4096")]);
    assert!(config.get("sshkeys").unwrap().starts_with("ssh-ed25519"));
    run(&["--name", "try"]).exits(2).says("fleet try exists");
    assert_eq!(bed.guest(vm.vmid), config);

    let other =
        run(&["--ip", "192.0.2.50/24", "--gateway", "192.0.2.1", "--user", "ops", "--json"])
            .ok()
            .vms()
            .remove(0);
    at_home(&["ssh", &other.name, "--", "echo", "-n", "a b"])
        .exits(7)
        .says("[--][ops@192.0.2.50][echo][-n][a b]");
    at_home(&["ssh", "*"]).exits(2).says("has 2 VMs");
    drover(&bed, "stop try --yes").ok();
    at_home(&["ssh", "try"]).exits(1).says("drover start try/try");
}
