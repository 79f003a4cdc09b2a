//! One node with fleet `f`, and fingerprints by which a disk's content is found again.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use drover_e2e::{Bed, Ran, Vm, eventually};

/// The VMID of `web-1`.
pub const VM: u32 = 100;
/// What a guest has written to a disk.
pub const DATA: u8 = 7;
/// The first sectors of `old.qcow2` and `new.qcow2`.
pub const OLD: u8 = 1;
pub const NEW: u8 = 2;
/// The sandbox's guests do not come up on a disk that begins with this, as `broken.qcow2` does.
pub const BROKEN: u8 = 0xdd;

pub const KEPT_DISK: &str = "data_disks: [{ name: data, size: 1G, keep: true }]";
pub const PLAIN_DISK: &str = "data_disks: [{ name: data, size: 1G }]";

const COORDINATOR: &str = "sandbox/coordinator";

/// One node whose agent gives up at the first failure, and the three images.
pub fn one_node() -> Bed {
    with_images(Bed::up(&["--nodes", "1", "--agent-config", "retries = 0"]))
}

pub fn with_images(bed: Bed) -> Bed {
    for (name, byte) in [("old", OLD), ("new", NEW), ("broken", BROKEN)] {
        let image = bed.image(&format!("{name}.qcow2"), 4);
        assert!(qemu_io(&image, &format!("write -P {byte} 0 512")));
    }
    bed
}

/// One node on which [`fleet`] has been applied.
pub fn built(keys: &str) -> Bed {
    let bed = one_node();
    bed.apply(&fleet(keys), &[]).ok();
    bed
}

/// Group `web`, made from `old.qcow2`, with these further keys.
pub fn fleet(keys: &str) -> String {
    format!(
        "version: 1\nfleet: f\ngroups:\n  web: {{ image: ./old.qcow2, storage: local-lvm, {keys} }}\n"
    )
}

/// The same, but ready only once it answers. Each test has a loopback subnet `net` of its own.
pub fn probed_fleet(net: u8, image: &str, keys: &str) -> String {
    let timeout = if image == "broken" { "1s" } else { "2m" };
    let group = format!("networks: [lo], ready: {{ tcp: 2222, timeout: {timeout} }}, {keys}");
    let network = format!("subnet: 127.73.{net}.0/24, range: 127.73.{net}.2-127.73.{net}.9");
    fleet(&group).replace("old.qcow2", &format!("{image}.qcow2"))
        + &format!("networks:\n  lo: {{ bridge: vmbr0, {network} }}\n")
}

pub fn drover(bed: &Bed, line: &str) -> Ran {
    bed.drover(&line.split(' ').collect::<Vec<_>>())
}

/// Runs `qm` on `pve1`, as its administrator.
#[track_caller]
pub fn qm(bed: &Bed, line: &str) {
    bed.qm("pve1", &line.split(' ').collect::<Vec<_>>()).ok();
}

#[track_caller]
pub fn fault(bed: &Bed, line: &str) {
    bed.fault(&line.split(' ').collect::<Vec<_>>());
}

fn qemu_io(path: &Path, command: &str) -> bool {
    Ran::of(Command::new("qemu-io").args(["-c", command]).arg(path)).code == Some(0)
}

fn disk(bed: &Bed, vmid: u32, key: &str) -> Option<PathBuf> {
    let guest = bed.guests().remove(&vmid)?;
    guest.get(key).map(|_| bed.volume_path(&guest.node, guest.volume(key)))
}

fn has_fingerprint(path: &Path) -> bool {
    qemu_io(path, &format!("read -P {DATA} 4096 512"))
}

/// Writes [`DATA`] to a disk, as its guest would.
#[track_caller]
pub fn fingerprint(bed: &Bed, vmid: u32, key: &str) {
    assert!(qemu_io(&disk(bed, vmid, key).unwrap(), &format!("write -P {DATA} 4096 512")));
}

/// The volumes that hold the fingerprint, whether or not a config names them.
pub fn fingerprinted(bed: &Bed) -> Vec<String> {
    let volumes = bed.volumes().into_iter();
    let held = volumes.filter(|(node, volume)| has_fingerprint(&bed.volume_path(node, volume)));
    held.map(|(_, volume)| volume).collect()
}

#[track_caller]
pub fn assert_intact(bed: &Bed, vmid: u32, key: &str) {
    assert!(
        disk(bed, vmid, key).is_some_and(|path| has_fingerprint(&path)),
        "the data is not at {key} of VM {vmid}; the volumes that hold it are {:?}",
        fingerprinted(bed)
    );
}

/// Whether `scsi0` holds the image that begins with this byte.
pub fn boots(bed: &Bed, vmid: u32, image: u8) -> bool {
    disk(bed, vmid, "scsi0").is_some_and(|path| qemu_io(&path, &format!("read -P {image} 0 512")))
}

/// Fingerprints the VM's disk named `data`, and gives its key.
#[track_caller]
pub fn fingerprint_data_disk(bed: &Bed, vmid: u32) -> String {
    let guest = bed.guest(vmid);
    let (key, _) =
        guest.values().into_iter().find(|(_, line)| line.contains("serial=data")).unwrap();
    fingerprint(bed, vmid, key);
    key.to_owned()
}

/// `volume role` for all that the actions of a plan erase.
#[track_caller]
pub fn erases(ran: &Ran) -> Vec<String> {
    let json = ran.json();
    let lists = json["actions"].as_array().unwrap().iter().flat_map(|action| {
        action["erases"].as_array().unwrap_or_else(|| panic!("no `erases` in {action}"))
    });
    lists
        .map(|it| format!("{} {}", it["volume"].as_str().unwrap(), it["role"].as_str().unwrap()))
        .collect()
}

/// `web-1`, once nothing more is being done to it.
#[track_caller]
pub fn at_rest(bed: &Bed) -> Vm {
    bed.await_vm("web-1", |vm| matches!(&*vm.phase, "Ready" | "Stopped" | "Failed" | "Missing"))
}

pub fn assignment(bed: &Bed) -> PathBuf {
    bed.on("pve1", "var/lib/drover-agent/journal/assignment.json")
}

#[track_caller]
pub fn journal(bed: &Bed, vmid: u32) -> PathBuf {
    let text = bed.guest(vmid).text;
    let uid = text.split_whitespace().find_map(|word| word.strip_prefix("id=")).unwrap();
    assignment(bed).with_file_name(format!("{uid}.jsonl"))
}

/// Returns once the agent holds an order with the goal `Cancelled`.
#[track_caller]
pub fn await_cancel_on_node(bed: &Bed) {
    eventually("the cancel on the node", || {
        fs::read_to_string(assignment(bed)).ok()?.contains(r#""goal":3"#).then_some(())
    });
}

/// Starts whatever is down, and waits for the agents to connect.
#[track_caller]
pub fn revive(bed: &Bed) {
    bed.sandbox("up", &[]).ok();
}

#[track_caller]
pub fn back_up(bed: &Bed) {
    drover(bed, &format!("backup saved --dir {COORDINATOR}")).ok();
}

/// Loses the coordinator's folder, and goes on from the backup.
#[track_caller]
pub fn restore(bed: &Bed) {
    bed.sandbox("kill", &["coordinator"]).ok();
    fs::remove_dir_all(bed.path(COORDINATOR)).unwrap();
    drover(bed, &format!("restore saved --dir {COORDINATOR}")).ok();
    revive(bed);
}
