//! A whole fleet from one image.

use std::collections::BTreeSet;
use std::fs;

use drover_e2e::{Bed, shared};

use crate::writes;

const FLEET: &str = "
version: 1
fleet: shop
vmids: 300-399
networks:
  lan: { bridge: vmbr0, subnet: 198.51.100.0/24, gateway: 198.51.100.1, range: 198.51.100.10-198.51.100.99 }
defaults:
  image: local:iso/cloud.img
  storage: local-lvm
  networks: [lan]
  cloud_init: { user: ops }
groups:
  front: { count: 13, disk: 12G }
  back: { count: 11, disk: 40G, memory: 6G }
  db: { count: 5, disk: 80G, cores: 8, data_disks: [{ name: data, size: 1.5G }] }
";

/// The image is a file that only pve1 has, and a stranger holds the first VMID of the range.
fn comes_and_goes(pve: &str, fleet: &str, volume: &str, bystander: u32) {
    let bed = Bed::up(&["--pve", pve]);
    let iso = bed.on("pve1", "var/lib/vz/template/iso").join(volume);
    fs::copy(bed.image("a.qcow2", 64), iso).unwrap();
    bed.qm("pve2", &["create", &bystander.to_string(), "--scsi0", "local-lvm:1"]).ok();
    let (before, volumes_before) = (bed.guests(), bed.volumes());

    let vms = bed.apply(fleet, &[]).ok().vms();
    assert_eq!(vms.iter().map(|vm| vm.phase.as_str()).collect::<Vec<_>>(), ["Ready"; 29]);
    assert_eq!(BTreeSet::from_iter(vms.iter().map(|vm| vm.vmid)).len(), 29);
    assert_eq!(BTreeSet::from_iter(vms.iter().map(|vm| &vm.ips[0])).len(), 29);
    let guests = bed.guests();
    for vm in &vms {
        let guest = &guests[&vm.vmid];
        assert_eq!((&guest.node, guest.get("name")), (&vm.node, Some(&*vm.name)));
        assert!(guest.get("ipconfig0").unwrap().contains(&format!("ip={}/24", vm.ips[0])));
    }
    for node in bed.nodes() {
        let here = vms.iter().filter(|vm| vm.node == node).count();
        assert!((8..=11).contains(&here), "{node} has {here}");
        assert_eq!(bed.qm(&node, &["list"]).ok().stdout.matches(" running ").count(), here);
    }
    let creates = bed.tasks("qmcreate");
    assert_eq!(creates.iter().filter(|(_, log)| log.contains("transferred")).count(), 3);
    assert_eq!(bed.leftovers(), [""; 0]);

    let written = writes(&bed);
    assert_eq!(bed.apply(fleet, &[]).ok().json()["changed"], false);
    bed.plan(fleet, &["--check"]).ok();
    assert_eq!(writes(&bed), written);
    assert_eq!(bed.guests(), guests);

    bed.drover(&["destroy", &vms[0].fleet, "--yes"]).ok();
    let mut left = bed.guests();
    left.retain(|_, guest| guest.get("template").is_none());
    assert_eq!(left, before);
    assert_eq!(bed.leftovers(), [""; 0]);
    bed.drover(&["image", "prune", "--yes"]).ok();
    assert_eq!((bed.guests(), bed.volumes()), (before, volumes_before));
}

#[test]
fn twenty_nine_vms_take_three_imports_and_leave_no_trace_on_pve_8() {
    comes_and_goes("8", FLEET, "cloud.img", 300);
}

#[test]
fn twenty_nine_vms_take_three_imports_and_leave_no_trace_on_pve_9() {
    comes_and_goes("9", FLEET, "cloud.img", 300);
}

#[test]
#[ignore = "needs ../shared"]
fn shared_data_fleet_does_the_same() {
    let file = shared("fleets/production-29.yaml");
    for pve in ["8", "9"] {
        comes_and_goes(pve, &fs::read_to_string(&file).unwrap(), "ubuntu-22.04-cloud.img", 100);
    }
}

#[test]
fn the_quickstart_example_runs_as_it_is() {
    let bed = Bed::up(&[]);
    bed.image("quickstart.qcow2", 64);
    let example = drover_e2e::repository().join("examples/quickstart.yaml");
    let vms = bed.apply(&fs::read_to_string(example).unwrap(), &[]).ok().vms();
    assert_eq!(vms.iter().map(|vm| vm.phase.as_str()).collect::<Vec<_>>(), ["Ready"; 9]);
}
