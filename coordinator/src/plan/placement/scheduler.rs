//! Finds the candidates of each distinct spec, batches the new VMs, and runs the solver on them.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use super::candidates::{Candidates, CheckedSpec, Requirements, allowed_nodes};
use super::capacity::{Capacity, Need, pci_devices};
use super::explain::{Unplaced, explain_choice};
use super::node_fit::{NodeFit, fit_on_node};
use super::occupancy::{Batch, Occupancy, Offer, SpreadRules};
use super::solver::{Outcome, solve};
use crate::fleet::{Group, Spread, VmSpec};
use crate::plan::cluster::Cluster;
use crate::plan::diff::{Diff, NewVm};
use crate::plan::model::{Input, Problems};
use crate::plan::sources::{CloneVia, CopyKey, ResolvedSource, TemplateCopies};
use crate::plan::sources::{check_node_names, check_spec, resolve_source};
use crate::plan::startable::{self, NextConfig};

/// Where one new VM goes.
pub struct Placement<'a> {
    candidates: Rc<Candidates<'a>>,
    offer: usize,
    /// Why this node, as a sentence.
    pub why: String,
}

impl<'a> Placement<'a> {
    pub fn fit(&self) -> &NodeFit<'a> {
        &self.candidates.fits[self.offer]
    }
}

/// A placement for each of `new_vms`, or else an error for its group.
pub fn place_vms<'a>(
    input: &Input<'a>,
    diff: &Diff<'a>,
    new_vms: &[&NewVm<'a>],
    capacity: &Capacity<'a>,
    copies: &TemplateCopies<'a>,
    problems: &mut Problems,
) -> Vec<Option<Placement<'a>>> {
    let cluster = capacity.cluster;
    let mut scheduler = Scheduler {
        input,
        cluster,
        capacity,
        copies,
        problems,
        specs: Vec::new(),
        by_requirements: HashMap::new(),
        copy_needs: Vec::new(),
        copy_index: BTreeMap::new(),
    };
    // An empty group is checked too, but a source that has gone must not keep one from being emptied.
    for (group, name) in &diff.groups {
        let is_unused = !diff.is_partial
            && group.vms.is_empty()
            && !diff.group_sizes.contains_key(group.name.as_str());
        if *name == cluster.name && is_unused && !group.spec.adopted {
            scheduler.check(group, &group.spec);
        }
    }
    scheduler.place(diff, new_vms)
}

/// What new VMs must have in common to form a batch.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct BatchKey<'a> {
    /// An index into `Scheduler::specs`.
    spec: usize,
    pin: Option<&'a str>,
    /// The offer of the node that they were on before.
    previous: Option<usize>,
}

struct Scheduler<'a, 'b> {
    input: &'b Input<'a>,
    cluster: &'a Cluster<'a>,
    capacity: &'b Capacity<'a>,
    copies: &'b TemplateCopies<'a>,
    problems: &'b mut Problems,
    specs: Vec<CheckedSpec<'a>>,
    by_requirements: HashMap<Requirements<'a>, Rc<Candidates<'a>>>,
    /// What each base or replica that is yet to be made would take.
    copy_needs: Vec<Vec<Need>>,
    copy_index: BTreeMap<CopyKey<'a>, usize>,
}

