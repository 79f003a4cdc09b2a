//! Storages differ in what they can do, and in what they call a volume.

use drover_e2e::Bed;
use nix::sys::statvfs::statvfs;

use crate::scene::*;
use crate::{add_storage, from_image};

const LINSTOR: &str = "drbd: linstor\n\tcontent images";

fn one_bare_node() -> Bed {
    Bed::up(&["--nodes", "1"])
}

#[test]
fn a_disk_grows_into_what_lvm_has_already_rounded_it_up_to() {
    let bed = one_node(&[]);
    for size in ["1002M", "1003M"] {
        let file = fleet(&format!("disk: {size}"));
        assert_eq!(bed.apply(&file, &[]).ok().vms()[0].phase, "Ready");
        bed.plan(&file, &["--check"]).ok();
    }
    assert!(bed.guest(700).get("scsi0").unwrap().contains("size=1004M"));
}

#[test]
fn a_new_volume_that_takes_a_moment_to_show_is_waited_for() {
    let bed = one_node(&[]);
    bed.fault(&["fail", "resize", "volume 'nfs:700/vm-700-disk-0.qcow2' does not exist"]);
    bed.fault(&["fail", "clone", "timeout: no zvol device link for 'vm-700' found after 10 sec."]);
    bed.fault(&["fail", "start", "timeout waiting on systemd"]);
    assert_eq!(bed.apply(&fleet("disk: 1G"), &[]).ok().vms()[0].phase, "Ready");
    assert_eq!(["clone", "resize", "start"].map(|verb| calls(&bed, verb).len()), [2; 3]);
}

#[test]
fn a_replace_is_refused_in_the_plan_where_disks_cannot_be_handed_over() {
    let bed = one_bare_node();
    add_storage(&bed, "zfs: san\n\tpool tank\n\tcontent images");
    let file = from_image(&bed, "web: { storage: san }");
    bed.apply(&file, &[]).ok();
    let before = (bed.guests(), bed.process_of(700));
    drover(&bed, "replace f --yes").exits(1).says("cannot hand a disk on storage `san`");
    bed.image("b.qcow2", 64);
    let changed = file.replace("a.qcow2", "b.qcow2");
    bed.apply(&changed, &["--allow", "replace"]).exits(2).says("cannot hand a disk");
    assert_eq!((bed.guests(), bed.process_of(700)), before);
}

#[test]
fn without_a_storage_in_the_file_a_replaced_vm_stays_on_its_own() {
    let bed = one_bare_node();
    let file = from_image(&bed, "web: { count: 1 }");
    bed.apply(&file, &[]).ok();
    let own = bed.guest(700).volume("scsi0").split(':').next().unwrap().to_owned();
    // That storage is now the one with the least room.
    admin(&bed, &format!("qm create 900 --scsi0 {own}:1"));
    fill(&bed, bed.guest(900).volume("scsi0"));
    bed.image("b.qcow2", 64);
    bed.apply(&file.replace("a.qcow2", "b.qcow2"), &["--allow", "replace"]).ok();
    assert!(bed.guest(700).volume("scsi0").starts_with(&format!("{own}:")), "{own}");
}

#[test]
fn a_plugin_s_own_volume_names_are_built_replaced_and_erased_like_any() {
    let bed = one_bare_node();
    add_storage(&bed, LINSTOR);
    let listed = || admin(&bed, "pvesm list linstor").stdout.matches("_700 ").count();
    let file = from_image(&bed, "web: { storage: linstor, data_disks: [{ name: a, size: 8M }] }");
    bed.fault(&["fail", "clone", "got timeout", "--at", "allocated"]);
    bed.apply(&file, &[]).ok();
    let first = bed.guest(700).volume("scsi0").to_owned();
    assert!(first.starts_with("linstor:pm-"), "{first}");
    drover(&bed, "replace f --yes").ok().says(&first);
    assert_ne!(bed.guest(700).volume("scsi0"), first);
    assert_eq!(listed(), 2);
    bed.plan(&file, &["--check"]).ok();
    drover(&bed, "destroy f --yes").ok();
    assert_eq!(listed(), 0);
}

#[test]
fn a_disk_added_by_hand_on_a_plugin_s_storage_is_named_before_it_is_erased() {
    let bed = built(&[]);
    add_storage(&bed, LINSTOR);
    admin(&bed, "qm set 700 --scsi5 linstor:1");
    let added = bed.guest(700).volume("scsi5").to_owned();
    drover(&bed, "destroy f --yes").ok().says(&added);
}

#[test]
fn free_space_is_never_more_than_the_file_system_has_available() {
    let facts = || statvfs(&std::env::temp_dir()).unwrap();
    let total = facts().blocks() * facts().fragment_size() / 1024;
    let bed = Bed::up(&["--nodes", "1", "--node", &format!("pve1:storage={total}K")]);
    // Proxmox's own figure counts only what the storage holds, and so leaves this out.
    bed.write("ballast", vec![1; 64 << 20]);
    let nodes = drover(&bed, "nodes --json").ok().json();
    let storages = nodes["nodes"][0]["storages"].as_array().unwrap();
    let free = |id: &str| {
        storages.iter().find(|it| it["id"] == id).unwrap()["free_bytes"].as_u64().unwrap()
    };
    assert_eq!(free("thick"), total * 1024);
    assert!(free("local") <= total * 1024 - (64 << 20), "{nodes:#}");
}
