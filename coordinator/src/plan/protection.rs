//! `protect` and `keep` as they stand, between the store's copy and the node's.

use std::borrow::Cow;

use drover_proto::pb;
use drover_proto::pb::owned_volume::{Role, Side};
use drover_proto::pb::report::State;

use super::asked::Change;
use super::diff::Kept;
use crate::store::GuestRecord;

/// What the node holds, or will once it has its order. It may be more than a restored store knows of.
pub fn held(record: &GuestRecord, guest: Option<&pb::Guest>) -> pb::Protection {
    let reported = record.report.as_ref().and_then(|report| report.protection.as_ref());
    let copies = reported.into_iter().chain(guest.and_then(|guest| guest.protection.as_ref()));
    let on_node = copies.fold(pb::Protection::default(), |all, copy| all.latest(copy));
    on_node.updated_by(&record.protection())
}

impl Kept<'_> {
    pub fn protection(&self) -> pb::Protection {
        held(self.record, self.guest)
    }

    fn volumes(&self) -> impl Iterator<Item = &pb::OwnedVolume> {
        self.guest.into_iter().flat_map(|guest| &guest.holdings).flat_map(|it| &it.volumes)
    }

    /// After the apply. A kept disk that has left the file stays kept for as long as it exists.
    pub fn wanted_protection(&self) -> pb::Protection {
        let (held, spec) = (self.protection(), &*self.vm.spec);
        let holdings = self.guest.and_then(|guest| guest.holdings.as_ref());
        let is_seen = holdings.is_some_and(|holdings| holdings.trouble.is_empty());
        let lingers = |name: &&String| {
            !spec.data_disks.iter().any(|disk| disk.name == **name)
                && (!is_seen || self.volumes().any(|volume| volume.name == **name))
        };
        let named = spec.data_disks.iter().filter(|disk| disk.keep).map(|disk| &disk.name);
        let keep = named.chain(held.keep.iter().filter(lingers)).cloned();
        let wanted = pb::Protection::new(spec.protect, keep, held.serial);
        // Only a plan that has seen the node's copy may lift anything there.
        let supersedes = wanted != held && !self.is_out_of_reach();
        pb::Protection { serial: held.serial.saturating_add(supersedes.into()), ..wanted }
    }

    /// The record's settings, with the data disks that the VM really has and `keep` as it really stands.
    pub fn settings_as_held(&self) -> Cow<'_, pb::Settings> {
        let record = self.record;
        let mut settings = record.recipe.settings.as_ref().map(Cow::Borrowed).unwrap_or_default();
        let held = self.protection();
        if settings.data_disks.iter().any(|disk| disk.keep != held.keeps(&disk.name)) {
            for disk in &mut settings.to_mut().data_disks {
                disk.keep = held.keeps(&disk.name);
            }
        }
        // Left by a removal that did not end, or added since the backup that the store is from.
        let is_data = |it: &&pb::OwnedVolume| {
            matches!(it.role(), Role::Data | Role::Kept) && it.side() != Side::Old && !it.stand_in
        };
        for volume in self.volumes().filter(is_data).filter(|_| record.state() != State::Working) {
            if !settings.has_data_disk(&volume.name) {
                settings.to_mut().data_disks.push(pb::DataDisk {
                    name: volume.name.clone(),
                    bytes: volume.bytes,
                    storage: volume.volume.split(':').next().unwrap_or_default().to_owned(),
                    keep: held.keeps(&volume.name),
                });
            }
        }
        settings
    }

    /// Adds what differs between the file and the VM, although the file is as the record has it.
    pub fn add_protection_changes(&self, changes: &mut Vec<Change>) {
        let (spec, held) = (&*self.vm.spec, self.protection());
        let flag = |on: bool| on.then_some("true");
        let protect = Change { key: "protect", old: flag(held.protect), new: flag(spec.protect) };
        let disks = &self.settings_as_held().data_disks;
        let is_in_the_file = |held: &pb::DataDisk| {
            spec.data_disks.iter().any(|disk| (&disk.name, disk.keep) == (&held.name, held.keep))
        };
        for (change, differs) in [
            (protect, held.protect != spec.protect),
            (Change { key: "data_disks", old: None, new: None }, !disks.iter().all(is_in_the_file)),
        ] {
            if differs && !changes.iter().any(|it| it.key == change.key) {
                changes.push(change);
            }
        }
    }
}
