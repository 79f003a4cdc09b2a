//! Progress for a log: phase changes, failures, warnings, and the waits that last.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use drover_proto::pb;

use super::text::{self, grouped, joined, printable};
use super::{drift, is_ill, is_well, trouble};
use crate::cli::board::{Board, Changes, Tracked};

/// A byte count is repeated when it has moved by this many percent, or has moved and this long has passed.
const PERCENT_STEP: usize = 5;
const INTERVAL: Duration = Duration::from_secs(5);

/// A step that is over sooner than this goes unsaid.
const LASTING: Duration = Duration::from_secs(5);

/// One cause of waiting is named no more often than this.
const WAIT_INTERVAL: Duration = Duration::from_secs(30);

/// Remembers what has been said.
#[derive(Default)]
pub struct Lines {
    /// A VM that leaves has been released, not deleted.
    pub releasing: bool,
    /// By a VM's uid.
    states: BTreeMap<String, String>,
    /// Since when each VM has been in the wait that was last said, and what it was about.
    waiting: BTreeMap<String, (Duration, String)>,
    /// When each kind of wait was last said.
    waits: BTreeMap<String, Duration>,
    /// By a VM's uid or a transfer's id.
    amounts: BTreeMap<String, (Duration, pb::Progress)>,
    /// The first VM to fail in each way.
    failures: BTreeMap<String, String>,
    /// Their kinds.
    warnings: BTreeSet<String>,
}

/// Who, on which node, and what.
type Line = (String, String, String);

fn about(alike: &[&pb::VmStatus], words: String) -> Option<Line> {
    let first = alike.first()?;
    let node = if alike.iter().all(|vm| vm.node == first.node) { &first.node } else { "" };
    let name = match alike.len().saturating_sub(1) {
        0 => first.name.clone(),
        more => format!("{} and {more} more", first.name),
    };
    Some((name, node.to_owned(), words))
}

impl Lines {
    pub fn next(&mut self, board: &Board, changes: &Changes, now: Duration) -> String {
        let mut lines = Vec::new();
        for (transfer, meter) in &board.transfers {
            let progress = transfer.progress.unwrap_or_default();
            if self.is_due(&transfer.id, progress, now) {
                let words = measured(&transfer.activity, progress, meter.rate(now));
                lines.push((transfer.name.clone(), transfer.node.clone(), words));
            }
        }
        self.phases(&changes.vms, &mut lines);
        self.warnings(&changes.vms, &mut lines);
        self.lasting(board, now, &mut lines);
        for vm in &changes.removed {
            let fate = match vm.phase() {
                _ if self.releasing => "released and left as it is",
                pb::Phase::Deleting => "deleted",
                _ => "no longer in the fleet",
            };
            lines.extend(about(&[vm], fate.into()));
        }
        let line = |(name, node, words): Line| {
            let on = if node.is_empty() { "" } else { " on " };
            printable(&format!("[{}] {name}{on}{node}: {words}", text::duration(now))) + "\n"
        };
        lines.into_iter().map(line).collect()
    }

    fn phases(&mut self, vms: &[pb::VmStatus], lines: &mut Vec<Line>) {
        let mut begun = Vec::new();
        for vm in vms {
            let mut state = if is_ill(vm) { trouble::state(vm) } else { vm.phase().to_string() };
            if is_well(vm) && !vm.ips.is_empty() {
                state += &format!(" at {}", joined(&vm.ips));
            }
            if is_well(vm) && drift::owes_restart(vm) {
                state += "; a restart is owed";
            }
            let before = self.states.insert(vm.uid.clone(), state.clone());
            // A VM that was well all along is no news.
            if before.map_or(is_well(vm), |before| before == state) {
                continue;
            }
            if is_ill(vm) {
                let first = self.failures.entry(trouble::kind(vm)).or_insert(vm.name.clone());
                if *first != vm.name {
                    state = format!("{}, like {first}", trouble::label(vm));
                }
            }
            if is_ill(vm) || is_well(vm) {
                lines.extend(about(&[vm], state));
            } else if !self.releasing {
                begun.push(vm);
            }
        }
        for (phase, alike) in grouped(begun, |vm| vm.phase()) {
            lines.extend(about(&alike, phase.to_string()));
        }
    }

    /// Each kind once; the closing report names all that have it.
    fn warnings(&mut self, vms: &[pb::VmStatus], lines: &mut Vec<Line>) {
        for vm in vms {
            for warning in &vm.warnings {
                if self.warnings.insert(trouble::likeness(warning, &[&vm.name, &vm.node])) {
                    lines.extend(about(&[vm], format!("warning: {warning}")));
                }
            }
        }
    }

    fn lasting(&mut self, board: &Board, now: Duration, lines: &mut Vec<Line>) {
        let has_lasted = |it: &Tracked| now.saturating_sub(it.since) >= LASTING;
        let mut unsaid = Vec::new();
        for it in board.in_order().into_iter().filter(|it| !is_well(&it.vm) && !is_ill(&it.vm)) {
            let is_said = |(since, detail): &(Duration, String)| {
                (*since, detail) == (it.since, &it.vm.detail)
            };
            if let Some(progress) = it.vm.progress {
                if has_lasted(it) && self.is_due(&it.vm.uid, progress, now) {
                    let words = measured(&it.vm.detail, progress, it.meter.rate(now));
                    lines.extend(about(&[&it.vm], words));
                }
            } else if !it.vm.detail.is_empty() && !self.waiting.get(&it.vm.uid).is_some_and(is_said)
            {
                unsaid.push(it);
            }
        }
        if !unsaid.iter().any(|it| has_lasted(it)) {
            return;
        }
        for (kind, mut alike) in grouped(unsaid, |it| trouble::kind(&it.vm)) {
            alike.sort_by_key(|it| it.since);
            let rested = |at: &Duration| now.saturating_sub(*at) >= WAIT_INTERVAL;
            let Some(longest) = alike.first().filter(|it| has_lasted(it)) else { continue };
            if !self.waits.get(&kind).is_none_or(rested) {
                continue;
            }
            self.waits.insert(kind, now);
            for it in &alike {
                self.waiting.insert(it.vm.uid.clone(), (it.since, it.vm.detail.clone()));
            }
            let waited = text::duration(now.saturating_sub(longest.since));
            let vms = Vec::from_iter(alike.iter().map(|it| &it.vm));
            lines.extend(about(&vms, format!("{} ({waited})", longest.vm.detail)));
        }
    }

    fn is_due(&mut self, key: &str, progress: pb::Progress, now: Duration) -> bool {
        let step = |progress| text::share(progress, 100 / PERCENT_STEP);
        let due = self.amounts.get(key).is_none_or(|&(at, said)| {
            said != progress && (step(said) != step(progress) || now.saturating_sub(at) >= INTERVAL)
        });
        if due {
            self.amounts.insert(key.to_owned(), (now, progress));
        }
        due
    }
}

fn measured(words: &str, progress: pb::Progress, rate: Option<u64>) -> String {
    match text::share(progress, 100) {
        Some(percent) => format!("{words}  {percent}%  {}", text::amounts(progress, rate)),
        None if progress.done_bytes > 0 => format!("{words}  {}", text::amounts(progress, rate)),
        None => words.to_owned(),
    }
}
