//! Plays one act with one crash in it.

use std::collections::BTreeMap;
use std::fmt;
use std::fs;

use drover_e2e::{KEPT_DATA, Site, eventually};
use serde_json::Value;

use crate::stories::{Act, Story};

/// The `nth` time that a step's boundary, or a place inside a command, is passed.
#[derive(Clone, Debug, PartialEq)]
pub struct Point {
    /// A step of the agent, or a verb of Proxmox.
    pub what: String,
    pub place: String,
    pub nth: usize,
    /// For a boundary, on whose agent.
    pub node: Option<String>,
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}#{}", self.what, self.place, self.nth)?;
        self.node.iter().try_for_each(|node| write!(f, "@{node}"))
    }
}

impl Point {
    pub fn parse(text: &str) -> Self {
        let parts: Vec<&str> = text.split([':', '#', '@']).collect();
        Self {
            what: parts[0].into(),
            place: parts[1].into(),
            nth: parts[2].parse().unwrap(),
            node: parts.get(3).map(|node| (*node).into()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Blow {
    /// The agent is killed, and is back before its command goes on.
    Agent,
    /// The agent is killed, and its command ends before it is back.
    Away,
    Power,
    Qm,
    Worker,
}

pub struct Stage {
    pub site: Site,
    /// The data disks that have been written to.
    kept: Vec<(u32, String)>,
    /// The VMs that were running when the power was cut.
    felled: Vec<u32>,
}

impl Stage {
    pub fn set(story: &Story, preloaded: bool) -> Self {
        let mut site = Site::up(story.nodes, preloaded);
        (story.prepare)(&mut site);
        Self { site, kept: Vec::new(), felled: Vec::new() }
    }

    /// Plays it with no crash, and gives the points it has passed.
    pub fn rehearse(&mut self, act: &Act) -> Vec<Point> {
        for node in self.site.nodes() {
            self.site.sandbox("kill", &[&node]).ok();
            fs::write(self.log(&node), "").unwrap();
        }
        self.site.revive(Some("nowhere"));
        // Under a rate even a small copy has a middle.
        self.site.fault(&["copy-rate", "10G"]);
        fs::write(self.log("points"), "").unwrap();
        self.play(act, None);

        let mut passed = Vec::new();
        for node in self.site.nodes() {
            let log = fs::read_to_string(self.log(&node)).unwrap();
            let found =
                log.lines().filter_map(|line| line.split_once("boundary ")?.1.split_once(':'));
            passed.extend(
                found.map(|(step, side)| (step.to_owned(), side.to_owned(), Some(node.clone()))),
            );
        }
        for line in fs::read_to_string(self.log("points")).unwrap().lines() {
            let words: Vec<&str> = line.split(' ').collect();
            passed.push((words[0].to_owned(), words[1].to_owned(), None));
        }
        let mut counts = BTreeMap::new();
        let number = |key: (String, String, Option<String>)| {
            let nth = *counts.entry(key.clone()).and_modify(|count| *count += 1).or_insert(1);
            Point { what: key.0, place: key.1, nth, node: key.2 }
        };
        passed.into_iter().map(number).collect()
    }

    fn log(&self, name: &str) -> std::path::PathBuf {
        self.site.dir().join(format!("logs/{name}.log"))
    }

    /// Nobody retries anything: the work has to end by itself.
    pub fn play(&mut self, act: &Act, crash: Option<&(Point, Blow)>) {
        if !act.by_hand.is_empty() {
            self.site.qm("pve1", act.by_hand).ok();
        }
        let mishap = act.mishap.map(|point| (Point::parse(point), Blow::Worker));
        let crashes = || mishap.iter().chain(crash);
        crashes().for_each(|(point, _)| self.arm(point));
        if !act.doom.is_empty() {
            self.site.fault(act.doom);
        }
        if !act.group.is_empty() {
            let fleet = "version: 1\nfleet: f\nvmids: 700-799\n\
                images: {baked: {from: ./a.qcow2, bake: {packages: [qemu-guest-agent], disk: 2G}}}\n\
                groups:\n  vm: ";
            self.site.write("fleet.yaml", format!("{fleet}{{{}}}\n", act.group));
        }
        let (copies, boots) = (self.copies(), self.site.boots(701));
        if let Some(node) = act.dead {
            self.site.fault(&["node-down", "--node", node]);
            eventually("that node missed", || {
                (self.site.drover(&["node", "lost", node, "--dry-run"]).code == Some(0))
                    .then_some(())
            });
        }

        let words: Vec<&str> = act.command.split(' ').chain(["--yes", "--detach"]).collect();
        self.site.drover(&words).ok();
        crashes().for_each(|(point, blow)| self.strike(point, *blow));

        if let Some(has_ended) = act.ends_with {
            eventually("the act's end", || has_ended(&self.site).then_some(()));
        }
        let vms = self.site.settle();
        for vm in &vms {
            let well = matches!(vm.phase.as_str(), "Ready" | "Stopped");
            assert_eq!(well, act.doom.is_empty(), "{} is {}: {:?}", vm.name, vm.phase, vm.message);
        }
        if let Some((Point { what, node: None, .. }, Blow::Agent | Blow::Away)) = crash
            && what == "create"
            && mishap.is_none()
        {
            assert_eq!(self.copies(), copies + 1, "the import was not picked up, but repeated");
        }
        if act.name == "restart"
            && crash.is_none_or(|(_, blow)| matches!(blow, Blow::Agent | Blow::Away))
        {
            assert_eq!(self.site.boots(701), boots + 1, "it was not restarted exactly once");
        }
        self.site.fault(&["clear"]);
        act.dead.into_iter().for_each(|node| self.boot(node));
        // What drover builds or shuts down for a change, it has to start. What the cut stopped, it leaves.
        let felled = std::mem::take(&mut self.felled);
        for vm in vms.iter().filter(|vm| felled.contains(&vm.vmid)) {
            if matches!(
                act.name,
                "update"
                    | "replace"
                    | "remove"
                    | "drain"
                    | "storage"
                    | "move"
                    | "rebuild"
                    | "extend"
                    | "grow"
                    | "shrink"
            ) && self.site.process_of(vm.vmid).is_none()
            {
                self.site.qm(&vm.node, &["start", &vm.vmid.to_string()]).ok();
            }
        }
        if !vms.is_empty() {
            self.site.assert_data_kept(&self.kept);
        }
        if self.kept.is_empty() {
            self.kept = self.site.data_disks();
            self.kept.iter().for_each(|(vmid, key)| self.site.write_to_disk(*vmid, key, KEPT_DATA));
        }
    }

    /// Frees the stale disks that `doctor` then lists, as an administrator would.
    fn boot(&self, node: &str) {
        self.site.sandbox("start", &[node]).ok();
        self.site.await_agents();
        let report = self.site.drover(&["doctor", "--json"]).json();
        let findings = report["findings"].as_array().unwrap().iter();
        for finding in findings.filter(|it| it["node"] == node && it["check"] == "orphan") {
            let command = finding["command"].as_str().unwrap();
            self.site.sandbox("run", &[node, "sh", "-c", command]).ok();
        }
    }

    fn copies(&self) -> usize {
        self.site.tasks("qmcreate").len()
    }

    fn arm(&self, point: &Point) {
        let Point { what, place, nth, node } = point;
        let Some(node) = node else {
            return (0..*nth).for_each(|_| _ = self.site.fault(&["pause", what, place]));
        };
        self.site.sandbox("kill", &[node]).ok();
        self.site.revive(Some(&format!("{what}:{place}#{nth}")));
    }

    fn strike(&mut self, point: &Point, blow: Blow) {
        let arrival =
            self.site.dir().join(format!("faults/arrived/{}.{}", point.what, point.place));
        let (node, paused) = match &point.node {
            Some(node) => {
                let pid = fs::read_to_string(self.site.dir().join(format!("run/{node}.pid")));
                let pid = pid.unwrap().trim().parse().unwrap();
                eventually(&point.to_string(), || Site::stat(pid, 3).filter(|state| state == "T"));
                (node.clone(), Value::Null)
            }
            None => {
                let arrive = || -> Value {
                    eventually(&point.to_string(), || {
                        serde_json::from_slice(&fs::read(&arrival).ok()?).ok()
                    })
                };
                for _ in 1..point.nth {
                    arrive();
                    fs::remove_file(&arrival).unwrap();
                }
                let paused = arrive();
                (paused["node"].as_str().unwrap().to_owned(), paused)
            }
        };
        let pid = |role: &str| paused[role].as_u64().map(|pid| u32::try_from(pid).unwrap());
        let resume = || _ = fs::remove_file(&arrival);
        match blow {
            Blow::Agent => {
                self.site.sandbox("kill", &[&node]).ok();
                self.site.revive(None);
                resume();
            }
            Blow::Away => {
                self.site.sandbox("kill", &[&node]).ok();
                resume();
                eventually("the command's end", || {
                    Site::stat(pid("qm").unwrap(), 3).is_none_or(|state| state == "Z").then_some(())
                });
                self.site.revive(None);
            }
            Blow::Power => {
                self.felled = self.site.guests().into_keys().collect();
                self.felled.retain(|vmid| self.site.process_of(*vmid).is_some());
                self.site.cut_power(&node);
                resume();
                self.site.restart_bystanders(&node);
                self.site.revive(None);
            }
            Blow::Qm | Blow::Worker => {
                let victim = pid("worker").filter(|_| blow == Blow::Worker).or(pid("qm")).unwrap();
                assert!(self.site.kill(victim), "{victim} is not there to be killed");
                resume();
            }
        }
    }
}
