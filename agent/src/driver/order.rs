//! An order from the wire, checked. The agent is root, so it does not rely on the coordinator's checks.

use std::collections::BTreeSet;

use drover_proto::options::{Class, classify_on_node};
pub use drover_proto::pb::errand::{Kind as OperationKind, Power};
use drover_proto::pb::{Failure, Reason};
use drover_proto::{
    BadName, FleetName, NodeName, StorageId, Uid, VmName, Vmid, firewall, pb, tuning,
};

use crate::pve::firewall::Peers;
use crate::settings::Settings;

#[derive(Clone, Debug, PartialEq)]
pub struct Order {
    pub uid: Uid,
    pub vmid: Vmid,
    pub revision: u64,
    pub goal: pb::Goal,
    pub name: String,
    pub fleet: String,
    pub spec: pb::Recipe,
    pub settings: pb::Settings,
    pub image: Option<pb::ImageSupply>,
    pub start_after: Vec<String>,
    /// The uid of the spec's preset, for as long as this node has an order to make or keep that.
    pub preset: Option<String>,
    /// The last report that the coordinator has of the guest.
    pub last_report: pb::Report,
    pub operation: pb::Errand,
    /// What the operation takes away because the fleet file no longer names it.
    pub removals: pb::Removals,
    /// Unset where release 0.2 made the plan.
    pub consent: Option<pb::Consent>,
    pub protection: Option<pb::Protection>,
    pub ha_rules: Vec<pb::HaRule>,
    /// The addresses of the groups that its firewall names.
    pub peers: Peers,
    /// Why the guest cannot be built. It can still be deleted.
    pub invalid: Option<Failure>,
}

impl Order {
    pub fn check(wire: pb::Order, node: &Settings) -> Result<Self, Failure> {
        let malformed = |error: &dyn std::error::Error| {
            let hint = "run the same release on coordinator and agent";
            Failure::new(Reason::InvalidConfiguration, error.to_string(), hint)
        };
        // The accessors would take an unknown value for the first, and so build a VM that is to be moved.
        let operation = wire.errand.clone().unwrap_or_default();
        let unknown = (pb::Goal::try_from(wire.goal).err())
            .or(OperationKind::try_from(operation.kind).err())
            .or(Power::try_from(operation.power).err());
        if unknown.is_some() {
            let message = "this agent does not know what its order asks for";
            return Err(Failure::new(Reason::NotSupported, message, "upgrade the agent"));
        }
        let uid = wire.uid.clone().try_into().map_err(|error| malformed(&error))?;
        let order = Self::new(uid, wire.vmid.try_into().map_err(|error| malformed(&error))?, wire);
        let names = check_names(&order).map_err(|error| malformed(&error));
        let invalid = names.and_then(|()| check_values(&order.settings, node)).err();
        Ok(Self { invalid, ..order })
    }

    /// For a guest that has an open step in the journal but is no longer assigned.
    pub fn for_rollback(uid: Uid, vmid: Vmid) -> Self {
        let (consent, protection) = (Some(Default::default()), Some(Default::default()));
        let goal = pb::Goal::Cancelled.into();
        Self::new(uid, vmid, pb::Order { goal, consent, protection, ..Default::default() })
    }

    fn new(uid: Uid, vmid: Vmid, wire: pb::Order) -> Self {
        let goal = wire.goal();
        let (spec, operation) = (wire.recipe.unwrap_or_default(), wire.errand.unwrap_or_default());
        let mut settings = spec.settings.clone().unwrap_or_default();
        if spec.scratch {
            // An inherited `onboot` would boot the disks that it only holds.
            settings.onboot = Some(false);
        }
        Self {
            uid,
            vmid,
            revision: wire.revision,
            goal,
            name: wire.name,
            fleet: wire.fleet,
            spec,
            settings,
            image: wire.image,
            start_after: wire.start_after,
            preset: None,
            last_report: wire.known.unwrap_or_default(),
            removals: operation.remove.clone().unwrap_or_default(),
            operation,
            consent: wire.consent,
            protection: wire.protection,
            ha_rules: wire.ha_rules,
            peers: Peers::new(),
            invalid: None,
        }
    }

