//! Surveys the nodes once per distinct spec, and puts the result to `placement`.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::capacity::{Ledger, Need, devices};
use super::copies::{Copies, Key};
use super::diff::{Build, Diff};
use super::explain::{self, Refusal};
use super::obstacle::Obstacle;
use super::placement::{self, Batch, Board, Offer, Rules};
use super::problems::Problems;
use super::route::Via;
use super::site::{self, Site};
use super::view::{Cluster, Node};
use super::{Input, checks, source};
use crate::fleet::{Group, Spread, VmSpec};

/// One spec of one group, against every node that it allows.
pub struct Shape<'a> {
    pub group: &'a Group,
    pub spec: &'a VmSpec,
    /// Both in the order of the nodes.
    pub sites: Vec<Site<'a>>,
    pub offers: Vec<Offer>,
    /// Those that only their cordon rules out.
    pub cordoned: Vec<Offer>,
    pub ruled_out: Vec<(&'a Node<'a>, Vec<Obstacle<'a>>)>,
    /// An error already says why its VMs cannot be placed.
    hopeless: bool,
}

impl Shape<'_> {
    fn offer_of(&self, node: &Node) -> Option<usize> {
        self.offers.binary_search_by_key(&node.index, |offer| offer.node).ok()
    }

    /// Reports the obstacles that every node, or the pinned one, has. Those are errors in the file.
    fn report_dead_end(&self, pin: Option<&Node>, problems: &mut Problems) -> bool {
        let considered = |node: usize| pin.is_none_or(|pin| pin.index == node);
        if self.offers.iter().chain(&self.cordoned).any(|offer| considered(offer.node)) {
            return false;
        }
        let nodes: Vec<_> =
            self.ruled_out.iter().filter(|(node, _)| considered(node.index)).collect();
        let names: Vec<_> = nodes.iter().map(|(node, _)| node.name()).collect();
        let Some((_, first)) = nodes.first() else { return false };
        let common = first.iter().filter(|obstacle| {
            nodes
                .iter()
                .all(|(_, obstacles)| obstacles.iter().any(|other| other.what == obstacle.what))
        });
        common.map(|obstacle| problems.errors.add(obstacle.problem(&names))).count() > 0
    }
}

pub struct Seat {
    pub shape: usize,
    pub site: usize,
    /// Why this node, as a sentence.
    pub why: String,
}

/// Indexes of shapes and nodes that make builds alike.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Likeness<'a> {
    shape: usize,
    pin: Option<&'a str>,
    previous: Option<usize>,
}

pub struct Scheduler<'a, 'b> {
    input: &'b Input<'a>,
    cluster: &'a Cluster<'a>,
    ledger: &'b Ledger<'a>,
    copies: &'b Copies<'a>,
    pub shapes: Vec<Shape<'a>>,
    setups: Vec<Vec<Need>>,
    setup_of: BTreeMap<Key<'a>, usize>,
}

impl<'a, 'b> Scheduler<'a, 'b> {
    pub fn new(
        input: &'b Input<'a>,
        cluster: &'a Cluster<'a>,
        ledger: &'b Ledger<'a>,
        copies: &'b Copies<'a>,
    ) -> Self {
        Self {
            input,
            cluster,
            ledger,
            copies,
            shapes: Vec::new(),
            setups: Vec::new(),
            setup_of: BTreeMap::new(),
        }
    }

    /// Checks a spec, unless its group's last shapes include it already.
    pub fn shape(
        &mut self,
        group: &'a Group,
        spec: &'a Arc<VmSpec>,
        problems: &mut Problems,
    ) -> usize {
        let mut of_group =
            self.shapes.iter().enumerate().rev().take_while(|(_, s)| std::ptr::eq(s.group, group));
        if let Some((index, _)) =
            of_group.find(|(_, s)| std::ptr::eq(s.spec, &**spec) || *s.spec == **spec)
        {
            return index;
        }
        let cluster = self.cluster;
        let origin =
            source::resolve(self.input, cluster, spec).map_err(|e| problems.errors.add(e)).ok();
        checks::spec(cluster, group, spec, origin.as_ref(), problems);
        let known =
            checks::node_names(cluster, spec.nodes.iter().flat_map(|nodes| nodes.iter()), problems);

        let mut shape = Shape {
            group,
            spec,
            sites: Vec::new(),
            offers: Vec::new(),
            cordoned: Vec::new(),
            ruled_out: Vec::new(),
            hopeless: origin.is_none() || !known,
        };
        for node in cluster.nodes.iter().filter(|node| site::allows(spec, node.name())) {
            match site::survey(cluster, spec, origin.as_ref(), node) {
                Ok(site) if node.cordoned => shape.cordoned.push(self.offer(spec, &site)),
                Ok(site) => {
                    shape.offers.push(self.offer(spec, &site));
                    shape.sites.push(site);
                }
                Err(obstacles) => shape.ruled_out.push((node, obstacles)),
            }
        }
        shape.hopeless |= shape.report_dead_end(None, problems);
        self.shapes.push(shape);
        self.shapes.len() - 1
    }

