//! The commands that move VMs between nodes and storages: a dry run, then exactly that.

use drover_proto::pb::apply_reply::Outcome;
use drover_proto::pb::move_request::Command;
use drover_proto::pb::moves_client::MovesClient;
use drover_proto::{MAX_MESSAGE_BYTES, pb};

use crate::{Allow, Client, Consent, Consents, Error, Result};

/// What a move, a drain, a return, a rebalance or the recovery of a lost node would do.
pub struct Moves {
    client: Client,
    request: pb::MoveRequest,
    /// The actions, and in `refusals` the VMs that would stay.
    pub reply: pb::MoveReply,
}

impl Moves {
    /// Makes the dry run. With `relax`, placement rules may be broken where they cannot hold.
    /// Of `allow`, only `restart` changes a result: that of a rebalance, which may then stop VMs.
    pub async fn plan(
        client: &Client,
        command: Command,
        relax: bool,
        allow: &[Allow],
    ) -> Result<Self> {
        let allow = Allow::names(allow.iter().copied());
        let request = pb::MoveRequest {
            command: Some(command),
            relax,
            dry_run: true,
            allow,
            digest: String::new(),
        };
        Ok(Self { client: client.clone(), reply: send(client, request.clone()).await?, request })
    }

    /// Has the coordinator take on exactly the actions of the dry run, or none.
    pub async fn apply(self, allow: &Consents) -> Result<pb::MoveReply> {
        let (allow, digest) = (Consent::names(allow), self.reply.digest);
        send(&self.client, pb::MoveRequest { dry_run: false, allow, digest, ..self.request }).await
    }
}

async fn send(client: &Client, request: pb::MoveRequest) -> Result<pb::MoveReply> {
    let mut moves = MovesClient::new(client.channel()).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let reply = moves.r#move(request).await?.into_inner();
    match reply.outcome() {
        Outcome::Applied => Ok(reply),
        other => Err(Error::not_applied(other, &reply.actions, reply.refusals)),
    }
}
