//! Guests whose VMID someone else took between the plan and the build.

use drover_proto::Vmid;

use crate::server::prelude::*;
use crate::store::MAX_COLLISIONS;

/// Those that await a VMID, and whose node has said which are free.
pub fn waiting(records: &Records, inventories: &Inventories) -> Vec<GuestRecord> {
    let waiting = records.guests.values().filter(|record| record.awaits_vmid());
    waiting.filter(|record| inventories.contains_key(&record.driver_id())).cloned().collect()
}

/// Without a free VMID, the collision becomes the guest's failure.
pub fn renumber(mut record: GuestRecord, free: Option<Vmid>) -> Vec<Change> {
    let Some(vmid) = free else {
        return vec![GuestRecord { collisions: MAX_COLLISIONS, ..record }.into()];
    };
    let event = Change::log(&record.uid, format!("takes VMID {vmid} instead of {}", record.vmid));
    (record.vmid, record.collisions) = (vmid, record.collisions + 1);
    record.revise(Goal::Present);
    vec![event, record.into()]
}
