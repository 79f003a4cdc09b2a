//! Progress for a log: one line per change.

use std::collections::BTreeMap;
use std::time::Duration;

use drover_proto::pb;

use super::text::{self, joined, printable};
use super::{is_ill, is_well, trouble};
use crate::cli::board::{Board, Changes};

/// A byte count is repeated when it has moved by this many percent, or has moved and this long has passed.
const PERCENT_STEP: usize = 5;
const INTERVAL: Duration = Duration::from_secs(5);

/// Remembers what has been said.
#[derive(Default)]
pub struct Lines {
    /// By a VM's uid.
    states: BTreeMap<String, String>,
    /// By a VM's uid or a transfer's id.
    amounts: BTreeMap<String, (Duration, pb::Progress)>,
    /// The first VM to fail in each way.
    failures: BTreeMap<String, String>,
}

impl Lines {
    pub fn next(&mut self, board: &Board, changes: &Changes, now: Duration) -> String {
        let mut out = String::new();
        let mut say = |name: &str, node: &str, words: &str| {
            let on = if node.is_empty() { "" } else { " on " };
            let line = format!("[{}] {name}{on}{node}: {words}", text::duration(now));
            out += &(printable(&line) + "\n");
        };
        for (transfer, meter) in &board.transfers {
            let progress = transfer.progress.unwrap_or_default();
            if self.is_due(&transfer.id, progress, now) {
                let words = measured(&transfer.activity, progress, meter.rate(now));
                say(&transfer.name, &transfer.node, &words);
            }
        }
        for vm in &changes.vms {
            let mut state = trouble::state(vm);
            if is_well(vm) && !vm.ips.is_empty() {
                state = format!("{} at {}", vm.phase(), joined(&vm.ips));
            }
            let before = self.states.insert(vm.uid.clone(), state.clone());
            // A VM that was well all along is no news.
            let changed = before.map_or(!is_well(vm), |before| before != state);
            let progress = vm.progress.filter(|_| !is_well(vm) && !is_ill(vm));
            if let Some(progress) = progress {
                if self.is_due(&vm.uid, progress, now) || changed {
                    let rate = board.vms.get(&vm.uid).and_then(|it| it.meter.rate(now));
                    say(&vm.name, &vm.node, &measured(&state, progress, rate));
                }
            } else if changed && is_ill(vm) {
                let first = self.failures.entry(trouble::kind(vm)).or_insert(vm.name.clone());
                if *first != vm.name {
                    state = format!("{}, like {first}", trouble::label(vm));
                }
                say(&vm.name, &vm.node, &state);
            } else if changed {
                say(&vm.name, &vm.node, &state);
            }
        }
        for vm in &changes.removed {
            say(&vm.name, &vm.node, "deleted");
        }
        out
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
