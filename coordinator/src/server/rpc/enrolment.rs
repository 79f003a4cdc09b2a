//! Trades a join token for a node's certificate.

use drover_proto::Identity;
use drover_proto::pb::enrolment_server::Enrolment;
use tonic::{Request, Response};

use super::{Reply, Service};
use crate::server::auth::{self, join_tokens};
use crate::server::pki;
use crate::server::prelude::*;

#[tonic::async_trait]
impl Enrolment for Service {
    async fn join(&self, request: Request<pb::JoinRequest>) -> Reply<pb::JoinReply> {
        let (coordinator, token, asked) = (&self.0, auth::joiner(&request)?, request.get_ref());
        let invalid = |error: drover_proto::BadName| Status::invalid_argument(error.to_string());
        let cluster = asked.cluster.parse().map_err(invalid)?;
        let id = NodeId { cluster, name: asked.node.parse().map_err(invalid)? };
        let life =
            if asked.renews { coordinator.settings.certificates.node } else { pki::MAX_LIFE };
        let issued =
            coordinator.authority.sign(&Identity::Agent(id.clone()), None, life, &asked.csr_pem)?;
        coordinator.edit(|state| {
            let token = join_tokens::spend(&state.records, &token, &id)?;
            if state.is_connected(&id) {
                return Err(Status::permission_denied(format!(
                    "{id} has joined and is connected; stop its agent first, or, if this is another host, join with --cluster NAME"
                )));
            }
            let node = NodeRecord {
                id: id.clone(),
                certificate: issued.certificate.fingerprint,
                certificate_expires_ms: issued.certificate.expires_ms,
                cordoned: state.records.nodes.get(&id).is_some_and(|node| node.cordoned),
            };
            state.commit(vec![Change::PutToken(token), Change::PutNode(node)])
        })?;
        auth::disconnect_revoked(&request);
        tracing::info!("{id} has joined");
        Ok(Response::new(pb::JoinReply { certificate_pem: issued.pem }))
    }
}
