//! What the nodes offer to a spec. Specs that demand the same of a node share one survey, so a
//! thousand groups in a dozen sizes cost a dozen.

use drover_proto::Size;

use super::placement::Offer;
use super::site::Site;
use super::view::{Cluster, Node};
use crate::fleet::{CloneMode, ImageOrigin, Source, TemplateRef, VmSpec};

/// Each list is in the order of the nodes.
#[derive(Default)]
pub struct Terrain<'a> {
    /// One per offer.
    pub sites: Vec<Site<'a>>,
    pub offers: Vec<Offer>,
    /// Those that only their cordon rules out.
    pub cordoned: Vec<Offer>,
    /// Those that have an obstacle.
    pub unfit: Vec<&'a Node<'a>>,
}

impl Terrain<'_> {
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

pub fn offer_of(offers: &[Offer], node: usize) -> Option<usize> {
    offers.binary_search_by_key(&node, |offer| offer.node).ok()
}

/// The connected nodes that a spec allows, in their order.
pub fn allowed<'a>(cluster: &'a Cluster<'a>, spec: &VmSpec) -> Vec<&'a Node<'a>> {
    let Some(names) = &spec.nodes else { return cluster.nodes.iter().collect() };
    let mut nodes: Vec<_> = names.iter().filter_map(|name| cluster.node(name)).collect();
    nodes.sort_by_key(|node| node.index);
    nodes.dedup_by_key(|node| node.index);
    nodes
}

#[derive(PartialEq, Eq, Hash)]
enum MadeFrom<'a> {
    Image(&'a str, &'a ImageOrigin),
    Template(&'a TemplateRef),
    Nothing,
}

/// All of a spec that has a say in its sites and offers.
#[derive(PartialEq, Eq, Hash)]
pub struct Demands<'a> {
    from: MadeFrom<'a>,
    clone: CloneMode,
    cores_and_sockets: [Option<u32>; 2],
    memory_and_disk: [Option<Size>; 2],
    storage: Option<&'a str>,
    data_disks: Vec<(Size, Option<&'a str>)>,
    bridges: Option<Vec<&'a str>>,
    /// Each mapping, with whether the device is mediated.
    pci: Vec<(&'a str, bool)>,
    nodes: Option<Vec<&'a str>>,
    /// Set when it needs a storage for snippets, to the one it names.
    snippets: Option<Option<&'a str>>,
    ha: bool,
    options: Vec<(&'a str, &'a str)>,
    broken: &'a [&'static str],
}

impl<'a> Demands<'a> {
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
            options,
            broken,
            place: _,
            cpu: _,
            bios: _,
            machine: _,
            other_plain: _,
            disk_options: _,
            start: _,
            onboot: _,
            tags: _,
            pool: _,
            description: _,
            ready: _,
            ready_timeout: _,
            protect: _,
            stop_timeout: _,
            replace_on: _,
            rollout: _,
            adopted: _,
        } = spec;
        let snippets = cloud_init.as_ref().filter(|init| init.needs_snippet());
        Self {
            from: match &source.value {
                Source::Image(image) => MadeFrom::Image(&image.name, &image.origin.value),
                Source::Template(named) => MadeFrom::Template(named),
                Source::None => MadeFrom::Nothing,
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
            options: options.iter().map(|(key, value)| (key.as_str(), value.as_str())).collect(),
            broken,
        }
    }
}