    fn offer(&mut self, spec: &'a VmSpec, site: &Site<'a>) -> Offer {
        let (ledger, node) = (self.ledger, site.node.index);
        let space = |(storage, bytes): &(&'a drover_proto::pb::Storage, u64)| {
            Some((ledger.storage(Some(node), &storage.id)?, *bytes))
        };
        let mut needs =
            vec![(Ledger::memory(node), site.memory.0), (Ledger::cpu(node), site.vcpus.into())];
        needs.extend(site.disks.iter().filter_map(space));
        let template = site.route.template().map(|template| template.guest);
        let devices = devices(template, spec.pci.iter().map(|device| &device.value));
        needs.extend(devices.filter_map(|(mapping, mediated)| ledger.pci(node, mapping, mediated)));

        let setup = Key::of_site(site).filter(|key| !self.copies.is_counted(key)).map(|key| {
            *self.setup_of.entry(key).or_insert_with(|| {
                self.setups.push(site.route.disks.iter().filter_map(space).collect());
                self.setups.len() - 1
            })
        });
        let near = match site.route.via {
            Via::Template(template) => template.home.index == node,
            Via::Base { image, .. } => {
                setup.is_none() || image.facts.on_node.as_ref() == Some(site.node.id)
            }
            Via::Replica { .. } => setup.is_none(),
        };
        Offer { node, needs, setup, near }
    }

    /// A seat for each build, or else an error for its group.
    pub fn seat(
        &mut self,
        diff: &Diff<'a>,
        builds: &[&Build<'a>],
        problems: &mut Problems,
    ) -> Vec<Option<Seat>> {
        let cluster = self.cluster;
        let alike = self.sort(builds, problems);
        let groups: BTreeMap<_, _> =
            diff.groups.iter().enumerate().map(|(i, (g, _))| (g.name.as_str(), i)).collect();
        let rules = rules(diff, &groups);
        let mut board = Board::new(self.ledger, &rules, &self.setups);
        // For refusals: a VM of each group on each node, and how many each group has.
        let mut tenants = BTreeMap::new();
        for kept in diff.kept.iter().filter(|kept| kept.record.cluster == *cluster.name) {
            if let (Some(node), Some(&group)) =
                (cluster.node(cluster.home_of(kept.record)), groups.get(kept.group.name.as_str()))
            {
                board.seat(group, node.index);
                tenants.insert((group, node.index), kept.vm.name.as_str());
            }
        }

        // A pinned batch sees only its node's offer, which is at `first` among its shape's.
        let (firsts, batches): (Vec<_>, Vec<_>) = alike
            .iter()
            .map(|(likeness, members)| {
                let shape = &self.shapes[likeness.shape];
                let range = match likeness
                    .pin
                    .map(|pin| cluster.node(pin).and_then(|node| shape.offer_of(node)))
                {
                    None => 0..shape.offers.len(),
                    Some(None) => 0..0,
                    Some(Some(offer)) => offer..offer + 1,
                };
                let (group, count) = (groups[shape.group.name.as_str()], members.len());
                (
                    range.start,
                    Batch {
                        group,
                        count,
                        offers: &shape.offers[range],
                        previous: likeness.previous,
                    },
                )
            })
            .unzip();
        let outcome = placement::solve(&board, &batches);

        let mut seats: Vec<_> = builds.iter().map(|_| None).collect();
        let mut unplaced: BTreeMap<usize, (Likeness, &Build, usize)> = BTreeMap::new();
        for (index, (likeness, members)) in alike.iter().enumerate() {
            let (shape, choices, group) =
                (&self.shapes[likeness.shape], &outcome.choices[index], batches[index].group);
            for (&member, choice) in members.iter().zip(choices) {
                let site = firsts[index] + choice.offer;
                let why = explain::choice(
                    cluster,
                    self.ledger,
                    shape,
                    &shape.sites[site],
                    likeness.pin.is_some(),
                    choice,
                );
                tenants.insert((group, shape.offers[site].node), builds[member].vm.name.as_str());
                seats[member] = Some(Seat { shape: likeness.shape, site, why });
            }
            if let Some(&member) = members.get(choices.len()) {
                unplaced.entry(group).or_insert((*likeness, builds[member], 0)).2 +=
                    members.len() - choices.len();
            }
        }
        for (group, (likeness, build, left_over)) in unplaced {
            let shape = &self.shapes[likeness.shape];
            // Too little room for a default that the file never meant says nothing.
            if !shape.spec.broken.is_empty() {
                continue;
            }
            let refusal = Refusal {
                cluster,
                ledger: self.ledger,
                board: &outcome.board,
                diff,
                tenants: &tenants,
                shape,
                group,
                vm: build.vm,
            };
            problems.errors.add(refusal.problem(left_over));
        }
        seats
    }

    /// Indexes into `builds`, without those that have an error already.
    fn sort(
        &mut self,
        builds: &[&Build<'a>],
        problems: &mut Problems,
    ) -> BTreeMap<Likeness<'a>, Vec<usize>> {
        let cluster = self.cluster;
        let mut alike: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (index, build) in builds.iter().enumerate() {
            let at = self.shape(build.group, &build.vm.spec, problems);
            let (shape, pin) = (&self.shapes[at], build.vm.node.as_ref());
            if !checks::node_names(cluster, pin.into_iter(), problems) || shape.hopeless {
                continue;
            }
            if pin
                .and_then(|pin| cluster.node(pin))
                .is_some_and(|node| shape.report_dead_end(Some(node), problems))
            {
                continue;
            }
            let previous =
                build.previous.filter(|record| pin.is_none() && record.cluster == *cluster.name);
            let previous = previous.and_then(|record| shape.offer_of(cluster.node(record.node())?));
            alike
                .entry(Likeness { shape: at, pin: pin.map(|pin| pin.as_str()), previous })
                .or_default()
                .push(index);
        }
        alike
    }
}

fn rules(diff: &Diff, groups: &BTreeMap<&str, usize>) -> Vec<Rules> {
    let mut rules: Vec<_> = diff.groups.iter().map(|_| Rules::default()).collect();
    for (index, (group, _)) in diff.groups.iter().enumerate() {
        rules[index].one_per_node = *group.spread == Spread::Node;
        for &other in group.apart_from.iter().filter_map(|name| groups.get(name.as_str())) {
            rules[index].apart.push(other);
            rules[other].apart.push(index);
        }
    }
    rules
}
