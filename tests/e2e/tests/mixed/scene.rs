//! One node with a UEFI template, and a fleet with every kind of disk.

use drover_e2e::{Bed, Mix, Ran, Release};

/// Fleet `f`: `plain` has no data disk, `db` is from an image and `uefi` from the template.
pub const FLEET: &str = "\
version: 1
fleet: f
defaults:
  storage: local-lvm
  data_disks: [{ name: data, size: 1G, keep: true }, { name: cache, size: 2G }]
groups:
  plain: { vmid: 700, image: ./a.qcow2, data_disks: [] }
  db: { vmid: 701, image: ./a.qcow2 }
  uefi: { vmid: 702, template: uefi }
";
pub const PLAIN: u32 = 700;
pub const DB: u32 = 701;
pub const UEFI: u32 = 702;

const TEMPLATE: &str = "\
bios: ovmf
boot: order=scsi0
efidisk0: local-lvm:base-9000-disk-2,efitype=4m,size=4M
memory: 512
name: uefi
scsi0: local-lvm:base-9000-disk-0,size=8M
scsi1: local-lvm:base-9000-disk-1,size=16M
smbios1: uuid=00000000-0000-4000-8000-000000009000
template: 1
tpmstate0: local-lvm:base-9000-disk-3,size=4M,version=v2.0
";

pub fn drover(bed: &Bed, line: &str) -> Ran {
    bed.drover(&line.split(' ').collect::<Vec<_>>())
}

/// `FLEET`, applied by this mix.
pub fn built(mix: Mix) -> Bed {
    let bed = Bed::mixed(mix, &["--nodes", "1"]);
    assert_runs(&bed, mix);
    bed.place("pve1", 9000, TEMPLATE);
    bed.image("a.qcow2", 64);
    bed.apply(FLEET, &[]).ok();
    bed
}

/// Each program says that it is of the release that the test means it to be.
#[track_caller]
pub fn assert_runs(bed: &Bed, mix: Mix) {
    let version = |release| match release {
        Release::Old => "0.2.0",
        Release::Today => env!("CARGO_PKG_VERSION"),
    };
    let versions = drover(bed, "nodes --json").ok().json()["versions"].take();
    assert_eq!(versions["command"], version(mix.command));
    assert_eq!(versions["coordinator"], version(mix.coordinator));
    assert_eq!(versions["agents"][0]["version"], version(mix.agent));
}

/// The volume of the data disk with this name.
#[track_caller]
pub fn data_disk(bed: &Bed, vmid: u32, name: &str) -> String {
    let (guest, serial) = (bed.guest(vmid), format!("serial={name}"));
    let mut drives = guest.values().into_iter();
    let drive = drives.find(|(_, drive)| drive.split(',').any(|option| option == serial));
    guest.volume(drive.unwrap_or_else(|| panic!("no {name} in\n{}", guest.text)).0).to_owned()
}

/// All that the node's storages hold for a VM.
pub fn volumes_of(bed: &Bed, vmid: u32) -> Vec<String> {
    let volumes = bed.volumes().into_iter().map(|(_, volume)| volume);
    volumes.filter(|volume| volume.contains(&format!("vm-{vmid}-"))).collect()
}
