//! Nodes: their state and their load.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use askama::Template;
use askama::filters::HtmlSafe;
use drover_proto::pb::{self, Phase};

use super::gauges::{Fill, Gauge, Gauges};
use super::marks::Mark;
use super::widgets::{Badge, Frame, Link, key, link, local_time};
use crate::cli::render::text::{counted, printable};
use crate::cli::ui::mirror::State;

#[derive(Template)]
#[template(path = "nodes.html")]
pub struct Nodes {
    frame: Frame,
    cards: Vec<Card>,
    fetched_at: String,
}

impl Nodes {
    pub fn new(state: &State) -> Self {
        let fetched_at = state.nodes_fetched_ms.map(local_time).unwrap_or_default();
        let cards = Node::all(state).iter().map(|node| node.card(Storages::Every)).collect();
        Self { frame: Frame::new(state, "Nodes", "Nodes"), cards, fetched_at }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum NodeState {
    Lost,
    Revoked,
    Disconnected,
    NotAnswering,
    NoQuorum,
    AgentError,
    Draining,
    Cordoned,
    Connected,
}

impl NodeState {
    fn of(node: &pb::Presence, status: Option<&pb::NodeStatus>, vms: VmCounts) -> Self {
        match status.and_then(|status| status.inventory.as_ref()) {
            _ if node.lost && !node.connected => Self::Lost,
            _ if node.revoked => Self::Revoked,
            _ if !node.connected => Self::Disconnected,
            None if status.is_some_and(|status| status.connected) => Self::NotAnswering,
            Some(inventory) if !inventory.quorate => Self::NoQuorum,
            Some(inventory) if !inventory.trouble.is_empty() => Self::AgentError,
            _ if node.cordoned && vms.leaving > 0 => Self::Draining,
            _ if node.cordoned => Self::Cordoned,
            _ => Self::Connected,
        }
    }

    pub fn badge(self) -> Badge {
        let (style, word) = match self {
            Self::Lost => (Phase::Missing, "lost"),
            Self::Revoked => (Phase::Failed, "revoked"),
            Self::Disconnected => (Phase::Failed, "disconnected"),
            Self::NotAnswering => (Phase::Unknown, "not answering"),
            Self::NoQuorum => (Phase::Missing, "no quorum"),
            Self::AgentError => (Phase::Failed, "agent error"),
            Self::Draining => (Phase::Updating, "draining"),
            Self::Cordoned => (Phase::Stopped, "cordoned"),
            Self::Connected => (Phase::Ready, "connected"),
        };
        Badge::styled(style, word)
    }
}

/// Of the VMs that the viewer may see.
#[derive(Clone, Copy, Default)]
pub struct VmCounts {
    pub here: usize,
    pub leaving: usize,
    arriving: usize,
    /// On other nodes until this one takes them back.
    away: usize,
}

/// By cluster and node.
fn vm_counts(state: &State) -> BTreeMap<(&str, &str), VmCounts> {
    let mut counts: BTreeMap<(&str, &str), VmCounts> = BTreeMap::new();
    for vm in state.watch.tracked.values().map(|tracked| &tracked.vm) {
        counts.entry((&vm.cluster, &vm.node)).or_default().here += 1;
        if let Some(moving) = vm.moving.as_ref().filter(|it| it.to != vm.node) {
            counts.entry((&vm.cluster, &vm.node)).or_default().leaving += 1;
            counts.entry((&vm.cluster, &moving.to)).or_default().arriving += 1;
        }
        if Mark::Away.is_on(vm) {
            counts.entry((&vm.cluster, &vm.home)).or_default().away += 1;
        }
    }
    counts
}

/// Which storages a card has a gauge for.
#[derive(Clone, Copy)]
pub enum Storages {
    Every,
    Fullest,
}

pub struct Node<'a> {
    pub cluster: &'a str,
    pub name: &'a str,
    pub is_connected: bool,
    pub state: NodeState,
    pub vms: VmCounts,
    /// Unset once it is disconnected, since what it last said may no longer hold.
    status: Option<&'a pb::NodeStatus>,
}

impl<'a> Node<'a> {
    /// Those in trouble first, then those that are out of service, and then the fullest.
    pub fn all(state: &'a State) -> Vec<Self> {
        let by_name = state.nodes.iter().map(|node| ((&node.cluster, &node.name), node));
        let (statuses, counts) = (BTreeMap::from_iter(by_name), vm_counts(state));
        let describe = |node: &'a pb::Presence| {
            let status =
                statuses.get(&(&node.cluster, &node.name)).copied().filter(|_| node.connected);
            let (cluster, name) = (node.cluster.as_str(), node.name.as_str());
            let vms = counts.get(&(cluster, name)).copied().unwrap_or_default();
            let state = NodeState::of(node, status, vms);
            Self { cluster, name, is_connected: node.connected, state, vms, status }
        };
        let mut nodes = Vec::from_iter(state.presences().iter().map(describe));
        nodes.sort_by_cached_key(|node| {
            (node.is_healthy(), node.state == NodeState::Connected, Reverse(node.fill()))
        });
        nodes
    }

