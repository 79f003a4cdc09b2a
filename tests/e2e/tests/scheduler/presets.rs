//! What a large group shares is set once, and its VMs come out as they would have without that.

use std::collections::BTreeMap;

use drover_e2e::Bed;

use crate::HEAD;
use crate::prune::prune;

fn file(storage: &str, groups: &str) -> String {
    format!(
        "{HEAD}networks: {{lan: {{bridge: vmbr1, vlan: 7, subnet: 10.0.7.0/24, range: 10.0.7.10-10.0.7.99}}}}
defaults: {{image: ./os.qcow2, storage: {storage}, clone: linked, start: false}}
groups:\n  {groups}\n"
    )
}

fn web(count: u32) -> String {
    format!(
        "web: {{count: {count}, cores: 1, memory: 256M, disk: 9G, networks: [lan], \
         cloud_init: {{user: ops}}, data_disks: [{{name: data, size: 1G}}]}}"
    )
}

fn node() -> Bed {
    let bed = Bed::up(&["--nodes", "1"]);
    bed.image("os.qcow2", 4);
    bed
}

/// Without what is each VM's own.
fn shape(bed: &Bed, vmid: u32) -> BTreeMap<String, String> {
    let guest = bed.guest(vmid);
    let own = ["name", "smbios1", "vmgenid", "ipconfig0", "meta"];
    let values = guest.values().into_iter().filter(|(key, _)| !own.contains(key));
    let rest = |value: &str| value.split_once(',').map_or(value, |(_, rest)| rest).to_owned();
    let notes = ("notes".to_owned(), guest.text.matches('#').count().to_string());
    values.map(|(key, value)| (key.to_owned(), rest(value))).chain([notes]).collect()
}

#[test]
fn sixteen_alike_need_one_resize_and_other_groups_no_second_import() {
    for storage in ["local", "local-lvm", "local-zfs"] {
        let bed = node();
        let plain = bed.apply(&file(storage, &web(1)), &[]).ok().vms()[0].vmid;
        let count = |kind| bed.tasks(kind).len();
        assert_eq!([count("resize"), count("qmtemplate")], [1, 1], "{storage}");

        bed.apply(&file(storage, &web(17)), &[]).ok();
        let more = file(storage, &format!("{}\n  small: {{}}", web(18)));
        let vms = bed.apply(&more, &[]).ok().vms();
        let counts = [count("qmcreate"), count("resize"), count("qmtemplate")];
        assert_eq!(counts, [1, 2, 2], "{storage}");
        for vm in &vms {
            let guest = bed.guest(vm.vmid);
            if vm.group == "web" {
                assert_eq!(shape(&bed, vm.vmid), shape(&bed, plain), "{storage}");
                assert!(guest.get("ipconfig0").unwrap().contains(&format!("{}/", vm.ips[0])));
            } else {
                assert!(!guest.text.contains("ops") && !guest.text.contains("9G"), "{guest:?}");
            }
        }
        bed.plan(&more, &["--check"]).ok();

        let base = format!("base {storage}");
        assert_eq!(prune(&bed), [&base, &base, "stored -"]);
        bed.drover(&["destroy", "lab", "--yes"]).ok();
        assert_eq!(prune(&bed), [""; 0]);
        assert_eq!((bed.guests().len(), bed.leftovers()), (0, vec![]));
    }
}

#[test]
fn a_preset_holds_the_cloud_init_drive_where_no_disk_could_want_its_slot() {
    let bed = node();
    let group = |count| {
        format!(
            "web: {{count: {count}, disk: 9G, memory: 256M, cores: 1, cloud_init: {{user: ops}}}}"
        )
    };
    let plain = bed.apply(&file("local", &group(1)), &[]).ok().vms()[0].vmid;
    let vms = bed.apply(&file("local", &group(17)), &[]).ok().vms();
    let drive = |vmid: u32| {
        let values = bed
            .guest(vmid)
            .values()
            .into_iter()
            .map(|(key, value)| format!("{key}: {value}"))
            .collect::<Vec<_>>();
        values.into_iter().filter(|line| line.contains("cloudinit")).collect::<Vec<_>>()
    };
    for vmid in vms.iter().map(|vm| vm.vmid).chain([plain, 90001]) {
        let own = format!("scsi1: local:{vmid}/vm-{vmid}-cloudinit.qcow2,media=cdrom");
        assert!(matches!(&drive(vmid)[..], [line] if line.starts_with(&own)), "{:?}", drive(vmid));
    }
    bed.plan(&file("local", &group(17)), &["--check"]).ok();
}

#[test]
fn a_preset_that_fails_is_removed_and_its_vms_are_made_from_the_base() {
    let bed = node();
    bed.fault(&["fail", "resize", "shrinking disks is not supported", "--vmid", "90001"]);
    let vms = bed.apply(&file("local", &web(16)), &[]).ok().vms();
    assert_eq!(vms.len(), 16);
    for vm in vms {
        let disk = bed.guest(vm.vmid).get("scsi0").unwrap().to_owned();
        assert!(disk.starts_with("local:90000/") && disk.contains("size=9G"), "{disk}");
    }
    drover_e2e::eventually("the preset to go", || {
        (!bed.guests().contains_key(&90001)).then_some(())
    });
    assert_eq!(bed.leftovers(), [""; 0]);
}
