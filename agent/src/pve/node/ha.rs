//! What Proxmox's HA and replication are configured to do.

use std::collections::BTreeMap;
use std::io;

use drover_proto::Vmid;

use super::Node;
use crate::pve::ha_rules::{HaConfig, Section, sections};
use crate::pve::replication::{self, Job};

impl Node {
    /// The VMs that are HA resources.
    pub(crate) fn ha_resources(&self) -> io::Result<BTreeMap<Vmid, Section>> {
        let all = self.ha_sections("resources")?.into_iter().filter(|(_, it)| it.kind == "vm");
        Ok(all.filter_map(|(id, section)| Some((id.parse().ok()?, section))).collect())
    }

    pub(crate) fn ha_config(&self) -> io::Result<HaConfig> {
        let (rules, groups) = (self.ha_sections("rules")?, self.ha_sections("groups")?);
        Ok(HaConfig { resources: self.ha_resources()?, rules, groups })
    }

    fn ha_sections(&self, file: &str) -> io::Result<BTreeMap<String, Section>> {
        Ok(sections(&self.read(format!("/etc/pve/ha/{file}.cfg"))?.unwrap_or_default()))
    }

    /// By VM, as the file has them.
    pub(crate) fn replication_jobs(&self) -> io::Result<BTreeMap<Vmid, Vec<Job>>> {
        Ok(replication::parse(&self.read("/etc/pve/replication.cfg")?.unwrap_or_default()))
    }

    /// A file that cannot be read says that no job has run.
    pub(crate) fn replication_states(&self) -> replication::States {
        let text = self.read("/var/lib/pve-manager/pve-replication-state.json").ok().flatten();
        serde_json::from_str(&text.unwrap_or_default()).unwrap_or_default()
    }

    /// For a VM on this node.
    pub(crate) fn replication_jobs_of(&self, vmid: Vmid) -> io::Result<Vec<Job>> {
        let Some(jobs) = self.replication_jobs()?.remove(&vmid) else { return Ok(Vec::new()) };
        Ok(replication::with_last_runs(
            replication::seen_from(&self.name, jobs),
            vmid,
            &self.replication_states(),
        ))
    }

    pub fn is_ha_resource(&self, vmid: Vmid) -> io::Result<bool> {
        Ok(self.ha_resources()?.contains_key(&vmid))
    }

    /// HA starts it whenever it finds it stopped. That is also what a resource without a state asks for.
    pub fn ha_keeps_running(&self, vmid: Vmid) -> io::Result<bool> {
        let resources = self.ha_resources()?;
        Ok(resources
            .get(&vmid)
            .is_some_and(|it| matches!(it.get("state"), "" | "started" | "enabled")))
    }
}
