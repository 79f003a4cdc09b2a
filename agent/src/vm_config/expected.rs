//! What each settled VM's config should be, so that its driver and an inventory see the same drift.

use std::io;

use drover_proto::{Vmid, pb};

use crate::pve::drift::{differences, differs};
use crate::pve::firewall::Peers;
use crate::pve::ha_rules::WantedRules;
use crate::pve::replication::{self, Change};
use crate::pve::{Config, Extras, Node, ProcessId, Slots, pool_of};

#[derive(Clone)]
pub struct ExpectedConfig {
    pub vmid: Vmid,
    pub settings: pb::Settings,
    pub extras: Extras,
    /// The guest's process, if its network settings changed after that began.
    pub stale_process: String,
    /// Set if Proxmox's HA is to know its placement rules.
    pub ha_rules: Option<WantedRules>,
    pub peers: Peers,
}

/// A process as `Report.stale_process` stores it.
pub fn process_key(process: &ProcessId) -> String {
    format!("{}/{}/{}", process.boot, process.pid, process.start_ticks)
}

impl ExpectedConfig {
    /// `slots` are unset while its storage cannot be asked.
    pub fn drift(
        &self,
        node: &Node,
        config: &Config,
        slots: Option<Slots>,
    ) -> io::Result<Vec<pb::Difference>> {
        let process = node.process_of(self.vmid);
        let extras = Extras { slots: slots.unwrap_or_default(), ..self.extras.clone() };
        let mut found = differences(config, &self.settings, &extras, process.is_some());

        if process.is_some_and(|process| process_key(&process) == self.stale_process) {
            let stale = differs("cloud-init", "as at its last start", "the new network settings");
            found.push(pb::Difference { needs_restart: true, pending: true, ..stale });
        }
        if let Some(wanted) = &self.settings.pool {
            let held = pool_of(&node.pools()?, self.vmid);
            found.extend((held != *wanted).then(|| differs("pool", &held, wanted)));
        }
        if self.settings.ha && !node.is_ha_resource(self.vmid)? {
            found.push(differs("ha", "false", "true"));
        }
        if let Some(wanted) = &self.ha_rules
            && !matches!(wanted.next_change(&node.ha_config()?), Ok(None))
        {
            found.push(differs("ha.rules", "other rules", "its placement rules"));
        }
        if !self.settings.ha_options.is_empty() {
            let held = node.ha_config()?;
            let unmet = held.unmet(self.vmid, &self.settings.ha_options);
            found.extend(
                unmet.map(|[name, held, wanted]| differs(&format!("ha.{name}"), held, wanted)),
            );
        }
        if let Some(firewall) = &self.settings.firewall {
            let differences = node.firewall(self.vmid)?.differences(firewall, config, &self.peers);
            found.extend(differences.iter().map(|[key, held, wanted]| differs(key, held, wanted)));
        }
        if let Some(wanted) = &self.settings.replication {
            let jobs = node.replication_jobs_of(self.vmid)?;
            let changes = replication::changes(self.vmid, &node.name, &jobs, Some(wanted));
            found.extend(changes.iter().map(job_difference));
        }
        Ok(found)
    }
}

fn job_difference(change: &Change) -> pb::Difference {
    match change {
        Change::Create { target, .. } => differs("replicate", "", &format!("to {target}")),
        Change::Update(job, _) => {
            differs("replicate", "other settings", &format!("the file's, to {}", job.target))
        }
        Change::Remove(job) => differs("replicate", &format!("to {}", job.target), ""),
    }
}