    #[must_use]
    pub fn with_preset_among(self, present: &BTreeSet<&str>) -> Self {
        let preset = self.spec.from_template().map(|origin| origin.preset_uid.clone());
        Self { preset: preset.filter(|uid| present.contains(uid.as_str())), ..self }
    }

    /// `sets` are by `FLEET/GROUP`. A group that is not among them has no addresses.
    #[must_use]
    pub(crate) fn with_peers_among(self, sets: &Peers) -> Self {
        let groups = self.settings.firewall.iter().flat_map(|firewall| &firewall.peer_groups);
        let addresses =
            |group| sets.get(&firewall::set_key(&self.fleet, group)).cloned().unwrap_or_default();
        Self { peers: groups.map(|group| (group.clone(), addresses(group))).collect(), ..self }
    }

    pub fn is(&self, kind: OperationKind) -> bool {
        self.operation.kind() == kind
    }

    /// A replace, or the revert of one.
    pub fn swaps_disks(&self) -> bool {
        self.is(OperationKind::Replace) || self.is(OperationKind::Revert)
    }

    /// The guest is cloned on its source's node, and then migrated to its own.
    pub fn migrates(&self) -> bool {
        self.spec.from_template().is_some_and(|origin| origin.migrate)
    }

    /// Where the operation moves the VM, if it does.
    pub fn destination(&self) -> Option<&pb::Destination> {
        self.operation.moving()
    }

    pub fn bakes(&self) -> bool {
        !self.spec.bakes.is_empty()
    }

    /// A base, preset, replica, scratch VM or baking VM, which holds no user's data.
    pub fn is_disposable(&self) -> bool {
        self.spec.template || self.spec.scratch || self.bakes()
    }

    /// The guest as commands name it, such as `prod/web-3`.
    pub fn target(&self) -> String {
        format!("{}/{}", self.fleet, self.name)
    }
}

fn check_names(order: &Order) -> Result<(), BadName> {
    order.name.parse::<VmName>()?;
    order.spec.node.parse::<NodeName>()?;
    if !order.fleet.is_empty() {
        order.fleet.parse::<FleetName>()?;
    }
    if let Some(pb::Destination { from, node, storage, .. }) = order.destination() {
        [from, node].into_iter().try_for_each(|name| name.parse::<NodeName>().map(drop))?;
        Some(storage).filter(|id| !id.is_empty()).map(|id| id.parse::<StorageId>()).transpose()?;
    }
    let mut replicas = order.settings.replication.iter().flat_map(|it| &it.nodes);
    replicas.try_for_each(|name| name.parse::<NodeName>().map(drop))?;
    let mut disks = order.settings.data_disks.iter();
    disks.try_for_each(|disk| disk.storage.parse::<StorageId>().map(drop))
}

const ALLOW_HINT: &str =
    "set `allow_host_options = true` in /etc/drover/agent.toml there to allow it";

/// An option, slot, field or rule that is not in the tables of what a fleet file may set.
fn stray_part(settings: &pb::Settings) -> Option<&str> {
    let nics =
        settings.nics.iter().flat_map(|nics| &nics.list).map(|it| (tuning::NIC, &it.options));
    let disks =
        settings.data_disks.iter().map(|it| &it.options).chain([&settings.boot_disk_options]);
    let devices = settings.pci.iter().map(|it| (tuning::PCI, &it.options));
    let mut all = nics
        .chain(disks.map(|it| (tuning::DRIVE, it)))
        .chain(devices)
        .chain([(tuning::HA, &settings.ha_options)]);
    let mut slots = settings.data_disks.iter().map(|disk| disk.slot.as_str());
    (all.find_map(|(table, options)| tuning::stray_part(table, options)))
        .or_else(|| slots.find(|slot| !slot.is_empty() && tuning::bus_of(slot).is_none()))
        .or_else(|| {
            settings.smbios.keys().map(String::as_str).find(|it| !tuning::SMBIOS.contains(it))
        })
        .or_else(|| settings.firewall.as_ref()?.stray_value())
}

