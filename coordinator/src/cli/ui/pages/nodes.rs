//! Nodes and their load.

use std::collections::BTreeMap;

use askama::Template;
use askama::filters::HtmlSafe;
use drover_proto::Size;
use drover_proto::pb::{self, Phase};

use super::parts::{Badge, Bar, Frame, link, when};
use crate::cli::render::text::{counted, printable};
use crate::cli::ui::feed::Picture;

/// From this many percent on, memory or a storage is called nearly full.
const TIGHT: u128 = 90;

#[derive(Template)]
#[template(path = "nodes.html")]
pub struct Nodes {
    frame: Frame,
    cards: Vec<Card>,
    surveyed: String,
}

impl Nodes {
    pub fn new(picture: &Picture) -> Self {
        Self {
            frame: Frame::new(picture, "Nodes", "Nodes"),
            cards: cards(picture, true),
            surveyed: picture.surveyed_ms.map(when).unwrap_or_default(),
        }
    }
}

#[derive(Template)]
#[template(path = "node.html")]
pub struct Card {
    name: String,
    href: String,
    state: Badge,
    pub connected: bool,
    pub well: bool,
    facts: String,
    gauges: Vec<Gauge>,
    troubles: Vec<String>,
}

impl HtmlSafe for Card {}

struct Gauge {
    name: String,
    words: String,
    bar: Bar,
}

impl Gauge {
    fn of_bytes(name: &str, part: u64, whole: u64) -> Self {
        let tight = whole > 0 && u128::from(part) * 100 >= u128::from(whole) * TIGHT;
        let words = format!("{}{} of {}", if tight { "! " } else { "" }, Size(part), Size(whole));
        let bar = Bar::level(if tight { "tight" } else { "level" }, part, whole);
        Self { name: name.into(), words, bar }
    }
}

/// A card has every storage, or else the fullest.
pub fn cards(picture: &Picture, every_storage: bool) -> Vec<Card> {
    let surveyed: BTreeMap<_, _> =
        picture.nodes.iter().map(|node| ((&node.cluster, &node.name), node)).collect();
    let mut vms: BTreeMap<_, usize> = BTreeMap::new();
    for vm in picture.board.vms.values().map(|tracked| &tracked.vm) {
        *vms.entry((&vm.cluster, &vm.node)).or_default() += 1;
    }
    let as_surveyed = |node: &pb::NodeStatus| pb::Presence {
        cluster: node.cluster.clone(),
        name: node.name.clone(),
        connected: node.connected,
        cordoned: node.cordoned,
    };
    let nodes: Vec<pb::Presence> = match &picture.pulse {
        Some(pulse) => pulse.nodes.clone(),
        None => picture.nodes.iter().map(as_surveyed).collect(),
    };
    let describe = |node: &pb::Presence| {
        let key = (&node.cluster, &node.name);
        let vms = vms.get(&key).copied().unwrap_or_default();
        card(node, surveyed.get(&key).copied(), vms, every_storage)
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
    let (look, word) = match inventory {
        _ if !node.connected => (Phase::Failed, "disconnected"),
        None if status.is_some_and(|status| status.connected) => (Phase::Unknown, "not answering"),
        Some(inventory) if !inventory.quorate => (Phase::Missing, "no quorum"),
        _ if node.cordoned => (Phase::Stopped, "cordoned"),
        _ => (Phase::Ready, "connected"),
    };
    let mut facts = vec![counted(vms, "VM"), format!("cluster {}", node.cluster)];
    let (mut gauges, mut troubles) = (Vec::new(), Vec::new());
    if let Some((status, inventory)) = status.zip(inventory) {
        let version = &inventory.pve_version;
        facts.extend((!version.is_empty()).then(|| format!("VE {}", printable(version))));
        gauges.push(Gauge::of_bytes(
            "Memory",
            status.promised_memory_bytes,
            inventory.memory_bytes,
        ));
        let running = inventory.guests.iter().filter(|guest| guest.running);
        let vcpus = running.map(|guest| u64::from(guest.cores) * u64::from(guest.sockets.max(1)));
        let vcpus = vcpus.fold(0, u64::saturating_add);
        gauges.push(Gauge {
            name: "vCPUs".into(),
            words: format!("{vcpus} on {} cores", inventory.cores),
            bar: Bar::level("level", vcpus, inventory.cores.into()),
        });
        let (mut usable, troubled): (Vec<_>, Vec<_>) =
            inventory.storages.iter().partition(|storage| storage.trouble.is_empty());
        if !every_storage {
            let fill = |it: &&pb::Storage| {
                (u128::from(it.used_bytes) << 32).checked_div(it.total_bytes.into())
            };
            usable = Vec::from_iter(usable.into_iter().max_by_key(fill));
        }
        gauges
            .extend(usable.iter().map(|it| Gauge::of_bytes(&it.id, it.used_bytes, it.total_bytes)));
        troubles.extend(troubled.iter().map(|it| printable(&format!("{}: {}", it.id, it.trouble))));
    }
    Card {
        name: node.name.clone(),
        href: link("vms", &[("node", &format!("{}/{}", node.cluster, node.name))]),
        state: Badge::like(look, word),
        connected: node.connected,
        well: matches!(look, Phase::Ready | Phase::Stopped) && troubles.is_empty(),
        facts: facts.join(" · "),
        gauges,
        troubles,
    }
}
