//! A clone is its template, except for what the file sets.

use std::collections::BTreeMap;
use std::fs;

use drover_e2e::{Bed, Guest, shared};

const TEMPLATE: &str = "agent: 1,fstrim_cloned_disks=1
balloon: 0
bios: ovmf
boot: order=sata1;ide2
cores: 1
cpu: host,flags=+pcid
efidisk0: local-lvm:base-9000-disk-0,efitype=4m,pre-enrolled-keys=1,size=4M
ide2: none,media=cdrom
machine: pc-q35-7.2
memory: 3072
name: desktop
net0: rtl8139=BC:24:11:12:34:56,bridge=vmbr1,tag=30
ostype: win10
sata1: local-lvm:base-9000-disk-1,cache=writeback,size=40G
smbios1: uuid=11111111-2222-4333-8444-555555555555
template: 1
tpmstate0: local-lvm:base-9000-disk-2,size=4M,version=v2.0
vga: qxl
vmgenid: 11111111-2222-4333-8444-666666666666
";

const FLEET: &str = "version: 1
fleet: office
groups:
  desk: { count: 2, vmid: 700, template: desktop, clone: full, cores: 4, memory: 8G }
";

/// Its settings, without the volume names and the MAC.
fn inherited(guest: &Guest) -> BTreeMap<&str, String> {
    let own = ["name", "cores", "memory", "smbios1", "vmgenid", "template", "tags"];
    let values = guest.values().into_iter().filter(|(key, _)| !own.contains(key));
    values
        .map(|(key, value)| {
            let parts = value.split(',').map(|part| match part.split_once(':') {
                Some((start, _)) => start,
                None => part,
            });
            (key, parts.collect::<Vec<_>>().join(","))
        })
        .collect()
}

fn clones_differ_only_as_told(template: &str, fleet: &str, names: [&str; 2]) {
    let bed = Bed::up(&[]);
    bed.place("pve1", 9000, template);
    let vms = bed.apply(fleet, &[]).ok().vms();
    let made: Vec<_> = vms.iter().map(|vm| (vm.vmid, &*vm.name, &*vm.phase)).collect();
    assert_eq!(made, [(700, names[0], "Ready"), (701, names[1], "Ready")]);

    let source = bed.guest(9000);
    assert_eq!(source.text, template);
    for (vmid, name, _) in made {
        let clone = bed.guest(vmid);
        assert_eq!(inherited(&clone), inherited(&source));
        assert_eq!(
            ["name", "cores", "memory", "tags", "template"].map(|key| clone.get(key)),
            [Some(name), Some("4"), Some("8192"), Some("drover"), None]
        );
        for key in ["smbios1", "vmgenid", "net0", "efidisk0", "tpmstate0"] {
            assert_ne!(clone.get(key).unwrap(), source.get(key).unwrap());
        }
        let comments: Vec<_> = clone.text.lines().filter(|line| line.starts_with('#')).collect();
        let are_drover_s = comments.iter().all(|line| line.starts_with("#drover"));
        assert!(comments.len() == 2 && are_drover_s, "{comments:?}");
    }
    assert_eq!(bed.leftovers(), [""; 0]);
}

#[test]
fn windows_clones_keep_firmware_bus_and_cpu() {
    clones_differ_only_as_told(TEMPLATE, FLEET, ["desk-1", "desk-2"]);
}

#[test]
#[ignore = "needs ../shared"]
fn shared_data_clones_do_the_same() {
    let read = |name| fs::read_to_string(shared(name)).unwrap();
    let [template, fleet] = ["fleets/WS-template.conf", "fleets/windows-clones.yaml"].map(read);
    clones_differ_only_as_told(&template, &fleet, ["WindowsTofu-0", "WindowsTofu-1"]);
}
