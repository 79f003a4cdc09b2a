//! `destroy`: deletes a VM, whatever it is doing.

use super::operation::{Context, Decision, Operation, each};
use crate::plan;
use crate::store::GuestRecord;

pub const DESTROY: Operation = Operation {
    decide: |vms, context| each(vms, |vm| decide(vm, context)),
    needs_inventories: |_| true,
};

fn decide(vm: &GuestRecord, context: &Context) -> Decision {
    let (action, record) = plan::delete_now(vm, "destroyed", context.inventories)?;
    Ok(Some((action, vec![record])))
}
