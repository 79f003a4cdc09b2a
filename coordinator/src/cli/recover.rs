//! `recover`: shows which marked guests a fleet file would take up again, and takes them.

use std::collections::BTreeSet;

use clap::Args;
use drover_proto::pb::apply_reply::Outcome as Answer;
use drover_proto::pb::upkeep_client::UpkeepClient;
use drover_proto::{MAX_MESSAGE_BYTES, pb};
use serde_json::json;
use tonic::transport::Channel;

use super::apply::command;
use super::args::{Consent, FleetFile};
use super::follow::{self, Watch};
use super::outcome::{Error, Exit, Outcome, Reply};
use super::render::text::counted;
use super::session::{Session, client};
use super::{consent, json, render, source, terminal};

#[derive(Args)]
pub struct Recover {
    #[command(flatten)]
    file: FleetFile,
    /// Also take the VMs of the lost coordinator with this CA fingerprint; may be repeated
    #[arg(long, value_name = "CA", value_parser = fingerprint)]
    from: Vec<String>,
    /// Only show what would be taken
    #[arg(long)]
    dry_run: bool,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
}

fn fingerprint(text: &str) -> Result<String, &'static str> {
    let whole = text.len() == 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    whole.then(|| text.to_lowercase()).ok_or("write the 16 characters after `ca=` in a VM's notes")
}

pub async fn recover(session: &Session, args: &Recover) -> Outcome {
    let (mut source, parsed) = source::read(&args.file).await?;
    let Some(fleet) = parsed.fleet.as_ref().filter(|_| parsed.errors.is_empty()) else {
        return Err(Error::refused(&source, &parsed.errors, &parsed.warnings));
    };
    let channel = session.channel().await?;
    let mut upkeep =
        UpkeepClient::new(channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
    source.images = source::probe_images(&args.file.file, fleet).await?;
    let mut request = pb::RecoverRequest {
        source: Some(source.clone()),
        from: args.from.clone(),
        digest: String::new(),
    };
    let (plan, left) = ask(&mut upkeep, &source, request.clone()).await?;
    terminal::note(&render::problems::warnings(&source, &plan.warnings));
    let changed = !args.dry_run && !plan.actions.is_empty();
    let mut reply = if plan.actions.is_empty() {
        let held = counted(plan.unchanged as usize, "VM");
        Reply::new(
            format!("Fleet {}: nothing to recover; {held} on record.", plan.fleet),
            json!({}),
        )
    } else if args.dry_run {
        Reply::new(render::plan::plan(&plan, session.all), json!({})).note("Nothing was changed.")
    } else {
        session.show(&(render::plan::plan(&plan, session.all) + "\n"));
        let consent = Consent { yes: args.yes, ..Consent::default() };
        consent::obtain(&BTreeSet::new(), None, &consent).await?;
        request.digest.clone_from(&plan.digest);
        session.attach(&plan.fleet);
        ask(&mut upkeep, &source, request).await?;
        let (client, watch) = (client(channel), Watch::of("Recovering", &plan.fleet));
        let (vms, halts) = follow::until_settled(session, client, &watch).await?;
        let ended = follow::ended(session, &vms, &halts);
        let next = format!("Next: {}", command("plan", &args.file));
        if ended.exit == Exit::Done { ended.note(next) } else { ended }
    };
    if !left.is_empty() {
        let left = counted(left.len(), "marked guest");
        reply.note = format!("error: {left} cannot be taken; see the warnings\n{}", reply.note);
        reply.exit = Exit::Failed;
    }
    let more = json!({
        "fleet": plan.fleet, "changed": changed, "left": left,
        "actions": json::actions(&plan.actions), "warnings": json::problems(&plan.warnings),
    });
    json::merge(&mut reply.json, more);
    Ok(reply)
}

/// The plan, and the VMIDs that it leaves.
async fn ask(
    upkeep: &mut UpkeepClient<Channel>,
    source: &pb::FleetSource,
    request: pb::RecoverRequest,
) -> Result<(pb::PlanReply, Vec<u32>), Error> {
    let reply = match upkeep.recover(request).await {
        Err(status) if status.code() == tonic::Code::Unimplemented => {
            let message = "the coordinator's release has no `recover`";
            return Err(Error::new(Exit::Usage, "NotSupported", message, "upgrade it first"));
        }
        reply => reply?.into_inner(),
    };
    let (answer, plan) = (reply.outcome(), reply.plan.unwrap_or_default());
    match answer {
        Answer::Applied => Ok((plan, reply.left)),
        Answer::Refused => Err(Error::refused(source, &plan.errors, &plan.warnings)),
        Answer::Stale => Err(consent::stale()),
        _ => Err(Error::unknown_answer()),
    }
}
