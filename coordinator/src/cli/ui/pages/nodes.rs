//! Nodes and their load.

use std::collections::BTreeMap;

use askama::Template;
use askama::filters::HtmlSafe;
use drover_proto::Size;
use drover_proto::pb::{self, Phase};

use super::widgets::{Badge, Bar, Frame, link, local_time};
use crate::cli::render::text::{counted, printable};
use crate::cli::ui::mirror::State;

/// From this many percent on, memory or a storage is called nearly full.
const NEARLY_FULL_PERCENT: u128 = 90;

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
        Self { frame: Frame::new(state, "Nodes", "Nodes"), cards: cards(state, true), fetched_at }
    }
}

#[derive(Template)]
#[template(path = "node.html")]
pub struct Card {
    name: String,
    href: String,
    state: Badge,
    pub connected: bool,
    pub healthy: bool,
    facts: String,
    gauges: Vec<Gauge>,
    storage_errors: Vec<String>,
}

impl HtmlSafe for Card {}

struct Gauge {
    name: String,
    words: String,
    bar: Bar,
}

impl Gauge {
    fn of_bytes(name: &str, used: u64, total: u64) -> Self {
        let percent = (u128::from(used) * 100).checked_div(total.into()).unwrap_or(0);
        let (sign, class) =
            if percent < NEARLY_FULL_PERCENT { ("", "level") } else { ("! ", "nearly-full") };
        let words = format!("{sign}{} of {}", Size(used), Size(total));
        Self { name: name.into(), words, bar: Bar::level(class, used, total) }
    }
}

/// One card per node, with every storage or only the fullest.
pub fn cards(state: &State, every_storage: bool) -> Vec<Card> {
    let statuses: BTreeMap<_, _> =
        state.nodes.iter().map(|node| ((&node.cluster, &node.name), node)).collect();
    let mut vms: BTreeMap<_, usize> = BTreeMap::new();
    for vm in state.watch.tracked.values().map(|tracked| &tracked.vm) {
        *vms.entry((&vm.cluster, &vm.node)).or_default() += 1;
    }
    let to_presence = |node: &pb::NodeStatus| pb::Presence {
        cluster: node.cluster.clone(),
        name: node.name.clone(),
        connected: node.connected,
        cordoned: node.cordoned,
    };
    let nodes: Vec<pb::Presence> = match &state.pulse {
        Some(pulse) => pulse.nodes.clone(),
        None => state.nodes.iter().map(to_presence).collect(),
    };
    let describe = |node: &pb::Presence| {
        let key = (&node.cluster, &node.name);
        let vms = vms.get(&key).copied().unwrap_or_default();
        card(node, statuses.get(&key).copied(), vms, every_storage)
    };
    nodes.iter().map(describe).collect()
}

fn card(
    node: &pb::Presence,
    status: Option<&pb::NodeStatus>,
    vms: usize,
    every_storage: bool,
) -> Card {
    let inventory = status.and_then(|status| status.inventory.as_ref());
    let (style, word) = match inventory {
        _ if !node.connected => (Phase::Failed, "disconnected"),
        None if status.is_some_and(|status| status.connected) => (Phase::Unknown, "not answering"),
        Some(inventory) if !inventory.quorate => (Phase::Missing, "no quorum"),
        _ if node.cordoned => (Phase::Stopped, "cordoned"),
        _ => (Phase::Ready, "connected"),
    };
    let mut facts = vec![counted(vms, "VM"), format!("cluster {}", node.cluster)];
    let (mut gauges, mut storage_errors) = (Vec::new(), Vec::new());
    if let Some((status, inventory)) = status.zip(inventory) {
        let version = &inventory.pve_version;
        facts.extend((!version.is_empty()).then(|| format!("VE {}", printable(version))));
        let reserved = status.promised_memory_bytes;
        gauges.push(Gauge::of_bytes("Memory", reserved, inventory.memory_bytes));
        let running = inventory.guests.iter().filter(|guest| guest.running);
        let vcpus = running.map(|guest| u64::from(guest.cores) * u64::from(guest.sockets.max(1)));
        let vcpus = vcpus.fold(0, u64::saturating_add);
        gauges.push(Gauge {
            name: "vCPUs".into(),
            words: format!("{vcpus} on {} cores", inventory.cores),
            bar: Bar::level("level", vcpus, inventory.cores.into()),
        });
        let (mut usable, broken): (Vec<_>, Vec<_>) =
            inventory.storages.iter().partition(|storage| storage.trouble.is_empty());
        if !every_storage {
            let fill = |it: &&pb::Storage| {
                (u128::from(it.used_bytes) << 32).checked_div(it.total_bytes.into())
            };
            usable = Vec::from_iter(usable.into_iter().max_by_key(fill));
        }
        gauges
            .extend(usable.iter().map(|it| Gauge::of_bytes(&it.id, it.used_bytes, it.total_bytes)));
        storage_errors
            .extend(broken.iter().map(|it| printable(&format!("{}: {}", it.id, it.trouble))));
    }
    Card {
        name: node.name.clone(),
        href: link("vms", &[("node", &format!("{}/{}", node.cluster, node.name))]),
        state: Badge::styled(style, word),
        connected: node.connected,
        healthy: matches!(style, Phase::Ready | Phase::Stopped) && storage_errors.is_empty(),
        facts: facts.join(" · "),
        gauges,
        storage_errors,
    }
}
