//! The documents that `--json` prints. Scripts depend on these names, so they are spelt out here
//! and not derived from the protocol.

use drover_proto::pb;
use serde_json::{Value, json};

use super::board::{Board, Changes};
use super::consent;
use super::render::drift;
use super::render::text::{is_unsafe, lower, timestamp};

pub fn text(value: &Value, one_line: bool) -> String {
    let text = if one_line { format!("{value}") } else { format!("{value:#}") };
    // JSON allows some characters in strings that a terminal would act on.
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c != '\n' && is_unsafe(c) {
            safe.push_str(&format!("\\u{:04x}", u32::from(c)));
        } else {
            safe.push(c);
        }
    }
    safe
}

pub fn merge(document: &mut Value, more: Value) {
    if let (Value::Object(document), Value::Object(more)) = (document, more) {
        document.extend(more);
    }
}

fn each<T>(items: &[T], shape: impl Fn(&T) -> Value) -> Value {
    items.iter().map(shape).collect()
}

/// The protocol's empty text is null.
fn given(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

fn nonzero(number: u32) -> Option<u32> {
    Some(number).filter(|number| *number > 0)
}

pub fn error(reason: &str, message: &str, hint: &str) -> Value {
    json!({"path": null, "line": null, "reason": reason, "message": message, "hint": given(hint), "notes": []})
}

pub fn problems(problems: &[pb::Problem]) -> Value {
    each(problems, |it| {
        json!({
            "path": given(&it.path), "line": nonzero(it.line), "reason": it.reason().to_string(),
            "message": it.message, "hint": given(&it.hint), "notes": it.notes,
        })
    })
}

fn erases(volumes: &[pb::OwnedVolume]) -> Value {
    each(volumes, |it| json!({"volume": it.volume, "bytes": it.bytes, "role": it.role().word()}))
}

pub fn skipped(refusals: &[pb::Failure]) -> Value {
    each(refusals, |it| error(&it.reason().to_string(), &it.message, &it.hint))
}

pub fn actions(actions: &[pb::Action]) -> Value {
    let change = |it: &pb::FieldChange| {
        json!({
            "field": it.field, "old": given(&it.old), "new": given(&it.new),
            "takes": lower(it.takes()), "drift": it.drift,
        })
    };
    each(actions, |it| {
        json!({
            "kind": lower(it.kind()), "name": it.name, "group": given(&it.group),
            "cluster": it.cluster, "node": it.node, "vmid": nonzero(it.vmid), "ips": it.ips,
            "why": it.why, "needs": it.needs, "changes": each(&it.changes, change),
            "erases": erases(&it.erases),
        })
    })
}

pub fn plan(plan: &pb::PlanReply) -> Value {
    let loads = each(&plan.loads, |it| {
        json!({
            "cluster": it.cluster, "node": it.node, "memory_bytes": it.memory_bytes,
            "memory_before": it.memory_before, "memory_after": it.memory_after, "cores": it.cores,
            "vcpus_before": it.vcpus_before, "vcpus_after": it.vcpus_after,
            "guests_before": it.guests_before, "guests_after": it.guests_after,
        })
    });
    let busy = plan.busy.as_ref().map(|it| {
        json!({"operator": it.operator, "since": timestamp(it.since_ms), "unfinished": it.unfinished})
    });
    json!({
        "fleet": plan.fleet, "actions": actions(&plan.actions), "unchanged": plan.unchanged,
        "needs": consent::needs(&plan.actions), "loads": loads, "busy": busy, "digest": plan.digest,
        "uploads": Vec::from_iter(plan.uploads.keys()), "errors": [],
        "removed_groups": plan.removed_groups, "refused": skipped(&plan.skipped),
        "warnings": problems(&plan.warnings),
    })
}

fn with_failure(mut document: Value, failure: Option<&pb::Failure>) -> Value {
    let fields = json!({
        "reason": failure.map(|it| it.reason().to_string()),
        "message": failure.map(|it| &it.message),
        "hint": failure.and_then(|it| given(&it.hint)),
    });
    merge(&mut document, fields);
    document
}

fn bytes(progress: Option<pb::Progress>) -> Value {
    let total = progress.map(|it| it.total_bytes).filter(|total| *total > 0);
    json!({"done_bytes": progress.map_or(0, |it| it.done_bytes), "total_bytes": total})
}

fn vm(vm: &pb::VmStatus) -> Value {
    let conditions = each(
        &vm.conditions,
        |it| json!({"type": it.r#type, "status": it.status, "since": timestamp(it.since_ms)}),
    );
    let difference = |it: &pb::Difference| {
        json!({
            "key": it.key, "held": given(&it.held), "wanted": given(&it.wanted),
            "needs_restart": it.needs_restart, "pending": it.pending,
        })
    };
    let document = json!({
        "uid": vm.uid, "fleet": vm.fleet, "group": vm.group, "name": vm.name, "index": vm.index,
        "cluster": vm.cluster, "node": vm.node, "vmid": vm.vmid, "phase": vm.phase().to_string(),
        "step": given(&vm.step), "detail": given(&vm.detail),
        "progress": vm.progress.map(|it| bytes(Some(it))),
        "ips": vm.ips, "warnings": vm.warnings, "conditions": conditions,
        "drift": each(&vm.drift, difference), "drifted": drift::has_drifted(vm),
        "restart_owed": drift::owes_restart(vm),
    });
    with_failure(document, vm.failure.as_ref())
}

pub fn vms(vms: &[pb::VmStatus]) -> Value {
    json!({"vms": each(vms, vm)})
}

pub fn transfer(it: &pb::Transfer) -> Value {
    let mut document =
        json!({"id": it.id, "name": it.name, "node": given(&it.node), "activity": it.activity});
    merge(&mut document, bytes(it.progress));
    document
}

pub fn update(board: &Board, changes: &Changes) -> Value {
    json!({
        "vms": each(&changes.vms, vm),
        "removed": each(&changes.removed, |it| json!({"uid": it.uid, "fleet": it.fleet, "name": it.name})),
        "transfers": each(&board.transfers, |(it, _)| transfer(it)),
        "settled": board.settled,
    })
}

pub fn logs(logs: &pb::LogsReply) -> Value {
    let tasks = each(
        &logs.tasks,
        |it| json!({"node": it.node, "upid": it.upid, "text": it.text, "error": given(&it.error)}),
    );
    json!({"vm": logs.vm.as_ref().map(vm), "tasks": tasks})
}

pub fn explain(reply: &pb::ExplainReply) -> Value {
    json!({
        "vm": reply.vm.as_ref().map(vm), "placement": reply.placement, "source": reply.source,
        "events": each(&reply.events, |it| json!({"at": timestamp(it.at_ms), "text": it.text})),
    })
}

pub fn history(entries: &[pb::HistoryEntry]) -> Value {
    let tally = |it: &pb::Tally| json!({"kind": lower(it.kind()), "count": it.count, "names": it.names, "fields": it.fields});
    let entries = each(entries, |it| {
        json!({
            "at": timestamp(it.at_ms), "fleet": it.fleet, "operator": it.operator,
            "command": it.command, "actions": each(&it.tallies, tally),
        })
    });
    json!({"history": entries})
}

pub fn nodes(nodes: &[pb::NodeStatus]) -> Value {
    json!({"nodes": each(nodes, node)})
}

/// What only the agent knows is null when it did not answer.
fn node(node: &pb::NodeStatus) -> Value {
    let seen = node.inventory.as_ref();
    let guests = |templates: bool| {
        let here = seen?.guests.iter().filter(|it| it.node == node.name);
        Some(here.filter(|it| it.template == templates).map(guest).collect::<Value>())
    };
    let volumes = seen.map(|seen| {
        let files = seen.storages.iter().flat_map(|storage| &storage.files);
        files.map(|it| json!({"volume": it.volume, "bytes": it.bytes})).collect::<Value>()
    });
    json!({
        "cluster": node.cluster, "name": node.name, "connected": node.connected,
        "revoked": node.revoked,
        "cordoned": node.cordoned, "agent_version": given(&node.agent_version), "vms": node.vms,
        "promised_memory_bytes": node.promised_memory_bytes,
        "version": seen.map(|it| &it.pve_version), "cores": seen.map(|it| it.cores),
        "memory_bytes": seen.map(|it| it.memory_bytes), "quorate": seen.map(|it| it.quorate),
        "preloaded": seen.map(|it| it.preloaded), "bridges": seen.map(|it| &it.bridges),
        "storages": seen.map(|it| each(&it.storages, storage)),
        "cluster_vmids": seen.map(|it| Vec::from_iter(it.vmids.keys())),
        "guests": guests(false), "templates": guests(true), "image_volumes": volumes,
    })
}

fn guest(it: &pb::Guest) -> Value {
    json!({
        "vmid": it.vmid, "name": it.name, "container": it.container, "running": it.running,
        "memory_mib": it.memory_mib, "lock": given(&it.lock), "ours": it.mark.is_some(),
    })
}

fn storage(it: &pb::Storage) -> Value {
    json!({
        "id": it.id, "type": it.r#type, "shared": it.shared, "content": it.content, "thin": it.thin,
        "linked_clones": it.linked_clones, "total_bytes": it.total_bytes,
        "free_bytes": it.free_bytes(), "trouble": given(&it.trouble),
    })
}

pub fn images(entries: &[pb::ImageEntry]) -> Value {
    let images = each(entries, |it| {
        let phase = Some(it.phase()).filter(|phase| *phase != pb::Phase::Unspecified);
        let document = json!({
            "id": it.id, "kind": lower(it.kind()), "name": it.name, "source": it.source,
            "cluster": given(&it.cluster), "node": given(&it.node), "storage": given(&it.storage),
            "vmid": nonzero(it.vmid), "bytes": it.bytes, "used_by": it.used_by,
            "phase": phase.map(|phase| phase.to_string()), "erases": erases(&it.erases),
        });
        with_failure(document, it.failure.as_ref())
    });
    json!({"images": images})
}

pub fn findings(findings: &[pb::Finding]) -> Value {
    let findings = each(findings, |it| {
        json!({
            "level": lower(it.level()), "check": it.check, "cluster": given(&it.cluster),
            "node": given(&it.node), "message": it.message, "command": given(&it.command),
            "ours": it.ours, "fixed": it.fixed, "erases": erases(&it.erases),
        })
    });
    json!({"findings": findings})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped_and_read_back() {
        let value = json!({"name": "a\u{1b}[2J\u{9b}\u{7f}\u{202e}\nb"});
        let text = text(&value, true);
        assert!(text.chars().all(|c| c.is_ascii_graphic()), "{text:?}");
        assert_eq!(serde_json::from_str::<Value>(&text).unwrap(), value);
    }
}