fn check_values(settings: &pb::Settings, node: &Settings) -> Result<(), Failure> {
    let refuse =
        |message, hint: &str| Err(Failure::new(Reason::InvalidConfiguration, message, hint));
    for (key, value) in &settings.options {
        let (message, hint) = match classify_on_node(key, value) {
            Class::Plain => continue,
            Class::ReachesHost if node.allow_host_options => continue,
            Class::ReachesHost => (
                format!("option {key} gives access to the host, which this node does not allow"),
                ALLOW_HINT,
            ),
            Class::Managed(remedy) => (format!("option {key} is set by drover"), remedy),
            Class::Unknown => (
                format!("this agent does not know option {key}"),
                "remove it, or upgrade the agent",
            ),
        };
        return refuse(message, hint);
    }
    if let Some(part) = stray_part(settings) {
        return refuse(
            format!("this agent does not take `{}`", part.escape_debug()),
            "remove it, or upgrade the agent",
        );
    }
    if !node.allow_host_options
        && settings.pci.iter().any(|it| tuning::value_in(&it.options, tuning::ROM_FILE).is_some())
    {
        return refuse(
            "`romfile` gives access to the host, which this node does not allow".into(),
            ALLOW_HINT,
        );
    }
    // Each becomes one part of a property string, where a comma would begin another.
    let of_nics = settings.nics.iter().flat_map(|nics| &nics.list).flat_map(|nic| {
        let optional =
            [&nic.mac, &nic.ipv4, &nic.gateway4, &nic.ipv6, &nic.gateway6, &nic.mode4, &nic.mode6];
        optional.into_iter().flatten().chain([&nic.bridge])
    });
    let of_devices =
        settings.pci.iter().flat_map(|device| device.mdev.iter().chain([&device.mapping]));
    let of_disks = settings.data_disks.iter().map(|disk| &disk.name);
    let mut parts = of_nics.chain(of_devices).chain(of_disks);
    let Some(part) = parts.find(|part| part.contains([',', '=', '\n'])) else { return Ok(()) };
    let message = format!("`{}` cannot be given to qm", part.escape_debug());
    refuse(message, "remove the comma, `=` or line break")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn invalid(settings: pb::Settings, allow_host_options: bool) -> Option<String> {
        let recipe =
            pb::Recipe { node: "a".into(), settings: Some(settings), ..Default::default() };
        let wire = pb::Order {
            uid: "0".repeat(32),
            vmid: 100,
            name: "x".into(),
            recipe: Some(recipe),
            ..Default::default()
        };
        let node = Settings { allow_host_options, ..Settings::default() };
        Order::check(wire, &node).unwrap().invalid.map(|failure| failure.message)
    }

    #[test]
    fn only_the_node_can_allow_what_reaches_it() {
        let settings = pb::Settings {
            options: [("args".into(), "-cpu host".into())].into(),
            ..Default::default()
        };
        assert_eq!(
            invalid(settings.clone(), false).unwrap(),
            "option args gives access to the host, which this node does not allow"
        );
        assert_eq!(invalid(settings, true), None);
    }

    #[test]
    fn an_operation_from_a_later_release_is_not_taken_for_a_build() {
        let errand = Some(pb::Errand { kind: 99, ..Default::default() });
        let wire = pb::Order { uid: "0".repeat(32), vmid: 100, errand, ..Default::default() };
        let refusal = Order::check(wire, &Settings::default()).unwrap_err();
        assert_eq!(refusal.reason(), Reason::NotSupported);
    }

    #[test]
    fn a_value_cannot_carry_a_second_property() {
        let disk = pb::DataDisk {
            name: "a,import-from=/x".into(),
            storage: "s".into(),
            ..Default::default()
        };
        let settings = pb::Settings { data_disks: vec![disk], ..Default::default() };
        assert_eq!(invalid(settings, true).unwrap(), "`a,import-from=/x` cannot be given to qm");
    }
}
