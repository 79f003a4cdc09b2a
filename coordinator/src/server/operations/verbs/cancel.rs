//! `cancel`: ends the work under way, and drops what is queued.

use drover_proto::pb::action::Kind;

use super::operation::{Context, Decision, Operation, action, each, revised};
use crate::server::prelude::*;
use crate::server::target::full_name;

pub const CANCEL: Operation = Operation {
    decide: |vms, context| each(vms, |vm| decide(vm, context)),
    needs_inventories: |_| false,
};

fn decide(vm: &GuestRecord, _: &Context) -> Decision {
    let end_work = |why| (why, revised(vm, Goal::Cancelled));
    let (why, record) = match vm.lifecycle().work() {
        None if vm.hooks_in_turn().is_none()
            && let Some(call) = vm.next_hook() =>
        {
            let message = format!("hook {} ({}) was cancelled", call.hook, call.event);
            let hint = format!(
                "`drover retry {}` runs it again; with `--allow skip-hooks` it does without",
                full_name(vm)
            );
            let mut record = GuestRecord { queued: None, ..vm.clone() };
            record.hooks.failure = Some(Failure::new(Reason::Cancelled, message, hint));
            ("a hook has yet to end", record)
        }
        Some(Work::Build) => end_work("still being built"),
        Some(Work::Update) if vm.errand.moving().is_some() => end_work("still being moved"),
        Some(Work::Adopt | Work::Update) => end_work("still being changed"),
        Some(Work::Delete) => end_work("still being deleted"),
        Some(Work::Release) => end_work("still being released"),
        Some(Work::CancelBuild | Work::CancelUpdate) | None if vm.queued.is_some() => {
            ("still queued; it stays as it is", GuestRecord { queued: None, ..vm.clone() })
        }
        None if vm.errand.kind() == pb::errand::Kind::Move
            && vm.failure().is_some()
            && !vm.is_leaving() =>
        {
            let mut record = vm.clone();
            record.abandon_move();
            ("its move has failed; it stays where it is", record)
        }
        Some(Work::CancelBuild | Work::CancelUpdate) | None => return Ok(None),
    };
    Ok(Some((action(vm, Kind::Cancel, why), vec![record])))
}
