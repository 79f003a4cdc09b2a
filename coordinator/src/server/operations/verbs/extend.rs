//! `extend`: postpones a VM's expiry.

use drover_proto::pb::action::Kind;

use super::operation::{Context, Decision, Operation, action, each};
use crate::plan::{self, Refusal};
use crate::server::prelude::*;
use crate::server::target::full_name;

pub const EXTEND: Operation = Operation {
    decide: |vms, context| each(vms, |vm| decide(vm, context)),
    needs_inventories: |vm| vm.expiry.is_some(),
};

fn decide(vm: &GuestRecord, context: &Context) -> Decision {
    let (by, now_ms) = (context.extension, context.records.clock.now().elapsed_ms);
    let Some(next) = plan::expiry::extended(vm, by, now_ms, context.inventories) else {
        return Ok(None);
    };
    if vm.is_to_leave() {
        let hint = match vm.is_lost_cause() {
            true => "that has failed; to keep the VM, apply its fleet's file".to_owned(),
            false => format!("`drover cancel {}` ends that, if it is not too late", full_name(vm)),
        };
        return Err(Refusal::Alone(Failure::new(
            Reason::Locked,
            format!("{} is being deleted", vm.name),
            hint,
        )));
    }
    Ok(Some((action(vm, Kind::Amend, format!("expires {by} later")), vec![next])))
}
