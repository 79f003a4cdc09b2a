//! `node lost`.

use drover_proto::pb::action::Kind;
use drover_proto::pb::{self, Reason};

use super::testbed::*;
use crate::plan::moves::{self, MovePlan};

/// One VM on `pve1` of three nodes, of which the others still see its config.
fn bereft(keys: &str) -> Testbed {
    let mut bed = Testbed::new(3).with("pve2", template("nfs"));
    bed.cordon("pve2");
    bed.cordon("pve3");
    bed.apply(&web(&format!("template: gold, clone: full, {keys}")));
    bed.records.nodes.values_mut().for_each(|node| node.cordoned = false);
    let guests = std::mem::take(&mut bed.node("pve1").guests);
    bed.node("pve2").guests.extend(guests);
    bed.disconnect("pve1");
    bed
}

fn recover(bed: &Testbed) -> MovePlan {
    moves::recover_from(&bed.move_input(), &id("pve1"), false).unwrap()
}

fn action(plan: &MovePlan) -> &pb::Action {
    plan.actions
        .iter()
        .find(|it| it.name == "web-1")
        .unwrap_or_else(|| panic!("{:?}", plan.refusals))
}

#[test]
fn it_is_refused_while_anything_shows_the_node_alive_and_without_quorum() {
    let refusal = |bed: &Testbed, is_connected| {
        moves::recover_from(&bed.move_input(), &id("pve1"), is_connected).err().unwrap()
    };
    let mut bed = bereft("storage: nfs");
    says(&refusal(&bed, true).message, "pve1 is alive: its agent is connected");
    bed.node("pve3").members = vec![pb::Member { name: "pve1".into(), online: true }];
    says(&refusal(&bed, false).message, "pve1 is alive: pve3 sees it online");
    bed.inventories.values_mut().for_each(|it| it.quorate = false);
    assert_eq!(refusal(&bed, false).reason(), Reason::NoQuorum);
}

#[test]
fn a_vm_on_shared_storage_moves_and_loses_nothing() {
    let plan = recover(&bereft("storage: nfs"));
    let action = action(&plan);
    assert_eq!((action.kind(), action.needs.len(), action.erases.len()), (Kind::Move, 0, 0));
}

#[test]
fn a_vm_on_local_storage_is_rebuilt_with_consent_and_a_kept_disk_takes_its_own() {
    let disk = |storage| {
        format!(
            "storage: local-lvm, data_disks: [{{name: db, size: 1G, keep: true, storage: {storage}}}]"
        )
    };
    let mut bed = bereft(&disk("nfs"));
    let plan = recover(&bed);
    assert_eq!((action(&plan).kind(), action(&plan).vmid), (Kind::Replace, bed.vm("web").vmid));
    assert_eq!(action(&plan).needs, ["replace"]);
    assert_eq!(Vec::from_iter(action(&plan).erases.iter().map(|it| &it.key)), ["scsi0"]);

    let plan = recover(&bereft(&disk("local-lvm")));
    assert_eq!(action(&plan).needs, ["replace", "delete-data"]);
}

#[test]
fn a_protected_vm_is_not_rebuilt_and_one_under_ha_is_left_to_it() {
    says(
        &recover(&bereft("storage: local-lvm, protect: true")).refusal(),
        "has `protect: true`; restore it from a backup",
    );
    let plan = recover(&bereft("storage: nfs, ha: true"));
    assert_eq!(plan.ways(), [""; 0]);
    says(&plan.notes[0], "lab/web-1 is left to Proxmox's HA");
}

#[test]
fn a_vm_whose_disk_may_have_a_replica_is_not_rebuilt() {
    let mut bed = bereft("storage: local-zfs");
    let id = bed.vm("web").volumes[0].clone();
    bed.storage("pve3", "local-zfs").volumes.push(pb::Volume { id, ..Default::default() });
    says(&recover(&bed).refusal(), "which may be a replica of its disk");
}

#[test]
fn a_kept_disk_that_had_just_moved_to_the_node_is_still_known_as_kept() {
    let mut bed = bereft("storage: nfs, data_disks: [{name: db, size: 1G, keep: true}]");
    let (guest, moved) = (bed.vm("web"), disk("scsi1", "local-lvm", "vm-100-disk-7", 1));
    (guest.volumes[1], guest.disks[1]) = (moved.volume.clone(), moved);
    assert_eq!(action(&recover(&bed)).needs, ["delete", "delete-data"]);

    let holdings = bed.vm("web").holdings.take();
    bed.record("web").report.as_mut().unwrap().holdings = holdings;
    let plan = recover(&bed);
    assert_eq!(action(&plan).needs, ["replace", "delete-data"]);
    says(&action(&plan).why, "local-lvm:vm-100-disk-7");
}
