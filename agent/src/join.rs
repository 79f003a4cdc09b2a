//! Trades a join token for this node's own certificate. The key is made here and stays here.

mod command;
mod others;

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
    let request = pb::JoinRequest {
        cluster: node.cluster.to_string(),
        node: node.name.to_string(),
        csr_pem,
        renews: true,
    };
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
    // Its VMs are recorded under the `--cluster` it once gave. A name it had by standing alone is not kept.
    let earlier = held.as_ref().and_then(holder).filter(|node| *node.cluster != *node.name);
    let cluster = cluster.or(earlier.map(|node| node.cluster));
    Ok(NodeId {
        cluster: cluster.map_or_else(|| members.cluster_name(), Ok)?,
        name: members.nodename,
    })
}

/// Whether the coordinator, at the addresses that are on file, still takes this node's certificate.
async fn has_joined(paths: &Paths, node: &NodeId) -> bool {
    let ask = async {
        let held = Credentials::load(&paths.credentials()).ok();
        let held = held.filter(|held| holder(held).as_ref() == Some(node))?;
        let mut client = RenewalClient::new(held.connect().await.ok()?);
        let request = pb::RenewRequest { held_pem: held.certificate, ..Default::default() };
        client.renew(request).await.ok()
    };
    ask.await.is_some()
}
