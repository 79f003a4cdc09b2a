//! `replace`: gives a VM new system disks, by way of a scratch VM.

use super::operation::{Context, Decision, Operation, expect_idle};
use crate::plan;
use crate::store::GuestRecord;

pub const REPLACE: Operation = Operation { decide, needs_inventories: |_| true, reserves: true };

pub const ROLLING: Operation = Operation { decide: in_turn, ..REPLACE };

fn in_turn(vm: &GuestRecord, context: &Context) -> Decision {
    let mut decision = decide(vm, context)?;
    let rollout = vm.vm().map(|role| context.records.rollout_of(role)).unwrap_or_default();
    for queued in decision.iter_mut().flat_map(|(_, records)| records).flat_map(|it| &mut it.queued)
    {
        (queued.canary, queued.max_unavailable) = (rollout.canary, rollout.max_unavailable);
    }
    Ok(decision)
}

fn decide(vm: &GuestRecord, context: &Context) -> Decision {
    expect_idle(vm)?;
    let Context { records, inventories, policy, nonce, snapshots, .. } = context;
    plan::replacement(vm, records, inventories, policy, *nonce, *snapshots).map(Some)
}
