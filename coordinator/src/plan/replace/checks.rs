//! What stands in the way of taking a VM's disks, or of giving it new ones.

use drover_proto::pb;

use crate::plan::erasure::Consent;
use crate::plan::model::{count, join, target_of};
use crate::plan::sources::CloneStrategy;
use crate::store::GuestRecord;

/// Proxmox lets no disk be taken from a VM that has its protection flag.
pub fn blocked_by_protection_flag(record: &GuestRecord, guest: &pb::Guest) -> Option<pb::Failure> {
    guest.protected.then(|| {
        let target = target_of(record);
        let message =
            format!("{target} has Proxmox's protection flag, so its disks cannot be taken from it");
        let hint = format!("run `qm set {} --protection 0` on {}", record.vmid, guest.node);
        pb::Failure::new(pb::Reason::Protected, message, hint)
    })
}

/// No data disk can be taken from a VM that has snapshots and keeps its other disks.
pub fn blocked_by_snapshots(record: &GuestRecord, guest: &pb::Guest) -> Option<pb::Failure> {
    let (target, vmid, node) = (target_of(record), record.vmid, &guest.node);
    (guest.snapshots > 0).then(|| {
        let snapshots = count(guest.snapshots as usize, "snapshot");
        let message = format!("{target} has {snapshots}, so its disks cannot be taken from it");
        let hint = format!(
            "see `qm listsnapshot {vmid}` on {node}, and remove them with `qm delsnapshot`"
        );
        pb::Failure::new(pb::Reason::NotSupported, message, hint)
    })
}

/// Refuses a replace whose new disks cannot be handed over, or need the slot of a disk that stays.
pub fn check_slots(
    record: &GuestRecord,
    guest: &pb::Guest,
    strategy: &CloneStrategy,
    consent: Consent,
) -> Result<Consent, pb::Failure> {
    check_handover(record, strategy)?;
    let is_needed = |key: &str| match strategy.template() {
        Some(template) => (template.guest.disks.iter())
            .any(|disk| disk.key == key && disk.kind() != pb::disk::Kind::CloudInit),
        // An import puts the image in this slot.
        None => key == "scsi0",
    };
    let stays =
        |disk: &&pb::Disk| !consent.erases.volumes.iter().any(|it| it.volume == disk.volume);
    let Some(disk) = guest.disks.iter().filter(stays).find(|disk| is_needed(&disk.key)) else {
        return Ok(consent);
    };
    let (target, pb::Disk { key, volume, .. }) = (target_of(record), disk);
    let message = format!(
        "{target} cannot be replaced: its new source has a disk at {key}, where {volume} must stay"
    );
    let hint = format!(
        "move that disk to another slot, or detach it with `qm set {} --delete {key}` on {}",
        guest.vmid, guest.node
    );
    Err(pb::Failure::new(pb::Reason::NotOurs, message, hint))
}

pub fn check_handover(record: &GuestRecord, strategy: &CloneStrategy) -> Result<(), pb::Failure> {
    // Release 0.2 reports no `cannot_rename`. Of Proxmox's own types, only ZFS over iSCSI cannot.
    let is_unable = |storage: &&pb::Storage| storage.cannot_rename || storage.r#type == "zfs";
    let Some(storage) = strategy.disks.iter().map(|(storage, _)| *storage).find(is_unable) else {
        return Ok(());
    };
    let (target, id) = (target_of(record), &storage.id);
    let message = format!(
        "{target} cannot be replaced: Proxmox cannot hand a disk on storage `{id}` to another VM"
    );
    let hint =
        format!("name another `storage`, or run `drover destroy {target}` and apply the file");
    Err(pb::Failure::new(pb::Reason::NotSupported, message, hint))
}

pub fn describe_losses(old: &pb::Settings, new: &pb::Settings) -> String {
    let had = |name: &String| old.data_disks.iter().any(|disk| disk.name == *name);
    let recreated = new.data_disks.iter().filter(|disk| !disk.keep && had(&disk.name));
    match join(recreated.map(|disk| &disk.name), ", ") {
        names if names.is_empty() => "its system disks are erased".to_owned(),
        names => format!("its system disks are erased, and data disk {names} is recreated empty"),
    }
}
