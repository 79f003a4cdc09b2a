//! `validate`, `plan` and `apply`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use drover_client::{Allow, ApplyEvent, Client, Consent, Consents, EarlyUpload, Plan, Scope};
use drover_proto::pb;
use serde_json::json;

use super::saved_plan::SavedPlan;
use super::{fleet_file, report};
use crate::cli::args::{ApplyArgs, FleetFiles, PlanArgs, RunOptions};
use crate::cli::progress::{self, Activity, UploadDisplay};
use crate::cli::render::text::counted;
use crate::cli::{Error, Exit, Reply, Result, Session, consent, json, render, terminal};
use crate::fleet::{self, Definition, Parsed};

pub async fn validate(args: &FleetFiles) -> Result<Reply> {
    let definition = fleet_file::definition(&args.files, &args.values)?;
    let (source, fleet, Parsed { mut warnings, secret_params, .. }) =
        fleet_file::read_valid(&definition).await?;
    // Only a warning: a pipeline may check the file before it builds the image.
    for (written, origin) in fleet.local_images() {
        if let Err(error) = fleet::local_path(&definition.first_file(), written).metadata() {
            let problem = origin.place.problem(format!("cannot read image {written}: {error}"));
            let problem = problem.hint("`plan` and `apply` need it");
            warnings.push(problem.because(pb::Reason::ImageUnavailable));
        }
    }
    terminal::stderr(&render::diagnostics::warnings(&source, &warnings));
    let (name, groups) = (fleet.name.value.to_string(), fleet.groups.len());
    let vms: usize = fleet.groups.iter().map(|group| group.vms.len()).sum();
    let text =
        format!("Fleet {name} is valid: {} in {}.", counted(vms, "VM"), counted(groups, "group"));
    let warnings = json::problems(&source, &warnings);
    let json =
        json!({"fleet": name, "groups": groups, "count": vms, "errors": [], "warnings": warnings});
    let next = fleet_file::command_line("plan", &definition, &secret_params);
    Ok(Reply::new(text, json).note(format!("Next: {next}")))
}

pub async fn plan(session: &Session, args: &PlanArgs) -> Result<Reply> {
    let definition = Definition {
        targets: args.targets.clone(),
        ..fleet_file::definition(&args.fleet.files, &args.fleet.values)?
    };
    let (Plan { source, reply: plan, .. }, secret) =
        plan_files(session, &definition, &args.allow, Intent::Look).await?;
    let mut next = fleet_file::command_line("apply", &definition, &secret);
    if let Some(out) = &args.out {
        let saved = SavedPlan::new(&definition, &secret, &plan);
        next = saved.command_line(out);
        saved.save(out)?;
    }
    let needs = Consent::needed_by(&plan.actions);
    if !needs.is_empty() {
        next += &format!(" --allow {}", Consent::names(&needs).join(","));
    }
    let has_changes = !plan.actions.is_empty() || !plan.skipped.is_empty();
    Ok(Reply::new(
        render::plan::plan(&plan, session.all) + &render::plan::left(&plan.left),
        json::plan(&source, &plan),
    )
    .note(if plan.actions.is_empty() { String::new() } else { format!("Next: {next}") })
    .exit(if args.check && has_changes { Exit::Changes } else { Exit::Done }))
}

pub async fn apply(session: &Session, args: ApplyArgs) -> Result<Reply> {
    let ApplyArgs { files, values, run, plan: saved_path, targets } = args;
    let saved = saved_path.as_deref().map(SavedPlan::load).transpose()?;
    let mut definition = Definition { targets, ..fleet_file::definition(&files, &values)? };
    if let Some((saved, path)) = saved.as_ref().zip(saved_path) {
        definition = saved.definition(&path, definition)?;
    }
    let saved_needs = saved.as_ref().map(|saved| Vec::from_iter(Allow::granted(&saved.needs)));
    let needs = saved_needs.as_ref().unwrap_or(&run.allow);
    let (plan, secret) = plan_files(session, &definition, needs, Intent::of(&run)).await?;
    if let Some(saved) = &saved {
        saved.check_current(&plan.reply, &definition, &secret)?;
    }

    // Whoever reviewed or was asked agreed to this very plan; `--yes` alone agrees to the file,
    // and to erasing what has just been printed.
    let scope = if run.yes && saved.is_none() { Scope::ThisFile } else { Scope::ThisPlan };
    carry_out(session, &plan, scope, &run, &definition.first_file()).await.map(|(reply, _)| reply)
}

