//! The commands about nodes, images and health.

use std::collections::BTreeSet;

use drover_proto::pb;
use drover_proto::pb::change_node_request::Change;
use serde_json::json;

use super::args::{Consent, ImageCommand, NodeCommand};
use super::outcome::{Exit, Outcome, Reply};
use super::render::text::counted;
use super::session::{Client, Session, client};
use super::versions::Versions;
use super::{consent, json, render};

pub async fn nodes(session: &Session) -> Outcome {
    let channel = session.channel().await?;
    let nodes = client(channel.clone()).nodes(pb::NodesRequest {}).await?.into_inner().nodes;
    let versions = Versions::exchange(channel, true).await?;
    let mut reply = Reply::new(render::cluster::nodes(&nodes), json::nodes(&nodes));
    json::merge(&mut reply.json, versions.json());
    Ok(reply.note(versions.remarks() + if nodes.is_empty() { "Next: drover token" } else { "" }))
}

pub async fn node(session: &Session, command: NodeCommand) -> Outcome {
    let (node, change, force, done) = match command {
        NodeCommand::Cordon { node } => (node, Change::Cordon, false, "cordoned"),
        NodeCommand::Uncordon { node } => (node, Change::Uncordon, false, "uncordoned"),
        NodeCommand::Revoke { node } => (node, Change::Revoke, false, "revoked"),
        NodeCommand::Remove { node, force } => (node, Change::Remove, force, "removed"),
    };
    let request = pb::ChangeNodeRequest { node, change: change.into(), force };
    let pb::ChangeNodeReply { cluster, node, forgotten_vms } =
        session.connect().await?.change_node(request).await?.into_inner();
    let effect = match change {
        Change::Cordon => " Its VMs stay, and it gets no new ones.".to_owned(),
        Change::Revoke => {
            " Its VMs run on, and a new `drover token` lets it join again.".to_owned()
        }
        _ if forgotten_vms > 0 => {
            format!(" Forgot {} there, untouched.", counted(forgotten_vms as usize, "VM"))
        }
        _ => String::new(),
    };
    let json =
        json!({"cluster": cluster, "node": node, "change": done, "forgotten_vms": forgotten_vms});
    Ok(Reply::new(format!("Node {cluster}/{node} is {done}.{effect}"), json))
}

pub async fn image(session: &Session, command: ImageCommand) -> Outcome {
    let mut client = session.connect().await?;
    match command {
        ImageCommand::List => {
            let entries = client.images(pb::ImagesRequest {}).await?.into_inner().entries;
            Ok(Reply::new(render::cluster::images(&entries), json::images(&entries)))
        }
        ImageCommand::Prune { names, yes, dry_run } => {
            prune(session, &mut client, names, yes, dry_run).await
        }
        ImageCommand::Update { names } => {
            let request = pb::UpdateImagesRequest { only: names };
            let urls = client.update_images(request).await?.into_inner().urls;
            let note = if urls.is_empty() {
                "No URL was pinned."
            } else {
                "The next apply downloads these again."
            };
            Ok(Reply::new(urls.join("\n"), json!({"urls": urls})).note(note))
        }
    }
}

async fn prune(
    session: &Session,
    client: &mut Client,
    only: Vec<String>,
    yes: bool,
    dry_run: bool,
) -> Outcome {
    let request = pb::PruneRequest { only, dry_run: true, shown: None };
    let unused = client.prune_images(request).await?.into_inner().entries;
    if unused.is_empty() {
        return Ok(Reply::new("Nothing to prune.", json::images(&[])));
    }
    let table = render::cluster::images(&unused);
    if dry_run {
        return Ok(Reply::new(table, json::images(&unused)).note("Nothing was changed."));
    }
    session.show(&(table + "\n"));
    consent::obtain(&BTreeSet::new(), None, &Consent { yes, ..Consent::default() }).await?;
    // By id, so that nothing goes that fell out of use while the prompt waited.
    let only = unused.iter().map(|entry| entry.id.clone()).collect();
    let shown = Some(pb::Shown { erases: unused.into_iter().flat_map(|it| it.erases).collect() });
    let request = pb::PruneRequest { only, dry_run: false, shown };
    let pruned = client.prune_images(request).await?.into_inner();
    let failed = pruned.entries.iter().any(|entry| entry.failure.is_some());
    Ok(Reply::new(render::cluster::pruned(&pruned.entries), json::images(&pruned.entries))
        .exit(Exit::failed_if(failed)))
}

pub async fn doctor(session: &Session, fix: bool) -> Outcome {
    let channel = session.channel().await?;
    let mut reply = client(channel.clone()).doctor(pb::DoctorRequest { fix }).await?.into_inner();
    reply.findings.extend(Versions::exchange(channel, false).await?.finding());
    let open = || reply.findings.iter().filter(|finding| !finding.fixed);
    let failed = open().any(|finding| finding.level() == pb::finding::Level::Error);
    let fixable = !fix && open().any(|finding| finding.ours);
    Ok(Reply::new(render::cluster::findings(&reply.findings), json::findings(&reply.findings))
        .note(if fixable { "Next: drover doctor --fix" } else { "" })
        .exit(Exit::failed_if(failed)))
}
