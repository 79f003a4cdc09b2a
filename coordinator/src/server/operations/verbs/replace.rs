//! `replace`: gives a VM new system disks, by way of a scratch VM.

use super::operation::{Context, Decision, Operation, expect_idle};
use crate::plan;
use crate::store::GuestRecord;

pub const REPLACE: Operation = Operation { decide, needs_inventories: |_| true, reserves: true };

fn decide(vm: &GuestRecord, context: &Context) -> Decision {
    expect_idle(vm)?;
    let Context { records, inventories, policy, nonce, snapshots } = context;
    plan::replacement(vm, records, inventories, policy, *nonce, *snapshots).map(Some)
}
