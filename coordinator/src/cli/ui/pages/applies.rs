//! Commands, and where the time of each went.

use askama::Template;
use askama::filters::HtmlSafe;
use drover_proto::pb::stint::Outcome;
use drover_proto::pb::{self, Phase, Stage};

use super::widgets::{
    Badge, Bar, Fetched, Frame, Link, Pager, Part, duration, key, link, local_time, vm_link,
};
use crate::cli::render::history;
use crate::cli::render::text::{counted, joined, printable};
use crate::cli::ui::mirror::State;

pub fn apply_link(fleet: &str, at_ms: i64) -> String {
    link("apply", &[("fleet", fleet), ("at", &at_ms.to_string())])
}

fn row_id(entry: &pb::HistoryEntry) -> String {
    key("command", (&entry.fleet, entry.at_ms))
}

fn class(stage: Stage) -> String {
    format!("stage-{stage}")
}

fn outcome(outcome: Option<&pb::CommandOutcome>) -> Badge {
    let Some(outcome) = outcome else { return Badge::styled(Phase::Pending, "not recorded") };
    let style = match outcome {
        pb::CommandOutcome { underway: true, .. } => Phase::Provisioning,
        pb::CommandOutcome { failed: 1.., .. } => Phase::Failed,
        pb::CommandOutcome { called_off: 1.., .. } => Phase::Stopped,
        _ => Phase::Ready,
    };
    Badge::styled(style, history::outcome(outcome))
}

fn stage_bar(all: &[pb::Spent]) -> Bar {
    Bar::stacked(all.iter().map(|it| (class(it.stage()), it.stage().to_string(), it.ms)))
}

fn percent(all: &[pb::Spent], spent: &pb::Spent) -> u128 {
    let all = all.iter().map(|spent| u128::from(spent.ms)).sum::<u128>().max(1);
    (u128::from(spent.ms) * 100 + all / 2) / all
}

fn longest_stages(all: &[pb::Spent]) -> String {
    let mut longest = all.to_vec();
    longest.sort_by_key(|spent| std::cmp::Reverse(spent.ms));
    longest.retain(|spent| percent(all, spent) > 0);
    joined(longest.iter().take(2).map(|it| format!("{}% {}", percent(all, it), it.stage())))
}

fn actions(entry: &pb::HistoryEntry) -> String {
    joined(entry.tallies.iter().map(|tally| format!("{}\u{a0}{}", tally.kind(), tally.count)))
}

fn issued(entry: &pb::HistoryEntry) -> String {
    printable(&format!("{} by {}", local_time(entry.at_ms), entry.operator))
}

/// A table of commands, newest first.
#[derive(Template)]
#[template(path = "commands.html")]
pub struct Commands {
    pub history: Fetched<Vec<pb::HistoryEntry>>,
}

impl HtmlSafe for Commands {}

impl Commands {
    /// Whether it can change only with a new command.
    pub fn is_final(&self) -> bool {
        self.history.as_ref().is_ok_and(|entries| entries.iter().all(has_ended))
    }
}

pub fn has_ended(entry: &pb::HistoryEntry) -> bool {
    entry.outcome.as_ref().is_none_or(|outcome| !outcome.underway)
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

type Row<'a> = (Link, &'a pb::Lane);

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
        Outcome::CalledOff => Badge::styled(Phase::Stopped, "called off"),
    }
}

#[derive(Template)]
#[template(path = "apply.html")]
pub struct Apply<'a> {
    frame: Frame,
    entry: &'a pb::HistoryEntry,
    headline: String,
    vms: u32,
    spent: &'a [pb::Spent],
    /// The names of the first few.
    failed: String,
    lanes: Lanes<'a>,
    pager: Pager,
    /// Why there are fewer lanes than VMs.
    left_out: String,
}

impl<'a> Apply<'a> {
    /// `timeline` covers the VMs that still hold one of this command.
    pub fn new(
        state: &State,
        entry: &'a pb::HistoryEntry,
        timeline: &'a pb::Timeline,
        page: u32,
    ) -> Self {
        let (vms, took_ms, spent) = match &entry.outcome {
            Some(outcome) => (outcome.vms, outcome.took_ms, &outcome.spent),
            None => (timeline.vms, timeline.took_ms, &timeline.spent),
        };
        let mut headline = vec![issued(entry), actions(entry)];
        let took = || format!("{} in {}", counted(vms as usize, "VM"), duration(took_ms.into()));
        headline.extend((vms > 0).then(took));
        headline.retain(|part| !part.is_empty());
        let left_out = match vms.saturating_sub(timeline.vms) {
            0 if vms > 0 => String::new(),
            0 if entry.outcome.is_some() => "It gave no VM any work.".into(),
            0 => "No VM holds a timeline of it.".into(),
            gone => format!(
                "Left out, as deleted or given several commands since: {}.",
                counted(gone as usize, "VM")
            ),
        };
        let lanes = timeline
            .lanes
            .iter()
            .map(|it| (Link::new(vm_link(&entry.fleet, &it.name), &it.name), it));
        Self {
            frame: Frame::new(state, "Applies", &format!("{} {}", entry.command, entry.fleet)),
            entry,
            headline: headline.join(" · "),
            vms,
            spent,
            failed: entry.outcome.as_ref().map(failed_names).unwrap_or_default(),
            lanes: Lanes::new("VM", lanes.collect(), timeline.took_ms),
            pager: Pager::new(timeline.vms as usize, page, apply_link(&entry.fleet, entry.at_ms)),
            left_out,
        }
    }

    fn mean(&self, spent: &pb::Spent) -> String {
        duration(spent.ms / u64::from(self.vms).max(1))
    }
}

fn failed_names(outcome: &pb::CommandOutcome) -> String {
    let names = printable(&joined(&outcome.failed_names));
    match (outcome.failed as usize).saturating_sub(outcome.failed_names.len()) {
        0 => names,
        more => format!("{names} and {more} more"),
    }
}
