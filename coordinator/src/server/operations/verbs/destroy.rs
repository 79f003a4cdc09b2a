//! `destroy`: deletes a VM, whatever it is doing.

use super::operation::{Context, Decision, Operation};
use crate::plan;
use crate::store::GuestRecord;

pub const DESTROY: Operation = Operation { decide, needs_inventories: |_| true, reserves: false };

fn decide(vm: &GuestRecord, context: &Context) -> Decision {
    let (action, record) = plan::delete_now(vm, "destroyed", context.inventories)?;
    Ok(Some((action, vec![record])))
}
