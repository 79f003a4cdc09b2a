//! One VM: why it failed, where its time went, and what Proxmox and its hooks said.

use askama::Template;
use drover_proto::pb;

use super::applies::{Lanes, apply_link};
use super::marks::{Mark, expires, route};
use super::vms::activity;
use super::widgets::{
    Badge, Fetched, Frame, Hint, Link, Prose, duration, group_link, key, local_time,
};
use crate::cli::render;
use crate::cli::render::text::{joined, printable};
use crate::cli::ui::mirror::State;

const MAX_TASKS: usize = 20;
const MAX_LINES: usize = 300;

#[derive(Template)]
#[template(path = "vm.html")]
pub struct Vm<'a> {
    frame: Frame,
    vm: &'a pb::VmStatus,
    facts: Vec<(&'static str, String)>,
    lanes: Lanes<'a>,
    /// Newest first, as are the hooks.
    tasks: Vec<Log>,
    hooks: Vec<Log>,
    logs_error: Option<String>,
    events: &'a [pb::Event],
}

impl<'a> Vm<'a> {
    pub fn new(
        state: &State,
        vm: &'a pb::VmStatus,
        explained: &'a pb::ExplainReply,
        logs: Fetched<pb::LogsReply>,
        timelines: &'a [pb::Timeline],
    ) -> Self {
        let lanes = timelines.iter().filter_map(|it| {
            Some((
                Link::new(apply_link(&it.fleet, it.at_ms), local_time(it.at_ms)),
                it.lanes.first()?,
            ))
        });
        let (logs_error, logs) = (logs.as_ref().err().cloned(), logs.unwrap_or_default());
        Self {
            frame: Frame::new(state, "VMs", &vm.name),
            vm,
            facts: facts(vm, explained),
            lanes: Lanes::new("Command", lanes.collect(), 0),
            tasks: logs.tasks.iter().rev().take(MAX_TASKS).map(Log::of_task).collect(),
            hooks: logs.hooks.iter().rev().map(Log::of_hook).collect(),
            logs_error,
            events: &explained.events,
        }
    }
}

fn facts(vm: &pb::VmStatus, explained: &pb::ExplainReply) -> Vec<(&'static str, String)> {
    let pb::VmStatus { cluster, node, home, .. } = vm;
    let back = || format!("{home}; `drover node uncordon {cluster}/{home} --return` takes it back");
    let facts = [
        ("Now", activity(vm).filter(|_| vm.failure.is_none())),
        ("Moving", vm.moving.as_ref().map(route)),
        ("Purpose", vm.bakes.then(|| "it bakes an image, and is deleted afterwards".into())),
        ("VMID", Some(vm.vmid.to_string())),
        ("Node", Some(format!("{cluster}/{node}"))),
        ("Home", Mark::Away.is_on(vm).then(back)),
        ("Address", Some(joined(&vm.ips))),
        ("Tags", Some(joined(&vm.tags))),
        ("Expires", vm.expiry.as_ref().map(expires)),
        ("Made from", Some(explained.source.clone())),
        ("Placement", Some(explained.placement.clone())),
    ];
    let facts = facts.into_iter().filter_map(|(name, fact)| Some((name, fact?)));
    facts.chain(render::vms::remarks(vm)).filter(|(_, fact)| !fact.is_empty()).collect()
}

/// What a Proxmox task or a hook has printed.
struct Log {
    id: String,
    title: String,
    /// Shown while it is folded.
    summary: String,
    heading: String,
    lines: Vec<String>,
}

impl Log {
    fn of_task(task: &pb::TaskLog) -> Self {
        // UPID:NODE:PID:START:TIME:TYPE:VMID:USER:
        let kind = task.upid.split(':').nth(5).unwrap_or("task");
        let mut lines = last_lines(&task.text);
        lines.extend(
            (!task.error.is_empty()).then(|| printable(&format!("(no log: {})", task.error))),
        );
        Self {
            id: key("task", &task.upid),
            title: printable(&format!("{kind} on {}", task.node)),
            summary: lines.last().cloned().unwrap_or_default(),
            heading: printable(&task.upid),
            lines,
        }
    }

    fn of_hook(run: &pb::HookRun) -> Self {
        let summary = match run.took_ms {
            None => "is running".to_owned(),
            Some(_) if !run.error.is_empty() => printable(&run.error),
            Some(ms) => format!("passed in {}", duration(ms.into())),
        };
        Self {
            id: key("hook", (&run.id, run.at_ms)),
            title: printable(&format!("{} ({})", run.hook, run.event)),
            summary,
            heading: local_time(run.at_ms),
            lines: last_lines(&run.output),
        }
    }
}

fn last_lines(text: &str) -> Vec<String> {
    // Progress meters redraw their line with a carriage return.
    let all = Vec::from_iter(text.lines().flat_map(|line| line.split('\r')));
    let cut = all.len().saturating_sub(MAX_LINES);
    let note = (cut > 0).then(|| format!("({cut} earlier lines are left out)"));
    note.into_iter().chain(all.iter().skip(cut).map(|line| printable(line))).collect()
}
