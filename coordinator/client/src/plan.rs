//! Plans a fleet file, and applies the plan.

use std::path::PathBuf;

use drover_proto::pb::{self, apply_reply::Outcome};

use crate::{Client, Consent, Consents, Error, Result, upload};

/// What the coordinator would do for a fleet file.
pub struct Plan {
    /// The connection that it was made on.
    pub client: Client,
    /// The fleet file, with all that it refers to.
    pub source: pb::FleetSource,
    /// The actions and warnings. It has no errors.
    pub reply: pb::PlanReply,
}

/// What an apply is bound to. Either way, no volume is erased that the plan does not name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Exactly these actions, or nothing: for a plan that someone has reviewed.
    ThisPlan,
    /// Whatever the fleet file needs by then, such as other VMIDs if these were taken meanwhile.
    ThisFile,
}

/// How far an apply has come.
#[derive(Clone, Copy, Debug)]
pub enum ApplyEvent<'a> {
    /// The image with this path in the fleet file is being uploaded.
    Uploading(&'a str, pb::Progress),
    /// The plan is about to be sent. From here on, the work may go on without the caller.
    Submitting,
}

/// An older coordinator skips the fields that it does not know, and answers for the rest.
pub(crate) fn check_layers_were_read(
    source: &pb::FleetSource,
    reply: &pb::PlanReply,
) -> Result<()> {
    if reply.reads_layers
        || source.layers.is_empty() && source.set.is_empty() && source.targets.is_empty()
    {
        return Ok(());
    }
    let message = "the coordinator's release takes one fleet file, and no --set or --target; nothing was changed";
    Err(Error::VersionMismatch(message.into()))
}

impl Plan {
    /// Checks a fleet file against the clusters. Changes nothing.
    pub async fn new(client: &Client, source: pb::FleetSource) -> Result<Self> {
        let reply = client.operators().plan(source.clone()).await?.into_inner();
        check_layers_were_read(&source, &reply)?;
        if !reply.errors.is_empty() {
            return Err(Error::FleetRefused { errors: reply.errors, warnings: reply.warnings });
        }
        Ok(Self { client: client.clone(), source, reply })
    }

    /// Uploads the images that the coordinator lacks, then has it take on the work, and gives the
    /// plan that it took. `image_path` finds an image from its path as written in the fleet file.
    /// A plan without actions only clears a halted rollout, and stores settings such as `rollout`.
    pub async fn apply(
        &self,
        allow: &Consents,
        scope: Scope,
        image_path: impl Fn(&str) -> PathBuf,
        mut on_event: impl FnMut(ApplyEvent),
    ) -> Result<pb::PlanReply> {
        let mut plan = self.reply.clone();
        let (source, digest) = (Some(self.source.clone()), plan.digest.clone());
        let is_empty = plan.actions.is_empty();
        if is_empty && !plan.halted && !plan.has_settings {
            return Ok(plan);
        }
        let erases = plan.actions.iter().flat_map(|action| action.erases.clone()).collect();
        let request = pb::ApplyRequest {
            source,
            // Nobody was asked about an empty plan, so it must not turn into another.
            digest: if scope == Scope::ThisPlan || is_empty { digest } else { String::new() },
            allow: Consent::names(allow),
            shown: Some(pb::Shown { erases }),
        };
        // An image may be pruned between its upload and the apply.
        for _ in 0..2 {
            for (image, key) in &plan.uploads {
                let on_progress = |progress| on_event(ApplyEvent::Uploading(image, progress));
                upload(&self.client, &image_path(image), key, on_progress).await?;
            }
            on_event(ApplyEvent::Submitting);
            let reply = self.client.operators().apply(request.clone()).await?.into_inner();
            let outcome = reply.outcome();
            // Whatever command has come in between has ended the halt too.
            if is_empty && !plan.has_settings {
                return Ok(plan);
            }
            plan = reply.plan.unwrap_or(plan);
            return Err(match outcome {
                Outcome::Applied => return Ok(plan),
                Outcome::NeedsUpload => continue,
                Outcome::Refused => Error::FleetRefused { errors: plan.errors, warnings: vec![] },
                Outcome::Stale => Error::Stale,
                Outcome::NeedsConsent => Error::ConsentMissing(Consent::needed_by(&plan.actions)),
                Outcome::Busy => Error::Busy(plan.fleet, Some(plan.busy.unwrap_or_default())),
                Outcome::Unspecified => Error::UnknownReply,
            });
        }
        Err(Error::ImageMissing)
    }
}
