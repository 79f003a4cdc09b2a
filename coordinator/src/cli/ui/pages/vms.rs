//! The list of VMs, and its filters.

use std::collections::BTreeSet;

use askama::Template;
use drover_proto::pb;
use serde::Deserialize;

use super::widgets::{Badge, Frame, PHASES, Pager, PhaseCounts, ROWS, link, vm_link};
use crate::cli::render::drift;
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
    pub page: u32,
}

impl Filter {
    fn matches(&self, vm: &pb::VmStatus) -> bool {
        let is = |wanted: &str, value: &str| wanted.is_empty() || wanted == value;
        let text = || {
            let (ips, tags) = (vm.ips.join(" "), vm.tags.join(" "));
            let pb::VmStatus { fleet, name, group, vmid, node, .. } = vm;
            let (phase, note) = (vm.phase(), note(vm));
            format!("{fleet}/{name} {group} {vmid} {node} {phase} {ips} {tags} {note}")
                .to_lowercase()
        };
        is(&self.fleet, &vm.fleet)
            && is(&self.group, &vm.group)
            && (self.node.is_empty()
                || self.node.split_once('/') == Some((vm.cluster.as_str(), vm.node.as_str())))
            && (self.phase.is_empty() || self.phase == vm.phase().name())
            && self.q.split_whitespace().all(|word| text().contains(&word.to_lowercase()))
    }

    fn link(&self) -> String {
        let Self { q, fleet, group, node, phase, .. } = self;
        let query: [(&str, &str); 5] =
            [("q", q), ("fleet", fleet), ("group", group), ("node", node), ("phase", phase)];
        link("vms", &query)
    }
}

#[derive(Template)]
#[template(path = "vms.html")]
pub struct Vms<'a> {
    frame: Frame,
    search: String,
    dropdowns: [Dropdown; 4],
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
        let found = Vec::from_iter(all.iter().copied().filter(|vm| filter.matches(vm)));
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
        ];
        let frame = Frame::new(state, "VMs", "VMs");
        Self { frame, search: filter.q, dropdowns, total: all.len(), found, pager }
    }

    fn rows(&self) -> impl Iterator<Item = &pb::VmStatus> {
        self.found.iter().copied().skip(self.pager.skip).take(ROWS as usize)
    }
}

/// The most important fact about a VM, for its row.
pub fn note(vm: &pb::VmStatus) -> String {
    match (&vm.failure, vm.progress) {
        (Some(failure), _) => format!("{}: {failure}", failure.reason()),
        (None, Some(progress)) => format!("{} {}", vm.detail, amounts(progress, None)),
        _ if !vm.detail.is_empty() => vm.detail.clone(),
        _ if drift::has_drifted(vm) => "has drifted".into(),
        _ if drift::owes_restart(vm) => "owes a restart".into(),
        _ => vm.warnings.first().cloned().unwrap_or_default(),
    }
}
