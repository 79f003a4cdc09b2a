//! What each settled VM's config should be, so that its driver and a survey see the same drift.

use std::io;

use drover_proto::{Vmid, pb};

use crate::pve::config::Config;
use crate::pve::configure::Extras;
use crate::pve::drive::Slots;
use crate::pve::process::ProcessId;
use crate::pve::{Node, drift};

pub struct Expectation {
    pub vmid: Vmid,
    pub settings: pb::Settings,
    pub extras: Extras,
    /// The guest's process, if its network settings changed after that began.
    pub stale_process: String,
}

impl Expectation {
    pub fn name_of(process: &ProcessId) -> String {
        format!("{}/{}/{}", process.boot, process.pid, process.start_ticks)
    }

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
        if process.is_some_and(|process| Self::name_of(&process) == self.stale_process) {
            found.push(pb::Difference {
                needs_restart: true,
                pending: true,
                ..differs("cloud-init", "as at its last start", "the new network settings")
            });
        }
        if let Some(wanted) = &self.settings.pool {
            let held = node
                .pools()?
                .into_iter()
                .find(|(_, members)| members.contains(&self.vmid))
                .unwrap_or_default()
                .0;
            found.extend((held != *wanted).then(|| differs("pool", &held, wanted)));
        }
        if self.settings.ha && !node.is_ha_resource(self.vmid)? {
            found.push(differs("ha", "false", "true"));
        }
        Ok(found)
    }
}
