//! Adopt, plan, release: the VM is as it was.
//!
//! "As it was" means the same notes, the same lines in every section, the same volumes and the same process.
//! Only the order of lines may differ, because Proxmox sorts the keys whenever it writes a config.

use std::collections::BTreeMap;
use std::fs;

use drover_e2e::{Bed, shared};

use crate::by_hand;

/// Section by section: the notes in their order, then the settings sorted.
fn content(config: &str) -> BTreeMap<&str, Vec<&str>> {
    let (mut sections, mut section) = (BTreeMap::<_, Vec<_>>::new(), "");
    for line in config.lines().filter(|line| !line.is_empty()) {
        if line.starts_with('[') {
            section = line;
        }
        sections.entry(section).or_default().push(line);
    }
    for lines in sections.values_mut() {
        lines.sort_by_key(|line| (!line.starts_with('#')).then_some(*line));
    }
    sections
}

/// Each is a VM's node, VMID and config. Those in `running` are started.
fn round_trip(bed: &Bed, vms: &[(&str, u32, String)], running: &[u32]) {
    for (node, vmid, config) in vms {
        // Some have no name, and some the same.
        let others = config.lines().filter(|line| !line.starts_with("name:"));
        let config = format!("name: vm{vmid}\n{}\n", Vec::from_iter(others).join("\n"));
        bed.place(node, *vmid, &config);
        if running.contains(vmid) {
            bed.qm(node, &["start", &vmid.to_string()]).ok();
            // Starting has applied what was pending.
            bed.place(node, *vmid, &config);
        }
    }
    let processes = || Vec::from_iter(running.iter().map(|vmid| bed.process_of(*vmid).unwrap()));
    let (configs, pids, volumes) = (bed.guests(), processes(), bed.volumes());

    let file = bed.drover(&["adopt", "--fleet", "old", "--name", "*", "--yes"]).ok().stdout;
    let status = bed.status();
    assert_eq!(status.len(), vms.len());
    for vm in status {
        assert_eq!(
            vm.phase,
            if running.contains(&vm.vmid) { "Ready" } else { "Stopped" },
            "{vm:?}"
        );
        let (now, before) = (bed.guest(vm.vmid), &configs[&vm.vmid]);
        assert!(now.text.contains("fleet=old"), "{}", now.text);
        assert_eq!(now.values(), before.values());
    }
    bed.plan(&file, &["--check"]).ok();

    bed.drover(&["release", "old", "--yes"]).ok();
    assert!(bed.status().is_empty());
    for (vmid, before) in &configs {
        assert_eq!(content(&bed.guest(*vmid).text), content(&before.text));
    }
    assert_eq!((processes(), bed.volumes()), (pids, volumes));
}

#[test]
fn vms_made_by_hand_come_back_unchanged() {
    let bed = Bed::up(&["--nodes", "2"]);
    let notes = "## Notes%3A caf%C3%A9\n#\n#  indented, and 100%25 sure\n";
    let snapshot =
        "parent: old\n\n[old]\n#before the upgrade\ncores: 1\nmemory: 512\nsnaptime: 1700000000\n";
    let cloud = "agent: 1\nciuser: ops\nide2: local-lvm:vm-103-cloudinit,media=cdrom\n\
                 ipconfig0: ip=192.0.2.3/24\nnet0: virtio=BC:24:11:00:01:03,bridge=vmbr0\n";
    let vms = [
        ("pve1", 100, by_hand(100, "a", "onboot: 1\nsockets: 2\ntags: b;a\n")),
        ("pve2", 101, notes.to_owned() + &by_hand(101, "a", "protection: 1\n")),
        ("pve1", 102, by_hand(102, "a", snapshot)),
        ("pve2", 103, by_hand(103, "a", cloud)),
        ("pve1", 106, by_hand(106, "a", "\n[PENDING]\ncores: 4\n")),
        ("pve1", 104, "memory: 512\n".into()),
        ("pve1", 105, by_hand(105, "a", "").replace("size=8G", "size=1234567K")),
    ];
    round_trip(&bed, &vms, &[100, 101, 103, 106]);
}

#[test]
#[ignore = "needs ../shared"]
fn shared_data_configs_come_back_unchanged() {
    let folder = shared("vm-configs");
    let mut paths = Vec::from_iter(fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()));
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "conf"));
    paths.sort();
    let configs = paths.iter().map(|path| fs::read_to_string(path).unwrap()).filter(|text| {
        let mut current = text.lines().take_while(|line| !line.starts_with('['));
        !current.any(|line| line == "template: 1" || line.starts_with("lock:"))
    });
    let vms = Vec::from_iter(configs.zip(5000..).map(|(text, vmid)| ("pve1", vmid, text)));
    assert!(!vms.is_empty());
    // Only a VM that runs keeps changes pending.
    let running = vms.iter().filter(|vm| vm.2.contains("[PENDING]")).map(|vm| vm.1);
    round_trip(&Bed::up(&["--nodes", "1"]), &vms, &Vec::from_iter(running));
}
