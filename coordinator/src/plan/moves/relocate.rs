//! Chooses a node for each VM that is to move, by the solver and the rules that place new VMs.
//!
//! A VM counts on its old node until it has left, so the moves are right in whatever order they are made.

use std::collections::BTreeMap;

use drover_proto::pb::Failure;
use drover_proto::vm_settings::Key;

use super::mover::{Blocked, Mover};
use super::route::Route;
use crate::plan::cluster::{Cluster, Node};
use crate::plan::model::{count, join, settings_of};
use crate::plan::placement::{
    Batch, Blocker, Capacity, Occupancy, Offer, SpreadRules, describe_shortage, solve,
};
use crate::plan::rules::{Layout, PlacedVm};

/// The cluster's VMs where its nodes see them, and also where those on their way are going.
pub fn layout_of<'a>(cluster: &'a Cluster<'a>) -> Layout<'a> {
    let placed = cluster.records.iter().filter_map(|record| PlacedVm::of(record));
    Layout::new(placed.flat_map(|vm| {
        let destination = vm.record.pending_move().map(|to| to.node.as_str());
        PlacedVm { node: cluster.host_of(vm.record), ..vm }.at_both_ends(destination)
    }))
}

/// A VM with the ways that are open to it, in the order of the nodes.
pub struct Candidate<'a> {
    pub mover: Mover<'a>,
    placed: PlacedVm<'a>,
    routes: Vec<(&'a Node<'a>, Route)>,
}

impl<'a> Candidate<'a> {
    /// Fails if no node is open to it. `cannot` begins the message, as in "cannot leave pve1".
    pub fn new(
        mover: Mover<'a>,
        nodes: impl Iterator<Item = &'a Node<'a>>,
        cannot: &str,
        route: impl Fn(&'a Node<'a>) -> Result<Route, Blocked>,
    ) -> Result<Self, Failure> {
        let (mut routes, mut obstacles) = (Vec::new(), Vec::new());
        for node in nodes {
            match route(node) {
                Ok(route) => routes.push((node, route)),
                Err(blocked) => obstacles.push(blocked),
            }
        }
        if let Some(placed) = PlacedVm::of(mover.record).filter(|_| !routes.is_empty()) {
            return Ok(Self { mover, placed, routes });
        }
        let none = Blocked::new(
            "there is no other node that is connected and not cordoned",
            "see `drover nodes`",
        );
        let mut first = obstacles.first().cloned().unwrap_or(none);
        let others = obstacles.iter().filter(|it| it.why != first.why).count();
        if others > 0 {
            first.why += &format!(" (and {} cannot take it either)", count(others, "other node"));
        }
        Err(first.refusal(mover.record, cannot))
    }

    fn offer((node, route): &(&Node, Route)) -> Offer {
        Offer { node: node.index, needs: route.needs.clone(), copy: None, has_source: true }
    }

    fn is_allowed_on(&self, node: &Node) -> bool {
        self.placed.rules.ruling_out(node.name()).is_none()
    }
}

/// Each round places those that the rounds before it could not.
#[derive(Clone, Copy, PartialEq)]
enum Round {
    Live,
    Stopped,
    AgainstRules,
}

struct Relocation<'a, 'b> {
    layout: &'b Layout<'a>,
    no_rules: &'b [SpreadRules],
    occupancy: Occupancy<'b>,
    /// By candidate: the index of its route.
    chosen: Vec<Option<usize>>,
}

impl<'a, 'b> Relocation<'a, 'b> {
    fn group(&self, candidate: &Candidate<'a>) -> usize {
        self.layout.group(candidate.placed.group).unwrap_or_default()
    }

