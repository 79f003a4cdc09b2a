//! What deleting a guest would erase, and what stands in its way.

use std::collections::BTreeSet;

use drover_proto::pb;
use drover_proto::pb::owned_volume::Role;
use drover_proto::pb::report::State;

use super::Inventories;
use super::erasure::Erasure;
use super::holdings::{Sight, owner};
use super::model::action;
use super::view::{is_marked_as, is_settled, lost_its_marker, of_cluster, target_of};
use super::words::join;
use crate::store::GuestRecord;

/// The deletion of a guest, with the consents it needs and the disks it erases.
pub fn delete_action(
    record: &GuestRecord,
    why: &str,
    inventories: &Inventories,
) -> Result<pb::Action, pb::Failure> {
    delete_now(record, why, inventories).map(|(action, _)| action)
}

/// The same, with the record that orders it.
pub fn delete_now(
    record: &GuestRecord,
    why: &str,
    inventories: &Inventories,
) -> Result<(pb::Action, GuestRecord), pb::Failure> {
    ordered(sight(record, inventories), why)
}

pub(super) fn ordered(sight: Sight, why: &str) -> Result<(pb::Action, GuestRecord), pb::Failure> {
    let (action, erasure) = deletion(sight, why)?;
    let mut record = GuestRecord { collisions: 0, queued: None, ..sight.record.clone() };
    record.revise_with(pb::Goal::Absent, erasure.consent);
    Ok((action, record))
}

/// All that goes with a base, preset or replica.
pub fn volumes_of(
    record: &GuestRecord,
    inventories: &Inventories,
) -> Result<Vec<pb::OwnedVolume>, pb::Failure> {
    Ok(sight(record, inventories).holdings()?.unwrap_or_default().volumes)
}

pub(super) fn sight<'a>(record: &'a GuestRecord, inventories: &'a Inventories) -> Sight<'a> {
    let driver = inventories.get(&record.driver_id());
    let guest = driver
        .into_iter()
        .chain(of_cluster(record, inventories))
        .flat_map(|inventory| &inventory.guests)
        .find(|guest| guest.vmid == record.vmid.get())
        .filter(|guest| is_marked_as(record, guest));
    let is_here = guest.is_none_or(|it| it.node == *record.driver || it.holdings.is_some());
    Sight { record, guest, inventory: driver.filter(|_| is_here), template: None }
}

pub(super) fn deletion(sight: Sight, why: &str) -> Result<(pb::Action, Erasure), pb::Failure> {
    let Sight { record, guest, inventory, .. } = sight;
    let (target, vmid, held) = (target_of(record), record.vmid, sight.protection());
    refuse_if_kept(sight, &held)?;

    let may_exist = guest.is_some() || inventory.is_none() || lost_its_marker(record);
    // Work in hand may make disks between this plan and its execution.
    let is_building = record.state() == State::Working && !is_settled(record);
    let holdings = if may_exist { sight.holdings()? } else { Some(Default::default()) };
    let mut words = vec![why.to_owned()];
    match guest {
        _ if holdings.is_none() && is_settled(record) => {
            return Err(pb::Failure::new(
                pb::Reason::NotSupported,
                format!("{target} cannot be deleted while its disks cannot be seen and named"),
                "see `drover status` and `drover nodes`; `drover release` lets go of it as it is",
            ));
        }
        Some(guest) => words.extend(spared(guest)),
        None if inventory.is_none() => words.push(format!(
            "{} is silent, so it and its disks are erased when that node is back",
            record.driver
        )),
        None if lost_its_marker(record) => {
            words.push(format!(
                "VM {vmid} has lost drover's marker and is not touched until that is back"
            ));
        }
        None if record.state() == State::Working => {}
        None if record.was_made() => words.push("it is already gone".to_owned()),
        None => words.push("it was never made".to_owned()),
    }
    words.extend(is_building.then(|| "whatever was built of it is erased".to_owned()));

    // Where the volumes may not be all, or not be told apart, the file's word for it counts.
    let is_sure = !is_building && holdings.as_ref().is_some_and(|it| it.old_agent.is_none());
    let volumes = holdings.unwrap_or_default().volumes;
    let named = volumes.iter().filter(|it| it.role() == Role::Kept).map(|it| &it.name);
    let kept: BTreeSet<&String> = named.chain(held.keep.iter().filter(|_| !is_sure)).collect();
    let mut needs = vec!["delete"];
    if !kept.is_empty() {
        needs.push("delete-data");
        words.push(format!("loses data disk {}, marked `keep`", join(kept, ", ")));
    }
    words.retain(|word| !word.is_empty());
    let building_ms =
        if is_building { inventory.map_or(i64::MAX, |it| it.clock_ms.max(1)) } else { 0 };
    let erasure =
        Erasure { consent: pb::Consent { volumes, building_ms, ..Default::default() }, needs };
    let mut action = action(pb::action::Kind::Delete, record, words.join("; "));
    erasure.announce(&mut action);
    Ok((action, erasure))
}

fn refuse_if_kept(sight: Sight, held: &pb::Protection) -> Result<(), pb::Failure> {
    let Sight { record, guest, inventory, .. } = sight;
    let (target, vmid) = (target_of(record), record.vmid);
    if held.protect {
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
    if inventory.is_some_and(|inventory| !inventory.quorate) {
        return Err(pb::Failure::new(
            pb::Reason::NoQuorum,
            format!("{target} cannot be deleted while {} has no quorum", record.driver),
            "see `pvecm status` there",
        ));
    }
    Ok(())
}

/// The volumes that it has attached, but that are another VMID's.
fn spared(guest: &pb::Guest) -> Option<String> {
    let attached = guest.disks.iter().map(|disk| &disk.volume);
    let volumes: BTreeSet<_> = attached.chain(&guest.volumes).collect();
    let foreign = volumes.into_iter().filter_map(|volume| {
        let owner = owner(volume).filter(|owner| *owner != guest.vmid)?;
        Some(format!("{volume} (of VMID {owner})"))
    });
    Some(join(foreign, ", ")).filter(|list| !list.is_empty()).map(|list| format!("spares {list}"))
}
