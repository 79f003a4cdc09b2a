//! An order from the wire, checked. The agent is root, so it does not rely on the coordinator's checks.

use std::collections::BTreeSet;

use drover_proto::options::{Class, classify};
use drover_proto::pb::{Failure, Reason};
use drover_proto::{FleetName, NodeName, StorageId, Uid, VmName, Vmid, pb};

use crate::settings::Settings;

#[derive(Clone, Debug, PartialEq)]
pub struct Order {
    pub uid: Uid,
    pub vmid: Vmid,
    pub revision: u64,
    pub goal: pb::Goal,
    pub name: String,
    pub fleet: String,
    pub recipe: pb::Recipe,
    pub settings: pb::Settings,
    pub image: Option<pb::ImageSupply>,
    pub start_after: Vec<String>,
    /// The recipe's preset, for as long as this node has the order to make or keep that.
    pub preset: Option<String>,
    pub known: pb::Report,
    pub errand: pb::Errand,
    /// Unset where release 0.2 made the plan.
    pub consent: Option<pb::Consent>,
    pub protection: Option<pb::Protection>,
    /// Why it cannot be built. It can still be deleted.
    pub objection: Option<Failure>,
}

impl Order {
    pub fn check(wire: pb::Order, node: &Settings) -> Result<Self, Failure> {
        let malformed = |error: &dyn std::error::Error| {
            Failure::new(
                Reason::InvalidConfiguration,
                error.to_string(),
                "run the same release on coordinator and agent",
            )
        };
        // The accessors would take an unknown value for the first, and so build a VM that is to be moved.
        let errand = wire.errand.clone().unwrap_or_default();
        let unknown = (pb::Goal::try_from(wire.goal).err())
            .or(pb::errand::Kind::try_from(errand.kind).err())
            .or(pb::errand::Power::try_from(errand.power).err());
        if unknown.is_some() {
            let message = "this agent does not know what its order asks for";
            return Err(Failure::new(Reason::NotSupported, message, "upgrade the agent"));
        }
        let (goal, recipe) = (wire.goal(), wire.recipe.unwrap_or_default());
        let mut settings = recipe.settings.clone().unwrap_or_default();
        if recipe.scratch {
            // An inherited `onboot` would boot the disks it is only holding.
            settings.onboot = Some(false);
        }
        let objection = check_names(&wire.name, &wire.fleet, &recipe, &settings)
            .map_err(|error| malformed(&error))
            .err();
        Ok(Self {
            uid: wire.uid.try_into().map_err(|error| malformed(&error))?,
            vmid: wire.vmid.try_into().map_err(|error| malformed(&error))?,
            revision: wire.revision,
            goal,
            name: wire.name,
            fleet: wire.fleet,
            objection: objection.or_else(|| check_values(&settings, node).err()),
            recipe,
            settings,
            image: wire.image,
            start_after: wire.start_after,
            preset: None,
            known: wire.known.unwrap_or_default(),
            errand,
            consent: wire.consent,
            protection: wire.protection,
        })
    }

    #[must_use]
    pub fn with_preset_among(self, present: &BTreeSet<&str>) -> Self {
        let preset = self.recipe.from_template().map(|origin| origin.preset_uid.clone());
        Self { preset: preset.filter(|uid| present.contains(uid.as_str())), ..self }
    }

    /// A base, preset, replica or scratch VM, which no user has a stake in.
    pub fn is_disposable(&self) -> bool {
        self.recipe.template || self.recipe.scratch
    }

    /// For a guest that has an open step in the journal but is no longer assigned.
    pub fn only_to_clear_up(uid: Uid, vmid: Vmid) -> Self {
        let (name, fleet, recipe, settings, image, start_after, known, errand, objection) =
            Default::default();
        let goal = pb::Goal::Cancelled;
        Self {
            uid,
            vmid,
            revision: 0,
            goal,
            name,
            fleet,
            recipe,
            settings,
            image,
            start_after,
            preset: None,
            known,
            errand,
            consent: Some(pb::Consent::default()),
            protection: Some(pb::Protection::default()),
            objection,
        }
    }
}

fn check_names(
    name: &str,
    fleet: &str,
    recipe: &pb::Recipe,
    settings: &pb::Settings,
) -> Result<(), drover_proto::BadName> {
    name.parse::<VmName>()?;
    recipe.node.parse::<NodeName>()?;
    if !fleet.is_empty() {
        fleet.parse::<FleetName>()?;
    }
    settings.data_disks.iter().try_for_each(|disk| disk.storage.parse::<StorageId>().map(drop))
}

fn check_values(settings: &pb::Settings, node: &Settings) -> Result<(), Failure> {
    let refuse =
        |message, hint: &str| Err(Failure::new(Reason::InvalidConfiguration, message, hint));
    for (key, value) in &settings.options {
        match classify(key, value) {
            Class::Plain => {}
            Class::ReachesHost if node.allow_host_options => {}
            Class::ReachesHost => {
                let hint =
                    "set `allow_host_options = true` in /etc/drover/agent.toml there, if it should";
                return refuse(
                    format!("option {key} reaches into the node, which does not allow that"),
                    hint,
                );
            }
            Class::Managed(remedy) => {
                return refuse(format!("option {key} is set by drover"), remedy);
            }
            Class::Unknown => {
                return refuse(
                    format!("this agent does not know option {key}"),
                    "remove it, or upgrade the agent",
                );
            }
        }
    }
    // Each becomes one part of a property string, where a comma would begin another.
    let nics = settings.nics.iter().flat_map(|nics| &nics.list);
    let of_nics = nics.flat_map(|nic| {
        [&nic.mac, &nic.ipv4, &nic.gateway4, &nic.ipv6, &nic.gateway6]
            .into_iter()
            .flatten()
            .chain([&nic.bridge])
    });
    let of_devices =
        settings.pci.iter().flat_map(|device| device.mdev.iter().chain([&device.mapping]));
    match of_nics
        .chain(of_devices)
        .chain(settings.data_disks.iter().map(|disk| &disk.name))
        .find(|part| part.contains([',', '=', '\n']))
    {
        Some(part) => refuse(
            format!("`{}` cannot be given to qm", part.escape_debug()),
            "remove the comma, `=` or line break",
        ),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn objection(settings: pb::Settings, allow_host_options: bool) -> Option<String> {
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
        Order::check(wire, &node).unwrap().objection.map(|failure| failure.message)
    }

    #[test]
    fn only_the_node_can_allow_what_reaches_it() {
        let settings = pb::Settings {
            options: [("args".into(), "-cpu host".into())].into(),
            ..Default::default()
        };
        assert_eq!(
            objection(settings.clone(), false).unwrap(),
            "option args reaches into the node, which does not allow that"
        );
        assert_eq!(objection(settings, true), None);
    }

    #[test]
    fn an_errand_from_a_later_release_is_not_taken_for_a_build() {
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
        assert_eq!(objection(settings, true).unwrap(), "`a,import-from=/x` cannot be given to qm");
    }
}
