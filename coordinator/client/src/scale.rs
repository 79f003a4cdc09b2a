//! Sets the size of a group that has `count: {min, max}`. It needs no fleet file, and no secret.

use drover_proto::pb::apply_reply::Outcome;
use drover_proto::pb::scaling_client::ScalingClient;
use drover_proto::{MAX_MESSAGE_BYTES, pb};

use crate::{Client, Consent, Consents, Error, Result};

/// What it takes to bring a group to a size.
pub struct Scale {
    client: Client,
    /// Unset once it has been carried out.
    request: Option<pb::ScaleRequest>,
    /// The actions, and the group's size and bounds.
    pub reply: pb::ScaleReply,
}

impl Scale {
    /// Makes the dry run. A request without a `size` only asks for the group's size and bounds.
    pub async fn plan(client: &Client, request: pb::ScaleRequest) -> Result<Self> {
        let reply = send(client, pb::ScaleRequest { dry_run: true, ..request.clone() }).await?;
        Ok(Self { client: client.clone(), request: Some(request), reply: checked(reply)? })
    }

    /// Carries it out at once if the request's `allow` covers it, which for growth takes nothing.
    /// Otherwise it is as [`plan`](Self::plan).
    pub async fn start(client: &Client, request: pb::ScaleRequest) -> Result<Self> {
        let (client, reply) = (client.clone(), send(client, request.clone()).await?);
        Ok(match reply.outcome() {
            Outcome::NeedsConsent => Self { client, request: Some(request), reply },
            _ => Self { client, request: None, reply: checked(reply)? },
        })
    }

    /// Has the coordinator take on exactly these actions, or none, unless it has them already.
    pub async fn apply(self, allow: &Consents) -> Result<pb::ScaleReply> {
        let Some(request) = self.request else { return Ok(self.reply) };
        let (allow, digest) = (Consent::names(allow), self.reply.digest);
        checked(
            send(&self.client, pb::ScaleRequest { dry_run: false, allow, digest, ..request })
                .await?,
        )
    }
}

async fn send(client: &Client, request: pb::ScaleRequest) -> Result<pb::ScaleReply> {
    let mut scaling =
        ScalingClient::new(client.channel()).max_decoding_message_size(MAX_MESSAGE_BYTES);
    Ok(scaling.scale(request).await?.into_inner())
}

fn checked(reply: pb::ScaleReply) -> Result<pb::ScaleReply> {
    match reply.outcome() {
        Outcome::Applied => Ok(reply),
        other => Err(Error::not_applied(other, &reply.actions, reply.refusals)),
    }
}
