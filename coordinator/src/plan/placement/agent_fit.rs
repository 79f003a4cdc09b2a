//! What a node's agent must know, and must allow, to build a spec.

use drover_proto::options::{self, Class};
use drover_proto::vm_settings::Setting;
use drover_proto::{Version, pb, tuning};

use super::node_fit::FitCheck;
use crate::fleet::{Options, Span, VmSpec};
use crate::plan::cluster::{Node, Obstacle};

impl FitCheck<'_> {
    /// `builder` is the node that clones the VM. An old agent would skip what it does not know.
    pub(super) fn agent_versions(&mut self, builder: &Node) {
        let (spec, nodes) = (self.spec, [self.node, builder]);
        let mut refuse = |place, what: String, hint: String| {
            self.obstacles.push(
                Obstacle::new("old agent", place, what)
                    .hint(hint)
                    .because(pb::Reason::NotSupported),
            );
        };
        let plain = spec.other_plain.iter().map(|(key, value)| {
            let Setting { name, since, .. } = key.setting();
            (*name, *since, &value.place, format!("write `{name}` under `options`"))
        });
        let rules = spec.ha.iter().filter(|_| spec.ha_rules);
        let rules = rules
            .map(|ha| ("ha.rules", Version::FIRST_TO_MOVE, &ha.place, "use `ha: true`".to_owned()));
        for (name, since, place, otherwise) in plain.chain(rules) {
            if let Some(old) = nodes.iter().find(|node| !node.inventory.agent_is_at_least(since)) {
                let what =
                    format!("`{name}` needs drover-agent {since} or later, which is missing");
                refuse(place, what, format!("upgrade the agent on {}, or {otherwise}", old.name()));
            }
        }
        let cannot_bake =
            |node: &&&Node| !node.inventory.host.as_ref().is_some_and(|it| it.can_bake);
        if let Some(old) = nodes.iter().find(cannot_bake).filter(|_| spec.bakes.is_some()) {
            let what = "baking needs a newer drover-agent than the one".to_owned();
            refuse(&spec.place.place, what, format!("upgrade the agent on {}", old.name()));
        }
        let Some(old) = nodes.iter().find(|node| node.inventory.host.is_none()) else { return };
        for place in unknown_to_old_agents(spec) {
            let what = format!("{} needs a newer drover-agent than the one", place.path);
            refuse(place, what, format!("upgrade the agent on {}", old.name()));
        }
    }

    pub(super) fn host_options(&mut self, builder: &Node) {
        let strict = [self.node, builder].into_iter().find(|node| !node.inventory.host_options);
        let (spec, Some(strict)) = (self.spec, strict.map(Node::name)) else { return };
        let options = spec
            .options
            .iter()
            .filter(|(key, value)| options::classify_on_node(key, value) == Class::ReachesHost);
        let roms =
            spec.pci.iter().filter(|it| tuning::value_in(&it.options, tuning::ROM_FILE).is_some());
        for (key, place) in options
            .map(|(key, it)| (key.as_str(), &it.place))
            .chain(roms.map(|it| (tuning::ROM_FILE, &it.place)))
        {
            let verb = if options::may_be_newer(key) && key != tuning::ROM_FILE {
                "may reach"
            } else {
                "reaches"
            };
            let what = format!("option `{key}` {verb} the host, which is not allowed");
            let hint = format!(
                "set `allow_host_options = true` in /etc/drover/agent.toml on {strict}, or remove the option"
            );
            self.obstacles.push(Obstacle::new("host option", place, what).hint(hint));
        }
    }
}

/// Where the spec has something that only an agent which sends a `pb::Host` carries out.
fn unknown_to_old_agents(spec: &VmSpec) -> Vec<&Span> {
    fn places(options: &Options) -> impl Iterator<Item = &Span> {
        options.iter().map(|(_, value)| &value.place)
    }
    let mut found = Vec::from_iter(places(&spec.boot_disk_options).chain(places(&spec.ha_options)));
    for network in spec.networks.iter().flatten() {
        found.extend(
            places(&network.options).chain(network.mode4.or(network.mode6).map(|_| &network.place)),
        );
    }
    for disk in &spec.data_disks {
        found.extend(places(&disk.options).chain(disk.slot.as_ref().map(|it| &it.place)));
    }
    found.extend(spec.pci.iter().filter(|it| !it.options.is_empty()).map(|it| &it.place));
    found.extend(spec.smbios.values().map(|it| &it.place));
    found.extend(
        spec.options.iter().filter(|(key, _)| options::may_be_newer(key)).map(|(_, it)| &it.place),
    );
    found.extend(
        spec.firewall.iter().map(|it| &it.place).chain(spec.replicate.iter().map(|it| &it.place)),
    );
    found
}
