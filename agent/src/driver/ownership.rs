//! Who owns what is under our VMID. Asked right before every change, and never answered by the number alone.

use drover_proto::NodeName;
use drover_proto::pb::{Failure, Reason};

use super::Guest;
use crate::pve::{Config, Holder};
use crate::vm_config::Marker;

#[derive(Clone, Debug, PartialEq)]
pub enum Presence {
    Ours(Config),
    /// Ours, on another node, whose agent takes over.
    Moved(NodeName),
    /// The VM that we made, by its UUID, but someone has removed the marker that lets us touch it.
    MarkerLost,
    /// Someone else's guest, described for a message.
    Foreign(String),
    Absent,
    NoQuorum,
}

impl Presence {
    /// `holder` is what the cluster has under `vmid`.
    pub fn of(guest: &Guest, vmid: drover_proto::Vmid, holder: Holder) -> Self {
        let (node, config) = match holder {
            Holder::Here(config) => (None, config),
            Holder::Elsewhere(node, config) => (Some(node), config),
            Holder::Container(node) => return Self::Foreign(format!("a container on {node}")),
            Holder::Nobody => return Self::Absent,
            Holder::NoQuorum => return Self::NoQuorum,
        };
        let marked = Marker::names(&config.description, &guest.ca, vmid, &guest.order.uid);
        let same_machine = guest.was_created() && guest.entry.report.smbios_uuid == config.uuid();
        if marked && (same_machine || !guest.was_created()) {
            node.map_or(Self::Ours(config), Self::Moved)
        } else if same_machine {
            Self::MarkerLost
        } else {
            // Without its name, which an operator who is limited to some fleets may not learn.
            Self::Foreign(format!("another VM on {}", node.as_ref().unwrap_or(&guest.node)))
        }
    }
}

pub fn marker_lost(guest: &Guest) -> Failure {
    let message = format!(
        "the line that marks VM {} as drover's is gone from its notes, so drover leaves it alone",
        guest.vmid()
    );
    let hint = format!("put this line back in its notes: {}", guest.marker());
    Failure::new(Reason::MarkerLost, message, hint)
}
