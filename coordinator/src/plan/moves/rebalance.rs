//! `rebalance`: puts each cluster into numbers for `balance`, and words the moves that it finds.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use drover_proto::Allow;

use super::balance::{Host, Move, Problem, Solution, TOLERANCE_PERCENT, Vm, balance};
use super::commands::vms_of;
use super::mover::{Blocked, Mover, working_node};
use super::output::{MoveInput, MovePlan};
use super::relocate::layout_of;
use super::route::{Route, StorageChange};
use super::volumes::volumes_of;
use crate::plan::cluster::{Cluster, Node};
use crate::plan::model::{list, target_of};
use crate::plan::placement::{Capacity, Load, Need};
use crate::plan::rules::{Layout, PlacedVm};

pub fn rebalance(input: &MoveInput, max_moves: Option<u32>) -> MovePlan {
    let mut plan = MovePlan::default();
    for cluster in Cluster::all(input.records, input.inventories).values() {
        let moving = vms_of(cluster, |record| record.pending_move().is_some());
        if !moving.is_empty() {
            // Each counts at both ends, which would make the cluster look fuller than it will be.
            let names = list(moving.iter().map(|record| target_of(record)));
            plan.notes.push(format!(
                "cluster {} is left as it is until these have moved: {names}",
                cluster.name
            ));
            moving.into_iter().for_each(|record| plan.follow(record));
            continue;
        }
        let left =
            max_moves.map_or(usize::MAX, |most| (most as usize).saturating_sub(plan.actions.len()));
        let capacity = Capacity::new(cluster, input.policy, &HashSet::new());
        let placed = vms_of(cluster, |_| true).into_iter().filter_map(PlacedVm::of);
        let placed = placed.filter_map(|vm| {
            let node = cluster.node(cluster.host_of(vm.record))?;
            Some(Member {
                vm: PlacedVm { node: node.name(), ..vm },
                node,
                mover: Mover::at_rest(cluster, vm.record),
            })
        });
        let balancer = Balancer {
            input,
            capacity: &capacity,
            layout: layout_of(cluster),
            members: placed.collect(),
        };
        balancer.write(&balancer.solve(left), &mut plan);
        plan.forecast(&capacity);
    }
    plan
}

struct Member<'a> {
    vm: PlacedVm<'a>,
    node: &'a Node<'a>,
    mover: Result<Mover<'a>, Blocked>,
}

struct Balancer<'a, 'b> {
    input: &'b MoveInput<'b>,
    capacity: &'b Capacity<'a>,
    layout: Layout<'a>,
    members: Vec<Member<'a>>,
}

