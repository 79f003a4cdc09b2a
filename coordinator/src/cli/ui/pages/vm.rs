//! One VM: why it failed, where its time went, and what Proxmox said.

use askama::Template;
use drover_proto::pb;

use super::applies::{Lanes, apply_link};
use super::vms::note;
use super::widgets::{Badge, Fetched, Frame, Hint, link, local_time};
use crate::cli::render;
use crate::cli::render::text::{joined, printable};
use crate::cli::ui::mirror::State;

const MAX_TASKS: usize = 20;
const MAX_LINES: usize = 300;

#[derive(Template)]
#[template(path = "vm.html")]
pub struct Vm {
    frame: Frame,
    path: String,
    group: String,
    group_href: String,
    badge: Badge,
    /// Empty unless it has failed.
    reason: String,
    message: String,
    hint: Hint,
    facts: Vec<(&'static str, String)>,
    lanes: Lanes,
    /// Newest first, as are the events.
    tasks: Vec<Task>,
    no_tasks: String,
    events: Vec<(String, String)>,
}

struct Task {
    /// Such as `qmclone on pve1`.
    title: String,
    upid: String,
    text: String,
    last_line: String,
}

impl Vm {
    pub fn new(
        state: &State,
        vm: &pb::VmStatus,
        explained: &pb::ExplainReply,
        logs: Fetched<pb::LogsReply>,
        timelines: &[pb::Timeline],
    ) -> Self {
        let busy = vm.failure.is_none() && !vm.detail.is_empty();
        let mut facts = vec![
            ("Now", if busy { note(vm) } else { String::new() }),
            ("VMID", vm.vmid.to_string()),
            ("Node", format!("{}/{}", vm.cluster, vm.node)),
            ("Address", joined(&vm.ips)),
            ("Tags", joined(&vm.tags)),
            ("Made from", explained.source.clone()),
            ("Placement", explained.placement.clone()),
        ];
        facts.extend(render::vms::remarks(vm));
        facts.retain(|(_, fact)| !fact.is_empty());
        let lanes = timelines.iter().filter_map(|timeline| {
            let href = apply_link(&timeline.fleet, timeline.at_ms);
            Some((local_time(timeline.at_ms), href, timeline.lanes.first()?))
        });
        let (tasks, no_tasks) = match logs {
            Ok(logs) => (logs.tasks, "No Proxmox task has run for it.".to_owned()),
            Err(why) => (Vec::new(), printable(&format!("Cannot load the logs: {why}."))),
        };
        let failure = vm.failure.clone().unwrap_or_default();
        let events = explained.events.iter().rev();
        Self {
            frame: Frame::new(state, "VMs", &vm.name),
            path: format!("{}/{}", vm.fleet, vm.name),
            group: format!("{} / {}", vm.fleet, vm.group),
            group_href: link("vms", &[("fleet", &vm.fleet), ("group", &vm.group)]),
            badge: Badge::of(vm.phase()),
            reason: vm.failure.as_ref().map(|it| it.reason().to_string()).unwrap_or_default(),
            message: printable(&failure.message),
            hint: Hint::of(&failure),
            facts: facts.into_iter().map(|(name, fact)| (name, printable(&fact))).collect(),
            lanes: Lanes::new("Command", lanes.collect(), 0),
            tasks: tasks.iter().rev().take(MAX_TASKS).map(task).collect(),
            no_tasks,
            events: events.map(|event| (local_time(event.at_ms), printable(&event.text))).collect(),
        }
    }
}

fn task(log: &pb::TaskLog) -> Task {
    // Progress meters redraw their line with a carriage return.
    let all = Vec::from_iter(log.text.lines().flat_map(|line| line.split('\r')));
    let cut = all.len().saturating_sub(MAX_LINES);
    let mut lines = Vec::new();
    lines.extend((cut > 0).then(|| format!("({cut} earlier lines are in `drover logs`)")));
    lines.extend(all.iter().skip(cut).map(|line| printable(line)));
    lines.extend((!log.error.is_empty()).then(|| printable(&format!("(no log: {})", log.error))));
    // UPID:NODE:PID:START:TIME:TYPE:VMID:USER:
    let kind = log.upid.split(':').nth(5).unwrap_or("task");
    Task {
        title: printable(&format!("{kind} on {}", log.node)),
        upid: printable(&log.upid),
        text: lines.join("\n"),
        last_line: lines.pop().unwrap_or_default(),
    }
}
