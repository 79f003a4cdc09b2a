//! A VM as JSON, for `--json` and for hooks, and the parts that other documents share with it.
//! Scripts depend on these names, so they are spelt out here and not derived from the protocol.

use drover_proto::{now_ms, pb};
use serde_json::{Value, json};

use crate::period::Period;

pub fn timestamp(ms: i64) -> String {
    jiff::Timestamp::from_second(ms / 1000).map_or_else(|_| ms.to_string(), |at| at.to_string())
}

pub fn has_drifted(vm: &pb::VmStatus) -> bool {
    vm.drift.iter().any(|it| !it.pending)
}

pub fn owes_restart(vm: &pb::VmStatus) -> bool {
    vm.drift.iter().any(|it| it.pending)
}

pub fn time_left(expiry: &pb::ExpiryStatus) -> Period {
    if expiry.due_ms == 0 {
        Period(expiry.seconds)
    } else {
        Period::from_ms(expiry.due_ms.saturating_sub(now_ms()))
    }
}

fn expiry(it: &pb::ExpiryStatus) -> Value {
    json!({
        "at": (it.due_ms != 0).then(|| timestamp(it.due_ms)), "seconds_left": time_left(it).0,
        "suspended": non_empty(&it.suspended),
    })
}

pub fn merged(mut document: Value, fields: Value) -> Value {
    if let (Value::Object(document), Value::Object(fields)) = (&mut document, fields) {
        document.extend(fields);
    }
    document
}

pub fn each<T>(items: &[T], to_json: impl Fn(&T) -> Value) -> Value {
    items.iter().map(to_json).collect()
}

/// Turns the protocol's empty string into null.
pub fn non_empty(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

pub fn with_failure(document: Value, failure: Option<&pb::Failure>) -> Value {
    let fields = json!({
        "reason": failure.map(|it| it.reason().name()),
        "message": failure.map(|it| &it.message),
        "hint": failure.and_then(|it| non_empty(&it.hint)),
    });
    failure.into_iter().fold(merged(document, fields), with_output)
}

/// Adds what a guest has printed, if the failure has any.
pub fn with_output(document: Value, failure: &pb::Failure) -> Value {
    match failure.output.is_empty() {
        true => document,
        false => merged(document, json!({"output": failure.output})),
    }
}

pub fn bytes(progress: Option<pb::Progress>) -> Value {
    let total = progress.map(|it| it.total_bytes).filter(|total| *total > 0);
    json!({"done_bytes": progress.map_or(0, |it| it.done_bytes), "total_bytes": total})
}

pub fn vm(vm: &pb::VmStatus) -> Value {
    let conditions = each(
        &vm.conditions,
        |it| json!({"type": it.r#type, "status": it.status, "since": timestamp(it.since_ms)}),
    );
    let difference = |it: &pb::Difference| {
        json!({
            "key": it.key, "held": non_empty(&it.held), "wanted": non_empty(&it.wanted),
            "needs_restart": it.needs_restart, "pending": it.pending,
        })
    };
    let document = json!({
        "uid": vm.uid, "fleet": vm.fleet, "group": vm.group, "name": vm.name, "index": vm.index,
        "cluster": vm.cluster, "node": vm.node, "vmid": vm.vmid, "phase": vm.phase().name(),
        "step": non_empty(&vm.step), "detail": non_empty(&vm.detail),
        "progress": vm.progress.map(|it| bytes(Some(it))),
        "ips": vm.ips, "warnings": vm.warnings, "conditions": conditions,
        "drift": each(&vm.drift, difference), "drifted": has_drifted(vm),
        "bakes": vm.bakes, "restart_owed": owes_restart(vm), "broken_rules": vm.broken_rules, "expires": vm.expiry.as_ref().map(expiry),
    });
    with_failure(document, vm.failure.as_ref())
}
