//! The list of VMs, and its filters.

use std::collections::BTreeSet;

use askama::Template;
use drover_proto::pb;
use serde::Deserialize;

use super::widgets::{Badge, Choice, Frame, PHASES, Pager, PhaseCounts, ROWS, link, vm_link};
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
        link(
            "vms",
            &[("q", q), ("fleet", fleet), ("group", group), ("node", node), ("phase", phase)],
        )
    }
}

#[derive(Template)]
#[template(path = "vms.html")]
pub struct Vms {
    frame: Frame,
    search: String,
    dropdowns: [Dropdown; 4],
    total: usize,
    headline: String,
    badges: Vec<Badge>,
    rows: Vec<Row>,
    pager: Pager,
}

struct Dropdown {
    key: &'static str,
    label: &'static str,
    choices: Vec<Choice>,
}

impl Dropdown {
    /// The chosen value stays in the list when its last VM has gone.
    fn new(key: &'static str, label: &'static str, mut values: Vec<String>, chosen: &str) -> Self {
        if !chosen.is_empty() && values.iter().all(|value| value != chosen) {
            values.push(chosen.to_owned());
        }
        let choice =
            |value: String| Choice { chosen: value == chosen, label: value.clone(), value };
        Self { key, label, choices: values.into_iter().map(choice).collect() }
    }
}

struct Row {
    vm: pb::VmStatus,
    href: String,
    badge: Badge,
    addresses: String,
    note: String,
}

impl Vms {
    pub fn new(state: &State, filter: Filter) -> Self {
        let all = state.watch.vms();
        let fleets = BTreeSet::from_iter(all.iter().map(|vm| &vm.fleet));
        let groups = BTreeSet::from_iter(all.iter().map(|vm| &vm.group));
        let nodes = BTreeSet::from_iter(all.iter().map(|vm| (&vm.cluster, &vm.node)));
        let nodes = nodes.iter().map(|(cluster, node)| format!("{cluster}/{node}")).collect();
        let phases = PHASES.iter().map(ToString::to_string).collect();
        let dropdowns = [
            Dropdown::new("fleet", "Fleet", fleets.into_iter().cloned().collect(), &filter.fleet),
            Dropdown::new("group", "Group", groups.into_iter().cloned().collect(), &filter.group),
            Dropdown::new("node", "Node", nodes, &filter.node),
            Dropdown::new("phase", "Phase", phases, &filter.phase),
        ];
        let found = Vec::from_iter(all.iter().copied().filter(|vm| filter.matches(vm)));
        let pager = Pager::new(found.len(), filter.page, &filter.link());
        let mut headline = counted(all.len(), "VM");
        if found.len() < all.len() {
            headline = format!("{} of {headline}", found.len());
        }
        let row = |vm: &&pb::VmStatus| Row {
            vm: (*vm).clone(),
            href: vm_link(&vm.fleet, &vm.name),
            badge: Badge::of(vm.phase()),
            addresses: printable(&vm.ips.join(" ")),
            note: printable(&note(vm)),
        };
        Self {
            frame: Frame::new(state, "VMs", "VMs"),
            search: filter.q.clone(),
            dropdowns,
            total: all.len(),
            headline,
            badges: PhaseCounts::of(&found).badges(),
            rows: found.iter().skip(pager.skip).take(ROWS as usize).map(row).collect(),
            pager,
        }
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
