//! Placement in words: why this node, or why none.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use drover_proto::{Size, pb};

use super::candidates::{Candidates, CheckedSpec};
use super::capacity::{Capacity, Need, Resource, ResourceKind};
use super::node_fit::NodeFit;
use super::occupancy::{Blocker, Choice, Occupancy, Offer, Why};
use crate::fleet::{Span, Spread, Vm};
use crate::plan::diff::Diff;
use crate::plan::model::{count, list};
use crate::plan::sources::allows_node;

fn non_negative(free: i128) -> u64 {
    free.max(0).try_into().unwrap_or(u64::MAX)
}

pub fn explain_choice(
    capacity: &Capacity,
    checked: &CheckedSpec,
    vm: &Vm,
    fit: &NodeFit,
    choice: &Choice,
) -> String {
    let (cluster, node, group) = (capacity.cluster, fit.strategy.node.name(), &*checked.group.name);
    let (suited, peers) = (checked.candidates.offers.len(), choice.peers);
    let among = format!("Of {} that suit it", count(suited, "node"));
    let why = match choice.why {
        _ if vm.node.is_some() => format!("The file pins it to {node}"),
        Why::Previous => format!("It was on {node} before, and still fits there"),
        Why::Only if cluster.has_one_node() => format!("{node} is the cluster's only node"),
        Why::Only if suited == 1 => format!("{node} was the only node that suits it"),
        Why::Only if *checked.group.spread == Spread::Node => {
            format!("{among}, only {node} had room and no other VM of group {group}")
        }
        Why::Only => format!("{among}, only {node} could still take it"),
        Why::FewestPeers => {
            format!("{among}, {node} had the fewest VMs of group {group} ({peers})")
        }
        Why::LeastLoaded => format!(
            "{among}, {node} was the least loaded of those with the fewest VMs of group {group} ({peers})"
        ),
        Why::HasSource => format!("{among}, {node} was as good as any and had its source"),
        Why::First => format!("{among}, {node} was as good as any and first by name"),
        Why::Packed => format!("The fleet fits only when packed tightly, which put it on {node}"),
    };
    let limit = Size(capacity.resources[Capacity::memory(fit.strategy.node.index)].limit);
    format!(
        "{why}. It takes {} of the {} of memory that was unreserved there, out of {limit}.",
        fit.memory,
        Size(non_negative(choice.free_memory))
    )
}

/// A VM that found no node, in the state that the solver's best attempt left.
pub struct Unplaced<'a> {
    pub capacity: &'a Capacity<'a>,
    pub occupancy: &'a Occupancy<'a>,
    pub diff: &'a Diff<'a>,
    /// The name of one VM, by group and node.
    pub sample_vms: &'a BTreeMap<(usize, usize), &'a str>,
    pub checked: &'a CheckedSpec<'a>,
    pub group: usize,
    pub vm: &'a Vm,
}

/// Nodes by why they were ruled out, and what would help.
#[derive(Default)]
struct RuledOut<'a> {
    causes: BTreeMap<String, Vec<String>>,
    /// The first remedy of each cause.
    remedies: BTreeMap<&'static str, String>,
    most_memory: u64,
    /// The key of the file that the first shortage points to.
    culprit: Option<&'a Span>,
}

impl RuledOut<'_> {
    fn add(&mut self, cause: &str, detail: String) {
        self.causes.entry(cause.to_owned()).or_default().push(detail);
    }

    fn advise(&mut self, cause: &'static str, remedy: impl Into<String>) {
        self.remedies.entry(cause).or_insert_with(|| remedy.into());
    }
}

