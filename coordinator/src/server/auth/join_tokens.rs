//! The tokens that let a node join.

use drover_proto::Identity;

use crate::server::prelude::*;
use crate::store::{TokenRecord, TokenScope};

const MAX_LIFE_SECONDS: u32 = 7 * 86_400;
const MAX_USES: u32 = 10_000;

pub fn issue(coordinator: &Coordinator, request: pb::TokenRequest) -> Result<pb::TokenReply> {
    let pb::TokenRequest { uses, lifetime_seconds, one_cluster } = request;
    let uses = if one_cluster && uses == 0 { MAX_USES } else { uses };
    if !(1..=MAX_USES).contains(&uses) || !(1..=MAX_LIFE_SECONDS).contains(&lifetime_seconds) {
        let limits = format!("a token has 1 to {MAX_USES} uses and lives 1 s to 7 days");
        let message = format!("{limits}, not {uses} uses for {lifetime_seconds} s");
        return Err(Status::invalid_argument(message));
    }
    let id = hex::encode(random::<8>().map_err(internal)?);
    let expires_ms = now_ms() + i64::from(lifetime_seconds) * 1000;
    let life = time::Duration::seconds(lifetime_seconds.into());
    let joiner = Identity::Joiner(id.clone());
    let credentials = coordinator.authority.credentials(&joiner, life, &coordinator.addresses());
    let token = credentials.and_then(|credentials| credentials.to_token()).map_err(internal)?;
    let reach = if one_cluster { TokenScope::FirstCluster } else { TokenScope::Anywhere };
    coordinator.edit(|state| {
        let mut changes = revoke(&state.records, |token| token.expires_ms < now_ms());
        changes.push(Change::PutToken(TokenRecord { id, uses_left: uses, expires_ms, reach }));
        state.commit(changes)
    })?;
    Ok(pb::TokenReply { token, expires_ms })
}

pub fn revoke(records: &Records, which: impl Fn(&TokenRecord) -> bool) -> Vec<Change> {
    let tokens = records.tokens.values().filter(|token| which(token));
    tokens.map(|token| Change::DropToken(token.id.clone())).collect()
}

/// The token as it is once this node has used it.
pub fn spend(records: &Records, token: &str, node: &NodeId) -> Result<TokenRecord> {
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
