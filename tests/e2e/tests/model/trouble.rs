//! Pauses, held locks, kills, lost journals and restores, and what each leaves the test free to do.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::process::Stdio;
use std::thread::sleep;
use std::time::{Duration, Instant};

use drover_e2e::eventually;
use serde_json::Value;

use crate::oracle::Breach;
use crate::plan::{IN_PROSE, text};
use crate::rest::{self, POLL, Running};
use crate::scene::NODES;
use crate::step::{Loss, Victim};
use crate::world::{Taken, World};

const COORDINATOR: &str = "coordinator";
const STORE: &str = "--dir sandbox/coordinator";
const ELAPSE_HOURS: i64 = 36;
/// An order that has not changed a node's assignment in this time is taken not to have reached it.
const DELIVERY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Trouble {
    /// The node and pids of the command that is paused.
    paused: Option<Value>,
    held: BTreeSet<u32>,
    /// The coordinator, and the nodes whose agent is down.
    down: BTreeSet<String>,
}

impl Trouble {
    pub fn is_over(&self) -> bool {
        self.lets_work_end() && self.held.is_empty()
    }

    /// A held lock only makes it fail.
    pub fn lets_work_end(&self) -> bool {
        self.paused.is_none() && self.down.is_empty()
    }

    /// The one node that is down holds up no recovery from it.
    pub fn is_only(&self, node: &str) -> bool {
        let is_gone = self.paused.as_ref().is_none_or(|paused| paused["node"] == node);
        is_gone && self.held.is_empty() && self.down.iter().eq([node])
    }

    pub fn has_coordinator(&self) -> bool {
        !self.down.contains(COORDINATOR)
    }
}

/// Each node's assignment, from before an order.
pub type Assignments = BTreeMap<&'static str, Vec<u8>>;

impl World {
    /// Gives the file that appears when a command arrives at `VERB:POINT`.
    pub fn set_pauses(&self, place: &str, count: u8) -> PathBuf {
        let (verb, point) = place.split_once(':').unwrap();
        let files = (0..count).map(|_| self.bed.fault(&["pause", verb, point]).stdout);
        Vec::from_iter(files)[0].trim().into()
    }

    /// Lets the work run until its `nth` arrival at the pause, or to its end.
    pub fn await_pause(&mut self, arrival: &PathBuf, nth: u8) -> bool {
        let mut watch = self.bed.drover_command(&["watch"]);
        let mut watch = watch.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let mut passed = 0;
        self.trouble.paused = eventually("a pause, or the end of the work", || {
            if let Ok(text) = fs::read_to_string(arrival) {
                passed += 1;
                if passed == nth {
                    return Some(serde_json::from_str(&text).ok());
                }
                fs::remove_file(arrival).unwrap();
            }
            watch.try_wait().unwrap().map(|_| None)
        });
        _ = watch.kill();
        watch.wait().unwrap();
        self.trouble.paused.is_some()
    }

    pub fn hold(&mut self, vm: u8) -> bool {
        let vmid = self.oracle.scene.vmid_of(vm).filter(|_| self.is_at_rest());
        let held = vmid.filter(|it| {
            self.bed.sandbox("fault", &["hold", "vm", &it.to_string()]).code == Some(0)
        });
        self.trouble.held.extend(held);
        held.is_some()
    }

    pub fn wait(&mut self) -> bool {
        let waits = self.trouble.lets_work_end() && !self.busy.is_empty();
        if waits {
            self.drover("watch");
        }
        waits
    }

    /// The node of the paused command, or else of the first VM.
    pub fn stricken_node(&self) -> String {
        let paused = self.trouble.paused.as_ref().map(|paused| text(paused, "node"));
        let first = self.oracle.scene.fleet().next().map(|(_, config)| config.node.as_str());
        paused.or(first).unwrap_or(NODES[0]).to_owned()
    }

    fn stop(&mut self, who: &str) -> bool {
        let was_up = self.trouble.down.insert(who.to_owned());
        if was_up {
            self.bed.sandbox("kill", &[who]).ok();
        }
        was_up
    }

    /// What comes back from a fault may take up any VM's work again.
    fn stir(&mut self) {
        self.busy.extend(self.oracle.scene.configs.keys());
        self.oracle.doubt_promises();
    }

    pub fn kill(&mut self, victim: Victim) -> bool {
        let node = self.stricken_node();
        let pid = |key: &str| u32::try_from(self.trouble.paused.as_ref()?[key].as_u64()?).ok();
        let killed = match victim {
            _ if self.busy.is_empty() && victim == Victim::Coordinator => false,
            Victim::Qm => pid("qm").is_some_and(|pid| self.bed.kill(pid)),
            Victim::Worker => pid("worker").is_some_and(|pid| self.bed.kill(pid)),
            Victim::Agent => self.stop(&node),
            Victim::Coordinator => self.stop(COORDINATOR),
            Victim::Node => {
                self.bed.fault(&["node-down", "--node", &node]);
                self.trouble.held.clear();
                self.vacated.clone_from(&node);
                self.trouble.down.insert(node);
                true
            }
            Victim::Power => {
                self.bed.power_cut(&node);
                self.trouble.held.clear();
                self.trouble.down.insert(node);
                true
            }
        };
        if killed {
            // The paused command no longer keeps its VM's driver waiting.
            self.trouble.paused.iter_mut().for_each(|paused| paused["killed"] = true.into());
            self.stir();
        }
        killed
    }

