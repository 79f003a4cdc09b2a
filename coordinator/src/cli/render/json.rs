//! The documents that `--json` prints. Scripts depend on these names, so they are spelt out here
//! and not derived from the protocol.

use std::collections::BTreeSet;

use drover_client::{Changes, Versions, WatchState};
use drover_proto::{Version, pb};
use serde_json::{Value, json};

use super::text::{is_unsafe, timestamp};
use crate::fleet::Input;
use crate::vm_document::{bytes, each, vm, with_failure, with_output};
pub use crate::vm_document::{merged, non_empty};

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

fn nonzero(number: u32) -> Option<u32> {
    Some(number).filter(|number| *number > 0)
}

pub fn error(reason: &str, message: &str, hint: &str) -> Value {
    json!({
        "path": null, "file": null, "line": null, "set": null,
        "reason": reason, "message": message, "hint": non_empty(hint), "notes": [],
    })
}

pub fn problems(source: &pb::FleetSource, problems: &[pb::Problem]) -> Value {
    each(problems, |it| {
        let (file, set) = match Input::of(source, it) {
            Some(Input::File { name, .. }) => (non_empty(name), None),
            Some(Input::Set { name, .. }) => (None, Some(name)),
            None => (None, None),
        };
        json!({
            "path": non_empty(&it.path), "file": file, "line": nonzero(it.line), "set": set,
            "reason": it.reason().name(), "message": it.message,
            "hint": non_empty(&it.hint), "notes": it.notes,
        })
    })
}

fn erases(volumes: &[pb::OwnedVolume]) -> Value {
    each(volumes, |it| json!({"volume": it.volume, "bytes": it.bytes, "role": it.role().word()}))
}

pub fn failures(failures: &[pb::Failure]) -> Value {
    each(failures, |it| with_output(error(it.reason().name(), &it.message, &it.hint), it))
}

pub fn actions(actions: &[pb::Action]) -> Value {
    let change = |it: &pb::FieldChange| {
        json!({
            "field": it.field, "old": non_empty(&it.old), "new": non_empty(&it.new),
            "takes": it.takes().name(), "drift": it.drift,
        })
    };
    each(actions, |it| {
        let document = json!({
            "kind": it.kind().name(), "name": it.name, "group": non_empty(&it.group),
            "cluster": it.cluster, "node": it.node, "vmid": nonzero(it.vmid), "ips": it.ips,
            "why": it.why, "needs": it.needs, "changes": each(&it.changes, change),
            "erases": erases(&it.erases),
        });
        // Without the key unless it is set, as saved plans are compared whole.
        let expiry = it.expiry.as_ref().map(|expiry| {
            let volumes = Vec::from_iter(
                it.erases.iter().filter(|it| expiry.volumes.contains(&it.id)).cloned(),
            );
            json!({"expires": {"seconds": expiry.seconds, "erases": erases(&volumes)}})
        });
        let document = merged(document, expiry.unwrap_or_default());
        merged(document, non_empty(&it.fleet).map_or(Value::Null, |fleet| json!({"fleet": fleet})))
    })
}

/// Every consent that the actions need, in alphabetical order.
pub fn needs(actions: &[pb::Action]) -> Vec<String> {
    Vec::from_iter(BTreeSet::from_iter(actions.iter().flat_map(|action| action.needs.clone())))
}

pub fn loads(loads: &[pb::NodeLoad]) -> Value {
    each(loads, |it| {
        json!({
            "cluster": it.cluster, "node": it.node, "memory_bytes": it.memory_bytes,
            "memory_before": it.memory_before, "memory_after": it.memory_after, "cores": it.cores,
            "vcpus_before": it.vcpus_before, "vcpus_after": it.vcpus_after,
            "guests_before": it.guests_before, "guests_after": it.guests_after,
        })
    })
}

pub fn plan(source: &pb::FleetSource, plan: &pb::PlanReply) -> Value {
    let busy = plan.busy.as_ref().map(|it| {
        json!({"operator": it.operator, "since": timestamp(it.since_ms), "unfinished": it.unfinished})
    });
    json!({
        "fleet": plan.fleet, "actions": actions(&plan.actions), "unchanged": plan.unchanged,
        "needs": needs(&plan.actions), "loads": loads(&plan.loads), "busy": busy, "digest": plan.digest,
        "uploads": Vec::from_iter(plan.uploads.keys()), "errors": [],
        "removed_groups": plan.removed_groups, "refused": failures(&plan.skipped),
        "warnings": problems(source, &plan.warnings), "left": actions(&plan.left),
    })
}

