//! What each settled VM's config should be, so that its driver and an inventory see the same drift.

use std::io;

use drover_proto::{Vmid, pb};

use crate::pve::cluster::pool_of;
use crate::pve::configure::Extras;
use crate::pve::drive::Slots;
use crate::pve::{Config, Node, ProcessId, drift};

#[derive(Clone)]
pub struct ExpectedConfig {
    pub vmid: Vmid,
    pub settings: pb::Settings,
    pub extras: Extras,
    /// The guest's process, if its network settings changed after that began.
    pub stale_process: String,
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
        let mut found = drift::differences(config, &self.settings, &extras, process.is_some());
        let differs = |key: &str, held: &str, wanted: &str| pb::Difference {
            key: key.into(),
            held: held.into(),
            wanted: wanted.into(),
            ..Default::default()
        };
        if process.is_some_and(|process| process_key(&process) == self.stale_process) {
            found.push(pb::Difference {
                needs_restart: true,
                pending: true,
                ..differs("cloud-init", "as at its last start", "the new network settings")
            });
        }
        if let Some(wanted) = &self.settings.pool {
            let held = pool_of(&node.pools()?, self.vmid);
            found.extend((held != *wanted).then(|| differs("pool", &held, wanted)));
        }
        if self.settings.ha && !node.is_ha_resource(self.vmid)? {
            found.push(differs("ha", "false", "true"));
        }
        Ok(found)
    }
}
