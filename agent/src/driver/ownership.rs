//! Whose is what stands under our VMID? Asked right before every change, and never answered by the number alone.

use std::io;

use drover_proto::pb::{Failure, Reason};
use drover_proto::{NodeName, Vmid, pb};

use super::{Driver, Halt};
use crate::marker::Marker;
use crate::pve::cluster::Holder;
use crate::pve::config::Config;

pub(super) enum Presence {
    Ours(Config),
    /// Ours, on a node whose agent takes over.
    Moved(NodeName),
    /// The VM we made, by its UUID, but someone has removed the line that lets us touch it.
    MarkerLost,
    /// In words, whose it is.
    Foreign(String),
    Absent,
    NoQuorum,
}

impl Driver {
    pub(super) fn marker(&self) -> Marker {
        let mark = pb::Mark {
            uid: self.order.uid.to_string(),
            fleet: self.order.fleet.clone(),
            name: self.order.name.clone(),
        };
        Marker { ca: self.context.ca.clone(), vmid: self.order.vmid, mark }
    }

    pub(super) fn presence(&self) -> io::Result<Presence> {
        let presence = self.presence_at(self.order.vmid)?;
        let sender = if matches!(presence, Presence::Absent) { self.sender()? } else { None };
        Ok(sender.map_or(presence, Presence::Moved))
    }

    /// A replica that was rolled back after it had arrived can be made again only by the node that sent it.
    fn sender(&self) -> io::Result<Option<NodeName>> {
        let (report, wanted) = (&self.entry.report, self.order.goal == pb::Goal::Present);
        let unmade = wanted && report.smbios_uuid.is_empty() && self.entry.open.is_none();
        let origin = self.order.recipe.from_template().filter(|origin| origin.migrate && unmade);
        let Some(Ok(source)) = origin.map(|origin| Vmid::try_from(origin.vmid)) else {
            return Ok(None);
        };
        Ok(match self.context.node.holder(source)? {
            Holder::Elsewhere(node, _) if report.tasks.iter().any(|task| task.node == *node) => {
                Some(node)
            }
            _ => None,
        })
    }

    pub(super) fn presence_at(&self, vmid: Vmid) -> io::Result<Presence> {
        let (node, config) = match self.context.node.holder(vmid)? {
            Holder::Here(config) => (None, config),
            Holder::Elsewhere(node, config) => (Some(node), config),
            Holder::Container(node) => {
                return Ok(Presence::Foreign(format!("a container on {node}")));
            }
            Holder::Nobody => return Ok(Presence::Absent),
            Holder::NoQuorum => return Ok(Presence::NoQuorum),
        };
        let marked = Marker::find(&config.description, &self.context.ca, vmid)
            .is_some_and(|mark| mark.uid == *self.order.uid);
        let uuid = &self.entry.report.smbios_uuid;
        let same_machine = !uuid.is_empty() && *uuid == config.uuid();
        Ok(match (marked, node) {
            (true, None) if same_machine || uuid.is_empty() => Presence::Ours(config),
            (true, Some(node)) if same_machine || uuid.is_empty() => Presence::Moved(node),
            (false, _) if same_machine => Presence::MarkerLost,
            (_, node) => {
                let name = config
                    .get("name")
                    .map_or_else(|| "an unnamed VM".to_owned(), |name| format!("VM {name}"));
                Presence::Foreign(format!(
                    "{name} on {}",
                    node.as_ref().unwrap_or(&self.context.node.name)
                ))
            }
        })
    }

    pub(super) fn marker_lost(&self) -> Failure {
        Failure::new(
            Reason::MarkerLost,
            format!(
                "the line that marks VM {} as drover's is gone from its notes, so drover leaves it alone",
                self.order.vmid
            ),
            format!("put this line back in its notes: {}", self.marker()),
        )
    }

    /// From now on only this very machine is ours, not a copy of it under the same VMID.
    pub(super) fn note_made(&mut self, config: &Config) {
        // A replica on its way may be made more than once, and its target may hear of only the first.
        let sent = self.order.recipe.from_template().is_some_and(|origin| origin.migrate);
        if !matches!(config.lock(), Some("clone" | "create")) && (!sent || config.is_template()) {
            self.entry.report.smbios_uuid = config.uuid();
            self.entry.may_build = self.order.recipe.template;
            self.set_condition("Created", true);
        }
    }

    pub(super) fn note_if_made(&mut self) -> Result<(), Halt> {
        if let Presence::Ours(config) = self.presence()? {
            self.note_made(&config);
            self.recall(&config)?;
        }
        Ok(())
    }

    /// What was known of an earlier machine says nothing of the one about to be built.
    pub(super) fn forget_machine(&mut self) {
        let report = &mut self.entry.report;
        (report.smbios_uuid, report.conditions, report.ips, report.settled_revision) =
            Default::default();
        (report.swap, report.system_disks, report.holdings, report.protection) = Default::default();
        self.stamps = None;
        self.take_protection();
    }
}
