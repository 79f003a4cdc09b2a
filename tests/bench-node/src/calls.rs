//! The commands that an agent ran, read from its log.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use anyhow::{Context, Result};
use drover_proto::Vmid;
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Logged {
    id: String,
    #[serde(rename = "us")]
    began_us: i64,
    #[serde(skip)]
    ended_us: i64,
    pub program: String,
    pub args: Vec<String>,
    pub ssh_keys: Option<String>,
}

#[derive(Deserialize)]
struct Ended {
    id: String,
    us: i64,
}

impl Logged {
    fn vmids(&self) -> impl Iterator<Item = Vmid> {
        let operands = self.args.iter().take_while(|arg| !arg.starts_with("--"));
        operands.filter_map(|arg| arg.parse().ok())
    }

    /// The VM it changes: of a clone's two, the new one.
    pub fn subject(&self) -> Option<Vmid> {
        self.vmids().last()
    }

    /// It uses a VM that `earlier` had finished changing.
    pub fn needs(&self, earlier: &Self) -> bool {
        earlier.ended_us <= self.began_us && self.vmids().any(|id| Some(id) == earlier.subject())
    }
}

/// In the order in which they began.
#[derive(Default)]
pub struct Calls(pub Vec<Logged>);

impl Calls {
    /// A call that has not ended is left out, as nothing waited for it.
    pub fn parse(log: &str, since_us: i64) -> Result<Self> {
        let (mut calls, mut ends) = (Vec::<Logged>::new(), HashMap::new());
        for line in log.split_inclusive('\n').filter(|line| line.ends_with('\n')) {
            let unreadable = || format!("cannot read the agent's line `{}`", line.trim());
            if let Some((_, json)) = line.split_once("call began ") {
                calls.push(serde_json::from_str(json).with_context(unreadable)?);
            } else if let Some((_, json)) = line.split_once("call ended ") {
                let Ended { id, us } = serde_json::from_str(json).with_context(unreadable)?;
                ends.entry(id).or_insert(us);
            }
        }
        let ended = |call: Logged| Some(Logged { ended_us: *ends.get(&call.id)?, ..call });
        let mut calls = Vec::from_iter(calls.into_iter().filter_map(ended));
        calls.retain(|call| call.began_us >= since_us);
        calls.sort_by_key(|call| call.began_us);
        Ok(Self(calls))
    }

    pub fn most_at_once(&self) -> usize {
        let running_at =
            |us| self.0.iter().filter(|it| (it.began_us..it.ended_us).contains(&us)).count();
        self.0.iter().map(|call| running_at(call.began_us)).max().unwrap_or_default()
    }

    /// From the end of a call on a VM to the beginning of the call that takes its place, on any VM.
    /// The longest-free place is taken first, so idle time is never passed over.
    pub fn handovers(&self) -> Vec<Duration> {
        let steps = || self.0.iter().filter(|call| call.subject().is_some());
        let mut ends = Vec::from_iter(steps().map(|call| call.ended_us));
        ends.sort_unstable();
        let mut ends = VecDeque::from(ends);
        let gaps = steps().filter_map(|call| {
            ends.pop_front_if(|end| *end <= call.began_us).map(|end| between(end, call.began_us))
        });
        gaps.collect()
    }

    /// From the end of a call to the beginning of the same VM's next, with any wait for a turn.
    pub fn pauses(&self) -> Vec<Duration> {
        let mut ends = HashMap::new();
        let gaps = self.0.iter().filter_map(|call| {
            ends.insert(call.subject()?, call.ended_us).map(|end| between(end, call.began_us))
        });
        gaps.collect()
    }
}

fn between(from_us: i64, to_us: i64) -> Duration {
    Duration::from_micros((to_us - from_us).try_into().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn calls() -> Calls {
        let mut log = "INFO connected\n".to_owned();
        for (id, (began, ended, words)) in [
            (1, Some(2), "list local"),
            (10, Some(20), "clone 100 101 --name a"),
            (11, Some(30), "clone 100 102"),
            (23, Some(40), "clone 100 103"),
            (35, Some(50), "set 101 --memory 102"),
            (47, Some(60), "disk resize 103 scsi0 8G"),
            (55, None, "set 102"),
        ]
        .into_iter()
        .enumerate()
        {
            let (id, args) = (id.to_string(), Vec::from_iter(words.split(' ')));
            let began = json!({"id": id, "us": began, "program": "qm", "args": args});
            log += &format!("DEBUG call began {began}\n");
            log.extend(
                ended.map(|us| format!("DEBUG call ended {}\n", json!({"id": id, "us": us}))),
            );
        }
        Calls::parse(&(log + "DEBUG call ended {\"id"), 10).unwrap()
    }

    #[test]
    fn gaps_and_concurrency_come_from_the_times() {
        let calls = calls();
        assert_eq!((calls.0.len(), calls.most_at_once()), (5, 2));
        assert_eq!(calls.handovers(), [3, 5, 7].map(Duration::from_micros));
        assert_eq!(calls.pauses(), [15, 7].map(Duration::from_micros));
    }

    #[test]
    fn a_call_needs_only_what_made_its_own_vms() {
        let Calls(calls) = calls();
        let needs = |call: &Logged| Vec::from_iter((0..5).filter(|&it| call.needs(&calls[it])));
        let expected = [vec![], vec![], vec![], vec![0], vec![2]];
        assert_eq!(Vec::from_iter(calls.iter().map(needs)), expected);
    }
}
