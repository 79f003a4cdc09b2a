//! Join tokens, and trading one for a node's certificate.

use drover_proto::pb::enrolment_server::Enrolment;
use drover_proto::{Identity, NodeId, now_ms, pb};
use tonic::{Request, Response, Status};

use super::hub::{Hub, internal, random};
use super::{Service, auth, pki};
use crate::store::{Change, NodeRecord, Records, TokenRecord, TokenScope};

const LONGEST_LIFE_SECONDS: u32 = 7 * 86_400;
const MOST_USES: u32 = 10_000;

pub fn token(hub: &Hub, request: pb::TokenRequest) -> Result<pb::TokenReply, Status> {
    let pb::TokenRequest { uses, lifetime_seconds, one_cluster } = request;
    let uses = if one_cluster && uses == 0 { MOST_USES } else { uses };
    if !(1..=MOST_USES).contains(&uses) || !(1..=LONGEST_LIFE_SECONDS).contains(&lifetime_seconds) {
        let limits = format!("a token has 1 to {MOST_USES} uses and lives 1 s to 7 days");
        return Err(Status::invalid_argument(format!(
            "{limits}, not {uses} uses for {lifetime_seconds} s"
        )));
    }
    let id = hex::encode(random::<8>().map_err(internal)?);
    let expires_ms = now_ms() + i64::from(lifetime_seconds) * 1000;
    let life = time::Duration::seconds(lifetime_seconds.into());
    let credentials =
        hub.authority.credentials(&Identity::Joiner(id.clone()), life, &hub.addresses());
    let token = credentials.and_then(|credentials| credentials.to_token()).map_err(internal)?;
    let reach = if one_cluster { TokenScope::FirstCluster } else { TokenScope::Anywhere };
    hub.change(|state| {
        let mut changes = void(&state.records, |token| token.expires_ms < now_ms());
        changes.push(Change::PutToken(TokenRecord { id, uses_left: uses, expires_ms, reach }));
        state.commit(changes)
    })?;
    Ok(pb::TokenReply { token, expires_ms })
}

pub fn void(records: &Records, which: impl Fn(&TokenRecord) -> bool) -> Vec<Change> {
    let tokens = records.tokens.values().filter(|token| which(token));
    tokens.map(|token| Change::DropToken(token.id.clone())).collect()
}

/// The token as it is once this node has used it.
fn spend(records: &Records, token: &str, node: &NodeId) -> Result<TokenRecord, Status> {
    let live = |token: &&TokenRecord| token.uses_left > 0 && token.expires_ms > now_ms();
    let token = records.tokens.get(token).filter(live).ok_or_else(|| {
        Status::permission_denied(
            "this token is used up, expired or withdrawn; get a new one with `drover token`",
        )
    })?;
    let reach = match &token.reach {
        TokenScope::Cluster(cluster) if *cluster != node.cluster => {
            return Err(Status::permission_denied(format!(
                "this token is for cluster {cluster}, and this is {node}; get another with `drover token --cluster`"
            )));
        }
        TokenScope::FirstCluster => TokenScope::Cluster(node.cluster.clone()),
        reach => reach.clone(),
    };
    Ok(TokenRecord { uses_left: token.uses_left - 1, reach, ..token.clone() })
}

#[tonic::async_trait]
impl Enrolment for Service {
    async fn join(
        &self,
        request: Request<pb::JoinRequest>,
    ) -> Result<Response<pb::JoinReply>, Status> {
        let (hub, token, asked) = (&self.0, auth::joiner(&request)?, request.get_ref());
        let invalid = |error: drover_proto::BadName| Status::invalid_argument(error.to_string());
        let cluster = asked.cluster.parse().map_err(invalid)?;
        let id = NodeId { cluster, name: asked.node.parse().map_err(invalid)? };
        let life = if asked.renews { hub.settings.certificates.node } else { pki::LONGEST_LIFE };
        let issued =
            hub.authority.sign(&Identity::Agent(id.clone()), None, life, &asked.csr_pem)?;
        hub.change(|state| {
            let token = spend(&state.records, &token, &id)?;
            if state.links.contains_key(&id) {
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
        auth::cut_revoked(&request);
        tracing::info!("{id} has joined");
        Ok(Response::new(pb::JoinReply { certificate_pem: issued.pem }))
    }
}