/// Shows the plan, gets consent, applies it and follows its work. Also gives the fleet's VMs.
pub async fn carry_out(
    session: &Session,
    plan: &Plan,
    scope: Scope,
    run: &RunOptions,
    fleet_file: &Path,
) -> Result<(Reply, Vec<pb::VmStatus>)> {
    session.preview(&(render::plan::plan(&plan.reply, session.all) + "\n"));
    let mut allow = Consents::new();
    if !plan.reply.actions.is_empty() {
        allow = consent::obtain(&Consent::needed_by(&plan.reply.actions), None, run).await?;
    }
    let (client, source) = (&plan.client, &plan.source);
    let plan = submit(session, plan, &allow, scope, fleet_file).await?;

    let changed = !plan.actions.is_empty();
    let has_work = changed || plan.busy.is_some();
    let status = if has_work && !run.detach {
        progress::follow(session, client, Activity::Ordered("Applying"), &plan.fleet).await?
    } else {
        pb::StatusReply { vms: client.vms(&plan.fleet).await?, ..Default::default() }
    };
    let mut reply = if has_work && run.detach {
        report::detached(&plan.fleet, &status.vms)
    } else {
        report::of_status(session, &status)
    };
    let created = plan.actions.iter().filter(|action| action.kind() == pb::action::Kind::Create);
    let gone = created.filter(|it| !status.vms.iter().any(|vm| vm.name == it.name)).count();
    if gone > 0 {
        let note = format!("error: another command removed {} of this apply", counted(gone, "VM"));
        reply = reply.note(note).exit(Exit::Failed);
    }
    if !has_work {
        reply.note = format!("Nothing changed. {}", reply.note);
    }
    reply.note = render::plan::left(&plan.left) + &reply.note;
    let reply = report::with_skipped(reply, &plan.skipped).with_fields(json!({
        "fleet": plan.fleet, "changed": changed,
        "actions": json::actions(&plan.actions), "warnings": json::problems(source, &plan.warnings), "left": json::actions(&plan.left),
    }));
    Ok((reply, status.vms))
}

/// Also gives the names of the secret params.
async fn plan_files(
    session: &Session,
    definition: &Definition,
    allow: &[Allow],
    intent: Intent,
) -> Result<(Plan, BTreeSet<String>)> {
    let (mut source, parsed) = fleet_file::read(definition).await?;
    source.delete_snapshots = allow.contains(&Allow::DeleteSnapshots);
    Ok((
        plan_parsed(session, source, &parsed, &definition.first_file(), intent).await?,
        parsed.secret_params,
    ))
}

/// What a plan is made for.
#[derive(Clone, Copy, PartialEq)]
pub enum Intent {
    /// It is shown, and perhaps applied once someone has agreed.
    Look,
    /// It is applied without a question, so its images are sent while their checksums are taken.
    Apply,
}

impl Intent {
    pub fn of(run: &RunOptions) -> Self {
        if run.yes { Self::Apply } else { Self::Look }
    }
}

/// Relative paths of images begin beside `fleet_file`.
pub async fn plan_parsed(
    session: &Session,
    mut source: pb::FleetSource,
    parsed: &Parsed,
    fleet_file: &Path,
    intent: Intent,
) -> Result<Plan> {
    let refused = || Error::refused(&source, &parsed.errors, &parsed.warnings);
    let fleet = parsed.fleet.as_ref().ok_or_else(refused)?;
    // A file with errors is still sent, so that those only the clusters can show come with them.
    let client = match session.connect().await {
        Err(_) if !parsed.errors.is_empty() => return Err(refused()),
        connected => connected?,
    };
    let mut uploads = BTreeMap::new();
    if intent == Intent::Apply && parsed.errors.is_empty() {
        let begin = |image: &str| {
            (image.to_owned(), EarlyUpload::begin(&client, fleet::local_path(fleet_file, image)))
        };
        uploads.extend(fleet.local_images().into_keys().map(begin));
    }
    source.images = fleet_file::probe_images(fleet_file, fleet).await?;
    let plan = plan_source(&client, &source).await?;
    uploads.retain(|image, _| plan.reply.uploads.contains_key(image));
    session.early_uploads.replace(uploads);
    Ok(plan)
}

/// Plans, and prints the warnings.
pub async fn plan_source(client: &Client, source: &pb::FleetSource) -> Result<Plan> {
    let plan = Plan::new(client, source.clone()).await.map_err(|it| Error::in_file(source, it))?;
    terminal::stderr(&render::diagnostics::warnings(source, &plan.reply.warnings));
    Ok(plan)
}

/// Shows the uploads, and gives the plan that was applied.
pub async fn submit(
    session: &Session,
    plan: &Plan,
    allow: &Consents,
    scope: Scope,
    fleet_file: &Path,
) -> Result<pb::PlanReply> {
    let mut plan = Plan {
        client: plan.client.clone(),
        source: plan.source.clone(),
        reply: plan.reply.clone(),
    };
    for (image, upload) in session.early_uploads.take() {
        let mut display = UploadDisplay::new(session, &image);
        if let Some(key) = plan.reply.uploads.get(&image)
            && upload.finish(key, |progress| display.show(progress)).await
        {
            plan.reply.uploads.remove(&image);
        }
    }
    let mut upload = None::<UploadDisplay>;
    let on_event = |event: ApplyEvent| match event {
        ApplyEvent::Uploading(image, progress) => {
            upload.take_if(|upload| upload.image != image);
            upload.get_or_insert_with(|| UploadDisplay::new(session, image)).show(progress);
        }
        ApplyEvent::Submitting => {
            upload = None;
            session.attach(&plan.reply.fleet);
        }
    };
    let applied = plan.apply(allow, scope, |image| fleet::local_path(fleet_file, image), on_event);
    applied.await.map_err(|error| Error::in_file(&plan.source, error))
}
