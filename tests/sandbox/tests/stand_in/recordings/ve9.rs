//! What the recordings of VE 9 leave unsaid: their order, and what was done between blocks.

use std::fs;
use std::os::unix::fs::FileExt;

use super::format::Block;
use super::{Replay, Script};

pub const CLUSTER: Script = Script {
    folder: "ve9-cluster",
    options: "--nodes 3 --pve 9 --lock-timeout 1s",
    order: &[
        "templates",
        "migrate-stopped",
        "migrate-template",
        "clone-target",
        "cluster-files",
        "destroy",
        "no-quorum",
        "migrate-interrupted",
        "migrate-refused-formats",
    ],
    prepare,
    reason_to_skip,
};

pub const LVM_THIN: Script = Script {
    folder: "ve9-lvmthin",
    options: "--nodes 0 --pve 9",
    order: &[
        "lvmthin-create-import",
        "lvmthin-template",
        "lvmthin-clone",
        "lvmthin-resize",
        "lvmthin-inventory",
        "lvmthin-destroy",
    ],
    prepare,
    reason_to_skip,
};

const CLUSTER_STORAGES: &str = "\
dir: local\n\tpath /var/lib/vz\n\tcontent iso,images\n
dir: data\n\tpath /mnt/data\n\tcontent images\n
dir: shared\n\tpath /mnt/shared\n\tcontent images,snippets\n\tshared 1\n
btrfs: btr\n\tpath /mnt/btr\n\tcontent images\n";
const CHAIN: &str =
    "\ndir: chain\n\tpath /mnt/data/chain\n\tcontent images\n\tsnapshot-as-volume-chain 1\n";
const LVM_STORAGES: &str = "\
dir: local\n\tpath /var/lib/vz\n\tcontent iso\n
lvmthin: local-lvm\n\tthinpool data\n\tvgname pve\n\tcontent images\n
lvm: thick\n\tvgname thick\n\tcontent images\n";

fn reason_to_skip(_: &str, _: usize, block: &Block) -> Option<&'static str> {
    let starts = |prefixes: &[&str]| prefixes.iter().any(|it| block.command.starts_with(it));
    Some(match () {
        () if starts(&["lvs "]) => "the sandbox's `lvs` answers only the agent's call",
        () if starts(&["cat /etc/pve/storage.cfg"]) => "shows an input",
        () if starts(&["cat /etc/pve/.version", "cat /etc/pve/.rrd", "cat /etc/pve/.members"]) => {
            "shows the recording cluster's own names, counters and sizes"
        }
        () if starts(&["pvesm free"]) => "its task was not recorded",
        () if starts(&["pveversion"]) => "the sandbox names one release of each series",
        () => return None,
    })
}

fn prepare(replay: &Replay, scenario: &str, number: usize, block: &Block) {
    let (bed, storages) = (&replay.bed, replay.path("/etc/pve/storage.cfg"));
    match (scenario, number) {
        ("templates", 0) => {
            fs::write(storages, CLUSTER_STORAGES).unwrap();
            make_image(replay, "/root/disk.qcow2", 64);
        }
        ("no-quorum", 0) => {
            fs::write(storages, [CLUSTER_STORAGES, CHAIN].concat()).unwrap();
            bed.ok("pvesh create /pools --poolid p1");
            let disks = "--scsi0 btr:1 --ide2 btr:cloudinit,format=raw --boot order=scsi0;ide2";
            let labels = "--name legacy-1 --description hello --tags z --memory 64";
            bed.on("pve2", &format!("qm create 150 {disks} {labels}")).succeeds();
            // The recorded VM was a clone, whose cloud-init drive has a size.
            let config = bed.path("pve2/etc/pve/qemu-server/150.conf");
            let text = fs::read_to_string(&config).unwrap();
            fs::write(config, text.replace("media=cdrom", "media=cdrom,size=4M")).unwrap();
            bed.fault("quorum lost");
        }
        ("migrate-interrupted", 0) => drop(bed.fault("quorum back")),
        ("migrate-interrupted", 5) => drop(bed.on("pve2", &block.command).succeeds()),
        ("lvmthin-create-import", 0) => {
            fs::write(storages, LVM_STORAGES).unwrap();
            make_image(replay, "/srv/images/odd.qcow2", 102);
        }
        _ => {}
    }
}

fn make_image(replay: &Replay, path: &str, mib: u64) {
    let (raw, image) = (replay.bed.path("image.raw"), replay.path(path));
    let file = fs::File::create(&raw).unwrap();
    file.set_len(mib << 20).unwrap();
    file.write_all_at(&vec![7; 4 << 20], 0).unwrap();
    fs::create_dir_all(image.parent().unwrap()).unwrap();
    replay.bed.ok(&format!("qemu-img convert -O qcow2 {} {}", raw.display(), image.display()));
}
