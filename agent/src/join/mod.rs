//! Trades a join token for this node's own certificate. The key is made here and stays here.

mod command;
mod other_nodes;

use anyhow::{Context, anyhow, bail};
use drover_proto::pb::enrolment_client::EnrolmentClient;
use drover_proto::pb::renewal_client::RenewalClient;
use drover_proto::{Certificate, ClusterName, Credentials, Identity, NewKey, NodeId, pb};

pub use self::command::Join;
use crate::Paths;
use crate::pve::cluster::Members;

/// Leaves the journal and all else in the state folder as it is, so a node may join again.
pub async fn join(
    paths: &Paths,
    token: &str,
    cluster: Option<ClusterName>,
) -> anyhow::Result<NodeId> {
    let token = Credentials::from_token(token)?;
    let node = identify(paths, &token, cluster)?;
    // A token's use is spent by asking, so first see that the answer can be kept.
    drover_proto::files::create_private_dir(&paths.state)
        .and_then(|()| tempfile::tempfile_in(&paths.state))
        .with_context(|| format!("cannot write in {}; run this as root", paths.state.display()))?;

    let NewKey { key_pem, csr_pem } = NewKey::generate()?;
    let (cluster, name) = (node.cluster.to_string(), node.name.to_string());
    let request = pb::JoinRequest { cluster, node: name, csr_pem, renews: true };
    let reply = EnrolmentClient::new(token.connect().await?).join(request).await.map_err(|status| match status.code() {
        tonic::Code::PermissionDenied | tonic::Code::InvalidArgument => anyhow!("{}", status.message()),
        _ => anyhow!("the coordinator did not take the token, which may have expired; get a new one with `drover token`"),
    })?;
    Credentials { certificate: reply.into_inner().certificate_pem, key: key_pem, ..token }
        .save(&paths.credentials())?;
    Ok(node)
}

fn members(paths: &Paths) -> anyhow::Result<Members> {
    Members::read(&paths.root).context("this does not look like a running Proxmox VE node")
}

/// The node that these credentials were issued to.
fn holder(credentials: &Credentials) -> Option<NodeId> {
    match Certificate::from_pem(&credentials.certificate).ok()?.identity? {
        Identity::Agent(node) => Some(node),
        _ => None,
    }
}

/// The name to join under.
fn identify(
    paths: &Paths,
    token: &Credentials,
    cluster: Option<ClusterName>,
) -> anyhow::Result<NodeId> {
    let (members, held) = (members(paths)?, Credentials::load(&paths.credentials()).ok());
    if let Some(held) = &held
        && held.ca_fingerprint()? != token.ca_fingerprint()?
    {
        bail!(
            "this node has joined another coordinator, at {}; pass --state with a folder of its own for this one, \
             or, if that one is lost, stop the agent and move {} away",
            held.addresses.join(", "),
            paths.state.display()
        );
    }
    // Its VMs are recorded under the name that it joined with.
    let cluster = match (cluster, held.as_ref().and_then(holder)) {
        (Some(cluster), _) => cluster,
        (None, None) => members.cluster_name()?,
        (None, Some(earlier)) => kept_cluster(earlier, members.cluster_name().ok())?,
    };
    Ok(NodeId { cluster, name: members.nodename })
}

/// A node that stood alone went by its own name, which the rest of its new cluster would not take.
fn kept_cluster(earlier: NodeId, now: Option<ClusterName>) -> anyhow::Result<ClusterName> {
    let NodeId { cluster, name } = earlier;
    match now.filter(|now| *cluster == *name && *now != cluster) {
        Some(now) => bail!(
            "this node joined as {cluster} when it stood alone, and is now in cluster {now}; \
             join it and the cluster's other nodes with `--cluster {cluster}` to keep its VMs, \
             or with `--cluster {now}` if drover has none here"
        ),
        None => Ok(cluster),
    }
}

/// Whether the coordinator, at the addresses that are on file, still takes this node's certificate.
async fn has_joined(paths: &Paths, node: &NodeId) -> bool {
    let ask = async {
        let held = Credentials::load(&paths.credentials()).ok();
        let held = held.filter(|held| holder(held).as_ref() == Some(node))?;
        let mut client =
            RenewalClient::new(held.find_leader(&paths.credentials()).await.ok()?.channel);
        let request = pb::RenewRequest { held_pem: held.certificate, ..Default::default() };
        client.renew(request).await.ok()
    };
    ask.await.is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joining_again_never_changes_the_cluster_unasked() {
        let again = |earlier: &str, now: &str| {
            let earlier =
                NodeId { cluster: earlier.parse().unwrap(), name: "pve1".parse().unwrap() };
            kept_cluster(earlier, now.parse().ok()).map(|cluster| cluster.to_string())
        };
        assert_eq!(again("pve1", "pve1").unwrap(), "pve1");
        assert_eq!(again("east", "lab").unwrap(), "east");
        assert!(again("pve1", "lab").unwrap_err().to_string().contains("`--cluster pve1`"));
    }
}
