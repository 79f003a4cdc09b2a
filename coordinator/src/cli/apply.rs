//! The commands that take a fleet file.

use std::path::{Path, PathBuf};

use drover_proto::pb;
use drover_proto::pb::apply_reply::Outcome as Answer;
use serde_json::json;

use super::args::{Consent, FleetFile};
use super::follow::{self, Watch};
use super::outcome::{Error, Exit, Outcome, Reply};
use super::plan_file::PlanFile;
use super::render::text::counted;
use super::session::{Client, Session};
use super::{consent, json, render, source, terminal, upload};
use crate::fleet;

pub fn schema() -> Reply {
    let schema = fleet::schema();
    Reply::new(json::text(&schema, false), schema)
}

pub async fn validate(args: &FleetFile) -> Outcome {
    let (source, mut parsed) = source::read(args).await?;
    let Some(fleet) = parsed.fleet.as_ref().filter(|_| parsed.errors.is_empty()) else {
        return Err(Error::refused(&source, &parsed.errors, &parsed.warnings));
    };
    // Only a warning: a pipeline may check the file before it builds the image.
    for (written, origin) in source::local_images(fleet) {
        if let Err(error) = fleet::local_path(&args.file, written).metadata() {
            let problem = origin.place.problem(format!("cannot read image {written}: {error}"));
            let problem = problem.hint("`plan` and `apply` need it");
            parsed.warnings.push(problem.because(pb::Reason::ImageUnavailable));
        }
    }
    terminal::note(&render::problems::warnings(&source, &parsed.warnings));
    let (name, groups) = (fleet.name.value.to_string(), fleet.groups.len());
    let vms: usize = fleet.groups.iter().map(|group| group.vms.len()).sum();
    let text =
        format!("Fleet {name} is valid: {} in {}.", counted(vms, "VM"), counted(groups, "group"));
    let warnings = json::problems(&parsed.warnings);
    let json =
        json!({"fleet": name, "groups": groups, "count": vms, "errors": [], "warnings": warnings});
    Ok(Reply::new(text, json).note(format!("Next: {}", command("plan", args))))
}

pub async fn plan(
    session: &Session,
    args: &FleetFile,
    allow: &[String],
    check: bool,
    out: Option<&Path>,
) -> Outcome {
    let (_, _, plan) = planned(session, args, allow).await?;
    let mut next = command("apply", args);
    if let Some(out) = out {
        PlanFile::of(args, &plan).save(out)?;
        next = format!("drover apply --plan {}", quoted(out));
    }
    let reply = Reply::new(render::plan::plan(&plan, session.all), json::plan(&plan));
    if plan.actions.is_empty() {
        return Ok(reply.exit(if check && !plan.skipped.is_empty() {
            Exit::Changes
        } else {
            Exit::Done
        }));
    }
    let needs = consent::needs(&plan.actions);
    if !needs.is_empty() {
        next = format!("{next} {}", consent::allow_flag(&needs));
    }
    Ok(reply.note(format!("Next: {next}")).exit(if check { Exit::Changes } else { Exit::Done }))
}

/// `moved` is the fleet file, where it is no longer at the place that the plan names.
pub async fn apply_saved(
    session: &Session,
    path: &Path,
    moved: Option<PathBuf>,
    consent: &Consent,
) -> Outcome {
    let saved = PlanFile::load(path)?;
    apply(session, &saved.fleet_file(path, moved)?, Some(&saved), consent).await
}

