//! Rebuilds a fleet's records from the markers on its VMs, after the store is lost.

use drover_proto::MAX_MESSAGE_BYTES;
use drover_proto::pb::{self, apply_reply::Outcome, upkeep_client::UpkeepClient};

use crate::{Client, Error, Result};

/// Which marked guests a fleet file would recover.
pub struct Recovery {
    /// One action for each guest.
    pub plan: pb::PlanReply,
    /// The VMIDs of marked guests that cannot be recovered. The plan's warnings say why.
    pub left: Vec<u32>,
}

impl Recovery {
    /// Only previews if the request has no digest, and otherwise applies the preview of that digest.
    pub async fn request(client: &Client, request: pb::RecoverRequest) -> Result<Self> {
        let upkeep = UpkeepClient::new(client.channel.clone());
        let reply = upkeep
            .max_decoding_message_size(MAX_MESSAGE_BYTES)
            .recover(request)
            .await?
            .into_inner();
        let (outcome, plan) = (reply.outcome(), reply.plan.unwrap_or_default());
        Err(match outcome {
            Outcome::Applied => return Ok(Self { plan, left: reply.left }),
            Outcome::Refused => {
                Error::FleetRefused { errors: plan.errors, warnings: plan.warnings }
            }
            Outcome::Stale => Error::Stale,
            _ => Error::UnknownReply,
        })
    }
}
