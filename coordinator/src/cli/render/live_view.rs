//! One frame of the progress on a terminal. It never outgrows the window, however many VMs there are.

use std::time::Duration;

use console::{Alignment, measure_text_width as width, pad_str, truncate_str};
use drover_client::{Health, TrackedVm, WatchState};
use drover_proto::pb;

use super::text::{self, grouped, printable};
use super::{failures, vms};

const BAR_COLUMNS: usize = 10;

/// Columns kept for bytes, rate and time left, so that the bars stand still as the numbers change.
const AMOUNT_COLUMNS: usize = 26;

/// Text that would be cut to fewer columns than this is left out.
const MIN_TEXT_COLUMNS: usize = 9;

/// A tall window gets no more lines than this between headline and footer.
const MAX_LINES: usize = 30;

const FOOTER: &[&str] = &["", "Ctrl-C detaches and work goes on; `drover watch` re-attaches."];

struct Line {
    name: String,
    node: String,
    words: String,
    /// Bytes and their rate, for which the words are cut.
    meter: Option<(pb::Progress, Option<u64>)>,
}

impl Line {
    fn new(name: &str, node: &str, words: &str) -> Self {
        Self { name: printable(name), node: printable(node), words: printable(words), meter: None }
    }

    /// Wraps onto a second line, so that a failure's cause and hint can be read.
    fn wrapped(&self, columns: usize) -> Vec<Self> {
        let spaces =
            self.words.match_indices(' ').filter_map(|(at, _)| self.words.split_at_checked(at));
        let fitting = spaces.take_while(|(first, _)| width(first) <= columns).last();
        match fitting.filter(|_| width(&self.words) > columns) {
            Some((first, second)) => {
                vec![Self::new(&self.name, &self.node, first), Self::new("", "", second.trim())]
            }
            None => vec![Self::new(&self.name, &self.node, &self.words)],
        }
    }

    /// One line for a group of VMs.
    fn of_group(alike: &[&TrackedVm], words: &str) -> Self {
        let first = &alike[0].vm;
        let one_node = alike.iter().all(|it| it.vm.node == first.node);
        let more = if alike.len() > 1 { format!(" +{}", alike.len() - 1) } else { String::new() };
        Self::new(&(first.name.clone() + &more), if one_node { &first.node } else { "" }, words)
    }
}

/// `size` is the window's rows and columns.
pub fn frame(title: &str, state: &WatchState, now: Duration, size: (usize, usize)) -> String {
    // The last column would wrap, and the last row holds the cursor.
    let (rows, columns) = (size.0.saturating_sub(1), size.1.saturating_sub(1));
    let vms = state.in_order();
    let mut frame = headline(title, &vms, now, columns);
    let footer = if vms.is_empty() || rows < 10 { &[] } else { FOOTER };
    frame.push(String::new());
    let room = rows.saturating_sub(frame.len() + footer.len()).min(MAX_LINES);
    let (bars, waits, failures) = (bars(state, &vms, now), waits(&vms, now), failures(&vms));
    let widest = |cell: fn(&Line) -> &str, most: usize| {
        let cells = bars.iter().chain(&waits).chain(&failures).map(cell);
        cells.map(width).max().unwrap_or(0).min(most)
    };
    let (name, node) = (widest(|it| &it.name, columns / 4), widest(|it| &it.node, columns / 6));
    let head = |line: &Line| match node {
        0 => format!("  {}  ", cell(&line.name, name)),
        _ => format!("  {}  {}  ", cell(&line.name, name), cell(&line.node, node)),
    };
    let rest = columns.saturating_sub(width(&head(&Line::new("", "", ""))));
    let failures = failures.iter().flat_map(|line| line.wrapped(rest)).collect();
    let lines = fit([with_meters(bars, rest), waits, failures], room);
    frame.extend(lines.iter().map(|line| head(line) + &line.words));
    frame.extend(footer.iter().map(ToString::to_string));
    frame.iter().take(rows).map(|line| format!("{}\n", cut(line, columns).trim_end())).collect()
}

fn cut(text: &str, columns: usize) -> String {
    if width(text) <= columns {
        return text.to_owned();
    }
    truncate_str(text, columns, if columns > 2 { ".." } else { "" }).into_owned()
}

fn cell(text: &str, columns: usize) -> String {
    pad_str(&cut(text, columns), columns, Alignment::Left, None).into_owned()
}

