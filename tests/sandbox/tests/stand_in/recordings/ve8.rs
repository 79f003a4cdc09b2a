//! What the recordings of VE 8.4 leave unsaid: their order, and what was done between blocks.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;

use super::format::Block;
use super::{Replay, Script};

pub const SCRIPT: Script = Script {
    folder: "ve8",
    options: "--nodes 0 --lock-timeout 2s",
    order: &ORDER,
    prepare,
    reason_to_skip,
};

const ORDER: [&str; 31] = [
    "cluster-files-empty",
    "create-import-path",
    "create-import-formats",
    "create-refused",
    "manual-recipe",
    "template",
    "template-fails-exit-0",
    "clone-linked",
    "clone-full",
    "clone-linked-with-storage",
    "vmid-collision",
    "set-cloudinit",
    "cloudinit-dump",
    "set-errors",
    "resize",
    "move-disk-to-vm",
    "inventory",
    "cluster-files",
    "destroy",
    "flock-held",
    "lock-line",
    "create-bwlimit",
    "create-sigterm",
    "create-sigkill-parent",
    "create-sigkill-both",
    "clone-sigterm",
    "clone-sigkill-parent",
    "clone-sigkill-both",
    "create-fails-leaks-disk",
    "clone-windows-template",
    "destroy-protected",
];

fn reason_to_skip(scenario: &str, number: usize, block: &Block) -> Option<&'static str> {
    let starts =
        |prefixes: &[&str]| prefixes.iter().any(|prefix| block.command.starts_with(prefix));
    Some(match (scenario, number) {
        ("create-fails-leaks-disk", 0) => {
            "needs a node that lacks virt-fw-vars; its leaked disk is made by hand"
        }
        _ if starts(&["cat /root/", "cat -A /root/", "cat /etc/pve/storage.cfg"]) => {
            "shows an input, which is taken from it"
        }
        _ if starts(&["qm cloudinit dump", "qm cloudinit pending"]) => {
            "the sandbox renders no cloud-init data"
        }
        _ if starts(&["cat /etc/pve/.version"]) => {
            "the sandbox counts versions only for the files it has"
        }
        _ if starts(&["file ", "stat "]) => "asks about the recording host, not Proxmox",
        _ => return None,
    })
}

/// The lock file that another process holds, and whether it lets go while `qm` waits.
pub fn held_lock(scenario: &str, number: usize) -> Option<(String, bool)> {
    let vm = |vmid: u32| format!("/var/lock/qemu-server/lock-{vmid}.conf");
    match number {
        _ if scenario != "flock-held" => None,
        ..=5 => Some((vm(202), false)),
        6 => Some((vm(9000), false)),
        7 => Some((vm(300), false)),
        8 => Some(("/var/lock/pve-manager/pve-storage-data".to_owned(), false)),
        _ => Some((vm(202), true)),
    }
}

fn prepare(replay: &Replay, scenario: &str, number: usize, block: &Block) {
    let bed = &replay.bed;
    let write = |path: &str, content: &str| {
        let path = replay.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    };
    let shown = block.section("stdout");
    match (scenario, number) {
        ("cluster-files-empty", 0) => {
            write("/etc/pve/storage.cfg", shown);
            make_images(replay);
        }
        ("template-fails-exit-0", 1) => {
            let obstacle = write("/mnt/data/images/130/base-130-disk-1.qcow2", "");
            fs::set_permissions(obstacle, Permissions::from_mode(0o644)).unwrap();
        }
        ("set-cloudinit", 0) => {
            write("/root/keys.pub", &shown.replace("$\n", "\n"));
            write("/root/bad.pub", "not a key\n");
        }
        ("set-cloudinit", 3) => {
            write("/root/pw2", shown);
            write("/root/pw1", shown.split_inclusive('\n').next().unwrap());
        }
        ("cloudinit-dump", 0) => {
            drop(bed.ok("qm set 200 --ipconfig0 ip=192.0.2.50/24,gw=192.0.2.1"))
        }
        ("inventory", 0) => {
            bed.ok("qm set 200 --ipconfig0 ip=192.0.2.51/24,gw=192.0.2.1");
            bed.ok("pvesm alloc data 9001 vm-9001-disk-0.qcow2 528");
        }
        ("create-bwlimit", 0) => {
            let disk = format!(
                "data:0,format=qcow2,import-from={}",
                replay.path("/srv/images/big.qcow2").display()
            );
            bed.ok(&format!(
                "qm create 9002 --scsi0 {disk} --ide2 data:cloudinit --net0 virtio,bridge=vmbr0"
            ));
            bed.ok("qm template 9002");
        }
        ("create-bwlimit", 1 | 2) => drop(bed.ok("qm destroy 310")),
        _ => {}
    }
}

fn make_images(replay: &Replay) {
    let image = replay.bed.image();
    let copies = "/srv/images/cloud.qcow2 /srv/images/cloud.img /srv/images/cloud.raw /srv/images/big.qcow2 \
        /var/lib/vz/import/cloud.qcow2 /var/lib/vz/import/cloud.raw /var/lib/vz/template/iso/cloud.img";
    fs::create_dir_all(replay.path("/srv/images")).unwrap();
    for copy in copies.split(' ') {
        fs::copy(&image, replay.path(copy)).unwrap();
    }
    // To qemu-img an archive is raw bytes, so only its length matters.
    File::create(replay.path("/srv/images/cloud.qcow2.xz")).unwrap().set_len(8194 << 10).unwrap();
    let overlay = replay.path("/srv/images/overlay.qcow2");
    replay.bed.ok(&format!("qemu-img create -f qcow2 -b {image} -F qcow2 {}", overlay.display()));
}