    pub fn lose_journal(&mut self, loss: Loss) -> bool {
        let node = self.stricken_node();
        self.stop(&node);
        for file in self.bed.journals(&node) {
            if loss == Loss::Emptied { fs::write(file, "") } else { fs::remove_file(file) }
                .unwrap();
        }
        if loss == Loss::Everything {
            _ = fs::remove_file(self.bed.on(&node, "var/lib/drover-agent/journal/assignment.json"));
        }
        self.stir();
        true
    }

    pub fn backup(&mut self) -> bool {
        self.trouble.has_coordinator()
            && self.drover(&format!("backup saved --force {STORE}")).ok().code.is_some()
    }

    pub fn restore(&mut self) -> Taken {
        if !self.bed.path("saved").exists() {
            return Ok(false);
        }
        let (was_at_rest, before) = (self.is_at_rest(), self.assignments());
        if was_at_rest {
            // An apply that only amends ends before the node has heard of it.
            rest::connected(&self.bed);
            self.come_to_rest()?;
        }
        self.stop(COORDINATOR);
        fs::remove_dir_all(self.bed.dir().join(COORDINATOR)).unwrap();
        self.drover(&format!("restore saved {STORE}")).ok();
        self.oracle.restore();
        self.oracle.expire(|vmid| !self.busy.contains(&vmid));
        self.cancelled.clear();
        self.stir();
        self.start(&[COORDINATOR.to_owned()]);
        if self.trouble.is_over() {
            self.settle()?
        } else {
            self.expire_where_heard(&before)?
        }
        Ok(true)
    }

    pub fn elapse(&mut self) -> Taken {
        if !self.is_at_rest() || *IN_PROSE {
            return Ok(false);
        }
        let before = self.oracle.erased;
        self.oracle.expiries.hours += ELAPSE_HOURS;
        self.stir();
        self.bed.let_hours_pass(ELAPSE_HOURS);
        self.settle()?;
        *self.counts.entry("fingerprints erased at expiry".to_owned()).or_default() +=
            self.oracle.erased - before;
        Ok(true)
    }

    fn start(&mut self, whom: &[String]) {
        for who in whom {
            self.bed.sandbox("start", &[who]).ok();
            self.trouble.down.remove(who);
        }
        let wanted = NODES.iter().filter(|node| !self.trouble.down.contains(**node)).count();
        eventually("the agents connect", || {
            // Each look costs as much as a step, so they are far apart.
            sleep(10 * POLL);
            (rest::connected(&self.bed).len() >= wanted).then_some(())
        });
    }

    pub fn resume(&mut self) -> Taken {
        if self.is_at_rest() {
            return Ok(false);
        }
        let down = Vec::from_iter(self.trouble.down.iter().cloned());
        if !down.is_empty() {
            self.start(&down);
        }
        if !self.trouble.is_over() {
            self.bed.fault(&["clear"]);
        }
        self.trouble = Trouble::default();
        self.settle().map(|()| true)
    }

    pub fn settle(&mut self) -> Result<(), Breach> {
        let watched = self.drover("watch");
        assert!(watched.code.is_some(), "the work never ended:\n{}", watched.stderr);
        self.come_to_rest()
    }

    /// Waits for a migrated VM's new agent, if drover still has the VM on record.
    pub fn await_handover(&mut self, vmid: u32) -> Result<(), Breach> {
        let (began, node) = (Instant::now(), self.oracle.scene.configs[&vmid].node.clone());
        loop {
            sleep(10 * POLL + began.elapsed() / 2);
            if self.bed.status().iter().all(|vm| vm.vmid != vmid || vm.node == node) {
                rest::connected(&self.bed);
                return self.settle();
            }
            if began.elapsed() > 5 * DELIVERY {
                return Ok(());
            }
        }
    }

    pub fn assignments(&self) -> Assignments {
        NODES.map(|node| (node, rest::assignment(&self.bed, node))).into()
    }

    /// Whether drover can do nothing to the VM, and has begun nothing that erases, until `resume`.
    fn is_pinned(&self, vmid: u32) -> bool {
        let running = Running::all(&self.bed);
        let paused = self.trouble.paused.as_ref().filter(|paused| paused["killed"].is_null());
        let holds_it =
            |it: &Running| paused.is_some_and(|paused| paused["qm"] == it.pid) && it.concerns(vmid);
        !running.iter().any(Running::may_erase)
            && (self.trouble.held.contains(&vmid) || running.iter().any(holds_it))
    }

    /// Whether the administrator can change the VM without racing drover, which nothing could guard.
    pub fn is_still(&self, vmid: u32) -> bool {
        let node = self.oracle.scene.configs.get(&vmid).map(|config| &config.node);
        let unattended = node.is_some_and(|node| self.trouble.down.contains(node));
        !self.busy.contains(&vmid)
            || self.is_pinned(vmid)
            || unattended && Running::all(&self.bed).is_empty()
    }

    /// Ends void consent before the work does, for each pinned VM whose agent has surely heard.
    pub fn expire_where_heard(&mut self, before: &Assignments) -> Result<(), Breach> {
        for vmid in self.oracle.fading() {
            let Some(node) = self.oracle.scene.configs.get(&vmid).map(|it| it.node.clone()) else {
                continue;
            };
            if self.trouble.down.contains(&node) || !self.is_pinned(vmid) {
                continue;
            }
            let (began, told) =
                (Instant::now(), || rest::assignment(&self.bed, &node) != before[node.as_str()]);
            while !told() && began.elapsed() < DELIVERY {
                sleep(POLL);
            }
            if told() && rest::connected(&self.bed).contains(&node) && self.is_pinned(vmid) {
                self.look()?;
                self.oracle.expire(|other| other == vmid);
                self.count("consents ended in the middle of their work");
            }
        }
        Ok(())
    }
}
