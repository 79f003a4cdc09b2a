//! The commands that look at VMs.

use drover_proto::pb;
use serde_json::{Value, json};

use super::board::order;
use super::follow::{self, Watch};
use super::outcome::{Exit, Outcome, Reply};
use super::session::Session;
use super::{json, render};

fn target(path: &str) -> pb::Target {
    pb::Target { path: path.to_owned() }
}

pub async fn status(session: &Session, path: &str) -> Outcome {
    let mut status = session.connect().await?.status(target(path)).await?.into_inner();
    status.vms.sort_by(|a, b| order(a).cmp(&order(b)));
    // Looking succeeded, whatever was seen.
    let mut reply = follow::ended(session, &status.vms, &status.halts).exit(Exit::Done);
    reply.text += &render::vms::transfers(&status.transfers);
    let transfers: Vec<Value> = status.transfers.iter().map(json::transfer).collect();
    json::merge(&mut reply.json, json!({"transfers": transfers, "settled": status.settled}));
    Ok(reply)
}

pub async fn watch(session: &Session, path: &str) -> Outcome {
    let watch = Watch { known: false, json_lines: session.json, ..Watch::of("Watching", path) };
    let (vms, halts) = follow::until_settled(session, session.connect().await?, &watch).await?;
    // The last line of the stream has said it all.
    Ok(Reply { json: Value::Null, ..follow::ended(session, &vms, &halts) })
}

pub async fn logs(session: &Session, vm: &str) -> Outcome {
    let logs = session.connect().await?.logs(target(vm)).await?.into_inner();
    Ok(Reply::new(render::vms::logs(&logs), json::logs(&logs)))
}

pub async fn explain(session: &Session, vm: &str) -> Outcome {
    let explained = session.connect().await?.explain(target(vm)).await?.into_inner();
    Ok(Reply::new(render::vms::explain(&explained), json::explain(&explained)))
}

pub async fn history(session: &Session, fleet: String, limit: u32) -> Outcome {
    let request = pb::HistoryRequest { fleet, limit };
    let entries = session.connect().await?.history(request).await?.into_inner().entries;
    Ok(Reply::new(render::history::history(&entries), json::history(&entries)))
}
