//! One sandbox, taken through a sequence and judged after each step.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::time::{Duration, Instant};

use drover_e2e::{Bed, Ran};

use crate::file::Desk;
use crate::oracle::{Breach, Maker, Oracle, Rule};
use crate::plan::IN_PROSE;
use crate::scene::{NODES, Print, Scene};
use crate::step::{Step, kind_of};
use crate::trouble::Trouble;
use crate::{furnish, rest};

/// How long a VM may still show as Ready after it has lost its boot disk.
const NOTICE: Duration = Duration::from_secs(20);

pub type Counts = BTreeMap<String, u64>;
/// Whether the step applied to the state it found.
pub type Taken = Result<bool, Breach>;

pub struct World {
    pub bed: Bed,
    /// The first three numbers of the guests' loopback subnet.
    pub net: String,
    pub desk: Desk,
    pub oracle: Oracle,
    pub trouble: Trouble,
    /// The VMs that drover may be at work on. Empty at rest.
    pub busy: BTreeSet<u32>,
    /// The VMs whose latest order was a `cancel`.
    pub cancelled: BTreeSet<u32>,
    /// The VMs that the last command left ready or stopped.
    pub succeeded: BTreeSet<u32>,
    /// The VMs that an administrator's step left with no boot disk.
    pub unbooted: BTreeSet<u32>,
    /// The node that was last drained or killed.
    pub vacated: String,
    pub counts: Counts,
    /// What was run and what it said, for the report of a failure.
    pub diary: Vec<String>,
}

impl World {
    pub fn new() -> Self {
        let mut world = Self {
            bed: furnish::bed(),
            net: furnish::subnet(),
            desk: Desk::new(),
            oracle: Oracle::default(),
            trouble: Trouble::default(),
            busy: BTreeSet::new(),
            cancelled: BTreeSet::new(),
            succeeded: BTreeSet::new(),
            unbooted: BTreeSet::new(),
            vacated: NODES[1].to_owned(),
            counts: Counts::new(),
            diary: Vec::new(),
        };
        world.look().unwrap();
        world.stamp(Maker::Admin, |_| true);
        world
    }

    pub fn take(&mut self, line: &str) -> Result<(), Breach> {
        self.diary.push(format!("> {line}"));
        let taken = match Step::read(line) {
            Step::Edit(edit) => self.desk.edit(&edit),
            Step::Drover(order) => self.order(&order)?,
            Step::Admin { vm, chore } => self.chore(vm, &chore)?,
            Step::Hold { vm } => self.hold(vm),
            Step::Kill { victim } => self.kill(victim),
            Step::LoseJournal { loss } => self.lose_journal(loss),
            Step::Backup => self.backup(),
            Step::Restore => self.restore()?,
            Step::Wait => self.wait(),
            Step::Elapse => self.elapse()?,
            Step::Resume => self.resume()?,
        };
        self.count(&if taken {
            format!("step: {}", kind_of(line))
        } else {
            "step: did not apply".to_owned()
        });
        self.look()?;
        if taken && self.is_at_rest() {
            self.check_boot_disks().and(self.check_processes())
        } else {
            Ok(())
        }
    }

    pub fn count(&mut self, what: &str) {
        *self.counts.entry(what.to_owned()).or_default() += 1;
    }

    pub fn is_at_rest(&self) -> bool {
        self.busy.is_empty() && self.trouble.is_over()
    }

    pub fn look(&mut self) -> Result<(), Breach> {
        self.look_forgiving(&BTreeSet::new())
    }

    pub fn look_forgiving(&mut self, erased: &BTreeSet<Print>) -> Result<(), Breach> {
        self.oracle.judge(Scene::of(&self.bed), erased)
    }

    /// Writes a fingerprint to each chosen volume of the last scene that has none.
    pub fn stamp(&mut self, maker: Maker, chosen: impl Fn(&crate::scene::Volume) -> bool) {
        for (index, volume) in self.oracle.scene.volumes.clone().iter().enumerate() {
            let known = volume.print.is_some_and(|print| self.oracle.records.contains_key(&print));
            if !known && chosen(volume) && self.oracle.is_finished(volume) {
                volume.stamp(self.oracle.enrol(index, maker));
                self.count("fingerprints written");
            }
        }
        // The heads in the scene are those from before the stamps.
        let stamped = Scene::of(&self.bed);
        for volume in &mut self.oracle.scene.volumes {
            if let Some(now) = volume.print.and_then(|print| stamped.holding(print)) {
                volume.head.clone_from(&now.head);
            }
        }
    }

    /// Called when the coordinator knows of no work. The agents may still have some.
    pub fn come_to_rest(&mut self) -> Result<(), Breach> {
        if !rest::await_idle(&self.bed) {
            self.count("times that an agent did not come to rest");
            return self.look();
        }
        self.look()?;
        self.busy.clear();
        self.oracle.expire(|_| true);
        self.stamp(Maker::Drover, |_| true);
        self.oracle.keep_promises();
        Ok(())
    }

    pub fn drover(&mut self, line: &str) -> Ran {
        let ran = self.bed.drover(&Vec::from_iter(line.split_whitespace()));
        self.diary.push(format!("  drover {line}: exit {}", ran.code.unwrap_or(-1)));
        ran
    }

    fn check_processes(&self) -> Result<(), Breach> {
        let began = Instant::now();
        while let Some((node, vmid)) = self.bed.strays().pop() {
            if began.elapsed() > NOTICE {
                let message = format!("VM {vmid} runs on {node}, which does not have its config");
                return Err(Breach { rule: Rule::Stray, subject: "VM".into(), message });
            }
            std::thread::sleep(Duration::from_millis(200));
        }
        Ok(())
    }

    fn check_boot_disks(&mut self) -> Result<(), Breach> {
        let began = Instant::now();
        loop {
            let mut suspects = self.oracle.scene.unbootable();
            self.unbooted.retain(|vmid| suspects.contains(vmid));
            // Release 0.2.0 never notices an administrator's detach, which would hide its other faults.
            suspects.retain(|vmid| !(*IN_PROSE && self.unbooted.contains(vmid)));
            if suspects.is_empty() {
                return Ok(());
            }
            let vms = self.bed.status();
            let Some(vm) = vms.iter().find(|vm| vm.phase == "Ready" && suspects.contains(&vm.vmid))
            else {
                return Ok(());
            };
            if began.elapsed() > NOTICE {
                let message = format!("VM {} is Ready, and has no boot disk", vm.vmid);
                return Err(Breach { rule: Rule::Unbootable, subject: "VM".into(), message });
            }
            std::thread::sleep(Duration::from_millis(200) + began.elapsed() / 2);
            self.look()?;
        }
    }

    /// The diary, then the fleet's configs and the commands that changed a node.
    pub fn evidence(&self) -> String {
        let mut lines = self.diary.clone();
        for (vmid, config) in self.oracle.scene.fleet() {
            let text =
                fs::read_to_string(self.bed.config_path(&config.node, vmid)).unwrap_or_default();
            lines.push(format!("--- VM {vmid} on {}\n{text}", config.node));
        }
        for node in self.bed.nodes() {
            lines.push(format!("--- commands on {node}"));
            let calls = self.bed.calls(&node).into_iter().map(|call| {
                let words =
                    call["argv"].as_array().unwrap().iter().filter_map(|word| word.as_str());
                Vec::from_iter(words).join(" ").replace('\n', " ")
            });
            lines.extend(
                calls.filter(|call| call.starts_with("qm") || call.starts_with("pvesm free")),
            );
        }
        lines.join("\n")
    }
}
