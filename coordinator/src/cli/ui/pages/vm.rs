//! One VM: why it failed, where its time went, and what Proxmox said.

use askama::Template;
use drover_proto::pb;

use super::applies::{Lanes, apply_link};
use super::vms::note;
use super::widgets::{Badge, Fetched, Frame, Hint, group_link, local_time};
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
    logs: Fetched<pb::LogsReply>,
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
            Some((local_time(timeline.at_ms), apply_link(timeline), timeline.lanes.first()?))
        });
        let (frame, lanes) =
            (Frame::new(state, "VMs", &vm.name), Lanes::new("Command", lanes.collect(), 0));
        Self { frame, vm, facts, lanes, logs, events: &explained.events }
    }

    /// Newest first.
    fn tasks(&self) -> impl Iterator<Item = &pb::TaskLog> {
        self.logs.iter().flat_map(|logs| &logs.tasks).rev().take(MAX_TASKS)
    }
}

/// Such as `qmclone on pve1`.
fn title(log: &pb::TaskLog) -> String {
    // UPID:NODE:PID:START:TIME:TYPE:VMID:USER:
    printable(&format!("{} on {}", log.upid.split(':').nth(5).unwrap_or("task"), log.node))
}

fn last_lines(log: &pb::TaskLog) -> Vec<String> {
    // Progress meters redraw their line with a carriage return.
    let all = Vec::from_iter(log.text.lines().flat_map(|line| line.split('\r')));
    let cut = all.len().saturating_sub(MAX_LINES);
    let mut lines = Vec::new();
    lines.extend((cut > 0).then(|| format!("({cut} earlier lines are in `drover logs`)")));
    lines.extend(all.iter().skip(cut).map(|line| printable(line)));
    lines.extend((!log.error.is_empty()).then(|| printable(&format!("(no log: {})", log.error))));
    lines
}
