//! The placement rules in VMs' applied configs, and which of them do not hold.

use std::collections::{BTreeMap, HashMap};

use drover_proto::Uid;
use drover_proto::vm_settings::Key;

use super::diff::{AppliedConfig, value_of};
use super::model::is_missing_or_gone;
use super::placement::SpreadRules;
use crate::store::{GroupKey, GuestRecord};

#[derive(Clone, Copy)]
pub struct Rules<'a> {
    pin: Option<&'a str>,
    nodes: Option<&'a str>,
    pub one_per_node: bool,
    apart_from: &'a str,
}

/// The items of a list in an applied config.
fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(", ").filter(|item| !item.is_empty())
}

impl<'a> Rules<'a> {
    pub fn of(config: &'a AppliedConfig) -> Self {
        Self {
            pin: value_of(config, Key::Node),
            nodes: value_of(config, Key::Nodes),
            one_per_node: value_of(config, Key::Spread) == Some("node"),
            apart_from: value_of(config, Key::ApartFrom).unwrap_or_default(),
        }
    }

    /// The only nodes that it may run on; none if any will do.
    pub fn allowed_nodes(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        items(self.pin.or(self.nodes).unwrap_or_default())
    }

    /// The key that keeps the VM off this node, if one does.
    pub fn ruling_out(&self, node: &str) -> Option<Key> {
        let excludes =
            |list: Option<&str>| list.is_some_and(|list| !items(list).any(|it| it == node));
        [(Key::Node, self.pin), (Key::Nodes, self.nodes)]
            .into_iter()
            .find_map(|(key, list)| excludes(list).then_some(key))
    }
}

/// A VM with its rules, on one node.
#[derive(Clone, Copy)]
pub struct PlacedVm<'a> {
    pub record: &'a GuestRecord,
    pub group: GroupKey<'a>,
    pub rules: Rules<'a>,
    pub node: &'a str,
}

impl<'a> PlacedVm<'a> {
    /// As last applied, and where it was last reported. Unset for a VM that is missing or leaving.
    pub fn of(record: &'a GuestRecord) -> Option<Self> {
        let vm = record.vm().filter(|_| !record.is_leaving() && !is_missing_or_gone(record))?;
        Some(Self {
            record,
            group: vm.group_key(),
            rules: Rules::of(&vm.asked),
            node: record.node(),
        })
    }

    /// It, and once more at `destination` if that is another node.
    pub fn at_both_ends(self, destination: Option<&'a str>) -> impl Iterator<Item = Self> {
        let there = destination.filter(|node| *node != self.node).map(|node| Self { node, ..self });
        std::iter::once(self).chain(there)
    }
}

pub struct BrokenRule {
    pub key: Key,
    /// Such as "on pve2 with db-1, against `spread: node`".
    pub clause: String,
}

/// Which VMs share which nodes. Groups are numbered as they are met.
#[derive(Default)]
pub struct Layout<'a> {
    numbers: HashMap<GroupKey<'a>, usize>,
    /// By group.
    pub spread: Vec<SpreadRules>,
    /// By group, cluster and node.
    members: BTreeMap<(usize, &'a str, &'a str), Vec<&'a GuestRecord>>,
}

impl<'a> Layout<'a> {
    pub fn new(vms: impl IntoIterator<Item = PlacedVm<'a>>) -> Self {
        let mut layout = Self::default();
        for PlacedVm { record, group: key, rules, node } in vms {
            let group = layout.number(key);
            layout.members.entry((group, &record.cluster, node)).or_default().push(record);
            layout.spread[group].one_per_node |= rules.one_per_node;
            for other in items(rules.apart_from) {
                let other = layout.number((key.0, other));
                if !layout.spread[group].apart.contains(&other) {
                    layout.spread[group].apart.push(other);
                    layout.spread[other].apart.push(group);
                }
            }
        }
        layout
    }

    fn number(&mut self, group: GroupKey<'a>) -> usize {
        *self.numbers.entry(group).or_insert_with(|| {
            self.spread.push(SpreadRules::default());
            self.spread.len() - 1
        })
    }

    pub fn group(&self, key: GroupKey<'a>) -> Option<usize> {
        self.numbers.get(&key).copied()
    }

    /// Every VM of a group, with its node.
    pub fn members(&self, group: usize) -> impl Iterator<Item = (&'a GuestRecord, &'a str)> {
        let all = self.members.range((group, "", "")..(group + 1, "", ""));
        all.flat_map(|((_, _, node), vms)| vms.iter().map(move |vm| (*vm, *node)))
    }

    /// The rules that do not hold for the VM on its node.
    pub fn broken_by(&self, vm: &PlacedVm<'a>) -> Vec<BrokenRule> {
        let PlacedVm { record, rules, node, .. } = *vm;
        let mut broken = Vec::from_iter(rules.ruling_out(node).map(|key| {
            let clause = match rules.pin.filter(|_| key == Key::Node) {
                Some(pin) => format!("on {node}, although `node` says {pin}"),
                None => format!("on {node}, which `nodes` leaves out"),
            };
            BrokenRule { key, clause }
        }));
        let Some(group) = self.group(vm.group) else { return broken };
        let neighbour = |group: &usize| {
            let there = self.members.get(&(*group, record.cluster.as_str(), node))?;
            there.iter().find(|other| other.uid != record.uid).map(|other| &other.name)
        };
        let SpreadRules { one_per_node, apart } = &self.spread[group];
        let peer = one_per_node
            .then(|| neighbour(&group))
            .flatten()
            .map(|it| (Key::Spread, "spread: node", it));
        let rival = apart.iter().find_map(neighbour).map(|it| (Key::ApartFrom, "apart_from", it));
        broken.extend(peer.into_iter().chain(rival).map(|(key, rule, other)| BrokenRule {
            key,
            clause: format!("on {node} with {other}, against `{rule}`"),
        }));
        broken
    }
}

/// The rules that are broken for each VM that has any. `records` are whole fleets.
pub fn broken_rules<'a>(
    records: impl Iterator<Item = &'a GuestRecord>,
) -> BTreeMap<&'a Uid, Vec<BrokenRule>> {
    // A VM on its way has the rules of where it is going.
    let arrived = |vm: PlacedVm<'a>| PlacedVm {
        node: vm.record.move_under_way().map_or(vm.node, |to| &to.node),
        ..vm
    };
    let vms = Vec::from_iter(records.filter_map(PlacedVm::of).map(arrived));
    let layout = Layout::new(vms.iter().copied());
    let broken = vms.iter().map(|vm| (&vm.record.uid, layout.broken_by(vm)));
    broken.filter(|(_, rules)| !rules.is_empty()).collect()
}
