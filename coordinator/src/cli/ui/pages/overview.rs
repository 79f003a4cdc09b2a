//! The first page: what is wrong, what is in progress, and what there is.

use askama::Template;
use drover_client::RateMeter;
use drover_proto::pb::{self, Phase};

use super::applies::Commands;
use super::attention::Attention;
use super::listings::Listing;
use super::nodes::{Card, Node, Storages};
use super::quotas::Quotas;
use super::widgets::{Badge, Bar, Frame, PhaseCounts, group_link, key, link, vm_link};
use crate::cli::render::text::{amounts, counted, phase_word, printable};
use crate::cli::ui::mirror::State;

/// Beyond this many VMs, a group is a bar instead of a tile for each.
const MAX_TILES: usize = 1000;
/// Up to this many, each tile has room for its VM's name.
const MAX_LABELS: usize = 60;
const MAX_GROUPS: usize = 40;
const MAX_NODES: usize = 8;
const MAX_TRANSFERS: usize = 10;

#[derive(Template)]
#[template(path = "overview.html")]
pub struct Overview<'a> {
    frame: Frame,
    state: &'a State,
    headline: String,
    counts: PhaseCounts,
    attention: Attention,
    work: [Listing; 3],
    transfers: Truncated<&'a (pb::Transfer, RateMeter)>,
    groups: Truncated<Vec<&'a pb::VmStatus>>,
    nodes: Truncated<Card>,
    expiries: Listing,
    quotas: Quotas<'a>,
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
        let groups = vms.chunk_by(|a, b| a.fleet == b.fleet && a.group == b.group);
        let nodes = Node::all(state);
        let headline = format!(
            "{} in {} · {} of {} connected",
            counted(vms.len(), "VM"),
            counted(vms.chunk_by(|a, b| a.fleet == b.fleet).count(), "fleet"),
            nodes.iter().filter(|node| node.is_connected).count(),
            counted(nodes.len(), "node"),
        );
        // The transfer of a bake has the uid of its VM, which is listed under the bakes.
        let transfers = state.watch.transfers.iter();
        let transfers = transfers.filter(|(it, _)| !state.watch.tracked.contains_key(&it.id));
        Self {
            frame: Frame::new(state, "Overview", "Overview"),
            state,
            headline,
            counts: PhaseCounts::of(&vms),
            attention: Attention::new(state, &vms, &nodes),
            work: [Listing::moves(&vms), Listing::hooks(&vms), Listing::bakes(&vms)],
            transfers: truncated(transfers, MAX_TRANSFERS),
            groups: truncated(groups.map(<[_]>::to_vec), MAX_GROUPS),
            nodes: truncated(nodes.iter().map(|node| node.card(Storages::Fullest)), MAX_NODES),
            expiries: Listing::expiries(&vms),
            quotas: Quotas::new(&state.quotas),
            commands,
        }
    }
}

fn phase_link(phase: Phase) -> String {
    link("vms", &[("phase", phase.name())])
}
