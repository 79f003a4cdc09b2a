//! `.rrd`: the capacity and state that each node reports to the cluster.

use std::collections::BTreeMap;

use anyhow::Result;

use super::cfs;
use super::storage::Storage;
use crate::faults::{self, Health};
use crate::node::Node;
use crate::units::{GIB, MIB};
use crate::{files, guest};

/// An entry that is no longer reported stays this long, with its old time.
const LINGER_SECONDS: u64 = 300;

/// One cluster's entries, each with the time it was last reported.
#[derive(Default)]
pub struct Report(BTreeMap<String, (u64, String)>);

/// Asks the daemon for a fresh report.
pub fn request_refresh(node: &Node) {
    let _ = std::fs::write(node.common("pve/.refresh"), "");
}

impl Report {
    pub fn publish(&mut self, cluster: &Node) -> Result<()> {
        let now = files::now();
        self.0.retain(|_, (time, _)| now.saturating_sub(*time) < LINGER_SECONDS);
        for node in cluster.members().into_iter().filter(|node| !node.is_offline()) {
            self.0.extend(entries(&node, now).into_iter().map(|(key, line)| (key, (now, line))));
        }
        let lines = self.0.iter().map(|(key, (_, values))| format!("{key}:{values}\n"));
        files::replace(&cfs::path(cluster, ".rrd"), lines.collect::<String>())
    }
}

fn entries(node: &Node, now: u64) -> Vec<(String, String)> {
    let (node_key, storage_key, vm_key, node_tail, vm_tail) = match node.is_pve9() {
        true => {
            ("pve-node-9.0", "pve-storage-9.0", "pve-vm-9.0", ":U:0:0:0:0:0:0", ":U:U:U:U:U:U:U")
        }
        false => ("pve2-node", "pve2-storage", "pve2.3-vm", "", ""),
    };
    let spec = &node.spec;
    let mut entries = Vec::new();
    for storage in Storage::enabled(node) {
        if matches!(faults::health(node, storage.id()), Health::Ok | Health::Full) {
            let key = format!("{storage_key}/{}/{}", spec.name, storage.id());
            entries
                .push((key, format!("{now}:{}:{}", storage.total_bytes(), storage.used_bytes())));
        }
    }
    let mut used_memory = GIB;
    for vmid in cfs::local_vmids(node) {
        let Some(config) = cfs::peek(node, vmid) else { continue };
        let name = config.get("name").map_or(format!("VM {vmid}"), str::to_owned);
        let memory = config.memory_mib().saturating_mul(MIB);
        let (uptime, status, cpu, used) = match guest::pid(node, vmid) {
            Some(_) => {
                used_memory = used_memory.saturating_add(memory);
                (guest::uptime(node, vmid), "running", "0", memory.to_string())
            }
            None => (0, "stopped", "U", "U".to_owned()),
        };
        let (template, cpus, disk) =
            (u8::from(config.flag("template")), config.cpus(), config.boot_disk_bytes());
        entries.push((
            format!("{vm_key}/{vmid}"),
            format!(
                "{uptime}:{name}:{status}:{template}:{now}:{cpus}:{cpu}:{memory}:{used}:{disk}:0:U:U:U:U{vm_tail}"
            ),
        ));
    }
    let (cores, memory, disk) = (spec.cores, spec.memory_bytes, spec.storage_bytes);
    let used = used_memory.min(memory);
    entries.push((
        format!("{node_key}/{}", spec.name),
        format!("3600::{now}:0.00:{cores}:0:0:{memory}:{used}:0:0:{disk}:0:0:0{node_tail}"),
    ));
    entries
}
