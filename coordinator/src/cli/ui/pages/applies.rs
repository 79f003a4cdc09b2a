//! Commands, and where the time of each went.

use askama::Template;
use askama::filters::HtmlSafe;
use drover_proto::pb::stint::Outcome;
use drover_proto::pb::{self, Phase, Stage};

use super::widgets::{Badge, Bar, Fetched, Frame, Pager, duration, link, local_time, vm_link};
use crate::cli::render::text::{counted, joined, printable};
use crate::cli::ui::mirror::State;

pub fn apply_link(fleet: &str, at_ms: i64) -> String {
    link("apply", &[("fleet", fleet), ("at", &at_ms.to_string())])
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
    Bar::stacked(timeline.spent.iter().map(part).collect())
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
    joined(entry.tallies.iter().map(|tally| format!("{} {}", tally.kind().name(), tally.count)))
}

/// A table of commands, newest first.
#[derive(Template)]
#[template(path = "commands.html")]
pub struct Commands {
    rows: Vec<Command>,
    empty_text: String,
}

impl HtmlSafe for Commands {}

struct Command {
    name: String,
    by: String,
    actions: String,
    timing: Option<Timing>,
}

struct Timing {
    href: String,
    outcome: Badge,
    took: String,
    bar: Bar,
    longest_stages: String,
}

impl Commands {
    pub fn new(history: Fetched<Vec<pb::HistoryEntry>>, timelines: &[pb::Timeline]) -> Self {
        let row = |entry: &pb::HistoryEntry| {
            let is_its_timeline =
                |it: &&pb::Timeline| it.at_ms == entry.at_ms && it.fleet == entry.fleet;
            Command {
                name: format!("{} {}", entry.command, entry.fleet),
                by: printable(&format!("{} by {}", local_time(entry.at_ms), entry.operator)),
                actions: actions(entry),
                timing: timelines.iter().find(is_its_timeline).map(|timeline| Timing {
                    href: apply_link(&timeline.fleet, timeline.at_ms),
                    outcome: outcome(timeline),
                    took: duration(timeline.took_ms),
                    bar: stage_bar(timeline),
                    longest_stages: longest_stages(timeline),
                }),
            }
        };
        let empty_text = match &history {
            Ok(_) => "Nothing has been applied yet.".to_owned(),
            Err(why) => printable(&format!("Cannot load the history: {why}.")),
        };
        Self { rows: history.iter().flatten().rev().map(row).collect(), empty_text }
    }
}

#[derive(Template)]
#[template(path = "applies.html")]
pub struct Applies {
    frame: Frame,
    fleet: String,
    commands: Commands,
    stages: [&'static str; 7],
}

impl Applies {
    pub fn new(state: &State, fleet: String, commands: Commands) -> Self {
        let frame = Frame::new(state, "Applies", "Applies");
        Self { frame, fleet, commands, stages: Stage::ALL.map(Stage::name) }
    }
}

/// Timelines of VMs on one scale. The figures beside each repeat what its colours show.
#[derive(Template)]
#[template(path = "lanes.html")]
pub struct Lanes {
    heading: &'static str,
    stages: Vec<&'static str>,
    ticks: [String; 3],
    pub rows: Vec<Lane>,
}

impl HtmlSafe for Lanes {}

pub struct Lane {
    name: String,
    href: String,
    node: String,
    outcome: Badge,
    bar: Bar,
    spent: Vec<String>,
    took: String,
}

impl Lanes {
    /// Each lane comes with its name and link. The scale is at least `min_ms` long.
    pub fn new(
        heading: &'static str,
        lanes: Vec<(String, String, &pb::Lane)>,
        min_ms: u32,
    ) -> Self {
        let stints = || lanes.iter().filter_map(|(.., lane)| lane.stint.as_ref());
        let scale_ms = stints().map(|stint| stint.took_ms).fold(min_ms, u32::max);
        let mut stages = Stage::ALL.to_vec();
        stages.retain(|stage| stints().any(|stint| stint.spent_ms(*stage) > 0));
        let row = |(name, href, lane): (String, String, &pb::Lane)| {
            let stint = lane.stint.clone().unwrap_or_default();
            let mut bar = Bar::new(scale_ms.into());
            for (leg, ms) in stint.spans() {
                let title = format!("{} {}", leg.stage(), duration(ms));
                bar.add(&class(leg.stage()), title, leg.from_ms.into(), ms.into());
            }
            let outcome = match stint.outcome() {
                Outcome::Underway => Badge::styled(Phase::Provisioning, "in progress"),
                Outcome::Done => Badge::styled(Phase::Ready, "done"),
                Outcome::Failed => Badge::styled(Phase::Failed, "failed"),
                Outcome::CalledOff => Badge::styled(Phase::Stopped, "cancelled"),
            };
            let spent = stages.iter().map(|stage| stint.spent_ms(*stage));
            let spent =
                spent.map(|ms| if ms == 0 { String::new() } else { duration(ms) }).collect();
            let (node, took) = (lane.node.clone(), duration(stint.took_ms));
            Lane { name, href, node, outcome, bar, spent, took }
        };
        let rows = lanes.into_iter().map(row).collect();
        let stages = stages.into_iter().map(Stage::name).collect();
        Self { heading, stages, ticks: [0, scale_ms / 2, scale_ms].map(duration), rows }
    }
}

#[derive(Template)]
#[template(path = "apply.html")]
pub struct Apply {
    frame: Frame,
    fleet: String,
    fleet_href: String,
    outcome: Badge,
    headline: String,
    bar: Bar,
    shares: Vec<Share>,
    lanes: Lanes,
    pager: Pager,
}

struct Share {
    stage: String,
    percent: u64,
    mean: String,
}

impl Apply {
    pub fn new(
        state: &State,
        entry: Option<&pb::HistoryEntry>,
        timeline: &pb::Timeline,
        page: u32,
    ) -> Self {
        let pb::Timeline { fleet, at_ms, vms, .. } = timeline;
        let title =
            format!("{} {fleet}", entry.map_or("command on", |entry| entry.command.as_str()));
        let mut headline = vec![local_time(*at_ms)];
        headline.extend(entry.map(|entry| format!("by {} · {}", entry.operator, actions(entry))));
        headline.push(format!(
            "{} in {}",
            counted(*vms as usize, "VM"),
            duration(timeline.took_ms)
        ));
        let share = |spent: &pb::Spent| Share {
            stage: spent.stage().to_string(),
            percent: percent(timeline, spent),
            mean: duration(spent.ms / u64::from(*vms).max(1)),
        };
        let lanes = timeline.lanes.iter().map(|it| (it.name.clone(), vm_link(fleet, &it.name), it));
        Self {
            frame: Frame::new(state, "Applies", &title),
            fleet: fleet.clone(),
            fleet_href: link("applies", &[("fleet", fleet)]),
            outcome: outcome(timeline),
            headline: printable(&headline.join(" · ")),
            bar: stage_bar(timeline),
            shares: timeline.spent.iter().map(share).collect(),
            lanes: Lanes::new("VM", lanes.collect(), timeline.took_ms),
            pager: Pager::new(*vms as usize, page, &apply_link(fleet, *at_ms)),
        }
    }
}
