//! What giving a VM its last errand again would erase.

use drover_proto::pb;
use drover_proto::pb::errand::Kind as Task;
use drover_proto::pb::owned_volume::{Role, Side};

use super::capacity::template_of;
use super::erasure::{Erasure, Prospect, Refusal, Snapshots, may_erase};
use super::view::Cluster;
use super::{Inventories, delete, errand};
use crate::store::{GuestRecord, Records};

/// Whether `retry_erasure` has any use for inventories.
pub fn retry_may_erase(record: &GuestRecord) -> bool {
    match record.goal {
        pb::Goal::Absent => true,
        pb::Goal::Released => false,
        _ => may_erase(record, &record.errand),
    }
}

/// Work that only failed is agreed to again by confirming the retry, if it erases no other disk and no kept one.
pub fn retry_erasure(
    record: &GuestRecord,
    records: &Records,
    inventories: &Inventories,
    snapshots: Snapshots,
) -> Result<Erasure, Refusal> {
    if !retry_may_erase(record) {
        return Ok(Erasure::default());
    }
    let mut sight = delete::sight(record, inventories);
    let mut erasure = if record.goal == pb::Goal::Absent {
        delete::deletion(sight, "")?.1
    } else {
        if sight.guest.is_some_and(|guest| guest.holdings.is_none()) {
            sight.template =
                template_of(&Cluster::new(&record.cluster, records, inventories), record);
        }
        let protection = &sight.protection();
        let erasure =
            Prospect { sight, errand: &record.errand, protection, snapshots }.erasure()?;
        let goes_back = record.errand.kind() == Task::Revert;
        let is_forbidden = |it: &pb::OwnedVolume| !goes_back || it.side() != Side::New;
        if protection.protect && erasure.consent.volumes.iter().any(is_forbidden) {
            return Err(errand::protected(record, "lose a disk").into());
        }
        erasure
    };
    let was_agreed = |it: &pb::OwnedVolume| {
        let is_it = |named: &pb::OwnedVolume| {
            named.id == it.id && (named.volume == it.volume || !it.id.is_empty())
        };
        it.role() != Role::Kept && record.consent.iter().flat_map(|it| &it.volumes).any(is_it)
    };
    if record.goal != pb::Goal::Cancelled && erasure.consent.volumes.iter().all(was_agreed) {
        erasure.needs.retain(|need| !["replace", "delete"].contains(need));
    }
    Ok(erasure)
}
