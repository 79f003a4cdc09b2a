//! Agents of release 0.2 erase by slot and serial, whatever the plan names, and report no volume
//! ids. So the planner guesses what such an agent would erase, and refuses where it cannot be sure.

use std::collections::BTreeSet;

use drover_proto::pb;
use drover_proto::pb::disk::Kind;
use drover_proto::pb::owned_volume::{Attachment, Role, Side};

use crate::plan::cluster::{is_inherited, volumes_in};
use crate::plan::model::{settings_of, target_of};
use crate::store::GuestRecord;

#[derive(Default)]
pub struct OldAgentRisks {
    /// Why a replace by it might erase another disk than the plan says.
    pub doubt: Option<String>,
    pub has_snapshots: bool,
    /// The slot of a disk whose deletion may be pending.
    pub pending_delete: Option<String>,
}

pub fn may_erase_pending(record: &GuestRecord, key: &str) -> pb::Failure {
    needs_upgrade(record, &format!("tell whether the pending change to {key} erases it"))
}

pub fn needs_upgrade(record: &GuestRecord, cannot: &str) -> pb::Failure {
    let (target, node) = (target_of(record), record.node());
    let message = format!("{target} is left as it is: the agent on {node} is too old to {cannot}");
    let hint = format!("upgrade drover-agent on {node} to 0.3.0 or later");
    pb::Failure::new(pb::Reason::NotSupported, message, hint)
}

/// Tells a guest's volumes apart by their slots and sizes.
pub struct Guess<'a> {
    pub record: &'a GuestRecord,
    pub guest: &'a pb::Guest,
    pub template: Option<&'a pb::Guest>,
    pub protection: &'a pb::Protection,
}

impl Guess<'_> {
    pub fn volumes(&self) -> (Vec<pb::OwnedVolume>, OldAgentRisks) {
        let guest = self.guest;
        let owned = volumes_in(guest).filter(|volume| owner_of(volume) == Some(guest.vmid));
        let mut risks = OldAgentRisks { has_snapshots: guest.snapshots > 0, ..Default::default() };
        let mut volumes = Vec::new();
        for volume in BTreeSet::from_iter(owned) {
            let mut named = pb::OwnedVolume { volume: volume.clone(), ..Default::default() };
            named.set_attachment(Attachment::Unused);
            if let Some(disk) = guest.disks.iter().find(|disk| disk.volume == *volume) {
                (named.key, named.bytes) = (disk.key.clone(), disk.bytes);
                named.set_attachment(match disk.kind() {
                    Kind::CloudInit => Attachment::CloudInit,
                    _ => Attachment::Drive,
                });
                match self.role(disk) {
                    Ok((role, name)) => (named.role, named.name) = (role.into(), name),
                    Err(doubt) => risks.doubt = Some(doubt),
                }
                let is_drift = guest.drift.iter().any(|it| it.key == disk.key && it.pending);
                if guest.pending.contains(&disk.key) && !is_drift {
                    risks.pending_delete = Some(disk.key.clone());
                }
            }
            self.set_side(&mut named);
            volumes.push(named);
        }
        let data_disks = settings_of(&self.record.recipe).data_disks.iter();
        for disk in data_disks.filter(|disk| !disk.keep && self.record.open_swap().is_none()) {
            if risks.doubt.is_none() && !volumes.iter().any(|it| it.name == disk.name) {
                risks.doubt = Some(format!("say which volume is data disk {}", disk.name));
            }
        }
        (volumes, risks)
    }

    /// The disk's role and data-disk name. The error says what the old agent cannot do about it.
    fn role(&self, disk: &pb::Disk) -> Result<(Role, String), String> {
        let (guest, guest_spec) = (self.guest, &self.record.recipe);
        let settings = settings_of(guest_spec);
        let listed = self.record.report.as_ref().map_or(&[][..], |report| &report.system_disks);
        let is_boot = |it: &pb::Disk| {
            it.key == guest.boot_disk && (listed.is_empty() || listed.contains(&it.key))
        };
        let is_system =
            |it: &pb::Disk| it.kind() != Kind::Data || listed.contains(&it.key) || is_boot(it);
        if is_system(disk) {
            let by_settings = settings.options.contains_key(&disk.key)
                || (disk.kind() == Kind::Efi && settings.bios.as_deref() == Some("ovmf"));
            let is_ours = is_boot(disk)
                || disk.kind() == Kind::CloudInit
                || is_inherited(disk, self.template)
                || (by_settings && !guest_spec.adopted)
                || self.record.vm().is_none();
            let doubt = || format!("spare {}, which drover may not have made", disk.key);
            return is_ours.then(|| (Role::System, String::new())).ok_or_else(doubt);
        }
        let is_alike = |storage: &str, bytes| (storage, bytes) == (&*disk.storage, disk.bytes);
        let alike = Vec::from_iter(
            guest.disks.iter().filter(|it| !is_system(it) && is_alike(&it.storage, it.bytes)),
        );
        let wanted =
            Vec::from_iter(settings.data_disks.iter().filter(|it| is_alike(&it.storage, it.bytes)));
        let kept = wanted.iter().filter(|it| self.protection.keeps(&it.name)).count();
        let position = alike.iter().position(|it| it.key == disk.key).unwrap_or_default();
        match wanted.get(position).or(wanted.last()) {
            None => Ok((Role::Added, String::new())),
            Some(it) if kept == wanted.len() => Ok((Role::Kept, it.name.clone())),
            Some(it) if kept == 0 && alike.len() == wanted.len() => {
                Ok((Role::Data, it.name.clone()))
            }
            Some(it) => Err(format!("tell data disk {} from another disk of its size", it.name)),
        }
    }

    fn set_side(&self, named: &mut pb::OwnedVolume) {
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

/// The VMID that owns a volume. Proxmox goes by its folder on file storages, and by its name on others.
pub fn owner_of(volume: &str) -> Option<u32> {
    let mut parts = volume.split_once(':')?.1.rsplit('/');
    let name = parts.next()?;
    match parts.next() {
        Some(folder) if !folder.starts_with("base") => folder.parse().ok(),
        _ => {
            let rest = ["vm-", "base-"].iter().find_map(|prefix| name.strip_prefix(prefix))?;
            rest.split('-').next()?.parse().ok()
        }
    }
}
