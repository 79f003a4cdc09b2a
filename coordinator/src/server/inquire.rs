//! `logs` and `explain`: all that is known of one VM.

use drover_proto::pb::{answer, query};
use drover_proto::{NodeId, pb};
use futures_util::future::join_all;
use tonic::Status;

use super::hub::Hub;
use super::status::Activity;
use super::target::one_vm;
use crate::store::Scope;

/// The logs stay on the nodes, where Proxmox keeps them.
pub async fn logs(hub: &Hub, scope: &Scope, path: &str) -> Result<pb::LogsReply, Status> {
    let (vm, cluster, tasks) = {
        let state = hub.state();
        let record = one_vm(&state.records, scope, path)?;
        let source = record.source_uid().and_then(|uid| state.records.guests.get(uid));
        let reports =
            source.into_iter().chain([record]).filter_map(|record| record.report.as_ref());
        let tasks: Vec<pb::TaskRef> = reports.flat_map(|report| report.tasks.clone()).collect();
        (Activity::of(&state).describe(record), record.cluster.clone(), tasks)
    };
    let read = |pb::TaskRef { node, upid }| {
        let id = node.parse().map(|name| NodeId { cluster: cluster.clone(), name });
        async move {
            let request = query::Body::TaskLog(pb::ReadTaskLog { upid: upid.clone() });
            let answer = async { anyhow::Ok(hub.ask(&id?, request).await?) }.await;
            let (text, error) = match answer {
                Ok(answer::Body::TaskLog(text)) => (text, String::new()),
                other => (
                    String::new(),
                    other
                        .err()
                        .map_or("the agent sent no log".to_owned(), |error| error.to_string()),
                ),
            };
            pb::TaskLog { node, upid, text, error }
        }
    };
    Ok(pb::LogsReply { vm: Some(vm), tasks: join_all(tasks.into_iter().map(read)).await })
}

pub fn explain(hub: &Hub, scope: &Scope, path: &str) -> Result<pb::ExplainReply, Status> {
    hub.change(|state| {
        let record = one_vm(&state.records, scope, path)?.clone();
        let events = state.events(&record.uid)?;
        let activity = Activity::of(state);
        let mut vm = activity.describe(&record);
        if let Some(source) = super::rules::pending_source(&state.records, &record)
            .map(|source| activity.describe(source))
        {
            vm.detail.extend((!source.detail.is_empty()).then(|| format!(" ({})", source.detail)));
        }
        let mut placement = record.placement.clone();
        if record.node() != record.recipe.node {
            placement += &format!(
                "; it has since been moved from {} to {}",
                record.recipe.node,
                record.node()
            );
        }
        Ok(pb::ExplainReply { vm: Some(vm), placement, source: record.source.clone(), events })
    })
}
