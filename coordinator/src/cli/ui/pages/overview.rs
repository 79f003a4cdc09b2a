//! The first page: what is wrong, what is under way, and what there is.

use askama::Template;
use drover_proto::pb::{self, Phase};

use super::applies::Commands;
use super::nodes::{Card, cards};
use super::parts::{Badge, Bar, Census, Frame, Hint, link, vm_link};
use crate::cli::render::text::{amounts, counted, grouped, lower, printable};
use crate::cli::render::trouble;
use crate::cli::ui::feed::Picture;

/// Beyond this many VMs, a group is a bar instead of a tile for each.
const MOST_TILES: usize = 1000;
/// Up to this many, each tile has room for its VM's name.
const MOST_LABELS: usize = 60;
const MOST_GROUPS: usize = 40;
const MOST_NODES: usize = 8;
const MOST_TRANSFERS: usize = 10;
const MOST_TROUBLES: usize = 5;
const NAMED: usize = 3;

#[derive(Template)]
#[template(path = "overview.html")]
pub struct Overview {
    frame: Frame,
    headline: String,
    counts: Vec<Count>,
    halts: Vec<(String, Hint)>,
    troubles: Few<Trouble>,
    transfers: Few<Transfer>,
    groups: Few<Group>,
    labelled: bool,
    nodes: Few<Card>,
    commands: Commands,
}

/// The first of a list, and how many more there are.
struct Few<T> {
    shown: Vec<T>,
    more: usize,
}

impl<T> Few<T> {
    fn of(all: impl ExactSizeIterator<Item = T>, most: usize) -> Self {
        let more = all.len().saturating_sub(most);
        Self { shown: all.take(most).collect(), more }
    }
}

struct Count {
    badge: Badge,
    count: u64,
    href: String,
}

struct Tile {
    class: String,
    name: String,
    title: String,
    href: String,
}

/// VMs that are ill for the same cause.
struct Trouble {
    badge: Badge,
    vms: Few<Tile>,
    href: String,
    message: String,
    hint: Hint,
}

struct Transfer {
    name: String,
    activity: String,
    amounts: String,
    bar: Bar,
}

struct Group {
    name: String,
    href: String,
    badges: Vec<Badge>,
    tiles: Vec<Tile>,
    bar: Bar,
}

impl Overview {
    pub fn new(picture: &Picture, commands: Commands) -> Self {
        let vms = Vec::from_iter(picture.board.in_order().into_iter().map(|tracked| &tracked.vm));
        let census = Census::of(vms.iter().copied());
        let count = |&(phase, count): &(Phase, u64)| Count {
            badge: Badge::of(phase),
            count,
            href: link("vms", &[("phase", &phase.to_string())]),
        };
        let ill = vms.iter().copied().filter(|vm| is_ill(vm));
        let troubles = grouped(ill, |vm| trouble::kind(vm));
        let groups = Vec::from_iter(vms.chunk_by(|a, b| a.fleet == b.fleet && a.group == b.group));
        let now = picture.began.elapsed();
        let transfers = picture.board.transfers.iter();
        let transfers = transfers.map(|(it, meter)| transfer(it, meter.rate(now)));
        let mut nodes = cards(picture, false);
        if nodes.len() > MOST_NODES {
            nodes.sort_by_key(|node| node.well);
        }
        let headline = format!(
            "{} in {} · {} of {} connected",
            counted(vms.len(), "VM"),
            counted(vms.chunk_by(|a, b| a.fleet == b.fleet).count(), "fleet"),
            nodes.iter().filter(|node| node.connected).count(),
            counted(nodes.len(), "node"),
        );
        let tiled = vms.len() <= MOST_TILES;
        Self {
            frame: Frame::new(picture, "Overview", "Overview"),
            headline,
            counts: census.0.iter().map(count).collect(),
            halts: picture.halts.iter().map(|it| (printable(&it.message), Hint::of(it))).collect(),
            troubles: Few::of(troubles.iter().map(|(_, vms)| alike(vms)), MOST_TROUBLES),
            transfers: Few::of(transfers, MOST_TRANSFERS),
            groups: Few::of(groups.iter().map(|vms| group(vms, tiled)), MOST_GROUPS),
            nodes: Few::of(nodes.into_iter(), MOST_NODES),
            labelled: vms.len() <= MOST_LABELS,
            commands,
        }
    }
}

fn is_ill(vm: &pb::VmStatus) -> bool {
    matches!(vm.phase(), Phase::Failed | Phase::Missing | Phase::Unknown)
}

fn tile(vm: &pb::VmStatus, title: String) -> Tile {
    Tile {
        class: lower(vm.phase()),
        name: vm.name.clone(),
        title,
        href: vm_link(&vm.fleet, &vm.name),
    }
}

fn alike(vms: &[&pb::VmStatus]) -> Trouble {
    let first = vms.first().copied().cloned().unwrap_or_default();
    let failure = first.failure.clone().unwrap_or_default();
    let named = vms.iter().map(|vm| tile(vm, format!("{}/{}", vm.fleet, vm.name)));
    Trouble {
        badge: Badge::like(first.phase(), trouble::label(&first)),
        vms: Few::of(named, NAMED),
        href: link("vms", &[("phase", &first.phase().to_string())]),
        message: printable(if first.failure.is_some() { &failure.message } else { &first.detail }),
        hint: Hint::of(&failure),
    }
}

fn transfer(transfer: &pb::Transfer, rate: Option<u64>) -> Transfer {
    let place = if transfer.node.is_empty() { "coordinator" } else { &transfer.node };
    let progress = transfer.progress.unwrap_or_default();
    Transfer {
        name: printable(&transfer.name),
        activity: printable(&format!("{place} · {}", transfer.activity)),
        amounts: transfer.progress.map(|it| amounts(it, rate)).unwrap_or_default(),
        bar: Bar::level("level", progress.done_bytes, progress.total_bytes),
    }
}

fn group(vms: &[&pb::VmStatus], tiled: bool) -> Group {
    let (fleet, group) = vms.first().map_or(("", ""), |vm| (vm.fleet.as_str(), vm.group.as_str()));
    let census = Census::of(vms.iter().copied());
    let title = |vm: &pb::VmStatus| format!("{} on {}: {}", vm.name, vm.node, vm.phase());
    Group {
        name: format!("{fleet} / {group}"),
        href: link("vms", &[("fleet", fleet), ("group", group)]),
        badges: census.badges(),
        tiles: vms.iter().filter(|_| tiled).map(|vm| tile(vm, title(vm))).collect(),
        bar: census.bar(),
    }
}
