//! `logs` and `explain`: all that is known of one VM.

use drover_proto::pb::{answer, query};
use futures_util::future::join_all;

use super::Activity;
use super::describe::vm_status;
use super::snapshot::warn_of_broken_rules;
use crate::server::agents;
use crate::server::prelude::*;
use crate::server::reconcile::dependencies::pending_source;
use crate::server::state::HookTask;
use crate::server::target::one_vm;

/// The output of a VM's hooks, and the task logs of it and its source. Those stay on the nodes, where Proxmox keeps them.
pub async fn logs(coordinator: &Coordinator, scope: &Scope, path: &str) -> Result<pb::LogsReply> {
    let (vm, cluster, tasks, hooks) = {
        let state = coordinator.lock();
        let record = one_vm(&state.records, scope, path)?;
        let guests = state.records.source_of(record).into_iter().chain([record]);
        let tasks =
            Vec::from_iter(guests.flat_map(|it| &it.report).flat_map(|it| it.tasks.clone()));
        let running = state.hook_tasks.get(&record.uid).map(HookTask::so_far);
        let hooks = record.hooks.runs.iter().cloned().chain(running).collect();
        (vm_status(&Activity::of(&state), record), record.cluster.clone(), tasks, hooks)
    };
    let read = |pb::TaskRef { node, upid }| {
        let id = node.parse().map(|name| NodeId { cluster: cluster.clone(), name });
        async move {
            let request = query::Body::TaskLog(pb::ReadTaskLog { upid: upid.clone() });
            let answer = async { anyhow::Ok(agents::ask(coordinator, &id?, request).await?) }.await;
            let (text, error) = match answer {
                Ok(answer::Body::TaskLog(text)) => (text, String::new()),
                Ok(_) => (String::new(), "the agent sent no log".to_owned()),
                Err(error) => (String::new(), error.to_string()),
            };
            pb::TaskLog { node, upid, text, error }
        }
    };
    Ok(pb::LogsReply { vm: Some(vm), hooks, tasks: join_all(tasks.into_iter().map(read)).await })
}

pub fn explain(coordinator: &Coordinator, scope: &Scope, path: &str) -> Result<pb::ExplainReply> {
    coordinator.edit(|state| {
        let record = one_vm(&state.records, scope, path)?.clone();
        let events = state.events(&record.uid)?;
        let activity = Activity::of(state);
        let mut vm = vm_status(&activity, &record);
        warn_of_broken_rules(&state.records, &[&record], std::slice::from_mut(&mut vm));
        if let Some(source) = pending_source(&state.records, &record) {
            let detail = vm_status(&activity, source).detail;
            vm.detail.extend((!detail.is_empty()).then(|| format!(" ({detail})")));
        }
        let (mut placement, planned) = (record.placement.clone(), &record.recipe.node);
        if record.node() != planned {
            placement += &format!(" It has since been moved from {planned} to {}.", record.node());
        }
        Ok(pb::ExplainReply { vm: Some(vm), placement, source: record.source.clone(), events })
    })
}
