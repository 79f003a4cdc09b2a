//! Faults drawn from a seed. The seed fixes which, and in what order; where each lands is a race.

use std::fs;
use std::time::{Duration, Instant};

use drover_e2e::{Site, Vm};
use drover_proto::Credentials;
use strum::VariantArray;

use crate::proxy::Proxy;

const NODES: [&str; 2] = ["pve1", "pve2"];
const STORAGES: [&str; 3] = ["local-lvm", "local-lvm", "nfs"];
/// Work that passes no point for this long is taken to be blocked, and the next fault comes.
const LULL: Duration = Duration::from_millis(300);
/// An operator who had to retry more often than this would call it stuck.
const MOST_ROUNDS: usize = 3;

#[derive(Clone, Copy, Debug, VariantArray)]
enum Fault {
    KillAgent,
    KillCoordinator,
    KillCommand,
    KillWorker,
    PowerCut,
    CutLink,
    HoldVm,
    HoldStorage,
    Rival,
    FullDisk,
    LoseQuorum,
}

/// SplitMix64.
struct Dice(u64);

impl Dice {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        usize::try_from((mixed ^ (mixed >> 31)) >> 33).unwrap() % limit
    }

    fn pick<T: Copy>(&mut self, from: &[T]) -> T {
        from[self.below(from.len())]
    }
}

pub struct Storm<'a> {
    pub site: Site,
    dice: Dice,
    links: Vec<Proxy>,
    /// What was done, for the report of a failure.
    pub story: &'a mut Vec<String>,
}

impl<'a> Storm<'a> {
    pub fn over(site: Site, seed: u64, story: &'a mut Vec<String>) -> Self {
        let link = |node: &&str| {
            site.sandbox("kill", &[node]).ok();
            let path = site.on(node, "var/lib/drover-agent/credentials.toml");
            let mut credentials = Credentials::load(&path).unwrap();
            let proxy = Proxy::to(credentials.addresses.remove(0));
            credentials.addresses = vec![proxy.address.clone()];
            credentials.save(&path).unwrap();
            proxy
        };
        let links = NODES.iter().map(link).collect();
        site.revive(None);
        Self { site, dice: Dice(seed), links, story }
    }

    /// Each fault lasts while up to two more strike. All are over when it returns.
    pub fn blow(&mut self, count: usize) {
        let mut lasting: Vec<(usize, Fault, usize, &str)> = Vec::new();
        for turn in 0..count {
            let points = self.dice.below(7);
            self.let_work(points);
            let (fault, node) = (self.dice.pick(Fault::VARIANTS), self.dice.below(NODES.len()));
            let storage = self.dice.pick(&STORAGES);
            let vmid = (701 + self.dice.below(5)).to_string();
            self.story.push(format!("{fault:?} ({}, {storage}, {vmid})", NODES[node]));
            self.inflict(fault, node, storage, &vmid);
            lasting.push((turn + self.dice.below(3), fault, node, storage));
            for (_, fault, node, storage) in lasting.extract_if(.., |(end, ..)| *end <= turn) {
                self.lift(fault, node, storage);
            }
        }
        self.let_work(3);
        self.site.fault(&["clear"]);
        self.links.iter().for_each(|link| link.set_cut(false));
        self.site.revive(None);
        NODES.iter().for_each(|node| self.site.restart_bystanders(node));
    }

    /// Counted in points passed, so that faults land inside the work on a machine of any speed.
    fn let_work(&self, points: usize) {
        let log = self.site.dir().join("logs/points.log");
        let passed = || fs::read_to_string(&log).unwrap().lines().count();
        let (goal, began) = (passed() + points, Instant::now());
        while passed() < goal && began.elapsed() < LULL {
            std::thread::sleep(Duration::from_millis(3));
        }
    }

    /// Killing what is dead, or taking what is held, fails; that is part of the draw.
    fn inflict(&mut self, fault: Fault, index: usize, storage: &str, vmid: &str) {
        let (site, node) = (&mut self.site, NODES[index]);
        let on_node = |args: &[&str]| site.sandbox("fault", &[args, &["--node", node]].concat());
        match fault {
            Fault::KillAgent => _ = site.sandbox("kill", &[node]),
            Fault::KillCoordinator => _ = site.sandbox("kill", &["coordinator"]),
            Fault::KillCommand | Fault::KillWorker => self.kill_task(fault),
            Fault::PowerCut => site.cut_power(node),
            Fault::CutLink => self.links[index].set_cut(true),
            Fault::HoldVm => _ = on_node(&["hold", "vm", vmid, "--for", "1s"]),
            Fault::HoldStorage => _ = on_node(&["hold", "storage", storage, "--for", "1s"]),
            Fault::FullDisk => _ = on_node(&["storage", storage, "full"]).ok(),
            Fault::LoseQuorum => _ = site.fault(&["quorum", "lost"]),
            Fault::Rival => {
                let create = ["create", vmid, "--name", "rival", "--scsi0", "local-lvm:1"];
                if site.qm(node, &create).code == Some(0) {
                    site.write_to_disk(vmid.parse().unwrap(), "scsi0", b"the rival's");
                    site.add_bystander(vmid.parse().unwrap());
                }
            }
        }
    }

    /// The first task to be seen at work, or the command that started it.
    fn kill_task(&self, fault: Fault) {
        let began = Instant::now();
        while began.elapsed() < LULL {
            let processes = self.site.processes();
            let workers = processes.iter().filter(|(_, title)| title.starts_with("task UPID:"));
            let mut victims = workers.filter_map(|(pid, _)| match fault {
                Fault::KillWorker => Some(*pid),
                _ => Site::stat(*pid, 4)?.parse().ok(),
            });
            if victims.any(|pid| self.site.kill(pid)) {
                return;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    fn lift(&self, fault: Fault, index: usize, storage: &str) {
        let (site, node) = (&self.site, NODES[index]);
        match fault {
            Fault::KillAgent | Fault::PowerCut => _ = site.sandbox("start", &[node]).ok(),
            Fault::KillCoordinator => _ = site.sandbox("start", &["coordinator"]).ok(),
            Fault::CutLink => self.links[index].set_cut(false),
            Fault::FullDisk => _ = site.fault(&["storage", storage, "ok", "--node", node]),
            Fault::LoseQuorum => _ = site.fault(&["quorum", "back"]),
            _ => {}
        }
    }

    /// What an operator does afterwards: retry what failed, start what a power cut stopped,
    /// and apply again if a rollout has halted.
    pub fn mend(&mut self, apply_again: impl Fn(&Site)) {
        for _ in 0..=MOST_ROUNDS {
            let mut vms = self.site.settle();
            let is_up = |vm: &Vm| self.site.process_of(vm.vmid).is_some();
            vms.retain(|vm| vm.phase != "Ready" || !is_up(vm));
            if vms.is_empty() {
                let status = self.site.drover(&["status"]);
                if !(status.stdout + &status.stderr).contains("halted at") {
                    return;
                }
                self.story.push("the rollout has halted".into());
                apply_again(&self.site);
            }
            for vm in &vms {
                self.story.push(format!("{} is {}: {:?}", vm.name, vm.phase, vm.message));
                if vm.phase != "Failed" {
                    self.site.qm(&vm.node, &["start", &vm.vmid.to_string()]);
                    self.site.await_vm(&vm.name, |vm| vm.phase != "Stopped");
                }
            }
            if vms.iter().any(|vm| vm.phase == "Failed") {
                self.site.drover(&["retry", "f", "--yes", "--detach"]).ok();
            }
        }
        panic!("still not well after {MOST_ROUNDS} retries");
    }
}
