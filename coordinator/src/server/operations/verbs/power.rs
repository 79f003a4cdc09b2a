//! `start` and `stop`, which override the file's `start` until the VM is back in line with it.

use drover_proto::Condition;
use drover_proto::pb::action::Kind;
use drover_proto::pb::errand::{self, Power};

use super::operation::{
    Context, Decision, Operation, action, each, expect_idle, mid_replace, revised,
};
use crate::plan;
use crate::server::prelude::*;

pub const START: Operation = Operation {
    decide: |vms, context| each(vms, |vm| decide(vm, Power::On, context)),
    // An agent of release 0.2 may have left a disk's deletion pending, which a change of power carries out.
    needs_inventories: GuestRecord::has_old_agent,
};
pub const STOP: Operation =
    Operation { decide: |vms, context| each(vms, |vm| decide(vm, Power::Off, context)), ..START };

fn decide(vm: &GuestRecord, power: Power, context: &Context) -> Decision {
    expect_idle(vm)?;
    let (on, end) = (power == Power::On, vm.lifecycle().end());
    let is_so_already = end == Some(if on { EndState::Ready } else { EndState::Stopped })
        && vm.held_running.unwrap_or(vm.recipe.start) == on;
    // A VM that never got as far as running has nothing to stop, and only `retry` or `apply` can start it.
    let can_run = vm.was_made() && (vm.recipe.adopted || vm.has_reached(Condition::Configured));
    if is_so_already || !can_run || end == Some(EndState::Missing) || vm.is_leaving() {
        return Ok(None);
    }
    let mut record = revised(vm, Goal::Present);
    if !record.abandon_replace() && record.is_mid_swap() {
        return Err(mid_replace(vm));
    }
    if !on && plan::protection_of(vm, None).protect {
        return Err(plan::protected(vm, "be stopped").into());
    }
    plan::check_old_agent_power(vm, on, context.inventories)?;
    record.held_running = (on != vm.recipe.start).then_some(on);
    record.errand =
        pb::Errand { kind: errand::Kind::Power.into(), power: power.into(), ..Default::default() };
    let action = if on {
        action(vm, Kind::Start, "started")
    } else {
        let seconds = vm.recipe.stop_timeout_seconds;
        let why =
            format!("shut down, by force after {seconds} s; it stays off until `drover start`");
        action(vm, Kind::Stop, why)
    };
    Ok(Some((action, vec![record])))
}