    pub fn inventory(&self) -> Option<&'a pb::Inventory> {
        self.status?.inventory.as_ref()
    }

    fn storages(&self) -> impl Iterator<Item = &'a pb::Storage> + use<'a> {
        self.inventory().into_iter().flat_map(|inventory| &inventory.storages)
    }

    pub fn broken_storages(&self) -> impl Iterator<Item = &'a pb::Storage> + use<'a> {
        self.storages().filter(|storage| !storage.trouble.is_empty())
    }

    fn is_healthy(&self) -> bool {
        use NodeState::{Connected, Cordoned, Draining};
        matches!(self.state, Connected | Cordoned | Draining)
            && self.broken_storages().next().is_none()
    }

    /// The fuller of its memory and its own storages, and then its memory. A shared storage tells no node from another.
    fn fill(&self) -> (Fill, Fill) {
        let memory = self.status.zip(self.inventory());
        let memory =
            memory.map(|(status, it)| Fill::of(status.promised_memory_bytes, it.memory_bytes));
        let own = self
            .storages()
            .filter(|it| !it.shared)
            .map(|it| Fill::of(it.used_bytes, it.total_bytes));
        (own.chain(memory).max().unwrap_or_default(), memory.unwrap_or_default())
    }

    pub fn link(&self) -> Link {
        Link::new(link("vms", &[("node", &format!("{}/{}", self.cluster, self.name))]), self.name)
    }

    pub fn card(&self, storages: Storages) -> Card {
        let VmCounts { here, leaving, arriving, away } = self.vms;
        let mut facts = vec![counted(here, "VM")];
        let others = [(leaving, "leaving"), (arriving, "arriving"), (away, "away")];
        facts.extend(
            others.iter().filter(|it| it.0 > 0).map(|(count, what)| format!("{count} {what}")),
        );
        facts.push(format!("cluster {}", self.cluster));
        let version = self.inventory().map(|it| &it.pve_version).filter(|it| !it.is_empty());
        facts.extend(version.map(|version| format!("VE {}", printable(version))));
        let error = |it: &pb::Storage| printable(&format!("{}: {}", it.id, it.trouble));
        Card {
            id: key("node", (self.cluster, self.name)),
            link: self.link(),
            state: self.state.badge(),
            facts: facts.join(" · "),
            gauges: Gauges(self.gauges(storages)),
            storage_errors: self.broken_storages().map(error).collect(),
        }
    }

    fn gauges(&self, storages: Storages) -> Vec<Gauge> {
        let Some((status, inventory)) = self.status.zip(self.inventory()) else {
            return Vec::new();
        };
        let running = inventory.guests.iter().filter(|guest| guest.running);
        let vcpus = running.map(|guest| u64::from(guest.cores) * u64::from(guest.sockets.max(1)));
        let mut gauges = vec![
            Gauge::of_bytes("Memory", status.promised_memory_bytes, inventory.memory_bytes),
            Gauge::of_vcpus(vcpus.fold(0, u64::saturating_add), inventory.cores),
        ];
        let usable = self.storages().filter(|storage| storage.trouble.is_empty());
        let usable = usable.map(|it| Gauge::of_bytes(&it.id, it.used_bytes, it.total_bytes));
        match storages {
            Storages::Every => gauges.extend(usable),
            Storages::Fullest => gauges.extend(usable.max_by_key(|gauge| gauge.fill)),
        }
        gauges
    }
}

#[derive(Template)]
#[template(path = "node.html")]
pub struct Card {
    id: String,
    link: Link,
    state: Badge,
    facts: String,
    gauges: Gauges,
    storage_errors: Vec<String>,
}

impl HtmlSafe for Card {}
