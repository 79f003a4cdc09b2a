//! `status`, `watch`, `logs`, `explain` and `history`.

use serde_json::{Value, json};

use super::report;
use crate::cli::progress::{self, Activity};
use crate::cli::{Exit, Reply, Result, Session, json, render};

pub async fn status(session: &Session, target: &str, node: Option<&str>) -> Result<Reply> {
    let client = session.connect().await?;
    let mut status = client.status(target).await?;
    if let Some(named) = node {
        let is_it = |cluster: &str, node: &str| {
            named.split_once('/').map_or(node == named, |it| it == (cluster, node))
        };
        status.vms.retain(|vm| is_it(&vm.cluster, &vm.node));
        status.transfers.retain(|it| named.rsplit('/').next() == Some(&it.node));
        // An empty list says that a node is drained, which a mistyped name must not.
        if status.vms.is_empty()
            && !client.pulse().await?.nodes.iter().any(|it| is_it(&it.cluster, &it.name))
        {
            let message =
                format!("no node `{named}` has joined; `drover nodes` lists those that have");
            return Err(drover_client::Error::NotFound(message).into());
        }
    }
    // `status` succeeds whatever state the VMs are in.
    let mut reply = report::of_status(session, &status).exit(Exit::Done);
    reply.text += &render::vms::transfers(&status.transfers);
    let transfers = Vec::from_iter(status.transfers.iter().map(json::transfer));
    Ok(reply.with_fields(json!({"transfers": transfers, "settled": status.settled})))
}

pub async fn watch(session: &Session, target: &str) -> Result<Reply> {
    let client = session.connect().await?;
    let status = progress::follow(session, &client, Activity::Watching, target).await?;
    // With `--json`, the stream's last line is the final state.
    Ok(Reply { json: Value::Null, ..report::of_status(session, &status) })
}

pub async fn logs(session: &Session, vm: &str) -> Result<Reply> {
    let logs = session.connect().await?.logs(vm).await?;
    Ok(Reply::new(render::vms::logs(&logs), json::logs(&logs)))
}

pub async fn explain(session: &Session, vm: &str) -> Result<Reply> {
    let explained = session.connect().await?.explain(vm).await?;
    Ok(Reply::new(render::vms::explain(&explained), json::explain(&explained)))
}

pub async fn history(session: &Session, fleet: Option<String>, limit: u32) -> Result<Reply> {
    let entries = session.connect().await?.history(&fleet.unwrap_or_default(), limit).await?;
    Ok(Reply::new(render::history::history(&entries), json::history(&entries)))
}
