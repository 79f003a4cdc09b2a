//! `Import` and `Clone`: the command that brings a guest into being.

use std::collections::BTreeSet;

use drover_proto::pb::disk::Kind;
use drover_proto::pb::recipe::Origin;
use drover_proto::{Size, Vmid, pb};

use super::checks::{any_lock, check_again, config_lock, wait_for_flock};
use super::{Action, Decision, Need, Seen};
use crate::driver::{Guest, Halt, Presence, Reason, State, Step, Wait, fail, invalid};
use crate::pve::call::{Call, CloneOptions};
use crate::pve::drive::{Drive, total_bytes};
use crate::pve::facts::clone_obstacles;
use crate::pve::failures::VMID_HINT;
use crate::pve::{Config, Storage, disk_swap};
use crate::queue::Weight;
use crate::vm_config::Marker;

/// LVM rounds a disk up to its extents, so a base can be this much larger than its image.
const ROUNDING_MIB: u64 = 4;

const BASE_NOTES: &str = "A base template that drover clones VMs from. `drover image prune` removes it once nothing needs it.";

/// The state of a template that is to be cloned.
enum Source {
    Building,
    Ready(Vmid, Config),
    Failed,
    Gone(u32),
}

/// The VMID is free.
pub fn create(guest: &mut Guest, seen: &Seen) -> Decision {
    guest.forget_machine();
    if let Some(wait) = any_lock(guest.vmid(), &Config::default(), seen)? {
        return Ok(wait);
    }
    match &guest.order.spec.origin {
        Some(Origin::FromImage(origin)) => import(guest, origin, seen),
        Some(Origin::FromTemplate(origin)) => clone(guest, origin, seen),
        None => invalid("this agent does not know how to make such a guest; upgrade it"),
    }
}

/// With the journal lost, an unmarked stub that is still being made may be ours. Its end will tell.
pub fn under_taken_vmid(step: Step, holder: &str, guest: &mut Guest, seen: &Seen) -> Decision {
    let vmid = guest.vmid();
    if guest.order.last_report.step == step.to_string() {
        let in_progress = seen.is_being_worked_on()?;
        // Read after that, since the task may have ended well in between.
        let stub = seen.config_of(vmid)?.filter(|config| in_progress && config.is_stub());
        if !matches!(seen.presence()?, Presence::Foreign(_)) {
            return Ok(check_again(guest));
        }
        if let Some(stub) = stub
            && let Some(wait) = any_lock(vmid, &stub, seen)?
        {
            return Ok(wait);
        }
    }
    vmid_taken(guest, holder)
}

pub fn vmid_taken<T, E: From<Halt>>(guest: &mut Guest, holder: &str) -> Result<T, E> {
    guest.forget_machine();
    fail(Reason::VmidTaken, &format!("VMID {} is taken by {holder}", guest.vmid()), VMID_HINT)
}

/// The disks of a fresh clone are the ones that a replace will swap.
pub fn note_system_disks(guest: &mut Guest, config: &Config) -> Need {
    if guest.entry.report.system_disks.is_empty() {
        guest.entry.report.system_disks = disk_swap::disks(config).map(|drive| drive.key).collect();
    }
    Need::Done
}

fn import(guest: &Guest, origin: &pb::FromImage, seen: &Seen) -> Decision {
    let (order, storage) = (&guest.order, disk_storage(guest, &origin.storage, seen)?);
    let unfetched = || Halt::from(std::io::Error::other("the image has not been fetched"));
    let (image, id) = (guest.image.as_ref().ok_or_else(unfetched)?, &storage.id);
    let description = guest.marker().added_to(BASE_NOTES);
    let call = Call::import(order.vmid, &order.name, &description, &storage, image);
    let action = Action::new(call, format!("importing to {id}"), Some(id)).allocating([id]);
    let total_bytes = order.image.as_ref().map_or(0, |image| image.virtual_bytes);
    Action { weight: Weight::Copy, total_bytes, ..action }.needed()
}

fn disk_storage(guest: &Guest, id: &str, seen: &Seen) -> Decision<Storage> {
    match seen.storages()?.into_iter().find(|it| it.id == id).filter(|it| it.holds("images")) {
        Some(storage) => Ok(storage),
        None => invalid(&format!("{} has no storage `{id}` that holds disk images", guest.node)),
    }
}

