//! Operations on existing VMs, such as `stop` and `destroy`: a dry run, then exactly that.

use drover_proto::pb::{self, act_request::Verb, apply_reply::Outcome};

use crate::client::to_target;
use crate::{Allow, Client, Consent, Consents, Error, Result};

/// What a verb would do to a target.
pub struct Operation {
    client: Client,
    request: pb::ActRequest,
    /// The actions, and in `refusals` the VMs that would be skipped.
    pub reply: pb::ActReply,
}

impl Operation {
    /// Makes the dry run. Of `allow`, only `delete-snapshots` changes its result.
    pub async fn plan(client: &Client, verb: Verb, target: &str, allow: &[Allow]) -> Result<Self> {
        let allow = Allow::names(allow.iter().copied());
        Self::dry_run(
            client,
            target,
            pb::ActRequest { verb: verb.into(), allow, ..Default::default() },
        )
        .await
    }

    /// Makes the dry run of postponing the expiry of the target's VMs.
    pub async fn extend(client: &Client, target: &str, seconds: u32) -> Result<Self> {
        Self::dry_run(
            client,
            target,
            pb::ActRequest { verb: Verb::Extend.into(), seconds, ..Default::default() },
        )
        .await
    }

    async fn dry_run(client: &Client, target: &str, request: pb::ActRequest) -> Result<Self> {
        let request = pb::ActRequest {
            target: Some(to_target(target)),
            dry_run: true,
            takes_skipped: true,
            ..request
        };
        let reply = client.operators().act(request.clone()).await?.into_inner();
        if reply.outcome() == Outcome::Refused {
            return Err(Error::OperationRefused(reply.refusals));
        }
        Ok(Self { client: client.clone(), request, reply })
    }

    /// Has the coordinator take on exactly the actions of the dry run, or none.
    pub async fn apply(self, allow: &Consents) -> Result<pb::ActReply> {
        let target = self.request.target.clone().unwrap_or_default().path;
        let (allow, digest) = (Consent::names(allow), self.reply.digest);
        let request = pb::ActRequest { dry_run: false, allow, digest, ..self.request };
        let reply = self.client.operators().act(request).await?.into_inner();
        Err(match reply.outcome() {
            Outcome::Applied => return Ok(reply),
            Outcome::Busy => Error::Busy(target, None),
            other => Error::not_applied(other, &reply.actions, reply.refusals),
        })
    }
}
