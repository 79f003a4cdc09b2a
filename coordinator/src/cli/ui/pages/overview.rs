//! The first page: what is wrong, what is in progress, and what there is.

use askama::Template;
use drover_client::Health;
use drover_proto::pb::{self, Phase};

use super::applies::Commands;
use super::nodes::{Card, cards};
use super::widgets::{Badge, Bar, Frame, Hint, PhaseCounts, link, vm_link};
use crate::cli::render::text::{amounts, counted, grouped, printable};
use crate::cli::render::{failures, text};
use crate::cli::ui::mirror::State;

/// Beyond this many VMs, a group is a bar instead of a tile for each.
const MAX_TILES: usize = 1000;
/// Up to this many, each tile has room for its VM's name.
const MAX_LABELS: usize = 60;
const MAX_GROUPS: usize = 40;
const MAX_NODES: usize = 8;
const MAX_TRANSFERS: usize = 10;
const MAX_FAILURE_GROUPS: usize = 5;
const MAX_NAMES: usize = 3;

#[derive(Template)]
#[template(path = "overview.html")]
pub struct Overview {
    frame: Frame,
    headline: String,
    counts: Vec<Count>,
    halts: Vec<(String, Hint)>,
    failure_groups: Truncated<FailureGroup>,
    transfers: Truncated<Transfer>,
    groups: Truncated<Group>,
    labelled: bool,
    nodes: Truncated<Card>,
    commands: Commands,
}

/// The first of a list, and how many more there are.
struct Truncated<T> {
    shown: Vec<T>,
    more: usize,
}

impl<T> Truncated<T> {
    fn of(all: impl ExactSizeIterator<Item = T>, max: usize) -> Self {
        let more = all.len().saturating_sub(max);
        Self { shown: all.take(max).collect(), more }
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

/// VMs that are unhealthy for the same cause.
struct FailureGroup {
    badge: Badge,
    vms: Truncated<Tile>,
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
    pub fn new(state: &State, commands: Commands) -> Self {
        let vms = state.watch.vms();
        let counts = PhaseCounts::of(&vms);
        let count = |&(phase, count): &(Phase, u64)| Count {
            badge: Badge::of(phase),
            count,
            href: link("vms", &[("phase", phase.name())]),
        };
        let unhealthy = vms.iter().copied().filter(|vm| Health::of(vm) == Health::Unhealthy);
        let failure_groups = grouped(unhealthy, |vm| failures::group_key(vm));
        let groups = Vec::from_iter(vms.chunk_by(|a, b| a.fleet == b.fleet && a.group == b.group));
        let now = state.started.elapsed();
        let transfers = state.watch.transfers.iter();
        let transfers = transfers.map(|(it, meter)| transfer(it, meter.rate(now)));
        let mut nodes = cards(state, false);
        if nodes.len() > MAX_NODES {
            nodes.sort_by_key(|node| node.healthy);
        }
        let headline = format!(
            "{} in {} · {} of {} connected",
            counted(vms.len(), "VM"),
            counted(vms.chunk_by(|a, b| a.fleet == b.fleet).count(), "fleet"),
            nodes.iter().filter(|node| node.connected).count(),
            counted(nodes.len(), "node"),
        );
        let tiled = vms.len() <= MAX_TILES;
        Self {
            frame: Frame::new(state, "Overview", "Overview"),
            headline,
            counts: counts.0.iter().map(count).collect(),
            halts: state
                .watch
                .halts
                .iter()
                .map(|it| (printable(&it.message), Hint::of(it)))
                .collect(),
            failure_groups: Truncated::of(
                failure_groups.iter().map(|(_, vms)| failure_group(vms)),
                MAX_FAILURE_GROUPS,
            ),
            transfers: Truncated::of(transfers, MAX_TRANSFERS),
            groups: Truncated::of(groups.iter().map(|vms| group(vms, tiled)), MAX_GROUPS),
            nodes: Truncated::of(nodes.into_iter(), MAX_NODES),
            labelled: vms.len() <= MAX_LABELS,
            commands,
        }
    }
}

fn tile(vm: &pb::VmStatus, title: String) -> Tile {
    let (class, href) = (text::phase_word(vm.phase()), vm_link(&vm.fleet, &vm.name));
    Tile { class, name: vm.name.clone(), title, href }
}

fn failure_group(vms: &[&pb::VmStatus]) -> FailureGroup {
    let first = vms[0];
    let failure = first.failure.clone().unwrap_or_default();
    let named = vms.iter().map(|vm| tile(vm, format!("{}/{}", vm.fleet, vm.name)));
    FailureGroup {
        badge: Badge::styled(first.phase(), failures::label(first)),
        vms: Truncated::of(named, MAX_NAMES),
        href: link("vms", &[("phase", first.phase().name())]),
        message: printable(failures::message(first)),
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
    let (fleet, group) = (&vms[0].fleet, &vms[0].group);
    let counts = PhaseCounts::of(vms);
    let title = |vm: &pb::VmStatus| format!("{} on {}: {}", vm.name, vm.node, vm.phase());
    Group {
        name: format!("{fleet} / {group}"),
        href: link("vms", &[("fleet", fleet), ("group", group)]),
        badges: counts.badges(),
        tiles: vms.iter().filter(|_| tiled).map(|vm| tile(vm, title(vm))).collect(),
        bar: counts.bar(),
    }
}
