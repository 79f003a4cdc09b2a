//! Progress without a terminal. Failures and warnings are logged at once, and the rest in summaries
//! or event by event.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use drover_client::{Changes, Health, RateMeter, TrackedVm, WatchState};
use drover_proto::pb;

use super::text::{self, counted, grouped, joined, printable};
use super::{drift, failures, vms};

/// The least time between summaries. A step that ends sooner is no event either.
const INTERVAL: Duration = Duration::from_secs(5);

/// How often a wait is mentioned again while nothing changes.
const REMINDER_INTERVAL: Duration = Duration::from_secs(30);

/// A byte count is an event when it has moved by this many percent, or at all in `INTERVAL`.
const PERCENT_STEP: usize = 5;

/// What a summary tells, less the times and rates, which change by themselves.
#[derive(PartialEq)]
struct Summary {
    counts: String,
    transfer: Option<pb::Transfer>,
    longest_waiting: Option<pb::VmStatus>,
}

/// Remembers what has been logged.
#[derive(Default)]
pub struct ProgressLog {
    /// Logs each change of phase, lasting wait and step of a transfer, in place of summaries.
    every_event: bool,
    /// A VM that is gone has been released, not deleted.
    pub releasing: bool,
    last_summary: Option<(Duration, Summary)>,
    /// The state of each VM, by uid.
    states: BTreeMap<String, String>,
    /// The start and subject of each VM's wait, by uid.
    vm_waits: BTreeMap<String, (Duration, String)>,
    /// When each kind of wait was last logged.
    wait_kinds: BTreeMap<String, Duration>,
    /// Byte counts, by a VM's uid or a transfer's id.
    amounts: BTreeMap<String, (Duration, pb::Progress)>,
    /// The first VM to fail in each way.
    failures: BTreeMap<String, String>,
    warning_patterns: BTreeSet<String>,
}

impl ProgressLog {
    pub fn new(every_event: bool) -> Self {
        Self { every_event, ..Self::default() }
    }

    /// The lines that are due at `now`.
    pub fn next(&mut self, state: &WatchState, changes: &Changes, now: Duration) -> String {
        let (mut lines, every_event) = (Vec::new(), self.every_event);
        for (transfer, meter) in state.transfers.iter().filter(|_| every_event) {
            if self.has_advanced(&transfer.id, transfer.progress.unwrap_or_default(), now) {
                lines.push(transfer_line(transfer, meter, now));
            }
        }
        self.phase_changes(&changes.vms, &mut lines);
        self.warnings(&changes.vms, &mut lines);
        if every_event {
            self.lasting_steps(state, now, &mut lines);
            lines.extend(changes.removed.iter().map(|vm| match vm.phase() {
                _ if self.releasing => vm_line(&[vm], "released and left as it is"),
                pb::Phase::Deleting => vm_line(&[vm], "deleted"),
                _ => vm_line(&[vm], "no longer in the fleet"),
            }));
        } else {
            lines.extend(self.summary(state, now));
        }
        let elapsed = text::duration(now);
        lines.iter().map(|line| format!("[{elapsed}] {}\n", printable(line))).collect()
    }

    /// The counts by phase, the first transfer, and the longest wait with the VMs that share it.
    fn summary(&mut self, state: &WatchState, now: Duration) -> Option<String> {
        let last = self.last_summary.as_ref();
        let age = last.map_or(Duration::MAX, |(at, _)| now.saturating_sub(*at));
        // The closing report follows a settled state at once.
        if state.settled || age < INTERVAL {
            return None;
        }
        let all = state.in_order();
        let counts = match all.len() {
            total if self.releasing => format!("{} to release", counted(total, "VM")),
            total => vms::phase_counts(all.iter().map(|it| &it.vm), Some(total)),
        };
        let (transfer, waiting) = (state.transfers.first(), vms::longest_waiting(&all));
        let summary = Summary {
            counts: counts.clone(),
            transfer: transfer.map(|(transfer, _)| transfer.clone()),
            longest_waiting: waiting.first().map(|it| it.vm.clone()),
        };
        if age < REMINDER_INTERVAL && last.is_some_and(|(_, it)| *it == summary) {
            return None;
        }
        self.last_summary = Some((now, summary));
        let transfer = transfer.map(|(first, meter)| match state.transfers.len() {
            1 => transfer_line(first, meter, now),
            count => format!("{} (1 of {count} transfers)", transfer_line(first, meter, now)),
        });
        let alike = grouped(waiting, |it| failures::group_key(&it.vm));
        let wait = alike.first().map(|(_, alike)| step_line(alike, now));
        let parts = [Some(counts).filter(|counts| !counts.is_empty()), transfer, wait];
        parts.into_iter().flatten().reduce(|line, part| format!("{line}; {part}"))
    }

