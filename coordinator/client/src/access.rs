//! Issues operators' certificates.

use drover_proto::pb::access_client::AccessClient;
use drover_proto::{Credentials, NewKey, pb};
use tonic::transport::Channel;

use crate::{Error, Result};

/// Replaces an operator's certificate. `owner` is made from the CA's key, on the coordinator's machine.
pub async fn rescue_operator(
    owner: &Credentials,
    name: String,
) -> Result<(Credentials, pb::OperatorEntry)> {
    let channel = owner.connect().await.map_err(|error| Error::Connect(format!("{error:#}")))?;
    issue(channel, owner, pb::AddOperatorRequest { name, replace: true, ..Default::default() })
        .await
}

/// The new key is made here and never sent.
pub async fn issue(
    channel: Channel,
    own: &Credentials,
    request: pb::AddOperatorRequest,
) -> Result<(Credentials, pb::OperatorEntry)> {
    let NewKey { key_pem: key, csr_pem } = NewKey::generate().map_err(Error::other)?;
    let (has_quota, request) = (
        request.quota.as_ref().is_some_and(|it| *it != pb::Quota::default()),
        pb::AddOperatorRequest { csr_pem, ..request },
    );
    let reply = AccessClient::new(channel).add_operator(request).await?.into_inner();
    // An older coordinator skips the quota. The key goes no further, so that operator is of no use to anyone.
    if has_quota && reply.operator.as_ref().is_none_or(|it| it.quota.is_none()) {
        return Err(Error::VersionMismatch("the coordinator's release has no quotas".into()));
    }
    let addresses =
        if reply.addresses.is_empty() { own.addresses.clone() } else { reply.addresses };
    let issued =
        Credentials { addresses, ca: own.ca.clone(), certificate: reply.certificate_pem, key };
    Ok((issued, reply.operator.ok_or(Error::UnknownReply)?))
}
