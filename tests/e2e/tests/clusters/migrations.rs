//! What drover makes can be migrated, and a replica's migration leaves nothing on its target.

use drover_e2e::Bed;
use serde_json::Value;

use crate::scene::*;
use crate::{add_storage, from_image};

/// Two nodes, and a template on `storage` of pve1 that has a cloud-init drive.
fn two_nodes(storage: &str, section: Option<&str>) -> Bed {
    let bed = Bed::up(&["--nodes", "2"]);
    section.into_iter().for_each(|section| add_storage(&bed, section));
    let image = bed.image("a.qcow2", 2048);
    let disk = format!("{storage}:0,format=qcow2,import-from={}", image.display());
    let create = format!("qm create 9000 --name tpl --scsi0 {disk} --ide2 {storage}:cloudinit");
    admin(&bed, &format!("{create} && qm template 9000"));
    bed
}

/// Returns when the cloud-init volume has arrived, and the disk is on its way.
fn send_replica(bed: &Bed) -> (Background<'_>, Value) {
    fault(bed, "pause migrate copying");
    fault(bed, "pause migrate copying");
    let apply = Background::apply(bed, "apply", &fleet("nodes: [pve2]"));
    fault(bed, "wait migrate copying");
    std::fs::remove_file(bed.dir().join("faults/arrived/migrate.copying")).unwrap();
    let arrival = fault(bed, "wait migrate copying").json();
    assert_eq!(bed.volumes().iter().filter(|(node, _)| node == "pve2").count(), 2);
    (apply, arrival)
}

#[test]
fn a_migration_that_is_killed_is_cleared_from_its_target_and_made_again() {
    let bed = two_nodes("local", None);
    let (apply, arrival) = send_replica(&bed);
    kill_call(&arrival);
    assert_eq!(apply.end().ok().vms()[0].node, "pve2");
    assert_eq!(bed.leftovers(), NOTHING);
}

#[test]
fn a_cancel_clears_the_target_of_what_was_sent_and_of_nothing_else() {
    let bed = two_nodes("local", None);
    fault(&bed, "pause clone end");
    let apply = Background::apply(&bed, "apply", &fleet("nodes: [pve2]"));
    let vmid = fault(&bed, "wait clone end").json()["vmid"].to_string();
    let name = format!("vm-{vmid}-disk-7.raw");
    bed.sandbox("run", &["pve2", "pvesm", "alloc", "local", &vmid, &name, "1M"]).ok();
    fault(&bed, "pause migrate copying");
    fault(&bed, "resume clone end");
    fault(&bed, "wait migrate copying");
    drover(&bed, "cancel f --yes").ok();
    apply.end().exits(1);
    assert_eq!(bed.leftovers(), [format!("local:{vmid}/{name} on pve2 is an orphan")]);
}

#[test]
fn a_template_on_a_storage_with_volume_chains_is_replicated_as_raw() {
    let chain = "dir: chain\n\tpath /mnt/chain\n\tcontent images\n\tsnapshot-as-volume-chain 1";
    let bed = two_nodes("chain", Some(chain));
    let vm = bed.apply(&fleet("nodes: [pve2]"), &[]).ok().vms().remove(0);
    assert_eq!((vm.node.as_str(), bed.tasks("qmigrate").len()), ("pve2", 1));
}

#[test]
fn what_drover_makes_on_btrfs_can_be_migrated() {
    let bed = two_nodes("local", Some("btrfs: btr\n\tpath /mnt/btr\n\tcontent images"));
    let keys = "storage: btr, nodes: [pve1], start: false, cloud_init: { user: a }";
    let images = from_image(&bed, &format!("web: {{ {keys} }}"));
    let clones = fleet(keys).replace("fleet: f", "fleet: g");
    for file in [images, clones] {
        let vmid = bed.apply(&file, &[]).ok().vms()[0].vmid.to_string();
        bed.qm("pve1", &["migrate", &vmid, "pve2"]).ok();
    }
}