pub fn vms(vms: &[pb::VmStatus]) -> Value {
    json!({"vms": each(vms, vm)})
}

pub fn transfer(it: &pb::Transfer) -> Value {
    let document =
        json!({"id": it.id, "name": it.name, "node": non_empty(&it.node), "activity": it.activity});
    merged(document, bytes(it.progress))
}

pub fn update(state: &WatchState, changes: &Changes) -> Value {
    json!({
        "vms": each(&changes.vms, vm),
        "removed": each(&changes.removed, |it| json!({"uid": it.uid, "fleet": it.fleet, "name": it.name})),
        "transfers": each(&state.transfers, |(it, _)| transfer(it)),
        "settled": state.settled,
    })
}

pub fn logs(logs: &pb::LogsReply) -> Value {
    let tasks = each(
        &logs.tasks,
        |it| json!({"node": it.node, "upid": it.upid, "text": it.text, "error": non_empty(&it.error)}),
    );
    let hooks = each(&logs.hooks, |it| {
        json!({
            "hook": it.hook, "event": it.event, "id": it.id, "at": timestamp(it.at_ms), "took_ms": it.took_ms,
            "output": it.output, "error": non_empty(&it.error),
        })
    });
    json!({"vm": logs.vm.as_ref().map(vm), "tasks": tasks, "hooks": hooks})
}

pub fn explain(reply: &pb::ExplainReply) -> Value {
    json!({
        "vm": reply.vm.as_ref().map(vm), "placement": reply.placement, "source": reply.source,
        "events": each(&reply.events, |it| json!({"at": timestamp(it.at_ms), "text": it.text})),
    })
}

pub fn history(entries: &[pb::HistoryEntry]) -> Value {
    let tally = |it: &pb::Tally| json!({"kind": it.kind().name(), "count": it.count, "names": it.names, "fields": it.fields});
    let outcome = |it: &pb::CommandOutcome| {
        json!({
            "underway": it.underway, "vms": it.vms, "unfinished": it.unfinished, "failed": it.failed,
            "called_off": it.called_off, "failed_names": it.failed_names, "took_ms": it.took_ms,
        })
    };
    let entries = each(entries, |it| {
        json!({
            "at": timestamp(it.at_ms), "fleet": it.fleet, "operator": it.operator,
            "command": it.command, "actions": each(&it.tallies, tally),
            "outcome": it.outcome.as_ref().map(outcome),
        })
    });
    json!({"history": entries})
}

pub fn nodes(nodes: &[pb::NodeStatus], versions: &Versions) -> Value {
    let agents = each(&versions.agents, |it| {
        json!({
            "cluster": it.cluster, "node": it.node, "version": it.version,
            "refused": it.refused, "remark": non_empty(&it.remark),
        })
    });
    let (command, coordinator) = (Version::own().to_string(), versions.coordinator.to_string());
    let versions = json!({"command": command, "coordinator": coordinator, "agents": agents});
    json!({"nodes": each(nodes, node), "versions": versions})
}

/// The fields from the inventory are null when the agent did not answer.
fn node(node: &pb::NodeStatus) -> Value {
    let inventory = node.inventory.as_ref();
    let guests = |templates: bool| {
        let here = inventory?.guests.iter().filter(|it| it.node == node.name);
        Some(here.filter(|it| it.template == templates).map(guest).collect::<Value>())
    };
    let volumes = inventory.map(|inventory| {
        let files = inventory.storages.iter().flat_map(|storage| &storage.files);
        files.map(|it| json!({"volume": it.volume, "bytes": it.bytes})).collect::<Value>()
    });
    json!({
        "cluster": node.cluster, "name": node.name, "connected": node.connected,
        "revoked": node.revoked,
        "cordoned": node.cordoned, "lost": node.lost, "agent_version": non_empty(&node.agent_version), "vms": node.vms,
        "promised_memory_bytes": node.promised_memory_bytes,
        "version": inventory.map(|it| &it.pve_version), "cores": inventory.map(|it| it.cores),
        "memory_bytes": inventory.map(|it| it.memory_bytes), "quorate": inventory.map(|it| it.quorate),
        "preloaded": inventory.map(|it| it.preloaded), "bridges": inventory.map(|it| &it.bridges),
        "storages": inventory.map(|it| each(&it.storages, storage)),
        "cluster_vmids": inventory.map(|it| Vec::from_iter(it.vmids.keys())),
        "guests": guests(false), "templates": guests(true), "image_volumes": volumes,
    })
}

