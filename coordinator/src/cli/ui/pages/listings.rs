//! The overview's short lists of VMs: those that move, bake, wait for a hook or expire.

use askama::Template;
use askama::filters::HtmlSafe;
use drover_proto::pb;

use super::marks::{Mark, expires, route};
use super::widgets::{Bar, Link, key};
use crate::cli::render::text::{amounts, counted, printable};

const MAX_ROWS: usize = 6;

#[derive(Template)]
#[template(path = "listing.html")]
pub struct Listing {
    id: &'static str,
    title: &'static str,
    summary: String,
    rows: Vec<Row>,
    more: Option<Link>,
}

impl HtmlSafe for Listing {}

struct Row {
    id: String,
    vm: Link,
    words: String,
    figure: String,
    bar: Option<Bar>,
}

/// What a row says of its VM, and the figure at its end.
type Cells = (String, String);

impl Listing {
    fn new(
        (id, title, mark): (&'static str, &'static str, Mark),
        vms: &[&pb::VmStatus],
        cells: impl Fn(&pb::VmStatus) -> Cells,
    ) -> Self {
        let row = |vm: &&pb::VmStatus| {
            let (words, figure) = cells(vm);
            let progress = vm.progress.filter(|it| it.total_bytes > 0 && mark != Mark::Expiry);
            let bar = progress.map(|it| Bar::level("level", it.done_bytes, it.total_bytes));
            Row { id: key(id, &vm.uid), vm: Link::to_vm(vm), words, figure, bar }
        };
        let more = vms.len().saturating_sub(MAX_ROWS);
        Self {
            id,
            title,
            summary: counted(vms.len(), "VM"),
            rows: vms.iter().take(MAX_ROWS).map(row).collect(),
            more: (more > 0).then(|| Link::new(mark.link(), format!("and {more} more"))),
        }
    }

    /// Those under way first.
    pub fn moves(vms: &[&pb::VmStatus]) -> Self {
        let is_queued = |vm: &&pb::VmStatus| vm.moving.as_ref().is_some_and(|it| it.queued);
        let mut vms = having(vms, |vm| Mark::Moving.is_on(vm));
        vms.sort_by_key(is_queued);
        let queued = vms.iter().copied().filter(is_queued).count();
        let listing = Self::new(("moves", "Moves", Mark::Moving), &vms, |vm| {
            work(vm.moving.as_ref().map(route).unwrap_or_default(), vm)
        });
        Self { summary: format!("{} under way, {queued} queued", vms.len() - queued), ..listing }
    }

    pub fn hooks(vms: &[&pb::VmStatus]) -> Self {
        let mut vms = having(vms, |vm| vm.awaits_hook);
        vms.sort_by_key(|vm| vm.detail.starts_with("queued"));
        Self::new(("hooks", "Hooks", Mark::Hook), &vms, |vm| (vm.detail.clone(), String::new()))
    }

    pub fn bakes(vms: &[&pb::VmStatus]) -> Self {
        let vms = having(vms, |vm| vm.bakes);
        Self::new(("bakes", "Bakes", Mark::Baking), &vms, |vm| work(vm.node.clone(), vm))
    }

    /// The soonest first.
    pub fn expiries(vms: &[&pb::VmStatus]) -> Self {
        let mut vms = having(vms, |vm| Mark::Expiry.is_on(vm));
        vms.sort_by_key(|vm| vm.expiry.as_ref().map(|it| (it.due_ms == 0, it.due_ms, it.seconds)));
        Self::new(("expiry", "Expiry", Mark::Expiry), &vms, |vm| {
            (String::new(), vm.expiry.as_ref().map(expires).unwrap_or_default())
        })
    }
}

fn having<'a>(
    vms: &[&'a pb::VmStatus],
    test: impl Fn(&pb::VmStatus) -> bool,
) -> Vec<&'a pb::VmStatus> {
    vms.iter().copied().filter(|vm| test(vm)).collect()
}

fn work(place: String, vm: &pb::VmStatus) -> Cells {
    let words = if vm.detail.is_empty() { place } else { format!("{place} · {}", vm.detail) };
    (words, vm.progress.map(|it| amounts(it, None)).unwrap_or_default())
}
