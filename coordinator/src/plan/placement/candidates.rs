//! The nodes that suit a spec. Specs with the same requirements share one list, so a thousand
//! groups in a dozen sizes cost a dozen.

use std::rc::Rc;

use drover_proto::Size;
use drover_proto::vm_settings::Plain;

use super::node_fit::{NodeFit, fit_on_node};
use super::occupancy::{Offer, offer_of};
use crate::fleet::{CloneMode, Group, ImageOrigin, Source, TemplateRef, VmSpec};
use crate::plan::cluster::{Cluster, Node, Obstacle};
use crate::plan::model::Problems;
use crate::plan::sources::ResolvedSource;

/// Each list is in the order of the nodes.
#[derive(Default)]
pub struct Candidates<'a> {
    /// One per offer.
    pub fits: Vec<NodeFit<'a>>,
    pub offers: Vec<Offer>,
    /// The nodes that only their cordon rules out.
    pub cordoned: Vec<Offer>,
    /// The nodes that have an obstacle.
    pub unfit: Vec<&'a Node<'a>>,
}

impl Candidates<'_> {
    pub fn offer_of(&self, node: &Node) -> Option<usize> {
        offer_of(&self.offers, node.index)
    }

    /// Whether this node, or else any, could take the VM if it had room and no cordon.
    pub fn suits(&self, node: Option<&Node>) -> bool {
        [&self.offers, &self.cordoned].into_iter().any(|offers| match node {
            Some(node) => offer_of(offers, node.index).is_some(),
            None => !offers.is_empty(),
        })
    }
}

/// One spec of one group, checked against every node that it allows.
pub struct CheckedSpec<'a> {
    pub cluster: &'a Cluster<'a>,
    pub group: &'a Group,
    pub spec: &'a VmSpec,
    pub source: Option<ResolvedSource<'a>>,
    pub candidates: Rc<Candidates<'a>>,
    /// An error already says why its VMs cannot be placed.
    pub has_error: bool,
}

impl<'a> CheckedSpec<'a> {
    /// Obstacles point into the spec's own lines, so they are not shared, but found again on demand.
    pub fn obstacles_by_node(
        &self,
        considered: impl Fn(&Node) -> bool,
    ) -> Vec<(&'a Node<'a>, Vec<Obstacle<'a>>)> {
        let Self { cluster, spec, source, .. } = self;
        let obstacles = |node| fit_on_node(cluster, node, spec, source.as_ref(), None).err();
        let nodes = self.candidates.unfit.iter().copied().filter(|node| considered(node));
        nodes.filter_map(|node| Some((node, obstacles(node)?))).collect()
    }

    /// Reports the obstacles that every node, or the pinned one, has, as errors in the file.
    pub fn report_common_obstacles(&self, pin: Option<&Node>, problems: &mut Problems) -> bool {
        if self.candidates.suits(pin) {
            return false;
        }
        let nodes = self.obstacles_by_node(|node| pin.is_none_or(|pin| pin.index == node.index));
        let names: Vec<_> = nodes.iter().map(|(node, _)| node.name()).collect();
        let Some((_, first)) = nodes.first() else { return false };
        let common = first.iter().filter(|obstacle| {
            nodes.iter().all(|(_, others)| others.iter().any(|it| it.what == obstacle.what))
        });
        common.map(|obstacle| problems.errors.add(obstacle.problem(&names))).count() > 0
    }
}

/// The connected nodes that a spec allows, in their order.
pub fn allowed_nodes<'a>(cluster: &'a Cluster<'a>, spec: &VmSpec) -> Vec<&'a Node<'a>> {
    let Some(names) = &spec.nodes else { return cluster.nodes.iter().collect() };
    let mut nodes: Vec<_> = names.iter().filter_map(|name| cluster.node(name)).collect();
    nodes.sort_by_key(|node| node.index);
    nodes.dedup_by_key(|node| node.index);
    nodes
}

#[derive(PartialEq, Eq, Hash)]
enum SourceKey<'a> {
    Image(&'a str, &'a ImageOrigin),
    Template(&'a TemplateRef),
    Nothing,
}

