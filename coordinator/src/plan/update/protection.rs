//! How an apply changes a VM's `protect` and `keep`.

use std::borrow::Cow;

use drover_proto::pb;
use drover_proto::pb::owned_volume::{Role, Side};
use drover_proto::vm_settings::Key;

use crate::plan::diff::{ConfigChange, ExistingVm};
use crate::plan::model::{is_working, settings_of};

fn volumes<'a>(existing: &ExistingVm<'a>) -> impl Iterator<Item = &'a pb::OwnedVolume> + use<'a> {
    existing.guest.into_iter().flat_map(|guest| &guest.holdings).flat_map(|it| &it.volumes)
}

/// The protection after the apply. A kept disk that has left the file stays kept while it exists.
pub fn wanted_protection(existing: &ExistingVm) -> pb::Protection {
    let (held, spec) = (existing.protection(), &*existing.vm.spec);
    let holdings = existing.guest.and_then(|guest| guest.holdings.as_ref());
    let are_volumes_known = holdings.is_some_and(|holdings| holdings.trouble.is_empty());
    let still_exists = |name: &&String| {
        !spec.data_disks.iter().any(|disk| disk.name == **name)
            && (!are_volumes_known || volumes(existing).any(|volume| volume.name == **name))
    };
    let named = spec.data_disks.iter().filter(|disk| disk.keep).map(|disk| &disk.name);
    let keep = named.chain(held.keep.iter().filter(still_exists)).cloned();
    let wanted = pb::Protection::new(spec.protect, keep, held.serial);
    // Only a plan that has seen the node's copy may lift anything there.
    let supersedes = wanted != held && !existing.is_unreachable();
    pb::Protection { serial: held.serial.saturating_add(supersedes.into()), ..wanted }
}

/// The record's settings, with the data disks that the VM really has and `keep` as it really stands.
pub fn actual_settings<'a>(existing: &ExistingVm<'a>) -> Cow<'a, pb::Settings> {
    let record = existing.record;
    let mut settings = Cow::Borrowed(settings_of(&record.recipe));
    let held = existing.protection();
    if settings.data_disks.iter().any(|disk| disk.keep != held.keeps(&disk.name)) {
        for disk in &mut settings.to_mut().data_disks {
            disk.keep = held.keeps(&disk.name);
        }
    }
    // Left by a removal that did not end, or added since the backup that the store is from.
    let is_data = |it: &&pb::OwnedVolume| {
        matches!(it.role(), Role::Data | Role::Kept) && it.side() != Side::Old && !it.stand_in
    };
    for volume in volumes(existing).filter(is_data).filter(|_| !is_working(record)) {
        if !settings.has_data_disk(&volume.name) {
            settings.to_mut().data_disks.push(pb::DataDisk {
                name: volume.name.clone(),
                bytes: volume.bytes,
                storage: volume.volume.split(':').next().unwrap_or_default().to_owned(),
                keep: held.keeps(&volume.name),
                ..Default::default()
            });
        }
    }
    settings
}

/// Adds where the file differs from the node's protection, even though it matches the record.
pub fn add_protection_changes(existing: &ExistingVm, keys: &mut Vec<ConfigChange>) {
    let (spec, held) = (&*existing.vm.spec, existing.protection());
    let flag = |on: bool| on.then_some("true");
    let (old, new) = (flag(held.protect), flag(spec.protect));
    let protect = ConfigChange { field: Key::Protect.into(), old, new };
    let disks = &actual_settings(existing).data_disks;
    let is_in_the_file = |held: &pb::DataDisk| {
        spec.data_disks.iter().any(|disk| (&disk.name, disk.keep) == (&held.name, held.keep))
    };
    let data_disks = ConfigChange { field: Key::DataDisks.into(), old: None, new: None };
    let disks_differ = !disks.iter().all(is_in_the_file);
    for (change, differs) in [(protect, held.protect != spec.protect), (data_disks, disks_differ)] {
        if differs && !keys.iter().any(|it| it.field == change.field) {
            keys.push(change);
        }
    }
}
