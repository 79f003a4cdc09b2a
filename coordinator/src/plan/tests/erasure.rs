//! What a plan names, and the consent that its orders carry.

use drover_proto::pb;
use drover_proto::pb::action::Kind;
use drover_proto::pb::owned_volume::{Attachment, Role};
use drover_proto::pb::report::State;

use super::testbed::*;
use crate::plan::{Erasure, Snapshots, delete_action, retry_erasure};

const DISKS: &str = "data_disks: [{ name: tmp, size: 1G }, { name: pg, size: 5G, keep: true }]";

fn new_image(keys: &str) -> String {
    cloud(keys).replace("cloud.img", "new.img")
}

fn keys(volumes: &[pb::OwnedVolume]) -> Vec<&str> {
    volumes.iter().map(|volume| volume.key.as_str()).collect()
}

fn add_by_hand(guest: &mut pb::Guest, key: &str, kind: pb::disk::Kind) {
    let added = pb::Disk { kind: kind.into(), ..disk(key, "local-lvm", "vm-100-disk-9", 2) };
    guest.holdings.get_or_insert_default().volumes.push(pb::OwnedVolume {
        id: "by hand".into(),
        volume: added.volume.clone(),
        attachment: Attachment::Drive.into(),
        key: key.into(),
        ..Default::default()
    });
    guest.disks.push(added);
}

fn retried(bed: &mut Testbed) -> Erasure {
    let record = bed.record("web-1").clone();
    retry_erasure(&record, &bed.records, &bed.inventories, Snapshots::SkipVm).ok().unwrap()
}

#[test]
fn a_replace_names_the_system_and_plain_data_disks_and_its_order_carries_them() {
    let mut bed = built(1, DISKS);
    add_by_hand(bed.guest(100), "tpmstate0", pb::disk::Kind::Tpm);
    let plan = bed.plan(&new_image(DISKS));
    assert_eq!(keys(&plan.action().erases), ["scsi0", "scsi1"]);
    assert_eq!(plan.queued().consent.as_ref().unwrap().volumes, plan.action().erases);
}

#[test]
fn a_replace_that_needs_the_slot_of_an_added_disk_is_refused() {
    let mut bed = built(1, "count: 1");
    bed.guest(100).holdings.as_mut().unwrap().volumes[0].set_role(Role::Added);
    says(
        &bed.error(&new_image("")).message,
        "a disk at scsi0, where local-lvm:vm-100-disk-0 must stay",
    );
}

#[test]
fn a_vm_with_snapshots_is_skipped_alone_and_still_gains_its_keep() {
    let mut bed = built(1, "count: 2, data_disks: [{ name: pg, size: 1G }]");
    let snapshot = pb::Snapshot { name: "before".into(), taken: "1".into() };
    bed.guest(100).holdings.as_mut().unwrap().snapshots.push(snapshot);
    let plan = bed.plan(&new_image("count: 2, data_disks: [{ name: pg, size: 1G, keep: true }]"));
    assert_eq!(plan.kinds(), [Kind::Amend, Kind::Import, Kind::Replace]);
    says(&plan.skipped[0].hint, "--allow delete-snapshots");
    assert!(plan.vm("web-1").queued.is_none() && plan.vm("web-1").protection().keeps("pg"));
}

#[test]
fn what_the_node_protects_outranks_a_store_that_does_not_know_of_it() {
    let file = "data_disks: [{ name: pg, size: 1G }]";
    let mut bed = built(1, file);
    bed.guest(100).protection = Some(pb::Protection::new(false, ["pg".into()], 4));
    let lifted = bed.plan(&cloud(file));
    assert_eq!(lifted.action().needs, ["delete-data"]);
    assert_eq!(lifted.vm("web-1").protection(), pb::Protection::new(false, [], 5));

    bed.guest(100).protection = Some(pb::Protection::new(true, [], 4));
    let refusal = delete_action(&bed.record("web-1").clone(), "", &bed.inventories).unwrap_err();
    assert_eq!(refusal.reason(), pb::Reason::Protected);
}

#[test]
fn an_erasure_adds_its_needs_to_the_action_s_mildest_first() {
    let erasure = Erasure { needs: vec!["delete-data", "replace"], ..Default::default() };
    let mut action = pb::Action { needs: vec!["delete".into()], ..Default::default() };
    erasure.announce(&mut action);
    assert_eq!(action.needs, ["replace", "delete", "delete-data"]);
}

#[test]
fn disks_that_cannot_be_named_are_not_erased() {
    let mut bed = built(1, "count: 1");
    bed.guest(100).holdings =
        Some(pb::Holdings { trouble: "it hangs".into(), ..Default::default() });
    for file in [new_image(""), cloud("count: 0")] {
        assert_eq!(bed.error(&file).reason(), pb::Reason::StorageUnavailable);
    }
    assert_eq!(bed.plan(&cloud("tags: [a]")).kinds(), [Kind::Change]);
}

#[test]
fn a_retry_asks_again_for_whatever_the_failed_work_was_not_allowed() {
    let mut bed = built(1, "count: 1");
    bed.store(&cloud("count: 0"));
    bed.report("web-1", State::Failed, Some(pb::Reason::Locked));
    assert_eq!(retried(&mut bed).needs, [""; 0]);
    add_by_hand(bed.guest(100), "scsi5", pb::disk::Kind::Data);
    let again = retried(&mut bed);
    assert_eq!(
        (keys(&again.consent.volumes), again.needs),
        (vec!["scsi0", "scsi5"], vec!["delete"])
    );

    let mut bed = built(1, "count: 1");
    bed.store(&cloud("count: 0"));
    bed.record("web-1").void_consent();
    assert_eq!(retried(&mut bed).needs, ["delete"]);
}

#[test]
fn an_agent_of_release_0_2_is_refused_only_what_it_cannot_do_safely() {
    let old = |keys: &str| {
        let mut bed = built(1, keys);
        (bed.guest(100).holdings, bed.guest(100).protection) = (None, None);
        bed
    };
    assert_eq!(keys(&old(DISKS).plan(&new_image(DISKS)).action().erases), ["scsi0", "scsi1"]);
    assert_eq!(old(DISKS).plan(&cloud("count: 0")).action().erases.len(), 3);

    let alike = DISKS.replace("5G", "1G");
    let mut with_tpm = old("count: 1");
    add_by_hand(with_tpm.guest(100), "tpmstate0", pb::disk::Kind::Tpm);
    with_tpm.guest(100).holdings = None;
    for (error, words) in [
        (
            old(DISKS).error(&cloud("data_disks: [{ name: pg, size: 5G, keep: true }]")),
            "remove data disk tmp",
        ),
        (old(&alike).error(&new_image(&alike)), "from another disk of its size"),
        (with_tpm.error(&new_image("")), "spare tpmstate0"),
    ] {
        says(&error.message, words);
        says(&error.hint, "upgrade drover-agent on pve1");
    }
}
