//! What is really on the nodes of cluster `main`, read without drover.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::Bed;

const STORAGES: [&str; 5] = ["local", "local-lvm", "local-zfs", "thick", "nfs"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Guest {
    pub node: String,
    /// The whole config file.
    pub text: String,
}

impl Guest {
    /// Its current settings, without description and sections.
    pub fn values(&self) -> BTreeMap<&str, &str> {
        let current = self.text.lines().take_while(|line| !line.starts_with('['));
        current
            .filter(|line| !line.starts_with('#'))
            .filter_map(|line| line.split_once(": "))
            .collect()
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.values().get(key).copied()
    }

    /// The volume of a drive.
    #[track_caller]
    pub fn volume(&self, key: &str) -> &str {
        self.get(key)
            .unwrap_or_else(|| panic!("no {key} in\n{}", self.text))
            .split(',')
            .next()
            .unwrap()
    }
}

fn names_in(dir: &Path) -> Vec<String> {
    let mut names: Vec<String> = fs::read_dir(dir)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

impl Bed {
    pub fn nodes(&self) -> Vec<String> {
        names_in(&self.on("pve1", "etc/pve/nodes"))
    }

    pub fn config_path(&self, node: &str, vmid: u32) -> PathBuf {
        self.on(node, format!("etc/pve/nodes/{node}/qemu-server/{vmid}.conf"))
    }

    /// Puts a VM or template in place by hand, and waits until the cluster lists it.
    pub fn place(&self, node: &str, vmid: u32, config: impl AsRef<[u8]>) {
        fs::write(self.config_path(node, vmid), config).unwrap();
        let list = self.on(node, "etc/pve/.vmlist");
        crate::eventually("the VM in .vmlist", || {
            fs::read_to_string(&list).ok()?.contains(&format!("\"{vmid}\"")).then_some(())
        });
    }

    pub fn guests(&self) -> BTreeMap<u32, Guest> {
        let mut guests = BTreeMap::new();
        for node in self.nodes() {
            let names = names_in(self.config_path(&node, 0).parent().unwrap());
            for vmid in names.iter().filter_map(|name| name.strip_suffix(".conf")?.parse().ok()) {
                let text = fs::read(self.config_path(&node, vmid))
                    .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
                guests.extend(text.map(|text| (vmid, Guest { node: node.clone(), text })));
            }
        }
        guests
    }

    #[track_caller]
    pub fn guest(&self, vmid: u32) -> Guest {
        self.guests().remove(&vmid).unwrap_or_else(|| panic!("there is no VM {vmid}"))
    }

    /// Changes whenever the VM is started anew.
    pub fn process_of(&self, vmid: u32) -> Option<u32> {
        let node = self.guests().remove(&vmid)?.node;
        let running = self.qm(&node, &["status", &vmid.to_string()]).stdout.contains("running");
        fs::read_to_string(self.on(&node, format!("var/run/qemu-server/{vmid}.pid")))
            .ok()?
            .trim()
            .parse()
            .ok()
            .filter(|_| running)
    }

    /// The guests that have a process on a node that does not have their config.
    pub fn strays(&self) -> Vec<(String, u32)> {
        let stray = |(_, title): (u32, String)| {
            let pid_file = title.split('\0').skip_while(|word| *word != "-pidfile").nth(1)?;
            let (root, name) = pid_file.split_once("/var/run/qemu-server/")?;
            let (node, vmid) = (root.rsplit('/').next()?, name.strip_suffix(".pid")?.parse().ok()?);
            (!self.config_path(node, vmid).exists()).then(|| (node.to_owned(), vmid))
        };
        self.processes().into_iter().filter_map(stray).collect()
    }

    /// As a live migration leaves a guest until its last step.
    pub fn is_paused(&self, node: &str, vmid: u32) -> bool {
        let state = fs::read_to_string(self.on(node, format!("var/run/qemu-server/{vmid}.state")));
        state.is_ok_and(|state| state != "running") && self.process_of(vmid).is_some()
    }

    /// How often a guest has been started, other than by a live migration.
    pub fn boots(&self, vmid: u32) -> usize {
        let log = fs::read_to_string(self.dir().join("logs/guests.log")).unwrap_or_default();
        log.lines().filter(|line| line.starts_with(&format!("boot {vmid} "))).count()
    }

    /// The real file behind a volume.
    #[track_caller]
    pub fn volume_path(&self, node: &str, volume: &str) -> PathBuf {
        self.sandbox("run", &[node, "pvesm", "path", volume]).ok().stdout.trim().into()
    }

    /// Writes text at the start of a raw volume, by which a test knows the volume again.
    #[track_caller]
    pub fn label(&self, node: &str, volume: &str, text: &str) {
        let file = fs::File::options().write(true).open(self.volume_path(node, volume)).unwrap();
        file.write_all_at(format!("{text}\0").as_bytes(), 0).unwrap();
    }

    /// What `label` wrote; empty for a blank volume.
    #[track_caller]
    pub fn label_of(&self, node: &str, volume: &str) -> String {
        let mut start = [0; 128];
        let file = fs::File::open(self.volume_path(node, volume)).unwrap();
        file.read_exact_at(&mut start, 0).unwrap();
        String::from_utf8_lossy(start.split(|byte| *byte == 0).next().unwrap()).into_owned()
    }

    /// Each guest's volume with its node; those on shared storage once, under `pve1`.
    pub fn volumes(&self) -> BTreeSet<(String, String)> {
        let mut volumes = BTreeSet::new();
        for node in self.nodes() {
            for storage in STORAGES.iter().filter(|storage| **storage != "nfs" || node == "pve1") {
                let list = self.sandbox("run", &[&node, "pvesm", "list", storage]).ok().stdout;
                let rows = list
                    .lines()
                    .map(|line| line.split_whitespace().collect::<Vec<_>>())
                    .filter(|row| row.get(2) == Some(&"images"));
                volumes.extend(rows.map(|row| (node.clone(), row[0].to_owned())));
            }
        }
        volumes
    }

    /// Locked configs, and volumes that no config on their node names.
    pub fn leftovers(&self) -> Vec<String> {
        let guests = self.guests();
        let locks = guests
            .iter()
            .filter_map(|(vmid, guest)| Some(format!("{vmid} has lock {}", guest.get("lock")?)));
        let is_named = |(node, volume): &(String, String)| {
            let (storage, name) =
                (volume.split(':').next().unwrap(), volume.rsplit([':', '/']).next().unwrap());
            let names = |line: &str| {
                line.contains(&format!(" {storage}:"))
                    && line.split(',').next().unwrap().ends_with(name)
            };
            guests.values().any(|guest| {
                (guest.node == *node || storage == "nfs") && guest.text.lines().any(names)
            })
        };
        let orphans = self.volumes().into_iter().filter(|volume| !is_named(volume));
        locks
            .chain(orphans.map(|(node, volume)| format!("{volume} on {node} is an orphan")))
            .collect()
    }

    /// The logs of all tasks of one type, such as `qmcreate`, each with its UPID.
    pub fn tasks(&self, kind: &str) -> Vec<(String, String)> {
        let mut tasks = Vec::new();
        for node in self.nodes() {
            for folder in
                (0..16).map(|digit| self.on(&node, format!("var/log/pve/tasks/{digit:X}")))
            {
                let names = names_in(&folder)
                    .into_iter()
                    .filter(|name| name.contains(&format!(":{kind}:")));
                tasks
                    .extend(names.map(|name| {
                        (name.clone(), fs::read_to_string(folder.join(name)).unwrap())
                    }));
            }
        }
        tasks
    }

    /// Every command run on a node so far: `argv`, `pid` and `preloaded`.
    pub fn calls(&self, node: &str) -> Vec<serde_json::Value> {
        let text = fs::read_to_string(self.on(node, "var/log/calls.jsonl")).unwrap_or_default();
        text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }
}
