//! Join tokens, and trading one for a node's certificate.

use drover_proto::pb::enrolment_server::Enrolment;
use drover_proto::{Identity, NodeId, now_ms, pb};
use tonic::{Request, Response, Status};

use super::hub::{Hub, internal, random};
use super::{Service, auth};
use crate::store::{Change, NodeRecord, TokenRecord};

const LONGEST_LIFE_SECONDS: u32 = 7 * 86_400;
const MOST_USES: u32 = 10_000;

pub fn token(hub: &Hub, request: pb::TokenRequest) -> Result<pb::TokenReply, Status> {
    let pb::TokenRequest { uses, lifetime_seconds } = request;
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
        hub.authority.credentials(&Identity::Joiner(id.clone()), life, &hub.settings.addresses);
    let token = credentials.and_then(|credentials| credentials.to_token()).map_err(internal)?;
    hub.change(|state| {
        let expired = state.records.tokens.values().filter(|token| token.expires_ms < now_ms());
        let mut changes: Vec<Change> =
            expired.map(|token| Change::DropToken(token.id.clone())).collect();
        changes.push(Change::PutToken(TokenRecord { id, uses_left: uses, expires_ms }));
        state.commit(changes)
    })?;
    Ok(pb::TokenReply { token, expires_ms })
}

#[tonic::async_trait]
impl Enrolment for Service {
    async fn join(
        &self,
        request: Request<pb::JoinRequest>,
    ) -> Result<Response<pb::JoinReply>, Status> {
        let (token, request) = (auth::joiner(&request)?, request.into_inner());
        let invalid = |error: &dyn std::fmt::Display| Status::invalid_argument(error.to_string());
        let cluster = request.cluster.parse().map_err(|error| invalid(&error))?;
        let id = NodeId { cluster, name: request.node.parse().map_err(|error| invalid(&error))? };
        let issued = self
            .0
            .authority
            .sign(&Identity::Agent(id.clone()), &request.csr_pem)
            .map_err(|error| invalid(&error))?;
        self.0.change(|state| {
            let live = state.records.tokens.get(&token).filter(|token| token.uses_left > 0 && token.expires_ms > now_ms());
            let mut token = live.cloned().ok_or_else(|| {
                Status::permission_denied("this token is used up or has expired; get a new one with `drover token`")
            })?;
            if state.links.contains_key(&id) {
                return Err(Status::permission_denied(format!(
                    "{id} has joined and is connected; stop its agent first, or, if this is another host, join with --cluster NAME"
                )));
            }
            token.uses_left -= 1;
            let cordoned = state.records.nodes.get(&id).is_some_and(|node| node.cordoned);
            let node = NodeRecord { id: id.clone(), certificate: issued.fingerprint, certificate_expires_ms: issued.expires_ms, cordoned };
            state.commit(vec![Change::PutToken(token), Change::PutNode(node)])
        })?;
        tracing::info!("{id} has joined");
        Ok(Response::new(pb::JoinReply { certificate_pem: issued.pem }))
    }
}
