//! Users' text arrives as typed, and their passwords nowhere else.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use drover_e2e::Bed;

use crate::fleet;

const WINDOWS: &str =
    "name: win\nostype: win11\nide0: local-lvm:base-9000-disk-0,size=1G\ntemplate: 1\n";

fn files_holding(dir: &Path, text: &str) -> Vec<PathBuf> {
    let holds = |bytes: Vec<u8>| bytes.windows(text.len()).any(|part| part == text.as_bytes());
    let mut found = Vec::new();
    for entry in fs::read_dir(dir).unwrap().flatten() {
        // Links lead to what is seen anyway, and large files are disks.
        match entry.metadata() {
            Ok(file) if file.is_dir() => found.extend(files_holding(&entry.path(), text)),
            Ok(file) if file.is_file() && file.len() < 1 << 23 => {
                found.extend(fs::read(entry.path()).is_ok_and(holds).then(|| entry.path()));
            }
            _ => {}
        }
    }
    found
}

#[test]
fn a_password_rests_only_in_private_secret_files() {
    let bed = Bed::up(&["--nodes", "1"]);
    bed.image("a.qcow2", 64);
    bed.place("pve1", 9000, WINDOWS);
    let file = fleet(
        "lin: { vmid: 500, image: ./a.qcow2, cloud_init: { password: hunter-linux } }
  win: { vmid: 501, template: win, cloud_init: { password: hunter-windows } }",
    );
    let runs = [
        bed.plan(&file, &[]),
        bed.apply(&file, &[]),
        bed.drover(&["status", "--json"]),
        bed.drover(&["explain", "win-1", "--json"]),
        bed.drover(&["logs", "win-1", "--json"]),
    ];
    for ran in runs.map(drover_e2e::Ran::ok) {
        assert!(!(ran.stdout + &ran.stderr).contains("hunter"));
    }
    assert!(bed.guest(500).get("cipassword").unwrap().starts_with("$6$"));
    // Cloudbase-Init takes no hash, so Proxmox keeps this one as typed.
    assert_eq!(bed.guest(501).get("cipassword"), Some("hunter-windows"));

    // The folder holds the logs, the store, the journal and every command's arguments.
    let mut holders = files_holding(&bed.dir(), "hunter");
    holders.retain(|path| !path.ends_with("501.conf"));
    assert_eq!(holders.len(), 4, "{holders:?}");
    for path in holders {
        assert!(path.parent().unwrap().ends_with("secrets"), "{}", path.display());
        assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o777, 0o600);
    }
}

#[test]
fn text_beyond_ascii_survives_an_agent_without_a_locale() {
    for options in [&["--nodes", "1"][..], &["--nodes", "1", "--plain-qm"]] {
        let bed = Bed::up(options);
        bed.place("pve1", 9000, WINDOWS);
        let file = fleet(
            "a: { vmid: 500, template: win, description: --é 日, cloud_init: { password: Grüße } }
  b: { vmid: 501, template: win, cloud_init: { password: 日本 } }",
        );
        let vms = bed.apply(&file, &[]).exits(1).vms();
        assert_eq!(vms[0].phase, "Ready");
        assert!(bed.guest(500).text.starts_with("#--%C3%A9 %E6%97%A5\n"));
        let stored = fs::read(bed.config_path("pve1", 500)).unwrap();
        assert!(stored.split(|byte| *byte == b'\n').any(|it| it == b"cipassword: Gr\xfc\xdfe"));

        assert_eq!(vms[1].reason.as_deref(), Some("InvalidConfiguration"));
        assert!(vms[1].message.as_ref().unwrap().contains("beyond Latin-1"));
    }
}