/// The counts go on a line of their own when they do not fit beside the title.
fn headline(title: &str, vms: &[&TrackedVm], now: Duration, columns: usize) -> Vec<String> {
    let (title, elapsed) = (printable(title), text::duration(now));
    let room = columns.min(79).saturating_sub(elapsed.len() + 1);
    let timed = |text: &str| format!("{} {elapsed}", cell(text, room));
    if vms.is_empty() {
        return vec![timed(&title)];
    }
    let counts = vms::phase_counts(vms.iter().map(|it| &it.vm), Some(vms.len()));
    let whole = format!("{title}: {counts}");
    if width(&whole) <= room { vec![timed(&whole)] } else { vec![timed(&title), counts] }
}

fn bars(state: &WatchState, vms: &[&TrackedVm], now: Duration) -> Vec<Line> {
    let transfers = state.transfers.iter().map(|(it, meter)| Line {
        meter: it.progress.map(|progress| (progress, meter.rate(now))),
        ..Line::new(&it.name, &it.node, &it.activity)
    });
    let in_progress = vms.iter().filter(|it| Health::of(&it.vm) == Health::InProgress);
    let copies = in_progress.filter_map(|TrackedVm { vm, meter, .. }| {
        let meter = Some((vm.progress?, meter.rate(now)));
        Some(Line { meter, ..Line::new(&vm.name, &vm.node, &vm.detail) })
    });
    transfers.chain(copies).collect()
}

/// Up to eight VMs get a line each; more are grouped by what they wait for.
fn waits(vms: &[&TrackedVm], now: Duration) -> Vec<Line> {
    let mut waiting = vms::longest_waiting(vms);
    waiting.retain(|it| it.vm.progress.is_none());
    let line = |alike: &[&TrackedVm]| Line::of_group(alike, &vms::wait(alike[0], now));
    if waiting.len() <= 8 {
        return waiting.chunks(1).map(line).collect();
    }
    let groups = grouped(waiting, |it| failures::group_key(&it.vm));
    groups.iter().map(|(_, alike)| line(alike)).collect()
}

fn failures(vms: &[&TrackedVm]) -> Vec<Line> {
    let mut lines = Vec::new();
    let unhealthy = vms.iter().copied().filter(|it| Health::of(&it.vm) == Health::Unhealthy);
    for (_, alike) in grouped(unhealthy, |it| failures::group_key(&it.vm)) {
        lines.push(Line::of_group(&alike, &failures::describe(&alike[0].vm)));
        let hint = failures::hint(&Vec::from_iter(alike.iter().map(|it| &it.vm)));
        lines.extend(hint.map(|hint| Line::new("", "", &hint)));
    }
    lines
}

/// Shares the rows out one at a time, so that no section crowds out another.
fn fit(sections: [Vec<Line>; 3], rows: usize) -> Vec<Line> {
    let mut room = rows;
    let mut shares = sections.map(|lines| (lines, 0));
    for _ in 0..rows {
        for (lines, share) in &mut shares {
            if room > 0 && *share < lines.len() {
                (*share, room) = (*share + 1, room - 1);
            }
        }
    }
    let mut fitted = Vec::new();
    for (mut lines, share) in shares {
        if share > 1 && lines.len() > share {
            let more = format!("and {} more lines", lines.len() - share + 1);
            lines.insert(share - 1, Line::new("", "", &more));
        }
        fitted.extend(lines.into_iter().take(share));
    }
    fitted
}

/// Writes each meter after its words, in columns. In a narrow window the bar is dropped first, then
/// the words; the numbers stay.
fn with_meters(mut lines: Vec<Line>, columns: usize) -> Vec<Line> {
    let metered = || lines.iter().filter_map(|line| Some((&line.words, line.meter?)));
    let amounts = metered().map(|(_, (progress, rate))| text::amounts(progress, rate).len()).max();
    let spare = columns.saturating_sub(amounts.unwrap_or(0).max(AMOUNT_COLUMNS) + 2);
    let bars = spare >= MIN_TEXT_COLUMNS + BAR_COLUMNS + 3;
    let spare = if bars { spare - BAR_COLUMNS - 3 } else { spare };
    let words = metered().map(|(words, _)| width(words)).max().unwrap_or(0).min(spare);
    for line in &mut lines {
        let Some((progress, rate)) = line.meter else { continue };
        let mut text = String::new();
        if spare >= MIN_TEXT_COLUMNS {
            text += &format!("{}  ", cell(&line.words, words));
        }
        if let Some(done) = text::share(progress, BAR_COLUMNS).filter(|_| bars) {
            text += &format!("[{}{}] ", "#".repeat(done), "-".repeat(BAR_COLUMNS - done));
        }
        line.words = text + &text::amounts(progress, rate);
    }
    lines
}
