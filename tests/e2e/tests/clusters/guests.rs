//! Settings that Proxmox takes otherwise than one would think.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use drover_e2e::Bed;

use crate::from_image;
use crate::scene::*;

#[test]
fn a_new_mac_or_mtu_brings_the_restart_that_the_plan_promises() {
    let bed = Bed::up(&["--nodes", "1"]);
    let file = |mac: &str, mtu: u32| {
        let group =
            format!("web: {{ networks: [lan], overrides: {{ web-1: {{ mac: '{mac}' }} }} }}");
        from_image(&bed, &group)
            + &format!("networks: {{ lan: {{ bridge: vmbr0, mtu: {mtu} }} }}\n")
    };
    bed.apply(&file("BC:24:11:00:00:01", 1500), &[]).ok();
    for changed in [file("BC:24:11:00:00:02", 1500), file("BC:24:11:00:00:02", 1400)] {
        let before = bed.process_of(700);
        bed.apply(&changed, &[]).exits(5);
        assert_eq!(bed.apply(&changed, &["--allow", "restart"]).ok().vms()[0].phase, "Ready");
        assert_ne!(bed.process_of(700), before);
        bed.plan(&changed, &["--check"]).ok();
    }
}

#[test]
fn a_restart_lets_proxmox_clean_up_before_it_starts_the_vm() {
    let bed = built(&[]);
    // What qmeventd would start, played by a program that ends with its input.
    let qm = bed.on("pve1", "usr/sbin/qm");
    let program = bed.dir().join("qm");
    std::os::unix::fs::symlink("/bin/cat", &program).unwrap();
    let mut cat = Command::new(program);
    cat.arg0(qm).args(["cleanup", "700", "-"]);
    let mut cleanup = cat.stdin(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    bed.apply(&fleet("cores: 3"), &["--allow", "restart", "--detach"]).ok();
    bed.await_vm("web-1", |vm| detail(vm).contains("Proxmox is cleaning up"));
    assert_eq!((calls(&bed, "shutdown").len(), calls(&bed, "start").len()), (1, 1));
    cleanup.wait().unwrap();
    drover(&bed, "watch f").ok().says("1 ready");
    assert_eq!(calls(&bed, "start").len(), 2);
}

#[test]
fn an_image_that_becomes_windows_gets_its_password_unhashed() {
    let bed = Bed::up(&["--nodes", "1"]);
    let group = "web: { options: { ostype: win11 }, cloud_init: { user: a, password: Sesame-1 } }";
    let file = from_image(&bed, group);
    assert_eq!(bed.apply(&file, &[]).ok().vms()[0].phase, "Ready");
    assert_eq!(bed.guest(700).get("cipassword"), Some("Sesame-1"));
    bed.plan(&file, &["--check"]).ok();
}

#[test]
fn a_pool_is_joined_as_proxmox_8_0_takes_it() {
    use std::os::unix::fs::PermissionsExt;
    let bed = one_node(&[]);
    let program = bed.on("pve1", "usr/bin/pveversion");
    std::fs::write(&program, "#!/bin/sh\necho 'pve-manager/8.0.4/0 (running kernel: 6.2)'\n")
        .unwrap();
    std::fs::set_permissions(&program, std::fs::Permissions::from_mode(0o755)).unwrap();
    std::fs::rename(program, bed.on("pve1", "usr/sbin/pveversion")).unwrap();
    // The agent asks for the version only once.
    for verb in ["kill", "start"] {
        bed.sandbox(verb, &["pve1"]).ok();
    }
    bed.await_agents();
    admin(&bed, "pvesh create /pools --poolid lab");
    bed.apply(&fleet("pool: lab"), &[]).ok();
    assert_eq!(calls(&bed, "/pools/lab").len(), 1);
    bed.plan(&fleet("pool: lab"), &["--check"]).ok();
}
