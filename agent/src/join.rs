//! Trades a join token for this node's own certificate. The key is made here and stays here.

use anyhow::{Context, anyhow, bail};
use drover_proto::pb::enrolment_client::EnrolmentClient;
use drover_proto::{ClusterName, Credentials, NodeId, pb};
use rcgen::{CertificateParams, KeyPair};

use crate::Paths;
use crate::pve::cluster::Members;

pub async fn join(
    paths: &Paths,
    token: &str,
    cluster: Option<ClusterName>,
) -> anyhow::Result<NodeId> {
    let token = Credentials::from_token(token)?;
    let members =
        Members::read(&paths.root).context("this does not look like a running Proxmox VE node")?;
    let node = NodeId {
        cluster: cluster.map_or_else(|| members.cluster_name(), Ok)?,
        name: members.nodename,
    };
    if let Ok(held) = Credentials::load(&paths.credentials())
        && held.ca_fingerprint()? != token.ca_fingerprint()?
    {
        bail!(
            "this node has joined another coordinator, at {}; pass --state with a folder of its own for this one",
            held.addresses.join(", ")
        );
    }
    // A token's use is spent by asking, so first see that the answer can be kept.
    drover_proto::files::create_private_dir(&paths.state)
        .and_then(|()| tempfile::tempfile_in(&paths.state))
        .with_context(|| format!("cannot write in {}; run this as root", paths.state.display()))?;

    let key = KeyPair::generate()?;
    let csr_pem = CertificateParams::default().serialize_request(&key)?.pem()?;
    let request =
        pb::JoinRequest { cluster: node.cluster.to_string(), node: node.name.to_string(), csr_pem };
    let reply = EnrolmentClient::new(token.connect().await?).join(request).await.map_err(|status| match status.code() {
        tonic::Code::PermissionDenied | tonic::Code::InvalidArgument => anyhow!("{}", status.message()),
        _ => anyhow!("the coordinator did not take the token, which may have expired; get a new one with `drover token`"),
    })?;
    Credentials {
        certificate: reply.into_inner().certificate_pem,
        key: key.serialize_pem(),
        ..token
    }
    .save(&paths.credentials())?;
    Ok(node)
}
