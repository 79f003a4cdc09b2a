//! The list of VMs, and its filters.

use std::collections::BTreeSet;

use askama::Template;
use drover_proto::pb;
use serde::Deserialize;

use super::marks::Mark;
use super::widgets::{Badge, Frame, PHASES, Pager, PhaseCounts, Prose, ROWS, key, link, vm_link};
use crate::cli::render::text::{amounts, counted, printable};
use crate::cli::ui::mirror::State;

/// An empty field matches every VM.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filter {
    /// Words, each of which must occur somewhere in the VM's row or tags.
    pub q: String,
    pub fleet: String,
    pub group: String,
    /// `CLUSTER/NODE`.
    pub node: String,
    pub phase: String,
    /// The name of a [`Mark`].
    pub with: String,
    pub page: u32,
}

/// How well a VM fits a word of the search. The best comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    /// It is the VM's name, VMID or address.
    Names,
    /// It is its fleet, group, node or phase, or a tag.
    Describes,
    Occurs,
}

/// The fit of each word, the best first, unless one does not occur. The words are in lower case.
fn fits(vm: &pb::VmStatus, words: &[String]) -> Option<Vec<Fit>> {
    if words.is_empty() {
        return Some(Vec::new());
    }
    let pb::VmStatus { fleet, name, group, vmid, node, .. } = vm;
    let names = format!("{name} {fleet}/{name} {vmid} {}", vm.ips.join(" ")).to_lowercase();
    let traits =
        format!("{fleet} {group} {node} {} {}", vm.phase(), vm.tags.join(" ")).to_lowercase();
    let note = note(vm).to_lowercase();
    let fit = |word: &String| match () {
        () if names.split(' ').any(|it| it == word) => Some(Fit::Names),
        () if traits.split(' ').any(|it| it == word) => Some(Fit::Describes),
        () => [&names, &traits, &note].iter().any(|it| it.contains(word)).then_some(Fit::Occurs),
    };
    let mut fits = words.iter().map(fit).collect::<Option<Vec<_>>>()?;
    fits.sort();
    Some(fits)
}

impl Filter {
    /// Those that fit the search best come first.
    fn select<'a>(&self, vms: &[&'a pb::VmStatus]) -> Vec<&'a pb::VmStatus> {
        let words = Vec::from_iter(self.q.split_whitespace().map(str::to_lowercase));
        let chosen = vms.iter().copied().filter(|vm| self.has_chosen(vm));
        let mut found = Vec::from_iter(chosen.filter_map(|vm| Some((fits(vm, &words)?, vm))));
        found.sort_by(|a, b| a.0.cmp(&b.0));
        found.into_iter().map(|(_, vm)| vm).collect()
    }

    /// By the dropdowns alone.
    fn has_chosen(&self, vm: &pb::VmStatus) -> bool {
        let is = |wanted: &str, value: &str| wanted.is_empty() || wanted == value;
        is(&self.fleet, &vm.fleet)
            && is(&self.group, &vm.group)
            && (self.node.is_empty()
                || self.node.split_once('/') == Some((vm.cluster.as_str(), vm.node.as_str())))
            && is(&self.phase, vm.phase().name())
            && (self.with.is_empty()
                || Mark::ALL.iter().any(|mark| mark.name() == self.with && mark.is_on(vm)))
    }

    fn link(&self) -> String {
        let Self { q, fleet, group, node, phase, with, .. } = self;
        let query: [(&str, &str); 6] = [
            ("q", q),
            ("fleet", fleet),
            ("group", group),
            ("node", node),
            ("phase", phase),
            ("with", with),
        ];
        link("vms", &query)
    }
}

#[derive(Template)]
#[template(path = "vms.html")]
pub struct Vms<'a> {
    frame: Frame,
    search: String,
    dropdowns: [Dropdown; 5],
    total: usize,
    found: Vec<&'a pb::VmStatus>,
    pager: Pager,
}

struct Dropdown {
    key: &'static str,
    label: &'static str,
    values: Vec<String>,
    chosen: String,
}

impl<'a> Vms<'a> {
    pub fn new(state: &'a State, filter: Filter) -> Self {
        let all = state.watch.vms();
        let found = filter.select(&all);
        let pager = Pager::new(found.len(), filter.page, filter.link());
        let fleets = BTreeSet::from_iter(all.iter().map(|vm| &vm.fleet)).into_iter().cloned();
        let groups = BTreeSet::from_iter(all.iter().map(|vm| &vm.group)).into_iter().cloned();
        let nodes = BTreeSet::from_iter(all.iter().map(|vm| (&vm.cluster, &vm.node)));
        let nodes = nodes.iter().map(|(cluster, node)| format!("{cluster}/{node}"));
        let dropdown = |key, label, mut values: Vec<String>, chosen: String| {
            // The chosen value stays in the list when its last VM has gone.
            if !chosen.is_empty() && !values.contains(&chosen) {
                values.push(chosen.clone());
            }
            Dropdown { key, label, values, chosen }
        };
        let dropdowns = [
            dropdown("fleet", "Fleet", fleets.collect(), filter.fleet),
            dropdown("group", "Group", groups.collect(), filter.group),
            dropdown("node", "Node", nodes.collect(), filter.node),
            dropdown("phase", "Phase", PHASES.map(|it| it.to_string()).into(), filter.phase),
            dropdown("with", "With", Mark::ALL.map(|it| it.name().into()).into(), filter.with),
        ];
        let frame = Frame::new(state, "VMs", "VMs");
        Self { frame, search: filter.q, dropdowns, total: all.len(), found, pager }
    }

    fn rows(&self) -> impl Iterator<Item = &pb::VmStatus> {
        self.found.iter().copied().skip(self.pager.skip).take(ROWS as usize)
    }
}

/// What has gone wrong with a VM, or what it does now.
pub fn activity(vm: &pb::VmStatus) -> Option<String> {
    match (&vm.failure, vm.progress) {
        (Some(failure), _) => Some(format!("{}: {failure}", failure.reason())),
        (None, Some(progress)) => Some(format!("{} {}", vm.detail, amounts(progress, None))),
        (None, None) => Some(vm.detail.clone()).filter(|detail| !detail.is_empty()),
    }
}

/// The most important facts about a VM, for its row.
fn note(vm: &pb::VmStatus) -> String {
    // Broken rules, a refusing hook and a suspended expiry have a warning each, and are told by their marks.
    let is_suspended = vm.expiry.as_ref().is_some_and(|it| !it.suspended.is_empty());
    let told = vm.broken_rules.len()
        + usize::from(!vm.hook_refusal.is_empty())
        + usize::from(is_suspended);
    let warning = || vm.warnings.first().filter(|_| vm.warnings.len() > told).cloned();
    let marks = Mark::ALL.into_iter().filter_map(|mark| mark.words(vm));
    Vec::from_iter(activity(vm).or_else(warning).into_iter().chain(marks)).join(" · ")
}
