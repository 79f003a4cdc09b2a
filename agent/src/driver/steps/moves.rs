//! `MoveDisk`, `MoveVm`, `Claim` and `CloudInit`: taking a VM's disks to another storage, and the VM to another node.
//!
//! The order passes to whichever node has the config, and that node runs all steps from the start.

use std::collections::BTreeSet;

use drover_proto::pb::Destination;
use drover_proto::pb::disk::Kind;
use drover_proto::{NodeName, Size};

use super::power::wait_for_ha;
use super::{Action, Decision, Need, Seen};
use crate::driver::{Condition, Guest, Halt, Reason, fail, invalid, retry};
use crate::journal::{Footprint, Target};
use crate::pve::drive::{Drive, storage_of, total_bytes};
use crate::pve::props::is_true;
use crate::pve::storage::{Storage, find};
use crate::pve::{Call, Config, is_among};
use crate::queue::Weight;

fn is_shared(storages: &[Storage], volume: &str) -> bool {
    find(storages, storage_of(volume)).is_some_and(Storage::is_shared)
}

/// The disks that are to go to the new storage on this node, and have not yet.
fn disks_to_move(guest: &Guest, to: &Destination, config: &Config) -> Vec<Drive> {
    let later = to.disks_after.iter().filter(|_| to.node == *guest.node);
    let drives = to.disks_before.iter().chain(later).filter_map(|key| config.drive(key));
    let is_own =
        |it: &Drive| it.kind().is_some() && config.owner_of(it.file()) == Some(guest.vmid());
    drives.filter(|it| is_own(it) && it.storage() != Some(&to.storage)).collect()
}

/// It can move only while stopped, and has some of the way still to go.
pub fn needs_stop(guest: &Guest, config: &Config) -> bool {
    let to = guest.order.destination().filter(|to| to.stop);
    to.is_some_and(|to| to.node != *guest.node || !disks_to_move(guest, to, config).is_empty())
}

/// The plan holds only for the two nodes that it was made for.
pub fn check_node(guest: &Guest) -> Decision<()> {
    let Some(to) = guest.order.destination().filter(|_| guest.has_work()) else { return Ok(()) };
    if to.node == *guest.node || (to.from == *guest.node && !to.lost) {
        return Ok(());
    }
    let message = format!(
        "it was not moved from {} to {}, since it is on {} now",
        to.from, to.node, guest.node
    );
    fail(
        Reason::NotOurs,
        &message,
        &format!("`drover cancel {}` leaves it there", guest.order.target()),
    )
}

pub fn move_disk(guest: &Guest, seen: &Seen) -> Decision {
    let (vmid, config) = (guest.vmid(), seen.config);
    let Some(to) = guest.order.destination() else { return Ok(Need::Done) };
    let Some(disk) = disks_to_move(guest, to, config).into_iter().next() else {
        return Ok(Need::Done);
    };
    let (storages, id) = (seen.storages()?, &to.storage);
    let Some(storage) = find(&storages, Some(id)).filter(|it| it.holds("images")) else {
        return invalid(&format!("{} has no storage `{id}` that holds disk images", guest.node));
    };
    // As for a new VM: qcow2 where only that takes snapshots, and raw where qcow2 could never leave again.
    let format = match disk.kind() {
        Some(Kind::Data | Kind::Efi) if storage.wants_qcow2() => Some("qcow2"),
        _ => storage.traps_qcow2().then_some("raw"),
    };
    let call = Call::move_to_storage(vmid, &config.digest, &disk.key, id, format);
    let footprint = Footprint {
        erases: vec![disk.file().to_owned()],
        // Proxmox only warns of an original that it cannot free.
        leaves_some: true,
        keys: vec![disk.key.clone()],
        process: seen.process()?,
        ..Footprint::default()
    };
    let action = Action::new(call, format!("moving {} to {id}", disk.key), Some(id));
    let total_bytes = disk.size().unwrap_or_default().0;
    Action { weight: Weight::Copy, total_bytes, footprint, ..action }
        .allocating([id])
        .part(&disk.key)
        .needed()
}