impl<'a> Unplaced<'a> {
    pub fn problem(&self, left_over: usize) -> pb::Problem {
        let CheckedSpec { group, spec, .. } = self.checked;
        let mut ruled_out = self.ruled_out();
        if ruled_out.causes.contains_key("memory") {
            let lower = Size::from_mib(ruled_out.most_memory / Size::MIB.0);
            let lower =
                if lower >= Size::GIB { Size::from_gib(lower.0 / Size::GIB.0) } else { lower };
            let key = spec.memory.as_ref().map_or("`memory`", |memory| &memory.place.path);
            let remedy = if left_over == 1 && lower >= Size::from_mib(512) {
                format!("lower {key} to {}", lower.exact())
            } else {
                format!("lower {key}, or raise `memory_overcommit` in the coordinator's settings")
            };
            ruled_out.advise("memory", remedy);
        }
        let fit = group.vms.len().saturating_sub(left_over);
        let mut remedies: Vec<_> = ruled_out.remedies.into_values().collect();
        if fit > 0 && self.vm.node.is_none() {
            remedies.push(format!("lower `count` to {fit}"));
        }

        let Candidates { offers, cordoned, .. } = &*self.checked.candidates;
        let memory = offers.iter().chain(cordoned).find_map(|offer| offer.needs.first());
        let memory = memory.map(|it| format!(" ({} memory)", Size(it.amount))).unwrap_or_default();
        let (name, total) = (&*self.vm.name, group.vms.len());
        let message = format!(
            "no node can take {name}{memory}; {fit} of {total} in groups.{} fit",
            *group.name
        );
        let place =
            self.vm.node.as_ref().map(|pin| &pin.place).or(ruled_out.culprit.filter(|_| fit == 0));
        let mut problem = place.unwrap_or(&group.count.place).problem(message);

        let mut causes: Vec<_> = ruled_out.causes.into_iter().collect();
        causes.sort_by_key(|(_, nodes)| Reverse(nodes.len()));
        let total: usize = causes.iter().map(|(_, nodes)| nodes.len()).sum();
        let digits = total.to_string().len();
        let width = causes.iter().map(|(cause, _)| cause.len()).max().unwrap_or(0);
        problem.notes.push(format!("{} ruled out:", count(total, "node")));
        for (cause, nodes) in causes {
            let (number, nodes) = (nodes.len(), list(&nodes));
            problem.notes.push(format!("{number:>digits$}  {cause:width$}  {nodes}"));
        }
        if self.diff.deleted.iter().any(|record| record.cluster == *self.capacity.cluster.name) {
            let note = "VMs that this plan deletes count until they are gone; delete them first";
            problem.notes.push(note.to_owned());
        }
        problem.because(pb::Reason::Unschedulable).hint(remedies.join(", or "))
    }