    fn place(&mut self, candidates: &[Candidate<'a>], round: Round) {
        let is_open = |candidate: &Candidate, (node, route): &(&Node, Route)| match round {
            Round::Live => !route.to.stop && candidate.is_allowed_on(node),
            Round::Stopped => candidate.is_allowed_on(node),
            // Proxmox's HA would refuse the move, or undo it.
            Round::AgainstRules => !settings_of(&candidate.mover.record.recipe).ha_rules,
        };
        let waiting =
            Vec::from_iter((0..candidates.len()).filter(|index| self.chosen[*index].is_none()));
        let open = |index: &usize| -> (Vec<usize>, Vec<Offer>) {
            let candidate = &candidates[*index];
            let routes =
                candidate.routes.iter().enumerate().filter(|(_, it)| is_open(candidate, it));
            routes.map(|(route, it)| (route, Candidate::offer(it))).unzip()
        };
        let open = Vec::from_iter(waiting.iter().map(open));
        let batches = waiting.iter().zip(&open);
        let batches = batches.map(|(index, (_, offers))| Batch {
            group: self.group(&candidates[*index]),
            count: 1,
            offers,
            previous: None,
        });
        let batches = Vec::from_iter(batches);
        if round == Round::AgainstRules {
            self.occupancy.rules = self.no_rules;
        }
        let outcome = solve(&self.occupancy, &batches);
        for ((index, (routes, _)), choices) in waiting.iter().zip(&open).zip(&outcome.choices) {
            self.chosen[*index] = choices.first().map(|choice| routes[choice.offer]);
        }
        self.occupancy = outcome.occupancy;
    }

    /// The rules that keep a VM off the nodes that have room for it.
    fn rules_in_the_way(&self, candidate: &Candidate<'a>) -> Vec<&'static str> {
        let (group, mut rules) = (self.group(candidate), Vec::new());
        for way in &candidate.routes {
            let (offer, outside) =
                (Candidate::offer(way), candidate.placed.rules.ruling_out(way.0.name()));
            let rule = match (outside, self.occupancy.blocker(group, &offer)) {
                _ if self.occupancy.shortage(&offer).is_some() => continue,
                (Some(key), _) => key.name(),
                (None, Some(Blocker::Spread)) => "spread: node",
                (None, _) => Key::ApartFrom.name(),
            };
            if !rules.contains(&rule) {
                rules.push(rule);
            }
        }
        rules
    }
}

/// The route of each VM that can go, in their order, and why the others cannot.
///
/// Unless `relax` is set, nothing of a group moves if its rules keep one of its VMs where it is.
pub fn relocate<'a>(
    capacity: &Capacity<'a>,
    mut candidates: Vec<Candidate<'a>>,
    relax: bool,
    cannot: &str,
) -> (Vec<(Mover<'a>, Route)>, Vec<Failure>) {
    let layout = layout_of(capacity.cluster);
    let no_rules = vec![SpreadRules::default(); layout.spread.len()];
    let mut start = Occupancy::new(capacity, &layout.spread, &[]);
    for group in 0..layout.spread.len() {
        let nodes = layout.members(group).filter_map(|(_, node)| capacity.cluster.node(node));
        nodes.for_each(|node| start.add_peer(group, node.index));
    }
    let mut refusals = Vec::new();
    loop {
        let chosen = vec![None; candidates.len()];
        let mut relocation =
            Relocation { layout: &layout, no_rules: &no_rules, occupancy: start.clone(), chosen };
        relocation.place(&candidates, Round::Live);
        relocation.place(&candidates, Round::Stopped);
        let within_rules = relocation.chosen.clone();
        let left = candidates.iter().zip(&within_rules).filter(|(_, chosen)| chosen.is_none());
        let mut held_back = BTreeMap::new();
        for (candidate, _) in left {
            let rules = relocation.rules_in_the_way(candidate);
            let may_relax = relax && !settings_of(&candidate.mover.record.recipe).ha_rules;
            if !rules.is_empty() && !may_relax {
                held_back
                    .entry(candidate.placed.group)
                    .or_insert_with(|| against_rules(candidate, &rules, cannot));
            }
        }
        if !held_back.is_empty() {
            // The room that these groups would have taken may let others go.
            candidates.retain(|candidate| !held_back.contains_key(&candidate.placed.group));
            refusals.extend(held_back.into_values());
            continue;
        }
        let broken =
            Vec::from_iter(candidates.iter().zip(&within_rules).map(|(it, chosen)| match chosen {
                None => relocation.rules_in_the_way(it),
                Some(_) => Vec::new(),
            }));
        if relax {
            relocation.place(&candidates, Round::AgainstRules);
        }
        let mut routes = Vec::new();
        for ((mut candidate, chosen), broken) in
            candidates.into_iter().zip(&relocation.chosen).zip(broken)
        {
            let Some(chosen) = *chosen else {
                refusals.push(lacks_room(capacity, &relocation.occupancy, &candidate, cannot));
                continue;
            };
            let (_, mut route) = candidate.routes.swap_remove(chosen);
            route.to.relaxed = !broken.is_empty();
            route.how.extend(route.to.relaxed.then(|| format!("breaks {}", any_of(&broken))));
            routes.push((candidate.mover, route));
        }
        return (routes, refusals);
    }
}

fn any_of(rules: &[&str]) -> String {
    join(rules.iter().map(|rule| format!("`{rule}`")), " or ")
}

fn against_rules(candidate: &Candidate, rules: &[&str], cannot: &str) -> Failure {
    let (record, (_, group)) = (candidate.mover.record, candidate.placed.group);
    let why = format!("{} would not hold, so nothing of group {group} moves", any_of(rules));
    let hint = match settings_of(&record.recipe).ha_rules {
        true => "Proxmox's HA holds it to these rules too, so change them in the file first",
        false => "add --relax to move it all the same, or change that in the file",
    };
    Blocked::new(why, hint).refusal(record, cannot)
}

fn lacks_room(
    capacity: &Capacity,
    occupancy: &Occupancy,
    candidate: &Candidate,
    cannot: &str,
) -> Failure {
    let record = candidate.mover.record;
    let short = candidate
        .routes
        .iter()
        .find_map(|way| Some((way.0, occupancy.shortage(&Candidate::offer(way))?)));
    let hint = "make room, uncordon a node, or raise the overcommit in the coordinator's `[placement]` settings";
    let why = short.map(|(node, need)| {
        describe_shortage(capacity, need, occupancy.free[need.resource], "it", node.name())
    });
    let none = if candidate.routes.len() > 1 { "no node has room; " } else { "" };
    Blocked::new(format!("{none}{}", why.unwrap_or_default()), hint).refusal(record, cannot)
}
