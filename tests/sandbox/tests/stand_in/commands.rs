//! Options, configs and tasks.

use std::io::Write;
use std::process::Stdio;

use crate::bed::{Bed, finish, words};

#[test]
fn bad_options_are_refused_and_change_nothing() {
    let bed = Bed::up("--nodes 1");
    bed.ok("qm create 100 --memory 1024");
    let before = bed.config(100);
    for (options, message) in [
        ("--flavour mint", "Unknown option: flavour"),
        ("--c 1", "Option c is ambiguous"),
        ("--cores", "Option cores requires an argument"),
        ("--cores two", "cores: type check ('integer') failed - got 'two'"),
        ("--net32 virtio", "Unknown option: net32"),
        ("--net0 bridge=vmbr0", "net0.model: property is missing"),
        ("--net0 virtio,tag=5000", "net0.tag: value must have a maximum value of 4094"),
        ("--net0 virtio=01:00:00:00:00:01", "valid unicast MAC address"),
        ("--virtio0 local:1,ssd=1", "virtio0.ssd: property is not defined in schema"),
        ("--scsi0 local:1,ssd=1,ssd=0", "duplicate key"),
        ("--ipconfig0 gw=192.0.2.1", "'gw' requires this property"),
        ("--cpu Pentium9", "Built-in cputype 'Pentium9' is not defined"),
        ("--bios uefi", "does not have a value in the enumeration 'seabios, ovmf'"),
        ("--balloon 2048", "balloon value too large"),
        ("--boot order=scsi4", "device 'scsi4' does not exist"),
        ("--delete flavour", "unknown option 'flavour'"),
        ("--ciuser 'a\nb'", "line feed"),
        ("--cores 2 --digest 12", "checksum mismatch"),
        ("spare", "too many arguments"),
    ] {
        bed.run(&format!("qm set 100 {options}")).fails_with(message);
        assert_eq!(bed.config(100), before, "{options}");
    }
}

#[test]
fn a_password_on_stdin_is_hashed_except_for_windows() {
    let bed = Bed::up("--nodes 1");
    for (vmid, ostype, stored) in
        [(100, "l26", "cipassword: $5$"), (101, "win11", "cipassword: open sesame\n")]
    {
        bed.ok(&format!("qm create {vmid} --ostype {ostype}"));
        let mut set =
            bed.command("pve1", &words(&format!("qm set {vmid} --cipassword --ciuser ops")));
        let mut child = set.stdin(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(b"open sesame\nopen sesame\n").unwrap();
        finish(child).succeeds();
        assert!(bed.config(vmid).contains(stored), "{}", bed.config(vmid));
    }
    assert!(!bed.read("pve1/var/log/calls.jsonl").contains("sesame"));
}

#[test]
fn a_running_vm_takes_some_changes_and_keeps_the_rest_pending() {
    let bed = Bed::up("--nodes 1");
    bed.ok("qm create 100 --cores 1 --memory 512 --sata0 local-lvm:1");
    bed.ok("qm start 100");
    bed.ok("qm set 100 --cores 2 --memory 1024 --tags 'B;a' --scsi1 local-lvm:1 --delete sata0");
    bed.ok("qm set 100 --revert memory");
    let config = bed.config(100);
    let (main, pending) = config.split_once("\n[PENDING]\n").unwrap();
    for line in ["cores: 1\n", "tags: a;b\n", "scsi1: local-lvm:vm-100-disk-1,size=1G\n", "sata0: "]
    {
        assert!(main.contains(line), "{line} in {config}");
    }
    assert_eq!(pending, "boot:  \ncores: 2\ndelete: sata0\n");

    bed.ok("qm reboot 100");
    let config = bed.config(100);
    assert!(
        config.contains("cores: 2\nmemory: 512\n")
            && config.contains("unused0: local-lvm:vm-100-disk-0\n"),
        "{config}"
    );
    assert!(!config.contains("PENDING"));
    bed.ok("qm set 100 --delete unused0");
    assert_eq!(bed.volumes("pve1", "local-lvm"), ["local-lvm:vm-100-disk-1"]);
}

#[test]
fn a_task_is_named_after_its_worker() {
    let bed = Bed::up("--nodes 1");
    bed.fault("pause create begin");
    let qm = bed.spawn("qm create 100");
    let pids = bed.paused("create begin");
    let worker = pids["worker"].as_u64().unwrap();
    let stat = std::fs::read_to_string(format!("/proc/{worker}/stat")).unwrap();
    let fields: Vec<&str> = stat.rsplit_once(") ").unwrap().1.split(' ').collect();
    assert_eq!(fields[1], qm.id().to_string(), "the worker is qm's child");
    assert_eq!(fields[3], worker.to_string(), "the worker leads a session");
    let start = format!("UPID:pve1:{worker:08X}:{:08X}:", fields[19].parse::<u64>().unwrap());
    let title = std::fs::read_to_string(format!("/proc/{worker}/cmdline")).unwrap();
    assert!(title.starts_with(&format!("task {start}")), "{title:?}");

    bed.fault("resume create begin");
    finish(qm).succeeds();
    let index = bed.read("pve1/var/log/pve/tasks/index");
    assert!(
        index.starts_with(&start)
            && index.contains(":qmcreate:100:root@pam: ")
            && index.ends_with(" OK\n"),
        "{index}"
    );
}

#[test]
fn parallel_clones_all_finish_and_are_all_indexed() {
    let bed = Bed::up("--nodes 1");
    bed.template("local-lvm", "");
    let clones: Vec<_> =
        (100..116).map(|vmid| bed.spawn(&format!("qm clone 9000 {vmid}"))).collect();
    for clone in clones {
        finish(clone).succeeds();
    }
    assert_eq!(bed.json("pve1/etc/pve/.vmlist")["ids"].as_object().unwrap().len(), 17);
    assert_eq!(
        bed.read("pve1/var/log/pve/tasks/index")
            .lines()
            .filter(|line| line.ends_with(" OK"))
            .count(),
        18
    );
}

#[test]
fn the_perl_modules_hand_over_and_the_call_log_says_so() {
    let bed = Bed::up("--nodes 2");
    bed.on("pve2", "perl -MPVE::CLI::qm -e 'PVE::CLI::qm->run_cli_handler' create 100").succeeds();
    bed.on("pve2", "perl -MPVE::CLI::pvesm -e 'PVE::CLI::pvesm->run_cli_handler' list none")
        .fails_with("does not exist");
    bed.on("pve2", "qm status 100").succeeds();
    let log = bed.read("pve2/var/log/calls.jsonl");
    let calls = log.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let seen: Vec<String> =
        calls.map(|call| format!("{} {}", call["argv"], call["preloaded"])).collect();
    assert_eq!(
        seen,
        [
            r#"["qm","create","100"] true"#,
            r#"["pvesm","list","none"] true"#,
            r#"["qm","status","100"] false"#
        ]
    );
}
