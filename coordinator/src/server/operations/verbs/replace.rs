//! `replace`: gives a VM new system disks, by way of a scratch VM.

use super::operation::{Context, Decision, Operation, expect_idle};
use crate::plan;
use crate::store::GuestRecord;

pub const REPLACE: Operation = Operation { decide, needs_inventories: |_| true };

pub const ROLLING: Operation = Operation { decide: in_turn, ..REPLACE };

fn in_turn(vms: &[&GuestRecord], context: &Context) -> Vec<Decision> {
    let mut decisions = decide(vms, context);
    for (vm, decision) in vms.iter().zip(&mut decisions) {
        let rollout = vm.vm().map(|role| context.records.rollout_of(role)).unwrap_or_default();
        let records = decision.iter_mut().flatten().flat_map(|(_, records)| records);
        for queued in records.flat_map(|it| &mut it.queued) {
            (queued.canary, queued.max_unavailable) = (rollout.canary, rollout.max_unavailable);
        }
    }
    decisions
}

/// All together, as each takes a VMID and space.
fn decide(vms: &[&GuestRecord], context: &Context) -> Vec<Decision> {
    let Context { records, inventories, policy, nonce, snapshots, .. } = context;
    let planned = plan::replacements(vms, records, inventories, policy, *nonce, *snapshots);
    let decision = |(vm, planned): (&&GuestRecord, Result<_, _>)| {
        expect_idle(vm)?;
        planned.map(Some)
    };
    vms.iter().zip(planned).map(decision).collect()
}