    /// Logs failures always, and other phases only for `every_event`.
    fn phase_changes(&mut self, vms: &[pb::VmStatus], lines: &mut Vec<String>) {
        let mut begun = Vec::new();
        for vm in vms {
            let (health, state) = (Health::of(vm), state_text(vm));
            let before = self.states.insert(vm.uid.clone(), state.clone());
            // A VM that was healthy all along is not logged.
            if before.map_or(health == Health::Healthy, |before| before == state) {
                continue;
            }
            match health {
                Health::Unhealthy => {
                    let first =
                        self.failures.entry(failures::group_key(vm)).or_insert(vm.name.clone());
                    let like = (*first != vm.name)
                        .then(|| format!("{}, like {first}", failures::label(vm)));
                    lines.push(vm_line(&[vm], &like.unwrap_or(state)));
                }
                Health::Healthy if self.every_event => lines.push(vm_line(&[vm], &state)),
                Health::InProgress if self.every_event && !self.releasing => begun.push(vm),
                Health::Healthy | Health::InProgress => {}
            }
        }
        let by_phase = grouped(begun, |vm| vm.phase());
        lines.extend(by_phase.iter().map(|(phase, alike)| vm_line(alike, &phase.to_string())));
    }

    /// Each kind once; the closing report names all the VMs that have it.
    fn warnings(&mut self, vms: &[pb::VmStatus], lines: &mut Vec<String>) {
        for vm in vms {
            for warning in &vm.warnings {
                if self.warning_patterns.insert(failures::pattern(warning, &[&vm.name, &vm.node])) {
                    lines.push(vm_line(&[vm], &format!("warning: {warning}")));
                }
            }
        }
    }

    fn lasting_steps(&mut self, state: &WatchState, now: Duration, lines: &mut Vec<String>) {
        let has_lasted = |it: &TrackedVm| now.saturating_sub(it.since) >= INTERVAL;
        let wait_of = |it: &TrackedVm| (it.since, it.vm.detail.clone());
        let mut unlogged = Vec::new();
        let in_progress = |it: &&TrackedVm| Health::of(&it.vm) == Health::InProgress;
        for it in state.in_order().into_iter().filter(in_progress) {
            if let Some(progress) = it.vm.progress {
                if has_lasted(it) && self.has_advanced(&it.vm.uid, progress, now) {
                    lines.push(step_line(&[it], now));
                }
            } else if !it.vm.detail.is_empty()
                && self.vm_waits.get(&it.vm.uid) != Some(&wait_of(it))
            {
                unlogged.push(it);
            }
        }
        if !unlogged.iter().any(|it| has_lasted(it)) {
            return;
        }
        for (kind, mut alike) in grouped(unlogged, |it| failures::group_key(&it.vm)) {
            alike.sort_by_key(|it| it.since);
            let is_due = |at: &Duration| now.saturating_sub(*at) >= REMINDER_INTERVAL;
            if has_lasted(alike[0]) && self.wait_kinds.get(&kind).is_none_or(is_due) {
                self.wait_kinds.insert(kind, now);
                self.vm_waits.extend(alike.iter().map(|it| (it.vm.uid.clone(), wait_of(it))));
                lines.push(step_line(&alike, now));
            }
        }
    }

    fn has_advanced(&mut self, key: &str, progress: pb::Progress, now: Duration) -> bool {
        let step = |progress| text::share(progress, 100 / PERCENT_STEP);
        let is_due = self.amounts.get(key).is_none_or(|&(at, last)| {
            last != progress && (step(last) != step(progress) || now.saturating_sub(at) >= INTERVAL)
        });
        if is_due {
            self.amounts.insert(key.to_owned(), (now, progress));
        }
        is_due
    }
}

fn state_text(vm: &pb::VmStatus) -> String {
    match Health::of(vm) {
        Health::Unhealthy => failures::describe(vm),
        Health::InProgress => vm.phase().to_string(),
        Health::Healthy => {
            let at = if vm.ips.is_empty() { "" } else { " at " };
            let owed = if drift::owes_restart(vm) { "; a restart is owed" } else { "" };
            format!("{}{at}{}{owed}", vm.phase(), joined(&vm.ips))
        }
    }
}

/// What the first of these VMs does, with its bytes if it copies, or else how long it has waited.
fn step_line(alike: &[&TrackedVm], now: Duration) -> String {
    let first = alike[0];
    let copying = |progress| with_amounts(&first.vm.detail, progress, first.meter.rate(now));
    let words = first.vm.progress.map_or_else(|| vms::wait(first, now), copying);
    vm_line(&Vec::from_iter(alike.iter().map(|it| &it.vm)), &words)
}

fn transfer_line(it: &pb::Transfer, meter: &RateMeter, now: Duration) -> String {
    let words = with_amounts(&it.activity, it.progress.unwrap_or_default(), meter.rate(now));
    line(&it.name, &it.node, &words)
}

fn vm_line(alike: &[&pb::VmStatus], words: &str) -> String {
    let pb::VmStatus { name, node, .. } = alike[0];
    let node = if alike.iter().all(|vm| vm.node == *node) { node } else { "" };
    match alike.len() - 1 {
        0 => line(name, node, words),
        more => line(&format!("{name} and {more} more"), node, words),
    }
}

fn line(name: &str, node: &str, words: &str) -> String {
    format!("{name}{}{node}: {words}", if node.is_empty() { "" } else { " on " })
}

fn with_amounts(words: &str, progress: pb::Progress, rate: Option<u64>) -> String {
    match text::share(progress, 100) {
        Some(percent) => format!("{words}  {percent}%  {}", text::amounts(progress, rate)),
        None if progress.done_bytes > 0 => format!("{words}  {}", text::amounts(progress, rate)),
        None => words.to_owned(),
    }
}