fn guest(it: &pb::Guest) -> Value {
    json!({
        "vmid": it.vmid, "name": it.name, "container": it.container, "running": it.running,
        "memory_mib": it.memory_mib, "lock": non_empty(&it.lock), "ours": it.mark.is_some(),
    })
}

fn storage(it: &pb::Storage) -> Value {
    json!({
        "id": it.id, "type": it.r#type, "shared": it.shared, "content": it.content, "thin": it.thin,
        "linked_clones": it.linked_clones, "total_bytes": it.total_bytes,
        "free_bytes": it.free_bytes(), "trouble": non_empty(&it.trouble),
    })
}

pub fn images(entries: &[pb::ImageEntry]) -> Value {
    let images = each(entries, |it| {
        let phase = Some(it.phase()).filter(|phase| *phase != pb::Phase::Unspecified);
        let document = json!({
            "id": it.id, "kind": it.kind().name(), "name": it.name, "source": it.source,
            "cluster": non_empty(&it.cluster), "node": non_empty(&it.node), "storage": non_empty(&it.storage),
            "vmid": nonzero(it.vmid), "bytes": it.bytes, "used_by": it.used_by,
            "phase": phase.map(pb::Phase::name), "erases": erases(&it.erases),
        });
        with_failure(document, it.failure.as_ref())
    });
    json!({"images": images})
}

pub fn findings(findings: &[pb::Finding]) -> Value {
    let findings = each(findings, |it| {
        json!({
            "level": it.level().name(), "check": it.check, "cluster": non_empty(&it.cluster),
            "node": non_empty(&it.node), "message": it.message, "command": non_empty(&it.command),
            "ours": it.ours, "fixed": it.fixed, "erases": erases(&it.erases),
        })
    });
    json!({"findings": findings})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kinds_levels_phases_and_reasons_have_their_stable_names() {
        use pb::action::Kind;
        let changes = vec![pb::FieldChange { takes: Kind::Restart.into(), ..Default::default() }];
        let needs = vec!["replace".into(), "delete-data".into()];
        let action =
            pb::Action { kind: Kind::Replace.into(), changes, needs, ..Default::default() };
        let plan = plan(
            &Default::default(),
            &pb::PlanReply { actions: vec![action], ..Default::default() },
        );
        assert_eq!(plan["actions"][0]["kind"], "replace");
        assert_eq!(plan["actions"][0]["changes"][0]["takes"], "restart");
        assert_eq!(plan["actions"][0]["needs"], json!(["replace", "delete-data"]));
        assert_eq!(plan["needs"], json!(["delete-data", "replace"]));

        let tallies = vec![pb::Tally { kind: Kind::Replicate.into(), ..Default::default() }];
        let history = history(&[pb::HistoryEntry { tallies, ..Default::default() }]);
        assert_eq!(history["history"][0]["actions"][0]["kind"], "replicate");

        let image = &images(&[pb::ImageEntry {
            kind: pb::image_entry::Kind::Base.into(),
            phase: pb::Phase::Failed.into(),
            failure: Some(pb::Failure::new(pb::Reason::StorageFull, "", "")),
            ..Default::default()
        }])["images"][0];
        assert_eq!(
            [&image["kind"], &image["phase"], &image["reason"]],
            ["base", "Failed", "StorageFull"]
        );

        let level = pb::finding::Level::Warning.into();
        let findings = findings(&[pb::Finding { level, ..Default::default() }]);
        assert_eq!(findings["findings"][0]["level"], "warning");
    }

    #[test]
    fn control_characters_are_escaped_and_read_back() {
        let value = json!({"name": "a\u{1b}[2J\u{9b}\u{7f}\u{202e}\nb"});
        let text = text(&value, true);
        assert!(text.chars().all(|c| c.is_ascii_graphic()), "{text:?}");
        assert_eq!(serde_json::from_str::<Value>(&text).unwrap(), value);
    }
}
