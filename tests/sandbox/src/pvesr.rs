//! The `pvesr` stand-in.

use anyhow::{Context, Result, bail};

use crate::node::Node;
use crate::process::Process;
use crate::pve::args::{self, Args, Verb};
use crate::pve::cfs;
use crate::pve::config::encode_text;
use crate::pve::formats::{NODE, VMID, is_config_id, is_vmid};
use crate::pve::lock::{self, Mode};
use crate::pve::props::split_list;
use crate::pve::replication::{self, Job, schedule, state, sync, volumes};
use crate::pve::schema::Field;
use crate::pve::schema::Kind::{Bool, Format, List, Number, OneOf, Text};
use crate::pve::sections::Entry;
use crate::units::{is_digits, render_time};

const ID: Field = ("id", Format(is_job_id, "invalid replication job id '{}'"));

/// The first is only for a change.
#[rustfmt::skip]
const JOB_OPTIONS: &[Field] = &[("delete", List(is_config_id, "invalid configuration ID '{}'")),
    ("comment", Text(4096)), ("disable", Bool), ("rate", Number(1.0, f64::MAX)), ("remove_job", OneOf("local full")),
    ("schedule", Format(schedule::is_valid, "invalid calendar event '{}'")), ("source", NODE)];

#[rustfmt::skip]
pub const VERBS: &[Verb] = &[
    Verb::plain(&["create-local-job"], &[ID, ("target", NODE)], JOB_OPTIONS.split_at(1).1, create),
    Verb::plain(&["update"], &[ID], JOB_OPTIONS, update),
    Verb::plain(&["enable"], &[ID], &[], |node, args| switch(node, args, "0")),
    Verb::plain(&["disable"], &[ID], &[], |node, args| switch(node, args, "1")),
    Verb::plain(&["delete"], &[ID], &[("force", Bool), ("keep", Bool)], delete),
    Verb::plain(&["run"], &[], &[ID, ("verbose", Bool)], run),
    Verb::plain(&["schedule-now"], &[ID], &[], schedule_now),
    Verb::plain(&["list"], &[], &[], list),
    Verb::plain(&["status"], &[], &[("guest", VMID)], status),
];

pub fn main(node: &Node, words: &[String]) -> Result<()> {
    args::dispatch(node, "pvesr", VERBS, words)
}

fn is_job_id(text: &str) -> bool {
    text.split_once('-')
        .is_some_and(|(vmid, job)| is_vmid(vmid) && is_digits(job) && job.len() <= 9)
}

fn take_options(job: &mut Job, args: &Args) {
    for (key, value) in args.0.iter().filter(|(key, _)| !matches!(key.as_str(), "id" | "delete")) {
        job.set(key, &if key == "comment" { encode_text(value) } else { value.clone() });
    }
}

/// Any node can make a job, and none looks at the target's storage.
fn create(node: &Node, args: &Args) -> Result<()> {
    let (id, target) = (args.required("id")?, args.required("target")?);
    let mut job = Job(Entry { kind: "local".to_owned(), id: id.to_owned(), values: [].into() });
    let vmid = job.guest();
    let (source, _) =
        cfs::locate(node, vmid).with_context(|| format!("Guest '{vmid}' does not exist."))?;
    node.member(target).ok().with_context(|| format!("Target '{target}' does not exist."))?;
    if let Some(given) = args.get("source").filter(|given| *given != source) {
        bail!("Source '{given}' does not match current node of guest '{vmid}' ({source})");
    }
    if target == source {
        bail!("Source and target must not be identical");
    }
    let holder = node.member(&source)?;
    let config = cfs::load(&holder, vmid)?;
    if volumes::wanted(&holder, vmid, &config)?.is_empty() {
        bail!("No replicatable volumes found");
    }
    take_options(&mut job, args);
    job.set("source", &source);
    replication::edit(node, |jobs| {
        if jobs.iter().any(|other| other.id() == id) {
            bail!("replication job '{id}' already exists");
        }
        if jobs.iter().any(|other| other.guest() == vmid && other.target() == target) {
            bail!("replication job for guest '{vmid}' to target 'local/{target}' already exists");
        }
        jobs.push(job);
        Ok(())
    })
}

fn change(node: &Node, args: &Args, apply: impl FnOnce(&mut Job) -> Result<()>) -> Result<()> {
    let id = args.required("id")?;
    replication::edit(node, |jobs| {
        let job = jobs.iter_mut().find(|job| job.id() == id);
        apply(job.with_context(|| format!("no such job '{id}'"))?)
    })
}

fn update(node: &Node, args: &Args) -> Result<()> {
    change(node, args, |job| {
        take_options(job, args);
        for key in split_list(args.get("delete").unwrap_or_default()) {
            if key == "target" {
                bail!("unable to delete required option '{key}'");
            }
            if JOB_OPTIONS.iter().skip(1).all(|(known, _)| *known != key) {
                bail!("no such option '{key}'");
            }
            job.0.values.remove(key);
        }
        Ok(())
    })
}

