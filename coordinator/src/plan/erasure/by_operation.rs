//! What an update, a replace or a revert erases.

use drover_proto::pb::errand::{Kind as OpKind, Power};
use drover_proto::pb::owned_volume::{Attachment, Role, Side};
use drover_proto::{Allow, pb};

use super::consent::{Consent, Refusal, Snapshots};
use super::old_agent::{may_erase_pending, needs_upgrade};
use super::volumes::{ObservedGuest, OwnedVolumes};
use crate::plan::model::{count, join, target_of};
use crate::store::GuestRecord;

/// An operation that a VM is about to be given.
pub struct PlannedOperation<'a> {
    pub observed: ObservedGuest<'a>,
    pub operation: &'a pb::Errand,
    /// `protect` and `keep` as they will be when it runs.
    pub protection: &'a pb::Protection,
    pub snapshots: Snapshots,
}

/// Whether an operation can erase anything, judged by the record alone.
pub fn may_erase(record: &GuestRecord, operation: &pb::Errand) -> bool {
    matches!(operation.kind(), OpKind::Replace | OpKind::Revert)
        || record.open_swap().is_some()
        || operation.remove.as_ref().is_some_and(|remove| !remove.disks.is_empty())
}

impl PlannedOperation<'_> {
    pub fn consent(&self) -> Result<Consent, Refusal> {
        let ObservedGuest { record, guest, .. } = self.observed;
        let (operation, protection) = (self.operation, self.protection);
        // An old agent has no gate to keep it from carrying out a forced delete that is pending.
        let carries_out_pending = guest.is_some_and(|it| {
            it.holdings.is_none()
                && !it.pending.is_empty()
                && (operation.may_restart || !it.running)
        });
        if !may_erase(record, operation) && !carries_out_pending {
            return Ok(Consent::default());
        }
        let owned = self.observed.volumes()?.unwrap_or_default();
        let (kind, open) = (operation.kind(), record.open_swap());
        let own = record.swap().filter(|swap| swap.donor_uid == operation.donor_uid);
        // A replace that begins first undoes whatever an earlier one left half done.
        let begins = kind == OpKind::Replace && own.is_none();
        let undoes = begins || (kind == OpKind::Revert && open.is_some());
        let exchanges = undoes || (kind == OpKind::Replace && own.is_some_and(|it| !it.installed));
        let ends = begins || (!undoes && self.ends_replace(&owned));
        let removed = operation.remove.as_ref().map_or(&[][..], |remove| &remove.disks);
        if let Some(old_agent) = &owned.old_agent {
            let cannot = |what: &str| needs_upgrade(record, what);
            match (removed.first(), &old_agent.pending_delete, &old_agent.doubt) {
                (Some(name), ..) => Err(cannot(&format!("remove data disk {name} safely")))?,
                (_, Some(key), _) => Err(may_erase_pending(record, key))?,
                (.., Some(doubt)) if begins => Err(cannot(doubt))?,
                _ if exchanges && old_agent.has_snapshots => {
                    Err(Refusal::Alone(cannot("delete its snapshots")))?
                }
                _ => {}
            }
        }

        let by_replace = |it: &pb::OwnedVolume| {
            let may_go = it.role() != Role::Added && !it.stand_in && !protection.keeps(&it.name);
            match it.side() {
                Side::New => undoes,
                Side::Old => ends && may_go,
                Side::None => begins && may_go && it.attachment() == Attachment::Drive,
            }
        };
        let by_removal = |it: &pb::OwnedVolume| {
            removed.contains(&it.name) && !it.stand_in && it.side() != Side::Old
        };
        let snapshots = if exchanges { self.blocking_snapshots(&owned)? } else { Vec::new() };
        let by_snapshot = |it: &pb::OwnedVolume| {
            !snapshots.is_empty() && it.attachment() == Attachment::SavedMemory
        };
        let mut volumes = owned.volumes;
        volumes.retain(|it| by_replace(it) || by_removal(it) || by_snapshot(it));
        let mut consent = Consent::default();
        consent.require_if(volumes.iter().any(by_replace), Allow::Replace);
        consent.require_if(volumes.iter().any(by_removal), Allow::Delete);
        consent.require_if(volumes.iter().any(|it| it.role() == Role::Kept), Allow::DeleteData);
        consent.require_if(!snapshots.is_empty(), Allow::DeleteSnapshots);
        consent.erases = pb::Consent { volumes, snapshots, building_ms: 0 };
        Ok(consent)
    }

    /// Whether the old disks of an unfinished replace go. They stay while the new ones are untried.
    fn ends_replace(&self, owned: &OwnedVolumes) -> bool {
        let ObservedGuest { record, guest, .. } = self.observed;
        let (operation, protection) = (self.operation, self.protection);
        let Some(swap) = record.open_swap() else { return false };
        let runs = match operation.power() {
            Power::On => true,
            Power::Keep => guest.is_some_and(|guest| guest.running),
            Power::Off => false,
        };
        let is_old_agent = owned.old_agent.is_some();
        if operation.kind() == OpKind::Replace {
            let was_to_stay_off = record.errand.power() != Power::On;
            runs || swap.proven || !swap.installed || was_to_stay_off || is_old_agent
        } else {
            // Other work erases them only once the new disks are proven, or if an old agent would anyway.
            (swap.proven && !protection.protect)
                || (is_old_agent && swap.installed && (runs || swap.proven))
        }
    }

    fn blocking_snapshots(&self, owned: &OwnedVolumes) -> Result<Vec<pb::Snapshot>, Refusal> {
        let (record, all) = (self.observed.record, &owned.snapshots);
        if all.is_empty() || self.snapshots == Snapshots::Delete {
            return Ok(all.clone());
        }
        let message = format!(
            "{} is left as it is: it has {} ({}), which would go with its disks",
            target_of(record),
            count(all.len(), "snapshot"),
            join(all.iter().map(|snapshot| &snapshot.name), ", ")
        );
        let hint = format!(
            "add `--allow delete-snapshots`, or remove them with `qm delsnapshot {} NAME` on {}",
            record.vmid,
            record.node()
        );
        Err(Refusal::Alone(pb::Failure::new(pb::Reason::NotSupported, message, hint)))
    }
}
