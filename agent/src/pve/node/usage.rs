//! Sizes and use of nodes and storages, from what pvestatd publishes or `pvesm status` prints.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::Node;

/// pvestatd writes every 10 s, but an entry lingers for minutes after its storage has gone.
const FRESH_SECONDS: u64 = 45;
/// Each round reports the node and then its storages, so one that is this far behind has missed a round.
const MISSED_ROUND_SECONDS: u64 = 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Space {
    pub total: u64,
    pub used: u64,
}

/// pvestatd leaves out how much of a file system is available, which reserves and neighbours reduce.
#[derive(Clone, Copy, Debug)]
pub struct FileSystem {
    total: u64,
    available: u64,
}

impl FileSystem {
    pub fn of(folder: &Path) -> Option<Self> {
        let facts = nix::sys::statvfs::statvfs(folder).ok()?;
        let bytes = |blocks: u64| blocks.saturating_mul(facts.fragment_size());
        Some(Self { total: bytes(facts.blocks()), available: bytes(facts.blocks_available()) })
    }

    /// `None` if Proxmox has measured something else, as when a plugin's folder is only a mount point.
    pub fn available_of(self, measured: Space) -> Option<u64> {
        (self.total.abs_diff(measured.total) <= measured.total / 100).then_some(self.available)
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub cores: Option<u32>,
    pub memory: Option<u64>,
    pub storages: BTreeMap<String, Space>,
    /// Of the whole cluster, containers too.
    pub running: BTreeSet<u32>,
}

impl Node {
    pub fn usage(&self) -> Usage {
        let now = u64::try_from(drover_proto::now_ms() / 1000).unwrap_or_default();
        parse_rrd(&self.read("/etc/pve/.rrd").ok().flatten().unwrap_or_default(), &self.name, now)
    }
}

fn parse_rrd(text: &str, node: &str, now: u64) -> Usage {
    let (mut usage, mut node_time, mut storages) = (Usage::default(), 0, Vec::new());
    for line in text.lines() {
        let fields: Vec<&str> = line.trim_end_matches('\0').split(':').collect();
        let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
        let fresh = |index| number(index).is_some_and(|time| now.abs_diff(time) <= FRESH_SECONDS);
        match fields.first().unwrap_or(&"").split('/').collect::<Vec<_>>()[..] {
            [kind, name] if kind.contains("-node") && name == node && fresh(3) => {
                usage.cores = number(5).and_then(|cores| cores.try_into().ok());
                usage.memory = number(8);
                node_time = number(3).unwrap_or_default();
            }
            [kind, name, storage] if kind.contains("-storage") && name == node && fresh(1) => {
                let (Some(total), Some(used)) = (number(2), number(3)) else { continue };
                storages.push((number(1).unwrap_or_default(), storage, Space { total, used }));
            }
            [kind, vmid]
                if kind.contains("-vm") && fields.get(3) == Some(&"running") && fresh(5) =>
            {
                usage.running.extend(vmid.parse::<u32>());
            }
            _ => {}
        }
    }
    storages.retain(|(time, ..)| node_time.saturating_sub(*time) <= MISSED_ROUND_SECONDS);
    usage.storages = storages.into_iter().map(|(_, id, space)| (id.to_owned(), space)).collect();
    usage
}

/// The active storages in the output of `pvesm status`.
pub fn parse_status(text: &str) -> BTreeMap<String, Space> {
    let row = |line: &str| {
        let [name, _, "active", total, used, ..] = line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let bytes = |kib: &str| kib.parse::<u64>().ok()?.checked_mul(1024);
        Some((name.to_owned(), Space { total: bytes(total)?, used: bytes(used)? }))
    };
    text.lines().filter_map(row).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_versions_keys_count_while_they_are_fresh() {
        let text = "pve2-node/a:9:c:1000:0.1:32:0.0:0.0:4096:1\npve-node-9.0/b:9::1000:0.1:8:0:0:1:1\n\
                    pve-storage-9.0/a/new:995:100:40\npve2-storage/a/old:700:100:40\npve2-storage/b/far:999:1:1\n\
                    pve2.3-vm/101:5:web:running:0:1000:2\npve-vm-9.0/102:0:db:stopped:0:1000:U\n\0";
        let storages = [("new".to_owned(), Space { total: 100, used: 40 })].into();
        let expected =
            Usage { cores: Some(32), memory: Some(4096), storages, running: [101].into() };
        assert_eq!(parse_rrd(text, "a", 1000), expected);
    }

    #[test]
    fn a_storage_that_has_missed_a_round_no_longer_counts() {
        let text = "pve2-storage/a/gone:980:9:1\npve2-storage/a/next:990:9:1\npve2-node/a:9:c:1000:0:1:0:0:1:1";
        assert_eq!(Vec::from_iter(parse_rrd(text, "a", 1001).storages.keys()), ["next"]);
    }

    #[test]
    fn pvesm_counts_in_kib() {
        let text = "Name Type Status Total Used Available %\nup dir active 4 1 3 25.00%\ndown nfs inactive 0 0 0 0.00%\n";
        assert_eq!(
            parse_status(text),
            [("up".to_owned(), Space { total: 4096, used: 1024 })].into()
        );
    }
}
