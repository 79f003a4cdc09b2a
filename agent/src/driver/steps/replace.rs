//! The steps of a replace: new system disks, from a scratch VM called the donor, under the same VMID.
//!
//! The old disks are only detached, and stay in the VM as unused until it is ready on the new ones.
//! Disks that are kept, or that drover did not make, never move.
//! `Report.swap` holds every config line that is exchanged, from before the first is.

use std::collections::BTreeMap;

use drover_proto::{Vmid, pb};

use super::checks::{any_lock, may_lose_disks};
use super::record::delete_with_ledger;
use super::revert::{self, set_lines, slot_in_use};
use super::{Action, Decision, Need, Question, Seen, erase_rules};
use crate::disks::{Disk, Disks, Side};
use crate::driver::{Guest, Halt, OperationKind, Reason, Step, fail, retry};
use crate::pve::{Call, Config, Drive, disk_swap, same_volume, stamps};
use crate::vm_config::Marker;

/// An earlier swap that this operation is to undo: as a revert, or before a further replace.
fn swap_to_undo(guest: &Guest) -> Option<&pb::Swap> {
    guest.open_swap().filter(|_| guest.order.swaps_disks() && guest.own_swap().is_none())
}

/// The guest's disks if they are still to be swapped, and an error if they cannot be.
pub fn check_swap(guest: &Guest, seen: &Seen) -> Decision<Option<Disks>> {
    let installs = guest.order.is(OperationKind::Replace)
        && !guest.own_swap().is_some_and(|swap| swap.installed);
    if !installs && swap_to_undo(guest).is_none() {
        return Ok(None);
    }
    may_lose_disks(guest, seen)?;
    let snapshots = seen.config.snapshot_list();
    snapshots
        .iter()
        .try_for_each(|snapshot| erase_rules::check_snapshot(&guest.order, snapshot))?;
    let disks = seen.disks()?;
    if let Some(swap) = swap_to_undo(guest) {
        revert::check(guest, swap, seen.config, &disks)?;
    } else if guest.own_swap().is_none() {
        plan_swap(guest, &disks, seen)?;
    }
    Ok(Some(disks))
}

pub fn swap_disks(step: Step, guest: &mut Guest, seen: &Seen) -> Decision {
    let Some(disks) = check_swap(guest, seen)? else { return Ok(Need::Done) };
    if seen.is_running()? {
        let message = "someone started it while its disks were being replaced";
        return retry(Reason::TaskFailed, message, "run `drover retry`");
    }
    let config = seen.config;
    match (step, guest.own_swap().cloned()) {
        (Step::DeleteSnapshots, _) => {
            let Some(last) = config.snapshot_list().pop() else { return Ok(Need::Done) };
            let (call, name) = (Call::delete_snapshot(guest.vmid(), &last.name), &last.name);
            Action::on(config, call, format!("deleting snapshot {name}")).part(name).needed()
        }
        (Step::Restore, _) => match swap_to_undo(guest).cloned() {
            Some(swap) => revert::restore(guest, &swap, config, &disks),
            None => Ok(Need::Done),
        },
        (_, None) => {
            let new_stamps = donor_stamps(guest, seen)?;
            guest.entry.report.swap =
                Some(pb::Swap { new_stamps, ..plan_swap(guest, &disks, seen)? });
            // The swap says which disks are old, so they have to be identified again.
            Err(Question::Disks.into())
        }
        (Step::Detach, Some(_)) => detach_old_disks(guest, config, &disks),
        (Step::Move, Some(swap)) => move_new_disks(guest, &swap, &disks, seen),
        (_, Some(swap)) => fit_hardware(guest, swap, config),
    }
}

fn donor(guest: &Guest, seen: &Seen) -> Decision<(Vmid, Config)> {
    let pb::Errand { donor_vmid, donor_uid, .. } = &guest.order.operation;
    if let Ok(vmid) = Vmid::try_from(*donor_vmid)
        && let Some(config) = seen.config_of(vmid)?
        && Marker::names(&config.description, &guest.ca, vmid, donor_uid)
    {
        return Ok((vmid, config));
    }
    let message = format!("VM {donor_vmid}, which held its new disks, is not on {}", guest.node);
    fail(Reason::TaskFailed, &message, "apply again, or `drover replace` it")
}

/// By the donor's config key. Where a storage knows a volume only by name, a move changes that.
fn donor_stamps(guest: &Guest, seen: &Seen) -> Decision<BTreeMap<String, pb::Stamp>> {
    let (donor, config) = donor(guest, seen)?;
    let (disks, stamps) = (disk_swap::disks(&config), seen.stamps_of((donor, config.into()))?);
    let stamped = |disk: Drive| {
        let stamp = stamps.get(disk.file()).filter(|it| **it != stamps::by_name(disk.file()))?;
        Some((disk.key, stamp.clone()))
    };
    Ok(disks.filter_map(stamped).collect())
}

