//! Names the volumes that a guest owns, from what its agent reports.

use drover_proto::pb;
use drover_proto::pb::owned_volume::{Attachment, Role};

use super::old_agent::{Guess, OldAgentRisks, may_erase_pending, needs_upgrade};
use super::protection::protection_of;
use crate::plan::cluster::{cluster_guests, is_marked_as};
use crate::plan::model::{Inventories, target_of};
use crate::store::GuestRecord;

#[derive(Default)]
pub struct OwnedVolumes {
    pub volumes: Vec<pb::OwnedVolume>,
    pub snapshots: Vec<pb::Snapshot>,
    /// Set when the volumes are guessed, for an agent of release 0.2.
    pub old_agent: Option<OldAgentRisks>,
}

/// All that a plan can see of one guest.
#[derive(Clone, Copy)]
pub struct ObservedGuest<'a> {
    pub record: &'a GuestRecord,
    /// Set only if it carries the record's marker.
    pub guest: Option<&'a pb::Guest>,
    /// Of the guest's own node; unset while that is disconnected.
    pub inventory: Option<&'a pb::Inventory>,
    /// The user's template that it was cloned from.
    pub template: Option<&'a pb::Guest>,
}

impl<'a> ObservedGuest<'a> {
    pub fn find(record: &'a GuestRecord, inventories: &'a Inventories) -> Self {
        let driver = inventories.get(&record.driver_id());
        let own = driver.into_iter().flat_map(|inventory| &inventory.guests);
        let guest =
            own.chain(cluster_guests(record, inventories)).find(|it| it.vmid == record.vmid.get());
        let guest = guest.filter(|guest| is_marked_as(record, guest));
        let is_here = guest.is_none_or(|it| it.node == *record.driver || it.holdings.is_some());
        Self { record, guest, inventory: driver.filter(|_| is_here), template: None }
    }

    pub fn protection(&self) -> pb::Protection {
        protection_of(self.record, self.guest)
    }

    /// Unset if they were never reported. For a guest that cannot be seen now, they are as last reported.
    pub fn volumes(&self) -> Result<Option<OwnedVolumes>, pb::Failure> {
        let Self { record, template, .. } = *self;
        let last = record.report.as_ref().and_then(|report| report.holdings.as_ref());
        let (protection, seen) = (&self.protection(), self.guest.zip(self.inventory));
        let mut owned = match (seen.map_or(last, |(it, _)| it.holdings.as_ref()), self.guest) {
            (Some(pb::Holdings { trouble, .. }), _) if !trouble.is_empty() => {
                let target = target_of(record);
                let message =
                    format!("the disks of {target} cannot be named, and so not erased: {trouble}");
                let hint = format!("see `pvesm status` on {}", record.node());
                return Err(pb::Failure::new(pb::Reason::StorageUnavailable, message, hint));
            }
            (Some(reported), _) => OwnedVolumes {
                volumes: reported.volumes.clone(),
                snapshots: reported.snapshots.clone(),
                old_agent: None,
            },
            (None, Some(guest)) => {
                let (volumes, risks) = Guess { record, guest, template, protection }.volumes();
                OwnedVolumes { volumes, snapshots: Vec::new(), old_agent: Some(risks) }
            }
            (None, None) => return Ok(None),
        };
        for volume in &mut owned.volumes {
            if volume.role() == Role::Data && protection.keeps(&volume.name) {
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
        Ok(Some(owned))
    }
}

/// Refuses to start or stop a VM where its agent of release 0.2 might thereby erase a disk.
pub fn check_old_agent_power(
    record: &GuestRecord,
    on: bool,
    inventories: &Inventories,
) -> Result<(), pb::Failure> {
    if !record.has_old_agent() {
        return Ok(());
    }
    if record.open_swap().is_some_and(|swap| on || swap.proven) {
        return Err(needs_upgrade(record, "keep the old disks of its unfinished replace"));
    }
    let owned = ObservedGuest::find(record, inventories).volumes()?;
    let pending = owned.and_then(|owned| owned.old_agent?.pending_delete);
    pending.map_or(Ok(()), |key| Err(may_erase_pending(record, &key)))
}
