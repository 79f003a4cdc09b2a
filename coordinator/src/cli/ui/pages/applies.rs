//! Commands, and where the time of each went.

use askama::Template;
use askama::filters::HtmlSafe;
use drover_proto::pb::stint::Outcome;
use drover_proto::pb::{self, Phase, Stage};

use super::widgets::{
    Badge, Bar, Fetched, Frame, Pager, Part, duration, link, local_time, vm_link,
};
use crate::cli::render::text::{counted, joined, printable};
use crate::cli::ui::mirror::State;

pub fn apply_link(timeline: &pb::Timeline) -> String {
    link("apply", &[("fleet", &timeline.fleet), ("at", &timeline.at_ms.to_string())])
}

fn class(stage: Stage) -> String {
    format!("stage-{stage}")
}

fn outcome(timeline: &pb::Timeline) -> Badge {
    let pb::Timeline { vms, unfinished, failed, .. } = *timeline;
    match (unfinished, failed) {
        (0, 0) => Badge::styled(Phase::Ready, "done"),
        (0, _) => Badge::styled(Phase::Failed, format!("{failed} of {vms} not done")),
        _ => Badge::styled(Phase::Provisioning, format!("{unfinished} of {vms} to go")),
    }
}

fn stage_bar(timeline: &pb::Timeline) -> Bar {
    let part = |spent: &pb::Spent| (class(spent.stage()), spent.stage().to_string(), spent.ms);
    Bar::stacked(timeline.spent.iter().map(part))
}

fn percent(timeline: &pb::Timeline, spent: &pb::Spent) -> u64 {
    let all = timeline.spent.iter().map(|spent| spent.ms).sum::<u64>().max(1);
    (spent.ms * 100 + all / 2) / all
}

fn longest_stages(timeline: &pb::Timeline) -> String {
    let mut spent = timeline.spent.clone();
    spent.sort_by_key(|spent| std::cmp::Reverse(spent.ms));
    let words = |it: &pb::Spent| format!("{}% {}", percent(timeline, it), it.stage());
    joined(spent.iter().take(2).map(words))
}

fn actions(entry: &pb::HistoryEntry) -> String {
    joined(entry.tallies.iter().map(|tally| format!("{} {}", tally.kind(), tally.count)))
}

fn issued(entry: &pb::HistoryEntry) -> String {
    printable(&format!("{} by {}", local_time(entry.at_ms), entry.operator))
}

/// A table of commands, newest first.
#[derive(Template)]
#[template(path = "commands.html")]
pub struct Commands {
    pub history: Fetched<Vec<pb::HistoryEntry>>,
    pub timelines: Vec<pb::Timeline>,
}

impl HtmlSafe for Commands {}

impl Commands {
    fn timeline_of(&self, entry: &pb::HistoryEntry) -> Option<&pb::Timeline> {
        self.timelines.iter().find(|it| it.at_ms == entry.at_ms && it.fleet == entry.fleet)
    }
}

#[derive(Template)]
#[template(path = "applies.html")]
pub struct Applies {
    frame: Frame,
    fleet: String,
    commands: Commands,
}

impl Applies {
    pub fn new(state: &State, fleet: String, commands: Commands) -> Self {
        Self { frame: Frame::new(state, "Applies", "Applies"), fleet, commands }
    }
}

/// A timeline with its name and link.
type Row<'a> = (String, String, &'a pb::Lane);

/// Timelines of VMs on one scale. The figures beside each repeat what its colours show.
#[derive(Template)]
#[template(path = "lanes.html")]
pub struct Lanes<'a> {
    heading: &'static str,
    pub rows: Vec<Row<'a>>,
    scale_ms: u64,
    /// Those that any row has spent time in.
    stages: Vec<Stage>,
}

impl HtmlSafe for Lanes<'_> {}

impl<'a> Lanes<'a> {
    /// The scale is at least `min_ms` long.
    pub fn new(heading: &'static str, rows: Vec<Row<'a>>, min_ms: u32) -> Self {
        let timelines = || rows.iter().filter_map(|(.., lane)| lane.stint.as_ref());
        let scale_ms = timelines().map(|it| it.took_ms).fold(min_ms, u32::max).into();
        let mut stages = Stage::ALL.to_vec();
        stages.retain(|stage| timelines().any(|it| it.spent_ms(*stage) > 0));
        Self { heading, rows, scale_ms, stages }
    }

    fn bar(&self, timeline: &pb::Stint) -> Bar {
        let parts = timeline.spans().map(|(leg, ms)| {
            let (stage, from, length) = (leg.stage(), leg.from_ms.into(), ms.into());
            let title = format!("{stage} {}", duration(length));
            Part { class: class(stage), title, from, length }
        });
        Bar { total: self.scale_ms, parts: parts.collect() }
    }
}

fn vm_outcome(timeline: &pb::Stint) -> Badge {
    match timeline.outcome() {
        Outcome::Underway => Badge::styled(Phase::Provisioning, "in progress"),
        Outcome::Done => Badge::styled(Phase::Ready, "done"),
        Outcome::Failed => Badge::styled(Phase::Failed, "failed"),
        Outcome::CalledOff => Badge::styled(Phase::Stopped, "cancelled"),
    }
}

#[derive(Template)]
#[template(path = "apply.html")]
pub struct Apply<'a> {
    frame: Frame,
    timeline: &'a pb::Timeline,
    headline: String,
    lanes: Lanes<'a>,
    pager: Pager,
}

impl<'a> Apply<'a> {
    pub fn new(
        state: &State,
        entry: Option<&pb::HistoryEntry>,
        timeline: &'a pb::Timeline,
        page: u32,
    ) -> Self {
        let (fleet, vms) = (&timeline.fleet, timeline.vms as usize);
        let title = format!("{} {fleet}", entry.map_or("command on", |entry| &entry.command));
        let mut headline = vec![local_time(timeline.at_ms)];
        headline.extend(entry.map(|entry| format!("by {} · {}", entry.operator, actions(entry))));
        headline.push(format!("{} in {}", counted(vms, "VM"), duration(timeline.took_ms.into())));
        let lanes = timeline.lanes.iter().map(|it| (it.name.clone(), vm_link(fleet, &it.name), it));
        Self {
            frame: Frame::new(state, "Applies", &title),
            timeline,
            headline: printable(&headline.join(" · ")),
            lanes: Lanes::new("VM", lanes.collect(), timeline.took_ms),
            pager: Pager::new(vms, page, apply_link(timeline)),
        }
    }

    fn mean(&self, spent: &pb::Spent) -> String {
        duration(spent.ms / u64::from(self.timeline.vms).max(1))
    }
}