fn plan_swap(guest: &Guest, disks: &Disks, seen: &Seen) -> Decision<pb::Swap> {
    let (order, config) = (&guest.order, seen.config);
    let (going, staying): (Vec<&Disk>, Vec<&Disk>) = (disks.all.iter())
        .partition(|it| it.info.goes_in_a_replace() && config.get(&it.info.key).is_some());
    erase_rules::check_disks(guest, going.iter().copied())?;
    let old_ids: BTreeMap<String, String> =
        going.iter().map(|it| (it.info.key.clone(), it.info.id.clone())).collect();
    let (keys, (_, donor)) = (Vec::from_iter(old_ids.keys().cloned()), donor(guest, seen)?);
    Ok(pb::Swap {
        donor_uid: order.operation.donor_uid.clone(),
        old_ids,
        staying_ids: staying.iter().map(|disk| disk.info.id.clone()).collect(),
        ..disk_swap::prepare(order.vmid, config, &donor, &keys, &order.settings)
            .map_err(Halt::invalid)?
    })
}

fn detach_old_disks(guest: &mut Guest, config: &Config, disks: &Disks) -> Decision {
    let attached = disks.on_side(Side::Old).filter(|disk| disk.volume.is_attached());
    let keys = Vec::from_iter(attached.map(|disk| disk.info.key.clone()));
    if keys.is_empty() {
        return Ok(Need::Done);
    }
    let call = delete_with_ledger(guest, &keys, config, disks);
    Action::on(config, call, "detaching its old disks").needed()
}

fn move_new_disks(guest: &mut Guest, swap: &pb::Swap, disks: &Disks, seen: &Seen) -> Decision {
    let (vmid, config, new) = (guest.vmid(), seen.config, disk_swap::disks_in(&swap.new));
    let mut occupants = new.iter().filter_map(|disk| config.drive(&disk.key));
    if let Some(other) = occupants.find(|it| !disks.is_new(it.file())) {
        return slot_in_use(&other.key, "its new disk");
    }
    let Some(disk) = new.iter().find(|disk| config.get(&disk.key).is_none()) else {
        return Ok(Need::Done);
    };
    let (donor, donor_config) = donor(guest, seen)?;
    if let Some(wait) = any_lock(donor, &donor_config, seen)? {
        return Ok(wait);
    }
    let (key, detail) = (&disk.key, format!("attaching its new {}", disk.key));
    if let Some(volume) = find_renamed(guest, swap, disk, seen)? {
        return Action::on(config, attach(vmid, config, disk, &volume), detail).part(key).needed();
    }
    if !disk_swap::disks(&donor_config)
        .any(|it| it.key == *key && same_volume(it.file(), disk.file()))
    {
        let message = format!("its new disk {} is no longer in VM {donor}", disk.file());
        let hint = "`drover replace` it, or apply the old file to go back";
        return fail(Reason::TaskFailed, &message, hint);
    }
    if let Some(swap) = guest.entry.report.swap.as_mut().filter(|it| !it.moved.contains(key)) {
        swap.moved.push(key.clone());
    }
    let call = Call::move_disk(donor, key, vmid, &config.digest);
    let mut action = Action::new(call, detail, disk.storage()).allocating(disk.storage());
    action.footprint.keys = vec![key.clone()];
    action.part(key).needed()
}

/// A new disk that is named for the VM already, as when its move was interrupted and the journal lost.
fn find_renamed(
    guest: &Guest,
    swap: &pb::Swap,
    disk: &Drive,
    seen: &Seen,
) -> Decision<Option<String>> {
    let Some((stamp, storage)) = swap.new_stamps.get(&disk.key).zip(disk.storage()) else {
        return Ok(None);
    };
    if donor_stamps(guest, seen)?.contains_key(&disk.key) {
        return Ok(None);
    }
    let mut stamps = seen.stamps_on(storage.to_owned())?.into_iter();
    Ok(stamps.find(|(_, its)| its.matches(stamp)).map(|(volume, _)| volume))
}

/// Attaches the volume `renamed` as the donor had `disk`.
pub fn attach(vmid: Vmid, config: &Config, disk: &Drive, renamed: &str) -> Call {
    let mut props = disk.props.clone();
    // A folder's listing does not say which base a linked clone is of, but its id must.
    let name = renamed.split_once(':').map_or("", |(_, name)| name);
    props.head = Some(match disk.file().split('/').collect::<Vec<_>>()[..] {
        [folder, base, _, _] => format!("{folder}/{base}/{name}"),
        _ => renamed.to_owned(),
    });
    Call::set(vmid, &config.digest).option(&disk.key, props)
}

fn fit_hardware(guest: &mut Guest, swap: pb::Swap, config: &Config) -> Decision {
    let disks = Vec::from_iter(disk_swap::disks_in(&swap.new).into_iter().map(|disk| disk.key));
    let hardware = swap.new.clone().into_iter().filter(|(key, _)| !disks.contains(key)).collect();
    if let Some(call) = set_lines(guest.vmid(), config, &hardware) {
        return Action::on(config, call, "fitting its hardware to the new disks").needed();
    }
    guest.entry.report.swap = Some(pb::Swap { installed: true, ..swap });
    guest.entry.report.system_disks = disks;
    Ok(Need::Done)
}
