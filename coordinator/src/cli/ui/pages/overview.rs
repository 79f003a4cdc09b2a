//! The first page: what is wrong, what is in progress, and what there is.

use askama::Template;
use drover_client::{Health, RateMeter};
use drover_proto::pb::{self, Phase};

use super::applies::Commands;
use super::nodes::{Card, cards};
use super::widgets::{Badge, Bar, Frame, Hint, PhaseCounts, group_link, link, vm_link};
use crate::cli::render::failures;
use crate::cli::render::text::{amounts, counted, grouped, phase_word, printable};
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
pub struct Overview<'a> {
    frame: Frame,
    state: &'a State,
    headline: String,
    counts: PhaseCounts,
    /// VMs that are unhealthy for the same cause.
    failure_groups: Truncated<Truncated<&'a pb::VmStatus>>,
    transfers: Truncated<&'a (pb::Transfer, RateMeter)>,
    groups: Truncated<Vec<&'a pb::VmStatus>>,
    nodes: Truncated<Card>,
    commands: Commands,
}

/// The first of a list, and how many more there are.
struct Truncated<T> {
    shown: Vec<T>,
    more: usize,
}

fn truncated<T>(all: impl IntoIterator<Item = T>, max: usize) -> Truncated<T> {
    let mut all = all.into_iter();
    Truncated { shown: all.by_ref().take(max).collect(), more: all.count() }
}

impl<'a> Overview<'a> {
    pub fn new(state: &'a State, commands: Commands) -> Self {
        let vms = state.watch.vms();
        let unhealthy = vms.iter().copied().filter(|vm| Health::of(vm) == Health::Unhealthy);
        let alike = grouped(unhealthy, |vm| failures::group_key(vm)).into_iter();
        let groups = vms.chunk_by(|a, b| a.fleet == b.fleet && a.group == b.group);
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
        let failure_groups = alike.map(|(_, vms)| truncated(vms, MAX_NAMES));
        Self {
            frame: Frame::new(state, "Overview", "Overview"),
            state,
            headline,
            counts: PhaseCounts::of(&vms),
            failure_groups: truncated(failure_groups, MAX_FAILURE_GROUPS),
            transfers: truncated(&state.watch.transfers, MAX_TRANSFERS),
            groups: truncated(groups.map(<[_]>::to_vec), MAX_GROUPS),
            nodes: truncated(nodes, MAX_NODES),
            commands,
        }
    }
}

fn phase_link(phase: Phase) -> String {
    link("vms", &[("phase", phase.name())])
}
