//! `adopt`: selects existing VMs, generates the fleet file that describes them, and applies it.

mod generate;
mod networks;
mod select;
mod settings;
mod yaml;

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use drover_client::{Client, Consents, Scope};
use drover_proto::pb::{self, action::Kind};
use serde_json::json;

use super::{apply, report};
use crate::cli::args::AdoptArgs;
use crate::cli::progress::{self, Activity};
use crate::cli::render::text::{counted, shell_quoted};
use crate::cli::{Error, Exit, Reason, Reply, Result, Session, consent, json, render, terminal};

const ANOTHER_PATH: &str = "give --out another path";

pub async fn run(session: &Session, args: &AdoptArgs) -> Result<Reply> {
    if let Some(out) = args.out.as_deref().filter(|out| out.symlink_metadata().is_ok()) {
        return Err(Error::unwritable(out, "it exists", ANOTHER_PATH));
    }
    let client = session.connect().await?;
    refuse_existing_fleet(&client, &args.fleet).await?;
    let nodes = client.nodes().await?;
    let selection = select::select(&nodes, args.cluster.as_deref(), &args.selectors)?;
    terminal::stderr(&selection.warnings());
    if selection.vms.is_empty() {
        return Err(selection.empty_error());
    }
    let text = generate::fleet_file(&args.fleet, selection.cluster, &selection.vms);
    let file_name = args.out.as_deref().map_or("(the fleet file)".into(), shell_quoted);
    let source = pb::FleetSource { file_name, text: text.clone(), ..Default::default() };
    let plan = apply::plan_source(&client, &source).await?;
    if plan.reply.actions.iter().any(|it| it.kind() != Kind::Adopt || !it.needs.is_empty()) {
        return Err(drover_client::Error::Stale.into());
    }
    let preview = render::plan::plan(&plan.reply, session.all) + "\n";
    // Called before the work is followed, so that Ctrl-C does not lose the file.
    let print_file = || args.out.is_none() && !session.json && terminal::stdout(&text);
    let reply = if args.dry_run {
        save(args.out.as_deref(), &text)?;
        print_file();
        Reply::new("", json!({"vms": []})).note(format!("\n{preview}Nothing was changed."))
    } else {
        terminal::stderr(&format!("{text}\n{preview}"));
        consent::confirm(args.yes).await?;
        save(args.out.as_deref(), &text)?;
        let (no_consent, no_file) = (Consents::new(), Path::new(""));
        let applied = apply::submit(session, &plan, &no_consent, Scope::ThisPlan, no_file).await;
        if applied.as_ref().is_err_and(|error| matches!(error.exit, Exit::Blocked | Exit::Usage)) {
            args.out.iter().for_each(|out| _ = fs::remove_file(out));
        } else {
            // After any other error too: the coordinator may have accepted the work.
            print_file();
        }
        applied?;
        follow(session, &client, args).await?
    };
    Ok(reply.with_fields(json!({
        "fleet": plan.reply.fleet, "file": text, "changed": !args.dry_run,
        "actions": json::actions(&plan.reply.actions), "skipped": selection.skipped,
    })))
}

/// A file of only the new VMs would plan the deletion of all the others.
async fn refuse_existing_fleet(client: &Client, fleet: &str) -> Result<()> {
    let mut vms = client.vms("").await?;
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
    Err(Error::new(Reason::FLEET_EXISTS, message, hint))
}

/// The fleet file goes to stdout, so the closing table goes to stderr.
async fn follow(session: &Session, client: &Client, args: &AdoptArgs) -> Result<Reply> {
    if args.detach {
        return Ok(report::detached(&args.fleet, &client.vms(&args.fleet).await?));
    }
    let status =
        progress::follow(session, client, Activity::Ordered("Adopting"), &args.fleet).await?;
    let reply = report::of_status(session, &status);
    let next = match args.out.as_deref().map(shell_quoted) {
        _ if reply.exit != Exit::Done => reply.note.clone(),
        Some(out) => format!("Next: keep the file; `drover plan {out}` compares with it"),
        None => "Next: keep the fleet file from stdout; `drover plan FILE` compares with it".into(),
    };
    Ok(Reply { text: String::new(), note: format!("{}{next}", reply.text), ..reply })
}

fn save(out: Option<&Path>, text: &str) -> Result<()> {
    let Some(out) = out else { return Ok(()) };
    let written = File::create_new(out).and_then(|mut file| file.write_all(text.as_bytes()));
    written.map_err(|error| Error::unwritable(out, error, ANOTHER_PATH))
}