pub async fn apply(
    session: &Session,
    args: &FleetFile,
    saved: Option<&PlanFile>,
    consent: &Consent,
) -> Outcome {
    let allow = saved.map_or(&consent.allow[..], PlanFile::needs);
    let (mut client, source, mut plan) = planned(session, args, allow).await?;
    if let Some(saved) = saved {
        saved.confirm(&plan)?;
    }
    session.show(&(render::plan::plan(&plan, session.all) + "\n"));
    if !plan.actions.is_empty() {
        let allow = consent::obtain(&consent::needs(&plan.actions), None, consent).await?;
        // Whoever reviewed or was asked agreed to this very plan; `--yes` alone agrees to the file,
        // and to erasing what has just been printed.
        let digest =
            if consent.yes && saved.is_none() { String::new() } else { plan.digest.clone() };
        let erases = plan.actions.iter().flat_map(|action| action.erases.clone()).collect();
        let shown = Some(pb::Shown { erases });
        let request = pb::ApplyRequest { source: Some(source), digest, allow, shown };
        plan = submit(session, &mut client, &args.file, &request, plan).await?;
    } else if plan.halted {
        // The digest is that of an empty plan, so all this can do is end the halt.
        client
            .apply(pb::ApplyRequest {
                source: Some(source),
                digest: plan.digest.clone(),
                ..Default::default()
            })
            .await?;
    }
    let changed = !plan.actions.is_empty();
    let working = changed || plan.busy.is_some();
    let (vms, halts) = if working && !consent.detach {
        follow::until_settled(session, client, &Watch::of("Applying", &plan.fleet)).await?
    } else {
        (follow::snapshot(&mut client, &plan.fleet).await?, Vec::new())
    };
    let mut reply = if working && consent.detach {
        follow::detached(&plan.fleet, &vms)
    } else {
        follow::ended(session, &vms, &halts)
    };
    let is_gone = |action: &&pb::Action| {
        action.kind() == pb::action::Kind::Create && !vms.iter().any(|vm| vm.name == action.name)
    };
    let gone = plan.actions.iter().filter(is_gone).count();
    if gone > 0 {
        let note = format!("error: another command removed {} of this apply", counted(gone, "VM"));
        reply = reply.note(note).exit(Exit::Failed);
    }
    if !working {
        reply.note = format!("Nothing changed. {}", reply.note);
    }
    let more = json!({
        "fleet": plan.fleet,
        "changed": changed,
        "actions": json::actions(&plan.actions),
        "warnings": json::problems(&plan.warnings),
    });
    json::merge(&mut reply.json, more);
    Ok(follow::with_skipped(reply, &plan.skipped))
}

/// A plan without errors, whose warnings have been shown.
async fn planned(
    session: &Session,
    args: &FleetFile,
    allow: &[String],
) -> Result<(Client, pb::FleetSource, pb::PlanReply), Error> {
    let (mut source, parsed) = source::read(args).await?;
    let Some(fleet) = &parsed.fleet else {
        return Err(Error::refused(&source, &parsed.errors, &parsed.warnings));
    };
    // A file with errors is still sent, so that those only the clusters can show come with them.
    let mut client = match session.connect().await {
        Ok(client) => client,
        Err(error) if parsed.errors.is_empty() => return Err(error),
        Err(_) => return Err(Error::refused(&source, &parsed.errors, &parsed.warnings)),
    };
    source.images = source::probe_images(&args.file, fleet).await?;
    source.delete_snapshots = consent::deletes_snapshots(allow);
    let plan = client.plan(source.clone()).await?.into_inner();
    if !plan.errors.is_empty() {
        return Err(Error::refused(&source, &plan.errors, &plan.warnings));
    }
    terminal::note(&render::problems::warnings(&source, &plan.warnings));
    Ok((client, source, plan))
}

/// Gives the plan that was applied.
pub async fn submit(
    session: &Session,
    client: &mut Client,
    fleet_file: &Path,
    request: &pb::ApplyRequest,
    mut plan: pb::PlanReply,
) -> Result<pb::PlanReply, Error> {
    // An image may be pruned between its upload and the apply.
    for _ in 0..2 {
        for (written, key) in &plan.uploads {
            upload::send(client, &fleet::local_path(fleet_file, written), written, key).await?;
        }
        session.attach(&plan.fleet);
        let reply = client.apply(request.clone()).await?.into_inner();
        let answer = reply.outcome();
        plan = reply.plan.unwrap_or(plan);
        match answer {
            Answer::Applied => return Ok(plan),
            Answer::NeedsUpload => {}
            Answer::Refused => {
                let source = request.source.clone().unwrap_or_default();
                return Err(Error::refused(&source, &plan.errors, &[]));
            }
            Answer::Stale => return Err(consent::stale()),
            Answer::NeedsConsent => {
                return Err(consent::lacking(&consent::needs(&plan.actions), false));
            }
            Answer::Busy => {
                let held = render::plan::holder(&plan.fleet, &plan.busy.unwrap_or_default());
                let hint = format!(
                    "`drover watch {0}` waits for that work; `drover cancel {0}` ends it",
                    plan.fleet
                );
                let message = format!("{held}; nothing was changed");
                return Err(Error::new(Exit::Held, "Busy", message, hint));
            }
            Answer::Unspecified => return Err(Error::unknown_answer()),
        }
    }
    let message = "the coordinator still lacks an image that was just sent; nothing was changed";
    Err(Error::new(Exit::Failed, "ImageUnavailable", message, "run the command again"))
}

/// The same file and counts under another verb, ready to paste.
pub fn command(verb: &str, args: &FleetFile) -> String {
    let counts = args.counts.iter().map(|(group, count)| format!(" --count {group}={count}"));
    format!("drover {verb} {}{}", quoted(&args.file), counts.collect::<String>())
}

/// As a shell takes it.
pub fn quoted(path: &Path) -> String {
    shlex::try_quote(&path.to_string_lossy()).unwrap_or_default().into_owned()
}
