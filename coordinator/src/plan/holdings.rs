//! A guest's volumes as a plan names them, and what stands in for that with an agent of release 0.2.

use std::collections::BTreeSet;

use drover_proto::pb;
use drover_proto::pb::disk::Kind;
use drover_proto::pb::owned_volume::{Attachment, Role, Side};

use super::view::target_of;
use crate::store::GuestRecord;

#[derive(Default)]
pub struct Holdings {
    pub volumes: Vec<pb::OwnedVolume>,
    pub snapshots: Vec<pb::Snapshot>,
    pub old_agent: Option<OldAgent>,
}

/// It erases by slot and serial, whatever the plan names.
#[derive(Default)]
pub struct OldAgent {
    /// Why a replace by it might erase another disk than the plan says.
    pub doubt: Option<String>,
    pub has_snapshots: bool,
    /// The slot of a disk whose deletion may be pending.
    pub armed: Option<String>,
}

/// What a plan has to go by.
#[derive(Clone, Copy)]
pub struct Sight<'a> {
    pub record: &'a GuestRecord,
    /// It carries the record's mark.
    pub guest: Option<&'a pb::Guest>,
    /// Of the guest's own node; unset while that is disconnected.
    pub inventory: Option<&'a pb::Inventory>,
    /// The user's template that it was cloned from.
    pub template: Option<&'a pb::Guest>,
}

