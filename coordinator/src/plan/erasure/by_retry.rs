//! What running a VM's last operation again erases.

use drover_proto::pb::errand::Kind as OpKind;
use drover_proto::pb::owned_volume::{Role, Side};
use drover_proto::{Allow, pb};

use super::by_delete::deletion;
use super::by_operation::{PlannedOperation, may_erase};
use super::consent::{Consent, Erasure, Refusal, Snapshots};
use super::protection::protected;
use super::volumes::ObservedGuest;
use crate::plan::cluster::Cluster;
use crate::plan::model::Inventories;
use crate::store::{GuestRecord, Records};

/// Whether `retry_erasure` needs inventories.
pub fn retry_may_erase(record: &GuestRecord) -> bool {
    match record.goal {
        pb::Goal::Absent => true,
        pb::Goal::Released => false,
        _ => may_erase(record, &record.errand),
    }
}

/// Confirming the retry of failed work is consent enough, if it erases no further disk and no kept one.
pub fn retry_erasure(
    record: &GuestRecord,
    records: &Records,
    inventories: &Inventories,
    snapshots: Snapshots,
) -> Result<Erasure, Refusal> {
    if !retry_may_erase(record) {
        return Ok(Erasure::default());
    }
    let mut observed = ObservedGuest::find(record, inventories);
    let Consent { erases, mut needs } = if record.goal == pb::Goal::Absent {
        deletion(observed, "")?.1
    } else {
        if observed.guest.is_some_and(|guest| guest.holdings.is_none()) {
            observed.template =
                Cluster::new(&record.cluster, records, inventories).template_of(record);
        }
        let (operation, protection) = (&record.errand, &observed.protection());
        let consent = PlannedOperation { observed, operation, protection, snapshots }.consent()?;
        let reverts = operation.kind() == OpKind::Revert;
        let is_forbidden = |it: &pb::OwnedVolume| !reverts || it.side() != Side::New;
        if protection.protect && consent.erases.volumes.iter().any(is_forbidden) {
            return Err(protected(record, "lose a disk").into());
        }
        consent
    };
    let was_agreed = |it: &pb::OwnedVolume| {
        let is_it = |named: &pb::OwnedVolume| {
            named.id == it.id && (named.volume == it.volume || !it.id.is_empty())
        };
        it.role() != Role::Kept && record.consent.iter().flat_map(|it| &it.volumes).any(is_it)
    };
    if record.goal != pb::Goal::Cancelled && erases.volumes.iter().all(was_agreed) {
        needs.retain(|need| !matches!(need, Allow::Replace | Allow::Delete));
    }
    Ok(Erasure { consent: erases, needs: needs.into_iter().map(Allow::name).collect() })
}
