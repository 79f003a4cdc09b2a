//! `image bake`.

use drover_client::{Consent, Error as ClientError, Plan, Scope};
use drover_proto::pb::{self, bake_request::Choice};
use serde_json::json;

use super::{apply, fleet_file, report};
use crate::cli::args::BakeArgs;
use crate::cli::progress::{self, Activity};
use crate::cli::render::text::printable;
use crate::cli::{Error, Exit, Reply, Result, Session, consent, json, render};
use crate::fleet;

pub async fn run(session: &Session, args: BakeArgs) -> Result<Reply> {
    let BakeArgs { files, image, again, previous, values, run } = args;
    let choice = match (again, previous) {
        (true, _) => Choice::Again,
        (_, true) => Choice::Previous,
        _ => Choice::IfMissing,
    };
    let definition = fleet_file::definition(&files, &values)?;
    let (mut source, _) = fleet_file::read(&definition).await?;
    source.bake = Some(pb::BakeRequest { image: image.clone(), choice: choice.into() });
    let (parsed, first_file) = (fleet::parse(&source), definition.first_file());
    if !parsed.errors.is_empty() {
        return Err(Error::refused(&source, &parsed.errors, &parsed.warnings));
    }
    let mut plan =
        apply::plan_parsed(session, source, &parsed, &first_file, apply::Intent::of(&run)).await?;
    if plan.reply.baked_image.is_empty() {
        return Err(ClientError::VersionMismatch(
            "the coordinator's release bakes no images".into(),
        )
        .into());
    }
    if !plan.reply.actions.is_empty() {
        session.preview(&(render::plan::actions(&plan.reply.actions, session.all) + "\n"));
        let allow = consent::obtain(&Consent::needed_by(&plan.reply.actions), None, &run).await?;
        // A plan that was made again could be for the bake after the one that another command has just made.
        let scope =
            if run.yes && choice == Choice::IfMissing { Scope::ThisFile } else { Scope::ThisPlan };
        plan.reply = apply::submit(session, &plan, &allow, scope, &first_file).await?;
    }

    let pb::PlanReply { fleet, actions, baked_image, is_baked, .. } = &plan.reply;
    let fields = json!({
        "fleet": fleet, "image": image, "id": baked_image, "changed": !actions.is_empty(), "actions": json::actions(actions),
    });
    let (name, apply) =
        (printable(&image), fleet_file::command_line("apply", &definition, &parsed.secret_params));
    let reply = match choice {
        Choice::Previous => {
            Reply::new(format!("Image {name} is its earlier bake again."), json!({}))
                .note(format!("Next: {apply}"))
        }
        _ if *is_baked => {
            Reply::new(format!("Image {name} is baked already; --again bakes it anew."), json!({}))
        }
        _ if run.detach => report::detached(fleet, &[]),
        _ => follow(session, &plan, &name, &apply).await?,
    };
    Ok(reply.with_fields(fields))
}

async fn follow(session: &Session, plan: &Plan, name: &str, apply: &str) -> Result<Reply> {
    let mut status =
        progress::follow(session, &plan.client, Activity::Ordered("Baking for"), &plan.reply.fleet)
            .await?;
    if has_been_baked(session, plan).await? {
        return Ok(Reply::new(format!("Baked {name}."), json!({})).note(format!("Next: {apply}")));
    }
    status.vms.retain(|vm| vm.bakes);
    let reply = report::of_status(session, &status).exit(Exit::Failed);
    Ok(match status.halts.is_empty() {
        true => reply.note(format!("error: {name} was not baked: another command has ended that, or its node is disconnected")),
        false if status.vms.is_empty() => Reply { text: String::new(), ..reply.note(report::halts(&status.halts)) },
        false => reply,
    })
}

/// Whether the image that the plan was for is now the one that the file stands for.
async fn has_been_baked(session: &Session, plan: &Plan) -> Result<bool> {
    let mut source = plan.source.clone();
    source.bake.iter_mut().for_each(|request| request.set_choice(Choice::IfMissing));
    match Plan::new(&session.connect().await?, source).await {
        Ok(Plan { reply: now, .. }) => {
            Ok(now.baked_image == plan.reply.baked_image && now.is_baked)
        }
        Err(ClientError::FleetRefused { .. }) => Ok(false),
        Err(error) => Err(error.into()),
    }
}
