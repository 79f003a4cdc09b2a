//! The cluster that every sequence begins with: two nodes, a neighbour on each, templates and images.

use std::fs;
use std::sync::atomic::{AtomicU32, Ordering};

use drover_e2e::Bed;

use crate::scene::NODES;

/// A guest whose first sector is all this does not boot.
const BROKEN: u8 = 0xDD;

/// Each template's name, first byte, boot disk and further disks.
const TEMPLATES: [(&str, u8, &str, &[&str]); 6] = [
    ("plain", 1, "scsi0", &[]),
    ("twin", 2, "scsi0", &[]),
    ("two-disks", 3, "scsi0", &["scsi1"]),
    ("uefi", 4, "scsi0", &["efidisk0", "tpmstate0"]),
    ("virtio", 5, "virtio0", &[]),
    ("broken", BROKEN, "scsi0", &[]),
];

/// The VM on a node that is not drover's.
pub fn neighbour(node: &str) -> u32 {
    if node == NODES[0] { 500 } else { 501 }
}

/// One that no other sequence uses at the same time.
pub fn subnet() -> String {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    format!(
        "127.{}.{}",
        128 + std::process::id() % 127,
        TAKEN.fetch_add(1, Ordering::Relaxed) % 256
    )
}

pub fn bed() -> Bed {
    let settings = ["retries = 1", "lock_timeout = '1500ms'"].map(|line| ["--agent-config", line]);
    // The third node only keeps the quorum when another is lost.
    let options = ["--nodes", "3", "--no-agent", "pve3", "--lock-timeout", "200ms", "--plain-qm"];
    let bed = Bed::up(&[&options, settings.as_flattened()].concat());

    if !*crate::plan::IN_PROSE {
        bed.without_coordinator(|| {
            bed.add_settings("[hooks.pass]\ncommand = ['/bin/true']\nfleets = ['f']")
        });
    }

    // Each further block storage would cost a `pvesm` at every plan.
    let storages = fs::canonicalize(bed.on(NODES[0], "etc/pve/storage.cfg")).unwrap();
    let text = fs::read_to_string(&storages).unwrap();
    let used =
        text.split("\n\n").filter(|it| !it.starts_with("zfspool:") && !it.starts_with("lvm:"));
    fs::rename(bed.write("storage.cfg", Vec::from_iter(used).join("\n\n")), storages).unwrap();

    let disk = |path: std::path::PathBuf, first: u8| {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, [first; 512]).unwrap();
        let bytes = if path.starts_with(bed.dir()) { 4 << 20 } else { 1 << 16 };
        fs::File::options().write(true).open(path).unwrap().set_len(bytes).unwrap();
    };
    disk(bed.path("image.raw"), 6);
    disk(bed.path("broken-image.raw"), BROKEN);

    let mut configs = Vec::new();
    for (vmid, (name, first, boot, more)) in (9000..).zip(TEMPLATES) {
        let mut config = format!("boot: order={boot}\nname: {name}\ntemplate: 1\n");
        for (number, key) in [boot].iter().chain(more).enumerate() {
            disk(bed.on(NODES[0], format!("dev/pve/base-{vmid}-disk-{number}")), first);
            config += &format!("{key}: local-lvm:base-{vmid}-disk-{number},size=4M\n");
        }
        config += if more.contains(&"efidisk0") { "bios: ovmf\n" } else { "" };
        configs.push((NODES[0], vmid, config));
    }
    for (node, vmid) in NODES.map(|node| (node, neighbour(node))) {
        disk(bed.on(node, format!("dev/pve/vm-{vmid}-disk-0")), 7);
        disk(bed.on(node, format!("mnt/pve/nfs/images/{vmid}/vm-{vmid}-disk-0.raw")), 8);
        let config = format!(
            "name: theirs\nscsi0: local-lvm:vm-{vmid}-disk-0,size=4M\n\
             scsi1: nfs:{vmid}/vm-{vmid}-disk-0.raw,size=4M\n"
        );
        configs.push((node, vmid, config));
    }
    for (node, vmid, config) in &configs {
        fs::write(bed.config_path(node, *vmid), config).unwrap();
    }
    drover_e2e::eventually("the guests in .vmlist", || {
        let list = fs::read_to_string(bed.on(NODES[0], "etc/pve/.vmlist")).ok()?;
        configs.iter().all(|(_, vmid, _)| list.contains(&format!("\"{vmid}\""))).then_some(())
    });
    bed
}
