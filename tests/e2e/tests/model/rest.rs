//! Whether the nodes are at work. This times the checks, and has no part in their verdict.

use std::fs;
use std::time::{Duration, Instant};

use drover_e2e::Bed;
use serde_json::Value;

use crate::scene::NODES;

/// A step that stays open this long with no command running has been given up.
const GIVEN_UP: Duration = Duration::from_secs(5);
pub const POLL: Duration = Duration::from_millis(20);

/// A running `qm` or `pvesm`, or a task's worker.
pub struct Running {
    pub pid: u32,
    words: Vec<String>,
}

impl Running {
    pub fn all(bed: &Bed) -> Vec<Self> {
        let running = bed.processes().into_iter().map(|(pid, title)| Self {
            pid,
            words: title.split(['\0', ' ', ':', '/']).map(str::to_owned).collect(),
        });
        running.filter(|it| it.has(&["qm", "pvesm", "UPID"])).collect()
    }

    fn has(&self, words: &[&str]) -> bool {
        self.words.iter().any(|word| words.contains(&word.as_str()))
    }

    pub fn concerns(&self, vmid: u32) -> bool {
        self.has(&[&vmid.to_string()])
    }

    /// Nothing can call such a command back, nor show it what has changed since it began.
    pub fn may_erase(&self) -> bool {
        let drops_unused = self.words.iter().any(|word| word.contains("unused"));
        self.has(&["destroy", "qmdestroy", "free", "--force", "delsnapshot", "qmdelsnapshot"])
            || self.has(&["--delete"]) && drops_unused
    }
}

fn has_open_step(bed: &Bed) -> bool {
    NODES.iter().flat_map(|node| bed.journals(node)).any(|path| {
        let text = fs::read_to_string(path).unwrap_or_default();
        let last = text.lines().rev().find_map(|line| serde_json::from_str::<Value>(line).ok());
        last.is_some_and(|line| {
            let (open, step) = (&line["entry"]["open"], &line["entry"]["report"]["step"]);
            // The notes of a guest at rest are written in a step whose name stays in the journal.
            let works = |step: &str| !step.is_empty() && !step.eq_ignore_ascii_case("record");
            !open.is_null() || step.as_str().is_some_and(works)
        })
    })
}

/// False if an agent has left a step open, which it may yet roll back.
pub fn await_idle(bed: &Bed) -> bool {
    let mut last_command = Instant::now();
    drover_e2e::eventually("the end of all commands", || {
        if !Running::all(bed).is_empty() {
            last_command = Instant::now();
            return None;
        }
        let idle = !has_open_step(bed);
        (idle || last_command.elapsed() > GIVEN_UP).then_some(idle)
    })
}

/// What a node's agent has last been told to do.
pub fn assignment(bed: &Bed, node: &str) -> Vec<u8> {
    fs::read(bed.on(node, "var/lib/drover-agent/journal/assignment.json")).unwrap_or_default()
}

/// Also a round trip to each agent, which has then read all that was sent before.
pub fn connected(bed: &Bed) -> Vec<String> {
    let reply =
        serde_json::from_str::<Value>(&bed.drover(&["nodes", "--json"]).stdout).unwrap_or_default();
    let nodes = reply["nodes"].as_array().into_iter().flatten();
    let answering = nodes.filter(|node| node["connected"] == true && !node["cores"].is_null());
    answering.filter_map(|node| node["name"].as_str().map(str::to_owned)).collect()
}