pub fn move_vm(guest: &mut Guest, seen: &Seen) -> Decision {
    let (vmid, config) = (guest.vmid(), seen.config);
    let to = guest.order.destination().filter(|to| to.node != *guest.node).cloned();
    let Some(to) = to else { return Ok(Need::Done) };
    let (under_ha, process) = (seen.is_under_ha()?, seen.process()?);
    if under_ha && seen.has_acted() {
        return follow_ha(guest, &to, seen);
    }
    // The next node takes the VM for ready only when it has probed it.
    guest.set(Condition::Ready, false);
    let storage = to.migrates_to_storage.then_some(to.storage.as_str());
    let live = if process.is_some() { " live" } else { "" };
    let action = Action::on(
        config,
        Call::move_vm(vmid, &to.node, storage, under_ha),
        format!("moving{live} to {}", to.node),
    );
    if under_ha {
        return action.needed();
    }
    let mut footprint = migration_footprint(guest, config, &seen.storages()?, &to.node, storage);
    if seen.replication_jobs()?.iter().any(|job| job.target == to.node) {
        // The job turns round, and what it replicates stays here as the replica.
        let drives = config.drives();
        let is_skipped = |it: &&Drive| {
            it.kind() == Some(Kind::CloudInit)
                || it.props.get("replicate").is_some_and(|on| !is_true(on))
        };
        footprint
            .erases
            .retain(|volume| drives.iter().filter(is_skipped).any(|it| it.file() == volume));
    }
    let drives = config.drives();
    let disk_bytes = total_bytes(drives.iter().filter(|it| is_among(&footprint.erases, it.file())));
    let memory = process.as_ref().map_or(0, |_| Size::from_mib(config.memory_mib()).0);
    let weight = if footprint.erases.is_empty() { Weight::Waiting } else { Weight::Copy };
    let footprint = Footprint { process, ..footprint };
    Action { weight, total_bytes: disk_bytes.saturating_add(memory), footprint, ..action }.needed()
}

/// A migration copies the guest's own local volumes to `storage`, or else to storages of the same names.
pub fn migration_footprint(
    guest: &Guest,
    config: &Config,
    storages: &[Storage],
    node: &str,
    storage: Option<&str>,
) -> Footprint {
    let mut erases = config.volumes_of(guest.vmid());
    erases.retain(|volume| !is_shared(storages, volume));
    let from = erases.iter().filter_map(|volume| storage_of(volume));
    let storages = BTreeSet::from_iter(from.map(|from| storage.unwrap_or(from).to_owned()));
    let slots = config.drives().iter().map(|it| (it.key.clone(), it.file().to_owned())).collect();
    let (node, storages) = (node.to_owned(), Vec::from_iter(storages));
    let target = Target { node, storages, slots, ..Target::default() };
    Footprint { erases, target: Some(target), ..Footprint::default() }
}

/// HA runs the migration as a task of its own, and tells no one if that fails.
fn follow_ha(guest: &Guest, to: &Destination, seen: &Seen) -> Decision {
    if seen.lock_holder(guest.vmid())?.is_some() {
        return Ok(Need::wait(format!("HA is moving it to {}", to.node)));
    }
    match seen.ha_migration_failure()? {
        Some(failure) => Err(Halt::Failed(failure).into()),
        // HA drops a request that finds the resource between two states.
        None if seen.ha_is_overdue()? => retry(
            Reason::TaskFailed,
            "HA has not begun to move it",
            "see `ha-manager status`, then run `drover retry`",
        ),
        None => Ok(wait_for_ha(guest, "move")),
    }
}

/// The next node takes over only when no task here is still finishing the migration.
pub fn hand_over(guest: &Guest, to: &NodeName, seen: &Seen) -> Decision {
    match guest.order.destination().is_some() && seen.lock_holder(guest.vmid())?.is_some() {
        true => Ok(Need::wait(format!("arriving on {to}"))),
        false => Err(Halt::Lost.into()),
    }
}

/// A local cloud-init drive has stayed on the lost node. A start would make it anew, but until then no migration works.
pub fn remake_cloud_init(guest: &Guest, seen: &Seen) -> Decision {
    let storages = seen.storages()?;
    let is_local = |it: &Drive| !is_shared(&storages, it.file());
    let is_lost =
        seen.config.drives().iter().any(|it| it.kind() == Some(Kind::CloudInit) && is_local(it));
    if !is_lost || seen.has_acted() {
        return Ok(Need::Done);
    }
    Action::new(Call::update_cloud_init(guest.vmid()), "writing its cloud-init drive", None)
        .needed()
}

/// Fails unless the VM may be taken from its lost node, where it has `config`.
pub fn check_claim(
    to: &Destination,
    config: &Config,
    storages: &[Storage],
    is_online: bool,
) -> Result<(), Halt> {
    let from = &to.from;
    if is_online {
        let message = format!("it was left on {from}, which is online again");
        return fail(
            Reason::NotOurs,
            &message,
            &format!("`drover node uncordon {from}` puts that node back to work"),
        );
    }
    // A cloud-init drive is written anew.
    let cloud_init = config.drives().into_iter().filter(|it| it.kind() == Some(Kind::CloudInit));
    let listed = Vec::from_iter(
        cloud_init
            .map(|it| it.file().to_owned())
            .chain(to.lost_volumes.clone())
            .chain(to.replicated_volumes.clone()),
    );
    match config.volumes().into_iter().find(|it| !is_shared(storages, it) && !is_among(&listed, it))
    {
        None => Ok(()),
        Some(volume) => {
            let message = format!(
                "it was left on {from}: it would lose {volume}, which no approved plan lists"
            );
            fail(
                Reason::Protected,
                &message,
                &format!("run `drover node lost {from} --powered-off` again"),
            )
        }
    }
}