impl<'a> Balancer<'a, '_> {
    fn route(&self, (vm, to): Move) -> Result<Route, Blocked> {
        let mover = self.members[vm].mover.clone()?;
        let route = Route::plan(
            self.capacity,
            &mover,
            &self.capacity.cluster.nodes[to],
            &StorageChange::default(),
        )?;
        if route.to.stop && !self.input.allow.contains(&Allow::Restart) {
            return Blocked::err("it can move only while stopped", "add `--allow restart`");
        }
        Ok(route)
    }

    /// What a VM gives back when it leaves its node.
    fn holds(&self, Member { node, mover, .. }: &Member<'a>) -> Option<Vec<Need>> {
        let mover = mover.as_ref().ok()?;
        let local = volumes_of(mover, node).ok()?.into_iter().filter(|it| !it.storage.shared);
        let disks =
            local.filter_map(|it| self.capacity.space(node.index, &it.storage.id, it.bytes));
        Some(mover.needs_on(self.capacity, node).into_iter().chain(disks).collect())
    }

    fn hosts(&self) -> Vec<Host> {
        let Capacity { cluster, resources, loads, .. } = self.capacity;
        let host = |node: &Node| Host {
            limit: resources[Capacity::memory(node.index)].limit,
            used: loads[node.index].memory,
            is_open: !node.cordoned && working_node(cluster, node.name()).is_ok(),
        };
        cluster.nodes.iter().map(host).collect()
    }

    fn memory_of(&self, member: &Member) -> u64 {
        let record = member.vm.record;
        Load::of_record(record, self.capacity.cluster.guest_of(record)).unwrap_or_default().memory
    }

    fn solve(&self, limit: usize) -> Solution {
        let known = RefCell::new(HashMap::new());
        let needs = |vm: usize, node: usize| {
            let member = &self.members[vm];
            let work_out = || match member.node.index == node {
                true => self.holds(member),
                false => self.route((vm, node)).ok().map(|route| route.needs),
            };
            member
                .mover
                .is_ok()
                .then(|| known.borrow_mut().entry((vm, node)).or_insert_with(work_out).clone())?
        };
        let nodes = &self.capacity.cluster.nodes;
        let allows = |vm: usize, node: usize| {
            self.members[vm].vm.rules.ruling_out(nodes[node].name()).is_none()
        };
        let vm = |it: &Member<'a>| Vm {
            node: it.node.index,
            group: self.layout.group(it.vm.group).unwrap_or_default(),
            memory: self.memory_of(it),
        };
        let (hosts, vms) = (self.hosts(), self.members.iter().map(vm).collect());
        let free = self.capacity.resources.iter().map(|resource| resource.free).collect();
        balance(
            &Problem {
                hosts,
                vms,
                rules: &self.layout.spread,
                free,
                allows: &allows,
                needs: &needs,
            },
            limit,
        )
    }

    fn write(&self, Solution { moves, is_partial }: &Solution, plan: &mut MovePlan) {
        let (nodes, mut hosts) = (&self.capacity.cluster.nodes, self.hosts());
        let mut ends = Vec::from_iter(self.members.iter().map(|member| member.vm));
        let mut leaving: HashMap<usize, Vec<String>> = HashMap::new();
        for &(vm, to) in moves {
            let (member, from) = (&self.members[vm], self.members[vm].node.index);
            let (Ok(mover), Ok(mut route)) = (&member.mover, self.route((vm, to))) else {
                continue;
            };
            let before = [from, to].map(|node| percent(&hosts[node]));
            hosts[from].used = hosts[from].used.saturating_sub(self.memory_of(member));
            hosts[to].used = hosts[to].used.saturating_add(self.memory_of(member));
            let [left, reached] = [(from, before[0]), (to, before[1])].map(|(node, was)| {
                format!("{} from {was}% to {}%", nodes[node].name(), percent(&hosts[node]))
            });
            let mended = self
                .layout
                .broken_by(&member.vm)
                .into_iter()
                .map(|rule| format!("no longer {}", rule.clause));
            route
                .how
                .splice(0..0, mended.chain([format!("takes {left} of its memory, and {reached}")]));
            route.to.after = leaving.get(&to).cloned().unwrap_or_default();
            leaving.entry(from).or_default().push(member.vm.record.uid.to_string());
            ends[vm].node = nodes[to].name();
            plan.add_move(self.input, self.capacity, mover, route, None);
        }
        if *is_partial {
            plan.notes.push(format!(
                "another run will move more in cluster {}",
                self.capacity.cluster.name
            ));
            return;
        }
        let layout = Layout::new(ends.iter().copied());
        for (index, vm) in ends.iter().enumerate() {
            let unmended = layout.broken_by(vm).into_iter();
            plan.notes.extend(unmended.map(|rule| {
                format!("{} stays {}: {}", target_of(vm.record), rule.clause, self.why_stuck(index))
            }));
        }
        let shares = || {
            hosts
                .iter()
                .zip(nodes)
                .filter(|(host, _)| host.is_open)
                .map(|(host, node)| (percent(host), node.name()))
        };
        if let Some(((least, emptiest), (most, fullest))) = shares().min().zip(shares().max())
            && most - least > 2 * TOLERANCE_PERCENT + 1
        {
            plan.notes.push(format!("{fullest} stays at {most}% of its memory and {emptiest} at {least}%: no move that is possible evens that out"));
        }
    }

    fn why_stuck(&self, vm: usize) -> String {
        let others = self
            .capacity
            .cluster
            .nodes
            .iter()
            .filter(|it| !it.cordoned && it.index != self.members[vm].node.index);
        let routes = Vec::from_iter(others.map(|node| self.route((vm, node.index))));
        match routes.first().filter(|_| routes.iter().all(Result::is_err)) {
            Some(Err(Blocked { why, hint })) => format!("{why}; {hint}"),
            _ => "no other node has room for it within its rules".to_owned(),
        }
    }
}

fn percent(host: &Host) -> i128 {
    (i128::from(host.used) * 200 / i128::from(host.limit.max(1)) + 1) / 2
}
