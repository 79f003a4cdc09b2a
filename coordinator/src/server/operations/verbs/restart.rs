//! `restart`: shuts running VMs down and starts them again, in turn by their group's `rollout`.

use drover_proto::Allow;
use drover_proto::pb::action::Kind;
use drover_proto::pb::errand::{self, Power};

use super::operation::{Context, Decision, Operation, action, each, expect_idle};
use crate::plan::{self, Refusal};
use crate::server::prelude::*;
use crate::server::target::full_name;

pub const RESTART: Operation = Operation {
    decide: |vms, context| each(vms, |vm| decide(vm, context)),
    needs_inventories: |_| true,
};

fn decide(vm: &GuestRecord, context: &Context) -> Decision {
    expect_idle(vm)?;
    let alone = |reason, why: &str, hint: &str| {
        Err(Refusal::Alone(Failure::new(
            reason,
            format!("{} is not restarted: {why}", vm.name),
            hint,
        )))
    };
    let role = match (vm.lifecycle().end(), vm.vm()) {
        (Some(EndState::Ready), Some(role)) => role,
        // It takes the first turn, so that repeating the command takes no second VM down beside it.
        (Some(EndState::Failed), Some(role)) if vm.errand.kind() == errand::Kind::Restart => role,
        (Some(EndState::Failed), _) => {
            return alone(
                Reason::Locked,
                "its last work has failed",
                &format!("`drover retry {}` goes on with that", full_name(vm)),
            );
        }
        _ => return Ok(None),
    };
    if plan::protection_of(vm, None).protect {
        return Err(plan::protected(vm, "be restarted").into());
    }
    match context.inventories.get(&vm.driver_id()) {
        None => {
            return alone(
                Reason::Unschedulable,
                &format!("{} is disconnected", vm.driver),
                "see `drover nodes`",
            );
        }
        Some(node) if !node.agent_is_at_least(drover_proto::Version::FIRST_TO_MOVE) => {
            let why = format!("the agent on {} is too old", vm.driver);
            return alone(
                Reason::NotSupported,
                &why,
                &format!(
                    "upgrade it, or use `drover stop {0}` and `drover start {0}`",
                    full_name(vm)
                ),
            );
        }
        Some(_) => {}
    }
    let (kind, power) = (errand::Kind::Restart.into(), Power::On.into());
    let operation = pb::Errand { kind, power, may_restart: true, ..Default::default() };
    let rollout = context.records.rollout_of(role);
    let queued =
        QueuedChange::new(vm.version(role), operation, Some(pb::Consent::default()), rollout);
    let action = pb::Action {
        needs: Allow::names([Allow::Restart]),
        ..action(vm, Kind::Restart, "in its turn")
    };
    Ok(Some((action, vec![GuestRecord { queued: Some(Box::new(queued)), ..vm.clone() }])))
}
