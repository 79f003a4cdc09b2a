//! Trades a join token for a node's certificate, and renews certificates.
//!
//! A renewal revokes nothing, and access is decided by lineage, not by certificate. So neither
//! a lost reply, nor a crash, nor a store from an earlier backup can lock anybody out.

use drover_proto::pb::enrolment_server::Enrolment;
use drover_proto::pb::renewal_server::Renewal;
use drover_proto::{Certificate, Identity};
use time::Duration;
use tonic::{Request, Response};

use super::{Reply, Service};
use crate::server::auth::join_tokens;
use crate::server::prelude::*;
use crate::server::{auth, pki};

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
            let held = state.records.nodes.get(&id);
let node = NodeRecord { id: id.clone(),
                certificate: issued.certificate.fingerprint,
                certificate_expires_ms: issued.certificate.expires_ms,
                cordoned: held.is_some_and(|node| node.cordoned),
lost: held.is_some_and(|node| node.lost),
evictions: held.map(|node| node.evictions.clone()).unwrap_or_default(),
            };
            state.commit(vec![Change::PutToken(token), Change::PutNode(node)])
        })?;
        auth::disconnect_revoked(&request);
        tracing::info!("{id} has joined");
        Ok(Response::new(pb::JoinReply { certificate_pem: issued.pem }))
    }
}

#[tonic::async_trait]
impl Renewal for Service {
    async fn renew(&self, request: Request<pb::RenewRequest>) -> Reply<pb::RenewReply> {
        let (identity, lineage) = auth::certificate_holder(&request)?;
        let (coordinator, request) = (&self.0, request.into_inner());
        let held = (Certificate::from_pem(&request.held_pem).ok())
            .filter(|held| held.identity.as_ref() == Some(&identity))
            .ok_or_else(|| Status::invalid_argument("`held_pem` is not the caller's"))?;
        if expiry_change(&coordinator.lock().records, &held).is_some() {
            coordinator
                .edit(|state| state.commit(Vec::from_iter(expiry_change(&state.records, &held))))?;
        }

        let lifetimes = coordinator.settings.certificates;
        let life =
            if let Identity::Agent(_) = identity { lifetimes.node } else { lifetimes.operator };
        let due_in_ms = due_in_ms(&held, life, now_ms());
        let mut reply = pb::RenewReply { certificate_pem: String::new(), due_in_ms };
        if !request.csr_pem.is_empty() && (request.now || due_in_ms == 0) {
            let lineage = lineage.as_deref();
            let issued = coordinator.authority.sign(&identity, lineage, life, &request.csr_pem)?;
            tracing::info!("renewed the certificate of {identity}: {}", issued.certificate.serial);
            reply.certificate_pem = issued.pem;
        }
        Ok(Response::new(reply))
    }
}

/// A certificate with a longer life than a new one is due at once, so that a shorter setting takes effect.
fn due_in_ms(held: &Certificate, life: Duration, now_ms: i64) -> u64 {
    let outlasts = held.life_ms() > life.whole_seconds() * 1000;
    if outlasts { 0 } else { (held.renewal_due_ms() - now_ms).try_into().unwrap_or(0) }
}

/// Records note the certificate that is held, not the one issued, so that `doctor` sees a holder that cannot save it.
fn expiry_change(records: &Records, held: &Certificate) -> Option<Change> {
    let expires_ms = held.expires_ms;
    match held.identity.as_ref()? {
        Identity::Agent(node) => (records.nodes.get(node).cloned())
            .filter(|node| node.certificate_expires_ms != expires_ms)
            .map(|node| Change::PutNode(NodeRecord { certificate_expires_ms: expires_ms, ..node })),
        Identity::Operator(name) | Identity::Viewer(name) => (records.operators.get(name).cloned())
            .filter(|operator| operator.expires_ms != expires_ms)
            .map(|operator| Change::PutOperator(OperatorRecord { expires_ms, ..operator })),
        Identity::Joiner(_) | Identity::Owner => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certificate_is_due_after_a_third_of_its_life_or_when_the_setting_is_shorter() {
        let (identity, lineage, fingerprint, serial) = Default::default();
        let held = Certificate {
            identity,
            lineage,
            fingerprint,
            serial,
            issued_ms: 0,
            expires_ms: 90_000,
        };
        let due = |life, now_ms| due_in_ms(&held, Duration::seconds(life), now_ms);
        assert_eq!([due(90, 1000), due(90, 30_000), due(90, 99_000)], [29_000, 0, 0]);
        assert_eq!([due(89, 1000), due(900, 1000)], [0, 29_000]);
    }
}
