//! What each settled VM's config should be, so that its driver and an inventory see the same drift.

use std::io;

use drover_proto::{Vmid, pb};

use crate::pve::drift::{differences, differs};
use crate::pve::ha_rules::WantedRules;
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
        Ok(found)
    }
}
