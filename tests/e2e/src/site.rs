//! A cluster with other people's VMs on it, and the means to crash what runs there.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use std::time::{Duration, Instant};

use crate::{Bed, Guest, Picture, Ran, Vm, eventually};

/// What a guest has written to its data disk.
pub const KEPT_DATA: &[u8] = b"the only copy of the accounts";

/// How long work that no status shows, such as removing a scratch VM, may go on.
const AFTERMATH: Duration = Duration::from_secs(30);

/// Everything about a VM that drover must leave as it is.
#[derive(Debug, PartialEq)]
struct Bystander {
    guest: Guest,
    disks: Vec<Option<Vec<u8>>>,
    process: Option<u32>,
}

pub struct Site {
    bed: Bed,
    bystanders: BTreeMap<u32, Bystander>,
    /// Nodes whose bystanders a power cut has stopped.
    rebooted: BTreeSet<String>,
}

impl std::ops::Deref for Site {
    type Target = Bed;

    fn deref(&self) -> &Bed {
        &self.bed
    }
}

impl Site {
    /// Has the images `a.qcow2` and `b.qcow2`, the pool `lab`, and on `pve1` the running VM 700.
    pub fn up(nodes: u8, preloaded: bool) -> Self {
        let nodes = nodes.to_string();
        let mut options = vec!["--nodes", &nodes, "--lock-timeout", "200ms"];
        options.extend((!preloaded).then_some("--plain-qm"));
        let mut site =
            Self { bed: Bed::up(&options), bystanders: BTreeMap::new(), rebooted: BTreeSet::new() };
        site.image("a.qcow2", 256);
        site.image("b.qcow2", 256);
        site.sandbox("run", &["pve1", "pvesh", "create", "/pools", "--poolid", "lab"]).ok();
        site.qm("pve1", &["create", "700", "--name", "mail", "--scsi0", "local-lvm:1"]).ok();
        site.write_to_disk(700, "scsi0", b"someone's mail");
        site.qm("pve1", &["start", "700"]).ok();
        site.add_bystander(700);
        site
    }

    /// Makes a template on `pve1`, whose disk holds `b.qcow2`.
    pub fn template(&mut self, vmid: u32, storage: &str, more: &[&str]) {
        let (id, image) = (vmid.to_string(), self.path("b.qcow2"));
        let disk = format!("{storage}:0,import-from={}", image.display());
        let create = ["create", &id, "--name", "golden", "--scsi0", &disk];
        self.qm("pve1", &[&create, more].concat()).ok();
        self.qm("pve1", &["template", &id]).ok();
        self.add_bystander(vmid);
    }

    pub fn write_to_disk(&self, vmid: u32, key: &str, bytes: &[u8]) {
        let guest = self.guest(vmid);
        self.write_to_volume(&guest.node, guest.volume(key), bytes);
    }

    /// Each VM that has a disk named `data`, with that disk's key.
    pub fn data_disks(&self) -> Vec<(u32, String)> {
        let disk = |(vmid, guest): (u32, Guest)| {
            let values = guest.values();
            let (key, _) = values.iter().find(|(_, value)| value.contains("serial=data"))?;
            Some((vmid, (*key).to_owned()))
        };
        self.guests().into_iter().filter_map(disk).collect()
    }

    #[track_caller]
    pub fn assert_data_kept(&self, disks: &[(u32, String)]) {
        for (vmid, key) in disks {
            let guest = self.guest(*vmid);
            let head = self.disk_head(&guest.node, guest.volume(key)).unwrap_or_default();
            assert!(head.starts_with(KEPT_DATA), "{key} of VM {vmid} has lost its data");
        }
    }

    fn describe(&self, vmid: u32) -> Bystander {
        let guest = self.guest(vmid);
        let keys = guest.values().into_iter().filter(|(_, value)| value.contains("-disk-"));
        let disks = keys.map(|(key, _)| self.disk_head(&guest.node, guest.volume(key))).collect();
        Bystander { disks, process: self.process_of(vmid), guest }
    }

    pub fn add_bystander(&mut self, vmid: u32) {
        self.bystanders.insert(vmid, self.describe(vmid));
    }

    pub fn is_bystander(&self, vmid: u32) -> bool {
        self.bystanders.contains_key(&vmid)
    }

    /// The outcome of a run with no fault in it, once no lock, orphan or scratch VM is left.
    #[track_caller]
    pub fn picture_at_rest(&self) -> Picture {
        let vms = self.settle();
        let belongs = |(vmid, guest): (&u32, &Guest)| {
            !(guest.text.contains(" id=") || guest.get("lock").is_some())
                || guest.get("template").is_some()
                || vms.iter().any(|vm| vm.vmid == *vmid || vm.phase == "Failed")
        };
        eventually("only the fleet", || self.guests().iter().all(belongs).then_some(()));
        assert_eq!(self.leftovers(), [""; 0]);
        Picture::of(self)
    }

    /// The nodes hold what `wanted` shows and nothing more, and no bystander has changed.
    #[track_caller]
    pub fn assert_looks_like(&self, wanted: &Picture) {
        let began = Instant::now();
        let differences = eventually("the nodes", || {
            let differences = Picture::of(self).differences(wanted);
            (differences.is_empty() || began.elapsed() > AFTERMATH).then_some(differences)
        });
        assert!(differences.is_empty(), "unlike a clean run:\n{}", differences.join("\n"));
        for (vmid, before) in &self.bystanders {
            let now = self.describe(*vmid);
            assert_eq!((&now.guest, now.process), (&before.guest, before.process), "VM {vmid}");
            assert!(now.disks == before.disks, "a disk of VM {vmid} has changed");
        }
    }

    /// Waits until no VM is being worked on.
    #[track_caller]
    pub fn settle(&self) -> Vec<Vm> {
        let at_rest =
            |vm: &Vm| matches!(vm.phase.as_str(), "Ready" | "Stopped" | "Failed" | "Missing");
        eventually("the end of all work", || {
            Some(self.status()).filter(|vms| vms.iter().all(at_rest))
        })
    }

    /// Starts whatever is down, agents with `DROVER_CRASH_AT` if given, and waits for them to connect.
    pub fn revive(&self, crash_at: Option<&str>) {
        let environment = crash_at.map(|point| ("DROVER_CRASH_AT", point));
        Ran::of(self.sandbox_command("up", &[]).envs(environment)).ok();
    }

    /// Ends everything on a node, and loses what its agent had not synced. The agent stays down.
    pub fn cut_power(&mut self, node: &str) {
        self.rebooted.insert(node.to_owned());
        self.bed.power_cut(node);
    }

    /// Starts the bystanders that ran before a power cut, as `onboot` would.
    pub fn restart_bystanders(&mut self, node: &str) {
        if !self.rebooted.remove(node) {
            return;
        }
        let ran = |(_, it): &(&u32, &Bystander)| it.process.is_some() && it.guest.node == node;
        for vmid in Vec::from_iter(self.bystanders.iter().filter(ran).map(|(vmid, _)| *vmid)) {
            self.qm(node, &["start", &vmid.to_string()]).ok();
            let process = self.process_of(vmid);
            self.bystanders.entry(vmid).and_modify(|bystander| bystander.process = process);
        }
    }

    /// A field of `/proc/PID/stat`, as proc(5) counts them.
    pub fn stat(pid: u32, field: usize) -> Option<String> {
        let line = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        line.rsplit_once(") ")?.1.split(' ').nth(field - 3).map(str::to_owned)
    }
}
