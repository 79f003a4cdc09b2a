//! What deleting a guest would erase, and what stands in its way.

use std::collections::BTreeSet;

use drover_proto::pb::report::State;
use drover_proto::{Size, pb};

use super::Inventories;
use super::model::action;
use super::view::{is_marked_as, lost_its_marker, of_cluster, target_of};
use super::words::join;
use crate::store::GuestRecord;

/// The deletion of a guest, with the consents it needs and the disks it erases.
pub fn delete_action(
    record: &GuestRecord,
    why: &str,
    inventories: &Inventories,
) -> Result<pb::Action, pb::Failure> {
    let driver = inventories.get(&record.driver_id());
    let guest = driver
        .into_iter()
        .chain(of_cluster(record, inventories))
        .flat_map(|inventory| &inventory.guests)
        .find(|guest| guest.vmid == record.vmid.get())
        .filter(|guest| is_marked_as(record, guest));
    deletion(record, why, guest, driver)
}

/// `guest` carries the record's mark; `driver` is unset while its node is silent.
pub(super) fn deletion(
    record: &GuestRecord,
    why: &str,
    guest: Option<&pb::Guest>,
    driver: Option<&pb::Inventory>,
) -> Result<pb::Action, pb::Failure> {
    let (target, vmid) = (target_of(record), record.vmid);
    let queued = record.queued.iter().map(|queued| &queued.version.role);
    if record.vm().into_iter().chain(queued).any(|vm| vm.protect) {
        return Err(pb::Failure::new(
            pb::Reason::Protected,
            format!("{target} has `protect: true` and cannot be deleted"),
            format!(
                "apply the file with this VM in it and `protect: false`, then delete it; \
                 `drover release {target}` lets go of it and leaves it as it is"
            ),
        ));
    }
    if let Some(guest) = guest.filter(|guest| guest.protected) {
        return Err(pb::Failure::new(
            pb::Reason::Protected,
            format!("{target} has Proxmox's protection flag and cannot be deleted"),
            format!("run `qm set {vmid} --protection 0` on {}", guest.node),
        ));
    }
    if driver.is_some_and(|inventory| !inventory.quorate) {
        return Err(pb::Failure::new(
            pb::Reason::NoQuorum,
            format!("{target} cannot be deleted while {} has no quorum", record.driver),
            "see `pvecm status` there",
        ));
    }

    let mut words = vec![why.to_owned()];
    // Work in hand may make the disks between this plan and its execution.
    let may_have_disks = guest.is_some()
        || driver.is_none()
        || record.state() == State::Working
        || lost_its_marker(record);
    match guest {
        Some(guest) => words.extend(fate_of_volumes(guest)),
        None if driver.is_none() => words.push(format!(
            "{} is silent, so it and its disks are erased when that node is back",
            record.driver
        )),
        None if lost_its_marker(record) => {
            words.push(format!(
                "VM {vmid} has lost drover's marker and is not touched until that is back"
            ));
        }
        None if may_have_disks => words.push("whatever was built of it is erased".to_owned()),
        None if record.was_made() => words.push("it is already gone".to_owned()),
        None => words.push("it was never made".to_owned()),
    }

    let mut needs = vec!["delete".to_owned()];
    let data_disks = record.recipe.settings.iter().flat_map(|settings| &settings.data_disks);
    let kept: Vec<_> = data_disks.filter(|disk| disk.keep).map(|disk| &disk.name).collect();
    if may_have_disks && !kept.is_empty() {
        needs.push("delete-data".to_owned());
        words.push(format!("loses data disk {}, marked `keep`", join(kept, ", ")));
    }
    words.retain(|word| !word.is_empty());
    Ok(pb::Action { needs, ..action(pb::action::Kind::Delete, record, words.join("; ")) })
}

fn fate_of_volumes(guest: &pb::Guest) -> impl Iterator<Item = String> {
    let attached = guest.disks.iter().map(|disk| &disk.volume);
    let volumes: BTreeSet<_> = attached.chain(&guest.volumes).collect();
    let (mut erased, mut spared) = (Vec::new(), Vec::new());
    for volume in volumes {
        let disk = guest.disks.iter().find(|disk| disk.volume == *volume);
        match (owner(volume), disk) {
            (None, _) => {}
            (Some(owner), _) if owner != guest.vmid => {
                spared.push(format!("{volume} (of VMID {owner})"));
            }
            (_, Some(disk)) if disk.kind() == pb::disk::Kind::CloudInit => {}
            (_, Some(disk)) if disk.bytes > 0 => {
                erased.push(format!("{volume} ({})", Size(disk.bytes)));
            }
            _ => erased.push(volume.clone()),
        }
    }
    [("erases", erased), ("spares", spared)]
        .into_iter()
        .filter(|(_, volumes)| !volumes.is_empty())
        .map(|(verb, volumes)| format!("{verb} {}", volumes.join(", ")))
}

/// Proxmox goes by a volume's folder on file storages, and by its name on the others.
fn owner(volume: &str) -> Option<u32> {
    let mut parts = volume.split_once(':')?.1.rsplit('/');
    let name = parts.next()?;
    match parts.next() {
        Some(folder) if !folder.starts_with("base") => folder.parse().ok(),
        _ => ["vm-", "base-"]
            .iter()
            .find_map(|p| name.strip_prefix(p))?
            .split('-')
            .next()?
            .parse()
            .ok(),
    }
}