/// Everything in a spec that decides its candidates.
#[derive(PartialEq, Eq, Hash)]
pub struct Requirements<'a> {
    source: SourceKey<'a>,
    clone: CloneMode,
    cores_and_sockets: [Option<u32>; 2],
    memory_and_disk: [Option<Size>; 2],
    storage: Option<&'a str>,
    data_disks: Vec<(Size, Option<&'a str>)>,
    bridges: Option<Vec<&'a str>>,
    /// Each mapping, with whether the device is mediated.
    pci: Vec<(&'a str, bool)>,
    nodes: Option<Vec<&'a str>>,
    /// Set when it needs a storage for snippets. The inner value is the one that it names.
    snippets: Option<Option<&'a str>>,
    ha: bool,
    ha_rules: bool,
    options: Vec<(&'a str, &'a str)>,
    /// An old agent may not know them.
    other_plain: Vec<Plain>,
    /// All else that decides whether a node's agent knows it and its Proxmox starts it, as text.
    devices: Vec<String>,
    start: bool,
    bakes: bool,
    broken: &'a [&'static str],
}

impl<'a> Requirements<'a> {
    pub fn of(spec: &'a VmSpec) -> Self {
        // Every field is named, so that a new one cannot be overlooked.
        let VmSpec {
            source,
            clone,
            cores,
            sockets,
            memory,
            disk,
            storage,
            data_disks,
            networks,
            pci,
            nodes,
            cloud_init,
            ha,
            ha_rules,
            options,
            other_plain,
            broken,
            place: _,
            cpu,
            bios: _,
            machine,
            boot_disk_options,
            ha_options,
            replicate,
            firewall,
            smbios,
            disk_options: _,
            start,
            onboot: _,
            tags: _,
            pool: _,
            description: _,
            ready: _,
            ready_timeout: _,
            protect: _,
            stop_timeout: _,
            replace_on: _,
            on_storage_change: _,
            rollout: _,
            hooks: _,
            expires: _,
            adopted: _,
            bakes,
        } = spec;
        let snippets = cloud_init.as_ref().filter(|init| init.needs_snippet());
        let nics = networks
            .iter()
            .flatten()
            .map(|it| format!("{:?}{}", (it.vlan, it.mtu, it.mode4, it.mode6), it.options));
        let disks =
            data_disks.iter().map(|disk| format!("{:?}{}", disk.slot.as_deref(), disk.options));
        let vga = other_plain.get(&Plain::Vga).map(|it| &it.value);
        let rest = (
            cpu.as_deref(),
            machine.as_deref(),
            vga,
            replicate.is_some(),
            firewall.is_some(),
            smbios.is_empty(),
        );
        let devices = (nics.chain(disks).chain(pci.iter().map(|it| it.options.clone())))
            .chain([format!("{rest:?}{boot_disk_options};{ha_options}")]);
        Self {
            source: match &source.value {
                Source::Image(image) => SourceKey::Image(&image.name, &image.origin.value),
                Source::Template(named) => SourceKey::Template(named),
                Source::None => SourceKey::Nothing,
            },
            clone: clone.value,
            cores_and_sockets: [cores, sockets].map(|count| count.as_deref().copied()),
            memory_and_disk: [memory, disk].map(|size| size.as_deref().copied()),
            storage: storage.as_ref().map(|id| id.as_str()),
            data_disks: (data_disks.iter())
                .map(|disk| (disk.size, disk.storage.as_ref().map(|id| id.as_str())))
                .collect(),
            bridges: (networks.as_ref())
                .map(|list| list.iter().map(|network| network.bridge.as_str()).collect()),
            pci: pci.iter().map(|it| (it.mapping.as_str(), it.mdev.is_some())).collect(),
            nodes: nodes.as_ref().map(|names| names.iter().map(|name| name.as_str()).collect()),
            snippets: snippets.map(|init| init.storage.as_ref().map(|id| id.as_str())),
            ha: ha.as_deref() == Some(&true),
            ha_rules: *ha_rules,
            options: options.iter().map(|(key, value)| (key.as_str(), value.as_str())).collect(),
            other_plain: other_plain.keys().copied().collect(),
            devices: devices.collect(),
            start: *start,
            bakes: bakes.is_some(),
            broken,
        }
    }
}
