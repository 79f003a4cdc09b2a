//! Surveys the nodes once per distinct set of demands, and puts the result to `placement`.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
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
use super::source::Origin;
use super::terrain::{Demands, Terrain, allowed};
use super::view::{Cluster, Node};
use super::{Input, checks, source};
use crate::fleet::{Group, Spread, VmSpec};

/// One spec of one group, against every node that it allows.
pub struct Shape<'a> {
    pub group: &'a Group,
    pub spec: &'a VmSpec,
    origin: Option<Origin<'a>>,
    pub terrain: Rc<Terrain<'a>>,
    /// An error already says why its VMs cannot be placed.
    hopeless: bool,
}

impl<'a> Shape<'a> {
    /// Obstacles point into the spec's own lines, so they are found anew for the few that need them.
    pub fn ruled_out(
        &self,
        cluster: &Cluster,
        considered: impl Fn(&Node) -> bool,
    ) -> Vec<(&'a Node<'a>, Vec<Obstacle<'a>>)> {
        let obstacles = |node| site::survey(cluster, self.spec, self.origin.as_ref(), node).err();
        let nodes = self.terrain.unfit.iter().copied().filter(|node| considered(node));
        nodes.filter_map(|node| Some((node, obstacles(node)?))).collect()
    }

    /// Reports the obstacles that every node, or the pinned one, has. Those are errors in the file.
    fn report_dead_end(
        &self,
        cluster: &Cluster,
        pin: Option<&Node>,
        problems: &mut Problems,
    ) -> bool {
        if self.terrain.suits(pin) {
            return false;
        }
        let nodes = self.ruled_out(cluster, |node| pin.is_none_or(|pin| pin.index == node.index));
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
    terrains: HashMap<Demands<'a>, Rc<Terrain<'a>>>,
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
            terrains: HashMap::new(),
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

        let demands = Demands::of(spec);
        let terrain = self.terrains.get(&demands).cloned().unwrap_or_else(|| {
            let terrain = Rc::new(self.survey(spec, origin.as_ref()));
            self.terrains.insert(demands, terrain.clone());
            terrain
        });
        let hopeless = origin.is_none() || !known;
        let mut shape = Shape { group, spec, origin, terrain, hopeless };
        shape.hopeless |= shape.report_dead_end(cluster, None, problems);
        self.shapes.push(shape);
        self.shapes.len() - 1
    }

    fn survey(&mut self, spec: &'a VmSpec, origin: Option<&Origin<'a>>) -> Terrain<'a> {
        let (cluster, mut terrain) = (self.cluster, Terrain::default());
        for node in allowed(cluster, spec) {
            match site::survey(cluster, spec, origin, node) {
                Ok(site) if node.cordoned => terrain.cordoned.push(self.offer(spec, &site)),
                Ok(site) => {
                    terrain.offers.push(self.offer(spec, &site));
                    terrain.sites.push(site);
                }
                Err(_) => terrain.unfit.push(node),
            }
        }
        terrain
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
                    .map(|pin| cluster.node(pin).and_then(|node| shape.terrain.offer_of(node)))
                {
                    None => 0..shape.terrain.offers.len(),
                    Some(None) => 0..0,
                    Some(Some(offer)) => offer..offer + 1,
                };
                let (group, count) = (groups[shape.group.name.as_str()], members.len());
                (
                    range.start,
                    Batch {
                        group,
                        count,
                        offers: &shape.terrain.offers[range],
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
                    &shape.terrain.sites[site],
                    likeness.pin.is_some(),
                    choice,
                );
                tenants.insert(
                    (group, shape.terrain.offers[site].node),
                    builds[member].vm.name.as_str(),
                );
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
                .is_some_and(|node| shape.report_dead_end(cluster, Some(node), problems))
            {
                continue;
            }
            let previous =
                build.previous.filter(|record| pin.is_none() && record.cluster == *cluster.name);
            let previous =
                previous.and_then(|record| shape.terrain.offer_of(cluster.node(record.node())?));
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
