//! `nodes`, and `node cordon`, `uncordon`, `revoke` and `remove`.

use drover_proto::pb::{self, change_node_request::Change};
use serde_json::json;

use super::moves;
use crate::cli::args::NodeCommand;
use crate::cli::render::text::counted;
use crate::cli::{Reply, Result, Session, json, render};

pub async fn list(session: &Session) -> Result<Reply> {
    let client = session.connect().await?;
    let (nodes, versions) = (client.nodes().await?, client.versions(true).await?);
    let next = if nodes.is_empty() { "Next: drover token" } else { "" };
    Ok(Reply::new(render::cluster::nodes(&nodes), json::nodes(&nodes, &versions))
        .note(render::cluster::version_warnings(&versions) + next))
}

pub async fn change(session: &Session, command: NodeCommand) -> Result<Reply> {
    let (node, change, force, done) = match command {
        NodeCommand::Cordon(arg) => (arg.node, Change::Cordon, false, "cordoned"),
        NodeCommand::Drain(args) => return moves::drain(session, args).await,
        NodeCommand::Lost(args) => return moves::lost(session, args).await,
        NodeCommand::Uncordon(args) if args.bring_back => {
            return moves::bring_back(session, args).await;
        }
        NodeCommand::Uncordon(arg) => (arg.node, Change::Uncordon, false, "uncordoned"),
        NodeCommand::Revoke(arg) => (arg.node, Change::Revoke, false, "revoked"),
        NodeCommand::Remove { node, force } => (node, Change::Remove, force, "removed"),
    };
    let request = pb::ChangeNodeRequest { node, change: change.into(), force };
    let pb::ChangeNodeReply { cluster, node, forgotten_vms } =
        session.connect().await?.change_node(request).await?;
    let forgotten = counted(forgotten_vms as usize, "VM");
    let effect = match change {
        Change::Cordon => " Its VMs stay, and it gets no new ones.",
        Change::Revoke => " Its VMs run on, and a new `drover token` lets it join again.",
        _ if forgotten_vms > 0 => &format!(" Forgot {forgotten} there, untouched."),
        _ => "",
    };
    let json =
        json!({"cluster": cluster, "node": node, "change": done, "forgotten_vms": forgotten_vms});
    Ok(Reply::new(format!("Node {cluster}/{node} is {done}.{effect}"), json))
}