    fn ruled_out(&self) -> RuledOut<'a> {
        let (cluster, checked) = (self.capacity.cluster, self.checked);
        let considered = |node: &str| self.vm.node.as_ref().is_none_or(|pin| pin.as_str() == node);
        let name = |offer: &Offer| cluster.nodes[offer.node].name();
        let mut ruled_out = RuledOut::default();
        for node in cluster.node_names().filter(|node| considered(node)) {
            if !allows_node(checked.spec, node) {
                ruled_out.add("not in `nodes`", node.to_owned());
                ruled_out.advise("nodes", "allow more `nodes`");
            } else if let Some(why) = cluster.unreachable.get(node) {
                ruled_out.add(why, node.to_owned());
                ruled_out.advise("agent", format!("get drover-agent running on {node}"));
            }
        }
        let unfit = checked.obstacles_by_node(|_| true);
        for (node, obstacles) in unfit.iter().filter(|(node, _)| considered(node.name())) {
            if let Some(obstacle) = obstacles.first() {
                ruled_out.add(obstacle.cause, format!("{} on {}", obstacle.what, node.name()));
            }
        }
        for offer in checked.candidates.cordoned.iter().filter(|offer| considered(name(offer))) {
            let node = name(offer);
            if self.occupancy.blocker(self.group, offer).is_none() {
                ruled_out.add("cordoned", format!("{node} (which would fit)"));
                ruled_out.advise("cordoned", format!("`drover node uncordon {node}`"));
            } else {
                ruled_out.add("cordoned", node.to_owned());
            }
        }
        for offer in checked.candidates.offers.iter().filter(|offer| considered(name(offer))) {
            let node = name(offer);
            let holds = |group| {
                let vm = self.sample_vms.get(&(group, offer.node)).unwrap_or(&"one");
                format!("{node} would hold {vm}")
            };
            match self.occupancy.blocker(self.group, offer) {
                Some(Blocker::Spread) => {
                    ruled_out.add("spread: node", holds(self.group));
                    ruled_out.advise("spread", "use `spread: even`");
                }
                Some(Blocker::Apart(other)) => {
                    ruled_out.add("apart_from", holds(other));
                    ruled_out.advise("apart", "drop `apart_from`");
                }
                Some(Blocker::Short(need)) => self.shortage(node, need, &mut ruled_out),
                None => {}
            }
        }
        if ruled_out.remedies.is_empty() && !ruled_out.causes.contains_key("memory") {
            let hint = unfit.iter().flat_map(|(_, all)| all).map(|it| it.hint.as_str()).next();
            ruled_out.advise("other", hint.unwrap_or("see `drover nodes`"));
        }
        ruled_out
    }

    fn shortage(&self, node: &str, need: Need, ruled_out: &mut RuledOut<'a>) {
        let spec = self.checked.spec;
        let Resource { kind, limit, .. } = self.capacity.resources[need.resource];
        let free = non_negative(self.occupancy.free[need.resource]);
        let culprit = match kind {
            ResourceKind::Memory => {
                let detail = format!("{node} has {} unreserved of {}", Size(free), Size(limit));
                ruled_out.add("memory", detail);
                ruled_out.most_memory = ruled_out.most_memory.max(free);
                spec.place_of(spec.memory.as_ref())
            }
            ResourceKind::Cpu => {
                ruled_out.add("cpu", format!("{node} has {free} of {limit} vCPUs unreserved"));
                let remedy =
                    "lower `cores`, or raise `cpu_overcommit` in the coordinator's settings";
                ruled_out.advise("cpu", remedy);
                spec.place_of(spec.cores.as_ref())
            }
            ResourceKind::Storage(storage) => {
                let (id, needed, free) = (&storage.id, Size(need.amount), Size(free));
                ruled_out.add("space", format!("{node} needs {needed} on {id} and has {free}"));
                let raise = ", or raise `thin_overcommit` in the coordinator's settings";
                let thin = if storage.thin { raise } else { "" };
                ruled_out.advise("space", format!("use smaller disks or another `storage`{thin}"));
                spec.place_of(spec.disk.as_ref())
            }
            ResourceKind::Pci(mapping) => {
                ruled_out
                    .add("PCI devices", format!("{node} has {free} of {limit} `{mapping}` free"));
                ruled_out.advise("pci", format!("add devices to the mapping `{mapping}`"));
                spec.place_of(spec.pci.first())
            }
        };
        ruled_out.culprit.get_or_insert(culprit);
    }
}

/// Why an existing VM cannot grow, or get new disks, on its node.
pub fn no_room(capacity: &Capacity, need: Need, name: &str, node: &str) -> pb::Failure {
    let hint =
        "ask for less, make room there, or first give the VM another node with `drover move`";
    let message =
        describe_shortage(capacity, need, capacity.resources[need.resource].free, name, node);
    pb::Failure::new(pb::Reason::Unschedulable, message, hint)
}

pub fn describe_shortage(
    capacity: &Capacity,
    need: Need,
    free: i128,
    name: &str,
    node: &str,
) -> String {
    let (resource, amount, left) =
        (&capacity.resources[need.resource], need.amount, non_negative(free));
    let sizes = |what: &str| format!("{} more {what}, but {} is left", Size(amount), Size(left));
    let lack = match resource.kind {
        ResourceKind::Memory => sizes("memory"),
        ResourceKind::Storage(storage) => sizes(&format!("of storage {}", storage.id)),
        ResourceKind::Cpu => format!("{amount} more vCPUs, but {left} are left"),
        ResourceKind::Pci(mapping) => format!("a device of mapping {mapping}, but none is free"),
    };
    format!("on {node}, {name} needs {lack}")
}
