//! The closing report of the commands that work on VMs.

use drover_client::Health;
use drover_proto::pb;
use serde_json::json;

use crate::cli::render::text::printable;
use crate::cli::{Exit, Reply, Session, json, render};

/// The table of VMs and the next step. Fails if a VM is not healthy or a rollout has halted.
pub fn of_status(session: &Session, pb::StatusReply { vms, halts, .. }: &pb::StatusReply) -> Reply {
    // Built only when needed: for a large fleet, the JSON takes longer than all the rest.
    let document = json::vms(if session.json { vms } else { &[] });
    let failed = !halts.is_empty() || vms.iter().any(|vm| Health::of(vm) != Health::Healthy);
    Reply::new(render::vms::status(vms, session.all), document)
        .with_fields(json!({"halts": json::failures(halts)}))
        .note(self::halts(halts) + &render::vms::next_step(vms))
        .exit(Exit::failed_if(failed))
}

pub fn halts(halts: &[pb::Failure]) -> String {
    let paragraph = |it: &pb::Failure| {
        let (message, hint) = (printable(&it.message), printable(&it.hint));
        format!("error: {message}\n{}  hint: {hint}\n", render::failures::output(it))
    };
    halts.iter().map(paragraph).collect()
}

pub fn detached(target: &str, vms: &[pb::VmStatus]) -> Reply {
    Reply::new("", json::vms(vms)).note(render::vms::reattach_hint(target))
}

/// A VM that was skipped makes the command fail, although the others went ahead.
pub fn with_skipped(mut reply: Reply, skipped: &[pb::Failure]) -> Reply {
    if !skipped.is_empty() {
        let errors = skipped.iter().map(|it| render::text::error(&it.message, &it.hint));
        (reply.note, reply.exit) = (String::from_iter(errors) + &reply.note, Exit::Failed);
    }
    reply.with_fields(json!({"refused": json::failures(skipped)}))
}