fn switch(node: &Node, args: &Args, disabled: &str) -> Result<()> {
    change(node, args, |job| {
        job.set("disable", disabled);
        Ok(())
    })
}

/// Without `--force` this only marks the job, which its next run then removes.
fn delete(node: &Node, args: &Args) -> Result<()> {
    let id = args.required("id")?;
    match (args.flag("force"), args.flag("keep")) {
        (true, true) => Err(args::invalid("keep", "conflicts with parameter 'force'")),
        (true, false) => replication::edit(node, |jobs| {
            jobs.retain(|job| job.id() != id);
            Ok(())
        }),
        (false, keep) => change(node, args, |job| {
            job.set("remove_job", if keep { "local" } else { "full" });
            warn!("Replication job removal is a background task and will take some time.");
            Ok(())
        }),
    }
}

fn find(node: &Node, id: &str) -> Option<Job> {
    replication::jobs(node).into_iter().find(|job| job.id() == id)
}

/// Without `--id` every job counts as due, and one that fails does not fail the command.
fn run(node: &Node, args: &Args) -> Result<()> {
    let _lock = lock::file(node, "/var/lock/pvesr.lck", Mode::Exclusive, node.patience(60))?;
    let show = |line: &str| {
        if args.flag("verbose") {
            say!("{line}");
        }
    };
    let run = |job: &Job| {
        let _lock = replication::lock_guest(node, job.guest(), 2)?;
        sync::run(node, job, &show)
    };
    if let Some(id) = args.get("id") {
        return run(&runnable(node, id)?);
    }
    let jobs = replication::local_jobs(node)?;
    state::keep_only(node, &jobs)?;
    for job in jobs.iter().filter(|job| job.removal().is_some() || !job.is_disabled()) {
        if let Err(error) = run(job) {
            warn!("{}: got unexpected replication job error - {error:#}", job.id());
        }
    }
    Ok(())
}

/// This does not turn the job of a guest whose config was moved here.
fn runnable(node: &Node, id: &str) -> Result<Job> {
    let job = find(node, id).with_context(|| format!("no such job '{id}'"))?;
    let (vmid, here) = (job.guest(), &node.spec.name);
    match cfs::locate(node, vmid) {
        _ if job.is_disabled() => bail!("job '{id}' is disabled"),
        None => bail!("no such guest '{vmid}'"),
        Some((holder, _)) if holder != *here => bail!("guest '{vmid}' is not on local node"),
        _ if job.target() == here => bail!("unable to sync to local node"),
        _ => Ok(job),
    }
}

fn schedule_now(node: &Node, args: &Args) -> Result<()> {
    let id = args.required("id")?;
    let job = find(node, id).with_context(|| format!("no such replication job '{id}'"))?;
    let Some(mut state) = state::read(node, &job) else { return Ok(()) };
    state.last_try = 0;
    state::write(node, &job, Some(&state))
}

fn list(node: &Node, _: &Args) -> Result<()> {
    let row = |[id, target, schedule, rate, enabled]: [&str; 5]| {
        say!("{id:20} {target:20} {schedule:>10} {rate:>5} {enabled:>8}");
    };
    row(["JobID", "Target", "Schedule", "Rate", "Enabled"]);
    let mut jobs = replication::jobs(node);
    jobs.sort_by_key(|job| (job.guest(), job.id().to_owned()));
    for job in jobs {
        row([
            job.id(),
            &state::key(job.target()),
            job.0.get("schedule").unwrap_or("*/15"),
            job.0.get("rate").unwrap_or("-"),
            if job.is_disabled() { "no" } else { "yes" },
        ]);
    }
    Ok(())
}

fn status(node: &Node, args: &Args) -> Result<()> {
    let mut jobs = replication::local_jobs(node)?;
    jobs.retain(|job| args.number("guest").is_none_or(|vmid: u32| vmid == job.guest()));
    let row = |[id, enabled, target, last, next, duration, failures, state]: [&str; 8]| {
        say!(
            "{id:10} {enabled:10} {target:20} {last:>20} {next:>20} {duration:>10} {failures:>10} {state}"
        );
    };
    row(["JobID", "Enabled", "Target", "LastSync", "NextSync", "Duration", "FailCount", "State"]);
    for job in jobs {
        let state = state::read(node, &job).unwrap_or_default();
        let runner = state.pid.and_then(|pid| Process::find(nix::unistd::Pid::from_raw(pid)));
        let is_syncing = runner.is_some_and(|it| Some(it.start_ticks) == state.ptime);
        row([
            job.id(),
            if job.is_disabled() { "No" } else { "Yes" },
            &state::key(job.target()),
            &if state.last_sync == 0 { "-".to_owned() } else { render_time(state.last_sync, '_') },
            "pending",
            &state.duration.map_or("-".to_owned(), |seconds| seconds.to_string()),
            &state.fail_count.to_string(),
            if is_syncing { "SYNCING" } else { state.error.as_deref().unwrap_or("OK") },
        ]);
    }
    Ok(())
}