/// One of drover's own templates if `uid` is set, else the user's template at `vmid`.
fn source(guest: &Guest, uid: &str, vmid: u32, seen: &Seen) -> Decision<Source> {
    let (vmid, state) = match uid {
        "" => (vmid, State::Ready),
        _ => seen.report_of(uid.to_owned())?.unwrap_or((vmid, State::Working)),
    };
    let is_it = |vmid, config: &Config| {
        config.is_template()
            && (uid.is_empty() || Marker::names(&config.description, &guest.ca, vmid, uid))
    };
    Ok(match (state, Vmid::try_from(vmid)) {
        (State::Working, _) => Source::Building,
        (State::Ready, Ok(source)) => match seen.config_of(source)? {
            Some(config) if is_it(source, &config) => Source::Ready(source, config),
            _ => Source::Gone(vmid),
        },
        (State::Ready, Err(_)) => Source::Gone(vmid),
        _ => Source::Failed,
    })
}

fn clone(guest: &Guest, origin: &pb::FromTemplate, seen: &Seen) -> Decision {
    let Guest { order, node, .. } = guest;
    // A preset only saves time, so no VM fails for want of it.
    let found = match order.preset.as_ref().map(|uid| source(guest, uid, 0, seen)).transpose()? {
        Some(preset @ (Source::Building | Source::Ready(..))) => preset,
        _ => source(guest, &origin.uid, origin.vmid, seen)?,
    };
    let (source, config) = match found {
        Source::Ready(source, config) => (source, config),
        Source::Gone(vmid) => {
            return invalid(&format!("VM {vmid} is no longer that template on {node}"));
        }
        // The coordinator ends the wait for one that has failed. An older one matches on this text.
        Source::Building | Source::Failed => {
            let detail = "waiting for its template".into();
            return Ok(Need::Wait { kind: Wait::Template, detail, on_timeout: None });
        }
    };
    if let Some(wait) = config_lock(source, &config, seen)? {
        return Ok(wait);
    }
    // Clones share their source's flock.
    if let Some(holder) = seen.exclusive_flock_holder(source)? {
        return Ok(wait_for_flock(source, &holder));
    }
    if let Some(obstacle) = clone_obstacles(&config).first() {
        return invalid(&format!("template {source} cannot be cloned: {obstacle}"));
    }
    let boot = config.boot_disk();
    if let Some((wanted, held)) =
        order.settings.disk_bytes.map(Size).zip(boot.as_ref().and_then(Drive::size))
        && wanted.mib() + ROUNDING_MIB < held.mib()
    {
        return invalid(&format!(
            "disk is {wanted}, but its source is {held}, and disks cannot shrink"
        ));
    }

    let disks = Vec::from_iter(config.drives().into_iter().filter(|drive| drive.kind().is_some()));
    let target = Some(origin.storage.as_str()).filter(|id| !id.is_empty());
    let storages: BTreeSet<&str> = match target {
        Some(id) => disk_storage(guest, id, seen).map(|_| [id].into())?,
        None => disks.iter().filter_map(Drive::storage).collect(),
    };
    let mut used = seen.storages()?.into_iter().filter(|it| storages.contains(it.id.as_str()));
    // Migration never converts, and only raw can go to storage that has no files.
    let sends_qcow2 =
        origin.migrate_storage.is_empty() && used.all(|it| it.wants_qcow2() && !it.traps_qcow2());
    let is_base = config.description.starts_with(BASE_NOTES) && !order.spec.template;
    let inherited = if is_base { "" } else { &config.description };
    let notes = order.settings.description.as_deref().unwrap_or(inherited);
    let options = CloneOptions {
        name: &order.name,
        description: &guest.marker().added_to(notes),
        full: origin.full,
        storage: target.filter(|_| origin.full),
        format: (origin.migrate && !sends_qcow2).then_some("raw"),
        target: (order.spec.node != **node && !origin.migrate).then_some(&order.spec.node),
    };
    let (weight, detail) =
        if origin.full { (Weight::Copy, "copying its disks") } else { (Weight::Light, "cloning") };
    let queue = target.or_else(|| boot.as_ref()?.storage());
    let action = Action::new(Call::clone_of(source, order.vmid, &options), detail, queue);
    let copied = disks.iter().filter(|disk| origin.full && disk.kind() == Some(Kind::Data));
    Action { weight, total_bytes: total_bytes(copied), ..action.allocating(storages) }.needed()
}
