//! `adopt`: chooses existing VMs, writes the fleet file that describes them as they are, and applies it.

mod choose;
mod file;

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use drover_proto::pb;
use drover_proto::pb::action::Kind;
use serde_json::json;

use super::apply::{quoted, submit};
use super::args::{Adopt, Consent};
use super::follow::{self, Watch};
use super::outcome::{Error, Exit, Outcome, Reply};
use super::render::text::counted;
use super::session::{Client, Session};
use super::{consent, json, render, terminal};

pub async fn adopt(session: &Session, args: &Adopt) -> Outcome {
    if let Some(out) = args.out.as_deref().filter(|out| out.symlink_metadata().is_ok()) {
        return Err(unwritable(out, "it exists"));
    }
    let mut client = session.connect().await?;
    refuse_existing_fleet(&mut client, &args.fleet).await?;
    let nodes = client.nodes(pb::NodesRequest {}).await?.into_inner().nodes;
    let choice = choose::choose(&nodes, args.cluster.as_deref(), &args.selectors)?;
    terminal::note(&choice.warnings());
    if choice.vms.is_empty() {
        return Err(choice.nothing());
    }
    let text = file::write(&args.fleet, choice.cluster, &choice.vms);
    let file_name = args.out.as_deref().map_or("(the fleet file)".into(), quoted);
    let source = pb::FleetSource { file_name, text: text.clone(), ..Default::default() };
    let plan = planned(&mut client, &source).await?;
    let shown = render::plan::plan(&plan, session.all) + "\n";
    let skipped = choice.skipped.iter();
    let skipped = skipped.map(|it| json!({"vmid": it.vmid, "name": it.name, "why": it.why}));
    let more = json!({
        "fleet": plan.fleet, "file": text, "changed": !args.dry_run,
        "actions": json::actions(&plan.actions), "skipped": Vec::from_iter(skipped),
    });
    // Before the work is followed, so that Ctrl-C does not lose the file.
    let print = || args.out.is_none() && !session.json && terminal::data(&text);
    let mut reply = if args.dry_run {
        save(args.out.as_deref(), &text)?;
        print();
        Reply::new("", json!({"vms": []})).note(format!("\n{shown}Nothing was changed."))
    } else {
        terminal::note(&format!("{text}\n{shown}"));
        let consent = Consent { yes: args.yes, ..Consent::default() };
        consent::obtain(&Default::default(), None, &consent).await?;
        save(args.out.as_deref(), &text)?;
        // Always this very plan, and no consent to anything disruptive.
        let (digest, allow) = (plan.digest.clone(), Vec::new());
        let request = pb::ApplyRequest { source: Some(source), digest, allow, shown: None };
        if let Err(error) = submit(session, &mut client, Path::new(""), &request, plan).await {
            if matches!(error.exit, Exit::Held | Exit::Usage) {
                args.out.iter().for_each(|out| _ = fs::remove_file(out));
            } else {
                // The coordinator may have taken the work before it was lost.
                print();
            }
            return Err(error);
        }
        print();
        follow(session, client, args).await?
    };
    json::merge(&mut reply.json, more);
    Ok(reply)
}

/// A file of only the new VMs would plan the deletion of all the others.
async fn refuse_existing_fleet(client: &mut Client, fleet: &str) -> Result<(), Error> {
    let mut vms = follow::snapshot(client, "").await?;
    vms.retain(|vm| vm.fleet == fleet);
    if vms.is_empty() {
        return Ok(());
    }
    let message =
        format!("fleet {fleet} exists, with {}; nothing was changed", counted(vms.len(), "VM"));
    let hint = format!(
        "run this with another --fleet and --dry-run, copy the groups it prints into {fleet}'s file, \
         and `drover apply` that"
    );
    Err(Error::new(Exit::Usage, "FleetExists", message, hint))
}

/// A plan that adopts, and does nothing else.
async fn planned(client: &mut Client, source: &pb::FleetSource) -> Result<pb::PlanReply, Error> {
    let plan = client.plan(source.clone()).await?.into_inner();
    if !plan.errors.is_empty() {
        return Err(Error::refused(source, &plan.errors, &plan.warnings));
    }
    terminal::note(&render::problems::warnings(source, &plan.warnings));
    if plan.actions.iter().any(|action| action.kind() != Kind::Adopt || !action.needs.is_empty()) {
        return Err(consent::stale());
    }
    Ok(plan)
}

/// Stdout is the fleet file's, so the closing table goes to stderr.
async fn follow(session: &Session, mut client: Client, args: &Adopt) -> Outcome {
    if args.detach {
        let vms = follow::snapshot(&mut client, &args.fleet).await?;
        return Ok(follow::detached(&args.fleet, &vms));
    }
    let (vms, halts) =
        follow::until_settled(session, client, &Watch::of("Adopting", &args.fleet)).await?;
    let ended = follow::ended(session, &vms, &halts);
    let next = match &args.out {
        _ if ended.exit != Exit::Done => ended.note.clone(),
        Some(out) => format!("Next: keep the file; `drover plan {}` compares with it", quoted(out)),
        None => "Next: keep the fleet file from stdout; `drover plan FILE` compares with it".into(),
    };
    Ok(Reply { text: String::new(), note: format!("{}{next}", ended.text), ..ended })
}

fn save(out: Option<&Path>, text: &str) -> Result<(), Error> {
    let Some(out) = out else { return Ok(()) };
    let written = File::create_new(out).and_then(|mut file| file.write_all(text.as_bytes()));
    written.map_err(|error| unwritable(out, &error.to_string()))
}

fn unwritable(out: &Path, why: &str) -> Error {
    let message = format!("cannot write {}: {why}; nothing was changed", quoted(out));
    Error::new(Exit::Usage, "Usage", message, "give --out another path")
}
