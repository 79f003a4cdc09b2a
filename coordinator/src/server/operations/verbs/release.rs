//! `release`: removes the marker, and leaves the VM as it is.

use drover_proto::pb::action::Kind;

use super::operation::{
    Context, Decision, Operation, action, each, expect_idle, mid_replace, revised,
};
use crate::server::prelude::*;

pub const RELEASE: Operation = Operation {
    decide: |vms, context| each(vms, |vm| decide(vm, context)),
    needs_inventories: |_| false,
};

fn decide(vm: &GuestRecord, _: &Context) -> Decision {
    expect_idle(vm)?;
    if vm.open_swap().is_some() && vm.lifecycle() != Lifecycle::Idle(EndState::Missing) {
        return Err(mid_replace(vm));
    }
    let action = action(vm, Kind::Release, "left as it is, and no longer managed");
    Ok(Some((action, vec![revised(vm, Goal::Released)])))
}
