//! `recover`: shows which marked guests a fleet file would put on record again, and does so.

use drover_client::Error as ClientError;
use drover_proto::pb;
use serde_json::json;

use super::{fleet_file, report};
use crate::cli::args::RecoverArgs;
use crate::cli::progress::{self, Activity};
use crate::cli::render::text::counted;
use crate::cli::{Error, Exit, Reason, Reply, Result, Session, consent, json, render, terminal};

pub async fn run(session: &Session, args: &RecoverArgs) -> Result<Reply> {
    let definition = fleet_file::definition(&args.fleet.files, &args.fleet.values)?;
    let (mut source, fleet, parsed) = fleet_file::read_valid(&definition).await?;
    let client = session.connect().await?;
    source.images = fleet_file::probe_images(&definition.first_file(), &fleet).await?;
    let request = async |digest| {
        let request =
            pb::RecoverRequest { source: Some(source.clone()), from: args.from.clone(), digest };
        client.recover(request).await.map_err(|error| match error {
            ClientError::Unsupported => {
                let message = "the coordinator's release has no `recover`";
                Error::new(Reason::NOT_SUPPORTED, message, "upgrade it first")
            }
            error => Error::in_file(&source, error),
        })
    };
    let (plan, left) = request(String::new()).await?;
    terminal::stderr(&render::diagnostics::warnings(&source, &plan.warnings));
    let mut reply = if plan.actions.is_empty() {
        let (fleet, known) = (&plan.fleet, counted(plan.unchanged as usize, "VM"));
        Reply::new(format!("Fleet {fleet}: nothing to recover; {known} on record."), json!({}))
    } else if args.dry_run {
        Reply::new(render::plan::plan(&plan, session.all), json!({})).note("Nothing was changed.")
    } else {
        session.preview(&(render::plan::plan(&plan, session.all) + "\n"));
        consent::confirm(args.yes).await?;
        session.attach(&plan.fleet);
        request(plan.digest.clone()).await?;
        let activity = Activity::Ordered("Recovering");
        let status = progress::follow(session, &client, activity, &plan.fleet).await?;
        let reply = report::of_status(session, &status);
        let next = fleet_file::command_line("plan", &definition, &parsed.secret_params);
        if reply.exit == Exit::Done { reply.note(format!("Next: {next}")) } else { reply }
    };
    if !left.is_empty() {
        let left = counted(left.len(), "marked guest");
        reply.note = format!("error: {left} cannot be recovered; see the warnings\n{}", reply.note);
        reply.exit = Exit::Failed;
    }
    Ok(reply.with_fields(json!({
        "fleet": plan.fleet, "changed": !args.dry_run && !plan.actions.is_empty(), "left": left,
        "actions": json::actions(&plan.actions), "warnings": json::problems(&source, &plan.warnings),
    })))
}
