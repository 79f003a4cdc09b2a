//! What deleting a guest erases, and what forbids it.
//!
//! A delete's `why` is part of a saved plan's digest, so its wording here is fixed.

use std::collections::BTreeSet;

use drover_proto::pb::owned_volume::Role;
use drover_proto::{Allow, pb};

use super::consent::Consent;
use super::old_agent::owner_of;
use super::volumes::ObservedGuest;
use crate::plan::cluster::volumes_in;
use crate::plan::model::Inventories;
use crate::plan::model::{action, is_settled, is_working, join, lost_its_marker, target_of};
use crate::store::GuestRecord;

/// The deletion of a guest, with the consents it needs and the disks it erases.
pub fn delete_action(
    record: &GuestRecord,
    why: &str,
    inventories: &Inventories,
) -> Result<pb::Action, pb::Failure> {
    delete_now(record, why, inventories).map(|(action, _)| action)
}

/// Like `delete_action`, with the record that orders the deletion.
pub fn delete_now(
    record: &GuestRecord,
    why: &str,
    inventories: &Inventories,
) -> Result<(pb::Action, GuestRecord), pb::Failure> {
    plan_delete(ObservedGuest::find(record, inventories), why)
}

pub fn plan_delete(
    observed: ObservedGuest,
    why: &str,
) -> Result<(pb::Action, GuestRecord), pb::Failure> {
    let (action, consent) = deletion(observed, why)?;
    let mut record = GuestRecord { collisions: 0, queued: None, ..observed.record.clone() };
    record.revise_with(pb::Goal::Absent, consent.erases);
    Ok((action, record))
}

/// The volumes that are erased with a base, preset or replica.
pub fn volumes_of(
    record: &GuestRecord,
    inventories: &Inventories,
) -> Result<Vec<pb::OwnedVolume>, pb::Failure> {
    Ok(ObservedGuest::find(record, inventories).volumes()?.unwrap_or_default().volumes)
}

pub fn deletion(observed: ObservedGuest, why: &str) -> Result<(pb::Action, Consent), pb::Failure> {
    let ObservedGuest { record, guest, inventory, .. } = observed;
    let (target, vmid, protection) = (target_of(record), record.vmid, observed.protection());
    check_deletable(observed, protection.protect)?;

    let may_exist = guest.is_some() || inventory.is_none() || lost_its_marker(record);
    // A build under way may make disks between this plan and its execution.
    let is_building = is_working(record) && !is_settled(record);
    let owned = if may_exist { observed.volumes()? } else { Some(Default::default()) };
    let mut clauses = vec![why.to_owned()];
    match guest {
        _ if owned.is_none() && is_settled(record) => {
            let message =
                format!("{target} cannot be deleted while its disks cannot be seen and named");
            let hint = format!(
                "see `drover status` and `drover nodes`; `drover release {target}` lets go of it as it is"
            );
            return Err(pb::Failure::new(pb::Reason::NotSupported, message, hint));
        }
        Some(guest) => clauses.extend(foreign_volumes_note(guest)),
        None if inventory.is_none() => clauses.push(format!(
            "{} is silent, so it and its disks are erased when that node is back",
            record.driver
        )),
        None if lost_its_marker(record) => clauses.push(format!(
            "VM {vmid} has lost drover's marker and is not touched until that is back"
        )),
        None if is_working(record) => {}
        None if record.was_made() => clauses.push("it is already gone".to_owned()),
        None => clauses.push("it was never made".to_owned()),
    }
    clauses.extend(is_building.then(|| "whatever was built of it is erased".to_owned()));

    // Where the volumes may be incomplete or ambiguous, every `keep` on record counts.
    let is_sure = !is_building && owned.as_ref().is_some_and(|it| it.old_agent.is_none());
    let volumes = owned.unwrap_or_default().volumes;
    let named = volumes.iter().filter(|it| it.role() == Role::Kept).map(|it| &it.name);
    let kept = BTreeSet::from_iter(named.chain(protection.keep.iter().filter(|_| !is_sure)));
    let mut needs = BTreeSet::from([Allow::Delete]);
    if !kept.is_empty() {
        needs.insert(Allow::DeleteData);
        clauses.push(format!("loses data disk {}, marked `keep`", join(kept, ", ")));
    }
    clauses.retain(|clause| !clause.is_empty());
    let building_ms =
        if is_building { inventory.map_or(i64::MAX, |it| it.clock_ms.max(1)) } else { 0 };
    let consent =
        Consent { erases: pb::Consent { volumes, building_ms, ..Default::default() }, needs };
    let mut action = action(pb::action::Kind::Delete, record, clauses.join("; "));
    consent.announce(&mut action);
    Ok((action, consent))
}

fn check_deletable(observed: ObservedGuest, protect: bool) -> Result<(), pb::Failure> {
    let ObservedGuest { record, guest, inventory, .. } = observed;
    let (target, vmid) = (target_of(record), record.vmid);
    if protect {
        let message = format!("{target} has `protect: true` and cannot be deleted");
        let hint = format!(
            "apply the file with this VM in it and `protect: false`, then delete it; \
             `drover release {target}` lets go of it and leaves it as it is"
        );
        return Err(pb::Failure::new(pb::Reason::Protected, message, hint));
    }
    if let Some(guest) = guest.filter(|guest| guest.protected) {
        let message = format!("{target} has Proxmox's protection flag and cannot be deleted");
        let hint = format!("run `qm set {vmid} --protection 0` on {}", guest.node);
        return Err(pb::Failure::new(pb::Reason::Protected, message, hint));
    }
    if inventory.is_some_and(|inventory| !inventory.quorate) {
        let message = format!("{target} cannot be deleted while {} has no quorum", record.driver);
        return Err(pb::Failure::new(pb::Reason::NoQuorum, message, "see `pvecm status` there"));
    }
    Ok(())
}

/// Names the attached volumes that belong to another VMID, and so are not erased.
fn foreign_volumes_note(guest: &pb::Guest) -> Option<String> {
    let foreign = BTreeSet::from_iter(volumes_in(guest)).into_iter().filter_map(|volume| {
        let owner = owner_of(volume).filter(|owner| *owner != guest.vmid)?;
        Some(format!("{volume} (of VMID {owner})"))
    });
    Some(join(foreign, ", ")).filter(|list| !list.is_empty()).map(|list| format!("spares {list}"))
}