impl<'a> Scheduler<'a, '_> {
    /// The spec's index in `specs`. It is checked unless its group has just had an equal one.
    fn check(&mut self, group: &'a Group, spec: &'a VmSpec) -> usize {
        let of_group = self.specs.iter().rev().take_while(|it| std::ptr::eq(it.group, group));
        if let Some(age) =
            of_group.map(|it| it.spec).position(|it| std::ptr::eq(it, spec) || it == spec)
        {
            return self.specs.len() - 1 - age;
        }
        let (cluster, problems) = (self.cluster, &mut *self.problems);
        let source =
            resolve_source(self.input, cluster, spec).map_err(|e| problems.errors.add(e)).ok();
        check_spec(cluster, group, spec, source.as_ref(), problems);
        for template in
            source.iter().filter(|_| !group.flawed).flat_map(|it| it.templates_for(spec))
        {
            startable::check(&NextConfig::of_source(spec, template, None), |_| true, problems);
        }
        let known = check_node_names(cluster, spec.nodes.iter().flat_map(|it| it.iter()), problems);

        let requirements = Requirements::of(spec);
        let candidates = self.by_requirements.get(&requirements).cloned().unwrap_or_else(|| {
            let candidates = Rc::new(self.find_candidates(spec, source.as_ref()));
            self.by_requirements.insert(requirements, candidates.clone());
            candidates
        });
        let has_error = source.is_none() || !known;
        let mut checked = CheckedSpec { cluster, group, spec, source, candidates, has_error };
        checked.has_error |= checked.report_common_obstacles(None, self.problems);
        self.specs.push(checked);
        self.specs.len() - 1
    }

    fn find_candidates(
        &mut self,
        spec: &'a VmSpec,
        source: Option<&ResolvedSource<'a>>,
    ) -> Candidates<'a> {
        let (cluster, mut candidates) = (self.cluster, Candidates::default());
        for node in allowed_nodes(cluster, spec) {
            match fit_on_node(cluster, node, spec, source, None) {
                Ok(fit) if node.cordoned => candidates.cordoned.push(self.offer(spec, &fit)),
                Ok(fit) => {
                    candidates.offers.push(self.offer(spec, &fit));
                    candidates.fits.push(fit);
                }
                Err(_) => candidates.unfit.push(node),
            }
        }
        candidates
    }

    fn offer(&mut self, spec: &'a VmSpec, fit: &NodeFit<'a>) -> Offer {
        let (capacity, strategy) = (self.capacity, &fit.strategy);
        let node = strategy.node.index;
        let mut needs = Vec::from(Capacity::compute_needs(node, fit.memory.0, fit.vcpus));
        needs.extend(capacity.space_for(node, &fit.disks));
        let devices = pci_devices(strategy.template_guest(), spec.pci.iter().map(|it| &it.value));
        needs.extend(devices.filter_map(|(id, mediated)| capacity.pci(node, id, mediated)));

        let unmade = CopyKey::of_strategy(strategy).filter(|key| !self.copies.is_counted(key));
        let copy = unmade.map(|key| {
            *self.copy_index.entry(key).or_insert_with(|| {
                self.copy_needs.push(capacity.space_for(node, &strategy.disks).collect());
                self.copy_needs.len() - 1
            })
        });
        let has_source = match fit.strategy.via {
            CloneVia::Template(template) => template.home.index == node,
            CloneVia::Base { image, .. } => {
                copy.is_none() || image.facts.on_node.as_ref() == Some(strategy.node.id)
            }
            CloneVia::Replica { .. } => copy.is_none(),
        };
        Offer { node, needs, copy, has_source }
    }

    fn place(&mut self, diff: &Diff<'a>, new_vms: &[&NewVm<'a>]) -> Vec<Option<Placement<'a>>> {
        let cluster = self.cluster;
        let batched = self.batch(new_vms);
        let groups: BTreeMap<_, _> =
            diff.groups.iter().enumerate().map(|(i, (g, _))| (g.name.as_str(), i)).collect();
        let rules = spread_rules(diff, &groups);
        let mut occupancy = Occupancy::new(self.capacity, &rules, &self.copy_needs);
        // For error messages: the name of one VM of each group on each node.
        let mut sample_vms = BTreeMap::new();
        for existing in diff.existing.iter().filter(|it| it.record.cluster == *cluster.name) {
            let Some(&group) = groups.get(existing.group.name.as_str()) else { continue };
            // One that is moving, or that the file pins elsewhere, counts at both ends.
            let next = existing.record.pending_move().map(|to| to.node.as_str());
            let next = next.or(existing.vm.node.as_ref().map(|pin| pin.as_str()));
            let host = cluster.host_of(existing.record);
            for node in next
                .filter(|next| *next != host)
                .into_iter()
                .chain([host])
                .filter_map(|it| cluster.node(it))
            {
                occupancy.add_peer(group, node.index);
                sample_vms.insert((group, node.index), existing.vm.name.as_str());
            }
        }

        // A pinned batch sees only its node's offer, which is at `firsts[batch]` among its spec's offers.
        let to_batch = |(key, members): (&BatchKey, &Vec<usize>)| {
            let CheckedSpec { group, candidates, .. } = &self.specs[key.spec];
            let range = match key.pin.map(|pin| candidates.offer_of(cluster.node(pin)?)) {
                None => 0..candidates.offers.len(),
                Some(None) => 0..0,
                Some(Some(offer)) => offer..offer + 1,
            };
            let (group, count, previous) =
                (groups[group.name.as_str()], members.len(), key.previous);
            (range.start, Batch { group, count, offers: &candidates.offers[range], previous })
        };
        let (firsts, batches): (Vec<_>, Vec<_>) = batched.iter().map(to_batch).unzip();
        let Outcome { occupancy, choices } = solve(&occupancy, &batches);

        let mut placements: Vec<_> = new_vms.iter().map(|_| None).collect();
        let (capacity, mut unplaced) = (self.capacity, BTreeMap::new());
        for (index, (key, members)) in batched.iter().enumerate() {
            let (checked, group) = (&self.specs[key.spec], batches[index].group);
            for (&member, choice) in members.iter().zip(&choices[index]) {
                let (vm, offer) = (new_vms[member].vm, firsts[index] + choice.offer);
                let candidates = checked.candidates.clone();
                let why = explain_choice(capacity, checked, vm, &candidates.fits[offer], choice);
                sample_vms.insert((group, candidates.offers[offer].node), vm.name.as_str());
                placements[member] = Some(Placement { candidates, offer, why });
            }
            if let rest @ [first, ..] = &members[choices[index].len()..] {
                unplaced.entry(group).or_insert((checked, new_vms[*first].vm, 0)).2 += rest.len();
            }
        }
        let (occupancy, sample_vms) = (&occupancy, &sample_vms);
        for (group, (checked, vm, left_over)) in unplaced {
            // A lack of room says nothing when a default only stands in for a broken key.
            if checked.spec.broken.is_empty() {
                let it = Unplaced { capacity, occupancy, diff, sample_vms, checked, group, vm };
                self.problems.errors.add(it.problem(left_over));
            }
        }
        placements
    }

    /// Groups the indexes of `new_vms` into batches, leaving out the VMs that have an error already.
    fn batch(&mut self, new_vms: &[&NewVm<'a>]) -> BTreeMap<BatchKey<'a>, Vec<usize>> {
        let cluster = self.cluster;
        let mut batched: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (index, new) in new_vms.iter().enumerate() {
            let spec = self.check(new.group, &new.vm.spec);
            let (checked, pin) = (&self.specs[spec], new.vm.node.as_ref());
            if !check_node_names(cluster, pin, self.problems) || checked.has_error {
                continue;
            }
            let pinned = pin.and_then(|pin| cluster.node(pin));
            if pinned.is_some() && checked.report_common_obstacles(pinned, self.problems) {
                continue;
            }
            let previous =
                new.previous.filter(|record| pin.is_none() && record.cluster == *cluster.name);
            let previous = previous
                .and_then(|record| checked.candidates.offer_of(cluster.node(record.node())?));
            let key = BatchKey { spec, pin: pin.map(|pin| pin.as_str()), previous };
            batched.entry(key).or_default().push(index);
        }
        batched
    }
}

fn spread_rules(diff: &Diff, groups: &BTreeMap<&str, usize>) -> Vec<SpreadRules> {
    let mut rules: Vec<_> = diff.groups.iter().map(|_| SpreadRules::default()).collect();
    for (index, (group, _)) in diff.groups.iter().enumerate() {
        rules[index].one_per_node = *group.spread == Spread::Node;
        for &other in group.apart_from.iter().filter_map(|name| groups.get(name.as_str())) {
            rules[index].apart.push(other);
            rules[other].apart.push(index);
        }
    }
    rules
}