impl Sight<'_> {
    pub fn protection(&self) -> pb::Protection {
        super::protection::held(self.record, self.guest)
    }

    /// Unset when nobody has ever said. For a guest that cannot be seen now, they are as last reported.
    pub fn holdings(&self) -> Result<Option<Holdings>, pb::Failure> {
        let reported = self.record.report.as_ref().and_then(|report| report.holdings.as_ref());
        let (held, seen) = (self.protection(), self.guest.zip(self.inventory));
        let mut holdings = match (seen.map_or(reported, |(it, _)| it.holdings.as_ref()), self.guest)
        {
            (Some(told), _) if !told.trouble.is_empty() => {
                let target = target_of(self.record);
                return Err(pb::Failure::new(
                    pb::Reason::StorageUnavailable,
                    format!(
                        "the disks of {target} cannot be named, and so not erased: {}",
                        told.trouble
                    ),
                    format!("see `pvesm status` on {}", self.record.node()),
                ));
            }
            (Some(told), _) => Holdings {
                volumes: told.volumes.clone(),
                snapshots: told.snapshots.clone(),
                old_agent: None,
            },
            (None, Some(guest)) => self.guess(guest, &held),
            (None, None) => return Ok(None),
        };
        for volume in &mut holdings.volumes {
            if volume.role() == Role::Data && held.keeps(&volume.name) {
                volume.set_role(Role::Kept);
            }
            // Only an attached disk has its size in the config.
            if volume.bytes == 0 || volume.attachment() == Attachment::Unused {
                let listed = self.inventory.iter().flat_map(|it| &it.storages);
                let storages = listed.filter(|it| volume.volume.split(':').next() == Some(&it.id));
                let mut listed = storages.flat_map(|storage| &storage.volumes);
                let listed = listed.find(|it| it.id == volume.volume).map_or(0, |it| it.bytes);
                volume.bytes = volume.bytes.max(listed);
            }
        }
        Ok(Some(holdings))
    }

    /// An agent of release 0.2 tells neither serials nor identities, so slots and sizes have to do.
    fn guess(&self, guest: &pb::Guest, held: &pb::Protection) -> Holdings {
        let attached = guest.disks.iter().map(|disk| &disk.volume);
        let mut owned: BTreeSet<&String> = attached.chain(&guest.volumes).collect();
        owned.retain(|volume| owner(volume) == Some(guest.vmid));
        let mut old_agent = OldAgent { has_snapshots: guest.snapshots > 0, ..Default::default() };
        let mut volumes = Vec::new();
        for volume in owned {
            let mut named = pb::OwnedVolume { volume: volume.clone(), ..Default::default() };
            named.set_attachment(Attachment::Unused);
            if let Some(disk) = guest.disks.iter().find(|disk| disk.volume == *volume) {
                (named.key, named.bytes) = (disk.key.clone(), disk.bytes);
                let is_cloud_init = disk.kind() == Kind::CloudInit;
                named.set_attachment(if is_cloud_init {
                    Attachment::CloudInit
                } else {
                    Attachment::Drive
                });
                match self.guess_role(guest, disk, held) {
                    Ok((role, name)) => (named.role, named.name) = (role.into(), name),
                    Err(doubt) => old_agent.doubt = Some(doubt),
                }
                let is_drift = guest.drift.iter().any(|it| it.key == disk.key && it.pending);
                if guest.pending.contains(&disk.key) && !is_drift {
                    old_agent.armed = Some(disk.key.clone());
                }
            }
            self.guess_side(&mut named);
            volumes.push(named);
        }
        let data_disks = self.record.recipe.settings.iter().flat_map(|it| &it.data_disks);
        for disk in data_disks.filter(|disk| !disk.keep && self.record.open_swap().is_none()) {
            if old_agent.doubt.is_none() && !volumes.iter().any(|it| it.name == disk.name) {
                old_agent.doubt = Some(format!("say which volume is data disk {}", disk.name));
            }
        }
        Holdings { volumes, snapshots: Vec::new(), old_agent: Some(old_agent) }
    }

    /// The error says what the old agent cannot do about this disk.
    fn guess_role(
        &self,
        guest: &pb::Guest,
        disk: &pb::Disk,
        held: &pb::Protection,
    ) -> Result<(Role, String), String> {
        let (recipe, none) = (&self.record.recipe, pb::Settings::default());
        let settings = recipe.settings.as_ref().unwrap_or(&none);
        let listed = self.record.report.as_ref().map_or(&[][..], |report| &report.system_disks);
        let is_boot = |it: &pb::Disk| {
            it.key == guest.boot_disk && (listed.is_empty() || listed.contains(&it.key))
        };
        let goes =
            |it: &pb::Disk| it.kind() != Kind::Data || listed.contains(&it.key) || is_boot(it);
        if goes(disk) {
            let originals = self.template.iter().flat_map(|template| &template.disks);
            let is_inherited =
                originals.clone().any(|it| (&it.key, it.bytes) == (&disk.key, disk.bytes));
            let by_settings = settings.options.contains_key(&disk.key)
                || (disk.kind() == Kind::Efi && settings.bios.as_deref() == Some("ovmf"));
            let is_ours = is_boot(disk)
                || disk.kind() == Kind::CloudInit
                || is_inherited
                || (by_settings && !recipe.adopted)
                || self.record.vm().is_none();
            let doubt = || format!("spare {}, which drover may not have made", disk.key);
            return is_ours.then(|| (Role::System, String::new())).ok_or_else(doubt);
        }
        let is_alike = |storage: &str, bytes| (storage, bytes) == (&*disk.storage, disk.bytes);
        let alike = Vec::from_iter(
            guest.disks.iter().filter(|it| !goes(it) && is_alike(&it.storage, it.bytes)),
        );
        let wanted =
            Vec::from_iter(settings.data_disks.iter().filter(|it| is_alike(&it.storage, it.bytes)));
        let kept = wanted.iter().filter(|it| held.keeps(&it.name)).count();
        let place = alike.iter().position(|it| it.key == disk.key).unwrap_or_default();
        match wanted.get(place).or(wanted.last()) {
            None => Ok((Role::Added, String::new())),
            Some(it) if kept == wanted.len() => Ok((Role::Kept, it.name.clone())),
            Some(it) if kept == 0 && alike.len() == wanted.len() => {
                Ok((Role::Data, it.name.clone()))
            }
            Some(it) => Err(format!("tell data disk {} from another disk of its size", it.name)),
        }
    }

    fn guess_side(&self, named: &mut pb::OwnedVolume) {
        let Some(swap) = self.record.open_swap() else { return };
        let is_it = |line: &&String| line.split(',').next() == Some(&named.volume);
        if swap.old.values().any(|line| is_it(&line)) {
            named.set_side(Side::Old);
            if named.role() == Role::Added {
                named.set_role(Role::System);
            }
        } else if named.attachment() == Attachment::Drive
            && (swap.moved.contains(&named.key) || swap.old.contains_key(&named.key))
        {
            named.set_side(Side::New);
        }
    }
}

/// Proxmox goes by a volume's folder on file storages, and by its name on the others.
pub fn owner(volume: &str) -> Option<u32> {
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
